//! The batch-reduce tile, `C += sum of A[i] x B[i]`, under every matrix product and convolution.
//!
//! Operands are read as 32-bit words: one float, or several small integers of consecutive `k`.
//! A is read in place through one pointer for each row, so a convolution needs no im2col copy.
//! B comes in panels, each holding one word of every column for one `k` after another.

use std::fmt::{self, Display, Formatter};

use tensorkiln_ir::kernel::{Dot, Var};
use tensorkiln_ir::{DType, Dim, Isa};

use crate::emit::{Lanes, Read};
use crate::layout::Layout;

/// The most rows of a tile. Their pointers must fit the general registers.
pub const MAX_ROWS: usize = 6;

/// Up to this magnitude, two weights times any two bytes cannot saturate an `i16`. Quantizers have
/// an option for it, often called "reduce range".
pub const SMALL_WEIGHT: i8 = 64;

/// What a tile multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Factors {
    F32,
    /// Its words are 64 bits wide.
    F64,
    /// `f32` by `f16`, which stays that size in its panels.
    F16,
    /// As `F16`, for `bf16`.
    BF16,
    /// Small integers, summed as `i32`. [`Dot::U8I8Halves`] is only for a B within
    /// [`SMALL_WEIGHT`], and its halves are widened at each step.
    Integer(Dot),
}

impl Factors {
    /// The values of `k` in one word.
    pub const fn depth(self) -> usize {
        match self {
            Self::F32 | Self::F64 | Self::F16 | Self::BF16 => 1,
            Self::Integer(Dot::I16) => 2,
            Self::Integer(Dot::U8I8 | Dot::U8I8Halves | Dot::I8) => 4,
        }
    }

    pub const fn accumulator(self) -> DType {
        match self {
            Self::F32 | Self::F16 | Self::BF16 => DType::F32,
            Self::F64 => DType::F64,
            Self::Integer(_) => DType::I32,
        }
    }

    /// The lanes of a vector of accumulators, and its registers, if one holds `lanes` of `f32`.
    pub const fn vector(self, lanes: usize) -> (usize, usize) {
        match (self, lanes) {
            (Self::F64, 4) => (4, 2),
            (Self::F64, _) => (lanes / 2, 1),
            _ => (lanes, 1),
        }
    }

    /// How a panel's words are read, and the bytes that each takes there.
    pub const fn panel_word(self) -> (Read, usize) {
        match self {
            Self::F16 => (Read::F16, 2),
            Self::BF16 => (Read::BF16, 2),
            Self::F64 => (Read::Words, 8),
            Self::F32 | Self::Integer(_) => (Read::Words, 4),
        }
    }

    /// `accumulator + a * b`, for one word in each lane.
    pub fn step(self, l: &Lanes, accumulator: Var, a: Var, b: Var) -> Var {
        match self {
            Self::Integer(dot @ Dot::U8I8Halves) => {
                l.dot(Dot::I16, accumulator, l.dot(dot, l.bits(0), a, b), l.bits(0x0001_0001))
            }
            Self::Integer(dot) => l.dot(dot, accumulator, a, b),
            Self::F32 | Self::F64 | Self::F16 | Self::BF16 => l.mul_add(a, b, accumulator),
        }
    }
}

/// The choice of a tile, which is made once, with the layout of B.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    pub factors: Factors,
    /// The columns of a panel.
    pub width: usize,
}

impl Tile {
    /// For a product that has `columns` in all.
    pub fn new(factors: Factors, layout: &Layout, columns: &Dim) -> Self {
        let (lanes, registers) = factors.vector(layout.lanes);
        // One vector is bound by latency, and by loads if there are two or three of four.
        let cost = |vectors: &usize| {
            let slowness = [150, 104, 102, 100][vectors - 1];
            columns.as_usize().unwrap_or(1 << 20).next_multiple_of(vectors * lanes) * slowness
        };
        Self {
            factors,
            width: (1..=layout.panel_vectors / registers).min_by_key(cost).unwrap_or(1) * lanes,
        }
    }

    /// The tile that `isa` runs soonest on the same panels, with the same results.
    pub fn on(self, isa: Isa) -> Self {
        match self.factors {
            Factors::Integer(Dot::U8I8Halves) if isa.has_vnni() => {
                Self { factors: Factors::Integer(Dot::U8I8), ..self }
            }
            _ => self,
        }
    }

    /// The bytes of one word of every column of a panel.
    pub const fn panel_row(self) -> usize {
        self.factors.panel_word().1 * self.width
    }

    /// The words that one pass of the innermost loop covers. A pass prefetches one line, so it reads
    /// about four.
    pub const fn unroll(self) -> usize {
        match (self.factors, self.width) {
            // LLVM would regroup the additions of several words, and run out of registers.
            (Factors::Integer(Dot::I16 | Dot::U8I8Halves), _) | (_, 33..) => 1,
            (_, 17..) => 2,
            _ => 4,
        }
    }
}

impl Display for Tile {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let name = match self.factors {
            Factors::Integer(dot) => format!("{dot:?}"),
            floats => format!("{floats:?}"),
        };
        write!(f, "tile_{}_{}", name.to_lowercase(), self.width)
    }
}
