//! Arithmetic in vector registers, on scalar floats too, with expansions of what AVX2 lacks.

use tensorkiln_ir::kernel::{BinaryOp, CompareOp, Inst, Lane, Type, UnaryOp, Var};

use super::{Selector, is_long, width_of};
use crate::opcode::Opcode::{self, *};
use crate::program::{Constant, MASK, Reg, Regs};

/// The form for `part`, of those for vectors of `f32` and of `f64`, and for one of each.
pub fn float_form(part: Type, forms: [Opcode; 4]) -> Opcode {
    forms[usize::from(is_long(part)) + 2 * usize::from(part.lanes == 1)]
}

impl Selector<'_> {
    pub fn unary(&mut self, op: UnaryOp, part: Type, a: Reg) -> Reg {
        // A scalar form keeps the other lanes of its first source, and would wait for them.
        let (sources, width) = (&[a, a][..1 + usize::from(part.lanes == 1)], width_of(part));
        let mode = match op {
            UnaryOp::Sqrt => {
                return self.op(
                    float_form(part, [Vsqrtps, Vsqrtpd, Vsqrtss, Vsqrtsd]),
                    width,
                    sources,
                );
            }
            UnaryOp::Nearest => 8,
            UnaryOp::Floor => 9,
            UnaryOp::Ceil => 10,
        };
        self.op_with(
            float_form(part, [Vroundps, Vroundpd, Vroundss, Vroundsd]),
            width,
            sources,
            mode,
        )
    }

    pub fn fma(&mut self, part: Type, a: Reg, b: Reg, c: Reg) -> Reg {
        let opcode = float_form(part, [Vfmadd231ps, Vfmadd231pd, Vfmadd231ss, Vfmadd231sd]);
        self.op(opcode, width_of(part), &[c, a, b])
    }

    /// `x`, if `var` is `x` with its sign flipped.
    fn negation_of(&self, var: Var) -> Option<Var> {
        let &Inst::Binary(BinaryOp::Xor, x, flipped) = self.nearby(var)? else { return None };
        let sign = Inst::Constant(1 << (self.ty(var).lane.bits() - 1));
        (self.definitions[flipped] == Some(&sign)).then_some(x)
    }

    /// `a * b + c`, by an instruction that also negates one of them if that saves another.
    pub fn multiply_add(&mut self, a: Var, b: Var, c: Var) -> Regs {
        let part = self.part(self.ty(a));
        let (forms, operands) = match [a, b, c].map(|var| self.negation_of(var)) {
            [Some(a), ..] => ([Vfnmadd231ps, Vfnmadd231pd, Vfnmadd231ss, Vfnmadd231sd], [c, a, b]),
            [_, Some(b), _] => {
                ([Vfnmadd231ps, Vfnmadd231pd, Vfnmadd231ss, Vfnmadd231sd], [c, a, b])
            }
            [.., Some(c)] => ([Vfmsub231ps, Vfmsub231pd, Vfmsub231ss, Vfmsub231sd], [c, a, b]),
            _ => return self.each([a, b, c], |s, [a, b, c]| s.fma(part, a, b, c)),
        };
        self.each(operands, |s, sources| s.op(float_form(part, forms), width_of(part), &sources))
    }

    pub fn vector_binary(&mut self, op: BinaryOp, a: Var, b: Var) -> Regs {
        let part = self.part(self.ty(a));
        if !matches!(op, BinaryOp::Shl | BinaryOp::Shr | BinaryOp::ShrUnsigned) {
            return self.each([a, b], |s, [a, b]| s.binary(op, part, a, b));
        }
        let (count, most) = (self.scalar(b), part.lane.bits() as i32 - 1);
        let count = match self.as_integer(count) {
            Some(count) => self.integer(count & i64::from(most)),
            None => self.invariant(b, |s| {
                let count = s.op_with(AndImm, 4, &[count], most);
                s.op(Vmovd, 4, &[count])
            }),
        };
        self.each([a], |s, [a]| s.shift(op, part, a, count))
    }

    /// `count` is below the lane's width: an integer constant, or else in a vector register.
    fn shift(&mut self, op: BinaryOp, part: Type, a: Reg, count: Reg) -> Reg {
        let [variable, fixed] = match (op, is_long(part)) {
            (BinaryOp::Shl, false) => [Vpslld, VpslldImm],
            (BinaryOp::Shl, true) => [Vpsllq, VpsllqImm],
            (BinaryOp::Shr, false) => [Vpsrad, VpsradImm],
            (BinaryOp::Shr, true) if self.machine.has_avx512() => [Vpsraq, VpsraqImm],
            (BinaryOp::Shr, true) => {
                // Flipping the sign bit where it lands, and subtracting it, spreads it upwards.
                let top = self.repeated(part, 1 << 63);
                let [a, top] = [a, top].map(|x| self.shift(BinaryOp::ShrUnsigned, part, x, count));
                let flipped = self.binary(BinaryOp::Xor, part, a, top);
                return self.binary(BinaryOp::Sub, part, flipped, top);
            }
            (_, false) => [Vpsrld, VpsrldImm],
            (_, true) => [Vpsrlq, VpsrlqImm],
        };
        match self.as_integer(count) {
            Some(count) => self.op_with(fixed, width_of(part), &[a], count as i32),
            None => self.op(variable, width_of(part), &[a, count]),
        }
    }

    /// Any operation but a shift.
    pub fn binary(&mut self, op: BinaryOp, part: Type, a: Reg, b: Reg) -> Reg {
        use BinaryOp as B;
        let (width, float) = (width_of(part), part.lane.is_float());
        if self.class(part) == MASK {
            let opcode = if op == B::And {
                Kandw
            } else if op == B::Or {
                Korw
            } else {
                Kxorw
            };
            return self.op(opcode, 16, &[a, b]);
        }
        let integer = |forms: [Opcode; 2]| forms[usize::from(is_long(part))];
        let lacking = part.lane == Lane::I64 && !self.machine.has_avx512();
        let opcode = match (op, float) {
            (B::And, _) => [Vpand, Vandps][usize::from(float)],
            (B::Or, _) => [Vpor, Vorps][usize::from(float)],
            (B::Xor, _) => [Vpxor, Vxorps][usize::from(float)],
            (B::Add, true) => float_form(part, [Vaddps, Vaddpd, Vaddss, Vaddsd]),
            (B::Sub, true) => float_form(part, [Vsubps, Vsubpd, Vsubss, Vsubsd]),
            (B::Mul, true) => float_form(part, [Vmulps, Vmulpd, Vmulss, Vmulsd]),
            (B::Min | B::Max, true) => {
                let forms = match op {
                    B::Min => [Vminps, Vminpd, Vminss, Vminsd],
                    _ => [Vmaxps, Vmaxpd, Vmaxss, Vmaxsd],
                };
                // These give their second source when the two are equal or unordered.
                return self.op(float_form(part, forms), width, &[b, a]);
            }
            (_, true) => float_form(part, [Vdivps, Vdivpd, Vdivss, Vdivsd]),
            (B::Add, _) => integer([Vpaddd, Vpaddq]),
            (B::Sub, _) => integer([Vpsubd, Vpsubq]),
            (B::Mul, _) if lacking => return self.multiply_by_halves(width, a, b),
            (B::Mul, _) => integer([Vpmulld, Vpmullq]),
            _ if lacking => {
                let (low, high) = if op == B::Min { (b, a) } else { (a, b) };
                let takes_b = self.compare(CompareOp::Lt, part, low, high);
                return self.blend(part, takes_b, b, a);
            }
            (B::Min, _) => integer([Vpminsd, Vpminsq]),
            _ => integer([Vpmaxsd, Vpmaxsq]),
        };
        let result = self.op(opcode, width, &[a, b]);
        if op == B::Xor && self.is_repeated(b, u64::MAX) {
            self.complements.insert(result, a);
        }
        result
    }

    /// The product of 64-bit lanes, from three of their 32-bit halves.
    fn multiply_by_halves(&mut self, width: u8, a: Reg, b: Reg) -> Reg {
        let [first, second] = [(a, b), (b, a)].map(|(upper, lower)| {
            let upper = self.op_with(VpsrlqImm, width, &[upper], 32);
            self.op(Vpmuludq, width, &[upper, lower])
        });
        let crossed = match self.program.constant(b) {
            Some(&Constant::Repeated { bits: ..=0xffff_ffff, .. }) => first,
            _ => self.op(Vpaddq, width, &[first, second]),
        };
        let high = self.op_with(VpsllqImm, width, &[crossed], 32);
        let low = self.op(Vpmuludq, width, &[a, b]);
        self.op(Vpaddq, width, &[low, high])
    }
}
