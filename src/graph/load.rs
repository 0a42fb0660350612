//! Loading a graph from an ONNX model or from a saved graph.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use tensorkiln_import::onnx;
use tensorkiln_ir::{self as ir, Bytes, FileAccess, ensure};

use super::defaults::Defaults;
use super::{Graph, Port, find, saved};
use crate::env_func::Registered;
use crate::exclusive::lock;
use crate::tensor::shape;
use crate::{Dim, IntoShape, Result, Tensor};

/// The options of [`Graph::load_with`] and [`Graph::from_bytes_with`].
///
/// ```
/// use tensorkiln::{Graph, LoadOptions, Tensor, jit};
/// let f = jit(|(a, b): &(Tensor, Tensor)| (a + b, a * b));
/// f.call(&(Tensor::scalar(1u8), Tensor::scalar(2u8)))?;
/// let options = LoadOptions::new().outputs(["1"]).constant("0", Tensor::scalar(7u8));
/// let graph = Graph::from_bytes_with(f.take_graph()?.to_bytes()?, options)?;
/// assert_eq!((graph.inputs().len(), graph.outputs().len()), (1, 1));
/// # Ok::<(), tensorkiln::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct LoadOptions {
    outputs: Option<Vec<String>>,
    dims: Vec<(String, usize)>,
    shapes: Vec<(String, Vec<Dim>)>,
    constants: Vec<(String, Tensor)>,
    overridable: Vec<String>,
    split_dims: Vec<String>,
    external: Vec<(String, Bytes)>,
    seed: Option<u64>,
    strict: bool,
    access: FileAccess,
}

impl LoadOptions {
    /// The model as its file has it.
    pub fn new() -> Self {
        Self::default()
    }

    /// Computes only these outputs, in this order. In an ONNX model they may be any named
    /// tensors, and the inputs that they do not need are left out.
    pub fn outputs<S: Into<String>>(mut self, names: impl IntoIterator<Item = S>) -> Self {
        self.outputs = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// Fixes a named size.
    pub fn dim(mut self, name: &str, size: usize) -> Self {
        self.dims.push((name.to_owned(), size));
        self
    }

    /// Replaces the shape that an ONNX model declares for an input. Each size is fixed or named.
    pub fn shape(mut self, input: &str, shape: impl IntoShape) -> Self {
        self.shapes.push((input.to_owned(), shape.into_shape()));
        self
    }

    /// Gives an input a value, so that it is a constant and no longer an input.
    pub fn constant(mut self, input: &str, value: Tensor) -> Self {
        self.constants.push((input.to_owned(), value));
        self
    }

    /// Keeps an ONNX input that has a default among the inputs, after those that have none. Every
    /// call must then give it. See [`Graph::defaults`].
    pub fn overridable(mut self, input: &str) -> Self {
        self.overridable.push(input.to_owned());
        self
    }

    /// For an ONNX model that uses one name for sizes that differ: gives each axis of that name a
    /// name of its own, as in `image.2`.
    pub fn split_dim(mut self, name: &str) -> Self {
        self.split_dims.push(name.to_owned());
        self
    }

    /// Supplies the contents of the external data file that an ONNX model calls `location`.
    pub fn external_data(
        mut self,
        location: &str,
        contents: impl AsRef<[u8]> + Send + Sync + 'static,
    ) -> Self {
        self.external.push((location.to_owned(), Bytes::from_owner(contents)));
        self
    }

    /// Seeds the random operators of an ONNX model that have no seed of their own. Each call
    /// still draws new numbers, but every function of the graph then draws the same series.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = Some(seed);
        self
    }

    /// Keeps an ONNX model's quantize and dequantize pairs as they are written, instead of
    /// multiplying in integers. It goes with [`Options::strict`](crate::Options::strict).
    pub fn strict(mut self, strict: bool) -> Self {
        self.strict = strict;
        self
    }

    /// Maps the model's files instead of copying them. Loading is quicker, and processes share
    /// the weights that are not repacked.
    ///
    /// # Safety
    /// No file of the model may be written or cut while the graph, or anything made from it,
    /// lives. Removing one, or renaming another file over it, is harmless.
    #[allow(unsafe_code)]
    pub unsafe fn mmap(mut self) -> Self {
        self.access = FileAccess::Map;
        self
    }
}

impl Graph {
    /// Loads an ONNX model or a saved graph; the contents tell which.
    ///
    /// The graph has a private copy of the files, so they may change afterwards.
    /// [`LoadOptions::mmap`] saves that copy.
    ///
    /// ```
    /// let error = tensorkiln::Graph::load("no such model.onnx").unwrap_err();
    /// assert!(error.to_string().starts_with("cannot read no such model.onnx"));
    /// ```
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::load_with(path, LoadOptions::new())
    }

    /// As [`Graph::load`], with [`LoadOptions`].
    pub fn load_with(path: impl AsRef<Path>, options: LoadOptions) -> Result<Self> {
        ModelFile::open(path.as_ref(), options.access)?.into_graph(options)
    }

    /// As [`Graph::load`], from memory that the graph keeps, without a copy. It reads no file.
    pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<Self> {
        Self::from_bytes_with(bytes, LoadOptions::new())
    }

    /// As [`Graph::from_bytes`], with [`LoadOptions`].
    pub fn from_bytes_with(
        bytes: impl AsRef<[u8]> + Send + Sync + 'static,
        options: LoadOptions,
    ) -> Result<Self> {
        let bytes = Bytes::from_owner(bytes);
        let file = match saved::is_saved(&bytes) {
            true => ModelFile::Saved(saved::read(&bytes)?),
            false => ModelFile::Onnx(Box::new(onnx::Model::from_bytes(bytes)?)),
        };
        file.into_graph(options)
    }
}

/// A model that has been opened, and whose inputs are known, before any option is applied.
pub enum ModelFile {
    /// An ONNX model.
    Onnx(Box<onnx::Model>),
    /// A saved graph.
    Saved(Graph),
}

impl ModelFile {
    /// Opens either kind of file.
    pub fn open(path: &Path, access: FileAccess) -> Result<Self> {
        let _span = tracing::info_span!("open").entered();
        let bytes = Bytes::load(path, access)?;
        match saved::is_saved(&bytes) {
            true => saved::read(&bytes).map(Self::Saved).map_err(|error| error.at(path.display())),
            false => Ok(Self::Onnx(Box::new(onnx::Model::from_file(bytes, path, access)?))),
        }
    }

    /// The other files that hold the model's weights.
    pub fn external_paths(&self) -> Vec<PathBuf> {
        match self {
            Self::Onnx(model) => model.external_paths(),
            Self::Saved(_) => Vec::new(),
        }
    }

    /// The inputs as the file declares them.
    pub fn inputs(&self) -> Result<Vec<onnx::Input>> {
        let declared = |graph: &Graph, port: &Port| {
            let ir::TensorType { dtype, shape } = port.ty.to_ir()?;
            let meaning = graph.ir.legend.as_ref().and_then(|legend| legend.inputs.get(&port.name));
            let meaning = meaning.cloned().unwrap_or_default();
            Ok(onnx::Input { name: port.name.clone(), dtype, shape: Some(shape), meaning })
        };
        match self {
            Self::Onnx(model) => Ok(model.inputs()?),
            Self::Saved(graph) => graph.inputs.iter().map(|port| declared(graph, port)).collect(),
        }
    }

    /// The texts that the model knows.
    pub fn vocabulary(&self) -> Option<&ir::Vocabulary> {
        match self {
            Self::Onnx(model) => Some(model.vocabulary()),
            Self::Saved(graph) => graph.ir.legend.as_ref().map(|legend| &legend.vocabulary),
        }
    }

    /// The inputs that have a default.
    pub fn defaults(&self) -> Vec<onnx::Input> {
        if let Self::Onnx(model) = self { model.defaults() } else { Vec::new() }
    }

    /// The model's graph. If a call may override a default, the graph keeps the model for that.
    fn into_graph(mut self, options: LoadOptions) -> Result<Graph> {
        let graph = self.graph(&options)?;
        let is_open = |name: &String| {
            !options.overridable.contains(name) && options.constants.iter().all(|it| it.0 != *name)
        };
        let port = |input: onnx::Input| {
            let shape = input.shape.filter(|_| is_open(&input.name))?;
            Some(Port::new(&input.name, &ir::TensorType::new(input.dtype, shape)))
        };
        let (ports, file) =
            (self.defaults().into_iter().filter_map(port).collect(), Mutex::new(self));
        let reload = move |names: &[String]| {
            lock(&file)
                .graph(&names.iter().fold(options.clone(), |all, name| all.overridable(name)))
        };
        Ok(Graph { defaults: Defaults::new(ports, reload), ..graph })
    }

    /// The model's graph, in which each default is a constant or an input for good.
    pub fn graph(&mut self, options: &LoadOptions) -> Result<Graph> {
        let _span = tracing::info_span!("import").entered();
        let model = match self {
            Self::Onnx(model) => model,
            Self::Saved(graph) => return adapt(graph.clone(), options),
        };
        options
            .external
            .iter()
            .for_each(|(location, contents)| model.supply(location, contents.clone()));
        let shapes =
            options.shapes.iter().map(|(name, shape)| Ok((name.clone(), shape::to_ir(shape)?)));
        let constants =
            options.constants.iter().map(|(name, value)| Ok((name.clone(), value.to_array()?)));
        let options = onnx::Options {
            outputs: options.outputs.clone(),
            dims: options.dims.clone(),
            shapes: shapes.collect::<Result<_>>()?,
            constants: constants.collect::<Result<_>>()?,
            overridable: options.overridable.clone(),
            split_dims: options.split_dims.clone(),
            seed: options.seed,
            strict: options.strict,
            resolver: Some(Arc::new(Registered)),
        };
        Ok(Graph { is_onnx: true, ..Graph::bind(model.import(&options)?, Vec::new())? })
    }
}

/// Applies the options to a saved graph.
fn adapt(graph: Graph, options: &LoadOptions) -> Result<Graph> {
    let keeps_shapes = options.shapes.is_empty() && options.split_dims.is_empty();
    ensure!(keeps_shapes, "the shapes of a saved graph cannot be replaced");
    ensure!(options.overridable.is_empty(), "no input of a saved graph has a default");
    let (mut graph, mut constants) = (graph.with_sizes(&options.dims)?, Vec::new());
    for (name, value) in &options.constants {
        let position = find("input", name, graph.inputs.iter().map(Port::name))?;
        graph = graph.with_shape(position, value)?;
        constants.retain(|&(earlier, _)| earlier != position);
        constants.push((position, value.clone()));
    }
    let mut outputs: Vec<usize> = match &options.outputs {
        None if constants.is_empty() => return Ok(graph),
        None => (0..graph.outputs.len()).collect(),
        Some(names) => names
            .iter()
            .map(|name| find("output", name, graph.outputs.iter().map(Port::name)))
            .collect::<Result<_>>()?,
    };
    outputs.extend(graph.outputs.len()..graph.ir.outputs.len());
    let inputs =
        (0..graph.ir.inputs.len()).filter(|at| constants.iter().all(|(fixed, _)| fixed != at));
    graph.rearranged(&inputs.collect::<Vec<_>>(), &constants, &outputs, graph.state.clone())
}
