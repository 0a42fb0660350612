//! Each encoding, by its fields.

use super::Offset::{self, Added, Subtracted};
use super::{ACTIVATION_BLOCK, Bits, Factor, Fields, Numbers};
use crate::{DType, Result, ensure};

const fn bits(start: usize, run: usize, width: usize) -> Bits {
    Bits { start, run, width, skip: 0 }
}

/// As [`bits`], of the top bits of one run of bytes.
const fn top(start: usize, run: usize, width: usize) -> Bits {
    Bits { start, run, width, skip: 8 - width }
}

const fn numbers(count: usize, parts: &'static [&'static [Bits]], middle: i32) -> Numbers {
    Numbers { count, parts, middle, signed: false }
}

const fn signed(count: usize, parts: &'static [&'static [Bits]]) -> Numbers {
    Numbers { count, parts, middle: 128, signed: true }
}

const fn half(start: usize) -> Factor {
    Factor { start, dtype: DType::F16, count: 1, multipliers: None }
}

const fn times(start: usize, multipliers: Numbers) -> Factor {
    Factor { multipliers: Some(multipliers), ..half(start) }
}

const fn block(bytes: usize, codes: Numbers, scale: Factor) -> Fields {
    Fields { bytes, codes, table: None, scale, offset: None }
}

impl Fields {
    const fn with(self, offset: Offset, factor: Factor) -> Self {
        Self { offset: Some((offset, factor)), ..self }
    }

    const fn through(self, table: &'static [i8; 16]) -> Self {
        Self { table: Some(table), ..self }
    }
}

/// Of q4_k and q5_k. The first four have a byte each; the others have a nibble each, and the top
/// two bits of those bytes.
const K_SCALES: Factor =
    times(0, numbers(8, &[&[bits(4, 4, 6)], &[bits(12, 4, 4), top(4, 4, 2)]], 0));
const K_MINIMUMS: Factor =
    times(2, numbers(8, &[&[bits(8, 4, 6)], &[top(12, 4, 4), top(8, 4, 2)]], 0));
const NON_LINEAR: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

macro_rules! encodings {
    ($($variant:ident $name:literal $number:literal: $fields:expr;)*) => {
        /// How a run of weights is stored.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Encoding {
            $(#[doc = concat!("GGUF's `", $name, "`.")] $variant,)*
            /// ONNX Runtime's `MatMulNBits`.
            NBits(NBits),
        }

        impl Encoding {
            /// The encodings of GGUF files.
            pub const GGUF: &[Self] = &[$(Self::$variant),*];

            /// Its number in a GGUF file, and its name.
            pub const fn gguf_type(self) -> Option<(u32, &'static str)> {
                match self {
                    $(Self::$variant => Some(($number, $name)),)*
                    Self::NBits(_) => None,
                }
            }

            /// The layout of a block.
            pub fn fields(self) -> Fields {
                match self {
                    $(Self::$variant => { const FIELDS: Fields = $fields; FIELDS })*
                    Self::NBits(own) => own.fields(),
                }
            }
        }
    };
}

encodings! {
    Q8_0 "q8_0" 8: block(34, signed(32, &[&[bits(2, 32, 8)]]), half(0));
    Q4_0 "q4_0" 2: block(18, numbers(32, &[&[bits(2, 16, 4)]], 8), half(0));
    Q5_0 "q5_0" 6: block(22, numbers(32, &[&[bits(6, 16, 4), bits(2, 1, 1)]], 16), half(0));
    Q4K "q4_k" 12: block(144, numbers(256, &[&[bits(16, 32, 4)]], 0), K_SCALES)
        .with(Subtracted, K_MINIMUMS);
    Q5K "q5_k" 13: block(176, numbers(256, &[&[bits(48, 32, 4), bits(16, 32, 1)]], 0), K_SCALES)
        .with(Subtracted, K_MINIMUMS);
    Q6K "q6_k" 14: block(
        210,
        numbers(256, &[&[bits(0, 64, 4), bits(128, 32, 2)]], 32),
        times(208, signed(16, &[&[bits(192, 16, 8)]])),
    );
    Q4_1 "q4_1" 3: block(20, numbers(32, &[&[bits(4, 16, 4)]], 0), half(0)).with(Added, half(2));
    Q5_1 "q5_1" 7: block(24, numbers(32, &[&[bits(8, 16, 4), bits(4, 1, 1)]], 0), half(0))
        .with(Added, half(2));
    Q2K "q2_k" 10: block(
        84,
        numbers(256, &[&[bits(16, 32, 2)]], 0),
        times(80, numbers(16, &[&[bits(0, 16, 4)]], 0)),
    ).with(Subtracted, times(82, numbers(16, &[&[top(0, 16, 4)]], 0)));
    Q3K "q3_k" 11: block(
        110,
        numbers(256, &[&[bits(32, 32, 2), bits(0, 32, 1)]], 4),
        times(108, numbers(16, &[&[bits(96, 8, 4), bits(104, 4, 2)]], 32)),
    );
    IQ4NL "iq4_nl" 20: block(18, numbers(32, &[&[bits(2, 16, 4)]], 0), half(0)).through(&NON_LINEAR);
    IQ4XS "iq4_xs" 23: block(
        136,
        numbers(256, &[&[bits(8, 16, 4)]], 0),
        times(0, numbers(8, &[&[bits(4, 1, 4), bits(2, 1, 2)]], 32)),
    ).through(&NON_LINEAR);
}

/// How the zero points of [`NBits`] are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ZeroPoint {
    /// Not at all: each is the middle of the codes' range.
    Middle,
    /// As `u8`.
    Byte,
    /// As `f32`.
    Float,
}

/// The three tensors of `MatMulNBits`, side by side: a block has its codes, lowest bits first, then
/// its scale, then its zero point. Two of ONNX Runtime's blocks of 16 make one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NBits {
    pub(super) bits: u8,
    pub(super) block: u16,
    pub(super) half_scales: bool,
    pub(super) zero: ZeroPoint,
}

impl NBits {
    const BITS: [usize; 3] = [2, 4, 8];
    const BLOCKS: [usize; 9] = [16, 32, 64, 128, 256, 512, 1024, 2048, 4096];

    /// With a scale for each `block` values, which is an `f16` or an `f32`.
    pub fn new(bits: usize, block: usize, half_scales: bool, zero: ZeroPoint) -> Result<Self> {
        ensure!(Self::BITS.contains(&bits), Unsupported, "{bits} bits are not supported");
        ensure!(
            Self::BLOCKS.contains(&block),
            Unsupported,
            "a block of {block} is not supported: powers of 2 from 16 to 4096 are"
        );
        Ok(Self { bits: bits as u8, block: block as u16, half_scales, zero })
    }

    pub(super) fn all() -> impl Iterator<Item = Self> {
        let sizes = Self::BITS.into_iter().flat_map(|bits| Self::BLOCKS.map(|block| (bits, block)));
        let kinds = [ZeroPoint::Middle, ZeroPoint::Byte, ZeroPoint::Float];
        let zeros = sizes.flat_map(move |(bits, block)| kinds.map(|zero| (bits, block, zero)));
        zeros
            .flat_map(|(bits, block, zero)| {
                [false, true].map(|half| Self::new(bits, block, half, zero))
            })
            .flatten()
    }

    fn fields(self) -> Fields {
        const PARTS: [&[&[Bits]]; 3] =
            [&[&[bits(0, 1, 2)]], &[&[bits(0, 1, 4)]], &[&[bits(0, 1, 8)]]];
        let length = usize::from(self.block).max(ACTIVATION_BLOCK);
        let (count, mut end) =
            (length / usize::from(self.block), length * usize::from(self.bits) / 8);
        let mut next = |dtype: DType| {
            end += count * dtype.size();
            Factor { start: end - count * dtype.size(), dtype, count, multipliers: None }
        };
        let scale = next(if self.half_scales { DType::F16 } else { DType::F32 });
        let (middle, zero) = match self.zero {
            ZeroPoint::Middle => (1 << (self.bits - 1), None),
            ZeroPoint::Byte => (0, Some(next(DType::U8))),
            ZeroPoint::Float => (0, Some(next(DType::F32))),
        };
        let codes = numbers(length, PARTS[usize::from(self.bits) / 4], middle);
        Fields { offset: zero.map(|zero| (Offset::ZeroPoint, zero)), ..block(end, codes, scale) }
    }
}
