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

    /// A subnormal `f16` goes by way of an integer, so that no flushing mode can touch it.
    fn widen_half(&mut self, a: Value, to: ir::Type) -> Value {
        let ty = self.builder.func.dfg.value_type(a);
        let words = [0x7fff, 0x8000, 0x400, 0x7c00, 112 << 23, 103 << 23];
        let [low, sign, normal, infinite, rebias, unit] =
            words.map(|word: u32| match ty.is_vector() {
                true => self.vector_constant(ty, [word; 4]),
                false => self.builder.ins().iconst(ty, i64::from(word)),
            });
        let (magnitude, sign) = (self.builder.ins().band(a, low), self.builder.ins().band(a, sign));
        let (count, unit) = (self.builder.ins().fcvt_from_sint(to, magnitude), self.cast(to, unit));
        let small = self.builder.ins().fmul(count, unit);
        let small = self.cast(ty, small);
        let shifted = self.builder.ins().ishl_imm_u(magnitude, 13);
        let finite = self.builder.ins().iadd(shifted, rebias);
        let mut bits = self.builder.ins().iadd(finite, rebias);
        for (limit, below) in [(infinite, finite), (normal, small)] {
            let is_below = self.builder.ins().icmp(IntCC::SignedLessThan, magnitude, limit);
            bits = match ty.is_vector() {
                true => self.builder.ins().bitselect(is_below, below, bits),
                false => self.builder.ins().select(is_below, below, bits),
            };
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
