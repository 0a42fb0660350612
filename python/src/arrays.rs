//! NumPy's arrays and element types.

use numpy::npyffi::PY_ARRAY_API;
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use tensorkiln::{DType, Error, ErrorKind, OutputBuffer, Result, Tensor, TensorView};

use crate::errors::{attached, exception};

pub type Array<'py> = Bound<'py, PyUntypedArray>;

/// The type that prints as `name`, such as `f32`.
pub fn dtype_named(name: &str) -> Result<DType> {
    let found = DType::ALL.iter().find(|dtype| dtype.to_string() == name);
    found.copied().ok_or_else(|| Error::new(format!("{name:?} is not an element type")))
}

/// NumPy's type for `dtype`.
fn descriptor(py: Python<'_>, dtype: DType) -> PyResult<&Bound<'_, PyArrayDescr>> {
    const COUNT: usize = DType::ALL.len();
    static KNOWN: [PyOnceLock<Py<PyArrayDescr>>; COUNT] = [const { PyOnceLock::new() }; COUNT];
    let find = || -> PyResult<_> {
        let arrays = py.import("tensorkiln._arrays")?;
        let found = arrays.call_method1("numpy_dtype", (dtype.to_string(),))?;
        Ok(found.cast_into::<PyArrayDescr>()?.unbind())
    };
    Ok(KNOWN[dtype as usize].get_or_try_init(py, find)?.bind(py))
}

/// `bytes` at `address`, which may be null if there are none.
///
/// # Safety
/// They must be readable for `'a`.
pub unsafe fn bytes_at<'a>(address: *const u8, bytes: usize) -> &'a [u8] {
    // SAFETY: the caller says so.
    if bytes == 0 { &[] } else { unsafe { std::slice::from_raw_parts(address, bytes) } }
}

/// As [`bytes_at`].
///
/// # Safety
/// Nothing else may use them for `'a`.
pub unsafe fn bytes_mut_at<'a>(address: *mut u8, bytes: usize) -> &'a mut [u8] {
    // SAFETY: the caller says so.
    if bytes == 0 { &mut [] } else { unsafe { std::slice::from_raw_parts_mut(address, bytes) } }
}

fn start(array: &Array<'_>) -> *mut u8 {
    // SAFETY: it is an array, whose fields every NumPy lays out alike.
    unsafe { (*array.as_array_ptr()).fields.data.cast() }
}

/// A row-major array, held while its memory is read.
pub struct Borrowed<'py> {
    array: Array<'py>,
    dtype: DType,
    /// A copy, since another thread may give the array a new shape.
    shape: Vec<usize>,
}

impl<'py> Borrowed<'py> {
    /// `None` unless `object` is a plain array of `dtype` that can be read where it is.
    #[inline]
    pub fn of(object: Bound<'py, PyAny>, dtype: DType) -> PyResult<Option<Self>> {
        let py = object.py();
        let Ok(array) = object.cast_into_exact::<PyUntypedArray>() else { return Ok(None) };
        let fits = array.is_c_contiguous()
            && array.is_aligned()
            && array.dtype().is_equiv_to(descriptor(py, dtype)?);
        Ok(fits.then(|| Self { shape: array.shape().to_vec(), array, dtype }))
    }

    /// As [`Borrowed::of`], for an array that the package has already converted.
    pub fn converted(object: Bound<'py, PyAny>, dtype: DType) -> PyResult<Self> {
        let py = object.py();
        let message = || format!("a row-major array of {dtype} is needed");
        Self::of(object, dtype)?
            .ok_or_else(|| exception(py, Error::of(ErrorKind::ArgumentMismatch, message())))
    }

    #[inline]
    pub fn view(&self) -> TensorView<'_> {
        let bytes = self.shape.iter().product::<usize>() * self.dtype.size();
        // SAFETY: the array is row-major, and NumPy does not move memory that has another referent.
        let bytes = unsafe { bytes_at(start(&self.array), bytes) };
        TensorView::from_bytes(self.dtype, bytes, &self.shape)
    }
}

/// A copy of a row-major array of the type called `dtype`.
pub fn to_tensor(array: Bound<'_, PyAny>, dtype: &str) -> PyResult<Tensor> {
    let py = array.py();
    let borrowed = Borrowed::converted(array, attached(py, || dtype_named(dtype))?)?;
    attached(py, || Tensor::from_view(borrowed.view()))
}

/// An array that Python has not seen yet.
pub struct Fresh<'py> {
    pub array: Array<'py>,
    dtype: DType,
}

impl<'py> Fresh<'py> {
    #[inline]
    pub fn new(py: Python<'py>, dtype: DType, shape: &[usize]) -> PyResult<Self> {
        let descriptor = descriptor(py, dtype)?.clone().into_dtype_ptr();
        let (rank, sizes) = (shape.len() as _, shape.as_ptr().cast_mut().cast());
        // SAFETY: NumPy only reads the sizes, takes the type's reference, and gives an array or null.
        let array = unsafe {
            let made = PY_ARRAY_API.PyArray_Empty(py, rank, sizes, descriptor, 0);
            Bound::from_owned_ptr_or_err(py, made)?.cast_into_unchecked()
        };
        Ok(Self { array, dtype })
    }

    #[inline]
    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the array is row-major, and nothing else refers to it.
        unsafe { bytes_mut_at(start(&self.array), self.array.len() * self.dtype.size()) }
    }

    #[inline]
    pub fn buffer(&mut self) -> OutputBuffer<'_> {
        OutputBuffer::from_bytes(self.dtype, self.bytes())
    }
}

/// A copy of `tensor`, which its receiver may write to.
pub fn from_tensor<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Array<'py>> {
    let view = attached(py, || tensor.view())?;
    let mut fresh = Fresh::new(py, view.dtype(), view.shape())?;
    fresh.bytes().copy_from_slice(view.bytes());
    Ok(fresh.array)
}
