//! The graph: typed SSA dataflow over a small set of primitives.
//!
//! Nodes are stored in an order in which they can run. Operands never broadcast or convert by
//! themselves, and the body of a branch or a loop is a closed graph of its own, so a pass can
//! treat each node and each body alone.

mod forest;
mod infer;
mod interpret;
mod op;
pub(crate) mod print;
mod recurrence;
mod simplify;
mod specialize;
mod verify;

use std::fmt;
use std::ops::Index;
use std::sync::Arc;

pub use forest::{Forest, Split, TreeNode, Trees};
pub use interpret::{HostFn, apply, evaluate, interpret, interpret_with};
pub use op::{
    Binary, Compare, Compound, Conv, Extension, HostCall, Op, Reduction, Resolve, Unary, Window,
};
pub use print::dot_label;
pub use recurrence::Recurrence;

use crate::{Array, DType, Dim, Legend, Result, Symbol};

/// A node, and the tensor that it yields.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(u32);
cranelift_entity::entity_impl!(Value, "%");

impl Value {
    /// The node's place in its graph.
    pub fn position(self) -> usize {
        self.0 as usize
    }
}

/// An element type and a shape.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TensorType {
    /// The type of the elements.
    pub dtype: DType,
    /// The size of each axis, outermost first.
    pub shape: Vec<Dim>,
}

impl TensorType {
    /// The type of a `dtype` tensor of `shape`.
    pub fn new<D: Into<Dim>>(dtype: DType, shape: impl IntoIterator<Item = D>) -> Self {
        Self { dtype, shape: shape.into_iter().map(Into::into).collect() }
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements.
    pub fn count(&self) -> Dim {
        Dim::product(&self.shape)
    }

    /// The bytes of all elements.
    pub fn bytes(&self) -> Dim {
        self.count() * self.dtype.size()
    }

    /// The shape, if every size is a plain number.
    pub fn fixed_shape(&self) -> Option<Vec<usize>> {
        self.shape.iter().map(Dim::as_usize).collect()
    }
}

/// The alternate form is that of [`Dim`].
impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match f.alternate() {
            true => write!(f, "{}[{}]", self.dtype, print::list(&self.shape)),
            false => write!(f, "{}{:?}", self.dtype, self.shape),
        }
    }
}

/// Where a node came from, for errors and profiles: `Gather "lookup"`, or `matmul at a.rs:7`.
pub type Origin = Arc<str>;

/// One operation and its result.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    /// What it computes.
    pub op: Op,
    /// Earlier nodes of the same graph.
    pub operands: Vec<Value>,
    /// The result's type. A node with several results has `bool[0]` here: see [`Op::Result`].
    pub ty: TensorType,
    /// Where it came from.
    pub origin: Origin,
}

/// An input or an output.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Port {
    /// Any text.
    pub name: String,
    /// For an input, its [`Op::Input`] node.
    pub value: Value,
}

/// A requirement on sizes, checked as soon as all of its sizes are known.
///
/// Nodes rely on their graph's guards to stay inside their buffers, so a pass never drops one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Guard {
    /// What must hold.
    pub condition: Condition,
    /// What a user is told if it does not, origin included.
    pub message: Arc<str>,
}

/// A claim about sizes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Condition {
    /// The two are equal.
    Equal(Dim, Dim),
    /// The first is at most the second.
    AtMost(Dim, Dim),
    /// The first is 1, or equals the second.
    BroadcastsTo(Dim, Dim),
}

impl Condition {
    /// Whether it holds, if that is the same for all sizes.
    pub fn decide(&self) -> Option<bool> {
        if self.dims().into_iter().any(Dim::has_overflowed) {
            return Some(false);
        }
        let (holds, fails) = match self {
            Self::Equal(a, b) => (a == b, a.differs_from(b)),
            Self::AtMost(a, b) => (a.is_at_most(b), (b + 1).is_at_most(a)),
            Self::BroadcastsTo(a, b) => {
                (*a == 1 || a == b, a.differs_from(&Dim::ONE) && a.differs_from(b))
            }
        };
        (holds || fails).then_some(holds)
    }

    /// The two sizes that it relates.
    pub fn dims(&self) -> [&Dim; 2] {
        let (Self::Equal(a, b) | Self::AtMost(a, b) | Self::BroadcastsTo(a, b)) = self;
        [a, b]
    }

    /// The same claim about `change` of each size.
    pub fn map(&self, mut change: impl FnMut(&Dim) -> Dim) -> Self {
        match self {
            Self::Equal(a, b) => Self::Equal(change(a), change(b)),
            Self::AtMost(a, b) => Self::AtMost(change(a), change(b)),
            Self::BroadcastsTo(a, b) => Self::BroadcastsTo(change(a), change(b)),
        }
    }
}

/// An input and an output of one type that a caller may point at the same memory.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct State {
    /// The position among the inputs of the value before a call.
    pub input: usize,
    /// The position among the outputs of the value after it.
    pub output: usize,
    /// A call writes only past what earlier calls committed, as in a key-value cache. So it may
    /// write in place even if it fails later. Any other state is left unchanged by a failure.
    pub append_only: bool,
}

/// A function from tensors to tensors.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Graph {
    nodes: Vec<Node>,
    /// In the outermost graph, each axis of an input is a number or a plain named size.
    pub inputs: Vec<Port>,
    /// Any values; they may repeat, or be inputs or constants.
    pub outputs: Vec<Port>,
    /// Checked only if this graph runs, which matters for a branch.
    pub guards: Vec<Guard>,
    /// Empty in a body.
    pub states: Vec<State>,
    /// Keys and values that a model file carried.
    pub metadata: Vec<(String, String)>,
    /// Which inputs and outputs are text or have labels, if any do.
    pub legend: Option<Arc<Legend>>,
}

impl Graph {
    /// Appends a node, checking its operands and working out its type.
    ///
    /// Sizes that must agree have to be the same [`Dim`]. Bounds and element counts are refused
    /// only if they are provably wrong: where they are open, the caller adds a [`Guard`].
    pub fn push(&mut self, op: Op, operands: &[Value], origin: &Origin) -> Result<Value> {
        let ty = infer::infer(self, &op, operands).map_err(|error| error.at(origin))?;
        self.nodes.push(Node { op, operands: operands.to_vec(), ty, origin: origin.clone() });
        Ok(Value(self.nodes.len() as u32 - 1))
    }

    /// Appends an input.
    pub fn input(&mut self, name: &str, ty: TensorType) -> Result<Value> {
        let origin = format!("input {name:?}").into();
        let value = self.push(Op::Input(self.inputs.len(), ty), &[], &origin)?;
        self.inputs.push(Port { name: name.to_owned(), value });
        Ok(value)
    }

    /// Appends an output.
    pub fn output(&mut self, name: &str, value: Value) {
        self.outputs.push(Port { name: name.to_owned(), value });
    }

    /// Removes and returns the nodes from position `start` on.
    pub fn split_off(&mut self, start: usize) -> Vec<Node> {
        self.nodes.split_off(start)
    }

    /// All nodes, by position.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// All values, in order.
    pub fn values(&self) -> impl DoubleEndedIterator<Item = Value> + ExactSizeIterator + use<> {
        (0..self.nodes.len() as u32).map(Value)
    }

    /// The shape of `value`.
    pub fn shape(&self, value: Value) -> &[Dim] {
        &self[value].ty.shape
    }

    /// The element type of `value`.
    pub fn dtype(&self, value: Value) -> DType {
        self[value].ty.dtype
    }

    /// The contents of `value`, if it is a constant node.
    pub fn constant(&self, value: Value) -> Option<&Array> {
        match &self[value].op {
            Op::Constant(array) => Some(array),
            _ => None,
        }
    }

    /// The values that the node of `value` takes as whole buffers, not through a kernel's loads.
    pub fn buffer_operands(&self, value: Value) -> impl Iterator<Item = Value> {
        let operands = self[value].op.buffer_operands(&self[value].operands);
        operands.iter().map(|&operand| self.before_reshapes(operand))
    }

    /// The named sizes of the inputs, in order of first appearance.
    pub fn input_sizes(&self) -> Vec<Symbol> {
        let mut seen = rustc_hash::FxHashSet::default();
        let dims = self.inputs.iter().flat_map(|input| self.shape(input.value));
        dims.flat_map(Dim::symbols).filter(|symbol| seen.insert(symbol.clone())).collect()
    }
}

impl Index<Value> for Graph {
    type Output = Node;

    fn index(&self, value: Value) -> &Node {
        &self.nodes[value.position()]
    }
}
