//! Drops dead nodes, folds constants and merges equal nodes. No bit of any result changes.

use tensorkiln_ir::graph::Binary;
use tensorkiln_ir::{DType, Graph, Op, Result, Scalar, Value};

use crate::rewrite::{Rewriter, rewrite};

/// `graph` without the work that need not be done.
pub fn simplify(graph: &Graph) -> Result<Graph> {
    rewrite(graph, &simplify, &mut |new, old, operands| match (&graph[old].op, operands) {
        (Op::Binary(Binary::Div), &[x, divisor]) => by_power_of_two(new, x, divisor),
        _ => Ok(None),
    })
}

/// A division by a power of two as a product, which rounds the same.
fn by_power_of_two(new: &mut Rewriter, x: Value, divisor: Value) -> Result<Option<Value>> {
    let constant = new.graph.constant(new.graph.before_broadcast(divisor));
    let Some(number) = constant.filter(|array| array.len() == 1).map(|array| array.get(0)) else {
        return Ok(None);
    };
    let (dtype, number) = (number.dtype(), number.to_f64());
    // In this range, the reciprocal is a normal number of either type.
    let exact = number.to_bits() << 12 == 0 && (1e-30..1e30).contains(&number.abs());
    if !exact || !matches!(dtype, DType::F32 | DType::F64) {
        return Ok(None);
    }
    let reciprocal = new.filled(Scalar::from_f64(dtype, number.recip()), &new.shape(x))?;
    new.binary(Binary::Mul, x, reciprocal).map(Some)
}
