#!/usr/bin/env bash
# Builds the C library, and installs it with its header and its pkg-config file.
#
#   capi/install.sh PREFIX [--llvm]
#
# DESTDIR stages the files elsewhere. TENSORKILN_LIBRARIES names a folder that has the libraries
# already, so that nothing is built.
set -euo pipefail

if (($# < 1 || $# > 2)) || [[ $1 == -* || ${2:---llvm} != --llvm ]]; then
    echo "usage: $0 PREFIX [--llvm]" >&2
    exit 2
fi
prefix=$1
[[ $prefix == /* ]] || prefix=$PWD/$prefix
root=$(cd "$(dirname "$0")/.." && pwd)
features=
private="-lpthread -ldl -lm"
if (($# == 2)); then
    features=llvm
    private="-lLLVM-22 $private"
fi

libraries=${TENSORKILN_LIBRARIES:-}
if [[ -z $libraries ]]; then
    target=${CARGO_TARGET_DIR:-$root/target}
    cargo build --release --manifest-path "$root/capi/Cargo.toml" --target-dir "$target" --features "$features"
    libraries=$target/release
fi

shared=so
[[ $(uname) != Darwin ]] || shared=dylib
version=$(sed -n 's/^version = "\(.*\)"$/\1/p' "$root/Cargo.toml")
staged=${DESTDIR:-}$prefix
mkdir -p "$staged/include" "$staged/lib/pkgconfig"
install -m 644 "$root/capi/include/tensorkiln.h" "$staged/include"
install -m 644 "$libraries/libtensorkiln_c.a" "$staged/lib"
install -m 755 "$libraries/libtensorkiln_c.$shared" "$staged/lib"
description=$(<"$root/capi/tensorkiln.pc.in")
description=${description/@version@/"$version"}
description=${description/@private@/"$private"}
printf '%s\n' "${description/@prefix@/"${prefix// /\\ }"}" >"$staged/lib/pkgconfig/tensorkiln.pc"
