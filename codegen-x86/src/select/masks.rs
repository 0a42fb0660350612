//! Comparisons and selections in vector registers.
//!
//! Comparing a part gives a mask in that part's own layout. For 64-bit lanes that is not the layout
//! of a mask in kernel IR, so it is converted; a selection among 64-bit lanes takes it as it was.

use tensorkiln_ir::kernel::{self, BinaryOp, CompareOp, Lane, Type, Var};

use super::vector::float_form;
use super::{Selector, is_long, width_of};
use crate::opcode::Opcode::*;
use crate::program::{GENERAL, Inst, MASK, Reg, Regs};

impl Selector<'_> {
    pub fn compare(&mut self, op: CompareOp, part: Type, a: Reg, b: Reg) -> Reg {
        let (width, long) = (width_of(part), usize::from(is_long(part)));
        let unsigned = matches!(op, CompareOp::LtUnsigned | CompareOp::LeUnsigned);
        if !part.lane.is_float() && !self.machine.has_avx512() {
            let [equal, greater] = [[Vpcmpeqd, Vpcmpgtd], [Vpcmpeqq, Vpcmpgtq]][long];
            let top = self.repeated(part, 1 << (part.lane.bits() - 1));
            let [a, b] =
                [a, b].map(|x| if unsigned { self.op(Vpxor, width, &[x, top]) } else { x });
            let opposite = match op {
                CompareOp::Eq => return self.op(equal, width, &[a, b]),
                CompareOp::Lt | CompareOp::LtUnsigned => return self.op(greater, width, &[b, a]),
                CompareOp::Ne => self.op(equal, width, &[a, b]),
                CompareOp::Le | CompareOp::LeUnsigned => self.op(greater, width, &[a, b]),
            };
            let ones = self.repeated(part, u64::MAX);
            return self.binary(BinaryOp::Xor, part, opposite, ones);
        }
        let opcode = match (part.lane.is_float(), self.machine.has_avx512()) {
            (true, false) => float_form(part, [Vcmpps, Vcmppd, Vcmpss, Vcmpsd]),
            (true, true) => float_form(part, [VcmppsK, VcmppdK, VcmpssK, VcmpsdK]),
            (false, _) if unsigned => [Vpcmpud, Vpcmpuq][long],
            (false, _) => [Vpcmpd, Vpcmpq][long],
        };
        // The predicate, and that for the operands exchanged. For floats, 8 more make it ordered.
        let ordered = if part.lane.is_float() { 8 } else { 0 };
        let (predicate, mirrored) = match op {
            CompareOp::Eq => (0, 0),
            CompareOp::Ne => (4, 4),
            CompareOp::Lt | CompareOp::LtUnsigned => (1, 6 + ordered),
            CompareOp::Le | CompareOp::LeUnsigned => (2, 5 + ordered),
        };
        match self.program.constant(a) {
            Some(_) => self.op_with(opcode, width, &[b, a], mirrored),
            None => self.op_with(opcode, width, &[a, b], predicate),
        }
    }

    /// `yes` where `mask`, in the layout of `part`, is true, and elsewhere `no`.
    pub fn blend(&mut self, part: Type, mask: Reg, yes: Reg, no: Reg) -> Reg {
        let width = width_of(part);
        if self.class(part) == MASK {
            let sides = [self.op(Kandw, 16, &[mask, yes]), self.op(Kandnw, 16, &[mask, no])];
            return self.op(Korw, 16, &sides);
        }
        if self.machine.has_avx512() {
            let opcode = if is_long(part) { Vblendmpd } else { Vblendmps };
            return self.emit(Inst { mask: Some(mask), ..Inst::plain(opcode, width, &[no, yes]) });
        }
        match (self.is_repeated(yes, u64::MAX), self.is_repeated(no, 0)) {
            (true, true) => mask,
            _ if let Some(&opposite) = self.complements.get(&mask) => {
                self.blend(part, opposite, no, yes)
            }
            (true, false) => self.binary(BinaryOp::Or, part, mask, no),
            (false, true) => self.binary(BinaryOp::And, part, mask, yes),
            _ if self.is_repeated(yes, 0) => self.op(Vandnps, width, &[mask, no]),
            _ => self.op(Vblendvps, width, &[no, mask, yes]),
        }
    }

    /// The mask; and for 64-bit lanes, also as they gave it.
    pub fn vector_compare(&mut self, op: CompareOp, a: Var, b: Var) -> (Regs, Option<Regs>) {
        let (ty, part) = (self.ty(a), self.part(self.ty(a)));
        let masks = self.each([a, b], |s, [a, b]| s.compare(op, part, a, b));
        if !is_long(ty) {
            return (masks, None);
        }
        let converted = if !self.machine.has_avx512() {
            self.low_words(&masks, ty)
        } else if masks.len() == self.part_count(Lane::Mask.by(ty.lanes)) {
            masks.clone()
        } else {
            masks.chunks(2).map(|pair| self.op(Kunpckbw, 16, &[pair[1], pair[0]])).collect()
        };
        (converted, Some(masks))
    }

    /// `mask` in the layout of the parts of `ty`.
    fn mask_for(&mut self, mask: Var, ty: Type) -> Regs {
        if ty.lanes == 1 {
            return Regs::from_slice(&[match self.nearby(mask) {
                Some(&kernel::Inst::Compare(op, a, b)) if self.ty(a) == ty => {
                    self.compare(op, ty, self.scalar(a), self.scalar(b))
                }
                _ => self.invariant(mask, |s| s.spread_mask(16, s.scalar(mask))),
            }]);
        }
        let parts = self.parts(mask);
        if !is_long(ty) {
            return parts;
        }
        if let Some(compared) = self.other_forms.get(&mask) {
            return compared.clone();
        }
        let (width, each) = (width_of(self.part(ty)), self.part_count(ty) / parts.len());
        let halves = parts.iter().flat_map(|&part| (0..each).map(move |half| (part, half)));
        let widen = |(part, half)| match self.machine.has_avx512() {
            true if half == 0 => part,
            true => self.op_with(Kshiftrw, 16, &[part], 8),
            false => {
                let half = self.piece(part, 4 * half, 4);
                self.op(Vpmovsxdq, width, &[half])
            }
        };
        halves.map(widen).collect()
    }

    pub fn select(&mut self, mask: Var, a: Var, b: Var) -> Regs {
        let (ty, part) = (self.ty(a), self.part(self.ty(a)));
        if self.class(ty) == GENERAL {
            let test = self.test(mask);
            return self.each([a, b], |s, [a, b]| s.choose(test, a, b));
        }
        let masks = self.mask_for(mask, ty).into_iter().zip(self.parts(a)).zip(self.parts(b));
        masks.map(|((mask, a), b)| self.blend(part, mask, a, b)).collect()
    }

    /// A scalar mask in every lane of a part.
    pub fn spread_mask(&mut self, width: u8, mask: Reg) -> Reg {
        let ones = self.op(Neg, 4, &[mask]);
        if self.machine.has_avx512() {
            return self.op(KmovwIn, 16, &[ones]);
        }
        self.broadcast(Lane::I32.by(usize::from(width) / 4), ones)
    }

    /// One lane of a part of a mask, as a scalar mask.
    pub fn mask_lane(&mut self, mask: Reg, lane: usize) -> Reg {
        let bits = if self.machine.has_avx512() {
            let all = self.op(KmovwOut, 16, &[mask]);
            self.op_with(ShrImm, 4, &[all], lane as i32)
        } else {
            self.lane(Lane::I32, mask, lane)
        };
        self.op_with(AndImm, 4, &[bits], 1)
    }

    pub fn mask_bits(&mut self, mask: Var) -> Reg {
        let part = self.part(self.ty(mask));
        let placed = self.parts(mask).into_iter().enumerate().map(|(number, lanes)| {
            let mut bits = match self.machine.has_avx512() {
                true => self.op(KmovwOut, 16, &[lanes]),
                false => self.op(Vmovmskps, width_of(part), &[lanes]),
            };
            if self.machine.has_avx512() && part.lanes < 16 {
                bits = self.op_with(AndImm, 4, &[bits], (1 << part.lanes) - 1);
            }
            match (number * part.lanes) as i32 {
                0 => bits,
                first => self.op_with(ShlImm, 8, &[bits], first),
            }
        });
        let placed: Regs = placed.collect();
        placed[1..].iter().fold(placed[0], |lower, &bits| self.op(Or, 8, &[lower, bits]))
    }

    /// A part of `ty` as lanes of a vector register, which only a mask register is not.
    pub fn as_lanes(&mut self, part: Type, value: Reg) -> Reg {
        if self.class(part) == MASK { self.op(Vpmovm2d, width_of(part), &[value]) } else { value }
    }

    /// The reverse of [`Selector::as_lanes`].
    pub fn as_part(&mut self, part: Type, lanes: Reg) -> Reg {
        if self.class(part) == MASK { self.op(Vpmovd2m, width_of(part), &[lanes]) } else { lanes }
    }
}
