#!/usr/bin/env bash
# Runs the Python package's tests on a debug build, without those of PyTorch and Ray, which are in
# scripts/long-tests.sh. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
export PYTHONDONTWRITEBYTECODE=1

# The same selection as the tests', so that nothing is built twice.
cargo build --locked --workspace --all-features --all-targets

venv="${XDG_CACHE_HOME:-$HOME/.cache}/tensorkiln-ci/venv"
[[ -x $venv/bin/pip ]] || python3 -m venv "$venv"
"$venv/bin/pip" install --quiet --requirement python/tests/requirements.txt

packages=$(mktemp -d)
trap 'rm -rf "$packages"' EXIT
cp -r python/tensorkiln "$packages"
cp --remove-destination "${CARGO_TARGET_DIR:-target}/debug/libtensorkiln_native.so" "$packages/tensorkiln/_native.abi3.so"
PYTHONPATH=$packages "$venv/bin/pytest" -q -p no:cacheprovider "$@"
