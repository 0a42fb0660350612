//! Division and shifts of integers, which vectors have no instructions for.

use tensorkiln_ir::DType;
use tensorkiln_ir::kernel::{BinaryOp, Builder, CompareOp, Conversion, Lane, Var};

use super::Emitter;
use super::convert::wrap;

/// `value`, negated where `sign` is -1 and not 0.
fn negate_if(b: &mut Builder, value: Var, sign: Var) -> Var {
    let flipped = b.xor(value, sign);
    b.sub(flipped, sign)
}

impl<Frame> Emitter<Frame> {
    /// The quotient or the remainder of operands with equal lanes.
    pub(super) fn divide(&mut self, remainder: bool, dtype: DType, x: Var, y: Var) -> Var {
        let b = &mut self.b;
        let (ty, zero) = (b.ty(x), b.constant(b.ty(x), 0));
        let [x_sign, y_sign] = [x, y].map(|operand| match dtype.is_signed() {
            true => b.immediate(BinaryOp::Shr, operand, i64::from(ty.lane.bits()) - 1),
            false => zero,
        });
        let magnitudes = [negate_if(b, x, x_sign), negate_if(b, y, y_sign)];
        let of_magnitudes = |e: &mut Self, [dividend, divisor]: [Var; 2]| {
            let b = &mut e.b;
            let quotient = if b.ty(dividend).lanes == 1 {
                b.div(dividend, divisor)
            } else {
                // A quotient of 32-bit numbers is never so near a whole one that an `f64` rounds to it.
                let [dividend, divisor] =
                    [dividend, divisor].map(|it| b.convert(Conversion::Unsigned, it, Lane::F64));
                let quotient = b.div(dividend, divisor);
                b.convert(Conversion::Unsigned, quotient, Lane::I32)
            };
            let multiple = b.mul(quotient, divisor);
            if remainder { b.sub(dividend, multiple) } else { quotient }
        };
        let magnitude = match ty.lane {
            Lane::I32 => of_magnitudes(self, magnitudes),
            _ => self.each_lane(magnitudes, of_magnitudes),
        };
        let b = &mut self.b;
        let sign = if remainder { x_sign } else { b.xor(x_sign, y_sign) };
        let (undefined, result) =
            (b.compare(CompareOp::Eq, y, zero), negate_if(b, magnitude, sign));
        b.select(undefined, zero, result)
    }

    pub(super) fn shift(&mut self, left: bool, dtype: DType, x: Var, mut count: Var) -> Var {
        let x = self.b.splat(x, self.b.ty(x).lanes.max(self.b.ty(count).lanes));
        let (b, bits) = (&mut self.b, 8 * dtype.size() as i64);
        let within = b.compare_to(CompareOp::LtUnsigned, count, bits);
        let op = match (left, dtype.is_signed()) {
            (true, _) => BinaryOp::Shl,
            (false, true) => BinaryOp::Shr,
            (false, false) => BinaryOp::ShrUnsigned,
        };
        if op == BinaryOp::Shr {
            let most = b.constant(b.ty(count), bits as u64 - 1);
            count = b.select(within, count, most);
        }
        let shifted = match b.ty(count).lanes {
            1 => b.binary(op, x, count),
            // One shift for each bit of the counts.
            _ => (0..bits.ilog2()).fold(x, |x, bit| {
                let own = b.immediate(BinaryOp::And, count, 1 << bit);
                let (stays, moved) =
                    (b.compare_to(CompareOp::Eq, own, 0), b.immediate(op, x, 1 << bit));
                b.select(stays, x, moved)
            }),
        };
        if op == BinaryOp::Shr {
            return shifted;
        }
        let (within, zero) = (b.splat(within, b.ty(x).lanes), b.constant(b.ty(x), 0));
        let result = b.select(within, shifted, zero);
        wrap(b, result, dtype)
    }
}
