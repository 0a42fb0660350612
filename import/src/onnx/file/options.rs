//! What a caller can decide about an import.

use std::sync::Arc;

use tensorkiln_ir::graph::HostCall;
use tensorkiln_ir::{Array, Dim, Result, TensorType};

/// How to turn a model into a graph.
#[derive(Clone, Default)]
pub struct Options {
    /// The values to compute, in this order, in place of the model's outputs. Any named tensor of
    /// the outermost graph will do. Inputs that they do not need are left out.
    pub outputs: Option<Vec<String>>,
    /// Numbers for named sizes of the inputs.
    pub dims: Vec<(String, usize)>,
    /// Shapes that replace those declared for inputs. Each axis is a number or a named size.
    pub shapes: Vec<(String, Vec<Dim>)>,
    /// Values for inputs, which then are constants and no longer inputs of the graph.
    pub constants: Vec<(String, Array)>,
    /// Inputs with a default that stay inputs of the graph, after the others.
    pub overridable: Vec<String>,
    /// Names of sizes that do not mean that their axes are equal.
    pub split_dims: Vec<String>,
    /// Seeds the random operators that have no seed of their own. Without it, each call has a new one.
    pub seed: Option<u64>,
    /// Keeps quantize and dequantize pairs as written, instead of multiplying in integers.
    pub strict: bool,
    /// Stands in for operators that the importer does not know.
    pub resolver: Option<Arc<dyn Resolver>>,
}

/// Turns unknown operators into calls to the host.
pub trait Resolver: Send + Sync {
    /// Whether it answers for the operator called `name`, as in `com.example.WobbleNorm`. An
    /// operator of the default domain has no prefix.
    fn knows(&self, name: &str) -> bool;

    /// The call that stands for `node`, with one result for each of its outputs.
    fn resolve(&self, node: &ForeignNode) -> Result<HostCall>;
}

/// A node whose operator the importer does not know.
#[derive(Clone, Debug)]
pub struct ForeignNode {
    /// As for [`Resolver::knows`].
    pub operator: String,
    /// The node's own name, which may be empty.
    pub name: String,
    /// Its attributes, in the file's order.
    pub attributes: Vec<(String, Attribute)>,
    /// The types of the call's operands: the inputs that are present.
    pub inputs: Vec<TensorType>,
    /// For each output, the type that the file declares, if it is complete.
    pub outputs: Vec<Option<TensorType>>,
}

/// The value of an attribute.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Attribute {
    Float(f32),
    Int(i64),
    Text(Vec<u8>),
    Tensor(Array),
    Floats(Vec<f32>),
    Ints(Vec<i64>),
    Texts(Vec<Vec<u8>>),
}
