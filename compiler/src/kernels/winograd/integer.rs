//! F(2, 3) for convolutions of bytes, as 16 products of 16-bit integers. It is exact, since the
//! filter's transform is doubled along each axis to keep it whole, and the result divided by four.
//!
//! It pays where the processor multiplies bytes little faster than 16-bit integers.

use tensorkiln_ir::graph::{Binary, Window};
use tensorkiln_ir::kernel::Dot;
use tensorkiln_ir::{Array, DType, Dim, Op, Result, Value};

use super::matching::{SHARE_OF_DIRECT, STREAMED_BYTES};
use crate::kernels::convolution::Convolution;
use crate::kernels::product::integer_dot;
use crate::rewrite::Rewriter;

/// Twice the filter's transform.
const FILTER: [[i32; 3]; 4] = [[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]];
/// With more input channels, four times a sum might not fit in 32 bits.
const MOST_INPUTS: usize = i32::MAX as usize / (4 * 9 * 255 * 255);
/// The transformed input and the products are stored whole, so they must stay in the last cache.
const MOST_BYTES: f64 = 8e6;
/// The cycles that transforming costs for each transformed value, going in or coming out.
const TRANSFORM_CYCLES: f64 = 0.5;

fn pays(new: &Rewriter, convolution: Convolution) -> Option<bool> {
    let Convolution { conv, x, filter, shape, strict, layout } = convolution;
    let &[outputs, inputs, 3, 3] = &new.graph[filter].ty.fixed_shape()?[..] else { return None };
    let dense = conv.windows.iter().all(|window| (window.stride, window.dilation) == (1, 1));
    let bytes = [x, filter].iter().all(|&operand| new.graph.dtype(operand).size() == 1);
    let fits = dense && bytes && conv.groups == 1 && inputs <= MOST_INPUTS;
    if strict || !fits || !new.is_constant(filter) {
        return None;
    }
    // Multiplications in a cycle.
    let words = 3.0 * layout.lanes as f64;
    let (rate, weight_bytes) = match integer_dot(&new.graph, layout, [x, filter], conv.accumulator)?
    {
        Dot::I16 => (words, 2.0),
        Dot::U8I8Halves => (4.0 * layout.lanes as f64, 1.0),
        Dot::U8I8 | Dot::I8 => return None,
    };
    let [batch, height, width] = [shape[0].as_usize()?, shape[1].as_usize()?, shape[2].as_usize()?];
    let pixels = batch as f64 * height as f64 * width as f64;
    let tiles = batch as f64 * height.div_ceil(2) as f64 * width.div_ceil(2) as f64;
    let (inputs, outputs) = (inputs as f64, outputs as f64);
    let direct = 9.0 * inputs * outputs * (pixels / rate).hypot(weight_bytes / STREAMED_BYTES);
    let products = inputs * outputs * (tiles / words).hypot(2.0 / STREAMED_BYTES);
    let transformed = 16.0 * (products + tiles * (inputs + outputs) * TRANSFORM_CYCLES);
    let stored = 16.0 * tiles * (2.0 * inputs + 4.0 * outputs);
    Some(tiles > 0.0 && stored <= MOST_BYTES && transformed < SHARE_OF_DIRECT * direct)
}

/// Takes a 3x3 convolution of bytes for which the method pays.
pub fn convolve_bytes(new: &mut Rewriter, convolution: Convolution) -> Result<Option<Value>> {
    if pays(new, convolution) != Some(true) {
        return Ok(None);
    }
    let Convolution { conv, mut x, filter, shape, .. } = convolution;
    let grid = [shape[0].clone(), shape[1].ceil_div(2), shape[2].ceil_div(2)];
    for (axis, (before, after)) in (1..).zip(&conv.padding) {
        x = new.pad_with_zeros(x, axis, before.clone(), after + &grid[axis] * 2 - &shape[axis])?;
    }
    let (x, filter) = (transform_input(new, x)?, transform_filter(new, filter)?);
    let inputs = new.graph.shape(filter)[1].clone();
    let x = new.reshape(x, [16.into(), Dim::product(&grid), inputs])?;
    let products = new.emit(Op::MatMul { accumulator: DType::I32 }, &[x, filter])?;
    let products =
        new.reshape(products, [&[4.into(), 4.into()], &grid[..], &shape[3..]].concat())?;

    let y = transform_output(new, products)?;
    let y = new.permute(y, [2, 3, 0, 4, 1, 5])?;
    let y = new.reshape(y, [shape[0].clone(), &grid[1] * 2, &grid[2] * 2, shape[3].clone()])?;
    let y = new.slice(y, 1, Dim::ZERO, shape[1].clone())?;
    new.slice(y, 2, Dim::ZERO, shape[2].clone()).map(Some)
}

/// From `[outputs, inputs, 3, 3]` to `[16, inputs, outputs]`.
fn transform_filter(new: &mut Rewriter, filter: Value) -> Result<Value> {
    let [outputs, inputs] = [0, 1].map(|axis| new.graph.shape(filter)[axis].clone());
    let entry = |at: usize| FILTER[at / 9 / 4][at % 9 / 3] * FILTER[at / 9 % 4][at % 3];
    let both_axes = Array::from_vec((0..16 * 9).map(entry).collect(), &[16, 9])?;
    let both_axes = new.emit(Op::Constant(both_axes), &[])?;
    let filter = new.permute(filter, [2, 3, 1, 0])?;
    let filter = new.reshape(filter, [9.into(), &inputs * &outputs])?;
    let filter = new.cast(filter, DType::I32)?;
    let filter = new.emit(Op::MatMul { accumulator: DType::I32 }, &[both_axes, filter])?;
    let filter = new.cast(filter, DType::I16)?;
    new.reshape(filter, [16.into(), inputs, outputs])
}

/// From the padded image to `[4, 4, batch, tile row, tile column, channel]`.
///
/// Along an axis, `[a, b, c, d]` becomes `[a - c, b + c, c - b, d - b]`. Each of the four terms of
/// both axes is a view of its own, so that all is one loop.
fn transform_input(new: &mut Rewriter, x: Value) -> Result<Value> {
    let mut x = new.materialize(x)?;
    for axis in [2, 1] {
        let window = Window { taps: 4.into(), stride: 2, dilation: 1 };
        x = new.emit(Op::Windows { axis, window }, &[x])?;
    }
    let x = new.permute(x, [2, 4, 0, 1, 3, 5])?;
    let partners = |new: &mut Rewriter, x: Value, axis: usize| {
        let middle =
            new.emit(Op::Slice { axis, start: 2.into(), step: -1, size: 2.into() }, &[x])?;
        let (whole, mut twice) = (new.shape(x), new.shape(middle));
        twice.insert(axis + 1, Dim::ONE);
        let middle = new.reshape(middle, twice.clone())?;
        twice[axis + 1] = 2.into();
        let middle = new.broadcast(middle, twice)?;
        new.reshape(middle, whole)
    };
    let signs = [-1, 1, -1, -1];
    let along_row = |new: &mut Rewriter, x: Value| {
        let other = partners(new, x, 1)?;
        let (x, other) = (new.cast(x, DType::I32)?, new.cast(other, DType::I32)?);
        add_signed(new, x, other, 1, &signs)
    };
    let other = partners(new, x, 0)?;
    let (x, other) = (along_row(new, x)?, along_row(new, other)?);
    let sum = add_signed(new, x, other, 0, &signs)?;
    new.cast(sum, DType::I16)
}

/// From `[4, 4, ..]` to `[2, 2, ..]`. Along an axis, `[a, b, c, d]` becomes `[a + b + c, b - c + d]`.
fn transform_output(new: &mut Rewriter, products: Value) -> Result<Value> {
    type Term<'a> = &'a dyn Fn(&mut Rewriter, Value) -> Result<Value>;
    let along = |new: &mut Rewriter, x: Value, axis: usize, then: Term| {
        let mut term = |start: usize| {
            let part = new.slice(x, axis, start.into(), 2.into())?;
            then(new, part)
        };
        let (first, middle, last) = (term(0)?, term(1)?, term(2)?);
        let ends = new.binary(Binary::Add, first, last)?;
        add_signed(new, ends, middle, axis, &[1, -1])
    };
    let sums = along(new, products, 0, &|new, rows| along(new, rows, 1, &|_, x| Ok(x)))?;
    new.with_number(Binary::Shr, sums, 2)
}

/// `x + sign * y`, with a sign for each position along `axis`.
fn add_signed(new: &mut Rewriter, x: Value, y: Value, axis: usize, signs: &[i32]) -> Result<Value> {
    let shape = new.shape(x);
    let along = Vec::from_iter((0..shape.len()).map(|at| if at == axis { signs.len() } else { 1 }));
    let signs = new.emit(Op::Constant(Array::from_vec(signs.to_vec(), &along)?), &[])?;
    let signs = new.broadcast(signs, shape)?;
    let y = new.binary(Binary::Mul, y, signs)?;
    new.binary(Binary::Add, x, y)
}
