//! How each element type lives in a register, and conversions between them.
//!
//! A bool is a mask. An 8 or 16-bit integer is an `i32` holding its value, and a 16-bit float is an
//! `f32` that it can hold exactly.

use tensorkiln_ir::kernel::BinaryOp::{Add, And, Or, Shl, Shr, ShrUnsigned};
use tensorkiln_ir::kernel::{Builder, CompareOp, Conversion, Lane, Memory, Var};
use tensorkiln_ir::{DType, Scalar};

pub fn register(dtype: DType) -> Lane {
    match dtype {
        DType::Bool => Lane::Mask,
        DType::I64 | DType::U64 => Lane::I64,
        DType::F64 => Lane::F64,
        _ if dtype.is_float() => Lane::F32,
        _ => Lane::I32,
    }
}

/// How the type is accessed, and the lane that an access has.
pub fn stored(dtype: DType) -> (Memory, Lane) {
    match dtype {
        DType::Bool | DType::U8 => (Memory::U8, Lane::I32),
        DType::I8 => (Memory::I8, Lane::I32),
        DType::I16 => (Memory::I16, Lane::I32),
        DType::U16 | DType::F16 | DType::BF16 => (Memory::U16, Lane::I32),
        _ => (Memory::Whole, register(dtype)),
    }
}

pub fn literal(b: &mut Builder, scalar: Scalar, lanes: usize) -> Var {
    let ty = register(scalar.dtype()).by(lanes);
    match scalar.dtype() {
        dtype if dtype.is_half() => b.number(ty, scalar.to_f64()),
        dtype if dtype.is_float() => b.constant(ty, scalar.bits()),
        _ => b.constant(ty, scalar.to_i128() as u64),
    }
}

/// The register form of what an access loaded.
pub fn decode(b: &mut Builder, bits: Var, dtype: DType) -> Var {
    match dtype {
        DType::Bool => b.compare_to(CompareOp::Ne, bits, 0),
        DType::BF16 => {
            let wide = b.immediate(Shl, bits, 16);
            b.convert(Conversion::Bits, wide, Lane::F32)
        }
        DType::F16 => b.convert(Conversion::Half, bits, Lane::F32),
        _ => bits,
    }
}

/// What an access stores for a register. A 16-bit float is rounded on the way.
pub fn encode(b: &mut Builder, value: Var, dtype: DType) -> Var {
    match dtype {
        DType::Bool => cast(b, value, dtype, DType::I32),
        DType::BF16 => to_bf16(b, value),
        DType::F16 => b.convert(Conversion::ToHalf, value, Lane::I32),
        _ => value,
    }
}

/// Brings an integer that may have overflowed its 8 or 16-bit type back into it.
pub fn wrap(b: &mut Builder, value: Var, dtype: DType) -> Var {
    let bits = 8 * dtype.size() as i64;
    match dtype {
        DType::U8 | DType::U16 => b.immediate(And, value, (1 << bits) - 1),
        DType::I8 | DType::I16 => {
            let high = b.immediate(Shl, value, 32 - bits);
            b.immediate(Shr, high, 32 - bits)
        }
        _ => value,
    }
}

pub fn bitcast(b: &mut Builder, value: Var, from: DType, to: DType) -> Var {
    let bits = encode(b, value, from);
    let bits = b.convert(Conversion::Bits, bits, stored(to).1);
    let bits = wrap(b, bits, if to.is_half() { DType::U16 } else { to });
    decode(b, bits, to)
}

pub fn cast(b: &mut Builder, value: Var, from: DType, to: DType) -> Var {
    let ty = b.ty(value);
    let number = |b: &mut Builder, dtype, n| literal(b, Scalar::from_i64(dtype, n), ty.lanes);
    let by_sign = |dtype| match dtype {
        DType::U32 | DType::U64 => Conversion::Unsigned,
        _ => Conversion::Signed,
    };
    match (from, to) {
        _ if from == to => value,
        (_, DType::Bool) => {
            let zero = number(b, from, 0);
            b.compare(CompareOp::Ne, value, zero)
        }
        (DType::Bool, _) => {
            let (one, zero) = (number(b, to, 1), number(b, to, 0));
            b.select(value, one, zero)
        }
        _ if to.is_half() => {
            let single = cast(b, value, from, DType::F32);
            let rounded = encode(b, single, to);
            decode(b, rounded, to)
        }
        _ if to.is_float() => b.convert(by_sign(from), value, register(to)),
        _ if from.is_float() => {
            let whole = b.convert(by_sign(to), value, register(to));
            if to.size() >= 4 {
                return whole;
            }
            let [low, high] =
                [Scalar::lowest(to), Scalar::highest(to)].map(|s| literal(b, s, ty.lanes));
            let raised = b.max(whole, low);
            b.min(raised, high)
        }
        _ => {
            let resized = b.convert(by_sign(from), value, register(to));
            let holds_all = from.size() < to.size() && (to.is_signed() || !from.is_signed());
            if holds_all { resized } else { wrap(b, resized, to) }
        }
    }
}

/// Drops the low `dropped` bits, rounding to nearest with ties to even.
fn round_off(b: &mut Builder, bits: Var, dropped: i64) -> Var {
    let kept = b.immediate(ShrUnsigned, bits, dropped);
    let odd = b.immediate(And, kept, 1);
    let biased = b.immediate(Add, bits, (1 << (dropped - 1)) - 1);
    let rounded = b.add(biased, odd);
    b.immediate(ShrUnsigned, rounded, dropped)
}

fn to_bf16(b: &mut Builder, value: Var) -> Var {
    let bits = b.convert(Conversion::Bits, value, Lane::I32);
    let number = round_off(b, bits, 16);
    let high = b.immediate(ShrUnsigned, bits, 16);
    let nan = b.immediate(Or, high, 0x40);
    let is_number = b.compare(CompareOp::Eq, value, value);
    b.select(is_number, number, nan)
}
