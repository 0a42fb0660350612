//! Elementwise operations, with NumPy's broadcasting and plain numbers as operands.

use tensorkiln_ir::graph::{Binary, Compare, Unary};
use tensorkiln_ir::{Array, DType, Op, Result, Scalar, Value};

use crate::Builder;

/// A tensor, or a number that takes the element type of the other operand.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Operand {
    Value(Value),
    Float(f64),
    Integer(i64),
}

impl From<Value> for Operand {
    fn from(value: Value) -> Self {
        Self::Value(value)
    }
}

impl From<f64> for Operand {
    fn from(number: f64) -> Self {
        Self::Float(number)
    }
}

impl From<i64> for Operand {
    fn from(number: i64) -> Self {
        Self::Integer(number)
    }
}

macro_rules! unary_methods {
    ($($method:ident $function:ident),*) => {$(
        #[doc = concat!("[`Unary::", stringify!($function), "`] of `x`.")]
        pub fn $method(&mut self, x: Value) -> Result<Value> {
            self.unary(Unary::$function, x)
        }
    )*};
}

macro_rules! binary_methods {
    ($general:ident $kind:ident: $($method:ident $function:ident),*) => {$(
        #[doc = concat!("[`", stringify!($kind), "::", stringify!($function), "`] of `a` and `b`.")]
        pub fn $method(&mut self, a: impl Into<Operand>, b: impl Into<Operand>) -> Result<Value> {
            self.$general($kind::$function, a, b)
        }
    )*};
}

impl Builder {
    unary_methods!(neg Neg, abs Abs, not Not, sqrt Sqrt, floor Floor, exp Exp, log Log);
    unary_methods!(log1p Log1p, expm1 Expm1, tanh Tanh, sigmoid Sigmoid, erf Erf, sin Sin, cos Cos);
    binary_methods!(binary Binary: add Add, sub Sub, mul Mul, div Div, rem Rem, pow Pow);
    binary_methods!(binary Binary: min Min, max Max, and And, or Or, xor Xor, shl Shl, shr Shr);
    binary_methods!(compare Compare: eq Eq, ne Ne, lt Lt, le Le);

    /// Whether `a` is greater than `b`.
    pub fn gt(&mut self, a: impl Into<Operand>, b: impl Into<Operand>) -> Result<Value> {
        self.lt(b, a)
    }

    /// Whether `a` is at least `b`.
    pub fn ge(&mut self, a: impl Into<Operand>, b: impl Into<Operand>) -> Result<Value> {
        self.le(b, a)
    }

    /// The operand as a value; a number becomes a `dtype` scalar.
    pub fn operand(&mut self, operand: Operand, dtype: DType) -> Result<Value> {
        match operand {
            Operand::Value(value) => Ok(value),
            Operand::Float(number) => self.scalar(dtype, number),
            Operand::Integer(number) => {
                self.constant(Array::scalar(Scalar::from_i64(dtype, number)))
            }
        }
    }

    /// Two operands as values of one element type, not yet broadcast.
    fn pair(&mut self, a: Operand, b: Operand) -> Result<[Value; 2]> {
        let dtype = match (a, b) {
            (Operand::Value(x), _) | (_, Operand::Value(x)) => self.dtype(x),
            (Operand::Integer(_), Operand::Integer(_)) => DType::I64,
            _ => DType::F32,
        };
        let (a, b) = (self.operand(a, dtype)?, self.operand(b, dtype)?);
        if self.dtype(a) != self.dtype(b) {
            let (a, b) = (self.ty(a), self.ty(b));
            return Err(self.error(format!("{a} and {b} have different element types")));
        }
        Ok([a, b])
    }

    /// A function of each element.
    pub fn unary(&mut self, function: Unary, x: Value) -> Result<Value> {
        self.push(Op::Unary(function), &[x])
    }

    /// A function of each pair of elements.
    pub fn binary(
        &mut self,
        function: Binary,
        a: impl Into<Operand>,
        b: impl Into<Operand>,
    ) -> Result<Value> {
        let pair = self.pair(a.into(), b.into())?;
        let operands = self.broadcast_all(&pair)?;
        self.push(Op::Binary(function), &operands)
    }

    /// A comparison of each pair of elements.
    pub fn compare(
        &mut self,
        comparison: Compare,
        a: impl Into<Operand>,
        b: impl Into<Operand>,
    ) -> Result<Value> {
        let pair = self.pair(a.into(), b.into())?;
        let operands = self.broadcast_all(&pair)?;
        self.push(Op::Compare(comparison), &operands)
    }

    /// `a` where `condition` holds, else `b`.
    pub fn select(
        &mut self,
        condition: Value,
        a: impl Into<Operand>,
        b: impl Into<Operand>,
    ) -> Result<Value> {
        if self.dtype(condition) != DType::Bool {
            return Err(self.error(format!("a condition must be bool, not {}", self.ty(condition))));
        }
        let [a, b] = self.pair(a.into(), b.into())?;
        let operands = self.broadcast_all(&[condition, a, b])?;
        self.push(Op::Select, &operands)
    }

    /// Converts each element, as a step of some operator. See [`Op::Demote`].
    pub fn cast(&mut self, x: Value, dtype: DType) -> Result<Value> {
        match self.dtype(x) {
            DType::F32 if dtype.is_half() => self.push(Op::Demote(dtype), &[x]),
            _ => self.convert(x, dtype),
        }
    }

    /// Converts each element, as a user's own cast does: the result is always rounded.
    pub fn convert(&mut self, x: Value, dtype: DType) -> Result<Value> {
        self.push(Op::Cast(dtype), &[x])
    }

    /// Reads the bits of each element as another type of the same size.
    pub fn bitcast(&mut self, x: Value, dtype: DType) -> Result<Value> {
        self.push(Op::Bitcast(dtype), &[x])
    }

    /// `work` on `x`, which must be a float. A 16-bit float is worked on as `f32`.
    pub fn widened(
        &mut self,
        x: Value,
        work: impl FnOnce(&mut Self, Value) -> Result<Value>,
    ) -> Result<Value> {
        let dtype = self.dtype(x);
        if !dtype.is_float() {
            return Err(self.error(format!("a float tensor is needed, not {}", self.ty(x))));
        }
        let wide = self.cast(x, if dtype.is_half() { DType::F32 } else { dtype })?;
        let result = work(self, wide)?;
        self.cast(result, dtype)
    }

    /// `x` held between two limits. The upper one wins if they cross.
    pub fn clamp(
        &mut self,
        x: Value,
        low: impl Into<Operand>,
        high: impl Into<Operand>,
    ) -> Result<Value> {
        let raised = self.max(x, low)?;
        self.min(raised, high)
    }

    /// `x` times itself.
    pub fn square(&mut self, x: Value) -> Result<Value> {
        self.mul(x, x)
    }

    /// Whether each element is NaN.
    pub fn is_nan(&mut self, x: Value) -> Result<Value> {
        self.ne(x, x)
    }

    /// -1, 0 or 1. Zeros and NaN stay as they are.
    pub fn sign(&mut self, x: Value) -> Result<Value> {
        let (negative, positive) = (self.lt(x, 0.0)?, self.gt(x, 0.0)?);
        // Of what is left, the floor is the same number, and has no slope.
        let flat = if self.dtype(x).is_float() { self.floor(x)? } else { x };
        let rest = self.select(negative, -1.0, flat)?;
        self.select(positive, 1.0, rest)
    }

    /// The remainder with the sign of the divisor, as Python's `%`.
    pub fn modulo(&mut self, a: impl Into<Operand>, b: impl Into<Operand>) -> Result<Value> {
        let [a, b] = self.pair(a.into(), b.into())?;
        let rest = self.rem(a, b)?;
        if self.as_uniform(b).is_some_and(|divisor| divisor.to_f64() > 0.0) {
            let (wraps, wrapped) = (self.lt(rest, 0.0)?, self.add(rest, b)?);
            return self.select(wraps, wrapped, rest);
        }
        let (rest_negative, divisor_negative) = (self.lt(rest, 0.0)?, self.lt(b, 0.0)?);
        let (opposed, inexact) = (self.ne(rest_negative, divisor_negative)?, self.ne(rest, 0.0)?);
        let (wraps, wrapped) = (self.and(opposed, inexact)?, self.add(rest, b)?);
        self.select(wraps, wrapped, rest)
    }
}
