//! Finds out what this processor can do, by asking it and never by how the crate was built.

use std::sync::OnceLock;

use tensorkiln_ir::{Cpu, Error, Isa, Result, ensure};

/// This processor, with the best of its instruction sets that is not above `max_isa`.
pub fn host_cpu(max_isa: Option<Isa>) -> Result<Cpu> {
    static CACHES: OnceLock<(Option<usize>, bool)> = OnceLock::new();
    let best = |cap: Isa| Isa::ALL.into_iter().take(cap as usize + 1).rfind(|&i| host_supports(i));
    let unsupported = || Error::new("tensorkiln runs only on x86-64 and aarch64 processors");
    let mut isa = best(Isa::NeonDot).ok_or_else(unsupported)?;
    if let Some(cap) = max_isa {
        ensure!(
            cap.is_arm() == isa.is_arm(),
            "{cap} is an instruction set of another architecture; this processor has {isa}"
        );
        isa = best(cap).ok_or_else(unsupported)?;
    }
    let &(l2_bytes, clustered) = CACHES.get_or_init(|| (l2_bytes(), clustered()));
    Ok(Cpu { isa, l2_bytes: l2_bytes.unwrap_or(Cpu::typical(isa).l2_bytes), clustered })
}

/// Whether this processor can run code for `isa`.
#[cfg(target_arch = "x86_64")]
pub fn host_supports(isa: Isa) -> bool {
    macro_rules! has {
        ($($feature:tt),*) => { $(std::arch::is_x86_feature_detected!($feature))&&* };
    }
    match isa {
        Isa::Sse2 => true,
        Isa::Sse42 => has!("sse3", "ssse3", "sse4.1", "sse4.2", "popcnt"),
        Isa::Avx2 => has!("avx2", "fma", "f16c", "bmi1", "bmi2", "lzcnt", "movbe"),
        Isa::Avx2Vnni => host_supports(Isa::Avx2) && has!("avxvnni"),
        Isa::Avx512 => {
            host_supports(Isa::Avx2)
                && has!("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
        }
        Isa::Avx512Vnni => host_supports(Isa::Avx512) && has!("avx512vnni"),
        Isa::Neon | Isa::NeonDot => false,
    }
}

/// Whether this processor can run code for `isa`.
#[cfg(not(target_arch = "x86_64"))]
pub fn host_supports(isa: Isa) -> bool {
    match isa {
        Isa::Neon => cfg!(target_arch = "aarch64"),
        #[cfg(target_arch = "aarch64")]
        Isa::NeonDot => std::arch::is_aarch64_feature_detected!("dotprod"),
        _ => false,
    }
}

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
    (256 << 10..=4 << 20).contains(&bytes).then_some(bytes)
}

#[cfg(not(target_arch = "x86_64"))]
fn l2_bytes() -> Option<usize> {
    None
}

/// Intel's cores share one level 3 cache. AMD's have one for each cluster, and a virtual machine
/// does not tell on which clusters it runs.
fn clustered() -> bool {
    #[cfg(target_arch = "x86_64")]
    return std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() != *b"Genu";
    #[cfg(not(target_arch = "x86_64"))]
    true
}
