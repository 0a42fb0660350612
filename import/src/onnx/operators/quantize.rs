//! Linear quantization, and products of 8-bit integers.
//!
//! Products are written as the operators define them. The compiler finds the stored integers behind
//! their operands, and multiplies those.

use tensorkiln_ir::graph::Reduction;
use tensorkiln_ir::{DType, Dim, Result, Value, ensure};
use tensorkiln_ops::{Builder, Formula, of};

use super::conv::{sliding, with_bias};
use super::shape::spatial_shape;
use super::working_type;
use crate::onnx::convert::node::{Item, Node};
use crate::onnx::convert::operator::{Operator, many, one};

pub(super) const OPERATORS: &[Operator] = &[
    one("ConvInteger", |b, n| {
        let (x, filter) = (Quantized::unscaled(b, n, 0, 2)?, Quantized::unscaled(b, n, 1, 3)?);
        integer_conv(b, n, &x, &filter)
    }),
    one("DequantizeLinear", dequantize).note("8 to 32-bit integers, and 4-bit weights"),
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

/// Integers that stand for `(values - zero) * scale`.
#[derive(Clone)]
pub struct Quantized {
    pub values: Value,
    pub scale: Value,
    /// `None` if it is known to be 0.
    pub zero: Option<Value>,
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
        Ok(Self { values: node.input(values)?, scale, zero })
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

pub(super) fn dequantize(b: &mut Builder, node: &Node) -> Result<Value> {
    let integers = |at| match *node.item(at) {
        Item::Nibbles(x, _) => Ok(Some(x)),
        _ => node.optional(at),
    };
    let (mut values, scale) = (integers(0)?.map_or_else(|| node.input(0), Ok)?, node.input(1)?);
    ensure!(b.dtype(values).is_integer(), "integers are needed, not {}", b.ty(values));
    let zero = zero_point(b, integers(2)?)?;
    if node.options.strict && b.dtype(values).size() == 1 {
        // The same numbers, which the compiler then has no bytes to multiply for.
        values = b.cast(values, DType::I16)?;
    }
    let spread = Quantized {
        values,
        scale: spread(b, node, scale, values)?,
        zero: zero.map(|zero| spread(b, node, zero, values)).transpose()?,
    };
    let dtype = node.dtype("output_dtype")?.unwrap_or(b.dtype(scale));
    spread.floats(b).cast(dtype).build(b)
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

/// `values` less `zero`, as `i32`.
fn centered(b: &mut Builder, values: Value, zero: Option<Value>) -> Result<Value> {
    let Some(zero) = zero else { return Ok(values) };
    let zero = b.cast(zero, DType::I32)?;
    let zero = b.broadcast_to(zero, &b.shape(values))?;
    (of(values).cast(DType::I32) - zero).build(b)
}

/// The `i32` product of two matrices less their zero points.
pub(super) fn integer_matmul(b: &mut Builder, x: &Quantized, y: &Quantized) -> Result<Value> {
    let left_zero = x.zero.map(|zero| by_row(b, zero)).transpose()?;
    let (left, right) = (centered(b, x.values, left_zero)?, centered(b, y.values, y.zero)?);
    b.matmul_as(left, right, DType::I32)
}

/// The `f32` product of two quantized matrices.
pub(super) fn scaled_matmul(b: &mut Builder, x: &Quantized, y: &Quantized) -> Result<Formula> {
    let scale = of(by_row(b, x.scale)?).cast(DType::F32) * of(y.scale).cast(DType::F32);
    Ok(of(integer_matmul(b, x, y)?).cast(DType::F32) * scale)
}

/// The `f32` product of `x`, quantized by its own range, and a quantized matrix.
pub(super) fn dynamic_matmul(b: &mut Builder, x: Value, y: &Quantized) -> Result<Value> {
    let [values, scale, zero] = quantize_by_range(b, x)?;
    scaled_matmul(b, &Quantized { values, scale, zero: Some(zero) }, y)?.build(b)
}

/// The `i32` convolution of an image and a filter less their zero points.
fn integer_conv(b: &mut Builder, node: &Node, x: &Quantized, filter: &Quantized) -> Result<Value> {
    let taps = spatial_shape(b, filter.values)?;
    let axes = sliding(b, node, x.values, &taps)?;
    if let Some(zero) = x.zero {
        ensure!(b.rank(zero) == 0, "the input must have one zero point, not {}", b.ty(zero));
    }
    let by_output = filter.zero.map(|zero| b.along_axis(zero, 0, taps.len() + 2)).transpose()?;
    let (image, filter) = (centered(b, x.values, x.zero)?, centered(b, filter.values, by_output)?);
    b.conv_as(image, filter, &axes, node.count("group", Some(1))?, DType::I32)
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
    let sums = integer_conv(b, node, &x, &filter)?;
    let sums = with_bias(b, sums, node.optional(8)?)?;
    let floats = scaled_conv(b, sums, &x, &filter)?;
    requantize(b, node, floats, 6)
}
