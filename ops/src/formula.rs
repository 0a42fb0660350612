//! Elementwise formulas written as formulas: `((of(x) + 0.5) / scale).floor().build(b)`.
//!
//! A number or a size takes the element type of the tensor that it meets.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, Not, Rem, Shl, Shr, Sub};
use std::rc::Rc;

use tensorkiln_ir::graph::{Binary, Compare, Unary};
use tensorkiln_ir::{DType, Dim, Result, Value};

use crate::Builder;

/// An expression that has not been added to a graph yet.
#[derive(Clone)]
pub struct Formula(Rc<Term>);

enum Term {
    Value(Value),
    Number(f64),
    Size(Dim),
    Unary(Unary, Formula),
    Binary(Binary, Formula, Formula),
    Compare(Compare, Formula, Formula),
    Select(Formula, Formula, Formula),
    Cast(Formula, DType),
}

/// The formula that is a value, a number or a size.
pub fn of(x: impl Into<Formula>) -> Formula {
    x.into()
}

macro_rules! leaves {
    ($($source:ty: $term:ident),*) => {$(
        impl From<$source> for Formula {
            fn from(leaf: $source) -> Self {
                Self(Rc::new(Term::$term(leaf.into())))
            }
        }
    )*};
}

leaves!(Value: Value, f64: Number, i32: Size, i64: Size, usize: Size, Dim: Size, &Dim: Size);

impl From<&Formula> for Formula {
    fn from(formula: &Formula) -> Self {
        formula.clone()
    }
}

macro_rules! methods {
    (unary $($name:ident $function:ident),*) => {$(
        #[doc = concat!("[`Unary::", stringify!($function), "`].")]
        pub fn $name(&self) -> Self {
            Self(Rc::new(Term::Unary(Unary::$function, self.clone())))
        }
    )*};
    ($kind:ident $($name:ident $function:ident),*) => {$(
        #[doc = concat!("[`", stringify!($kind), "::", stringify!($function), "`].")]
        pub fn $name(&self, other: impl Into<Formula>) -> Self {
            Self(Rc::new(Term::$kind($kind::$function, self.clone(), other.into())))
        }
    )*};
}

impl Formula {
    methods!(unary abs Abs, sqrt Sqrt, floor Floor, ceil Ceil, round Round, exp Exp, expm1 Expm1);
    methods!(unary log Log, log1p Log1p, tanh Tanh, sigmoid Sigmoid, sin Sin, cos Cos);
    methods!(Binary min Min, max Max, pow Pow);
    methods!(Compare eq Eq, ne Ne, lt Lt, le Le);

    /// Whether this is greater.
    pub fn gt(&self, other: impl Into<Formula>) -> Self {
        of(other).lt(self)
    }

    /// Whether this is greater or equal.
    pub fn ge(&self, other: impl Into<Formula>) -> Self {
        of(other).le(self)
    }

    /// This times itself.
    pub fn square(&self) -> Self {
        self * self
    }

    /// The nearest number from `low` to `high`.
    pub fn clamp(&self, low: impl Into<Formula>, high: impl Into<Formula>) -> Self {
        self.max(low).min(high)
    }

    /// `chosen` where this holds, else `other`.
    pub fn select(&self, chosen: impl Into<Formula>, other: impl Into<Formula>) -> Self {
        Self(Rc::new(Term::Select(self.clone(), chosen.into(), other.into())))
    }

    /// This as another type.
    pub fn cast(&self, dtype: DType) -> Self {
        Self(Rc::new(Term::Cast(self.clone(), dtype)))
    }

    /// Adds the formula's nodes. With no tensor in it, numbers are `f64` and sizes `i64`.
    pub fn build(&self, b: &mut Builder) -> Result<Value> {
        self.build_as(b, None)
    }

    fn build_as(&self, b: &mut Builder, dtype: Option<DType>) -> Result<Value> {
        match &*self.0 {
            Term::Value(value) => Ok(*value),
            Term::Number(number) => b.scalar(dtype.unwrap_or(DType::F64), *number),
            Term::Size(size) => b.size_value(size, dtype.unwrap_or(DType::I64)),
            Term::Unary(function, x) => x.build_as(b, dtype).and_then(|x| b.unary(*function, x)),
            Term::Binary(function, x, y) => {
                pair(b, x, y, dtype).and_then(|(x, y)| b.binary(*function, x, y))
            }
            Term::Compare(test, x, y) => {
                pair(b, x, y, None).and_then(|(x, y)| b.compare(*test, x, y))
            }
            Term::Select(condition, x, y) => {
                let (condition, (x, y)) = (condition.build(b)?, pair(b, x, y, dtype)?);
                b.select(condition, x, y)
            }
            Term::Cast(x, dtype) => x.build_as(b, Some(*dtype)).and_then(|x| b.cast(x, *dtype)),
        }
    }

    /// Whether the formula's type is its own, and not that of what it meets.
    fn is_typed(&self) -> bool {
        match &*self.0 {
            Term::Number(_) | Term::Size(_) => false,
            Term::Unary(_, x) => x.is_typed(),
            Term::Binary(_, x, y) | Term::Select(_, x, y) => x.is_typed() || y.is_typed(),
            Term::Value(_) | Term::Compare(..) | Term::Cast(..) => true,
        }
    }
}

fn pair(b: &mut Builder, x: &Formula, y: &Formula, dtype: Option<DType>) -> Result<(Value, Value)> {
    if y.is_typed() && !x.is_typed() {
        return pair(b, y, x, dtype).map(|(y, x)| (x, y));
    }
    let x = x.build_as(b, dtype)?;
    Ok((x, y.build_as(b, Some(b.dtype(x)))?))
}

macro_rules! operators {
    ($($operator:ident $method:ident $function:ident),*) => {$(
        impl<T: Into<Formula>> $operator<T> for Formula {
            type Output = Formula;

            fn $method(self, other: T) -> Formula {
                Formula(Rc::new(Term::Binary(Binary::$function, self, other.into())))
            }
        }

        impl<T: Into<Formula>> $operator<T> for &Formula {
            type Output = Formula;

            fn $method(self, other: T) -> Formula {
                self.clone().$method(other)
            }
        }
    )*};
}

operators!(Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, Rem rem Rem);
operators!(BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor, Shl shl Shl, Shr shr Shr);

impl Neg for Formula {
    type Output = Formula;

    fn neg(self) -> Formula {
        Formula(Rc::new(Term::Unary(Unary::Neg, self)))
    }
}

impl Not for Formula {
    type Output = Formula;

    fn not(self) -> Formula {
        Formula(Rc::new(Term::Unary(Unary::Not, self)))
    }
}
