#!/usr/bin/env bash
# Checks ONNX's own node tests, and cases that ONNX Runtime answers, through both back ends.
# The cases are made afresh by the Python packages of tests/onnx/requirements.txt.
# With an argument, checks that binary instead of building one.
set -euo pipefail
cd "$(dirname "$0")/.."
export PYTHONDONTWRITEBYTECODE=1 ORT_DISABLE_TELEMETRY=1

binary=${1:-${CARGO_TARGET_DIR:-target}/debug/tensorkiln}
# The same selection as the tests', so that nothing is built twice.
(($#)) || cargo build --locked --workspace --all-features --all-targets

venv="${XDG_CACHE_HOME:-$HOME/.cache}/tensorkiln-ci/venv"
[[ -x $venv/bin/pip ]] || python3 -m venv "$venv"
"$venv/bin/pip" install --quiet --requirement tests/onnx/requirements.txt

cases=$(mktemp -d)
trap 'rm -rf "$cases"' EXIT
"$venv/bin/python" tests/onnx/operators.py "$cases/own"
"$venv/bin/python" tests/onnx/optimized.py "$cases/own"
for backend in cranelift llvm; do
    check=("$binary" check --backend "$backend" --no-cache)
    "$venv/bin/python" tests/onnx/conformance.py "$cases/node" "${check[@]}"
    "${check[@]}" "$cases/own" | grep -v '^ok '
    "${check[@]}" --dynamic "$cases/own" | grep -v '^ok '
done
