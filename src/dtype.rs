//! Element types, as values and as Rust types.

use std::fmt;

use half::{bf16, f16};
use tensorkiln_ir as ir;

/// A Rust type that a tensor can hold: `bool`, an integer of up to 64 bits, or a float.
///
/// ```
/// use tensorkiln::{DType, Element};
/// assert_eq!(f32::DTYPE, DType::F32);
/// ```
pub trait Element: sealed::Stored + Copy + Send + Sync + 'static {
    /// The matching element type.
    const DTYPE: DType;
}

/// An [`Element`] other than `bool`, so that any bits are a value of it.
pub trait Number: Element + bytemuck::Pod {}

impl<T: Element + bytemuck::Pod> Number for T {}

pub(crate) mod sealed {
    pub trait Stored: bytemuck::NoUninit + bytemuck::CheckedBitPattern {}
}

macro_rules! dtypes {
    ($($name:ident $rust:ty),*) => {
        /// The type of a tensor's elements.
        ///
        /// ```
        /// use tensorkiln::DType;
        /// assert_eq!((DType::BF16.size(), DType::BF16.to_string()), (2, "bf16".to_owned()));
        /// ```
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("Elements of `", stringify!($rust), "`.")] $name),*
        }

        impl DType {
            /// Every element type. Later releases add new ones only at the end.
            pub const ALL: &[Self] = &[$(Self::$name),*];

            #[inline]
            pub(crate) const fn to_ir(self) -> ir::DType {
                match self {
                    $(Self::$name => ir::DType::$name),*
                }
            }

            #[inline]
            pub(crate) const fn from_ir(dtype: ir::DType) -> Self {
                match dtype {
                    $(ir::DType::$name => Self::$name),*
                }
            }
        }

        $(
            impl sealed::Stored for $rust {}

            impl Element for $rust {
                const DTYPE: DType = DType::$name;
            }
        )*
    };
}

dtypes!(
    Bool bool, I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64,
    F16 f16, BF16 bf16, F32 f32, F64 f64
);

impl DType {
    /// The bytes of one element.
    pub const fn size(self) -> usize {
        self.to_ir().size()
    }

    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        self.to_ir().is_float()
    }

    /// Whether this is an integer type with negative values.
    pub const fn is_signed_integer(self) -> bool {
        matches!(self, Self::I8 | Self::I16 | Self::I32 | Self::I64)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_ir().fmt(f)
    }
}

pub(crate) fn to_scalar<T: Element>(element: T) -> ir::Scalar {
    let mut bits = [0; 8];
    bits[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&element));
    ir::Scalar::from_bits(T::DTYPE.to_ir(), u64::from_le_bytes(bits))
}
