//! Graphs: loading, describing, compiling and building them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;
use tensorkiln::{Build, CompiledFunction, Dim, Label, LoadOptions, Options, Port, Result};

use crate::arrays::to_tensor;
use crate::errors::detached;
use crate::function::Function;

#[derive(FromPyObject)]
enum Axis {
    Fixed(usize),
    Named(String),
}

/// `tensorkiln._options.LoadOptions`.
#[derive(FromPyObject)]
struct Loading<'py> {
    outputs: Option<Vec<String>>,
    dims: BTreeMap<String, usize>,
    shapes: BTreeMap<String, Vec<Axis>>,
    constants: BTreeMap<String, (Bound<'py, PyAny>, String)>,
    split_dims: Vec<String>,
    external_data: BTreeMap<String, PyBackedBytes>,
    seed: Option<u64>,
    strict: bool,
}

impl Loading<'_> {
    fn into_options(self) -> PyResult<LoadOptions> {
        let mut options = LoadOptions::new().strict(self.strict);
        options = self.outputs.into_iter().fold(options, LoadOptions::outputs);
        options = self.seed.into_iter().fold(options, LoadOptions::seed);
        options = self.dims.iter().fold(options, |all, (name, &size)| all.dim(name, size));
        options = self.split_dims.iter().fold(options, |all, name| all.split_dim(name));
        for (name, axes) in self.shapes {
            let size = |axis: Axis| match axis {
                Axis::Fixed(size) => size.into(),
                Axis::Named(name) => Dim::named(&name),
            };
            options = options.shape(&name, Vec::from_iter(axes.into_iter().map(size)));
        }
        for (name, (array, dtype)) in self.constants {
            options = options.constant(&name, to_tensor(array, &dtype)?);
        }
        for (location, contents) in self.external_data {
            options = options.external_data(&location, contents);
        }
        Ok(options)
    }
}

/// `tensorkiln._options.CompileOptions`.
#[derive(FromPyObject)]
pub struct Compiling {
    threads: Option<usize>,
    backend: String,
    strict: bool,
    max_isa: Option<String>,
    flush_denormals: bool,
    max_arena_bytes: Option<usize>,
}

impl Compiling {
    pub fn options(&self) -> Result<Options> {
        let mut options = Options::new().backend(self.backend.parse()?);
        options = options.strict(self.strict).flush_denormals(self.flush_denormals);
        options = self.threads.into_iter().fold(options, Options::threads);
        options = self.max_arena_bytes.into_iter().fold(options, Options::max_arena_bytes);
        Ok(self.max_isa.iter().fold(options, |all, name| all.max_isa(name)))
    }
}

#[derive(FromPyObject)]
enum Source {
    Bytes(PyBackedBytes),
    Path(PathBuf),
}

/// The arguments of `tensorkiln.Port`.
fn describe<'py>(py: Python<'py>, ports: &[Port]) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let size = |size: &Dim| match size.fixed() {
        Some(number) => number.into_bound_py_any(py),
        None => size.name().map_or_else(|| size.to_string(), str::to_owned).into_bound_py_any(py),
    };
    let label = |label: &Label| match label {
        Label::Integer(number) => number.into_bound_py_any(py),
        Label::Text(text) => text.into_bound_py_any(py),
    };
    let port = |port: &Port| {
        let shape = port.shape().iter().map(size).collect::<PyResult<Vec<_>>>()?;
        let labels = port.labels().map(|all| all.iter().map(label).collect::<PyResult<Vec<_>>>());
        (port.name(), port.dtype().to_string(), shape, port.texts(), labels.transpose()?)
            .into_bound_py_any(py)
    };
    ports.iter().map(port).collect()
}

#[pyclass(frozen, module = "tensorkiln._native")]
pub struct Graph(pub tensorkiln::Graph);

#[pymethods]
impl Graph {
    #[new]
    fn load(py: Python<'_>, source: Source, options: Loading<'_>) -> PyResult<Self> {
        let options = options.into_options()?;
        let load = || match source {
            Source::Bytes(bytes) => tensorkiln::Graph::from_bytes_with(bytes, options),
            Source::Path(path) => tensorkiln::Graph::load_with(path, options),
        };
        detached(py, load).map(Self)
    }

    fn inputs<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        describe(py, self.0.inputs())
    }

    fn defaults<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        describe(py, self.0.defaults())
    }

    fn outputs<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        describe(py, self.0.outputs())
    }

    fn metadata(&self) -> Vec<(String, String)> {
        self.0.metadata().to_vec()
    }

    fn state_names(&self) -> Vec<&str> {
        self.0.states().map(|(name, _)| name).collect()
    }

    fn to_bytes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        let saved = detached(py, || self.0.to_bytes())?;
        PyBytes::new_with(py, saved.len(), |room| {
            room.copy_from_slice(&saved);
            Ok(())
        })
    }

    fn compile(&self, py: Python<'_>, options: Compiling) -> PyResult<Function> {
        let compile = || CompiledFunction::from_graph_with(self.0.clone(), options.options()?);
        detached(py, compile).map(Function::new)
    }

    /// Gives the files, the target, the instruction set and the notes.
    fn build(
        &self,
        py: Python<'_>,
        place: (PathBuf, String),
        machine: (Option<String>, Option<String>),
        flags: (bool, bool),
        options: Compiling,
    ) -> PyResult<(Vec<PathBuf>, String, String, Vec<String>)> {
        let ((folder, name), (target, cpu), (embed, shared)) = (place, machine, flags);
        detached(py, || {
            let build = Build::new(&name).options(options.options()?).embed(embed).shared(shared);
            let build = target.iter().fold(build, |build, target| build.target(target));
            let report =
                cpu.iter().fold(build, |build, cpu| build.cpu(cpu)).write(&self.0, folder)?;
            let (target, isa) = (report.target().to_owned(), report.isa().to_owned());
            Ok((report.files().to_vec(), target, isa, report.notes().to_vec()))
        })
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }
}
