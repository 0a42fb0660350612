//! The description of a saved graph, as the types that its JSON is read into and written from.
//!
//! These mirror the IR, so that the IR can change and the format not. A tuple struct is a JSON
//! array, and so is a member of an enum here: its tag, and then its fields in order.

use std::sync::Arc;

use serde::{Deserialize, Serialize, Serializer};
use tensorkiln_ir::graph::{Binary, Compare, Reduction, Unary};
use tensorkiln_ir::{DType, Encoding, Legend};

use super::names::Name;

/// Serde reads an internally tagged enum from such an array, but would write it as an object.
macro_rules! tagged_arrays {
    ($(enum $name:ident { $($member:ident $tag:literal { $($(#[$note:meta])* $field:ident: $ty:ty),* })* })*) => {$(
        #[derive(Deserialize)]
        #[serde(tag = "tag")]
        pub(super) enum $name {
            $(#[serde(rename = $tag)] $member { $($(#[$note])* $field: $ty),* }),*
        }

        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                match self {
                    $(Self::$member { $($field),* } => ($tag, $($field,)*).serialize(serializer)),*
                }
            }
        }
    )*};
}

#[derive(Serialize, Deserialize)]
pub(super) struct Description {
    pub(super) graph: Graph,
    pub(super) metadata: Vec<(String, String)>,
    /// The values of the graph's last inputs.
    pub(super) state: Vec<Array>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) legend: Option<Arc<Legend>>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Graph {
    pub(super) guards: Vec<Guard>,
    pub(super) inputs: Vec<Port>,
    pub(super) nodes: Vec<Node>,
    pub(super) outputs: Vec<Port>,
}

/// An operator, the positions of its operands among the nodes, and its origin.
#[derive(Serialize, Deserialize)]
pub(super) struct Node(pub(super) Op, pub(super) Vec<usize>, pub(super) String);

/// A name, and the position of a node.
#[derive(Serialize, Deserialize)]
pub(super) struct Port(pub(super) String, pub(super) usize);

/// A type, a shape, and an offset among the file's elements.
#[derive(Serialize, Deserialize)]
pub(super) struct Array(pub(super) Name<DType>, pub(super) Vec<usize>, pub(super) usize);

#[derive(Serialize, Deserialize)]
pub(super) struct Type(pub(super) Name<DType>, pub(super) Vec<Size>);

/// See [`forest`](super::forest).
#[derive(Serialize, Deserialize)]
pub(super) struct Forest {
    pub(super) dtype: Name<DType>,
    pub(super) columns: usize,
    pub(super) targets: usize,
    pub(super) reduction: Name<Reduction>,
    pub(super) roots: Array,
    pub(super) splits: Array,
    pub(super) thresholds: Array,
    pub(super) leaf_ends: Array,
    pub(super) vote_targets: Array,
    pub(super) vote_weights: Array,
}

/// Taps, a stride and a dilation.
#[derive(Serialize, Deserialize)]
pub(super) struct Window(pub(super) Size, pub(super) usize, pub(super) usize);

#[derive(Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a size")]
pub(super) enum Size {
    Number(i64),
    Named(String),
    Formula(Box<Formula>),
}

tagged_arrays! {
    enum Formula {
        Late "late" { name: String, #[serde(default)] bound: Option<Size> }
        Div "div" { a: Size, b: Size }
        Min "min" { a: Size, b: Size }
        Max "max" { a: Size, b: Size }
        Broadcast "broadcast" { a: Size, b: Size }
        // Each term is a coefficient and its factors, none of which is a number or a sum.
        Sum "sum" { constant: i64, terms: Vec<(i64, Vec<Size>)> }
    }

    enum Guard {
        Equal "equal" { a: Size, b: Size, message: String }
        AtMost "at_most" { a: Size, b: Size, message: String }
        BroadcastsTo "broadcasts_to" { a: Size, b: Size, message: String }
    }

    enum Op {
        Input "input" { position: usize, ty: Type }
        Constant "constant" { array: Array }
        Sizes "sizes" { sizes: Vec<Size> }
        Iota "iota" { size: Size }
        DefineSize "define_size" { size: Size }
        RandomKey "random_key" { stream: u64 }
        Unary "unary" { function: Name<Unary> }
        Binary "binary" { function: Name<Binary> }
        Compare "compare" { comparison: Name<Compare> }
        Select "select" {}
        Cast "cast" { dtype: Name<DType> }
        Demote "demote" { dtype: Name<DType> }
        Bitcast "bitcast" { dtype: Name<DType> }
        Reshape "reshape" { shape: Vec<Size> }
        Permute "permute" { order: Vec<usize> }
        Broadcast "broadcast" { shape: Vec<Size> }
        Slice "slice" { axis: usize, start: Size, step: i64, size: Size }
        Pad "pad" { axis: usize, before: Size, after: Size, between: usize }
        Windows "windows" { axis: usize, window: Window }
        Concat "concat" { axis: usize }
        UpdateSlice "update_slice" { starts: Vec<Size> }
        Reduce "reduce" { reduction: Name<Reduction>, axes: Vec<usize> }
        Scan "scan" { reduction: Name<Reduction> }
        ArgSort "argsort" { descending: bool }
        Suppress "suppress" {}
        Forest "forest" { forest: Box<Forest> }
        MatMul "matmul" { accumulator: Name<DType> }
        Conv "conv" { windows: Vec<Window>, padding: Vec<(Size, Size)>, groups: usize, accumulator: Name<DType> }
        Gather "gather" {}
        Scatter "scatter" { #[serde(default)] reduction: Option<Name<Reduction>> }
        Dequantize "dequantize" { encoding: Name<Encoding> }
        Quantize "quantize" {}
        If "if" { if_true: Graph, if_false: Graph, results: Vec<Type> }
        While "while" { body: Graph }
        Recur "recur" { body: Graph, steps: Size, carried: usize, scanned: usize, reverse: bool }
        Call "call" { name: String, attributes: String, results: Vec<Type>, pure: bool }
        Result "result" { position: usize }
    }
}
