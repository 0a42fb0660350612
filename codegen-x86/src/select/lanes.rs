//! Between scalars and vectors, and between vectors and their pieces.
//!
//! Positions are counted in words of four bytes. A joined register remembers its halves, so a
//! vector that is filled lane by lane is built in 16-byte pieces and joined once.

use tensorkiln_ir::kernel::{Lane, Type, Var};

use super::{Selector, is_long, width_of};
use crate::opcode::Opcode::*;
use crate::program::{Constant, Reg, Regs};

pub fn words_of(lane: Lane) -> usize {
    if lane.bits() == 64 { 2 } else { 1 }
}

impl Selector<'_> {
    /// The 4, 8 or 16 words of `vector` from `first` on, which is a multiple of their number.
    pub fn piece(&mut self, vector: Reg, first: usize, words: usize) -> Reg {
        if let Some(&(each, halves)) = self.joined.get(&vector)
            && words <= each
            && first < 2 * each
        {
            return self.piece(halves[first / each], first % each, words);
        }
        let repeated = matches!(self.program.constant(vector), Some(Constant::Repeated { .. }));
        if first == 0 || repeated || self.uniform.contains(&vector) {
            return vector;
        }
        let opcode = if words == 4 { Vextractf128 } else { Vextractf64x4 };
        self.op_with(opcode, if first < 8 { 32 } else { 64 }, &[vector], (first / words) as i32)
    }

    /// One register of two that have 4 or 8 words each.
    pub fn join(&mut self, halves: [Reg; 2], each: usize) -> Reg {
        let opcode = if each == 4 { Vinsertf128 } else { Vinsertf64x4 };
        let whole = self.op_with(opcode, 8 * each as u8, &halves, 1);
        self.joined.insert(whole, (each, halves));
        whole
    }

    /// A scalar number in every lane of a part.
    pub fn broadcast(&mut self, part: Type, scalar: Reg) -> Reg {
        if let Some(&Constant::Repeated { bits, .. }) = self.program.constant(scalar) {
            return self.repeated(part, bits);
        }
        let low = match part.lane.is_float() {
            true => scalar,
            false => self.op(Vmovd, width_of(part.lane.by(1)), &[scalar]),
        };
        let opcode = if is_long(part) { Vpbroadcastq } else { Vbroadcastss };
        let vector = self.op(opcode, width_of(part), &[low]);
        self.uniform.insert(vector);
        vector
    }

    pub fn splat(&mut self, part: Type, scalar: Var) -> Reg {
        match part.lane {
            Lane::Mask => self.spread_mask(width_of(part), self.scalar(scalar)),
            _ => self.broadcast(part, self.scalar(scalar)),
        }
    }

    /// The number in one lane of a part.
    pub fn lane(&mut self, lane: Lane, part: Reg, at: usize) -> Reg {
        let (words, width) = (words_of(lane), width_of(lane.by(1)));
        let (piece, word) = (self.piece(part, at * words / 4 * 4, 4), (at * words % 4) as i32);
        match (lane.is_float(), word) {
            (true, 0) => piece,
            (true, _) => self.op_with(Vpermilps, 16, &[piece], word | ((word + 1) % 4) << 2),
            (false, 0) => self.op(VmovdOut, width, &[piece]),
            (false, _) => self.op_with(Vpextrd, width, &[piece], word / words as i32),
        }
    }

    pub fn extract(&mut self, vector: Var, at: usize) -> Reg {
        let Type { lane, lanes } = self.part(self.ty(vector));
        let part = self.values[vector][at / lanes];
        match lane {
            Lane::Mask => self.mask_lane(part, at % lanes),
            _ => self.lane(lane, part, at % lanes),
        }
    }

    /// `vector`, of type `part`, with the number in one lane replaced.
    pub fn with_lane(&mut self, part: Type, vector: Reg, at: usize, scalar: Reg) -> Reg {
        let words = part.lanes * words_of(part.lane);
        if words > 4 {
            let mut halves = [0, words / 2].map(|first| self.piece(vector, first, words / 2));
            let (half, own) = (part.lane.by(part.lanes / 2), at / (part.lanes / 2));
            halves[own] = self.with_lane(half, halves[own], at % half.lanes, scalar);
            return self.join(halves, words / 2);
        }
        match (part.lane, at as i32) {
            (Lane::F32, at) => self.op_with(Vinsertps, 16, &[vector, scalar], at << 4),
            (Lane::F64, 0) => self.op_with(Vshufps, 16, &[scalar, vector], 0b11_10_01_00),
            (Lane::F64, _) => self.op_with(Vshufps, 16, &[vector, scalar], 0b01_00_01_00),
            (lane, at) => self.op_with(Vpinsrd, width_of(lane.by(1)), &[vector, scalar], at),
        }
    }

    pub fn insert(&mut self, vector: Var, scalar: Var, at: usize) -> Regs {
        let (part, mut parts) = (self.part(self.ty(vector)), self.parts(vector));
        let scalar = match part.lane {
            Lane::Mask => self.op(Neg, 4, &[self.scalar(scalar)]),
            _ => self.scalar(scalar),
        };
        let before = self.as_lanes(part, parts[at / part.lanes]);
        let after = self.with_lane(part, before, at % part.lanes, scalar);
        parts[at / part.lanes] = self.as_part(part, after);
        parts
    }
}
