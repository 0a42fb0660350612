//! Which products are tiled, how their right side is laid out in panels, and where their operands lie.
//!
//! Packing is written as views, so that on constants it simply becomes part of their recipe. It
//! looks at the layout and the weights alone, so every program of a model shares the result.

use std::sync::Arc;

use tensorkiln_ir::graph::{Binary, Extension, Reduction, Resolve, apply};
use tensorkiln_ir::kernel::Dot;
use tensorkiln_ir::{Array, DType, Dim, Graph, Index, Node, Op, Result, TensorType, Value};

use super::Product;
use super::tile::{Factors, SMALL_WEIGHT, Tile};
use crate::fused::{Operands, Operator, WithEpilogue};
use crate::layout::Layout;
use crate::rewrite::{Rewriter, chain};
use crate::stage::index::{broadcast, flatten, runs, separate};

/// A product whose right side must be packed at each call needs this many rows to repay that.
const ROWS_TO_REPAY_PACKING: usize = 6;

/// One row times up to so many weights takes less time than calling a tile adds. It is left to the
/// loops around it, so that a tiny network becomes one kernel.
const FUSED_WEIGHTS: usize = 1 << 11;
/// Each sum is one chain of additions there, so a deeper product is quicker in the tile, which splits it.
const FUSED_DEPTH: usize = 32;

/// Whether a product with this many columns fills enough of a panel. Otherwise it is a reduction.
pub fn is_tiled(columns: &Dim) -> bool {
    columns.as_usize().is_some_and(|columns| columns >= 4)
}

/// Whether `value` only rearranges constant `i8` that are all within [`SMALL_WEIGHT`], and zeros.
fn is_small(graph: &Graph, mut value: Value) -> bool {
    let within = |array: &Array| {
        // By chunks, so that the test is vectorized and still ends early.
        let small = |&byte: &u8| (byte as i8).unsigned_abs() <= SMALL_WEIGHT.unsigned_abs();
        array.bytes().chunks(4096).all(|chunk| chunk.iter().fold(true, |all, x| all & small(x)))
    };
    loop {
        match (&graph[value].op, &graph[value].operands[..]) {
            (Op::Constant(array), _) => return within(array),
            (Op::Pad { .. }, &[x, fill]) if graph.constant(fill).is_some_and(within) => value = x,
            (op, &[x]) if op.is_view() => value = x,
            _ => return false,
        }
    }
}

/// The instruction that multiplies these integers (left, right) exactly and soonest.
pub fn integer_dot(
    graph: &Graph,
    layout: &Layout,
    operands: [Value; 2],
    accumulator: DType,
) -> Option<Dot> {
    let [a, b] = operands.map(|operand| graph.dtype(operand));
    let small = |dtype| matches!(dtype, DType::I8 | DType::U8 | DType::I16);
    // Where the instruction for bytes would saturate, they are widened.
    let exact = |dot: &Dot| *dot != Dot::U8I8Halves || is_small(graph, operands[1]);
    let bytes = layout.byte_dot.filter(|dot| a.size() == 1 && b == DType::I8 && exact(dot));
    (accumulator == DType::I32 && small(a) && small(b)).then_some(bytes.unwrap_or(Dot::I16))
}

/// What stands for the product of `a` and `b`, which has the type `ty`, if anything does.
pub fn pack(
    new: &mut Rewriter,
    layout: &Layout,
    [a, b]: [Value; 2],
    ty: &TensorType,
) -> Result<Option<Value>> {
    let is_tiny = new.graph.dtype(b) == DType::F32
        && ty.count() == ty.shape[ty.rank() - 1]
        && new.graph[b].ty.has_at_most(FUSED_WEIGHTS)
        && new.graph.shape(a).last().is_some_and(|depth| depth.is_at_most(FUSED_DEPTH));
    // Loops would read transposed weights in place, and add across the lanes for each result.
    let Node { op, operands, ty: of_b, .. } = &new.graph[b];
    let folds = is_tiny && matches!(op, Op::Permute(_)) && ty.shape.last().is_some_and(is_tiled);
    let b = match folds.then(|| new.graph.fold(op, operands, of_b, FUSED_WEIGHTS)).flatten() {
        Some(by_rows) => new.emit(Op::Constant(by_rows), &[])?,
        None => b,
    };
    // A product of constants is left to its recipe.
    let tiled = ty.shape.last().is_some_and(is_tiled)
        && !is_tiny
        && !(new.is_constant(a) && new.is_constant(b));
    Ok(Some(match integer_dot(&new.graph, layout, [a, b], ty.dtype) {
        Some(dot) if tiled => integer_product(new, layout, dot, [a, b], ty)?,
        _ if matches!(ty.dtype, DType::F32 | DType::F64) => {
            let (a, packed) = (new.cast(a, ty.dtype)?, tiled && new.is_constant(b));
            // 16-bit weights keep their size, and the tile widens them.
            let (factors, b) = match new.graph.dtype(b) {
                _ if ty.dtype == DType::F64 => (Factors::F64, new.cast(b, ty.dtype)?),
                DType::F16 if packed => (Factors::F16, b),
                DType::BF16 if packed => (Factors::BF16, b),
                _ => (Factors::F32, new.cast(b, ty.dtype)?),
            };
            match packed {
                true => in_panels(new, layout, factors, [a, b], ty)?,
                false => new.emit(Op::MatMul { accumulator: ty.dtype }, &[a, b])?,
            }
        }
        _ => return Ok(None),
    }))
}

fn integer_product(
    new: &mut Rewriter,
    layout: &Layout,
    dot: Dot,
    [a, b]: [Value; 2],
    ty: &TensorType,
) -> Result<Value> {
    let (left, right) = match dot {
        Dot::U8I8 | Dot::U8I8Halves => (DType::U8, DType::I8),
        Dot::I8 => (DType::I8, DType::I8),
        Dot::I16 => (DType::I16, DType::I16),
    };
    let b = new.cast(b, right)?;
    if left == DType::I16 || left == new.graph.dtype(a) {
        let a = new.cast(a, left)?;
        return in_panels(new, layout, Factors::Integer(dot), [a, b], ty);
    }
    // Flipping the top bit moves a byte to the other signedness, 128 away. Column sums undo that.
    let flipped = new.emit(Op::Bitcast(left), &[a])?;
    let flipped = new.with_number(Binary::Xor, flipped, 128)?;
    let product = in_panels(new, layout, Factors::Integer(dot), [flipped, b], ty)?;
    let (mut shape, depth_axis, wide) = (new.shape(b), ty.rank() - 2, new.cast(b, DType::I32)?);
    shape[depth_axis] = Dim::ONE;
    let columns = new.emit(Op::Reduce(Reduction::Sum, vec![depth_axis]), &[wide])?;
    let columns =
        new.with_number(Binary::Mul, columns, if left == DType::I8 { 128 } else { -128 })?;
    let columns = new.reshape(columns, shape)?;
    let columns = new.broadcast(columns, &*ty.shape)?;
    new.binary(Binary::Add, product, columns)
}

fn in_panels(
    new: &mut Rewriter,
    layout: &Layout,
    factors: Factors,
    [a, b]: [Value; 2],
    ty: &TensorType,
) -> Result<Value> {
    let (mut shape, batch) = (new.shape(b), ty.rank() - 2);
    // Weights that are broadcast over a batch are packed once.
    let source = new.graph.before_broadcast(b);
    let b = if new.graph.shape(source)[batch..] == shape[batch..] { source } else { b };
    let (depth, columns) = (shape[batch].clone(), shape[batch + 1].clone());
    let tile = Tile::new(factors, layout, &columns);
    let (words, panels) = (depth.ceil_div(factors.depth()), columns.ceil_div(tile.width));
    let missing = &words * factors.depth() - &depth;
    let a = new.pad_with_zeros(a, batch + 1, Dim::ZERO, missing.clone())?;
    let b = new.pad_with_zeros(b, batch, Dim::ZERO, missing)?;
    let b = new.pad_with_zeros(b, batch + 1, Dim::ZERO, &panels * tile.width - &columns)?;
    shape = new.shape(b);
    shape.splice(batch.., [words, factors.depth().into(), panels, tile.width.into()]);
    let b = new.reshape(b, shape)?;
    let b = new.permute(b, (0..batch).chain([batch + 2, batch, batch + 3, batch + 1]))?;
    new.private(TiledMatMul { tile, packed: true }, &[a, b], ty.clone())
}

/// The tile for an [`Op::MatMul`] that was left as it is, if it is large enough for one.
pub fn packed_at_each_call(graph: &Graph, value: Value, layout: &Layout) -> Option<TiledMatMul> {
    let node = &graph[value];
    let [.., rows, columns] = &node.ty.shape[..] else { return None };
    let factors =
        [Factors::F32, Factors::F64].into_iter().find(|it| it.accumulator() == node.ty.dtype)?;
    let floats = node.operands.iter().all(|&x| graph.dtype(x) == node.ty.dtype);
    let at_least = |size: &Dim, least: usize| size.as_usize().is_none_or(|size| size >= least);
    (floats && at_least(rows, ROWS_TO_REPAY_PACKING) && at_least(columns, 4))
        .then(|| TiledMatMul { tile: Tile::new(factors, layout, columns), packed: false })
}

/// [`Op::MatMul`] by a tile. If it is `packed`, as it is in a graph, the right side is
/// `[.., panel, k / depth, width, depth]`, and may be broadcast over the batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TiledMatMul {
    tile: Tile,
    packed: bool,
}

impl Extension for TiledMatMul {
    fn describe(&self) -> String {
        format!("matmul by {}", self.tile)
    }

    fn evaluate(&self, operands: &[&Array], ty: &TensorType, _: Resolve) -> Result<Array> {
        let (a, b, batch) = (operands[0].ty().shape, operands[1].ty().shape, ty.rank() - 2);
        let (k, n) = (&a[batch + 1], &ty.shape[batch + 1]);
        let unpack = [
            Op::Permute((0..batch).chain([batch + 1, batch + 3, batch, batch + 2]).collect()),
            Op::Reshape([&b[..batch], &[k.clone(), &b[batch] * self.tile.width]].concat()),
            Op::Slice { axis: batch + 1, start: Dim::ZERO, step: 1, size: n.clone() },
            Op::Broadcast([&a[..batch], &[k.clone(), n.clone()]].concat()),
        ];
        apply(&Op::MatMul { accumulator: ty.dtype }, &[operands[0], &chain(operands[1], unpack)?])
    }
}

impl Operator for TiledMatMul {
    fn kernel(&self, operands: &mut dyn Operands, loops: &[Index]) -> WithEpilogue {
        let (Self { tile, packed }, index) = (*self, Vec::from_iter(loops.iter().map(Dim::from)));
        let (batch, depth) = (index.len() - 2, tile.factors.depth());
        let k = operands.fresh(&operands.shape(0)[batch + 1].floor_div(depth));
        let part = operands.fresh(&depth.into());

        // A word's parts must be neighbours. Taps are worth it only where each is a plain run.
        let readable = |offset: &Dim| {
            let Some((word, step)) = offset.linear_in(&part) else { return false };
            let found = separate(&word, &k).and_then(|(_, along)| runs(&along, &k));
            (depth == 1 || step == 1)
                && found.is_some_and(|(run, stride)| run == k.extent || stride == depth as i64)
        };
        let a_index = [&index[..=batch], &[Dim::from(&k) * depth + &part]].concat();
        let a = operands.in_place(0, &a_index, &readable).with(&part, &Dim::ZERO);
        let b = if packed {
            let shape = &operands.shape(1);
            let first =
                (0..batch).map(|axis| broadcast(&index[axis], &shape[axis], &loops[axis].extent));
            let first = flatten(&first.collect::<Vec<_>>(), shape);
            operands.whole(1).at(first * Dim::product(&shape[batch..]))
        } else {
            let b_index = [&index[..batch], &[Dim::from(&k), index[batch + 1].clone()]].concat();
            operands.in_place(1, &b_index, &|_| true)
        };
        Box::new(move |epilogue| Arc::new(Product { tile, k, a, b, packed, epilogue }))
    }
}
