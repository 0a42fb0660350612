//! Finds out what this processor can do, by asking it and never by how the crate was built.

use std::ops::RangeInclusive;
use std::sync::OnceLock;

use tensorkiln_ir::{Cpu, Error, ErrorKind, Isa, Result, ensure};

/// This processor, with the best of its instruction sets that is not above `max_isa`.
pub fn host_cpu(max_isa: Option<Isa>) -> Result<Cpu> {
    static CACHES: OnceLock<(Option<usize>, bool)> = OnceLock::new();
    let best = |cap: Isa| {
        let unsupported = "tensorkiln runs only on x86-64 and aarch64 processors";
        cap.best_up_to(host_supports).ok_or_else(|| Error::of(ErrorKind::Unsupported, unsupported))
    };
    let mut isa = best(Isa::ALL[Isa::ALL.len() - 1])?;
    if let Some(cap) = max_isa {
        ensure!(
            cap.is_arm() == isa.is_arm(),
            "{cap} is an instruction set of another architecture; this processor has {isa}"
        );
        isa = best(cap)?;
    }
    let &(l2_bytes, clustered) = CACHES.get_or_init(|| (l2_bytes(), clustered()));
    Ok(Cpu { isa, l2_bytes: l2_bytes.unwrap_or(Cpu::typical(isa).l2_bytes), clustered })
}

/// Whether this processor can run code for `isa`.
pub fn host_supports(isa: Isa) -> bool {
    isa.features().all(|feature| (feature.is_detected)())
}

/// The sizes of level 2 cache that kernels are planned for.
const L2_BYTES: RangeInclusive<usize> = 256 << 10..=4 << 20;

#[cfg(target_arch = "x86_64")]
fn l2_bytes() -> Option<usize> {
    use std::arch::x86_64::{__cpuid, __cpuid_count};
    // Leaf 4 lists Intel's caches and is empty on AMD. Virtual machines often get the older leaf,
    // which both makers have, wrong for Intel.
    let listed =
        (0..8).map(|index| __cpuid_count(4, index)).take_while(|cache| cache.eax & 31 != 0);
    let level_two = listed.filter(|cache| cache.eax >> 5 & 7 == 2).map(|cache| {
        let fields = [cache.ebx >> 22, cache.ebx >> 12 & 0x3ff, cache.ebx & 0xfff, cache.ecx];
        fields.iter().map(|&field| field as usize + 1).product()
    });
    let bytes = level_two.max().unwrap_or_else(|| (__cpuid(0x8000_0006).ecx as usize >> 16) << 10);
    L2_BYTES.contains(&bytes).then_some(bytes)
}

/// An Arm processor tells only the system of its caches.
#[cfg(not(target_arch = "x86_64"))]
fn l2_bytes() -> Option<usize> {
    reported_l2_share().map(|bytes| bytes.clamp(*L2_BYTES.start(), *L2_BYTES.end()))
}

/// Where cores differ, the large ones are numbered first or last.
#[cfg(all(not(target_arch = "x86_64"), not(target_vendor = "apple")))]
fn reported_l2_share() -> Option<usize> {
    let root = std::path::Path::new("/sys/devices/system/cpu");
    let present = std::fs::read_to_string(root.join("present")).ok()?;
    let last = present.trim().rsplit(['-', ',']).next()?;
    ["0", last].iter().filter_map(|core| sysfs_l2_share(&root.join(format!("cpu{core}")))).max()
}

/// A core's level 2 cache, divided by the cores that share it, from Linux's folder for that core.
#[cfg(any(test, all(not(target_arch = "x86_64"), not(target_vendor = "apple"))))]
fn sysfs_l2_share(core: &std::path::Path) -> Option<usize> {
    core.join("cache").read_dir().ok()?.flatten().find_map(|cache| {
        let read = |name| std::fs::read_to_string(cache.path().join(name)).ok();
        read("level").filter(|level| level.trim() == "2")?;
        let kibibytes: usize = read("size")?.trim().strip_suffix('K')?.parse().ok()?;
        let map = read("shared_cpu_map")?;
        let cores: u32 =
            map.chars().filter_map(|digit| digit.to_digit(16)).map(u32::count_ones).sum();
        (kibibytes << 10).checked_div(cores as usize)
    })
}

/// Level 0 is the performance cores.
#[cfg(all(not(target_arch = "x86_64"), target_vendor = "apple"))]
fn reported_l2_share() -> Option<usize> {
    let read = |name: &std::ffi::CStr| {
        let (mut value, mut length) = (0_usize, size_of::<usize>());
        let place = (&raw mut value).cast();
        // SAFETY: it writes at most `length` bytes, and a shorter number is the low end of `value`.
        let status = unsafe {
            libc::sysctlbyname(name.as_ptr(), place, &mut length, std::ptr::null_mut(), 0)
        };
        (status == 0).then_some(value)
    };
    read(c"hw.perflevel0.l2cachesize")?.checked_div(read(c"hw.perflevel0.cpusperl2")?)
}

/// Intel's cores share one level 3 cache. AMD's have one for each cluster, and a virtual machine
/// does not tell on which clusters it runs.
fn clustered() -> bool {
    #[cfg(target_arch = "x86_64")]
    return std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() != *b"Genu";
    #[cfg(not(target_arch = "x86_64"))]
    true
}

#[test]
fn a_shared_cache_is_divided_among_its_cores() {
    let core = tempfile::tempdir().unwrap();
    assert_eq!(sysfs_l2_share(core.path()), None);
    for (index, contents) in
        [["1", "64K", "01"], ["2", "4096K", "00000001,00000007"]].iter().enumerate()
    {
        let folder = core.path().join(format!("cache/index{index}"));
        std::fs::create_dir_all(&folder).unwrap();
        for (name, text) in ["level", "size", "shared_cpu_map"].iter().zip(contents) {
            std::fs::write(folder.join(name), format!("{text}\n")).unwrap();
        }
    }
    assert_eq!(sysfs_l2_share(core.path()), Some(1 << 20));
}
