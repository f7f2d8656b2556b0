# GitHub's Linux runners have nested virtualization, so this runs the tests and the benchmark on real KVM.
name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  kvm:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    # The kernels and the image come from Debian's apt. The jail's tests need namespaces and the host's devices.
    container:
      image: debian:13
      options: --privileged --init --shm-size 8g
    env:
      XDG_CACHE_HOME: /var/tmp/cache
    defaults:
      run:
        shell: bash
    steps:
      - name: Install what the actions need
        run: apt-get update && apt-get install --yes --no-install-recommends ca-certificates git zstd
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none

      - name: Restore the kernel and the image
        id: cache
        uses: actions/cache/restore@v4
        with:
          path: ${{ env.XDG_CACHE_HOME }}/thawbox
          key: guest-${{ hashFiles('kernel-config/**', 'rootfs/src/debian/**', 'rootfs/src/erofs/**') }}
          restore-keys: guest-
      - name: Build, and fail unless a sandbox starts on real KVM
        run: scripts/thawbox setup --accel kvm && scripts/thawbox doctor
      - name: Save the kernel and the image
        if: steps.cache.outputs.cache-hit != 'true'
        uses: actions/cache/save@v4
        with:
          path: ${{ env.XDG_CACHE_HOME }}/thawbox
          key: ${{ steps.cache.outputs.cache-primary-key }}

      - name: Test
        run: scripts/test
      - name: Benchmark
        run: |
          scripts/thawbox bench --accel kvm --svg bench.svg | tee bench.txt
          { echo '~~~'; cat bench.txt; echo '~~~'; } >>"$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        with:
          name: benchmark
          path: bench.*

      - name: Package
        if: ${{ !cancelled() }}
        run: scripts/package
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: package
          path: target/packages/*.deb

  # As a user has it: Ubuntu's own kernel and AppArmor, no container and no root.
  self-test:
    needs: kvm
    if: ${{ !cancelled() }}
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: package
      - name: Install the package, and let this user run VMs
        run: |
          sudo apt-get update && sudo apt-get install --yes ./thawbox_*.deb
          sudo chown "$USER" /dev/kvm /dev/userfaultfd
      - name: Fail unless real KVM and the strict jail work
        run: |
          mkdir volume
          thawbox run --accel kvm --jail strict --volume volume:/volume -- true
      - name: Self-test
        if: ${{ !cancelled() }}
        run: |
          thawbox doctor --self-test | tee report.txt || status=$?
          { echo '~~~'; cat report.txt; echo '~~~'; } >>"$GITHUB_STEP_SUMMARY"
          exit "${status:-0}"
