//! Floats as integers in the same order, which compare sooner and leave no case for NaN.
//!
//! A row's keys are a spare slot, then a key for each column with NaN above every threshold, and, if
//! any split needs them, the same with NaN below.

use tensorkiln_ir::DType;
use tensorkiln_ir::graph::Split;
use tensorkiln_ir::kernel::{BinaryOp, Builder, CompareOp, Conversion, Lane, Var};

pub fn lane(dtype: DType) -> Lane {
    if dtype == DType::F32 { Lane::I32 } else { Lane::I64 }
}

/// The key that no other is above.
pub fn highest(dtype: DType) -> i64 {
    if dtype == DType::F32 { i32::MAX.into() } else { i64::MAX }
}

/// The key of a split's threshold. That of zero is the greater of the two zeros' keys.
pub fn threshold(dtype: DType, split: &Split) -> i64 {
    let number = split.threshold + 0.0;
    let bits = match dtype {
        DType::F32 => i64::from((number as f32).to_bits() as i32),
        _ => number.to_bits() as i64,
    };
    if bits < 0 { bits ^ highest(dtype) } else { bits }
}

/// The slot of the key that a split reads.
pub fn slot(columns: usize, split: &Split) -> u32 {
    1 + split.column + if split.nan_is_above { 0 } else { columns as u32 }
}

/// The keys of `x` with NaN above, and with NaN below.
pub fn of(b: &mut Builder, dtype: DType, x: Var) -> [Var; 2] {
    let bits = b.convert(Conversion::Bits, x, lane(dtype));
    let sign = b.immediate(BinaryOp::Shr, bits, (lane(dtype).bits() - 1).into());
    let flip = b.immediate(BinaryOp::And, sign, highest(dtype));
    let (key, is_number) = (b.xor(bits, flip), b.compare(CompareOp::Eq, x, x));
    [highest(dtype), !highest(dtype)].map(|nan| {
        let nan = b.constant(b.ty(key), nan as u64);
        b.select(is_number, key, nan)
    })
}

/// The `i64` 1 if a scalar key is above a threshold, and else 0.
pub fn is_above(b: &mut Builder, key: Var, threshold: Var) -> Var {
    if b.ty(key).lane == Lane::I64 {
        let (is_above, one, zero) = (b.compare(CompareOp::Lt, threshold, key), b.int(1), b.int(0));
        return b.select(is_above, one, zero);
    }
    let [key, threshold] = [key, threshold].map(|it| b.convert(Conversion::Signed, it, Lane::I64));
    let difference = b.sub(threshold, key);
    b.immediate(BinaryOp::ShrUnsigned, difference, 63)
}
