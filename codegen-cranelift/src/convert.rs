//! Conversions between types, by vector where every target has one and else lane by lane.

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::{self, InstBuilder, Value, types};
use tensorkiln_ir::kernel::{Conversion, Lane, Type, Var};

use crate::translate::{Parts, Translator, part_lanes, part_type};

impl Translator<'_> {
    pub(crate) fn convert(&mut self, conversion: Conversion, a: Var, to: Type) -> Parts {
        let (from, part) = (self.ty(a), part_type(to));
        let signed = conversion == Conversion::Signed;
        if conversion == Conversion::Bits {
            return self.each([a], |this, [a]| this.cast(part, a));
        }
        if conversion == Conversion::Half {
            return self.each([a], |this, [a]| this.widen_half(a, part));
        }
        if conversion == Conversion::ToHalf {
            return self.each([a], |this, [a]| this.narrow_half(a, part));
        }
        if to.lanes == 1 || from.lane.bits() == 32 && to.lane.bits() == 32 {
            return self.each([a], |this, [a]| this.convert_part(a, part, signed));
        }
        let parts = self.parts(a);
        match (from.lane, to.lane) {
            (Lane::I32, Lane::I64) => parts.iter().flat_map(|&a| self.widen(a, signed)).collect(),
            (Lane::I64, Lane::I32) => self.low_words(&parts),
            (Lane::I32 | Lane::F32, Lane::F64) => {
                let halves = parts.iter().flat_map(|&a| [(a, [0, 1, 2, 3]), (a, [2, 3, 2, 3])]);
                let widened = halves.map(|(a, words)| {
                    let low = self.pick_words(words.map(|word| (a, word)));
                    let low = self.cast(part_type(from), low);
                    let wide = match from.lane {
                        Lane::F32 => return self.builder.ins().fvpromote_low(low),
                        _ => self.widen(low, signed)[0],
                    };
                    self.convert_part(wide, part, signed)
                });
                widened.collect()
            }
            (Lane::F64, Lane::F32) => {
                let narrowed = parts.chunks(2).map(|pair| {
                    let [a, b] = [pair[0], pair[1]].map(|half| self.builder.ins().fvdemote(half));
                    let joined = self.pick_words([(a, 0), (a, 1), (b, 0), (b, 1)]);
                    self.cast(part, joined)
                });
                narrowed.collect()
            }
            _ => {
                let (mut result, width) = (self.constant(to, 0), part_lanes(to));
                for lane in 0..to.lanes {
                    let scalar = self.extract(a, lane);
                    let scalar = self.convert_part(scalar, part.lane_type(), signed);
                    let vector = &mut result[lane / width];
                    *vector = self.builder.ins().insertlane(*vector, scalar, (lane % width) as u8);
                }
                result
            }
        }
    }

    fn repeated_word(&mut self, ty: ir::Type, word: u32) -> Value {
        match ty.is_vector() {
            true => self.vector_constant(ty, [word; 4]),
            false => self.builder.ins().iconst(ty, i64::from(word)),
        }
    }

    /// `below` where the integer `a` is less than `limit`, and elsewhere `other`.
    fn if_below(&mut self, a: Value, limit: Value, below: Value, other: Value) -> Value {
        let is_below = self.builder.ins().icmp(IntCC::SignedLessThan, a, limit);
        match self.builder.func.dfg.value_type(a).is_vector() {
            true => self.builder.ins().bitselect(is_below, below, other),
            false => self.builder.ins().select(is_below, below, other),
        }
    }

    fn narrow_half(&mut self, a: Value, ty: ir::Type) -> Value {
        let floats = self.builder.func.dfg.value_type(a);
        let [low, half, rebias, infinite, quiet, normal, nan] =
            [0x7fff_ffff, 126 << 23, 0xc800_0fff, 0x7c00, 0x7e00, 113 << 23, 0x7f80_0001]
                .map(|word| self.repeated_word(ty, word));
        let bits = self.cast(ty, a);
        let magnitude = self.builder.ins().band(bits, low);
        let kept = self.builder.ins().ushr_imm_u(magnitude, 13);
        let [one, fraction] = [1, 0x3ff].map(|word| self.repeated_word(ty, word));
        // The exponent's new bias comes with just under half a unit, and an odd last bit adds the rest.
        let (odd, biased) =
            (self.builder.ins().band(kept, one), self.builder.ins().iadd(magnitude, rebias));
        let rounded = self.builder.ins().iadd(biased, odd);
        let rounded = self.builder.ins().ushr_imm_u(rounded, 13);
        let large = self.builder.ins().smin(rounded, infinite);
        // Adding a half rounds a small value at a subnormal's last place.
        let [positive, addend] = [magnitude, half].map(|word| self.cast(floats, word));
        let aligned = self.builder.ins().fadd(positive, addend);
        let aligned = self.cast(ty, aligned);
        let small = self.builder.ins().isub(aligned, half);
        let payload = self.builder.ins().band(kept, fraction);
        let (number, other) = (
            self.if_below(magnitude, normal, small, large),
            self.builder.ins().bor(payload, quiet),
        );
        let unsigned = self.if_below(magnitude, nan, number, other);
        let sign = self.builder.ins().bxor(bits, magnitude);
        let sign = self.builder.ins().ushr_imm_u(sign, 16);
        self.builder.ins().bor(unsigned, sign)
    }

    /// A subnormal `f16` goes by way of an integer, so that no flushing mode can touch it.
    fn widen_half(&mut self, a: Value, to: ir::Type) -> Value {
        let ty = self.builder.func.dfg.value_type(a);
        let words = [0x7fff, 0x8000, 0x400, 0x7c00, 112 << 23, 103 << 23];
        let [low, sign, normal, infinite, rebias, unit] =
            words.map(|word| self.repeated_word(ty, word));
        let (magnitude, sign) = (self.builder.ins().band(a, low), self.builder.ins().band(a, sign));
        let (count, unit) = (self.builder.ins().fcvt_from_sint(to, magnitude), self.cast(to, unit));
        let small = self.builder.ins().fmul(count, unit);
        let small = self.cast(ty, small);
        let shifted = self.builder.ins().ishl_imm_u(magnitude, 13);
        let finite = self.builder.ins().iadd(shifted, rebias);
        let mut bits = self.builder.ins().iadd(finite, rebias);
        for (limit, below) in [(infinite, finite), (normal, small)] {
            bits = self.if_below(magnitude, limit, below, bits);
        }
        let sign = self.builder.ins().ishl_imm_u(sign, 16);
        let bits = self.builder.ins().bor(bits, sign);
        self.cast(to, bits)
    }

    fn convert_part(&mut self, a: Value, to: ir::Type, signed: bool) -> Value {
        let from = self.builder.func.dfg.value_type(a).lane_type();
        let emit = self.builder.ins();
        match (from.is_float(), to.lane_type().is_float(), signed) {
            (true, true, _) if from == types::F32 => emit.fpromote(to, a),
            (true, true, _) => emit.fdemote(to, a),
            (true, false, true) => emit.fcvt_to_sint_sat(to, a),
            (true, false, false) => emit.fcvt_to_uint_sat(to, a),
            (false, true, true) => emit.fcvt_from_sint(to, a),
            (false, true, false) => emit.fcvt_from_uint(to, a),
            _ if from == types::I64 => emit.ireduce(to, a),
            (.., true) => emit.sextend(to, a),
            (.., false) => emit.uextend(to, a),
        }
    }
}
