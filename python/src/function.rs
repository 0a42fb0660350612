//! Calling a compiled graph on NumPy's arrays.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use tensorkiln::{CompiledFunction, Error, ErrorKind, Tensor};

use crate::arrays::{Array, Borrowed, Fresh, from_tensor, to_tensor};
use crate::errors::{catching, detached, exception};
use crate::interrupt::{Brevity, interruptible};

#[pyclass(frozen, module = "tensorkiln._native")]
pub struct Function {
    pub compiled: Arc<CompiledFunction>,
    brevity: Brevity,
}

impl Function {
    pub fn new(function: CompiledFunction) -> Self {
        Self { compiled: Arc::new(function), brevity: Brevity::default() }
    }
}

fn copies<'py>(py: Python<'py>, tensors: Vec<Tensor>) -> PyResult<Vec<Array<'py>>> {
    tensors.into_iter().map(|tensor| from_tensor(py, &tensor)).collect()
}

#[pymethods]
impl Function {
    /// The outputs, or `None` unless there is a row-major array of the right type for each input.
    fn call<'py>(&self, arguments: &Bound<'py, PyTuple>) -> PyResult<Option<Vec<Array<'py>>>> {
        let (py, function) = (arguments.py(), &*self.compiled);
        if arguments.len() != function.inputs().len() {
            return Ok(None);
        }
        let mut held = Vec::with_capacity(arguments.len());
        for (argument, port) in arguments.iter().zip(function.inputs()) {
            let Some(array) = Borrowed::of(argument, port.dtype())? else { return Ok(None) };
            held.push(array);
        }
        let inputs = Vec::from_iter(held.iter().map(Borrowed::view));
        // This fails if a shape depends on data. Any other error comes again from the call.
        let Ok(shapes) = catching(|| function.output_shapes(&inputs)) else {
            return copies(py, interruptible(py, || function.call_views(&inputs))?).map(Some);
        };
        let outputs = function.outputs().iter().zip(&shapes);
        let outputs = outputs.map(|(port, shape)| Fresh::new(py, port.dtype(), shape));
        let mut outputs = outputs.collect::<PyResult<Vec<_>>>()?;
        let mut buffers = Vec::from_iter(outputs.iter_mut().map(Fresh::buffer));
        self.brevity.call(py, function, &inputs, || function.call_into(&inputs, &mut buffers))?;
        Ok(Some(outputs.into_iter().map(|fresh| fresh.array).collect()))
    }

    /// A call that may override defaults.
    fn call_named<'py>(
        &self,
        py: Python<'py>,
        arguments: Vec<(String, Bound<'py, PyAny>)>,
    ) -> PyResult<Vec<Array<'py>>> {
        let (function, mut held) = (&*self.compiled, Vec::new());
        for (name, argument) in arguments {
            let mut ports = function.inputs().iter().chain(function.defaults());
            let unknown = || Error::of(ErrorKind::ArgumentMismatch, format!("no input {name:?}"));
            let port =
                ports.find(|it| it.name() == name).ok_or_else(|| exception(py, unknown()))?;
            held.push((name, Borrowed::converted(argument, port.dtype())?));
        }
        let inputs = Vec::from_iter(held.iter().map(|(name, array)| (&**name, array.view())));
        copies(py, interruptible(py, || function.call_named(&inputs))?)
    }

    fn state<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Array<'py>> {
        from_tensor(py, &detached(py, || Ok(self.compiled.variable(name)?.get()))?)
    }

    fn set_state(&self, name: &str, array: Bound<'_, PyAny>, dtype: &str) -> PyResult<()> {
        let (py, value) = (array.py(), to_tensor(array, dtype)?);
        detached(py, || self.compiled.variable(name)?.try_set(value))
    }

    fn reset(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || self.compiled.reset())
    }
}
