#!/usr/bin/env bash
# Runs one binary of tests on an emulated Ice Lake, for machines without AVX-512 and VNNI.
# qemu has neither, so this boots Linux in Bochs, which is about a hundred times slower than native.
#
#   scripts/avx512-tests.sh api|driver|encoder [NAME...]
#
# Names choose tests. PROPTEST_CASES sets the number of random graphs, and TENSORKILN_TEST_KERNELS
# that of random functions.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/install-dependencies.sh bochs bochs-term bochsbios vgabios isolinux syslinux-common \
    genisoimage busybox-static cpio
binary=$(cargo test --locked --release --workspace --all-features --test "$1" --no-run 2>&1 |
    sed -n 's/^ *Executable .*(\(.*\))$/\1/p')
shift
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir -p "$scratch"/{guest/{bin,proc,sys,tmp},disc/isolinux}
cp "$binary" "$scratch/guest/bin/tests"
cp --parents --recursive "$PWD/driver/tests/driver/kernels" "$scratch/guest"
cd "$scratch"

cp /bin/busybox guest/bin
ldd guest/bin/tests | grep -o '/[^ ]*' | xargs cp --parents --dereference --target-directory guest
cat >guest/init <<END
#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t proc proc /proc
mount -t sysfs sys /sys
export TENSORKILN_TEST_WIDEST=1 TENSORKILN_TEST_KERNELS=${TENSORKILN_TEST_KERNELS:-1000}
grep -q avx512_vnni /proc/cpuinfo &&
    PROPTEST_CASES=${PROPTEST_CASES:-200} PROPTEST_RNG_SEED=${PROPTEST_RNG_SEED:-1} tests $*
sleep 1
poweroff -f
END
chmod +x guest/init
(cd guest && find . | cpio --create --quiet --format newc) >disc/initrd

apt-get download -qq "$(apt-cache depends linux-image-cloud-amd64 | awk '/Depends/ { print $2 }')"
dpkg-deb --fsys-tarfile linux-image-*.deb | tar --extract --to-stdout --wildcards './boot/vmlinuz*' >disc/kernel
cp /usr/lib/ISOLINUX/isolinux.bin /usr/lib/syslinux/modules/bios/ldlinux.c32 disc/isolinux
# What the tests do not need is off, so that the emulator has less to get right.
echo 'default /kernel initrd=/initrd console=ttyS0,115200 quiet mitigations=off noxsaves' \
    'clearcpuid=fsrm,pku,xsavec cryptomgr.notests nosoftlockup' >disc/isolinux/isolinux.cfg
genisoimage -quiet -o disc.iso -b isolinux/isolinux.bin -no-emul-boot -boot-load-size 4 -boot-info-table disc

cat >bochsrc <<END
megs: 1024
cpu: model=corei7_icelake_u, ips=200000000
ata0-master: type=cdrom, path=disc.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=console
display_library: term
log: log
sound: driver=dummy
END
# Debian's build starts in its debugger, and ends with an error when the machine turns off.
echo continue >commands
TERM=xterm bochs -q -f bochsrc -rc commands </dev/null &>/dev/null &
emulator=$!
# It draws its screen on a terminal of its own, and waits if nothing reads that.
until number=$(awk '/^tty-index/ { print $2 }' /proc/$emulator/fdinfo/* 2>/dev/null) && [[ $number ]]; do
    kill -0 $emulator
    sleep 1
done
stty -F "/dev/pts/$number" raw -echo
cat "/dev/pts/$number" &>/dev/null || true
wait $emulator || true
cat console
grep -q '^test result: ok' console
