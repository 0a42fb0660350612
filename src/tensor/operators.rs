//! Rust's operators on tensors, and the plain numbers that they accept.

use std::ops;

use tensorkiln_ir::graph::{Binary, Unary};
use tensorkiln_ir::{self as ir, Scalar, Value};
use tensorkiln_ops::Builder;

use super::{Tensor, apply, origin};
use crate::dtype::to_scalar;
use crate::{Dim, Element, Error};

/// A tensor, or a plain number or a [`Dim`], which takes the element type of the other operand.
///
/// A number that an integer type cannot hold, such as 0.5, is an error. On the left of an
/// operator, a number is an `f64` or an `i64`.
#[doc = example!("1.0 - &x * 2 + x.dim(0)" => [2, 2], [1.0, 7.0, -3.0, -5.0])]
pub trait Operand: sealed::Operand {}

impl<T: sealed::Operand> Operand for T {}

mod sealed {
    use super::{Dim, Scalar, Tensor};

    pub enum Given {
        Tensor(Tensor),
        Number(Scalar),
        Size(Dim),
    }

    pub trait Operand {
        fn given(self) -> Given;
    }
}

use sealed::Given;

impl sealed::Operand for Tensor {
    fn given(self) -> Given {
        Given::Tensor(self)
    }
}

impl sealed::Operand for &Tensor {
    fn given(self) -> Given {
        Given::Tensor(self.clone())
    }
}

impl sealed::Operand for Dim {
    fn given(self) -> Given {
        Given::Size(self)
    }
}

impl sealed::Operand for &Dim {
    fn given(self) -> Given {
        Given::Size(self.clone())
    }
}

impl sealed::Operand for usize {
    fn given(self) -> Given {
        Given::Number(to_scalar(self as u64))
    }
}

impl<T: Element> sealed::Operand for T {
    fn given(self) -> Given {
        Given::Number(to_scalar(self))
    }
}

impl Given {
    fn dtype(&self) -> Option<ir::DType> {
        match self {
            Self::Tensor(tensor) => tensor.ir_type().ok().map(|ty| ty.dtype),
            _ => None,
        }
    }

    /// The type that it has when no tensor decides. A float literal is meant as `f32`.
    fn own_dtype(&self) -> ir::DType {
        match self {
            Self::Number(number) if number.dtype() == ir::DType::F64 => ir::DType::F32,
            Self::Number(number) => number.dtype(),
            _ => ir::DType::I64,
        }
    }

    #[track_caller]
    fn into_tensor(self, operation: &str, dtype: ir::DType) -> Tensor {
        match self {
            Self::Tensor(tensor) => tensor,
            Self::Size(size) => match size.fixed() {
                Some(size) => sealed::Operand::given(size).into_tensor(operation, dtype),
                None => apply(operation, &[], |b, _| b.size_value(&size.0?, dtype)),
            },
            Self::Number(number) => {
                let converted = number.cast(dtype);
                let is_exact =
                    converted.to_i128() == number.to_i128() && number.to_f64().fract() == 0.0;
                if dtype.is_float() || is_exact {
                    return Tensor::from_scalar(converted);
                }
                let origin = origin(operation);
                Tensor::deferred_error(Error::new(format!(
                    "{origin}: {number} is no value of {dtype}"
                )))
            }
        }
    }
}

/// Two operands as tensors.
#[track_caller]
pub(super) fn pair(operation: &str, a: impl Operand, b: impl Operand) -> [Tensor; 2] {
    let (a, b) = (a.given(), b.given());
    let plain = if b.own_dtype().is_float() { b.own_dtype() } else { a.own_dtype() };
    let dtype = a.dtype().or(b.dtype()).unwrap_or(plain);
    [a.into_tensor(operation, dtype), b.into_tensor(operation, dtype)]
}

/// An operation on two operands.
#[track_caller]
pub(super) fn combine(
    operation: &str,
    a: impl Operand,
    b: impl Operand,
    build: impl FnOnce(&mut Builder, Value, Value) -> ir::Result<Value>,
) -> Tensor {
    let [a, b] = pair(operation, a, b);
    apply(operation, &[&a, &b], |builder, values| build(builder, values[0], values[1]))
}

macro_rules! binary_operators {
    ($($operator:ident $method:ident $assigning:ident $assign:ident $function:ident),*) => {$(
        binary_operators!(@one [T: Operand] Tensor, T, $operator $method $function);
        binary_operators!(@one [T: Operand] &Tensor, T, $operator $method $function);
        binary_operators!(@one [] f64, Tensor, $operator $method $function);
        binary_operators!(@one [] f64, &Tensor, $operator $method $function);
        binary_operators!(@one [] i64, Tensor, $operator $method $function);
        binary_operators!(@one [] i64, &Tensor, $operator $method $function);

        impl<T: Operand> ops::$assigning<T> for Tensor {
            #[track_caller]
            fn $assign(&mut self, other: T) {
                *self = ops::$operator::$method(&*self, other);
            }
        }
    )*};
    (@one [$($generics:tt)*] $left:ty, $right:ty, $operator:ident $method:ident $function:ident) => {
        impl<$($generics)*> ops::$operator<$right> for $left {
            type Output = Tensor;

            #[track_caller]
            fn $method(self, other: $right) -> Tensor {
                combine(stringify!($method), self, other, |b, x, y| b.binary(Binary::$function, x, y))
            }
        }
    };
}

binary_operators!(
    Add add AddAssign add_assign Add, Sub sub SubAssign sub_assign Sub,
    Mul mul MulAssign mul_assign Mul, Div div DivAssign div_assign Div,
    Rem rem RemAssign rem_assign Rem, BitAnd bitand BitAndAssign bitand_assign And,
    BitOr bitor BitOrAssign bitor_assign Or, BitXor bitxor BitXorAssign bitxor_assign Xor,
    Shl shl ShlAssign shl_assign Shl, Shr shr ShrAssign shr_assign Shr
);

macro_rules! unary_operators {
    ($($operator:ident $method:ident $operand:ty),*) => {$(
        impl ops::$operator for $operand {
            type Output = Tensor;

            #[track_caller]
            fn $method(self) -> Tensor {
                self.derive(stringify!($method), |b, x| b.unary(Unary::$operator, x))
            }
        }
    )*};
}

unary_operators!(Neg neg Tensor, Neg neg &Tensor, Not not Tensor, Not not &Tensor);
