#!/bin/sh
# Runs inside the new system once its packages are installed.
set -eu

useradd --uid 1000 --user-group --create-home --shell /bin/bash user
# Without !fqdn, sudo looks up the sandbox's hostname on every call.
printf '%s\n' 'Defaults !fqdn' 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
chmod 0440 /etc/sudoers.d/user
visudo --check --quiet

# E2B's clients run each command in a login shell, which would otherwise start two more programs first.
# shellcheck disable=SC2016
sed -i -e 's/"$(id -u)"/"${EUID:-$(id -u)}"/' -e 's|$(run-parts .* /etc/profile.d)|/etc/profile.d/*.sh|' /etc/profile

# /etc/profile resets PATH, and ~/.profile adds this folder only if it already exists.
cat >/etc/profile.d/local-bin.sh <<'END'
PATH="$HOME/.local/bin:$PATH"
END

# A repository's or a user's own settings win over these.
git config --system user.name thawbox
git config --system user.email thawbox@localhost

# mmdebstrap copied two of these from the host, with their modes.
rm -f /etc/hostname /etc/hosts /etc/resolv.conf
echo thawbox >/etc/hostname
printf '%s\n' '127.0.0.1 localhost' '::1 localhost ip6-localhost ip6-loopback' >/etc/hosts
: >/etc/resolv.conf

echo 'APT::Install-Recommends "false";' >/etc/apt/apt.conf.d/50thawbox
echo 'Acquire::Languages "none";' >>/etc/apt/apt.conf.d/50thawbox

rm -f /usr/sbin/py3compile /etc/*- /var/cache/debconf/*-old /var/lib/dpkg/*-old
find /var/log -type f -delete

# A .pyc file is valid only while its source has the recorded time. mmdebstrap clamps later times to
# SOURCE_DATE_EPOCH, so earlier ones are raised to it first. One time for all also halves the inodes' size.
find / -xdev \( -path /dev -o -path /proc -o -path /sys \) -prune \
    -o -exec touch --no-dereference --date="@$SOURCE_DATE_EPOCH" {} +
# Some packages hold .py files that are not valid Python.
python3 -m compileall -q -f -j 0 --invalidation-mode timestamp /usr/lib/python3* /usr/share/python3 || true
