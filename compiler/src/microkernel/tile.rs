//! The batch-reduce tile, `C += sum of A[i] x B[i]`, under every matrix product and convolution.
//!
//! Operands are read as 32-bit words: one float, or several small integers of consecutive `k`.
//! A is read in place through one pointer for each row, so a convolution needs no im2col copy.
//! B comes in panels, each holding one word of every column for one `k` after another.

use tensorkiln_ir::encoding::ACTIVATION_BLOCK;
use tensorkiln_ir::kernel::{Dot, Var};
use tensorkiln_ir::{DType, Isa};

use super::blocks::Format;
use super::{Lanes, Read};

/// What a tile multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// `f32` by `f32`.
    Float,
    /// `f32` by `f16`, which stays that size in its panels.
    F16,
    /// As `F16`, for `bf16`.
    BF16,
    /// Small integers, summed as `i32`. [`Dot::U8I8Halves`] is only for a B within
    /// [`SMALL_WEIGHT`], and its halves are widened at each step.
    Integer(Dot),
    /// Quantized blocks, which have a tile of their own: see [`blocks`](super::blocks).
    Blocks(Format),
}

impl Kind {
    /// The kind that reads operands of these types.
    pub fn of(a: DType, b: DType, isa: Isa) -> Option<Self> {
        match (a, b) {
            (DType::F32, DType::F32) => Some(Self::Float),
            (DType::F32, DType::F16) => Some(Self::F16),
            (DType::F32, DType::BF16) => Some(Self::BF16),
            (DType::I16, DType::I16) => Some(Self::Integer(Dot::I16)),
            (DType::U8, DType::I8) if has_only_halves(isa) => Some(Self::Integer(Dot::U8I8Halves)),
            (DType::U8, DType::I8) => Some(Self::Integer(Dot::U8I8)),
            (DType::I8, DType::I8) => Some(Self::Integer(Dot::I8)),
            _ => None,
        }
    }

    /// The values of `k` in one word.
    pub const fn depth(self) -> usize {
        match self {
            Self::Float | Self::F16 | Self::BF16 => 1,
            Self::Blocks(_) => ACTIVATION_BLOCK,
            Self::Integer(Dot::I16) => 2,
            Self::Integer(_) => 4,
        }
    }

    /// How a panel's words are read, and the bytes that each takes there.
    pub const fn panel_word(self) -> (Read, usize) {
        match self {
            Self::F16 => (Read::F16, 2),
            Self::BF16 => (Read::BF16, 2),
            _ => (Read::Words, 4),
        }
    }

    /// The words that one pass of a tile's innermost loop covers, for panels of `width` columns.
    /// A pass prefetches one line, so it reads about four.
    pub const fn unroll(self, width: usize) -> usize {
        match (self, width) {
            // LLVM would regroup the additions of several words, and run out of registers.
            (Self::Integer(Dot::I16 | Dot::U8I8Halves), _) | (_, 33..) => 1,
            (_, 17..) => 2,
            _ => 4,
        }
    }

    /// The name of the routine `void (const Arguments *)` for panels of `width` columns.
    pub fn routine(self, width: usize) -> String {
        match self {
            Self::Float => format!("tile_f32_{width}"),
            Self::F16 | Self::BF16 => format!("tile_{self:?}_{width}").to_lowercase(),
            Self::Blocks(format) => format.routine(),
            Self::Integer(dot) => format!("tile_{dot:?}_{width}").to_lowercase(),
        }
    }

    /// `sum + a * b`, for one word in each lane.
    pub fn step(self, l: &Lanes, sum: Var, a: Var, b: Var) -> Var {
        match self {
            Self::Integer(dot @ Dot::U8I8Halves) => {
                l.dot(Dot::I16, sum, l.dot(dot, l.bits(0), a, b), l.bits(0x0001_0001))
            }
            Self::Integer(dot) => l.dot(dot, sum, a, b),
            _ => l.mul_add(a, b, sum),
        }
    }
}

/// Up to this magnitude, two weights times any two bytes cannot saturate an `i16`. Quantizers have
/// an option for it, often called "reduce range".
pub const SMALL_WEIGHT: i8 = 64;

/// Whether the only instruction that multiplies bytes is the one that saturates.
pub const fn has_only_halves(isa: Isa) -> bool {
    matches!(isa, Isa::Sse42 | Isa::Avx2 | Isa::Avx512)
}

/// The most rows of a tile. Their pointers must fit the general registers.
pub const MAX_ROWS: usize = 6;

/// The sets of sums that a tile of one row and `vectors` keeps, each for every so many words. With
/// fewer than eight sums in all, it would wait for the latency of adding to them.
pub const fn partial_sums(vectors: usize) -> usize {
    match vectors {
        ..=2 => 4,
        3..=4 => 2,
        _ => 1,
    }
}

/// The most vectors across a panel that leave room for [`MAX_ROWS`] rows of sums.
pub const fn max_vectors(isa: Isa) -> usize {
    if isa.registers() == 32 { 4 } else { 2 }
}

/// The rows of the next tile, with `left` to go. Seven and eight split evenly, since a tile of one
/// or two rows has too few sums to hide the latency of adding to them.
pub const fn next_rows(left: usize) -> usize {
    match left {
        7 | 8 => 4,
        _ if left < MAX_ROWS => left,
        _ => MAX_ROWS,
    }
}

/// One call of a tile routine: some rows by some panels, over some of `k`. Distances are bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Arguments {
    /// Where each row of A starts.
    pub a_rows: *const *const u8,
    /// The number of rows, at least 1.
    pub rows: usize,
    /// For each tap, the distance from a row's start to the tap's first word.
    pub taps: *const isize,
    /// The number of taps.
    pub tap_count: usize,
    /// Added to each tap's distance.
    pub a_offset: isize,
    /// The words of each tap.
    pub run: usize,
    /// From one word of a tap to the next.
    pub a_step: isize,
    /// The first panel's words for the first `k`. Those for the other `k` follow without gaps.
    pub b: *const u8,
    /// The number of panels.
    pub panels: usize,
    /// From one panel to the next.
    pub panel_stride: isize,
    /// The sums: for each row, the columns of one panel after another.
    pub c: *mut u8,
    /// From one row of sums to the next.
    pub c_stride: isize,
    /// Whether to add to the sums, rather than replace them.
    pub accumulate: usize,
    /// Where the tiles of the first panel start to prefetch. It may be any address.
    pub ahead: *const u8,
    /// From there to where those of the next panel start.
    pub ahead_stride: isize,
    /// Where those of the last panel start instead.
    pub last_ahead: *const u8,
    /// From one prefetch to the next: at most a line, in each pass of the innermost loop.
    pub pace: usize,
    /// From each prefetched address to a second one.
    pub beside: isize,
}
