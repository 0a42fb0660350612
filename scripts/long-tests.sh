#!/usr/bin/env bash
# The tests that take too long for CI. Name some to run only those.
#
#   scripts/long-tests.sh [random] [transforms] [encoder] [lifetimes] [emulated] [avx512] [platforms] [exports]
#       [wheel] [opinfo] [fuzz] [release]
set -euo pipefail
cd "$(dirname "$0")/.."

random() {
    PROPTEST_CASES=${PROPTEST_CASES:-100000} cargo test --release --features llvm --test api compiled_graphs
}

transforms() {
    PROPTEST_CASES=${PROPTEST_CASES:-2000} cargo test --release --features llvm --test api transforms::
}

encoder() {
    TENSORKILN_TEST_KERNELS=${TENSORKILN_TEST_KERNELS:-50000} \
        cargo test --release --workspace --all-features --test encoder
}

lifetimes() {
    TENSORKILN_TEST_ROUNDS=10000 cargo test --workspace --all-features --test driver lifetimes::
}

emulated() {
    scripts/emulated-tests.sh
}

avx512() {
    scripts/avx512-tests.sh encoder conventions random_functions
    scripts/avx512-tests.sh driver kernel_files
    scripts/avx512-tests.sh api compiled_graphs
}

platforms() {
    scripts/platform-tests.sh
}

exports() {
    local venv="${XDG_CACHE_HOME:-$HOME/.cache}/tensorkiln-ci/exports"
    [[ -x $venv/bin/pip ]] || python3 -m venv "$venv"
    "$venv/bin/pip" install --quiet scikit-learn skl2onnx xgboost-cpu lightgbm onnxmltools catboost pandas
    cargo build --release --features llvm
    for backend in cranelift llvm; do
        ORT_DISABLE_TELEMETRY=1 "$venv/bin/python" -B tests/onnx/exports.py \
            "${CARGO_TARGET_DIR:-target}/release/tensorkiln" --backend "$backend" --no-cache
    done
}

# Installs the last commit's Python package beside PyTorch and Ray, and sets `python`.
install_wheel() {
    local prefix="${XDG_CACHE_HOME:-$HOME/.cache}/tensorkiln-ci/pytorch"
    python=$prefix/bin/python
    # PyPI's PyTorch would bring gigabytes of CUDA.
    [[ -x $python ]] || micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge python=3.11 pip pytorch-cpu=2.13
    "$python" -m pip install --quiet --requirement python/tests/requirements.txt 'ray[data]' expecttest scipy
    CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$PWD/target} "$python" -m pip install --quiet --force-reinstall --no-deps "git+file://$PWD"
}

wheel() {
    install_wheel
    "${python%/*}/tensorkiln" run examples/c/xor.graph
    "$python" -c 'import torch; assert torch.compile(lambda x: x + 1, backend="tensorkiln")(torch.ones(1)) == 2'
    "$python" -B -m pytest -q -p no:cacheprovider
}

opinfo() {
    [[ -v python ]] || install_wheel
    local check=("$python" -B python/tests/opinfo.py)
    "${check[@]}" --dynamic
    "${check[@]}" --gradients
    for dtype in float32 float64 bfloat16 int64 uint8 bool; do
        "${check[@]}" --dtype "$dtype"
        [[ $dtype == bool ]] || "${check[@]}" --dtype "$dtype" --extremes
    done
}

# Each target starts from the committed samples, and from whatever is in fuzz/corpus/TARGET.
fuzz() {
    command -v cargo-fuzz >/dev/null || cargo install --locked cargo-fuzz
    mkdir -p fuzz/corpus/{decoder_json,kernel_text,onnx,params,saved_graph,tensor_files}
    cp import/tests/import/decoder/*.json fuzz/corpus/decoder_json
    cp driver/tests/driver/kernels/*.tkir fuzz/corpus/kernel_text
    cp driver/tests/driver/*.params fuzz/corpus/params
    SAVE_GRAPHS=$PWD/fuzz/corpus/saved_graph cargo test --workspace --all-features --test api compiled_graphs
    cp examples/digits/*.npy fuzz/corpus/tensor_files
    local cases venv="${XDG_CACHE_HOME:-$HOME/.cache}/tensorkiln-ci/venv"
    [[ -x $venv/bin/pip ]] || python3 -m venv "$venv"
    "$venv/bin/pip" install --quiet --requirement tests/onnx/requirements.txt
    cases=$(mktemp -d)
    ORT_DISABLE_TELEMETRY=1 "$venv/bin/python" -B tests/onnx/operators.py "$cases"
    for model in "$cases"/*/model.onnx; do
        cp "$model" "fuzz/corpus/onnx/$(basename "${model%/*}")"
    done
    rm -r "$cases"
    for target in $(cargo fuzz list); do
        # Generated code is fenced, the rest is safe, and without a sanitizer the stable compiler will do.
        cargo fuzz run --sanitizer none --debug-assertions --codegen-units 16 --features backend "$target" -- \
            -max_total_time="${FUZZ_SECONDS:-600}" -timeout=25
    done
}

# Installs the program from its packages and from git, and uses it outside the checkout.
release() {
    local root=$PWD scratch patches=()
    scratch=$(mktemp -d)
    # shellcheck disable=SC2064
    trap "rm -rf '$scratch'" EXIT
    export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$root/target}
    cargo package --locked --workspace --exclude tensorkiln-python
    for package in "$CARGO_TARGET_DIR"/package/tensorkiln*.crate; do
        tar -xzf "$package" -C "$scratch"
    done
    cd "$scratch"
    for folder in tensorkiln-[a-z]*; do
        patches+=(--config "patch.crates-io.${folder%-*}.path='$scratch/$folder'")
    done
    cargo install --root from-packages --path tensorkiln-[0-9]* "${patches[@]}"
    cargo install --root from-git --locked --git "file://$root" tensorkiln
    for program in from-*/bin/tensorkiln; do
        "$program" run "$root/examples/c/xor.graph"
        "$program" build "$root/examples/c/xor.graph" --out built
    done
    cargo run --manifest-path "$root/examples/build-script/Cargo.toml"
    cd "$root"
    local library
    library=$(cargo tree --package tensorkiln --no-default-features --edges normal --prefix none)
    if grep -E '^(clap|indicatif|tokenizers|hf-hub|ureq|reqwest) ' <<<"$library"; then
        echo "the library alone must not depend on these" >&2
        exit 1
    fi
}

(($#)) || set -- random transforms encoder lifetimes emulated avx512 platforms exports wheel opinfo fuzz release
scripts/install-dependencies.sh
for name in "$@"; do
    case $name in
    random | transforms | encoder | lifetimes | emulated | avx512 | platforms | exports | wheel | opinfo | fuzz | release) "$name" ;;
    *) echo "there is no long test called $name" >&2 && exit 2 ;;
    esac
done
