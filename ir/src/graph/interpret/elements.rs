//! The elementwise functions, on one element.
//!
//! Floats compute in `f64` and round once. For arithmetic and square roots of narrower types that
//! is exactly their own IEEE result, since `f64` has more than twice their digits.

use crate::graph::{Binary, Compare, Unary};
use crate::{DType, Scalar};

fn wrapped(dtype: DType, value: i128) -> Scalar {
    Scalar::from_bits(dtype, value as u64)
}

impl Unary {
    /// The function's value at `x`, whose type it must be defined for.
    pub fn apply(self, x: Scalar) -> Scalar {
        let dtype = x.dtype();
        let sign = 1 << (8 * dtype.size() - 1);
        let function: fn(f64) -> f64 = match self {
            Self::Neg if dtype.is_float() => return Scalar::from_bits(dtype, x.bits() ^ sign),
            Self::Abs if dtype.is_float() => return Scalar::from_bits(dtype, x.bits() & !sign),
            Self::Neg => return wrapped(dtype, -x.to_i128()),
            Self::Abs => return wrapped(dtype, x.to_i128().abs()),
            Self::Not if dtype == DType::Bool => return Scalar::from_bits(dtype, x.bits() ^ 1),
            Self::Not => return Scalar::from_bits(dtype, !x.bits()),
            Self::Sqrt => f64::sqrt,
            Self::Floor => f64::floor,
            Self::Ceil => f64::ceil,
            Self::Round => f64::round_ties_even,
            Self::Exp => f64::exp,
            Self::Expm1 => f64::exp_m1,
            Self::Log => f64::ln,
            Self::Log1p => f64::ln_1p,
            Self::Tanh => f64::tanh,
            Self::Sigmoid => |x| x.min(0.0).exp() / (1.0 + (-x.abs()).exp()),
            Self::Erf => libm::erf,
            // MinGW's own lose digits near their roots.
            Self::Sin => libm::sin,
            Self::Cos => libm::cos,
            Self::Tan => libm::tan,
            Self::Asin => f64::asin,
            Self::Acos => f64::acos,
            Self::Atan => f64::atan,
            Self::Sinh => f64::sinh,
            Self::Cosh => f64::cosh,
            Self::Asinh => libm::asinh,
            // `libm` gives a number for some large negative values.
            Self::Acosh => |x| if x < 1.0 { f64::NAN } else { libm::acosh(x) },
            Self::Atanh => libm::atanh,
        };
        Scalar::from_f64(dtype, function(x.to_f64()))
    }
}

impl Binary {
    /// The function's value at two elements of one type, which it must be defined for.
    pub fn apply(self, a: Scalar, b: Scalar) -> Scalar {
        let dtype = a.dtype();
        if let Self::Min | Self::Max = self {
            let (low, high) = if self == Self::Min { (b, a) } else { (a, b) };
            let second = Compare::Lt.holds(low, high) || Compare::Ne.holds(b, b);
            return if second { b } else { a };
        }
        if dtype.is_float() {
            let (a, b) = (a.to_f64(), b.to_f64());
            let value = match self {
                Self::Add => a + b,
                Self::Sub => a - b,
                Self::Mul => a * b,
                Self::Div => a / b,
                Self::Rem => a % b,
                _ if a == 1.0 || b == 0.0 => 1.0,
                _ => a.powf(b),
            };
            return Scalar::from_f64(dtype, value);
        }
        let (count, a, b) = (b.bits().min(64), a.to_i128(), b.to_i128());
        let value = match self {
            Self::Add => a + b,
            Self::Sub => a - b,
            Self::Mul => a.wrapping_mul(b),
            Self::Div => a.checked_div(b).unwrap_or(0),
            Self::Rem => a.checked_rem(b).unwrap_or(0),
            Self::And => a & b,
            Self::Or => a | b,
            Self::Shl => a << count,
            Self::Shr => a >> count,
            _ => a ^ b,
        };
        wrapped(dtype, value)
    }
}

impl Compare {
    /// Whether it holds of two elements of one type.
    pub fn holds(self, a: Scalar, b: Scalar) -> bool {
        let order = match a.dtype().is_float() {
            true => a.to_f64().partial_cmp(&b.to_f64()),
            false => Some(a.to_i128().cmp(&b.to_i128())),
        };
        order.map_or(self == Self::Ne, |order| match self {
            Self::Eq => order.is_eq(),
            Self::Ne => order.is_ne(),
            Self::Lt => order.is_lt(),
            Self::Le => order.is_le(),
        })
    }
}

impl Scalar {
    /// This element as another type: see [`Op::Cast`](crate::Op::Cast).
    pub fn cast(self, dtype: DType) -> Scalar {
        match dtype {
            _ if dtype == self.dtype() => self,
            _ if self.dtype().is_float() => Scalar::from_f64(dtype, self.to_f64()),
            DType::F64 | DType::Bool => Scalar::from_f64(dtype, self.to_f64()),
            _ if dtype.is_float() => Scalar::from_f64(dtype, f64::from(self.to_i128() as f32)),
            _ => wrapped(dtype, self.to_i128()),
        }
    }
}
