//! The operators of `ai.onnx.ml`: trees, linear models and SVMs, and what prepares their columns.

mod branches;
pub(super) mod encoders;
pub(super) mod features;
pub(super) mod linear;
mod lookup;
mod scores;
pub(super) mod svm;
pub(super) mod trees;

use tensorkiln_ir::{Array, DType, Dim, Result, Value, ensure};
use tensorkiln_ops::Builder;

use crate::onnx::convert::node::{Node, missing};

/// `x` as `f32`, unless it is `f64`.
fn as_reals(b: &mut Builder, x: Value) -> Result<Value> {
    b.cast(x, if b.dtype(x) == DType::F64 { DType::F64 } else { DType::F32 })
}

/// The first input as a matrix. A vector is one row.
fn rows(b: &mut Builder, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    ensure!((1..=2).contains(&b.rank(x)), "the input must be one row or a matrix, not {}", b.ty(x));
    b.with_rank(x, 2)
}

fn required_floats<'m>(node: &Node<'m>, name: &str) -> Result<&'m [f32]> {
    node.floats(name)?.filter(|floats| !floats.is_empty()).ok_or_else(|| missing(name))
}

/// `numbers` as a vector of the type of `like`.
fn vector(b: &mut Builder, numbers: &[f32], like: Value) -> Result<Value> {
    let numbers = b.constant(Array::vector(numbers.to_vec()))?;
    b.cast(numbers, b.dtype(like))
}

/// The attribute `name`, which lists `count` rows, as a matrix with a column for each.
fn columns(b: &mut Builder, node: &Node, name: &str, count: usize, like: Value) -> Result<Value> {
    let numbers = required_floats(node, name)?;
    let length = numbers.len();
    ensure!(
        count > 0 && length % count == 0,
        "the {length} values of {name} do not make {count} rows"
    );
    let matrix = vector(b, numbers, like)?;
    let matrix = b.reshape(matrix, &[count, length / count].map(Dim::from))?;
    b.transpose(matrix, 0, 1)
}

/// `x`, whose rows must be as long as the columns of `weights`.
fn fitted(b: &mut Builder, x: Value, weights: Value) -> Result<Value> {
    let (given, taken) = (b.size(x, 1)?, b.size(weights, 0)?);
    ensure!(!given.differs_from(&taken), "the model takes rows of {taken} values, not of {given}");
    b.coerce_axis(x, 1, &taken)
}
