//! Reductions and running totals.

use tensorkiln_ir::graph::Reduction;
use tensorkiln_ir::{DType, Dim, Result, Scalar, Value};
use tensorkiln_ops::iterate::Pass;
use tensorkiln_ops::{Builder, iterate, known, of};

use super::as_float;
use crate::onnx::convert::node::{Node, distinct_axes};
use crate::onnx::convert::operator::{One, Operator, one};

const KNOWN_AXIS: &str = "`axis` must be known at load";

const fn reduction(name: &'static str, convert: One) -> Operator {
    one(name, convert).note("`axes` must be known at load")
}

pub(super) const OPERATORS: &[Operator] = &[
    one("ArgMax", |b, n| arg_extreme(b, n, Reduction::Max)),
    one("ArgMin", |b, n| arg_extreme(b, n, Reduction::Min)),
    one("CumProd", |b, n| running(b, n, Reduction::Product)).note(KNOWN_AXIS),
    one("CumSum", |b, n| running(b, n, Reduction::Sum)).note(KNOWN_AXIS),
    one("LogCumSumExp", |b, n| as_float(b, n, |b, x| log_cum_sum_exp(b, x, n.axis(b, x, 0)?))),
    reduction("ReduceL1", |b, n| b.abs(n.input(0)?).and_then(|x| reduce(b, n, x, Reduction::Sum))),
    reduction("ReduceL2", |b, n| as_float(b, n, |b, x| squares(b, n, x).and_then(|x| b.sqrt(x)))),
    reduction("ReduceLogSum", |b, n| {
        as_float(b, n, |b, x| reduce(b, n, x, Reduction::Sum).and_then(|sum| b.log(sum)))
    }),
    reduction("ReduceLogSumExp", |b, n| {
        as_float(b, n, |b, x| axes(b, n).and_then(|(axes, keep)| b.log_sum_exp(x, &axes, keep)))
    }),
    reduction("ReduceMax", |b, n| reduce(b, n, n.input(0)?, Reduction::Max)),
    reduction("ReduceMean", mean),
    reduction("ReduceMin", |b, n| reduce(b, n, n.input(0)?, Reduction::Min)),
    reduction("ReduceProd", |b, n| reduce(b, n, n.input(0)?, Reduction::Product)),
    reduction("ReduceSum", |b, n| reduce(b, n, n.input(0)?, Reduction::Sum)),
    reduction("ReduceSumSquare", |b, n| squares(b, n, n.input(0)?)),
];

/// The axes to reduce, and whether they stay.
fn axes(b: &mut Builder, node: &Node) -> Result<(Vec<usize>, bool)> {
    let (rank, given) =
        (b.rank(node.input(0)?), node.known_list(b, "axes", 1)?.unwrap_or_default());
    let none_means_none = node.flag("noop_with_empty_axes", false)?;
    let axes = match given[..] {
        [] if !none_means_none => (0..rank).collect(),
        // PyTorch lets a scalar be reduced along the axis that it would have as a vector.
        [0 | -1] if rank == 0 => Vec::new(),
        _ => distinct_axes(&given, rank)?,
    };
    Ok((axes, node.flag("keepdims", true)?))
}

fn reduce(b: &mut Builder, node: &Node, x: Value, reduction: Reduction) -> Result<Value> {
    let (axes, keep) = axes(b, node)?;
    b.reduce(reduction, x, &axes, keep)
}

/// The mean of nothing is not defined, and is 0 in ONNX Runtime.
fn mean(b: &mut Builder, node: &Node) -> Result<Value> {
    let (x, (axes, keep)) = (node.input(0)?, axes(b, node)?);
    let count = Dim::product(axes.iter().map(|&axis| &b.ty(x).shape[axis]));
    of(count).eq(0).select(0, b.mean(x, &axes, keep)?).build(b)
}

fn squares(b: &mut Builder, node: &Node, x: Value) -> Result<Value> {
    let wide = if b.dtype(x).is_half() { DType::F32 } else { b.dtype(x) };
    let squares = of(x).cast(wide).square().build(b)?;
    let sum = reduce(b, node, squares, Reduction::Sum)?;
    b.cast(sum, b.dtype(x))
}

fn arg_extreme(b: &mut Builder, node: &Node, extreme: Reduction) -> Result<Value> {
    let (x, keep) = (node.input(0)?, node.flag("keepdims", true)?);
    b.arg_extreme(extreme, x, node.axis(b, x, 0)?, keep, node.flag("select_last_index", false)?)
}

fn running(b: &mut Builder, node: &Node, reduction: Reduction) -> Result<Value> {
    let x = node.input(0)?;
    let axis = b.axis(x, known::int(b, node.input(1)?)?)?;
    b.scan(reduction, x, axis, node.flag("exclusive", false)?, node.flag("reverse", false)?)
}

/// No one shift keeps every prefix in range, so this carries a peak and a sum relative to it.
fn log_cum_sum_exp(b: &mut Builder, x: Value, axis: usize) -> Result<Value> {
    let mut shape = b.shape(x);
    shape.remove(axis);
    let initial = [b.full(Scalar::lowest(b.dtype(x)), &shape)?, b.zeros(b.dtype(x), &shape)?];
    let results = iterate::counted(b, &b.size(x, axis)?, &initial, &mut |b, at, carried| {
        let (next, peak, rest) =
            (of(iterate::element(b, x, axis, at)?), of(carried[0]), of(carried[1]));
        // `rest` leaves out the peak's own 1, which would round small terms away.
        let ratio = next.eq(&peak).select(1.0, (-(&next - &peak).abs()).exp());
        let rest = next.gt(&peak).select((&rest + 1.0) * &ratio, &rest + &ratio).build(b)?;
        let peak = peak.max(&next).build(b)?;
        let total = (of(peak) + of(rest).log1p()).build(b)?;
        Ok(Pass { again: None, carried: vec![peak, rest], stacked: vec![total] })
    })?;
    b.move_axis(results[2], 0, axis)
}
