//! Element types, and single values of them.

use std::fmt;

use half::{bf16, f16};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum DType {
    /// One byte; any value but 0 reads as true, and true is written as 1.
    Bool,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    F16,
    BF16,
    F32,
    F64,
}

impl DType {
    /// Every element type.
    pub const ALL: [Self; 13] = {
        use DType::*;
        [Bool, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64]
    };

    /// Bytes of one element.
    pub const fn size(self) -> usize {
        match self {
            Self::Bool | Self::I8 | Self::U8 => 1,
            Self::I16 | Self::U16 | Self::F16 | Self::BF16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    /// Whether this is one of the 16-bit floats, which compute in `f32`.
    pub const fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::BF16)
    }

    /// Whether this is a signed integer type.
    pub const fn is_signed(self) -> bool {
        matches!(self, Self::I8 | Self::I16 | Self::I32 | Self::I64)
    }

    /// Whether this is an integer type; `Bool` is not.
    pub const fn is_integer(self) -> bool {
        !self.is_float() && !matches!(self, Self::Bool)
    }

    /// The name as Rust spells it.
    pub const fn name(self) -> &'static str {
        ["bool", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64", "f16", "bf16", "f32", "f64"]
            [self as usize]
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// One element, compared and hashed by its bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scalar {
    dtype: DType,
    bits: u64,
}

impl Scalar {
    /// The element stored as the low bits of `bits`.
    pub fn from_bits(dtype: DType, bits: u64) -> Self {
        let bits = bits & (u64::MAX >> (64 - 8 * dtype.size()));
        Self { dtype, bits: if dtype == DType::Bool { u64::from(bits != 0) } else { bits } }
    }

    /// `value` as a `dtype`: floats round to nearest, integers truncate and saturate, NaN is 0.
    pub fn from_f64(dtype: DType, value: f64) -> Self {
        let bits = match dtype {
            DType::Bool => u64::from(value != 0.0),
            DType::F16 => f16::from_f32(value as f32).to_bits().into(),
            DType::BF16 => bf16::from_f32(value as f32).to_bits().into(),
            DType::F32 => (value as f32).to_bits().into(),
            DType::F64 => value.to_bits(),
            _ => (value as i128)
                .clamp(Self::lowest(dtype).to_i128(), Self::highest(dtype).to_i128())
                as u64,
        };
        Self::from_bits(dtype, bits)
    }

    /// `value` as a `dtype`: integers wrap, floats round to nearest.
    pub fn from_i64(dtype: DType, value: i64) -> Self {
        match dtype {
            DType::Bool | DType::F64 => Self::from_f64(dtype, value as f64),
            _ if dtype.is_float() => Self::from_f64(dtype, f64::from(value as f32)),
            _ => Self::from_bits(dtype, value as u64),
        }
    }

    /// The least value of the type; for floats, minus infinity.
    pub fn lowest(dtype: DType) -> Self {
        match dtype {
            _ if dtype.is_float() => Self::from_f64(dtype, f64::NEG_INFINITY),
            _ if dtype.is_signed() => Self::from_bits(dtype, 1 << (8 * dtype.size() - 1)),
            _ => Self::from_bits(dtype, 0),
        }
    }

    /// The greatest value of the type; for floats, infinity.
    pub fn highest(dtype: DType) -> Self {
        match dtype.is_float() {
            true => Self::from_f64(dtype, f64::INFINITY),
            false => Self::from_bits(dtype, !Self::lowest(dtype).bits),
        }
    }

    /// The element's type.
    pub fn dtype(self) -> DType {
        self.dtype
    }

    /// The stored bits, zero-extended.
    pub fn bits(self) -> u64 {
        self.bits
    }

    /// The nearest `f64`.
    pub fn to_f64(self) -> f64 {
        match self.dtype {
            DType::F16 => f16::from_bits(self.bits as u16).to_f64(),
            DType::BF16 => bf16::from_bits(self.bits as u16).to_f64(),
            DType::F32 => f32::from_bits(self.bits as u32).into(),
            DType::F64 => f64::from_bits(self.bits),
            _ => self.to_i128() as f64,
        }
    }

    /// The exact value of an integer or a bool; a float is truncated.
    pub fn to_i128(self) -> i128 {
        let unused = 64 - 8 * self.dtype.size();
        match self.dtype {
            dtype if dtype.is_float() => self.to_f64() as i128,
            dtype if dtype.is_signed() => (((self.bits << unused) as i64) >> unused).into(),
            _ => self.bits.into(),
        }
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.dtype {
            DType::Bool => write!(f, "{}", self.bits != 0),
            DType::F64 => write!(f, "{:?}", self.to_f64()),
            dtype if dtype.is_float() => write!(f, "{:?}", self.to_f64() as f32),
            _ => write!(f, "{}", self.to_i128()),
        }
    }
}
