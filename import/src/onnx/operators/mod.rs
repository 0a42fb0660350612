//! The table of operators. Each file holds one family, and lists its rows in `OPERATORS`.
//!
//! Every operator is a composition of the graph's primitives. Its function handles all opsets.

mod activation;
mod attention;
mod branch;
mod carry;
mod detection;
mod determinant;
mod microsoft;
mod packing;
mod recurrent;
mod repeat;
mod resize;
mod sampling;
mod scan;
mod signal;
mod stack;
mod text;

mod conv;
mod einsum;
mod elementwise;
mod fourier;
mod generate;
mod hidden;
mod indexing;
mod iterate;
mod loss;
mod normalize;
mod pool;
mod product;
mod quantize;
mod random;
mod reduce;
mod sequence;
mod shape;
mod slicing;

use std::fmt::Write;
use std::sync::LazyLock;

pub use carry::Lessons;
pub use generate::stored_tensor;
use rustc_hash::FxHashMap;
pub use sequence::{Element, Sequence, Store};
use tensorkiln_ir::{DType, Result, Value};
use tensorkiln_ops::Builder;

use super::convert::Converter;
use super::node::{Item, Node};

/// The newest version of the default domain whose meanings are known.
pub const NEWEST_OPSET: i64 = 29;

/// Each family's domain and rows.
const FAMILIES: &[(&str, &[Operator])] = &[
    ("", activation::OPERATORS),
    ("", attention::OPERATORS),
    ("", branch::OPERATORS),
    ("", conv::OPERATORS),
    ("", detection::OPERATORS),
    ("", determinant::OPERATORS),
    ("", einsum::OPERATORS),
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
    ("ai.onnx.preview", attention::PREVIEW_OPERATORS),
    ("com.microsoft", microsoft::attention::OPERATORS),
    ("com.microsoft", microsoft::blocks::OPERATORS),
    ("com.microsoft", microsoft::fused::OPERATORS),
    ("com.microsoft", microsoft::grouped::OPERATORS),
    ("com.microsoft", microsoft::quantized::OPERATORS),
    ("com.microsoft", microsoft::rotary::OPERATORS),
];

type One = fn(&mut Builder, &Node) -> Result<Value>;
type Many = fn(&mut Builder, &Node) -> Result<Vec<Value>>;
type AnyItem = fn(&mut Builder, &Node) -> Result<Item>;
type Nested = for<'m> fn(&mut Converter<'m>, &mut Builder, &Node<'m>) -> Result<Vec<Item>>;

/// An operator's conversion, by what it yields.
#[derive(Clone, Copy)]
pub enum Convert {
    One(One),
    Many(Many),
    /// One result that may be other than a plain tensor.
    Item(AnyItem),
    /// For operators that hold graphs.
    Nested(Nested),
}

pub struct Operator {
    name: &'static str,
    pub convert: Convert,
    /// The attributes that can never change its result.
    pub ignored: &'static [&'static str],
    /// What a user should know, for the table in the docs.
    note: &'static str,
}

const fn one(name: &'static str, convert: One) -> Operator {
    Operator { name, convert: Convert::One(convert), ignored: &[], note: "" }
}

const fn many(name: &'static str, convert: Many) -> Operator {
    Operator { name, convert: Convert::Many(convert), ignored: &[], note: "" }
}

const fn item(name: &'static str, convert: AnyItem) -> Operator {
    Operator { name, convert: Convert::Item(convert), ignored: &[], note: "" }
}

const fn nested(name: &'static str, convert: Nested) -> Operator {
    Operator { name, convert: Convert::Nested(convert), ignored: &[], note: "" }
}

impl Operator {
    const fn ignoring(self, ignored: &'static [&'static str]) -> Self {
        Self { ignored, ..self }
    }

    const fn note(self, note: &'static str) -> Self {
        Self { note, ..self }
    }
}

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
