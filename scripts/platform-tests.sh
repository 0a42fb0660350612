#!/usr/bin/env bash
# Tests other systems from x86-64 Linux, with the default back end. Name some parts to run only those.
#
#   scripts/platform-tests.sh [aarch64] [windows] [types] [objects] [-- TEST_ARGUMENTS...]
set -euo pipefail
cd "$(dirname "$0")/.."

cache="${XDG_CACHE_HOME:-$HOME/.cache}/tensorkiln-ci"
export CARGO_TARGET_DIR="${CARGO_TARGET_DIR:-$cache/target}" CARGO_INCREMENTAL=0
unset TENSORKILN_TEST_CROSS
# Emulation is slow, and the native tests run many more.
export PROPTEST_CASES=${PROPTEST_CASES:-30}

# Installs packages of conda-forge into the cache's folder $1, unless that exists.
conda_forge() {
    [[ -d $cache/$1 ]] || micromamba create --quiet --yes --prefix "$cache/$1" --channel conda-forge "${@:2}"
}

# Runs cargo's command $2 for the target $1. Where rustup cannot add the target, conda-forge's build
# of the same compiler builds the standard library from source.
cross() {
    local target=$1 command=$2 version
    shift 2
    if rustup target add "$target" >/dev/null 2>&1; then
        cargo "$command" --locked --target "$target" "$@"
        return
    fi
    version=$(rustc --version | cut -d' ' -f2)
    conda_forge "rust-$version" --no-deps {rust,rust-src,rust-std-x86_64-unknown-linux-gnu}="$version"
    local root=$cache/rust-$version
    if [[ $target == *-windows-gnu ]]; then
        # The linker asks for these two, which x86-64 does not need and -Zbuild-std does not make.
        mkdir -p "$root/lib/rustlib/$target/lib"
        for name in rsbegin rsend; do
            [[ -f $root/lib/rustlib/$target/lib/$name.o ]] ||
                x86_64-w64-mingw32-gcc -x c -c /dev/null -o "$root/lib/rustlib/$target/lib/$name.o"
        done
    fi
    PATH=$root/bin:$PATH RUSTC_BOOTSTRAP=1 cargo "$command" --locked -Zbuild-std --target "$target" "$@"
}

prepare_wine() {
    scripts/install-dependencies.sh wine wine64 gcc-mingw-w64-x86-64-win32
    export WINEPREFIX=$cache/wine WINEDEBUG=-all
    local library=$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll
    [[ -d $WINEPREFIX ]] || wine wineboot --init
    # Rust's standard library needs this one function, which Wine 8 lacks.
    [[ -f $library ]] || x86_64-w64-mingw32-gcc -shared -x c - -o "$library" -ladvapi32 <<'C'
unsigned char SystemFunction036(void *buffer, unsigned long bytes);
int ProcessPrng(void *buffer, unsigned long long bytes) { return SystemFunction036(buffer, bytes); }
C
}

suites=(--package tensorkiln --package tensorkiln-driver --test driver --test api --no-fail-fast)

# With Apple's page size. Tests that start another program are left out, since it would not be emulated.
aarch64() {
    export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
    export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu max,pauth=off,sve=off -p 16384"
    cross aarch64-unknown-linux-gnu test "${suites[@]}" --no-default-features -- \
        --skip lifetimes:: --skip objects:: "${test_arguments[@]}"
}

windows() {
    prepare_wine
    export CARGO_TARGET_X86_64_PC_WINDOWS_GNU_RUNNER=wine
    cross x86_64-pc-windows-gnu test "${suites[@]}" -- "${test_arguments[@]}"
}

types() {
    for target in aarch64-apple-darwin x86_64-pc-windows-msvc; do
        # That skips ring's C code, for which there is no compiler here.
        local ring
        ring=$(cargo pkgid ring | sed 's/.*@//; s/\./_/g')
        cross "$target" check --workspace --config "target.$target.ring_core_${ring}_.rustc-cfg=[]"
    done
}

# Links each back end's Mach-O objects, and links and runs its COFF objects.
objects() {
    prepare_wine
    conda_forge ld64 ld64_osx-arm64
    TENSORKILN_TEST_CROSS=1 TENSORKILN_TEST_LD64=$(echo "$cache"/ld64/bin/*-ld) TENSORKILN_TEST_WINE=1 \
        cargo test --locked --workspace --all-features --test driver -- systems:: "${test_arguments[@]}"
}

parts=()
while (($#)) && [[ $1 != -- ]]; do
    parts+=("$1") && shift
done
test_arguments=("${@:2}")
((${#parts[@]})) || parts=(aarch64 windows types objects)
scripts/install-dependencies.sh
for part in "${parts[@]}"; do
    case $part in
    aarch64 | windows | types | objects) "$part" ;;
    *) echo "there is no part called $part" >&2 && exit 2 ;;
    esac
done
