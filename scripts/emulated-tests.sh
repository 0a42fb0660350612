#!/usr/bin/env bash
# Runs the compiler's tests under qemu as two older x86-64 processors, so that an instruction
# which they lack is a crash. Arguments choose tests by name.
set -euo pipefail
cd "$(dirname "$0")/.."

# A few tests are built as scripts/test.sh builds them, so that nothing is compiled twice. All of
# them would take too long without optimization.
build=(--workspace --all-features)
(($#)) || build=(--release -p tensorkiln -p tensorkiln-driver --features llvm)
binary=$(cargo test --locked "${build[@]}" --test driver --no-run 2>&1 |
    sed -n 's/^ *Executable .*(\(.*\))$/\1/p')
# These start other programs, which would not be emulated.
skipped=(--skip lifetimes:: --skip objects::)
unset TENSORKILN_TEST_CROSS

qemu-x86_64 -cpu Nehalem "$binary" "${skipped[@]}" "$@"
TENSORKILN_TEST_UNFENCED=1 qemu-x86_64 -cpu Haswell,check=off "$binary" "${skipped[@]}" "$@"
