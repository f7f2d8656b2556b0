#!/bin/sh
# Runs its arguments as the first process of new namespaces. All that they write under /tmp, and all
# that they mount, vanishes with that process.
set -eu

mount -t tmpfs -o mode=1777,size=4g thawbox /tmp
hostname thawbox
exec "$@"
