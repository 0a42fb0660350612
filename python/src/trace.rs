//! Building a graph from Python, one operation of `Tensor` at a time.
//!
//! Operations are chosen by name, and `tensorkiln.torch._value` gives them operators. An error is
//! raised at once, not deferred, so that the caller knows which operation it cannot have.

use pyo3::prelude::*;
use tensorkiln::{Dim, Error, Result, Tensor, TensorType, TensorView, Window};

use crate::addresses::readable;
use crate::arrays::{dtype_named, to_tensor};
use crate::errors::attached;
use crate::graph::Graph;

/// A size that is not a plain number.
#[pyclass(frozen, module = "tensorkiln._native")]
pub struct Size(Dim);

#[derive(FromPyObject, IntoPyObject)]
pub enum AnySize {
    Fixed(i64),
    Symbolic(Py<Size>),
}

impl AnySize {
    fn new(py: Python<'_>, size: Dim) -> PyResult<Self> {
        Ok(match size.fixed() {
            Some(number) => Self::Fixed(number as i64),
            None => Self::Symbolic(Py::new(py, Size(size))?),
        })
    }

    fn dim(&self) -> Dim {
        match self {
            Self::Fixed(number) => (*number).into(),
            Self::Symbolic(size) => size.get().0.clone(),
        }
    }
}

fn dims(sizes: &[AnySize]) -> Vec<Dim> {
    sizes.iter().map(AnySize::dim).collect()
}

fn unknown<T>(name: &str) -> Result<T> {
    Err(Error::new(format!("there is no operation {name:?} with such arguments")))
}

#[pymethods]
impl Size {
    #[new]
    fn named(name: &str) -> Self {
        Self(Dim::named(name))
    }

    #[staticmethod]
    fn combine(py: Python<'_>, name: &str, a: AnySize, b: AnySize) -> PyResult<AnySize> {
        let combined = attached(py, || match name {
            "add" => Ok(a.dim() + b.dim()),
            "mul" => Ok(a.dim() * b.dim()),
            "floor_divide" => Ok(a.dim() / b.dim()),
            _ => unknown(name),
        })?;
        AnySize::new(py, combined)
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }
}

/// A traced tensor.
#[pyclass(frozen, module = "tensorkiln._native")]
pub struct Value(Tensor);

fn checked(py: Python<'_>, make: impl FnOnce() -> Result<Tensor>) -> PyResult<Value> {
    attached(py, || make().and_then(|tensor| tensor.dtype().map(|_| Value(tensor))))
}

/// The operations whose only arguments are tensors.
fn of_tensors(name: &str, operands: &[&Tensor]) -> Result<Tensor> {
    macro_rules! methods {
        ($arguments:tt: $($method:ident)*) => {
            match name {
                $(stringify!($method) => Tensor::$method $arguments,)*
                _ => return unknown(name),
            }
        };
    }
    Ok(match (name, operands) {
        ("neg", &[x]) => -x,
        ("not", &[x]) => !x,
        ("add", &[x, y]) => x + y,
        ("sub", &[x, y]) => x - y,
        ("mul", &[x, y]) => x * y,
        ("div", &[x, y]) => x / y,
        ("rem", &[x, y]) => x % y,
        ("and", &[x, y]) => x & y,
        ("or", &[x, y]) => x | y,
        ("xor", &[x, y]) => x ^ y,
        ("shl", &[x, y]) => x << y,
        ("shr", &[x, y]) => x >> y,
        ("select", &[condition, x, y]) => condition.select(x, y),
        ("grad", &[total, source]) => total.grad(source),
        (_, &[x]) => methods!((x):
            abs sqrt floor ceil round exp expm1 log log1p sin cos tan asin acos atan sinh cosh tanh
            asinh acosh atanh erf relu sigmoid silu gelu gelu_tanh softplus detach),
        (_, &[x, y]) => methods!((x, y): pow minimum maximum modulo eq ne lt le gt ge matmul),
        _ => return unknown(name),
    })
}

/// The operations along one axis.
fn along(name: &str, axis: isize, operands: &[&Tensor], sizes: &[Dim]) -> Result<Tensor> {
    Ok(match (name, operands, sizes) {
        ("concat", parts, []) => Tensor::concat(parts.iter().copied(), axis),
        ("softmax", [x], []) => x.softmax(axis),
        ("log_softmax", [x], []) => x.log_softmax(axis),
        ("argmax", [x], []) => x.argmax(axis),
        ("argmin", [x], []) => x.argmin(axis),
        ("argsort", [x], []) => x.argsort(axis),
        ("cumsum", [x], []) => x.cumsum(axis),
        ("cumprod", [x], []) => x.cumprod(axis),
        ("flip", [x], []) => x.flip(axis),
        ("squeeze", [x], []) => x.squeeze(axis),
        ("unsqueeze", [x], []) => x.unsqueeze(axis),
        ("top_k", [x], [count]) => x.top_k(axis, count).1,
        ("narrow", [x], [start, size]) => x.narrow(axis, start, size),
        ("step", [x], [step]) => x.slice_step(axis, .., step.value()?),
        ("pad", [x, fill], [before, after]) => x.pad(axis, before, after, *fill),
        ("take", [x, indices], []) => x.take(axis, indices),
        ("gather", [x, indices], []) => x.gather(axis, indices),
        ("put", [x, indices, updates], []) => x.put(axis, indices, *updates),
        ("put_add", [x, indices, updates], []) => x.put_add(axis, indices, *updates),
        ("scatter", [x, indices, updates], []) => x.scatter(axis, indices, *updates),
        ("scatter_add", [x, indices, updates], []) => x.scatter_add(axis, indices, *updates),
        _ => return unknown(name),
    })
}

fn tensors<'a>(values: &'a [Bound<'_, Value>]) -> Vec<&'a Tensor> {
    values.iter().map(|value| &value.get().0).collect()
}

#[pymethods]
impl Value {
    /// A copy of a row-major array.
    #[staticmethod]
    fn constant(array: Bound<'_, PyAny>, dtype: &str) -> PyResult<Self> {
        to_tensor(array, dtype).map(Self)
    }

    /// A copy of the row-major tensor that the caller holds at `address`.
    #[staticmethod]
    fn copy_of(py: Python<'_>, address: usize, dtype: &str, shape: Vec<usize>) -> PyResult<Self> {
        checked(py, || {
            let dtype = dtype_named(dtype)?;
            // SAFETY: the caller says so.
            let bytes =
                unsafe { readable(address, shape.iter().product::<usize>() * dtype.size()) };
            Tensor::from_view(TensorView::from_bytes(dtype, bytes?, &shape))
        })
    }

    #[staticmethod]
    fn arange(py: Python<'_>, size: AnySize) -> PyResult<Self> {
        checked(py, || Ok(Tensor::arange(size.dim())))
    }

    #[staticmethod]
    fn apply(py: Python<'_>, name: &str, operands: Vec<Bound<'_, Self>>) -> PyResult<Self> {
        checked(py, || of_tensors(name, &tensors(&operands)))
    }

    #[staticmethod]
    fn along(
        py: Python<'_>,
        name: &str,
        axis: isize,
        operands: Vec<Bound<'_, Self>>,
        sizes: Vec<AnySize>,
    ) -> PyResult<Self> {
        checked(py, || along(name, axis, &tensors(&operands), &dims(&sizes)))
    }

    fn shape(&self, py: Python<'_>) -> PyResult<Vec<AnySize>> {
        let ty = attached(py, || self.0.ty())?;
        ty.shape().iter().map(|size| AnySize::new(py, size.clone())).collect()
    }

    fn dtype(&self, py: Python<'_>) -> PyResult<String> {
        attached(py, || Ok(self.0.dtype()?.to_string()))
    }

    fn cast(&self, py: Python<'_>, dtype: &str) -> PyResult<Self> {
        checked(py, || Ok(self.0.cast(dtype_named(dtype)?)))
    }

    fn bitcast(&self, py: Python<'_>, dtype: &str) -> PyResult<Self> {
        checked(py, || Ok(self.0.bitcast(dtype_named(dtype)?)))
    }

    /// The operations that take a size for each axis.
    fn shaped(&self, py: Python<'_>, name: &str, sizes: Vec<AnySize>) -> PyResult<Self> {
        checked(py, || match name {
            "reshape" => Ok(self.0.reshape(dims(&sizes))),
            "broadcast_to" => Ok(self.0.broadcast_to(dims(&sizes))),
            "tile" => Ok(self.0.tile(dims(&sizes))),
            _ => unknown(name),
        })
    }

    /// The operations that take a list of axes. A reduction keeps them.
    fn over(&self, py: Python<'_>, name: &str, axes: Vec<isize>) -> PyResult<Self> {
        let (x, axes) = (&self.0, &axes[..]);
        checked(py, || match name {
            "permute" => Ok(x.permute(axes)),
            "sum" => Ok(x.sum_keepdim(axes)),
            "prod" => Ok(x.prod_keepdim(axes)),
            "min" => Ok(x.min_keepdim(axes)),
            "max" => Ok(x.max_keepdim(axes)),
            "mean" => Ok(x.mean_keepdim(axes)),
            _ => unknown(name),
        })
    }

    /// A convolution with `filter`, or else a pooling of `taps`.
    fn slide(
        &self,
        py: Python<'_>,
        name: &str,
        filter: Option<&Self>,
        taps: Vec<usize>,
        window: (Vec<usize>, Vec<usize>, Vec<usize>, usize),
    ) -> PyResult<Self> {
        let (stride, padding, dilation, groups) = window;
        let window =
            Window::new().stride(stride).padding(padding).dilation(dilation).groups(groups);
        checked(py, || match (name, filter) {
            ("conv", Some(filter)) => Ok(self.0.conv(&filter.0, &window)),
            ("conv_transpose", Some(filter)) => Ok(self.0.conv_transpose(&filter.0, &window)),
            ("max_pool", None) => Ok(self.0.max_pool(&taps, &window)),
            ("avg_pool", None) => Ok(self.0.avg_pool(&taps, &window)),
            _ => unknown(name),
        })
    }
}

/// The graph of what `callable` does to a list of values, one for each name, type and shape.
#[pyfunction]
pub fn trace(
    inputs: Vec<(String, String, Vec<AnySize>)>,
    callable: Bound<'_, PyAny>,
) -> PyResult<Graph> {
    let mut raised = None;
    let graph = attached(callable.py(), || {
        let mut types = Vec::new();
        for (name, dtype, shape) in &inputs {
            types.push((&**name, TensorType::new(dtype_named(dtype)?, dims(shape))));
        }
        tensorkiln::Graph::trace(&types, |inputs| {
            let results = callable.call1((Vec::from_iter(inputs.iter().cloned().map(Value)),));
            match results.and_then(|results| results.extract::<Vec<Bound<'_, Value>>>()) {
                Ok(results) => Ok(tensors(&results).into_iter().cloned().collect()),
                Err(error) => Err(Error::new(raised.insert(error))),
            }
        })
    });
    raised.map_or(graph.map(Graph), Err)
}
