//! Linear models.

use tensorkiln_ir::{DType, Result, Value, ensure};
use tensorkiln_ops::Builder;

use super::scores::{both_sides, classified, labels, transform, transform_of};
use super::{as_reals, columns, fitted, rows, vector};
use crate::onnx::convert::node::{Item, Node};
use crate::onnx::convert::operator::{Operator, nested, one};

pub const OPERATORS: &[Operator] = &[
    nested("LinearClassifier", |_, b, n| classifier(b, n)).ignoring(&["multi_class"]),
    one("LinearRegressor", regressor),
];

/// `count` scores for each row.
fn scores(b: &mut Builder, node: &Node, count: usize) -> Result<Value> {
    let x = rows(b, node).and_then(|x| as_reals(b, x))?;
    let weights = columns(b, node, "coefficients", count, x)?;
    let product = fitted(b, x, weights).and_then(|x| b.matmul(x, weights))?;
    let intercepts = node.floats("intercepts")?.unwrap_or_default();
    if intercepts.is_empty() {
        return Ok(product);
    }
    ensure!(
        intercepts.len() == count,
        "there are {} intercepts for {count} scores",
        intercepts.len()
    );
    vector(b, intercepts, x).and_then(|intercepts| b.add(product, intercepts))
}

fn regressor(b: &mut Builder, node: &Node) -> Result<Value> {
    let scores = scores(b, node, node.count("targets", Some(1))?)?;
    transform(b, transform_of(node)?, scores).and_then(|scores| b.cast(scores, DType::F32))
}

fn classifier(b: &mut Builder, node: &Node) -> Result<Vec<Item>> {
    let (labels, x) = (labels(node)?, rows(b, node)?);
    let length = |name| Ok::<_, tensorkiln_ir::Error>(node.floats(name)?.map_or(0, <[_]>::len));
    let has_one_row = length("intercepts")? == 1 || b.size(x, 1)? == length("coefficients")? as i64;
    let raw = match labels.len() {
        2 if has_one_row => scores(b, node, 1).and_then(|second| both_sides(b, second, 0.0))?,
        count => scores(b, node, count)?,
    };
    let scores = transform(b, transform_of(node)?, raw)?;
    classified(b, node, &labels, raw, scores)
}
