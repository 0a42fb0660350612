//! How block-quantized weights lie in panels, and how a block of them meets 8-bit activations.
//!
//! A panel has one column in each lane, so no sum ever crosses lanes. A block of 32 weights of
//! each column is decoded into registers once, and then meets every row. All encodings are read
//! as `scale * value + minimum`, with small values that are never negative, since x86 multiplies
//! unsigned bytes by signed ones. The minimum then needs only the sum of the activations.
//!
//! A panel is a run of units, each one block of the encoding for every column. A unit has, each
//! item repeated for all columns: the `f16` factors; for the K encodings, two bytes for each block
//! of 32; and for each block of 32, its words. Step `j` of a block is its values `4j..4j + 4`, one
//! in each byte of a word. With 8 bits, word `j` is step `j`. With fewer, the low nibbles of word
//! `j` are step `j` and the high ones step `j + 4`, and further words hold the other bits: those
//! of successive steps from each byte's lowest bit up.

use tensorkiln_ir::Encoding;
use tensorkiln_ir::encoding::ACTIVATION_BLOCK;
use tensorkiln_ir::kernel::{Dot, Var};

use crate::emit::{Lanes, Read};

/// The panels of one call. Each comes from a plane of its own, which the next call's continues:
/// a core reads several long streams from memory faster than it reads one.
pub const PANELS: usize = 4;

const STEPS: usize = ACTIVATION_BLOCK / 4;

/// Where the parts of one block of one row's activations are. Its 32 `i8` come first.
pub mod activations {
    /// The `f32` scale.
    pub const SCALE: usize = 32;
    /// The sum of the block's values, as an `f32` and scaled.
    pub const SUM: usize = 36;
    /// The same for each half of the block.
    pub const HALF_SUMS: [usize; 2] = [40, 44];
    /// The size of it all.
    pub const BYTES: usize = 48;
}

/// An encoding, and the instruction that multiplies it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Format {
    /// How the weights were stored.
    pub encoding: Encoding,
    /// The product of bytes.
    pub dot: Dot,
}

/// One block of 32 of each column of a panel.
#[derive(Clone, Copy)]
pub struct Decoded {
    values: [Var; STEPS],
    /// The high nibbles, where the products of whole bytes would saturate.
    upper: [Var; STEPS],
    /// For each half of the block.
    scales: [Var; 2],
    minimums: [Var; 2],
}

impl Format {
    /// The bits of one value, which is also the words of one column's block of 32.
    pub const fn bits(self) -> usize {
        match self.encoding {
            Encoding::Q4_0 | Encoding::Q4K => 4,
            Encoding::Q5_0 | Encoding::Q5K => 5,
            Encoding::Q6K => 6,
            Encoding::Q8_0 => 8,
        }
    }

    /// Whether packed values are the encoding's own `i8`, rather than those plus 128.
    pub const fn is_signed(self) -> bool {
        self.bits() == 8 && matches!(self.dot, Dot::I8)
    }

    /// The blocks of 32 in a unit.
    pub const fn blocks(self) -> usize {
        match self.encoding {
            Encoding::Q4K | Encoding::Q5K | Encoding::Q6K => 8,
            Encoding::Q8_0 | Encoding::Q4_0 | Encoding::Q5_0 => 1,
        }
    }

    /// Where a unit's two bytes for each block start, in a panel of `width` columns.
    pub const fn small_scales(self, width: usize) -> usize {
        let factors = if matches!(self.encoding, Encoding::Q4K | Encoding::Q5K) { 2 } else { 1 };
        2 * factors * width
    }

    /// Where a unit's words start.
    pub const fn words(self, width: usize) -> usize {
        self.small_scales(width) + if self.blocks() > 1 { 2 * self.blocks() * width } else { 0 }
    }

    /// The bytes of the words of one block.
    pub const fn block_bytes(self, width: usize) -> usize {
        4 * self.bits() * width
    }

    /// The bytes of one unit.
    pub const fn unit_bytes(self, width: usize) -> usize {
        self.words(width) + self.blocks() * self.block_bytes(width)
    }

    const fn is_split(self) -> bool {
        self.bits() == 8 && matches!(self.dot, Dot::U8I8Halves)
    }

    /// Decodes one block, from the start of its unit, its own two bytes and its own words.
    pub fn decode(self, l: &Lanes, width: usize, [unit, small, words]: [Var; 3]) -> Decoded {
        let (zero, nibbles) = (l.bits(0), l.bits(0x0f0f_0f0f));
        let mut stored = [zero; STEPS];
        for (word, place) in stored.iter_mut().enumerate().take(self.bits()) {
            *place = l.read(Read::Words, words, 4 * width * word);
        }
        let (mut values, mut upper) = (stored, stored);
        for step in 0..STEPS {
            if self.is_split() {
                values[step] = l.and(stored[step], nibbles);
                upper[step] = l.and(l.shift_right(stored[step], 4), nibbles);
            } else if self.bits() < 8 {
                let word = stored[step % 4];
                values[step] = l.and(if step < 4 { word } else { l.shift_right(word, 4) }, nibbles);
            }
            if let extra @ (1 | 2) = self.bits() - 4 {
                let (word, place) = (stored[4 + step * extra / 8], (step * extra % 8) as u32);
                let moved = if place <= 4 {
                    l.shift_left(word, 4 - place)
                } else {
                    l.shift_right(word, place - 4)
                };
                let mask = l.bits(if extra == 1 { 0x1010_1010 } else { 0x3030_3030 });
                values[step] = l.or(values[step], l.and(moved, mask));
            }
        }
        let factor = l.read(Read::F16, unit, 0);
        let middle =
            l.float(if self.is_signed() { 0.0 } else { -((1 << (self.bits() - 1)) as f32) });
        let (scales, minimums) = match self.encoding {
            Encoding::Q4K | Encoding::Q5K => {
                let scale = l.mul(factor, l.to_float(l.read(Read::U8, small, 0)));
                let down = l.sub(zero, l.read(Read::F16, unit, 2 * width));
                ([scale; 2], [l.mul(down, l.to_float(l.read(Read::U8, small, width))); 2])
            }
            Encoding::Q6K => {
                let first = l.mul(factor, l.to_float(l.read(Read::I8, small, 0)));
                let second = l.mul(factor, l.to_float(l.read(Read::I8, small, width)));
                ([first, second], [l.mul(first, middle), l.mul(second, middle)])
            }
            _ => ([factor; 2], [l.mul(factor, middle); 2]),
        };
        Decoded { values, upper, scales, minimums }
    }

    /// `sum` plus the products of a block's columns with one row's activations.
    pub fn accumulate(self, l: &Lanes, block: &Decoded, row: Var, mut sum: Var) -> Var {
        let zero = l.bits(0);
        let parts = if matches!(self.encoding, Encoding::Q6K) { 2 } else { 1 };
        // The steps whose products a 16-bit sum can hold: 8 * 2 * 15 * 127 is below 2^15.
        let run = if self.is_split() { STEPS } else { (128 >> self.bits()).max(1) };
        let row_scale = l.read(Read::Broadcast, row, activations::SCALE);
        let (mut whole, mut low, mut high) = (zero, zero, zero);
        for step in 0..STEPS {
            let (part, bytes) = (step * parts / STEPS, l.read(Read::Broadcast, row, 4 * step));
            if step.is_multiple_of(STEPS / parts) {
                whole = zero;
            }
            if matches!(self.dot, Dot::U8I8Halves) {
                low = l.dot(
                    self.dot,
                    if step.is_multiple_of(run) { zero } else { low },
                    block.values[step],
                    bytes,
                );
                if self.is_split() {
                    high = l.dot(self.dot, high, block.upper[step], bytes);
                }
                if (step + 1).is_multiple_of(run) {
                    whole = l.dot(Dot::I16, whole, low, l.bits(0x0001_0001));
                }
            } else {
                whole = l.dot(self.dot, whole, block.values[step], bytes);
            }
            if (step + 1).is_multiple_of(STEPS / parts) {
                if self.is_split() {
                    whole = l.dot(Dot::I16, whole, high, l.bits(0x0010_0010));
                }
                if !self.is_signed() {
                    let total =
                        if parts == 1 { activations::SUM } else { activations::HALF_SUMS[part] };
                    sum = l.mul_add(block.minimums[part], l.read(Read::Broadcast, row, total), sum);
                }
                sum = l.mul_add(l.to_float(whole), l.mul(block.scales[part], row_scale), sum);
            }
        }
        sum
    }
}
