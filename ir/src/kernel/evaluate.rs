//! What each instruction does to the bits of one lane. The caller drops bits past the lane's width.

use super::{BinaryOp, CompareOp, Conversion, Count, Dot, Lane, UnaryOp};

pub(super) fn signed(lane: Lane, bits: u64) -> i64 {
    if lane == Lane::I32 { (bits as i32).into() } else { bits as i64 }
}

fn float(lane: Lane, bits: u64) -> f64 {
    if lane == Lane::F32 { f32::from_bits(bits as u32).into() } else { f64::from_bits(bits) }
}

/// An `f64` has more than twice the digits of an `f32`, so the basic operations round alike
/// whether they are done in `f32`, or in `f64` and then rounded.
fn rounded(lane: Lane, value: f64) -> u64 {
    if lane == Lane::F32 { (value as f32).to_bits().into() } else { value.to_bits() }
}

pub(super) fn unary(op: UnaryOp, lane: Lane, a: u64) -> u64 {
    let function = match op {
        UnaryOp::Sqrt => f64::sqrt,
        UnaryOp::Floor => f64::floor,
        UnaryOp::Ceil => f64::ceil,
        UnaryOp::Nearest => f64::round_ties_even,
    };
    rounded(lane, function(float(lane, a)))
}

pub(super) fn count(count: Count, lane: Lane, a: u64) -> u64 {
    u64::from(match count {
        Count::Ones => a.count_ones(),
        Count::LeadingZeros => a.leading_zeros() - (64 - lane.bits()),
        Count::TrailingZeros => a.trailing_zeros().min(lane.bits()),
    })
}

pub(super) fn binary(op: BinaryOp, lane: Lane, a: u64, b: u64) -> u64 {
    let (x, y, count) = (float(lane, a), float(lane, b), b as u32 % lane.bits());
    match (op, lane.is_float()) {
        (BinaryOp::Add, true) => rounded(lane, x + y),
        (BinaryOp::Sub, true) => rounded(lane, x - y),
        (BinaryOp::Mul, true) => rounded(lane, x * y),
        (BinaryOp::Div, true) => rounded(lane, x / y),
        (BinaryOp::Add, false) => a.wrapping_add(b),
        (BinaryOp::Sub, false) => a.wrapping_sub(b),
        (BinaryOp::Mul, false) => a.wrapping_mul(b),
        (BinaryOp::Div, false) => a / b.max(1),
        (BinaryOp::Min, _) if compare(CompareOp::Lt, lane, b, a) => b,
        (BinaryOp::Max, _) if compare(CompareOp::Lt, lane, a, b) => b,
        (BinaryOp::Min | BinaryOp::Max, _) => a,
        (BinaryOp::And, _) => a & b,
        (BinaryOp::Or, _) => a | b,
        (BinaryOp::Xor, _) => a ^ b,
        (BinaryOp::Shl, _) => a << count,
        (BinaryOp::Shr, _) => (signed(lane, a) >> count) as u64,
        (BinaryOp::ShrUnsigned, _) => a >> count,
    }
}

pub(super) fn fma(lane: Lane, operands: [u64; 3]) -> u64 {
    let [a, b, c] = operands.map(|bits| float(lane, bits));
    match lane {
        Lane::F32 => libm::fmaf(a as f32, b as f32, c as f32).to_bits().into(),
        _ => libm::fma(a, b, c).to_bits(),
    }
}

pub(super) fn compare(op: CompareOp, lane: Lane, a: u64, b: u64) -> bool {
    let order = match op {
        CompareOp::LtUnsigned | CompareOp::LeUnsigned => a.partial_cmp(&b),
        _ if lane.is_float() => float(lane, a).partial_cmp(&float(lane, b)),
        _ => signed(lane, a).partial_cmp(&signed(lane, b)),
    };
    order.map_or(op == CompareOp::Ne, |order| match op {
        CompareOp::Eq => order.is_eq(),
        CompareOp::Ne => order.is_ne(),
        CompareOp::Lt | CompareOp::LtUnsigned => order.is_lt(),
        CompareOp::Le | CompareOp::LeUnsigned => order.is_le(),
    })
}

pub(super) fn convert(conversion: Conversion, from: Lane, to: Lane, bits: u64) -> u64 {
    let is_signed = conversion == Conversion::Signed;
    let (whole, real) =
        (if is_signed { signed(from, bits).into() } else { i128::from(bits) }, float(from, bits));
    match (from.is_float(), to, is_signed) {
        _ if conversion == Conversion::Bits => bits,
        _ if conversion == Conversion::Half => {
            half::f16::from_bits(bits as u16).to_f32().to_bits().into()
        }
        _ if conversion == Conversion::ToHalf => {
            half::f16::from_f32(f32::from_bits(bits as u32)).to_bits().into()
        }
        (true, Lane::I32, true) => real as i32 as u64,
        (true, Lane::I32, false) => (real as u32).into(),
        (true, Lane::I64, true) => real as i64 as u64,
        (true, Lane::I64, false) => real as u64,
        (true, ..) => rounded(to, real),
        (false, Lane::F32, _) => (whole as f32).to_bits().into(),
        (false, Lane::F64, _) => (whole as f64).to_bits(),
        (false, ..) => whole as u64,
    }
}

pub(super) fn dot(dot: Dot, [sum, a, b]: [u64; 3]) -> u64 {
    let products = (0..32).step_by(if dot == Dot::I16 { 16 } else { 8 }).map(|shift| {
        let (a, b) = (a >> shift, b >> shift);
        match dot {
            Dot::I16 => i64::from(a as i16) * i64::from(b as i16),
            Dot::U8I8 | Dot::U8I8Halves => i64::from(a as u8) * i64::from(b as i8),
            Dot::I8 => i64::from(a as i8) * i64::from(b as i8),
        }
    });
    if dot != Dot::U8I8Halves {
        return sum.wrapping_add_signed(products.sum());
    }
    let products: Vec<i64> = products.collect();
    let halves = products.chunks(2).zip([0, 16]).map(|(pair, shift)| {
        let pair = (pair[0] + pair[1]).clamp(i16::MIN.into(), i16::MAX.into());
        u64::from((sum >> shift).wrapping_add_signed(pair) as u16) << shift
    });
    halves.sum()
}
