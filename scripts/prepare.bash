# Sourced by the scripts beside it: installs what a checkout needs, and builds it.
# Nothing here reads stdin or writes to stdout, which belong to the caller's command.

root=$(dirname -- "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")")
target=$(realpath -m -- "${CARGO_TARGET_DIR:-$root/target}")
readonly root target
lists_are_fresh=false
profile=release

say() { printf 'thawbox: %s\n' "$*" >&2; }

# 125 is the status with which thawbox itself fails.
die() {
    say "$*"
    exit 125
}

has() { command -v -- "$1" >/dev/null; }

has_hardware_kvm() { [[ -r /dev/kvm && -w /dev/kvm ]] && grep -qwE 'svm|vmx' /proc/cpuinfo; }

apt_get() {
    local command=(env DEBIAN_FRONTEND=noninteractive apt-get -q -y -o DPkg::Lock::Timeout=600 "$@")
    if ((EUID != 0)); then command=(sudo "${command[@]}"); fi
    "${command[@]}" </dev/null >&2
}

update_lists() {
    # One unreachable source fails the update, though the others may have all that is needed.
    $lists_are_fresh || apt_get update || say "apt-get update failed, so the package lists may be stale"
    lists_are_fresh=true
}

# Installs those of the named Debian packages that are missing. Elsewhere, that is left to the user.
install_packages() {
    has dpkg-query || return 0
    local states package missing=()
    states=$(dpkg-query --show --showformat='<${Package} ${db:Status-Status}>' "$@" 2>/dev/null) || true
    for package; do
        [[ $states == *"<$package installed>"* ]] || missing+=("$package")
    done
    ((${#missing[@]})) || return 0

    local cure="as root, run: apt-get update && apt-get install ${missing[*]}"
    ((EUID == 0)) || has sudo || die "packages are missing, and so is sudo; $cure"
    say "installing ${missing[*]}"
    update_lists
    [[ " ${missing[*]} " != *" qemu-system-x86 "* ]] || align_qemu_utils
    apt_get install --no-install-recommends --no-remove "${missing[@]}" || die "cannot install packages; $cure"
}

# A qemu-utils from backports conflicts with the release's own QEMU, and apt would remove it.
align_qemu_utils() {
    apt-get install --simulate --no-install-recommends --no-remove qemu-system-x86 &>/dev/null && return
    [[ $(dpkg-query --show --showformat='${db:Status-Status}' qemu-utils 2>/dev/null) == installed ]] || return 0
    local version
    version=$(apt-cache show --no-all-versions qemu-system-x86 | sed -n 's/^Version: //p')
    say "changing qemu-utils to version $version, which qemu-system-x86 needs"
    apt_get install --no-install-recommends --no-remove --allow-downgrades "qemu-utils=$version" ||
        die "qemu-utils conflicts with qemu-system-x86; as root, install the same version of both"
}

# Installs what it takes to build and run thawbox.
install_prerequisites() {
    local packages=(
        ca-certificates gcc libc6-dev libclang-dev        # the crates
        bc binutils bison flex libelf-dev make xz-utils   # the guest's kernel
        e2fsprogs mmdebstrap mount util-linux             # images and disks
    )
    ((EUID == 0)) || packages+=(uidmap)
    has_hardware_kvm || packages+=(qemu-system-x86)
    install_packages "${packages[@]}"
}

rust_version() { sed -n 's/^rust-version = "\(.*\)"$/\1/p' "$root/Cargo.toml"; }

is_new_enough() { [[ $1 == [0-9]* ]] && printf '%s\n' "$(rust_version)" "$1" | sort --version-sort --check=quiet; }

rust_is_usable() {
    local version
    has cargo && read -r _ version _ < <(RUSTUP_AUTO_INSTALL=0 rustc --version 2>/dev/null) &&
        is_new_enough "$version"
}

# Succeeds if Debian offers a Rust that is new enough and displaces nothing. Its newer builds end in -web.
install_debian_rust() {
    has apt-get && { ((EUID == 0)) || has sudo; } || return 1
    update_lists
    local suffix version
    for suffix in '' -web; do
        version=$(apt-cache show --no-all-versions "rustc$suffix" 2>/dev/null | sed -n 's/^Version: //p')
        if is_new_enough "$version" &&
            apt-get install --simulate --no-remove "rustc$suffix" "cargo$suffix" &>/dev/null; then
            install_packages "rustc$suffix" "cargo$suffix"
            return
        fi
    done
    return 1
}

install_rustup() {
    install_packages curl
    say "installing rustup"
    curl --proto '=https' --fail --silent --show-error https://sh.rustup.rs |
        sh -s -- -y --no-modify-path --default-toolchain none >&2 ||
        die "cannot install rustup; install Rust $(rust_version) or later"
}

# Points this shell at a Rust that is new enough. A default toolchain that the user has set stays as it is.
select_rust() {
    rust_is_usable && return
    local original=$PATH rustup_folder=${CARGO_HOME:-${HOME:-}/.cargo}/bin
    PATH=/usr/bin:$original
    rust_is_usable && return
    PATH=$rustup_folder:$original
    rust_is_usable && return

    if ! has rustup; then
        PATH=/usr/bin:$original
        install_debian_rust && rust_is_usable && return
        PATH=$rustup_folder:$original
        install_rustup
    fi
    export RUSTUP_TOOLCHAIN=stable
    rust_is_usable && return
    say "installing the stable Rust toolchain"
    { rustup toolchain install --no-self-update stable >&2 && rust_is_usable; } ||
        die "cannot install Rust $(rust_version) or later with rustup"
}

# Moves this shell to the checkout, out of reach of the Rust settings of the caller's folder.
enter_workspace() {
    cd -- "$root" || die "cannot enter $root"
    export CARGO_TARGET_DIR=$target
    select_rust </dev/null
}

# Builds with the given arguments for cargo, in silence if there is nothing to do. `profile` names cargo's profile.
build() {
    cargo build --profile "$profile" --locked "$@" </dev/null 2>&1 |
        sed --unbuffered '/^ *Finished /d; /^ *Blocking .* package cache$/d' >&2 || die "the build failed"
}
