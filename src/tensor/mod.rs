//! The one tensor type: what it can be, and reading it. Its operations are in the other files.

/// A doc example that applies `$code` to a small matrix `x`.
macro_rules! example {
    ($code:literal => $shape:expr, $values:expr) => {
        concat!(
            "\n```\n# use tensorkiln::*;\nlet x = Tensor::from([[1.0f32, -2.0], [3.0, 4.0]]);\n",
            "let y = ",
            $code,
            ";\n",
            "assert_eq!(y.shape()?, ",
            stringify!($shape),
            ");\n",
            "assert_eq!(y.cast(DType::F32).to_vec::<f32>()?, ",
            stringify!($values),
            ");\n",
            "# Ok::<(), Error>(())\n```"
        )
    };
    ($code:literal ~ $first:literal) => {
        concat!(
            "\n```\n# use tensorkiln::*;\nlet x = Tensor::from([[1.0f32, -2.0], [3.0, 4.0]]);\n",
            "let y = ",
            $code,
            ";\n",
            "assert!((y.to_vec::<f32>()?[0] - ",
            stringify!($first),
            ").abs() < 1e-4);\n",
            "# Ok::<(), Error>(())\n```"
        )
    };
}

mod callback;
mod create;
mod data;
mod display;
mod elementwise;
mod indexing;
mod layers;
pub(crate) mod lazy;
mod linalg;
pub(crate) mod native;
#[cfg(feature = "ndarray")]
mod ndarray;
mod operators;
mod random;
mod reduce;
pub(crate) mod shape;
pub(crate) mod trace;
mod variable;
mod views;

use std::panic::Location;
use std::sync::Arc;

pub(crate) use callback::{Binding, Callback};
pub(crate) use data::{Data, Shape, byte_count};
pub use layers::Window;
pub use operators::Operand;
use tensorkiln_ir::{self as ir, Array, Bytes, Value, ensure};
use tensorkiln_ops::Builder;
pub use variable::Variable;

use self::trace::Traced;
use crate::{DType, Dim, Element, Error, Result, TensorType, TensorView};

/// An immutable array of any rank. Cloning one shares it.
///
/// Operations build a graph. Inside [`jit`](crate::jit) that is the function's graph; outside, it
/// is compiled and run when data is asked for. Operands broadcast as in NumPy, and their element
/// types must be equal. A negative axis counts from the end.
///
/// An operation never fails by itself. An error travels with the value, and is the error of the
/// call that returns it or the method that reads it, with its source line.
///
/// ```
/// use tensorkiln::Tensor;
/// let x = Tensor::from([[1.0f32, 2.0], [3.0, 4.0]]);
/// assert_eq!((2.0 * &x - 3.0).relu().sum(-1).to_vec::<f32>()?, [1.0, 8.0]);
/// assert!(x.reshape([3]).exp().to_vec::<f32>().unwrap_err().to_string().starts_with("reshape at"));
/// # Ok::<(), tensorkiln::Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor(pub(crate) Arc<Kind>);

pub(crate) enum Kind {
    Data(Data),
    Pending(Box<lazy::Pending>),
    Traced(Box<Traced>),
    Error(Error),
}

/// What an operation is called in errors and profiles.
#[track_caller]
pub(crate) fn origin(operation: &str) -> ir::Origin {
    let place = Location::caller();
    format!("{operation} at {}:{}", place.file(), place.line()).into()
}

/// Adds an operation to the function that is being captured, or else leaves it pending.
pub(crate) fn apply_many(
    origin: ir::Origin,
    operands: &[&Tensor],
    build: impl FnOnce(&mut Builder, &[Value]) -> ir::Result<Vec<Value>>,
) -> Result<Vec<Tensor>> {
    match trace::is_active() {
        true => trace::with(|trace| trace.apply(origin, operands, build)),
        false => lazy::apply(origin, operands, build),
    }
}

/// As [`apply_many`], for one result.
#[track_caller]
pub(crate) fn apply(
    operation: &str,
    operands: &[&Tensor],
    build: impl FnOnce(&mut Builder, &[Value]) -> ir::Result<Value>,
) -> Tensor {
    let results = apply_many(origin(operation), operands, |b, values| Ok(vec![build(b, values)?]));
    results.map_or_else(Tensor::deferred_error, |mut results| results.remove(0))
}

impl Tensor {
    /// The most axes of a tensor.
    pub const MAX_RANK: usize = ir::limits::MAX_RANK;

    /// The most bytes of a tensor.
    pub const MAX_BYTES: usize = ir::limits::MAX_TENSOR_BYTES as usize;

    /// The type of the elements.
    pub fn dtype(&self) -> Result<DType> {
        Ok(DType::from_ir(self.ir_type()?.dtype))
    }

    /// The number of axes.
    pub fn rank(&self) -> Result<usize> {
        Ok(self.ir_type()?.rank())
    }

    /// The element type and the shape, with symbolic sizes left as they are.
    pub fn ty(&self) -> Result<TensorType> {
        Ok(TensorType::from_ir(&self.ir_type()?))
    }

    /// The size of each axis as a number: see [`Dim::value`] for what that means inside `jit`.
    #[track_caller]
    pub fn shape(&self) -> Result<&[usize]> {
        match &*self.0 {
            Kind::Data(data) => Ok(&data.shape),
            Kind::Pending(pending) => Ok(&pending.shape),
            Kind::Traced(traced) => traced.shape(),
            Kind::Error(error) => Err(error.clone()),
        }
    }

    /// The size of one axis, which stays symbolic if it is.
    #[doc = example!("x.sum(0) / x.dim(0)" => [2], [2.0, 1.0])]
    #[track_caller]
    pub fn dim(&self, axis: isize) -> Dim {
        let origin = origin("dim");
        Dim(self.ir_type().and_then(|ty| {
            let position = if axis < 0 { axis + ty.rank() as isize } else { axis };
            let size = ty.shape.get(position as usize).cloned();
            size.ok_or_else(|| Error::new(format!("{origin}: {ty} has no axis {axis}")))
        }))
    }

    /// The elements in row-major order, without a copy. They must be of type `T`.
    ///
    /// This and the other readers compute the tensor, and inside `jit` make the function Eager.
    ///
    /// ```
    /// assert_eq!((tensorkiln::Tensor::from([1i32, 2]) * 2).as_slice::<i32>()?, [2, 4]);
    /// # Ok::<(), tensorkiln::Error>(())
    /// ```
    #[track_caller]
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        let data = self.data()?;
        ensure!(
            data.dtype == T::DTYPE.to_ir(),
            "the tensor holds {}, not {}",
            data.dtype,
            T::DTYPE
        );
        match data.bytes() {
            [] => Ok(&[]),
            bytes => bytemuck::checked::try_cast_slice(bytes).map_err(Error::new),
        }
    }

    /// A copy of the elements in row-major order. They must be of type `T`.
    #[track_caller]
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.as_slice().map(<[T]>::to_vec)
    }

    /// The only element, which must be of type `T`.
    ///
    /// ```
    /// assert_eq!(tensorkiln::Tensor::from([1i32, 2]).sum_all().item::<i32>()?, 3);
    /// # Ok::<(), tensorkiln::Error>(())
    /// ```
    #[track_caller]
    pub fn item<T: Element>(&self) -> Result<T> {
        match self.as_slice()? {
            &[element] => Ok(element),
            elements => {
                Err(Error::new(format!("the tensor has {} elements, not 1", elements.len())))
            }
        }
    }

    /// The elements, their type and their shape, without a copy.
    #[track_caller]
    pub fn view(&self) -> Result<TensorView<'_>> {
        let data = self.data()?;
        Ok(TensorView::from_bytes(DType::from_ir(data.dtype), data.bytes(), &data.shape))
    }

    pub(crate) fn deferred_error(error: Error) -> Self {
        Self(Arc::new(Kind::Error(error)))
    }

    #[inline]
    pub(crate) fn from_data(data: Data) -> Self {
        Self(Arc::new(Kind::Data(data)))
    }

    pub(crate) fn from_array(array: &Array) -> Result<Self> {
        Data::from_array(array).map(Self::from_data)
    }

    pub(crate) fn ir_type(&self) -> Result<ir::TensorType> {
        match &*self.0 {
            Kind::Data(data) => Ok(data.ty()),
            Kind::Pending(pending) => {
                Ok(ir::TensorType::new(pending.dtype, pending.shape.iter().copied()))
            }
            Kind::Traced(traced) => Ok(traced.ty.clone()),
            Kind::Error(error) => Err(error.clone()),
        }
    }

    /// Tells this tensor and its clones from all others that are alive.
    pub(crate) fn identity(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    #[inline]
    #[track_caller]
    pub(crate) fn data(&self) -> Result<&Data> {
        match &*self.0 {
            Kind::Data(data) => Ok(data),
            _ => self.computed()?.data(),
        }
    }

    /// An equal tensor that is plain data.
    #[track_caller]
    pub(crate) fn computed(&self) -> Result<&Tensor> {
        match &*self.0 {
            Kind::Data(_) => Ok(self),
            Kind::Pending(pending) => pending.compute(self),
            Kind::Traced(traced) => traced.read(),
            Kind::Error(error) => Err(error.clone()),
        }
    }

    /// The elements as a graph holds them, without a copy.
    #[track_caller]
    pub(crate) fn to_array(&self) -> Result<Array> {
        struct Owner(Tensor);
        impl AsRef<[u8]> for Owner {
            fn as_ref(&self) -> &[u8] {
                self.0.data().map_or(&[], Data::bytes)
            }
        }
        let (tensor, data) = (self.computed()?, self.data()?);
        let bytes = data.shared_bytes().cloned();
        let bytes = bytes.unwrap_or_else(|| Bytes::from_owner(Owner(tensor.clone())));
        Ok(Array::new(data.dtype, data.shape.to_vec(), bytes)?)
    }

    /// Makes this the only handle of memory that may be written, by a copy if need be.
    pub(crate) fn make_mut(&mut self) -> Result<&mut [u8]> {
        fn writable(tensor: &mut Tensor) -> Option<&mut [u8]> {
            match Arc::get_mut(&mut tensor.0)? {
                Kind::Data(data) => data.bytes_mut(),
                _ => None,
            }
        }
        if writable(self).is_none() {
            let data = self.data()?;
            *self = Self::from_data(Data::copy_of(data.dtype, &data.shape, data.bytes())?);
        }
        Ok(writable(self).unwrap_or_default())
    }

    /// An operation on this tensor alone.
    #[track_caller]
    fn derive(
        &self,
        operation: &str,
        build: impl FnOnce(&mut Builder, Value) -> ir::Result<Value>,
    ) -> Tensor {
        apply(operation, &[self], |b, values| build(b, values[0]))
    }

    /// An operation on one axis of this tensor.
    #[track_caller]
    fn along(
        &self,
        operation: &str,
        axis: isize,
        build: impl FnOnce(&mut Builder, Value, usize) -> ir::Result<Value>,
    ) -> Tensor {
        self.derive(operation, |b, x| build(b, x, b.axis(x, axis as i64)?))
    }
}
