//! The block encodings of quantized weights, and their reference meaning.
//!
//! A block holds small whole numbers and the scales that turn them into floats. Each encoding is a
//! row of [`Fields`], from which the interpreter, packing and the block tile all follow.

mod fields;
mod table;

use std::fmt;
use std::str::FromStr;

pub use self::fields::{Bits, Factor, Fields, Numbers, Offset};
pub use self::table::{Encoding, NBits, ZeroPoint};
use crate::{Array, Error, Result, bail, ensure};

/// The activations that share one scale: see [`quantize`].
pub const ACTIVATION_BLOCK: usize = 32;

impl Encoding {
    /// The values in one block: a multiple of [`ACTIVATION_BLOCK`].
    pub fn block_len(self) -> usize {
        self.fields().codes.count
    }

    /// The bytes of one block.
    pub fn block_bytes(self) -> usize {
        self.fields().bytes
    }

    /// The `f32` values of `u8` blocks that lie along the last axis.
    pub fn dequantize(self, blocks: &Array) -> Result<Array> {
        let (mut shape, fields) = (blocks.shape().to_vec(), &self.fields());
        let whole = shape.last().is_some_and(|bytes| bytes % fields.bytes == 0);
        ensure!(whole, "{} is not made of {self} blocks", blocks.ty());
        let last = shape.len() - 1;
        shape[last] = shape[last] / fields.bytes * fields.codes.count;
        let values = (blocks.bytes().chunks_exact(fields.bytes))
            .flat_map(|block| (0..fields.codes.count).map(move |at| fields.value(block, at)));
        Array::from_vec(values.collect(), &shape)
    }

    /// GGUF's encodings, and one or more of each kind of [`NBits`], for tests to go through.
    pub fn samples() -> impl Iterator<Item = Self> {
        use ZeroPoint::{Byte, Float, Middle};
        let own = [(4, 32, Middle), (4, 16, Byte), (2, 64, Float), (8, 128, Byte), (8, 16, Float)];
        let own = own.into_iter().zip([false, true].into_iter().cycle());
        let own =
            own.filter_map(|((bits, block, zero), half)| NBits::new(bits, block, half, zero).ok());
        Self::GGUF.iter().copied().chain(own.map(Self::NBits))
    }
}

/// GGUF's names are those of its tools. Saved graphs and node lists store these names.
impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::NBits(NBits { bits, block, half_scales, zero }) = *self else {
            return f.write_str(self.gguf_type().map_or("", |(_, name)| name));
        };
        let zero = ["", "_u8", "_f32"][zero as usize];
        write!(f, "nbits{bits}_{block}_{}{zero}", if half_scales { "f16" } else { "f32" })
    }
}

impl FromStr for Encoding {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match Self::GGUF
            .iter()
            .copied()
            .chain(NBits::all().map(Self::NBits))
            .find(|it| it.to_string() == name)
        {
            Some(encoding) => Ok(encoding),
            None => bail!(Unsupported, "the encoding {name:?} is not supported"),
        }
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
