//! Multiplies 8-bit integers as they are stored, where a graph widens them first.
//!
//! A product of `(x - x_zero) * x_scale` and `(w - w_zero) * w_scale` is the integer product of `x`
//! and `w`, less terms with the sums of their rows and columns, and then scaled. Its inner loop stays
//! 8 bits wide. Without scales, and in `i32`, no bit changes.

use std::borrow::Cow;

use tensorkiln_ir::graph::{Binary, Conv, Reduction};
use tensorkiln_ir::{DType, Dim, Graph, Node, Op, Result, Scalar, Value};

use crate::rewrite::{Rewriter, if_any_node, rewrite};

/// The most terms whose sum of products of 8-bit differences is sure to fit an `i32`.
const SAFE_DEPTH: i64 = i32::MAX as i64 / (255 * 255);

/// `(values - zero) * scale`, where the values and the zero point have one 8-bit type.
#[derive(Clone, Copy)]
struct Affine {
    values: Value,
    zero: Option<Value>,
    scale: Option<Value>,
}

/// `graph` with such products in integers. Under `strict`, those of floats stay.
pub fn multiply_in_integers(graph: &Graph, strict: bool) -> Result<Cow<'_, Graph>> {
    let takes = |graph: &Graph, node: &Node| {
        matches!(node.op, Op::MatMul { .. } | Op::Conv(_))
            && (node.ty.dtype == DType::I32 || (node.ty.dtype == DType::F32 && !strict))
            && node.operands.iter().any(|&operand| graph.dtype(operand).size() > 1)
            && node.operands.iter().all(|&operand| recognize(graph, operand).is_some())
    };
    let of_body = |body: &Graph| multiply_in_integers(body, strict).map(Cow::into_owned);
    let mut rule = |new: &mut Rewriter, old: Value, _: &[Value]| {
        let node = &graph[old];
        let operand = |at: usize| recognize(graph, node.operands[at]);
        match takes(graph, node).then(|| operand(0).zip(operand(1))).flatten() {
            Some((x, w)) => {
                let sides = [viewed(new, x)?, viewed(new, w)?];
                product(new, node, sides)
            }
            None => Ok(None),
        }
    };
    if_any_node(graph, takes, |graph| rewrite(graph, &of_body, &mut rule))
}

/// What `value` is a view of, and those views from the outermost in.
fn under_views(graph: &Graph, mut value: Value) -> (Value, Vec<&Op>) {
    let mut views = Vec::new();
    while let op @ (Op::Reshape(_) | Op::Permute(_) | Op::Broadcast(_) | Op::Demote(_)) =
        &graph[value].op
    {
        views.extend(op.is_view().then_some(op));
        value = graph[value].operands[0];
    }
    (value, views)
}

fn recognize(graph: &Graph, operand: Value) -> Option<(Affine, Vec<&Op>)> {
    let (mut value, views) = under_views(graph, operand);
    let mut peel = |function: Binary| {
        let node = Some(&graph[value]).filter(|node| node.op == Op::Binary(function))?;
        value = node.operands[0];
        Some(node.operands[1])
    };
    let (scale, zero) = (peel(Binary::Mul), peel(Binary::Sub));
    let stored = |x: Value| if let Op::Cast(_) = graph[x].op { graph[x].operands[0] } else { x };
    // Arithmetic in a narrower type would wrap or round.
    let is_wide = matches!(graph.dtype(value), DType::I32 | DType::F32);
    let values = if is_wide { stored(value) } else { value };
    let dtype = graph.dtype(values);
    let is_stored_alike = |zero: Value| {
        let zero = under_views(graph, zero).0;
        let fits = |x: Scalar| x.cast(dtype).cast(x.dtype()) == x;
        graph.dtype(stored(zero)) == dtype
            || graph.constant(zero).is_some_and(|it| it.iter().all(fits))
    };
    let fits = matches!(dtype, DType::U8 | DType::I8) && (is_wide || scale.or(zero).is_none());
    (fits && zero.is_none_or(is_stored_alike)).then_some((Affine { values, zero, scale }, views))
}

/// The parts of an old graph's operand in the new graph, each seen through the operand's views.
fn viewed(new: &mut Rewriter, (affine, views): (Affine, Vec<&Op>)) -> Result<Affine> {
    let mut view = |old: Value| {
        views.iter().rev().try_fold(new.renamed(old), |x, &op| new.emit(op.clone(), &[x]))
    };
    let [zero, scale] = [affine.zero, affine.scale].map(|it| it.map(&mut view).transpose());
    Ok(Affine { values: view(affine.values)?, zero: zero?, scale: scale? })
}

/// The product that `node` is, unless a zero point or a scale varies along what is summed.
fn product(new: &mut Rewriter, node: &Node, [x, w]: [Affine; 2]) -> Result<Option<Value>> {
    let (shape, rank, filter) = (&node.ty.shape, node.ty.rank(), new.shape(w.values));
    // Each side's parameters must be the same along these axes.
    let [across, down]: [Vec<usize>; 2] = match node.op {
        Op::Conv(_) => [(0..rank).collect(), (1..rank).collect()],
        _ => [vec![rank - 1], vec![rank - 2]],
    };
    let depth = Dim::product(down.iter().map(|&axis| &filter[axis]));
    let is_uniform = |side: Affine, axes: &[usize]| {
        let mut sources =
            side.zero.into_iter().chain(side.scale).map(|it| new.graph.before_broadcast(it));
        sources.all(|source| axes.iter().all(|&axis| new.graph.shape(source)[axis] == 1))
    };
    let fits = node.ty.dtype == DType::I32 || depth.is_at_most(SAFE_DEPTH);
    if !(fits && is_uniform(x, &across) && is_uniform(w, &down)) {
        return Ok(None);
    }
    // What has 1 along those axes, in the result's shape. A filter's first axis is its second.
    let spread = |new: &mut Rewriter, value: Value, dtype: DType| {
        let mut small = new.cast(new.graph.before_broadcast(value), dtype)?;
        if let Op::Conv(_) = node.op {
            small = new.permute(small, [1, 0].into_iter().chain(2..rank))?;
        }
        new.broadcast(small, &**shape)
    };
    let sums = |new: &mut Rewriter, values: Value, axes: &[usize]| {
        let (wide, mut kept) = (new.cast(values, DType::I32)?, new.shape(values));
        axes.iter().for_each(|&axis| kept[axis] = Dim::ONE);
        let sums = new.emit(Op::Reduce(Reduction::Sum, axes.to_vec()), &[wide])?;
        let sums = new.reshape(sums, kept)?;
        spread(new, sums, DType::I32)
    };
    let less = |new: &mut Rewriter, total: Value, zero: Value, sums: Value| {
        let zero = spread(new, zero, DType::I32)?;
        let correction = new.binary(Binary::Mul, zero, sums)?;
        new.binary(Binary::Sub, total, correction)
    };
    let (op, left) = match &node.op {
        Op::Conv(conv) => padded(new, conv, x)?,
        _ => (Op::MatMul { accumulator: DType::I32 }, x.values),
    };
    let mut total = new.emit(op.clone(), &[left, w.values])?;
    if let Some(zero) = x.zero {
        let columns = sums(new, w.values, &down)?;
        total = less(new, total, zero, columns)?;
    }
    if let Some(zero) = w.zero {
        let mut rows = match &op {
            Op::Conv(conv) => window_sums(new, conv, left, shape)?,
            _ => sums(new, left, &across)?,
        };
        if let Some(own) = x.zero {
            let depth = new.emit(Op::Sizes(vec![depth]), &[])?;
            let depth = new.reshape(depth, vec![Dim::ONE; rank])?;
            let depth = spread(new, depth, DType::I32)?;
            rows = less(new, rows, own, depth)?;
        }
        total = less(new, total, zero, rows)?;
    }
    let (total, mut scale) = (new.cast(total, node.ty.dtype)?, None);
    for own in x.scale.into_iter().chain(w.scale) {
        let own = spread(new, own, node.ty.dtype)?;
        scale = Some(scale.map_or(Ok(own), |other| new.binary(Binary::Mul, other, own))?);
    }
    scale.map_or(Ok(total), |scale| new.binary(Binary::Mul, total, scale)).map(Some)
}

/// The convolution in integers, and its input. Padding is the zero point, if there is one.
fn padded(
    new: &mut Rewriter,
    conv: &Conv,
    Affine { mut values, zero, .. }: Affine,
) -> Result<(Op, Value)> {
    let mut conv = Conv { accumulator: DType::I32, ..conv.clone() };
    if let Some(zero) = zero {
        let zero = new.reshape(new.graph.before_broadcast(zero), [])?;
        let zero = new.cast(zero, new.graph.dtype(values))?;
        for (axis, (before, after)) in (2..).zip(conv.padding.iter_mut().map(std::mem::take)) {
            values = new.emit(Op::Pad { axis, before, after, between: 0 }, &[values, zero])?;
        }
    }
    Ok((Op::Conv(conv), values))
}

/// For each element of the result, which has `shape`, the sum of the inputs that it reads.
fn window_sums(new: &mut Rewriter, conv: &Conv, x: Value, shape: &[Dim]) -> Result<Value> {
    let grouped = |shape: &[Dim]| {
        [&[shape[0].clone(), conv.groups.into(), shape[1].floor_div(conv.groups)], &shape[2..]]
            .concat()
    };
    let terms = new.cast(x, DType::I32)?;
    let terms = new.reshape(terms, grouped(&new.shape(x)))?;
    let mut sums = new.emit(Op::Reduce(Reduction::Sum, vec![2]), &[terms])?;
    for (axis, (window, (before, after))) in (2..).zip(conv.windows.iter().zip(&conv.padding)) {
        sums = new.pad_with_zeros(sums, axis, before.clone(), after.clone())?;
        sums = new.emit(Op::Windows { axis, window: window.clone() }, &[sums])?;
        sums = new.emit(Op::Reduce(Reduction::Sum, vec![axis + 1]), &[sums])?;
    }
    let mut each_group = grouped(shape);
    each_group[2] = Dim::ONE;
    sums = new.reshape(sums, each_group)?;
    sums = new.broadcast(sums, grouped(shape))?;
    new.reshape(sums, shape)
}
