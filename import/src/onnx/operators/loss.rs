//! The two classification losses.

use tensorkiln_ir::{Result, Value};
use tensorkiln_ops::{Builder, of};

use super::{as_float, widen};
use crate::onnx::convert::node::Node;
use crate::onnx::convert::operator::{Operator, many, one};

pub(super) const OPERATORS: &[Operator] = &[
    one("NegativeLogLikelihoodLoss", |b, n| as_float(b, n, |b, x| likelihood(b, n, x))),
    many("SoftmaxCrossEntropyLoss", cross_entropy),
];

fn likelihood(b: &mut Builder, node: &Node, log_chances: Value) -> Result<Value> {
    let mut shape = b.shape(log_chances);
    shape.remove(b.axis(log_chances, 1)?);
    let mut labels = b.as_indices(node.input(1)?).and_then(|labels| b.coerce(labels, &shape))?;
    let ignored = node.optional_int("ignore_index")?.map(|label| of(labels).eq(label));
    let unless_ignored = |x| ignored.as_ref().map_or(of(x), |ignored| ignored.select(0, x));
    labels = unless_ignored(labels).build(b)?;
    let weights = match node.optional(2)? {
        Some(weights) => widen(b, weights).and_then(|weights| b.gather(weights, &[labels]))?,
        None => b.full(tensorkiln_ir::Scalar::from_i64(b.dtype(log_chances), 1), &shape)?,
    };
    let places = b.unsqueeze(labels, 1)?;
    let chosen = b.gather_along(log_chances, places, 1).and_then(|chosen| b.squeeze(chosen, 1))?;
    let losses = unless_ignored((-of(chosen) * weights).build(b)?).build(b)?;
    let all: Vec<usize> = (0..shape.len()).collect();
    match node.choice("reduction", &["mean", "sum", "none"])? {
        "none" => Ok(losses),
        "sum" => b.sum(losses, &all, false),
        _ => {
            let weights = unless_ignored(weights).build(b)?;
            (of(b.sum(losses, &all, false)?) / b.sum(weights, &all, false)?).build(b)
        }
    }
}

fn cross_entropy(b: &mut Builder, node: &Node) -> Result<Vec<Value>> {
    let scores = node.input(0)?;
    let log_chances = widen(b, scores).and_then(|scores| b.log_softmax(scores, 1))?;
    let loss = likelihood(b, node, log_chances)?;
    [loss, log_chances].into_iter().map(|x| b.cast(x, b.dtype(scores))).collect()
}
