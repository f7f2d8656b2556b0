#!/bin/sh
# Sets Chromium up in the image at $1.
set -eu

# It then trusts the system's roots, and so the authority that inspects a sandbox's TLS.
ln -sf pkcs11/p11-kit-trust.so "$1/usr/lib/x86_64-linux-gnu/libnssckbi.so"

cat >"$1/etc/chromium.d/thawbox" <<'END'
CHROMIUM_FLAGS="$CHROMIUM_FLAGS --no-first-run --password-store=basic"
# Without these it calls Google's servers unasked.
CHROMIUM_FLAGS="$CHROMIUM_FLAGS --disable-background-networking --disable-component-update --disable-sync
    --component-updater=url-source=http://localhost:1 --gaia-url=http://localhost:1
    --disable-features=AutofillServerCommunication,NetworkTimeServiceQuerying,OptimizationHints,Translate"
END
