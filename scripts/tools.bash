# Sourced by the scripts that run tests, after prepare.bash: provides what only the checks need.
# What Debian lacks goes into folders under target/. Delete one to get the newest releases again.

readonly requirements=$root/tests/clients/requirements
readonly node_version=22.19
export AWS_EC2_METADATA_DISABLED=true

# The user's XDG_CACHE_HOME.
caches=${XDG_CACHE_HOME:-}
[[ $caches == /* ]] || caches=$HOME/.cache
readonly caches

# Prints the path of a new folder on the file system of the user's cache.
make_scratch_folder() { mkdir -p -- "$caches" && mktemp --directory "$caches/thawbox-test-XXXXXX"; }

# Makes the given folder another XDG_CACHE_HOME, of hard links to what thawbox has in the user's.
copy_cache() {
    mkdir -- "$1"
    (cd -- "$caches" && find thawbox -maxdepth 2 \( -type l -o -path 'thawbox/blobs/*' -type f \) \
        -exec cp --archive --link --parents --target-directory "$1" {} +)
}

# Gets rustfmt and clippy from wherever the compiler came from.
install_linters() {
    if cargo fmt --version &>/dev/null && cargo clippy --version &>/dev/null; then
        return
    elif [[ $(rustc --print sysroot) != /usr ]]; then
        rustup component add rustfmt clippy || die "cannot install rustfmt and clippy with rustup"
    elif [[ $(dpkg-query --search /usr/bin/rustc) == rustc-web:* ]]; then
        install_packages rustfmt-web rust-web-clippy
    else
        install_packages rustfmt rust-clippy
    fi
}

# QEMU includes it in Debian 12, and it is a package of its own in Debian 13.
install_virtiofsd() { [[ -x /usr/lib/qemu/virtiofsd ]] || install_packages virtiofsd; }

# Installing a server's package would start it. Arguments: a folder under target/, and the packages to unpack there.
unpack_packages() {
    update_lists
    mkdir -p -- "$target/$1"
    (cd -- "$target/$1" && apt-get -q download "${@:2}" >&2 &&
        for file in ./*.deb; do dpkg-deb --extract "$file" . && rm -- "$file" || exit; done) ||
        die "cannot download ${*:2}"
}

provide_registry() { has docker-registry || unpack_packages registry docker-registry; }

# Arguments: a folder under target/, and the packages to install there.
install_from_conda() {
    local manager
    manager=$(command -v micromamba mamba conda | head -n 1) || true
    [[ -n $manager ]] || die "the tests need $2 in PATH, or micromamba, mamba or conda to install it"
    "$manager" create --quiet --yes --prefix "$target/$1" --override-channels --channel conda-forge "${@:2}" >&2 ||
        die "cannot install ${*:2} from conda-forge"
}

# Debian has neither of these S3 stores.
provide_stores() {
    has minio || install_from_conda minio minio-server
    has weed || install_from_conda seaweedfs seaweedfs
}

# Nor does it have these two.
provide_checkers() {
    has actionlint || install_from_conda actionlint actionlint
    has cargo-deny || install_from_conda cargo-deny 'cargo-deny>=0.19'
}

# Debian's Node is too old for E2B's SDK.
provide_node() {
    has node && has npm && printf 'v%s\n%s\n' "$node_version" "$(node --version)" | sort --version-sort --check=quiet &&
        return
    install_from_conda node "nodejs>=$node_version"
    hash -r
}

provide_node_modules() {
    local folder=$target/javascript
    cmp --silent "$requirements/package.json" "$folder/installed" && return
    say "installing the JavaScript packages"
    rm -rf -- "$folder"
    install -D --mode 644 "$requirements/package.json" "$folder/package.json"
    npm install --prefix "$folder" --ignore-scripts --no-audit --no-fund --loglevel error >&2 ||
        die "cannot install the packages in $requirements/package.json"
    cp -- "$folder/package.json" "$folder/installed"
}

# Makes the virtual environment target/python/NAME from the requirements in NAME.txt.
provide_python() {
    local folder=$target/python/$1 list=$requirements/$1.txt
    cmp --silent "$list" "$folder/installed" && return
    say "installing the Python packages in $1.txt"
    { python3 -m venv --clear "$folder" && "$folder/bin/pip" install --quiet --no-compile --requirement "$list"; } >&2 ||
        die "cannot install the packages in $list"
    cp -- "$list" "$folder/installed"
}

# Points this shell at the folders that the functions here fill.
use_tools() {
    PATH=$target/node/bin:$PATH:$target/registry/usr/bin:$target/minio/bin:$target/javascript/node_modules/.bin
    PATH+=:$target/actionlint/bin:$target/cargo-deny/bin:$target/seaweedfs/bin
    export NODE_PATH=$target/javascript/node_modules
}

# Needs no sudo, and so no terminal.
provide_tools() {
    provide_stores
    provide_checkers
    provide_node
    provide_node_modules
    local name
    for name in newest older langchain; do provide_python "$name"; done
}
