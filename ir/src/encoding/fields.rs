//! What a block's bytes mean: `scale * level + offset`, with each part in fields of its own.

use crate::{DType, Scalar};

/// Some of the bits of each of a list of small numbers.
///
/// From byte `start` on, each run of `run` bytes gives `width` bits of each of its bytes, from bit
/// `skip` up, and then the next `width` bits of each, and so on.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Bits {
    pub start: usize,
    pub run: usize,
    pub width: usize,
    pub skip: usize,
}

/// A list of whole numbers of at most 8 bits.
#[derive(Clone, Copy, Debug)]
pub struct Numbers {
    /// How many there are.
    pub count: usize,
    /// The list is cut into so many equal parts. Each has its numbers' bits, the lowest first.
    pub parts: &'static [&'static [Bits]],
    /// What is taken from each.
    pub middle: i32,
    /// Whether the top bit of 8 is flipped first, which with a `middle` of 128 reads an `i8`.
    pub signed: bool,
}

/// A float for each of some equal groups of a block's values.
#[derive(Clone, Copy, Debug)]
pub struct Factor {
    /// The first byte of the stored numbers.
    pub start: usize,
    /// Their type: `f16`, `f32` or `u8`.
    pub dtype: DType,
    /// One for the block, or one for each 16 values of a block of 32.
    pub count: usize,
    /// What the one number is multiplied by, for each 16 or 32 values.
    pub multipliers: Option<Numbers>,
}

/// How a block's values are moved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Offset {
    /// `scale * level + offset`.
    Added,
    /// `scale * level - offset`.
    Subtracted,
    /// `scale * (level - offset)`.
    ZeroPoint,
}

/// The layout of one block.
#[derive(Clone, Copy, Debug)]
pub struct Fields {
    /// Its size.
    pub bytes: usize,
    /// One for each value.
    pub codes: Numbers,
    /// The level of each code, where that is not the code itself.
    pub table: Option<&'static [i8; 16]>,
    /// What levels are multiplied by.
    pub scale: Factor,
    /// What moves them, if anything.
    pub offset: Option<(Offset, Factor)>,
}

impl Bits {
    /// How often a run's bytes are gone through.
    pub const fn planes(self) -> usize {
        (8 - self.skip) / self.width
    }

    fn read(self, block: &[u8], position: usize) -> u8 {
        let (run, plane) =
            (position / self.run / self.planes(), position / self.run % self.planes());
        let byte = block[self.start + run * self.run + position % self.run];
        byte >> (self.skip + plane * self.width) & u8::MAX >> (8 - self.width)
    }
}

impl Numbers {
    /// The bits of each.
    pub fn bits(&self) -> usize {
        self.parts[0].iter().map(|bits| bits.width).sum()
    }

    fn read(&self, block: &[u8], position: usize) -> i32 {
        let each = self.count / self.parts.len();
        let from_the_top = self.parts[position / each].iter().rev();
        let stored = from_the_top.fold(0, |upper, bits| {
            upper << bits.width | i32::from(bits.read(block, position % each))
        });
        (stored ^ if self.signed { 128 } else { 0 }) - self.middle
    }
}

impl Factor {
    /// The groups of a block.
    pub fn groups(&self) -> usize {
        self.multipliers.map_or(self.count, |numbers| numbers.count)
    }

    /// For the value at `position` of a block of `length`.
    fn read(&self, block: &[u8], position: usize, length: usize) -> f32 {
        let size = self.dtype.size();
        let bytes = &block[self.start + position * self.count / length * size..][..size];
        let bits = bytes.iter().rfold(0, |upper, &byte| upper << 8 | u64::from(byte));
        let stored = Scalar::from_bits(self.dtype, bits).to_f64() as f32;
        let times = |all: Numbers| stored * all.read(block, position * all.count / length) as f32;
        self.multipliers.map_or(stored, times)
    }
}

impl Fields {
    /// The scale, and then the offset if there is one.
    pub fn factors(&self) -> impl Iterator<Item = Factor> + Clone + use<> {
        [self.scale].into_iter().chain(self.offset.map(|(_, factor)| factor))
    }

    /// The value at `position` of one block.
    pub fn value(&self, block: &[u8], position: usize) -> f32 {
        let code = self.codes.read(block, position);
        let level = self.table.map_or(code as f32, |table| table[code as usize].into());
        let read = |factor: Factor| factor.read(block, position, self.codes.count);
        match self.offset {
            None => read(self.scale) * level,
            Some((Offset::Added, offset)) => read(self.scale) * level + read(offset),
            Some((Offset::Subtracted, offset)) => read(self.scale) * level - read(offset),
            Some((Offset::ZeroPoint, zero)) => read(self.scale) * (level - read(zero)),
        }
    }

    /// Makes any bytes a block of finite values: its scales small, and perhaps subnormal.
    pub fn tame(&self, block: &mut [u8]) {
        for factor in self.factors().filter(|factor| factor.dtype.is_float()) {
            let size = factor.dtype.size();
            for number in block[factor.start..].chunks_mut(size).take(factor.count) {
                number[size - 1] = number[size - 1] & 0x87 | if size == 4 { 0x38 } else { 0 };
            }
        }
    }
}
