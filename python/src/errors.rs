//! Errors and panics, as the exceptions of `tensorkiln._errors`.

use std::panic::{AssertUnwindSafe, catch_unwind};

use pyo3::prelude::*;
use tensorkiln::{Error, ErrorKind, Result};

/// The exception of `error`'s kind.
#[cold]
pub fn exception(py: Python<'_>, error: Error) -> PyErr {
    let details = (format!("{:?}", error.kind()), error.to_string(), error.needed_input());
    let made = py.import("tensorkiln._errors").and_then(|it| it.call_method1("of_kind", details));
    made.map_or_else(|failure| failure, PyErr::from_value)
}

/// Runs `work`, and makes an error of its panic.
#[inline]
pub fn catching<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|cause| {
        let text = cause.downcast_ref::<String>().map(String::as_str);
        let text = text.or_else(|| cause.downcast_ref::<&str>().copied()).unwrap_or("it panicked");
        Err(Error::of(ErrorKind::Internal, format!("a bug in tensorkiln: {text}")))
    })
}

/// Runs short `work` under the GIL.
#[inline]
pub fn attached<T>(py: Python<'_>, work: impl FnOnce() -> Result<T>) -> PyResult<T> {
    catching(work).map_err(|error| exception(py, error))
}

/// Runs `work` while other Python threads run.
pub fn detached<T: Send>(py: Python<'_>, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    py.detach(|| catching(work)).map_err(|error| exception(py, error))
}
