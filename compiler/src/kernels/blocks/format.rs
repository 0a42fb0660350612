//! How block-quantized weights lie in panels, and how they are read from there.
//!
//! A panel has one column in each lane, so no sum ever crosses lanes. Every encoding is read as
//! `scale * value + minimum`. Values are never negative where the instruction multiplies unsigned
//! bytes by signed ones, as x86's do. The minimum then needs only the sum of the activations.
//!
//! A panel is a run of units, each one block of the encoding for every column. A unit has the
//! [`Section`]s in order, with each item repeated for all columns. Step `j` of a block of 32 is its
//! codes `4j..4j + 4`, one in each byte of a word. Codes of `b` bits take `b` words. From its
//! lowest bit up, each byte holds as many successive steps as fit whole. The bits that are left
//! over hold the last steps, in [pieces](Format::pieces).

use tensorkiln_ir::encoding::{ACTIVATION_BLOCK, Factor, Fields, Offset};
use tensorkiln_ir::kernel::{Dot, Var};
use tensorkiln_ir::{DType, Encoding};

use crate::emit::{Lanes, Read};

/// The panels of one call. Each comes from a plane of its own, which the next call's continues:
/// a core reads several long streams from memory faster than it reads one.
pub const PANELS: usize = 4;

pub const STEPS: usize = ACTIVATION_BLOCK / 4;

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

/// An encoding, and how it is multiplied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Format {
    /// How the weights were stored.
    pub encoding: Encoding,
    /// The product of bytes. Without one, weights are widened to meet `f32` activations.
    pub dot: Option<Dot>,
    /// The columns of a panel.
    pub width: usize,
}

/// A part of a unit. Factors are numbered as in [`Fields::factors`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Section {
    /// A factor's numbers, as they were stored.
    Factor(usize),
    /// Its multipliers, as `i8`.
    Multipliers(usize),
    /// Those of both factors, where they are nibbles: the scale's is the low one.
    SharedMultipliers,
    /// For each block of 32, its words.
    Codes,
}

/// So many `bits` of a step's codes, which lie in each byte of a word.
#[derive(Clone, Copy)]
pub struct Piece {
    pub step: usize,
    pub word: usize,
    /// Their lowest bit in the byte, and in the code.
    pub from: usize,
    pub to: usize,
    pub bits: usize,
}

/// Where a block of 32 is in its panel.
#[derive(Clone, Copy)]
pub struct Block {
    pub unit: Var,
    /// The unit's start, moved on past the multipliers of its earlier blocks.
    pub multipliers: Var,
    /// The same for their codes.
    pub codes: Var,
}

impl Format {
    pub fn fields(self) -> Fields {
        self.encoding.fields()
    }

    /// The blocks of 32 in a unit.
    pub fn blocks(self) -> usize {
        self.encoding.block_len() / ACTIVATION_BLOCK
    }

    /// The parts of a block of 32 that have scales of their own: 1 or 2.
    pub fn parts(self) -> usize {
        self.fields().scale.groups().div_ceil(self.blocks())
    }

    /// The pieces of all steps' codes, each step's from its lowest bits up.
    pub fn pieces(self) -> Vec<Piece> {
        let bits = self.fields().codes.bits();
        let (whole, spare) = (8 / bits, 8 % bits);
        let mut pieces = Vec::from_iter((0..bits * whole).map(|step| Piece {
            step,
            word: step / whole,
            from: step % whole * bits,
            to: 0,
            bits,
        }));
        let mut used = 0;
        while used < bits * spare {
            let (step, word) = (bits * whole + used / bits, used / spare);
            let (from, to) = (used % spare, used % bits);
            let bits = (spare - from).min(bits - to);
            pieces.push(Piece { step, word, from: 8 - spare + from, to, bits });
            used += bits;
        }
        pieces
    }

    /// Each section, with its items for one column and the bytes of an item.
    pub fn sections(self) -> Vec<(Section, usize, usize)> {
        let (fields, mut sections) = (self.fields(), Vec::new());
        let factors = || fields.factors().enumerate();
        sections.extend(factors().map(|(at, it)| (Section::Factor(at), it.count, it.dtype.size())));
        let multipliers = factors().filter_map(|(at, it)| Some((at, it.multipliers?)));
        if multipliers.clone().filter(|(_, it)| it.bits() <= 4 && it.middle == 0).count() == 2 {
            sections.push((Section::SharedMultipliers, fields.scale.groups(), 1));
        } else {
            sections.extend(multipliers.map(|(at, it)| (Section::Multipliers(at), it.count, 1)));
        }
        sections.push((Section::Codes, self.blocks() * fields.codes.bits(), 4));
        sections
    }

    /// Where a section starts in its unit, if there is one.
    fn start(self, section: Section) -> Option<usize> {
        let sections = self.sections();
        let earlier = &sections[..sections.iter().position(|own| own.0 == section)?];
        Some(earlier.iter().map(|(_, items, size)| items * size * self.width).sum())
    }

    pub fn unit_bytes(self) -> usize {
        self.sections().iter().map(|(_, items, size)| items * size * self.width).sum()
    }

    /// The bytes of the codes of one block of 32.
    pub fn block_bytes(self) -> usize {
        4 * self.fields().codes.bits() * self.width
    }

    /// The bits of a value, which are not its code's where there is a table.
    pub fn value_bits(self) -> usize {
        if self.fields().table.is_some() { 8 } else { self.fields().codes.bits() }
    }

    /// Whether values are `i8`. If so, packing flips the top bit of each code.
    pub fn is_signed(self) -> bool {
        self.value_bits() == 8 && self.dot == Some(Dot::I8)
    }

    /// Whether a value's nibbles are multiplied apart, since whole bytes would saturate.
    pub fn is_split(self) -> bool {
        self.value_bits() == 8 && self.dot == Some(Dot::U8I8Halves)
    }

    /// The value whose level is 0.
    fn middle(self) -> i32 {
        let fields = self.fields();
        fields.table.map_or(fields.codes.middle, |_| 128) - if self.is_signed() { 128 } else { 0 }
    }

    pub fn has_minimum(self) -> bool {
        self.middle() != 0 || self.fields().offset.is_some()
    }

    /// The values of one step, a byte each. If they are split: their low and their high nibbles.
    pub fn values(self, l: &Lanes, block: Block, step: usize) -> Vec<Var> {
        let (table, start) = (self.fields().table, self.start(Section::Codes).unwrap_or(0));
        let each_byte = |bits: usize| l.bits(bits as u32 * 0x0101_0101);
        let pieces = self.pieces().into_iter().filter(|piece| piece.step == step);
        let pieces = pieces.map(|Piece { word, from, to, bits, .. }| {
            let word = l.read(Read::Words, block.codes, start + 4 * self.width * word);
            let moved = l.shift_right(word, (from - to) as u32);
            // A table looks at the low nibble alone.
            if bits == 8 || table.is_some() {
                moved
            } else {
                l.and(moved, each_byte(((1 << bits) - 1) << to))
            }
        });
        let codes = pieces.reduce(|low, high| l.or(low, high)).expect("a code has bits");
        let flip = if self.is_signed() { 0 } else { 128 };
        match (table.map(|levels| levels.map(|level| level as u8 ^ flip)), self.is_split()) {
            (None, false) => vec![codes],
            (None, true) => [0, 4].map(|it| l.and(l.shift_right(codes, it), each_byte(15))).into(),
            (Some(table), false) => vec![l.look_up(codes, table)],
            (Some(table), true) => {
                [0, 4].map(|shift| l.look_up(codes, table.map(|it| it >> shift & 15))).into()
            }
        }
    }

    /// The scale of one part of a block, and its minimum if it has one.
    pub fn factors(self, l: &Lanes, block: Block, part: usize) -> Vec<Var> {
        let fields = self.fields();
        let scale = self.factor(l, block, part, (0, fields.scale));
        let middle = (self.middle() != 0).then(|| l.mul(scale, l.float(-self.middle() as f32)));
        let offset = fields.offset.map(|(kind, factor)| {
            let offset = self.factor(l, block, part, (1, factor));
            match kind {
                Offset::Added => offset,
                Offset::Subtracted => l.sub(l.bits(0), offset),
                Offset::ZeroPoint => l.sub(l.bits(0), l.mul(scale, offset)),
            }
        });
        let minimum = middle.into_iter().chain(offset).reduce(|a, b| l.add(a, b));
        [scale].into_iter().chain(minimum).collect()
    }

    fn factor(self, l: &Lanes, block: Block, part: usize, (which, factor): (usize, Factor)) -> Var {
        let start = self.start(Section::Factor(which)).unwrap_or(0);
        let start = start + part % factor.count * factor.dtype.size() * self.width;
        let stored = match factor.dtype {
            DType::F16 => l.read(Read::F16, block.unit, start),
            DType::U8 => l.to_float(l.read(Read::U8, block.unit, start)),
            _ => l.read(Read::Words, block.unit, start),
        };
        let byte = |read, start| l.read(read, block.multipliers, start + part * self.width);
        let own = self.start(Section::Multipliers(which)).map(|start| byte(Read::I8, start));
        let shared = self.start(Section::SharedMultipliers).map(|start| match which {
            0 => l.and(byte(Read::U8, start), l.bits(15)),
            _ => l.shift_right(byte(Read::U8, start), 4),
        });
        own.or(shared).map_or(stored, |multiplier| l.mul(stored, l.to_float(multiplier)))
    }
}
