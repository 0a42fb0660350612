//! Linear quantization, and products of 8-bit integers.
//!
//! A product multiplies the stored integers as they are, and corrects for their zero points
//! afterwards with row and column sums, so that its inner loop stays 8 bits wide.

use std::rc::Rc;

use tensorkiln_ir::graph::Reduction;
use tensorkiln_ir::{DType, Dim, Result, Value, ensure};
use tensorkiln_ops::{Builder, Sliding};

use super::conv::{sliding, with_bias};
use super::product::transposed;
use super::shape::spatial_shape;
use super::{Operator, item, many, one, working_type};
use crate::onnx::formula::{Formula, of};
use crate::onnx::node::{Item, Node};

pub(super) const OPERATORS: &[Operator] = &[
    one("ConvInteger", |b, n| {
        let (x, filter) = (Quantized::unscaled(b, n, 0, 2)?, Quantized::unscaled(b, n, 1, 3)?);
        node_conv(b, n, &x, &filter)
    }),
    item("DequantizeLinear", dequantize).note("8 to 32-bit integers, and 4-bit weights"),
    many("DynamicQuantizeLinear", dynamic_quantize),
    one("MatMulInteger", |b, n| {
        let (x, y) = (Quantized::unscaled(b, n, 0, 2)?, Quantized::unscaled(b, n, 1, 3)?);
        integer_matmul(b, &x, &y)
    }),
    one("QLinearConv", linear_conv),
    one("QLinearMatMul", linear_matmul),
    // Integers always saturate.
    one("QuantizeLinear", quantize).ignoring(&["saturate"]).note("To 8 and 16-bit integers"),
];

/// The most terms whose sum of products of 8-bit differences is sure to fit an `i32`.
const SAFE_DEPTH: i64 = i32::MAX as i64 / (255 * 255);

/// Integers that stand for `(values - zero) * scale`.
#[derive(Clone)]
pub struct Quantized {
    pub values: Value,
    pub scale: Value,
    /// `None` if it is known to be 0.
    pub zero: Option<Value>,
    /// For the result of a `DequantizeLinear`, the axis that the two vary along, if any.
    pub axis: Option<usize>,
}

/// A parameter with one element as a scalar, and any other as it is.
fn parameter(b: &mut Builder, x: Value) -> Result<Value> {
    if b.ty(x).count() == 1 { b.reshape(x, &[]) } else { Ok(x) }
}

fn zero_point(b: &mut Builder, zero: Option<Value>) -> Result<Option<Value>> {
    let is_zero =
        |x| b.graph().constant(x).is_some_and(|all| all.bytes().iter().all(|&byte| byte == 0));
    zero.filter(|&zero| !is_zero(zero)).map(|zero| parameter(b, zero)).transpose()
}

impl Quantized {
    /// From the inputs at the positions of (values, scale, zero point).
    pub(super) fn new(
        b: &mut Builder,
        node: &Node,
        [values, scale, zero]: [usize; 3],
    ) -> Result<Self> {
        Ok(Self {
            scale: parameter(b, node.input(scale)?)?,
            ..Self::unscaled(b, node, values, zero)?
        })
    }

    fn unscaled(b: &mut Builder, node: &Node, values: usize, zero: usize) -> Result<Self> {
        let (scale, zero) = (b.scalar(DType::F32, 1.0)?, zero_point(b, node.optional(zero)?)?);
        Ok(Self { values: node.input(values)?, scale, zero, axis: None })
    }

    /// The floats that it stands for, if its parameters broadcast against its values.
    pub(super) fn floats(&self, b: &Builder) -> Formula {
        let wide = working_type(b.dtype(self.scale));
        let exact = if b.dtype(self.values).size() < 4 { wide } else { DType::F64 };
        let values = of(self.values).cast(exact);
        let steps = self.zero.map_or(values.clone(), |zero| values - of(zero).cast(exact));
        steps.cast(wide) * of(self.scale).cast(wide)
    }
}

/// A scale or a zero point, shaped to broadcast against `x`.
fn spread(b: &mut Builder, node: &Node, given: Value, x: Value) -> Result<Value> {
    if b.ty(given).count() == 1 {
        // One value serves every block of every axis.
        node.ignore(&["axis", "block_size"]);
        return b.reshape(given, &[]);
    }
    let (axis, mut shape) = (node.axis(b, x, 1)?, b.shape(x));
    if node.int("block_size", 0)? == 0 {
        let given = b.coerce(given, &shape[axis..=axis])?;
        return b.along_axis(given, axis, shape.len());
    }
    let (block, size) = (node.count("block_size", None)?, shape[axis].clone());
    shape[axis] = size.ceil_div(block);
    let given = b.coerce(given, &shape)?;
    let repeated = repeat_each(b, given, axis, &block.into())?;
    b.narrow(repeated, axis, 0, size)
}

/// Each element of an axis, `count` times over.
pub(super) fn repeat_each(b: &mut Builder, x: Value, axis: usize, count: &Dim) -> Result<Value> {
    let (mut shape, column) = (b.shape(x), b.unsqueeze(x, axis + 1)?);
    shape.insert(axis + 1, count.clone());
    let repeated = b.broadcast_to(column, &shape)?;
    shape.remove(axis + 1);
    shape[axis] = &shape[axis] * count;
    b.reshape(repeated, &shape)
}

pub(super) fn dequantize(b: &mut Builder, node: &Node) -> Result<Item> {
    let integers = |at| match *node.item(at) {
        Item::Nibbles(x) => Ok(Some(x)),
        _ => node.optional(at),
    };
    let (values, scale) = (integers(0)?.map_or_else(|| node.input(0), Ok)?, node.input(1)?);
    ensure!(b.dtype(values).is_integer(), "integers are needed, not {}", b.ty(values));
    let zero = zero_point(b, integers(2)?)?;
    let spread = Quantized {
        values,
        scale: spread(b, node, scale, values)?,
        zero: zero.map(|zero| spread(b, node, zero, values)).transpose()?,
        axis: None,
    };
    let dtype = node.dtype("output_dtype")?.unwrap_or(b.dtype(scale));
    let floats = spread.floats(b).cast(dtype).build(b)?;
    if node.options.strict || b.dtype(values).size() > 1 || node.int("block_size", 0)? != 0 {
        return Ok(Item::Tensor(floats));
    }
    let varies = b.rank(spread.scale) > 0 || spread.zero.is_some_and(|zero| b.rank(zero) > 0);
    let axis = varies.then(|| node.axis(b, values, 1)).transpose()?;
    Ok(Item::Dequantized(
        floats,
        Rc::new(Quantized { values, scale: parameter(b, scale)?, zero, axis }),
    ))
}

/// `steps` rounded, moved by the zero point, and saturated to `dtype`.
pub(super) fn saturated(
    b: &mut Builder,
    steps: Formula,
    zero: Option<Value>,
    dtype: DType,
) -> Result<Value> {
    ensure!(dtype.is_integer(), "values cannot be quantized to {dtype}");
    let whole = steps.round().build(b)?;
    let moved =
        zero_point(b, zero)?.map_or(of(whole), |zero| of(whole) + of(zero).cast(b.dtype(whole)));
    moved.cast(dtype).build(b)
}

pub(super) fn quantize(b: &mut Builder, node: &Node) -> Result<Value> {
    let (x, scale, zero) = (node.input(0)?, node.input(1)?, node.optional(2)?);
    let stated = node.dtype("output_dtype")?;
    let dtype = zero.map(|zero| b.dtype(zero)).or(stated).unwrap_or(DType::U8);
    ensure!(stated.is_none_or(|own| own == dtype), "output_dtype is not the zero point's, {dtype}");
    let precision = node.dtype("precision")?.unwrap_or(b.dtype(scale));
    let wide = working_type(precision);
    let rounded =
        |x: Formula| if precision.is_half() { x.cast(precision).cast(wide) } else { x.cast(wide) };
    let scale = spread(b, node, scale, x)?;
    let zero = zero_point(b, zero)?.map(|zero| spread(b, node, zero, x)).transpose()?;
    saturated(b, rounded(rounded(of(x)) / rounded(of(scale))), zero, dtype)
}

/// `x` as `u8` over its own range, which always takes in 0.
fn quantize_by_range(b: &mut Builder, x: Value) -> Result<[Value; 3]> {
    let all: Vec<usize> = (0..b.rank(x)).collect();
    let low = of(b.reduce(Reduction::Min, x, &all, false)?).min(0.0);
    let high = of(b.reduce(Reduction::Max, x, &all, false)?).max(0.0);
    let scale = high.eq(&low).select(1.0, (&high - &low) / 255.0).build(b)?;
    let zero = saturated(b, -low / scale, None, DType::U8)?;
    Ok([saturated(b, of(x) / scale, Some(zero), DType::U8)?, scale, zero])
}

fn dynamic_quantize(b: &mut Builder, node: &Node) -> Result<Vec<Value>> {
    quantize_by_range(b, node.input(0)?).map(Vec::from)
}

/// A parameter of a left operand, where a vector has one element for each row.
fn by_row(b: &mut Builder, x: Value) -> Result<Value> {
    if b.rank(x) == 1 { b.unsqueeze(x, 1) } else { Ok(x) }
}

fn as_sum(x: Value) -> Formula {
    of(x).cast(DType::I32)
}

/// The `i32` product of two matrices less their zero points.
pub(super) fn integer_matmul(b: &mut Builder, x: &Quantized, y: &Quantized) -> Result<Value> {
    let vectors = (b.rank(x.values) == 1, b.rank(y.values) == 1);
    let left = if vectors.0 { b.unsqueeze(x.values, 0)? } else { x.values };
    let right = if vectors.1 { b.unsqueeze(y.values, 1)? } else { y.values };
    let product = b.matmul_as(left, right, DType::I32)?;
    let (mut total, across, down) = (of(product), b.axis(left, -1)?, b.axis(right, -2)?);
    let left_zero = x.zero.map(|zero| by_row(b, zero)).transpose()?;
    if let Some(zero) = left_zero {
        let terms = b.cast(right, DType::I32)?;
        total = total - as_sum(zero) * b.sum(terms, &[down], true)?;
    }
    if let Some(zero) = y.zero {
        let terms = b.cast(left, DType::I32)?;
        let (sums, depth) = (of(b.sum(terms, &[across], true)?), b.size(left, across)?);
        total =
            total - left_zero.map_or(sums.clone(), |own| sums - as_sum(own) * depth) * as_sum(zero);
    }
    let total = total.build(b)?;
    let mut total = b.coerce(total, &b.shape(product))?;
    if vectors.0 {
        total = b.squeeze(total, b.rank(total) - 2)?;
    }
    if vectors.1 { b.squeeze(total, b.rank(total) - 1) } else { Ok(total) }
}

/// The `f32` product of two quantized matrices.
pub(super) fn scaled_matmul(b: &mut Builder, x: &Quantized, y: &Quantized) -> Result<Formula> {
    let scale = of(by_row(b, x.scale)?).cast(DType::F32) * of(y.scale).cast(DType::F32);
    Ok(of(integer_matmul(b, x, y)?).cast(DType::F32) * scale)
}

/// The `f32` product of `x`, quantized by its own range, and a quantized matrix.
pub(super) fn dynamic_matmul(b: &mut Builder, x: Value, y: &Quantized) -> Result<Value> {
    let [values, scale, zero] = quantize_by_range(b, x)?;
    scaled_matmul(b, &Quantized { values, scale, zero: Some(zero), axis: None }, y)?.build(b)
}

/// The `i32` convolution of an image and a filter less their zero points.
fn integer_conv(
    b: &mut Builder,
    x: &Quantized,
    filter: &Quantized,
    axes: &[Sliding],
    groups: usize,
) -> Result<Value> {
    let (mut image, mut axes, rank) = (x.values, axes.to_vec(), axes.len() + 2);
    if let Some(zero) = x.zero {
        ensure!(b.rank(zero) == 0, "the input must have one zero point, not {}", b.ty(zero));
        for (at, axis) in (2..).zip(&mut axes) {
            let (before, after) = std::mem::take(&mut axis.padding);
            image = b.pad(image, at, &before, &after, zero)?;
        }
    }
    let mut total = of(b.conv_as(image, filter.values, &axes, groups, DType::I32)?);
    let (shape, inner) = (b.shape(filter.values), (1..rank).collect::<Vec<_>>());
    if let Some(zero) = x.zero {
        let terms = b.cast(filter.values, DType::I32)?;
        let sums = b.sum(terms, &inner, false)?;
        total = total - as_sum(zero) * b.along_axis(sums, 1, rank)?;
    }
    if let Some(zero) = filter.zero {
        // The sum over each window of each group's channels.
        let (spatial, terms) = (spatial_shape(b, image)?, b.cast(image, DType::I32)?);
        let leading = [b.size(image, 0)?, groups.into(), shape[1].clone()];
        let terms = b.reshape(terms, &[&leading[..], &spatial].concat())?;
        let sums = b.sum(terms, &[2], false)?;
        let sums = b.pool(Reduction::Sum, sums, &shape[2..], &axes)?;
        let sums = of(repeat_each(b, sums, 1, &shape[0].floor_div(groups))?);
        let sums =
            x.zero.map_or(sums.clone(), |own| sums - as_sum(own) * Dim::product(&shape[1..]));
        total = total - sums * as_sum(b.along_axis(zero, 1, rank)?);
    }
    total.build(b)
}

fn node_conv(b: &mut Builder, node: &Node, x: &Quantized, filter: &Quantized) -> Result<Value> {
    let taps = spatial_shape(b, filter.values)?;
    let axes = sliding(b, node, x.values, &taps)?;
    integer_conv(b, x, filter, &axes, node.count("group", Some(1))?)
}

fn scaled_conv(b: &mut Builder, sums: Value, x: &Quantized, filter: &Quantized) -> Result<Formula> {
    let scale = of(x.scale).cast(DType::F32)
        * of(b.along_axis(filter.scale, 1, b.rank(sums))?).cast(DType::F32);
    Ok(of(sums).cast(DType::F32) * scale)
}

/// Quantizes `floats` by the inputs at `scale` and after it.
pub(super) fn requantize(
    b: &mut Builder,
    node: &Node,
    floats: Formula,
    scale: usize,
) -> Result<Value> {
    let zero = node.optional(scale + 1)?;
    let dtype = b.dtype(zero.map_or_else(|| node.input(0), Ok)?);
    let scale = parameter(b, node.input(scale)?)?;
    saturated(b, floats / of(scale).cast(DType::F32), zero, dtype)
}

fn linear_matmul(b: &mut Builder, node: &Node) -> Result<Value> {
    let (x, y) = (Quantized::new(b, node, [0, 1, 2])?, Quantized::new(b, node, [3, 4, 5])?);
    let product = scaled_matmul(b, &x, &y)?;
    requantize(b, node, product, 6)
}

fn linear_conv(b: &mut Builder, node: &Node) -> Result<Value> {
    let (x, filter) = (Quantized::new(b, node, [0, 1, 2])?, Quantized::new(b, node, [3, 4, 5])?);
    let sums = node_conv(b, node, &x, &filter)?;
    let sums = with_bias(b, sums, node.optional(8)?)?;
    let floats = scaled_conv(b, sums, &x, &filter)?;
    requantize(b, node, floats, 6)
}

/// The integers behind the first two inputs, if the first has one scale and the second has one,
/// or one for each position along `axis`.
fn dequantized<'a>(
    node: &'a Node,
    axis: usize,
    depth: &Dim,
) -> Option<(&'a Quantized, &'a Quantized)> {
    let (Item::Dequantized(_, x), Item::Dequantized(_, y)) = (node.item(0), node.item(1)) else {
        return None;
    };
    let fits =
        x.axis.is_none() && y.axis.is_none_or(|own| own == axis) && depth.is_at_most(SAFE_DEPTH);
    fits.then_some((x, y))
}

/// A matrix product of dequantized inputs as a product of their integers, where that is possible.
pub(super) fn dequantized_matmul(
    b: &mut Builder,
    node: &Node,
    swaps: [bool; 2],
) -> Result<Option<Value>> {
    let shape = b.shape(node.input(1)?);
    let Some(first) = shape.len().checked_sub(2) else { return Ok(None) };
    let (down, across) = if swaps[1] { (first + 1, first) } else { (first, first + 1) };
    let Some((x, y)) = dequantized(node, across, &shape[down]) else { return Ok(None) };
    let x = Quantized { values: transposed(b, x.values, swaps[0])?, ..x.clone() };
    let y = Quantized { values: transposed(b, y.values, swaps[1])?, ..y.clone() };
    scaled_matmul(b, &x, &y)?.build(b).map(Some)
}

/// As [`dequantized_matmul`], for a convolution.
pub(super) fn dequantized_conv(
    b: &mut Builder,
    node: &Node,
    axes: &[Sliding],
    groups: usize,
) -> Result<Option<Value>> {
    let depth = Dim::product(&b.shape(node.input(1)?)[1..]);
    let Some((x, filter)) = dequantized(node, 0, &depth) else { return Ok(None) };
    let sums = integer_conv(b, x, filter, axes, groups)?;
    scaled_conv(b, sums, x, filter)?.build(b).map(Some)
}
