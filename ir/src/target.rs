//! What code is generated for: a processor, and what a back end can emit for it.

use std::fmt;

/// An instruction set, with the extensions that kernels use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Isa {
    /// The x86-64 baseline.
    Sse2,
    /// x86-64-v2, as in Nehalem.
    Sse42,
    /// x86-64-v3, as in Haswell: AVX2, FMA, F16C, BMI.
    Avx2,
    /// `Avx2` with AVX-VNNI.
    Avx2Vnni,
    /// x86-64-v4: AVX-512 F, BW, DQ and VL.
    Avx512,
    /// `Avx512` with AVX-512 VNNI.
    Avx512Vnni,
    /// The aarch64 baseline.
    Neon,
    /// `Neon` with the dot product extension.
    NeonDot,
}

impl Isa {
    /// Every instruction set, the better after the worse within an architecture.
    pub const ALL: [Self; 8] = {
        use Isa::*;
        [Sse2, Sse42, Avx2, Avx2Vnni, Avx512, Avx512Vnni, Neon, NeonDot]
    };

    /// The name that `--max-isa` takes.
    pub const fn name(self) -> &'static str {
        ["sse2", "sse4.2", "avx2", "avx2-vnni", "avx512", "avx512-vnni", "neon", "neon-dot"]
            [self as usize]
    }

    /// Whether this is an aarch64 instruction set.
    pub const fn is_arm(self) -> bool {
        matches!(self, Self::Neon | Self::NeonDot)
    }

    /// The `f32` values in one vector register.
    pub const fn lanes(self) -> usize {
        match self {
            Self::Avx512 | Self::Avx512Vnni => 16,
            Self::Avx2 | Self::Avx2Vnni => 8,
            _ => 4,
        }
    }

    /// The number of vector registers.
    pub const fn registers(self) -> usize {
        if self.is_arm() || self.lanes() == 16 { 32 } else { 16 }
    }

    /// Whether there is a fused multiply-add.
    pub const fn has_fma(self) -> bool {
        !matches!(self, Self::Sse2 | Self::Sse42)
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
}

impl Target {
    /// For a back end that can emit all of the instruction set.
    pub const fn full(cpu: Cpu) -> Self {
        Self { cpu, lanes: cpu.isa.lanes(), registers: cpu.isa.registers() }
    }

    /// For a back end that stops at 128 bits.
    pub const fn narrow(cpu: Cpu) -> Self {
        let registers = if cpu.isa.is_arm() { 32 } else { 16 };
        Self { cpu, lanes: 4, registers }
    }
}
