//! A decoded model file: what can be learned from it before any node is converted.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use rustc_hash::{FxHashMap, FxHashSet};
use tensorkiln_ir::{
    Array, Bytes, DType, Dim, Error, FileAccess, Meaning, Result, Vocabulary, bail,
};

use super::external::ExternalFiles;
use super::{legend, proto, tensor};
use crate::download::failed_download;

/// An ONNX file, decoded but not yet imported. Opening one reads no external data.
pub struct Model {
    pub(in crate::onnx) graph: proto::Graph,
    pub(in crate::onnx) opsets: Vec<proto::Opset>,
    pub(in crate::onnx) functions: Vec<proto::Function>,
    pub(in crate::onnx) metadata: Vec<(String, String)>,
    vocabulary: Vocabulary,
    bytes: Bytes,
    external: ExternalFiles,
}

/// An input as the file declares it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Input {
    /// Its name.
    pub name: String,
    /// The type of its elements.
    pub dtype: DType,
    /// A number or a named size for each axis; `None` if the file does not even give the rank.
    /// An axis that is unnamed, negative or called `?` gets a name of its own, as in `image.2`.
    pub shape: Option<Vec<Dim>>,
    /// Text is `i64` codes, and a map is a row of its values.
    pub meaning: Meaning,
}

impl Input {
    /// Gives each axis whose size is one of `names` a name of its own, as an unnamed axis has.
    pub fn split_dims(&mut self, names: &[String]) {
        for (axis, size) in self.shape.iter_mut().flatten().enumerate() {
            if size.as_symbol().is_some_and(|symbol| names.iter().any(|it| it == symbol.name())) {
                *size = Dim::named(&format!("{}.{axis}", self.name));
            }
        }
    }
}

impl Model {
    /// Loads and decodes the file at `path`. External data is looked for in its folder.
    pub fn open(path: &Path) -> Result<Self> {
        Self::from_file(Bytes::load(path, FileAccess::Snapshot)?, path, FileAccess::Snapshot)
    }

    /// Decodes `bytes`, which were loaded from `path`. `access` is for the external data.
    pub fn from_file(bytes: Bytes, path: &Path, access: FileAccess) -> Result<Self> {
        Self::decode(bytes, Some(path), access).map_err(|error| error.at(path.display()))
    }

    /// Decodes a model in memory. It reads no file: see [`Model::supply`].
    pub fn from_bytes(bytes: Bytes) -> Result<Self> {
        Self::decode(bytes, None, FileAccess::Snapshot)
    }

    /// The files of external data that the model is known to use: all, once it has been imported.
    pub fn external_paths(&self) -> Vec<PathBuf> {
        self.external.paths()
    }

    /// How many nodes of each operator its graph has, those of branches and loops included.
    pub fn operator_counts(&self) -> BTreeMap<String, usize> {
        let (mut counts, mut pending) = (BTreeMap::new(), vec![&self.graph]);
        while let Some(graph) = pending.pop() {
            for node in &graph.nodes {
                pending.extend(super::order::subgraphs(node));
                *counts.entry(super::names::operator_name(node)).or_default() += 1;
            }
        }
        counts
    }

    /// The texts that its nodes know.
    pub fn vocabulary(&self) -> &Vocabulary {
        &self.vocabulary
    }

    /// Gives the contents of the external file that the model calls `location`.
    pub fn supply(&mut self, location: &str, contents: Bytes) {
        self.external.supply(location, contents);
    }

    fn decode(bytes: Bytes, path: Option<&Path>, access: FileAccess) -> Result<Self> {
        if let Some(cause) = failed_download(&bytes).or_else(|| other_format(&bytes)) {
            bail!("this is not an ONNX model: {cause}");
        }
        let model: proto::Model = proto::decode(&bytes, "an ONNX model")?;
        let Some(graph) = model.graph else { bail!("this is not an ONNX model: it has no graph") };
        let text = |entry: proto::Entry| (entry.key, String::from_utf8_lossy(&entry.value).into());
        let metadata = model.metadata.into_iter().map(text).collect();
        let (opsets, functions) = (model.opsets, model.functions);
        let external = ExternalFiles::new(path, access, &graph.initializers);
        let vocabulary = legend::vocabulary(&graph, &functions);
        Ok(Self { graph, opsets, functions, metadata, vocabulary, bytes, external })
    }

    /// The inputs that have no initializer, in the file's order.
    pub fn inputs(&self) -> Result<Vec<Input>> {
        let (weights, taken) = (self.initializer_shapes(), self.size_names());
        let real = self.graph.inputs.iter().filter(|input| !weights.contains_key(&*input.name));
        real.map(|input| {
            declared(&self.graph, input, &taken)
                .map_err(|error| error.at(format!("input {:?}", input.name)))
        })
        .collect()
    }

    /// The inputs that have an initializer as their default, in the file's order. One of a type that
    /// no input can have is only a weight.
    pub fn defaults(&self) -> Vec<Input> {
        let (weights, taken) = (self.initializer_shapes(), self.size_names());
        let with_default = self.graph.inputs.iter().filter_map(|input| {
            let (own, mut input) =
                (weights.get(&*input.name)?, declared(&self.graph, input, &taken).ok()?);
            let open = |axis| Dim::named(&format!("{}.{axis}", input.name));
            input.shape = input.shape.take().or_else(|| Some((0..own.len()).map(open).collect()));
            (input.meaning == Meaning::default()).then_some(input)
        });
        with_default.collect()
    }

    fn initializer_shapes(&self) -> FxHashMap<&str, &[i64]> {
        let dense = self.graph.initializers.iter().map(|tensor| (&*tensor.name, &*tensor.dims));
        let sparse = self.graph.sparse_initializers.iter();
        dense.chain(sparse.filter_map(|it| Some((&*it.values.as_ref()?.name, &*it.dims)))).collect()
    }

    fn size_names(&self) -> FxHashSet<&str> {
        let inputs = self.graph.inputs.iter();
        let shapes = inputs.filter_map(|input| input.ty.as_ref()?.tensor.as_ref()?.shape.as_ref());
        shapes.flat_map(|shape| &shape.axes).map(|axis| &*axis.name).collect()
    }

    /// The names of the outputs, in the file's order.
    pub fn outputs(&self) -> impl Iterator<Item = &str> {
        self.graph.outputs.iter().map(|output| &*output.name)
    }

    /// The bytes that hold a tensor's elements, wherever they are, if they are stored raw.
    pub(in crate::onnx) fn raw(&self, stored: &proto::Tensor, bits: usize) -> Result<Bytes> {
        if !stored.is_external() {
            return Ok(tensor::raw(stored, &self.bytes));
        }
        let needed = tensor::shape(&stored.dims)?.into_iter().fold(bits, usize::saturating_mul);
        self.external.read(stored, needed.div_ceil(8))
    }

    pub(in crate::onnx) fn array(&self, stored: &proto::Tensor) -> Result<Array> {
        let array = || {
            if !stored.is_external() {
                return tensor::inline(stored, &self.bytes);
            }
            let dtype = tensor::dtype(stored.data_type.into())?;
            Array::new(dtype, tensor::shape(&stored.dims)?, self.raw(stored, 8 * dtype.size())?)
        };
        array().map_err(|error| error.at(format!("tensor {:?}", stored.name)))
    }

    pub(in crate::onnx) fn sparse_array(&self, stored: &proto::SparseTensor) -> Result<Array> {
        let (Some(values), Some(indices)) = (&stored.values, &stored.indices) else {
            bail!("a sparse tensor lacks its values or its indices");
        };
        tensor::dense(&stored.dims, &self.array(values)?, &self.array(indices)?)
    }
}

fn other_format(bytes: &[u8]) -> Option<&'static str> {
    Some(match bytes {
        [b'P', b'K', 3, 4, ..] => "it is a zip archive, such as a PyTorch checkpoint",
        [0x1F, 0x8B, ..] => "it is compressed with gzip",
        [b'G', b'G', b'U', b'F', ..] => "it is a GGUF file",
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => "it is a NumPy array",
        [_, _, _, _, b'O', b'R', b'T', b'M', ..] => "it is in ONNX Runtime's own format",
        [_, _, _, _, b'T', b'F', b'L', b'3', ..] => "it is a TensorFlow Lite model",
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => "it is a safetensors file, which has no graph",
        _ => return None,
    })
}

fn declared(
    graph: &proto::Graph,
    input: &proto::ValueInfo,
    taken: &FxHashSet<&str>,
) -> Result<Input> {
    let ty = input.ty.as_ref().ok_or_else(|| Error::new("it has no type"))?;
    let tensor = match ty {
        proto::Type { tensor: Some(tensor), .. } => tensor,
        proto::Type { sequence: Some(_), .. } => {
            bail!(Unsupported, "sequences are not supported as inputs")
        }
        proto::Type { map: Some(map), .. } => {
            let values = map.value.as_ref().and_then(|value| value.tensor.as_ref());
            values.ok_or_else(|| Error::new("a map's values must be numbers or strings"))?
        }
        proto::Type { optional: Some(_), .. } => {
            bail!(Unsupported, "optional inputs are not supported")
        }
        _ => bail!(Unsupported, "only dense tensors are supported as inputs"),
    };
    let size = |(position, axis): (usize, &proto::Axis)| match axis.size {
        Some(size @ 0..) => Dim::from(size),
        _ if !matches!(&*axis.name, "" | "?" | "-1" | "None") => Dim::named(&axis.name),
        _ => {
            let mut name = format!("{}.{position}", input.name);
            while taken.contains(&*name) {
                name.push('_');
            }
            Dim::named(&name)
        }
    };
    let mut shape = tensor.shape.as_ref().map(|s| s.axes.iter().enumerate().map(size).collect());
    let mut meaning = Meaning { is_text: tensor.element == tensor::TEXT, labels: None };
    if ty.map.is_some() {
        meaning.labels = legend::keys_of_input(graph, &input.name)?;
        let open = |position| size((position, &proto::Axis::default()));
        let keys = meaning.labels.as_ref().map_or_else(|| open(1), |labels| labels.len().into());
        shape = Some(vec![open(0), keys]);
    }
    let dtype = if meaning.is_text { DType::I64 } else { tensor::dtype(tensor.element.into())? };
    Ok(Input { name: input.name.clone(), dtype, shape, meaning })
}
