//! How weights are packed, which is a choice apart from the instructions that will read them.

use tensorkiln_ir::Isa;
use tensorkiln_ir::kernel::Dot;

/// All that the graph passes and fusion know of a processor. Programs with one layout share their
/// packed weights, and code for any instruction set can read any layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    /// The `f32` values of a vector. A panel is a whole number of vectors wide.
    pub lanes: usize,
    /// The most vectors across a panel.
    pub panel_vectors: usize,
    /// The instruction that multiplies 8-bit tensors. Without one, they are widened to 16 bits.
    pub byte_dot: Option<Dot>,
    /// The instruction that multiplies block-quantized weights.
    pub block_dot: Dot,
}

impl Layout {
    /// The layout that `isa` reads fastest.
    pub const fn for_isa(isa: Isa) -> Self {
        let (byte_dot, block_dot) = match isa {
            Isa::Sse2 => (None, Dot::U8I8),
            Isa::Sse42 | Isa::Avx2 | Isa::Avx512 => (Some(Dot::U8I8Halves), Dot::U8I8Halves),
            Isa::Avx2Vnni | Isa::Avx512Vnni => (Some(Dot::U8I8), Dot::U8I8),
            Isa::Neon => (None, Dot::I8),
            Isa::NeonDot => (Some(Dot::I8), Dot::I8),
            Isa::NeonI8mm => (Some(Dot::U8I8), Dot::I8),
        };
        // What leaves registers for six rows of accumulators.
        Self { lanes: isa.lanes(), panel_vectors: isa.registers() / 8, byte_dot, block_dot }
    }

    /// A layout that each of `isas` reads well. If there are several, they are of x86-64.
    pub fn for_all(isas: &[Isa]) -> Self {
        if let [only] = *isas {
            return Self::for_isa(only);
        }
        // AVX2 has the narrowest panels of the sets that matter, and its bytes suit VNNI too.
        let lanes = isas.iter().map(|isa| isa.lanes()).max().unwrap_or(4);
        Self { lanes, ..Self::for_isa(Isa::Avx2) }
    }
}
