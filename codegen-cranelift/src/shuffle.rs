//! Moving lanes.
//!
//! Cranelift shuffles bytes, and on x86 recognises the patterns that have an instruction of their
//! own. Anything else costs two `pshufb` there, and a library call before SSSE3. So lanes are
//! handled as 32-bit words, in steps that are each such a pattern.

use cranelift_codegen::ir::{InstBuilder, Value, types};
use tensorkiln_ir::kernel::{Lane, Var};

use crate::translate::{Parts, Translator, part_lanes, part_type};

impl Translator<'_> {
    /// A scalar as a vector holds it.
    pub(crate) fn as_lane(&mut self, scalar: Var) -> Value {
        let value = self.scalar(scalar);
        match self.ty(scalar).lane {
            Lane::Mask => self.builder.ins().bmask(types::I32, value),
            _ => value,
        }
    }

    pub(crate) fn extract(&mut self, vector: Var, lane: usize) -> Value {
        let (parts, width) = (self.parts(vector), part_lanes(self.ty(vector)));
        let value = self.builder.ins().extractlane(parts[lane / width], (lane % width) as u8);
        if self.ty(vector).lane != Lane::Mask {
            return value;
        }
        let bit = self.builder.ins().band_imm_u(value, 1);
        self.builder.ins().ireduce(types::I8, bit)
    }

    pub(crate) fn insert(&mut self, vector: Var, scalar: Var, lane: usize) -> Parts {
        let (mut parts, width) = (self.parts(vector), part_lanes(self.ty(vector)));
        let (part, scalar) = (&mut parts[lane / width], self.as_lane(scalar));
        *part = self.builder.ins().insertlane(*part, scalar, (lane % width) as u8);
        parts
    }

    pub(crate) fn shuffle(&mut self, a: Var, b: Var, lanes: &[u8]) -> Parts {
        let (ty, sources) = (self.ty(a), [self.parts(a), self.parts(b)].concat());
        let size = 4 / part_lanes(ty);
        let parts = lanes.chunks(part_lanes(ty)).map(|lanes| {
            let words = [0, 1, 2, 3].map(|at| usize::from(lanes[at / size]) * size + at % size);
            let part = self.pick_words(words.map(|word| (sources[word / 4], word as u8 % 4)));
            self.cast(part_type(ty), part)
        });
        parts.collect()
    }

    /// The low half of each 64-bit lane.
    pub(crate) fn low_words(&mut self, parts: &[Value]) -> Parts {
        let halves = parts.chunks(2).map(|pair| {
            let low = self.pick_words([(pair[0], 0), (pair[0], 2), (pair[1], 0), (pair[1], 2)]);
            self.cast(types::I32X4, low)
        });
        halves.collect()
    }

    /// The vector of these 32-bit words of any parts. Its type is any of 128 bits.
    pub(crate) fn pick_words(&mut self, picks: [(Value, u8); 4]) -> Value {
        let a = picks[0].0;
        let b = picks.iter().map(|pick| pick.0).find(|&part| part != a).unwrap_or(a);
        let words = picks.map(|(part, word)| if part == a { word } else { word + 4 });
        if words == [0, 1, 2, 3] {
            return a;
        }
        let by_halves = picks[1].0 == a && picks[2].0 == b && picks[3].0 == b;
        let interleaves = matches!(words, [0, 4, 1, 5] | [2, 6, 3, 7]);
        let two_parts = picks.iter().all(|pick| pick.0 == a || pick.0 == b);
        if two_parts && (by_halves || interleaves || self.isa.is_arm()) {
            let bytes = words.map(|word| [0, 1, 2, 3].map(|byte| 4 * word + byte));
            return self.pick_bytes(a, b, bytes.as_flattened());
        }
        let [low, high] = [0, 2].map(|at| match (picks[at], picks[at + 1]) {
            (first, second) if first.0 == second.0 => [first, second],
            (first, second) => {
                let pair = self.pick_words([first, first, second, second]);
                [(pair, 0), (pair, 2)]
            }
        });
        self.pick_words([low[0], low[1], high[0], high[1]])
    }

    pub(crate) fn pick_bytes(&mut self, a: Value, b: Value, bytes: &[u8]) -> Value {
        let first = self.cast(types::I8X16, a);
        let second = if a == b { first } else { self.cast(types::I8X16, b) };
        let mask = self.builder.func.dfg.immediates.push(bytes.into());
        self.builder.ins().shuffle(first, second, mask)
    }
}
