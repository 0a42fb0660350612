//! Drops dead nodes, folds constants, merges equal nodes, and replaces a row's divisions.

use tensorkiln_ir::graph::{Binary, Reduction, Unary};
use tensorkiln_ir::{DType, Graph, Op, Result, Scalar, Value};

use super::rewriter::{Rewriter, rewrite};

/// With `strict`, no bit of any result changes.
pub fn simplify(graph: &Graph, strict: bool) -> Result<Graph> {
    let rounded = feeds_a_decision(graph);
    rewrite(graph, &|body| simplify(body, strict), &mut |new, old, operands| match (
        &graph[old].op,
        operands,
    ) {
        (Op::Binary(Binary::Div), &[x, divisor]) if !strict && !rounded[old.position()] => {
            by_reciprocal(new, x, divisor)
        }
        _ => Ok(None),
    })
}

/// The values whose last bit may decide a rounding to a whole number, or a comparison.
fn feeds_a_decision(graph: &Graph) -> Vec<bool> {
    let mut feeds = vec![false; graph.nodes().len()];
    for value in graph.values().rev() {
        let node = &graph[value];
        let decides = match node.op {
            Op::Unary(Unary::Floor | Unary::Ceil | Unary::Round) | Op::Binary(Binary::Rem) => true,
            Op::Compare(_) | Op::Bitcast(_) | Op::If { .. } | Op::While(_) => true,
            Op::Cast(to) if !to.is_float() => true,
            Op::MatMul { .. } | Op::Conv(_) => false,
            _ => feeds[value.position()],
        };
        node.operands.iter().for_each(|operand| feeds[operand.position()] |= decides);
    }
    feeds
}

fn by_reciprocal(new: &mut Rewriter, x: Value, divisor: Value) -> Result<Option<Value>> {
    let row = new.before_broadcast(divisor);
    if row == divisor || new.graph.dtype(x) != DType::F32 || !has_safe_reciprocal(new, row) {
        return Ok(None);
    }
    let one = new.filled(Scalar::from_i64(DType::F32, 1), &new.shape(divisor))?;
    let reciprocal = new.emit(Op::Binary(Binary::Div), &[one, divisor])?;
    new.emit(Op::Binary(Binary::Mul), &[x, reciprocal]).map(Some)
}

/// Whether the reciprocal can neither overflow nor be denormal: true of moderate constants, of
/// square roots, and of a softmax's sum, which one of its terms holds at 1 or more.
fn has_safe_reciprocal(new: &Rewriter, divisor: Value) -> bool {
    let source = |mut value: Value| {
        while new.graph[value].op.is_view() {
            value = new.graph[value].operands[0];
        }
        &new.graph[value]
    };
    let divisor = source(divisor);
    match &divisor.op {
        Op::Unary(Unary::Sqrt) => true,
        Op::Constant(array) => array.iter().all(|x| (1e-18..1e18).contains(&x.to_f64().abs())),
        Op::Reduce(Reduction::Sum, axes) => {
            let term = &new.graph[divisor.operands[0]];
            term.op == Op::Unary(Unary::Exp) && {
                let shifted = &new.graph[term.operands[0]];
                shifted.op == Op::Binary(Binary::Sub) && {
                    let shift = source(shifted.operands[1]);
                    shift.op == Op::Reduce(Reduction::Max, axes.clone())
                        && shift.operands[0] == shifted.operands[0]
                }
            }
        }
        _ => false,
    }
}
