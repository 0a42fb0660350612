//! The block encodings of quantized weights, as GGUF files store them, and their reference meaning.
//!
//! A block holds small whole numbers and the scales that turn them into floats. This module reads
//! one value at a time and shares nothing with the compiler, so that it can check the compiler.

use std::fmt;

use half::f16;

use crate::{Array, Result, ensure};

/// The activations that share one scale: see [`quantize`].
pub const ACTIVATION_BLOCK: usize = 32;

/// How a run of weights is stored. Each layout lists a block's fields in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Encoding {
    /// An `f16` scale and 32 `i8`.
    Q8_0,
    /// An `f16` scale and 32 nibbles, from which 8 is taken.
    Q4_0,
    /// An `f16` scale, 32 fifth bits and 32 nibbles, from which 16 is taken.
    Q5_0,
    /// Two `f16` factors, a 6-bit scale and minimum for each 32 values, and 256 nibbles.
    Q4K,
    /// As `Q4K`, with 256 fifth bits before the nibbles.
    Q5K,
    /// 256 nibbles, 256 pairs of high bits, an `i8` scale for each 16 values, and an `f16` factor.
    /// 32 is taken from each value.
    Q6K,
}

impl Encoding {
    /// Every encoding.
    pub const ALL: [Self; 6] =
        [Self::Q8_0, Self::Q4_0, Self::Q5_0, Self::Q4K, Self::Q5K, Self::Q6K];

    /// The name as GGUF's tools spell it.
    pub const fn name(self) -> &'static str {
        ["q8_0", "q4_0", "q5_0", "q4_k", "q5_k", "q6_k"][self as usize]
    }

    /// The values in one block.
    pub const fn block_len(self) -> usize {
        match self {
            Self::Q8_0 | Self::Q4_0 | Self::Q5_0 => 32,
            Self::Q4K | Self::Q5K | Self::Q6K => 256,
        }
    }

    /// The bytes of one block.
    pub const fn block_bytes(self) -> usize {
        [34, 18, 22, 144, 176, 210][self as usize]
    }

    /// Where a block's `f16` factors are: that of the scales, then that of the minimums.
    pub const fn factor_offsets(self) -> &'static [usize] {
        match self {
            Self::Q8_0 | Self::Q4_0 | Self::Q5_0 => &[0],
            Self::Q4K | Self::Q5K => &[0, 2],
            Self::Q6K => &[208],
        }
    }

    /// The value at `position` of one block.
    pub fn value(self, block: &[u8], position: usize) -> f32 {
        let half = |at: usize| f16::from_le_bytes([block[at], block[at + 1]]).to_f32();
        let bits = |at: usize, shift: usize, count: u32| (block[at] >> shift) & ((1 << count) - 1);
        let (group, place) = (position / 32, position % 32);
        match self {
            Self::Q8_0 => half(0) * f32::from(block[2 + place] as i8),
            Self::Q4_0 => half(0) * (f32::from(bits(2 + place % 16, place / 16 * 4, 4)) - 8.0),
            Self::Q5_0 => {
                let low = bits(6 + place % 16, place / 16 * 4, 4);
                half(0) * (f32::from(low | bits(2 + place / 8, place % 8, 1) << 4) - 16.0)
            }
            Self::Q4K | Self::Q5K => {
                let [scale, minimum] = [0, 1].map(|which| match group {
                    0..4 => bits(4 + 4 * which + group, 0, 6),
                    _ => bits(8 + group, 4 * which, 4) | bits(4 * which + group, 6, 2) << 4,
                });
                let (start, high) =
                    if self == Self::Q5K { (48, bits(16 + place, group, 1)) } else { (16, 0) };
                let value = bits(start + group / 2 * 32 + place, group % 2 * 4, 4) | high << 4;
                half(0) * f32::from(scale) * f32::from(value) - half(2) * f32::from(minimum)
            }
            Self::Q6K => {
                let (side, quarter) = (group / 4, group % 4);
                let low = bits(side * 64 + quarter % 2 * 32 + place, quarter / 2 * 4, 4);
                let high = bits(128 + side * 32 + place, quarter * 2, 2);
                let scale = f32::from(block[192 + position / 16] as i8);
                half(208) * scale * (f32::from(low | high << 4) - 32.0)
            }
        }
    }

    /// The `f32` values of `u8` blocks that lie along the last axis.
    pub fn dequantize(self, blocks: &Array) -> Result<Array> {
        let mut shape = blocks.shape().to_vec();
        let whole = shape.last().is_some_and(|bytes| bytes % self.block_bytes() == 0);
        ensure!(whole, "{} is not made of {self} blocks", blocks.ty());
        let last = shape.len() - 1;
        shape[last] = shape[last] / self.block_bytes() * self.block_len();
        let values = (blocks.bytes().chunks_exact(self.block_bytes()))
            .flat_map(|block| (0..self.block_len()).map(move |at| self.value(block, at)));
        Array::from_vec(values.collect(), &shape)
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A block's greatest magnitude over 127, and at least the least normal number. It is NaN for a block
/// with a NaN or an infinity.
pub fn activation_scale(block: &[f32]) -> f32 {
    let greatest = block.iter().fold(0.0f32, |greatest, value| greatest.max(value.abs()));
    let finite = block.iter().all(|value| value.is_finite());
    if finite { (greatest / 127.0).max(f32::MIN_POSITIVE) } else { f32::NAN }
}

/// Rounds each block of `f32` activations to what 8 bits and its [`activation_scale`] can hold.
pub fn quantize(activations: &Array) -> Result<Array> {
    let mut values = activations.to_vec::<f32>()?;
    for block in values.chunks_mut(ACTIVATION_BLOCK) {
        let scale = activation_scale(block);
        block.iter_mut().for_each(|value| *value = (*value / scale).round_ties_even() * scale);
    }
    Array::from_vec(values, activations.shape())
}
