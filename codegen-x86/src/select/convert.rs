//! Conversions between types. Those of unsigned 64-bit integers go lane by lane before AVX-512.

use tensorkiln_ir::kernel::{self, BinaryOp, CompareOp, Conversion, Lane, Memory, Type, Var};

use super::{Selector, is_long, width_of};
use crate::opcode::Condition;
use crate::opcode::Opcode::*;
use crate::program::{Reg, Regs};

impl Selector<'_> {
    fn number(&mut self, part: Type, value: f64) -> Reg {
        let bits = if is_long(part) { value.to_bits() } else { (value as f32).to_bits().into() };
        self.repeated(part, bits)
    }

    pub fn convert(&mut self, conversion: Conversion, a: Var, ty: Type) -> Regs {
        let (from, to) = (self.part(self.ty(a)), self.part(ty));
        let signed = conversion == Conversion::Signed;
        match (conversion, from.lane, to.lane) {
            (Conversion::Half, ..) => self.widen_halves(a),
            (Conversion::Bits, ..) if ty.lanes > 1 => self.parts(a),
            (Conversion::Bits, _, Lane::F32 | Lane::F64) => {
                self.each([a], |s, [a]| s.op(Vmovd, width_of(from), &[a]))
            }
            (Conversion::Bits, ..) => self.each([a], |s, [a]| s.op(VmovdOut, width_of(to), &[a])),
            _ if ty.lanes == 1 => self.each([a], |s, [a]| s.convert_scalar(signed, from, to, a)),
            (_, Lane::I64, Lane::I32) => self.low_words(&self.parts(a), self.ty(a)),
            (_, Lane::I64, _) | (_, Lane::F32 | Lane::F64, Lane::I64)
                if !signed && !self.machine.has_avx512() =>
            {
                self.convert_each_lane(signed, a, ty)
            }
            _ if from.lanes > to.lanes => {
                let halves = self.parts(a).into_iter().flat_map(|a| [(a, 0), (a, to.lanes)]);
                let convert = |(a, first)| {
                    let half = self.piece(a, first, to.lanes);
                    self.convert_part(signed, from.lane.by(to.lanes), to, half)
                };
                halves.map(convert).collect()
            }
            _ => {
                let each = to.lane.by(from.lanes);
                let parts = self.each([a], |s, [a]| s.convert_part(signed, from, each, a));
                self.pick_lanes(&parts, each, ty, |lane| lane)
            }
        }
    }

    /// The low halves of the lanes of `a` side by side, if that is how they came.
    pub fn packed_halves(&self, a: Var) -> Option<Regs> {
        let came_packed = match self.definitions[a]? {
            kernel::Inst::Load(access) => access.memory.bytes(Lane::I32) == 2,
            inst => matches!(inst, kernel::Inst::Convert(Conversion::ToHalf, _)),
        };
        self.other_forms.get(&a).filter(|_| came_packed).cloned()
    }

    /// The `f16` of each lane as an `i32`, and the same packed.
    pub fn narrow_halves(&mut self, a: Var) -> (Regs, Option<Regs>) {
        let part = Lane::I32.by(self.part(self.ty(a)).lanes);
        // The immediate asks for the nearest, whatever the thread's rounding mode.
        let packed = self.each([a], |s, [a]| s.op_with(Vcvtps2ph, width_of(part).max(16), &[a], 0));
        let extend = |&halves| match part.lanes {
            1 => {
                let word = self.op(VmovdOut, 4, &[halves]);
                self.op(Movzx16, 4, &[word])
            }
            _ => self.extend(halves, Memory::U16, part),
        };
        (packed.iter().map(extend).collect(), Some(packed))
    }

    fn widen_halves(&mut self, a: Var) -> Regs {
        let part = self.part(self.ty(a));
        let loaded = self.packed_halves(a);
        let packed = loaded.unwrap_or_else(|| match part.lanes {
            1 => self.each([a], |s, [a]| s.op(Vmovd, 4, &[a])),
            _ => self.each([a], |s, [a]| s.pack(a, Memory::U16, part)),
        });
        packed.iter().map(|&halves| self.op(Vcvtph2ps, width_of(part).max(16), &[halves])).collect()
    }

    fn convert_each_lane(&mut self, signed: bool, a: Var, ty: Type) -> Regs {
        let (from, part) = (self.ty(a).lane.by(1), self.part(ty));
        let mut parts = Regs::from_elem(self.repeated(part, 0), self.part_count(ty));
        for lane in 0..ty.lanes {
            let (before, own) = (self.extract(a, lane), lane / part.lanes);
            let after = self.convert_scalar(signed, from, ty.lane.by(1), before);
            parts[own] = self.with_lane(part, parts[own], lane % part.lanes, after);
        }
        parts
    }

    /// `from` and `to` have as many lanes, and each fits one register.
    fn convert_part(&mut self, signed: bool, from: Type, to: Type, a: Reg) -> Reg {
        let (width, native) =
            (width_of(from).max(width_of(to)), signed || self.machine.has_avx512());
        let forms = match (from.lane, to.lane) {
            (Lane::I64, _) if !self.machine.has_avx512() => return self.float_of_long(to, a),
            (Lane::F32 | Lane::F64, Lane::I64) if !self.machine.has_avx512() => {
                return self.long_of_float(from, a);
            }
            (Lane::F32, Lane::F64) => [Vcvtps2pd; 2],
            (Lane::F64, Lane::F32) => [Vcvtpd2ps; 2],
            (Lane::F32 | Lane::F64, _) => return self.saturate(signed, from, to, a),
            (Lane::I32, Lane::I64) => [Vpmovzxdq, Vpmovsxdq],
            (Lane::I32, _) if !native => {
                // Each half converts exactly, so the sum rounds once.
                let (low, unit) = (self.repeated(from, 0xffff), self.number(to, 65536.0));
                let high = self.op_with(VpsrldImm, width_of(from), &[a], 16);
                let low = self.binary(BinaryOp::And, from, a, low);
                let [high, low] = [high, low].map(|half| self.convert_part(true, from, to, half));
                return self.fma(to, high, unit, low);
            }
            (Lane::I32, Lane::F32) => [Vcvtudq2ps, Vcvtdq2ps],
            (Lane::I32, _) => [Vcvtudq2pd, Vcvtdq2pd],
            (_, Lane::F32) => [Vcvtuqq2ps, Vcvtqq2ps],
            _ => [Vcvtuqq2pd, Vcvtqq2pd],
        };
        self.op(forms[usize::from(signed)], width, &[a])
    }

    /// Signed 64-bit integers as floats, on AVX2. Each half goes into the fraction of a float that is
    /// large enough to hold it, and their sum rounds once.
    fn float_of_long(&mut self, to: Type, mut a: Reg) -> Reg {
        use BinaryOp::{Add, And, Or, Sub, Xor};
        let (long, double, width) =
            (Lane::I64.by(to.lanes), Lane::F64.by(to.lanes), 8 * to.lanes as u8);
        if to.lane == Lane::F32 {
            // So that the `f64` is exact, one bit stands for all the last ones of a number too long for it.
            let [last, middle, top] =
                [0x7ff, 1 << 53, 1 << 54].map(|bits| self.repeated(long, bits));
            let (dropped, raised) =
                (self.binary(And, long, a, last), self.binary(Add, long, a, middle));
            let sticky = self.binary(Add, long, dropped, last);
            let marked = self.binary(Or, long, a, sticky);
            let short = self.op(Vandnps, width, &[last, marked]);
            let fits = self.compare(CompareOp::LtUnsigned, long, raised, top);
            a = self.blend(long, fits, a, short);
        }
        let (low_unit, high_unit) = (2_f64.powi(52), 2_f64.powi(84) + 2_f64.powi(63));
        let [low, high, both] =
            [low_unit, high_unit, high_unit + low_unit].map(|it| self.number(double, it));
        let (low, upper) = (
            self.op_with(Vblendps, width, &[a, low], 0xaa),
            self.op_with(VpsrlqImm, width, &[a], 32),
        );
        let high = self.binary(Xor, long, upper, high);
        let high = self.binary(Sub, double, high, both);
        let sum = self.binary(Add, double, high, low);
        if to.lane == Lane::F32 { self.op(Vcvtpd2ps, width, &[sum]) } else { sum }
    }

    /// Floats as signed 64-bit integers, on AVX2. Adding a large float to each half of the whole
    /// part leaves that half in the low bits.
    fn long_of_float(&mut self, from: Type, mut a: Reg) -> Reg {
        use BinaryOp::{Add, And, Max, Min, Mul, Xor};
        let (double, width) = (Lane::F64.by(from.lanes), 8 * from.lanes as u8);
        if from.lane == Lane::F32 {
            a = self.op(Vcvtps2pd, width, &[a]);
        }
        let [least, limit, down, up, rounder] = [
            -(2_f64.powi(63)),
            2_f64.powi(63),
            0.5_f64.powi(32),
            -(2_f64.powi(32)),
            1.5 * 2_f64.powi(52),
        ]
        .map(|value| self.number(double, value));
        let (is_number, above) = (
            self.compare(CompareOp::Eq, double, a, a),
            self.compare(CompareOp::Le, double, limit, a),
        );
        let held = [(And, is_number), (Max, least), (Min, limit)]
            .into_iter()
            .fold(a, |a, (op, other)| self.binary(op, double, a, other));
        // The immediate asks to round towards 0.
        let whole = self.op_with(Vroundpd, width, &[held], 11);
        let scaled = self.binary(Mul, double, whole, down);
        let high = self.unary(kernel::UnaryOp::Floor, double, scaled);
        let low = self.fma(double, high, up, whole);
        let [high, low] = [high, low].map(|half| self.binary(Add, double, half, rounder));
        let high = self.op_with(VpsllqImm, width, &[high], 32);
        let joined = self.op_with(Vblendps, width, &[low, high], 0xaa);
        // The limit has wrapped to the least integer, whose complement is the greatest.
        self.binary(Xor, double, joined, above)
    }

    /// Floats to integers. For what is out of range, the signed instructions give the least integer
    /// and the unsigned ones the greatest.
    fn saturate(&mut self, signed: bool, from: Type, to: Type, a: Reg) -> Reg {
        let (width, bits) = (width_of(from).max(width_of(to)), to.lane.bits() as i32);
        let [unsigned_form, signed_form] = match (is_long(from), is_long(to)) {
            (false, false) => [Vcvttps2udq, Vcvttps2dq],
            (false, true) => [Vcvttps2uqq, Vcvttps2qq],
            (true, false) => [Vcvttpd2udq, Vcvttpd2dq],
            (true, true) => [Vcvttpd2uqq, Vcvttpd2qq],
        };
        let [zero, middle] = [0.0, 2_f64.powi(bits - 1)].map(|value| self.number(from, value));
        if signed {
            let is_number = self.compare(CompareOp::Eq, from, a, a);
            let a = self.blend(from, is_number, a, zero);
            if (from.lane, to.lane) == (Lane::F64, Lane::I32) {
                let most = self.number(from, i32::MAX.into());
                let a = self.binary(BinaryOp::Min, from, most, a);
                return self.op(signed_form, width, &[a]);
            }
            let (whole, above) =
                (self.op(signed_form, width, &[a]), self.compare(CompareOp::Le, from, middle, a));
            if !self.machine.has_avx512() {
                return self.binary(BinaryOp::Xor, to, whole, above);
            }
            let most = self.repeated(to, (1 << (bits - 1)) - 1);
            return self.blend(to, above, most, whole);
        }
        let a = self.binary(BinaryOp::Max, from, zero, a);
        if self.machine.has_avx512() {
            return self.op(unsigned_form, width, &[a]);
        }
        if is_long(from) {
            // A whole number of this size converts exactly after moving into the signed range.
            let (most, top) = (self.number(from, u32::MAX.into()), self.repeated(to, 1 << 31));
            let a = self.binary(BinaryOp::Min, from, most, a);
            let a = self.unary(kernel::UnaryOp::Floor, from, a);
            let lowered = self.binary(BinaryOp::Sub, from, a, middle);
            let whole = self.op(signed_form, width, &[lowered]);
            return self.binary(BinaryOp::Xor, to, whole, top);
        }
        // From the middle on, the first conversion gives the top bit and the second the others.
        let (lowered, limit) =
            (self.binary(BinaryOp::Sub, from, a, middle), self.number(from, 2_f64.powi(32)));
        let [first, second] = [a, lowered].map(|value| self.op(signed_form, width, &[value]));
        let is_upper = self.op_with(VpsradImm, width, &[first], 31);
        let others = self.binary(BinaryOp::And, to, is_upper, second);
        let (whole, above) = (
            self.binary(BinaryOp::Or, to, first, others),
            self.compare(CompareOp::Le, from, limit, a),
        );
        self.binary(BinaryOp::Or, to, whole, above)
    }

    fn convert_scalar(&mut self, signed: bool, from: Type, to: Type, a: Reg) -> Reg {
        match (from.lane, to.lane) {
            (Lane::I64, Lane::I32) => a,
            (Lane::I32, Lane::I64) if signed => self.op(Movsxd, 8, &[a]),
            (Lane::I32, Lane::I64) => self.op(Mov, 4, &[a]),
            (Lane::F32, Lane::F64) => self.op(Vcvtss2sd, 16, &[a, a]),
            (Lane::F64, Lane::F32) => self.op(Vcvtsd2ss, 16, &[a, a]),
            (Lane::F32 | Lane::F64, _) => self.saturate_scalar(signed, from, to, a),
            _ if signed => {
                let (opcode, zero) =
                    (if is_long(to) { Vcvtsi2sd } else { Vcvtsi2ss }, self.repeated(to, 0));
                self.op(opcode, width_of(from), &[zero, a])
            }
            (Lane::I32, _) => {
                let wide = self.convert_scalar(false, from, Type::I64, a);
                self.convert_scalar(true, Type::I64, to, wide)
            }
            _ => {
                // A number with its top bit set is halved, keeping its last bit for the rounding.
                let (half, last) =
                    (self.op_with(ShrImm, 8, &[a], 1), self.op_with(AndImm, 8, &[a], 1));
                let (halved, zero) = (self.op(Or, 8, &[half, last]), self.integer(0));
                let is_large = self.compare_integers(Condition::Less, 8, a, zero);
                let fitting = self.choose(is_large, halved, a);
                let float = self.convert_scalar(true, from, to, fitting);
                let top = self.op_with(ShrImm, 8, &[a], 63);
                let top = self.convert_scalar(true, from, to, top);
                self.fma(to, float, top, float)
            }
        }
    }

    fn saturate_scalar(&mut self, signed: bool, from: Type, to: Type, a: Reg) -> Reg {
        let (opcode, bits) = (if is_long(from) { Vcvttsd2si } else { Vcvttss2si }, to.lane.bits());
        let at_least = |s: &mut Self, power: u32| {
            let bound = s.number(from, 2_f64.powi(power as i32));
            s.order_floats(CompareOp::Le, from.lane, bound, a)
        };
        let mut whole = self.op(opcode, if signed { width_of(to) } else { 8 }, &[a]);
        if !signed && is_long(to) {
            let (middle, top) = (self.number(from, 2_f64.powi(63)), self.integer(i64::MIN));
            let lowered = self.binary(BinaryOp::Sub, from, a, middle);
            let others = self.op(opcode, 8, &[lowered]);
            let (upper, is_upper) = (self.op(Or, 8, &[others, top]), at_least(self, 63));
            whole = self.choose(is_upper, upper, whole);
        }
        let size = bits - u32::from(signed);
        let (most, above) = (self.repeated(to, u64::MAX >> (64 - size)), at_least(self, size));
        let (whole, zero) = (self.choose(above, most, whole), self.integer(0));
        // A NaN fails either test.
        let least = if signed { a } else { self.repeated(from, 0) };
        let stands = self.order_floats(CompareOp::Le, from.lane, least, a);
        self.choose(stands, whole, zero)
    }
}
