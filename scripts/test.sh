#!/usr/bin/env bash
# Runs every test, through both back ends and from Python, after installing what that needs.
# Arguments go to `cargo test`. Plain `cargo test --workspace` needs only cargo and a C compiler.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/install-dependencies.sh
# Adds the tests that need qemu, valgrind, a C++ compiler and the aarch64 toolchain.
export TENSORKILN_TEST_CROSS=1
cargo test --locked --workspace --all-features "$@"
if (($# == 0)); then
    cargo test --locked --manifest-path runtime/loom/Cargo.toml
    # A few tests as older processors. scripts/long-tests.sh runs them all.
    scripts/emulated-tests.sh calls::env_funcs cache::tiering
    scripts/test-python.sh
fi
