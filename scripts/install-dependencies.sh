#!/usr/bin/env bash
# Installs what the full tests need beside Rust, on x86-64 Debian 12 or later.
# Arguments are further packages.
set -euo pipefail

packages=(
    llvm-22-dev                                              # the second back end
    gcc g++ libc6-dev binutils pkg-config valgrind           # the C examples and their checks
    qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross    # other processors
    python3-venv                                             # the Python linters
    "$@"
)

if ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian. Install the equivalents of: ${packages[*]}" >&2
    exit 0
fi
missing=()
for package in "${packages[@]}"; do
    status=$(dpkg-query --show --showformat '${db:Status-Status}' "$package" 2>/dev/null || true)
    [[ $status == installed ]] || missing+=("$package")
done
if ((${#missing[@]})); then
    as_root=(env DEBIAN_FRONTEND=noninteractive)
    ((EUID == 0)) || as_root=(sudo "${as_root[@]}")
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" apt-get install -qq --yes --no-install-recommends "${missing[@]}"
fi
