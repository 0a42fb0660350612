//! What code is generated for: a processor, and what a back end can emit for it.
//!
//! Two tables describe processors: one of instruction sets, and one of the features that each adds.
//! Detection, the back ends' flags and an object's own test of the processor all read them.

use std::fmt;

macro_rules! instruction_sets {
    ($($(#[$doc:meta])* $isa:ident $name:literal $base:tt $lanes:literal $processors:tt)*) => {
        /// An instruction set, with the extensions that kernels use.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Isa {
            $($(#[$doc])* $isa),*
        }

        impl Isa {
            /// Every instruction set, the better after the worse within an architecture.
            pub const ALL: [Self; [$($name),*].len()] = [$(Self::$isa),*];
        }

        const ISAS: [IsaRow; Isa::ALL.len()] = {
            use Isa::*;
            [$(IsaRow { name: $name, base: &$base, lanes: $lanes, processors: &$processors }),*]
        };
    };
}

struct IsaRow {
    name: &'static str,
    /// The set that it extends; none for an architecture's baseline.
    base: &'static [Isa],
    lanes: usize,
    processors: &'static [&'static str],
}

// Its name, the set that it extends, the f32 lanes of a register, and processors that have it.
instruction_sets! {
    /// The x86-64 baseline.
    Sse2 "sse2" [] 4 ["x86-64"]
    /// x86-64-v2, as in Nehalem.
    Sse42 "sse4.2" [Sse2] 4 ["x86-64-v2", "nehalem", "westmere", "sandybridge", "ivybridge"]
    /// x86-64-v3, as in Haswell: AVX2, FMA, F16C, BMI.
    Avx2 "avx2" [Sse42] 8 ["x86-64-v3", "haswell", "broadwell", "skylake", "znver1", "znver2", "znver3"]
    /// `Avx2` with AVX-VNNI.
    Avx2Vnni "avx2-vnni" [Avx2] 8 ["alderlake", "raptorlake"]
    /// x86-64-v4: AVX-512 F, BW, CD, DQ and VL.
    Avx512 "avx512" [Avx2] 16 ["x86-64-v4", "skylake-avx512"]
    /// `Avx512` with AVX-512 VNNI.
    Avx512Vnni "avx512-vnni" [Avx512] 16 ["cascadelake", "icelake-server", "sapphirerapids", "znver4", "znver5"]
    /// The aarch64 baseline.
    Neon "neon" [] 4 ["armv8-a", "cortex-a53", "cortex-a72"]
    /// `Neon` with the dot product extension.
    NeonDot "neon-dot" [Neon] 4 ["cortex-a76", "neoverse-n1", "apple-m1"]
    /// `NeonDot` with the int8 matrix extension.
    NeonI8mm "neon-i8mm" [NeonDot] 4 ["neoverse-n2", "neoverse-v1", "neoverse-v2", "apple-m2", "apple-m3", "apple-m4"]
}

/// An extension of a processor's architecture.
#[derive(Clone, Copy, Debug)]
pub struct Feature {
    /// Rust's name for it, as in `target_feature`.
    pub name: &'static str,
    /// The instruction set that adds it.
    pub isa: Isa,
    /// LLVM's name for it.
    pub llvm: &'static str,
    /// Cranelift's flag for it, or empty if Cranelift has none.
    pub cranelift: &'static str,
    /// How generated code finds out whether the processor has it.
    pub probe: Probe,
    /// Whether this process's processor and system have it.
    pub is_detected: fn() -> bool,
}

/// Where a processor or its system reports a [`Feature`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Probe {
    /// Every processor of the architecture has it.
    Baseline,
    /// A leaf and a subleaf of x86's `cpuid`, the register that answers, and the bit in that.
    Cpuid(u32, u32, CpuidRegister, u32),
    /// On aarch64, a key of `getauxval` and a bit of its value; and on Apple's systems, a `sysctl`.
    Hwcap(u32, u32, &'static str),
}

/// A register that `cpuid` writes, with its number in x86's encoding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum CpuidRegister {
    Eax = 0,
    Ecx = 1,
    Ebx = 3,
}

const AT_HWCAP: u32 = 16;
const AT_HWCAP2: u32 = 26;

macro_rules! features {
    ($($arch:literal $detect:ident { $($name:tt $isa:ident $llvm:literal $cranelift:literal $probe:expr;)* })*) => {
        const FEATURES: &[Feature] = {
            use {CpuidRegister::*, Probe::*};
            &[$($(Feature {
                name: $name,
                isa: Isa::$isa,
                llvm: $llvm,
                cranelift: $cranelift,
                probe: $probe,
                is_detected: || {
                    #[cfg(target_arch = $arch)]
                    return std::arch::$detect!($name);
                    #[cfg(not(target_arch = $arch))]
                    false
                },
            },)*)*]
        };
    };
}

// Rust's name, the set that adds it, LLVM's name, Cranelift's flag, and its probe. Probes are made
// in this order, so a leaf of `cpuid` comes after a feature which implies that the leaf exists.
features! {
    "x86_64" is_x86_feature_detected {
        "sse2"       Sse2       "sse2"       ""               Baseline;
        "sse3"       Sse42      "sse3"       "has_sse3"       Cpuid(1, 0, Ecx, 0);
        "ssse3"      Sse42      "ssse3"      "has_ssse3"      Cpuid(1, 0, Ecx, 9);
        "sse4.1"     Sse42      "sse4.1"     "has_sse41"      Cpuid(1, 0, Ecx, 19);
        "sse4.2"     Sse42      "sse4.2"     "has_sse42"      Cpuid(1, 0, Ecx, 20);
        "popcnt"     Sse42      "popcnt"     "has_popcnt"     Cpuid(1, 0, Ecx, 23);
        "xsave"      Avx2       "xsave"      ""               Cpuid(1, 0, Ecx, 27);
        "avx"        Avx2       "avx"        "has_avx"        Cpuid(1, 0, Ecx, 28);
        "fma"        Avx2       "fma"        "has_fma"        Cpuid(1, 0, Ecx, 12);
        "f16c"       Avx2       "f16c"       ""               Cpuid(1, 0, Ecx, 29);
        "movbe"      Avx2       "movbe"      ""               Cpuid(1, 0, Ecx, 22);
        "avx2"       Avx2       "avx2"       "has_avx2"       Cpuid(7, 0, Ebx, 5);
        "bmi1"       Avx2       "bmi"        "has_bmi1"       Cpuid(7, 0, Ebx, 3);
        "bmi2"       Avx2       "bmi2"       "has_bmi2"       Cpuid(7, 0, Ebx, 8);
        "lzcnt"      Avx2       "lzcnt"      "has_lzcnt"      Cpuid(0x8000_0001, 0, Ecx, 5);
        "avxvnni"    Avx2Vnni   "avxvnni"    "has_avx_vnni"   Cpuid(7, 1, Eax, 4);
        "avx512f"    Avx512     "avx512f"    "has_avx512f"    Cpuid(7, 0, Ebx, 16);
        "avx512dq"   Avx512     "avx512dq"   "has_avx512dq"   Cpuid(7, 0, Ebx, 17);
        "avx512cd"   Avx512     "avx512cd"   ""               Cpuid(7, 0, Ebx, 28);
        "avx512bw"   Avx512     "avx512bw"   ""               Cpuid(7, 0, Ebx, 30);
        "avx512vl"   Avx512     "avx512vl"   "has_avx512vl"   Cpuid(7, 0, Ebx, 31);
        "avx512vnni" Avx512Vnni "avx512vnni" "has_avx512vnni" Cpuid(7, 0, Ecx, 11);
    }
    "aarch64" is_aarch64_feature_detected {
        "neon"       Neon       "neon"       ""               Baseline;
        "dotprod"    NeonDot    "dotprod"    "has_dotprod"    Hwcap(AT_HWCAP, 20, "hw.optional.arm.FEAT_DotProd");
        "i8mm"       NeonI8mm   "i8mm"       "has_i8mm"       Hwcap(AT_HWCAP2, 13, "hw.optional.arm.FEAT_I8MM");
    }
}

impl Isa {
    /// The name that `--max-isa` takes.
    pub const fn name(self) -> &'static str {
        ISAS[self as usize].name
    }

    /// The instruction set called `name`.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|isa| isa.name() == name)
    }

    /// The names that compilers give to processors for which this is the best set.
    pub const fn processors(self) -> &'static [&'static str] {
        ISAS[self as usize].processors
    }

    /// The set that every processor of its architecture has.
    pub const fn baseline(self) -> Self {
        if let [base] = ISAS[self as usize].base { base.baseline() } else { self }
    }

    /// Whether a processor with this set can run code for `other`.
    pub fn includes(self, other: Self) -> bool {
        self == other || ISAS[self as usize].base.iter().any(|base| base.includes(other))
    }

    /// Every feature that it needs, in the order in which to probe them.
    pub fn features(self) -> impl Iterator<Item = &'static Feature> {
        FEATURES.iter().filter(move |feature| self.includes(feature.isa))
    }

    /// The best set that is not above this one, and that `is_usable` accepts.
    pub fn best_up_to(self, is_usable: impl Fn(Self) -> bool) -> Option<Self> {
        Self::ALL[..=self as usize].iter().copied().rfind(|&isa| is_usable(isa))
    }

    /// Whether this is an aarch64 instruction set.
    pub const fn is_arm(self) -> bool {
        matches!(self.baseline(), Self::Neon)
    }

    /// The `f32` values in one vector register.
    pub const fn lanes(self) -> usize {
        ISAS[self as usize].lanes
    }

    /// The number of vector registers.
    pub const fn registers(self) -> usize {
        if self.is_arm() || self.lanes() == 16 { 32 } else { 16 }
    }

    /// Whether there is a fused multiply-add.
    pub const fn has_fma(self) -> bool {
        self.is_arm() || self.lanes() > 4
    }

    /// Whether it has x86's dot products of bytes, at either width.
    pub fn has_vnni(self) -> bool {
        self.includes(Self::Avx2Vnni) || self.includes(Self::Avx512Vnni)
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A processor. It alone decides how weights are laid out, so both back ends can share them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cpu {
    /// Its instruction set.
    pub isa: Isa,
    /// One core's level 2 cache.
    pub l2_bytes: usize,
    /// Whether two cores may have no cache in common, so that data is slow to pass between them.
    pub clustered: bool,
}

impl Cpu {
    /// A usual processor with this instruction set.
    pub const fn typical(isa: Isa) -> Self {
        Self { isa, l2_bytes: if isa.lanes() == 16 { 1 << 20 } else { 512 << 10 }, clustered: true }
    }
}

/// A processor, and the part of it that a back end reaches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    /// The processor.
    pub cpu: Cpu,
    /// The `f32` values in the widest vector that the back end emits.
    pub lanes: usize,
    /// The vector registers that the back end uses.
    pub registers: usize,
    /// The threads that work is split for. Any number can run it, and results do not depend on this.
    pub threads: usize,
}

impl Target {
    /// For a back end that can emit all of the instruction set.
    pub const fn full(cpu: Cpu) -> Self {
        Self { cpu, lanes: cpu.isa.lanes(), registers: cpu.isa.registers(), threads: 1 }
    }

    /// For a back end that stops at 128 bits.
    pub const fn at_128_bits(cpu: Cpu) -> Self {
        let registers = if cpu.isa.is_arm() { 32 } else { 16 };
        Self { cpu, lanes: 4, registers, threads: 1 }
    }
}
