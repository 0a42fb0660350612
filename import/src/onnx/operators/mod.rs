//! The table of operators. Each file holds one family, and lists its rows in `OPERATORS`.
//!
//! Every operator is a composition of the graph's primitives. Its function handles all opsets.

mod activation;
mod attention;
mod branch;
mod conv;
mod detection;
mod elementwise;
mod fourier;
mod generate;
mod hidden;
mod indexing;
mod linalg;
mod loss;
mod microsoft;
mod ml;
mod normalize;
mod packing;
mod pool;
mod product;
mod quantize;
mod random;
mod recurrent;
mod reduce;
mod repeat;
mod resize;
mod sampling;
mod scan;
mod sequence;
mod shape;
mod signal;
mod slicing;
mod text;

use std::fmt::Write;
use std::sync::LazyLock;

use rustc_hash::FxHashMap;
use tensorkiln_ir::{DType, Result, Value};
use tensorkiln_ops::Builder;

use crate::onnx::convert::node::Node;
use crate::onnx::convert::operator::Operator;

/// Each family's domain and rows.
const FAMILIES: &[(&str, &[Operator])] = &[
    ("", activation::OPERATORS),
    ("", attention::OPERATORS),
    ("", branch::OPERATORS),
    ("", conv::OPERATORS),
    ("", detection::OPERATORS),
    ("", linalg::OPERATORS),
    ("", elementwise::OPERATORS),
    ("", generate::OPERATORS),
    ("", indexing::OPERATORS),
    ("", loss::OPERATORS),
    ("", normalize::OPERATORS),
    ("", packing::OPERATORS),
    ("", pool::OPERATORS),
    ("", product::OPERATORS),
    ("", quantize::OPERATORS),
    ("", random::OPERATORS),
    ("", recurrent::OPERATORS),
    ("", reduce::OPERATORS),
    ("", repeat::OPERATORS),
    ("", resize::OPERATORS),
    ("", sampling::OPERATORS),
    ("", scan::OPERATORS),
    ("", sequence::OPERATORS),
    ("", shape::OPERATORS),
    ("", signal::OPERATORS),
    ("", slicing::OPERATORS),
    ("", text::OPERATORS),
    ("ai.onnx.ml", ml::encoders::OPERATORS),
    ("ai.onnx.ml", ml::features::OPERATORS),
    ("ai.onnx.ml", ml::linear::OPERATORS),
    ("ai.onnx.ml", ml::svm::OPERATORS),
    ("ai.onnx.ml", ml::trees::OPERATORS),
    ("ai.onnx.preview", attention::PREVIEW_OPERATORS),
    ("com.microsoft", microsoft::attention::OPERATORS),
    ("com.microsoft", microsoft::blocks::OPERATORS),
    ("com.microsoft", microsoft::fused::OPERATORS),
    ("com.microsoft", microsoft::grouped::OPERATORS),
    ("com.microsoft", microsoft::quantized::OPERATORS),
    ("com.microsoft", microsoft::rotary::OPERATORS),
];

fn rows() -> impl Iterator<Item = (&'static str, &'static Operator)> {
    FAMILIES.iter().flat_map(|&(domain, rows)| rows.iter().map(move |row| (domain, row)))
}

pub fn find(domain: &str, name: &str) -> Option<&'static Operator> {
    static INDEX: LazyLock<FxHashMap<(&str, &str), &Operator>> =
        LazyLock::new(|| rows().map(|(domain, row)| ((domain, row.name), row)).collect());
    INDEX.get(&(domain, name)).copied()
}

/// Every supported operator with its notes, as Markdown.
pub fn operator_table() -> String {
    let mut rows: Vec<_> = rows().collect();
    rows.sort_by_key(|(domain, row)| (*domain, row.name));
    let mut text = String::new();
    for family in rows.chunk_by(|a, b| a.0 == b.0) {
        let domain = if family[0].0.is_empty() { "ai.onnx" } else { family[0].0 };
        let _ = write!(text, "\n### {domain}\n\n| Operator | Notes |\n|---|---|\n");
        for (_, row) in family {
            let _ = writeln!(text, "| {} | {} |", row.name, row.note);
        }
    }
    text
}

/// The float type in which values of `dtype` are worked on.
fn working_type(dtype: DType) -> DType {
    if dtype.is_half() || dtype == DType::F32 { DType::F32 } else { DType::F64 }
}

/// `x` as its [`working_type`].
fn widen(b: &mut Builder, x: Value) -> Result<Value> {
    b.cast(x, working_type(b.dtype(x)))
}

/// `work` on the first input as a float of its [`working_type`], rounded once to the input's type.
fn as_float(
    b: &mut Builder,
    node: &Node,
    work: impl FnOnce(&mut Builder, Value) -> Result<Value>,
) -> Result<Value> {
    let x = node.input(0)?;
    let wide = widen(b, x)?;
    let result = work(b, wide)?;
    b.cast(result, b.dtype(x))
}
