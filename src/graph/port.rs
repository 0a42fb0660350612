//! A graph's inputs and outputs, and the text that their numbers may stand for.

use std::fmt;
use std::sync::Arc;

use tensorkiln_ir::{self as ir, Legend, Meaning, Vocabulary, ensure};

use crate::{DType, Dim, Error, Result, Tensor, TensorType};

/// The name of a class, or a key of a map: see [`Port::labels`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Label {
    Integer(i64),
    Text(String),
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Integer(number) => number.fmt(f),
            Self::Text(text) => text.fmt(f),
        }
    }
}

/// An input or an output of a [`Graph`](crate::Graph). It prints as `name: f32[batch, 3]`.
///
/// A port of text holds `i64` codes, which [`Port::encode`] makes and [`Port::decode`] reads.
///
/// ```no_run
/// use tensorkiln::{CompiledFunction, Graph};
/// let model = CompiledFunction::from_graph(Graph::load("pipeline.onnx")?)?;
/// let colours = model.inputs()[0].encode(["red", "teal"], &[2, 1])?;
/// let outputs = model.call(&[colours])?;
/// let labels: Vec<&str> = model.outputs()[0].decode(&outputs[0])?;
/// # Ok::<(), tensorkiln::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    pub(super) name: String,
    pub(super) ty: TensorType,
    /// If it is text, what has the vocabulary.
    legend: Option<Arc<Legend>>,
    labels: Option<Vec<Label>>,
}

impl Port {
    pub(crate) fn new(name: &str, ty: &ir::TensorType) -> Self {
        Self { name: name.to_owned(), ty: TensorType::from_ir(ty), legend: None, labels: None }
    }

    /// Gives `inputs` and `outputs` their meanings.
    pub(crate) fn explain(legend: Option<&Arc<Legend>>, inputs: &mut [Self], outputs: &mut [Self]) {
        let Some(legend) = legend else { return };
        let label = |label: &ir::Label| match label {
            ir::Label::Integer(number) => Label::Integer(*number),
            ir::Label::Text(text) => Label::Text(text.clone()),
        };
        for (ports, meanings) in [(inputs, &legend.inputs), (outputs, &legend.outputs)] {
            for port in ports {
                let Some(Meaning { is_text, labels }) = meanings.get(&port.name) else { continue };
                port.legend = is_text.then(|| legend.clone());
                port.labels = labels.as_ref().map(|labels| labels.iter().map(label).collect());
            }
        }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of its elements. For text, that is `i64`.
    pub fn dtype(&self) -> DType {
        self.ty.dtype()
    }

    /// The size of each axis. For an input, each is fixed or named.
    pub fn shape(&self) -> &[Dim] {
        self.ty.shape()
    }

    /// If it stands for maps, as the result of ONNX's `ZipMap` does: the key of each position along
    /// its last axis.
    pub fn labels(&self) -> Option<&[Label]> {
        self.labels.as_deref()
    }

    /// If it is text, all that the model knows, by code. Any other text has the code -1.
    pub fn texts(&self) -> Option<&[String]> {
        self.legend.as_ref().map(|legend| legend.vocabulary.texts())
    }

    /// The code of `text`, if this is a port of text. It allocates nothing.
    pub fn code(&self, text: &str) -> Option<i64> {
        self.legend.as_ref().map(|legend| legend.vocabulary.code(text))
    }

    /// The codes of `texts`, in row-major order, as a tensor of `shape`.
    pub fn encode<S: AsRef<str>>(
        &self,
        texts: impl IntoIterator<Item = S>,
        shape: &[usize],
    ) -> Result<Tensor> {
        let vocabulary = self.vocabulary()?;
        let codes = Vec::from_iter(texts.into_iter().map(|text| vocabulary.code(text.as_ref())));
        let count = shape.iter().fold(1, |count: usize, &size| count.saturating_mul(size));
        ensure!(
            count == codes.len(),
            ArgumentMismatch,
            "{} texts cannot have shape {shape:?}",
            codes.len()
        );
        Tensor::from_array(&ir::Array::from_vec(codes, shape)?)
    }

    /// The texts that `codes` stand for, in row-major order.
    pub fn decode(&self, codes: &Tensor) -> Result<Vec<&str>> {
        let vocabulary = self.vocabulary()?;
        let unknown = |code| Error::new(format!("no text of {:?} has the code {code}", self.name));
        let text = |&code: &i64| vocabulary.text(code).ok_or_else(|| unknown(code));
        codes.as_slice::<i64>()?.iter().map(text).collect()
    }

    fn vocabulary(&self) -> Result<&Vocabulary> {
        let legend = self.legend.as_ref();
        legend.map(|it| &it.vocabulary).ok_or_else(|| Error::new(format!("{self} is not text")))
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = if self.legend.is_some() { " (text)" } else { "" };
        write!(f, "{}: {}{text}", self.name.escape_debug(), self.ty)
    }
}
