//! Sizes that may be symbolic, and the shapes and types made of them.

use std::fmt;
use std::ops::{Add, Div, Mul, RangeFull, Sub};

use tensorkiln_ir as ir;

use crate::tensor::trace;
use crate::{DType, Error, Result};

/// The size of an axis: a number, a name such as `batch`, or arithmetic on those.
///
/// Passing one to a view, or computing with it, leaves a captured function serving every size.
///
/// ```
/// use tensorkiln::{Dim, Tensor};
/// let x = Tensor::from([1.0f32, 2.0, 3.0, 4.0]);
/// assert_eq!(x.reshape((x.dim(0) / 2, 2)).shape()?, [2, 2]);
/// assert_eq!((Dim::named("batch") * 2 + 1).to_string(), "2*batch + 1");
/// # Ok::<(), tensorkiln::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct Dim(pub(crate) Result<ir::Dim>);

impl Dim {
    /// The size called `name`. Equal names are the same size.
    pub fn named(name: &str) -> Self {
        Self(Ok(ir::Dim::named(name)))
    }

    /// The number, if the size is fixed.
    pub fn fixed(&self) -> Option<usize> {
        self.0.as_ref().ok()?.as_usize()
    }

    /// The name, if the size is nothing but a named size of the inputs.
    pub fn name(&self) -> Option<&str> {
        self.0.as_ref().ok()?.as_symbol().filter(|size| !size.is_late()).map(ir::Symbol::name)
    }

    /// The size as a number. Inside [`jit`](crate::jit), reading a symbolic size adds it to the
    /// signature, and reading one that depends on data makes the function Eager.
    #[track_caller]
    pub fn value(&self) -> Result<usize> {
        let size = self.0.as_ref().map_err(Error::clone)?;
        size.as_usize().map_or_else(trace::size_reader(size), Ok)
    }

    pub(crate) fn from_ir(size: &ir::Dim) -> Self {
        Self(Ok(size.clone()))
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Ok(size) => fmt::Display::fmt(size, f),
            Err(error) => write!(f, "<{error}>"),
        }
    }
}

/// As [`fmt::Display`], so that a shape prints as `[batch, 3]`.
impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

macro_rules! from_integers {
    ($($integer:ty),*) => {$(
        impl From<$integer> for Dim {
            fn from(size: $integer) -> Self {
                Self(Ok(size.into()))
            }
        }
    )*};
}

from_integers!(i32, i64, usize);

impl From<&Dim> for Dim {
    fn from(size: &Dim) -> Self {
        size.clone()
    }
}

macro_rules! arithmetic {
    ($($operator:ident $method:ident $combine:expr),*) => {$(
        impl<T: Into<Dim>> $operator<T> for Dim {
            type Output = Dim;

            fn $method(self, other: T) -> Dim {
                let combine: fn(ir::Dim, ir::Dim) -> Result<ir::Dim> = $combine;
                Dim(self.0.and_then(|size| combine(size, other.into().0?)))
            }
        }

        impl<T: Into<Dim>> $operator<T> for &Dim {
            type Output = Dim;

            fn $method(self, other: T) -> Dim {
                self.clone().$method(other)
            }
        }
    )*};
}

arithmetic!(Add add |a, b| Ok(a + b), Sub sub |a, b| Ok(a - b), Mul mul |a, b| Ok(a * b));
arithmetic!(Div div |a, b| match b.is_non_negative() && b != 0 {
    true => Ok(a.floor_div(b)),
    false => Err(Error::new(format!("the size {a} cannot be divided by {b}"))),
});

/// A shape: an array, a slice or a `Vec` of sizes, or a tuple that mixes numbers and [`Dim`]s.
///
/// ```
/// use tensorkiln::{Dim, IntoShape};
/// assert_eq!(format!("{:?}", (Dim::named("batch"), 3).into_shape()), "[batch, 3]");
/// ```
pub trait IntoShape {
    /// The size of each axis, outermost first.
    fn into_shape(self) -> Vec<Dim>;
}

macro_rules! sequence_shapes {
    ($([$($generics:tt)*] $sequence:ty),*) => {$(
        impl<T: Into<Dim> + Clone, $($generics)*> IntoShape for $sequence {
            fn into_shape(self) -> Vec<Dim> {
                self.iter().cloned().map(Into::into).collect()
            }
        }
    )*};
}

sequence_shapes!([const N: usize] [T; N], [const N: usize] &[T; N], [] &[T], [] Vec<T>, [] &Vec<T>);

macro_rules! tuple_shapes {
    ($(($($size:ident $at:tt),*))*) => {$(
        impl<$($size: Into<Dim>),*> IntoShape for ($($size,)*) {
            fn into_shape(self) -> Vec<Dim> {
                vec![$(self.$at.into()),*]
            }
        }
    )*};
}

tuple_shapes! {
    () (A 0) (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
}

pub(crate) fn to_ir(shape: impl IntoShape) -> Result<Vec<ir::Dim>> {
    shape.into_shape().into_iter().map(|size| size.0).collect()
}

/// One axis, an array or a slice of axes, or `..` for all. A negative axis counts from the end.
///
/// ```
/// use tensorkiln::Axes;
/// assert_eq!((..).into_axes(2), [0, 1]);
/// ```
pub trait Axes {
    /// The axes that are meant, of a tensor that has `rank` of them.
    fn into_axes(self, rank: usize) -> Vec<isize>;
}

impl Axes for isize {
    fn into_axes(self, _: usize) -> Vec<isize> {
        vec![self]
    }
}

impl<const N: usize> Axes for [isize; N] {
    fn into_axes(self, _: usize) -> Vec<isize> {
        self.into()
    }
}

impl Axes for &[isize] {
    fn into_axes(self, _: usize) -> Vec<isize> {
        self.into()
    }
}

impl Axes for RangeFull {
    fn into_axes(self, rank: usize) -> Vec<isize> {
        (0..rank as isize).collect()
    }
}

/// An element type and a shape.
///
/// ```
/// use tensorkiln::{DType, Dim, TensorType};
/// assert_eq!(TensorType::new(DType::F32, (Dim::named("n"), 3)).to_string(), "f32[n, 3]");
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct TensorType {
    dtype: DType,
    shape: Vec<Dim>,
}

impl TensorType {
    /// The type of a `dtype` tensor of `shape`.
    pub fn new(dtype: DType, shape: impl IntoShape) -> Self {
        Self { dtype, shape: shape.into_shape() }
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis, outermost first.
    pub fn shape(&self) -> &[Dim] {
        &self.shape
    }

    pub(crate) fn from_ir(ty: &ir::TensorType) -> Self {
        Self { dtype: DType::from_ir(ty.dtype), shape: ty.shape.iter().map(Dim::from_ir).collect() }
    }

    pub(crate) fn to_ir(&self) -> Result<ir::TensorType> {
        Ok(ir::TensorType { dtype: self.dtype.to_ir(), shape: to_ir(&self.shape)? })
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}

impl fmt::Debug for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
