#!/bin/sh
# Installs what E2B's templates rely on, as far as the image lacks it and the network rules allow.
missing=
for pair in bash:bash sudo:sudo curl:curl git:git ss:iproute2 pgrep:procps; do
    command -v "${pair%:*}" >/dev/null || missing="$missing ${pair#*:}"
done
[ -n "$missing" ] || exit 0

install() {
    if command -v apt-get >/dev/null; then
        export DEBIAN_FRONTEND=noninteractive
        apt-get -qq -o Acquire::Retries=0 update && apt-get -qq install --no-install-recommends "$@"
    elif command -v apk >/dev/null; then
        apk add --quiet "$@"
    elif command -v dnf >/dev/null; then
        # shellcheck disable=SC2046
        dnf --quiet --assumeyes install $(echo "$@" | sed 's/iproute2/iproute/; s/procps/procps-ng/')
    else
        return 1
    fi
}

# shellcheck disable=SC2086
install ca-certificates $missing || echo "could not install$missing, so the template goes without" >&2
