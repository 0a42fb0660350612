//! The norms. Every variance is taken about the mean, so a large mean cancels nothing.

use tensorkiln_ir::graph::Reduction;
use tensorkiln_ir::{DType, Dim, Result, Value, ensure};
use tensorkiln_ops::{Builder, Sliding, of};

use super::shape::{per_channel, spatial_shape};
use super::{as_float, widen};
use crate::onnx::convert::node::{Node, distinct_axes};
use crate::onnx::convert::operator::{Operator, many, one};

pub(super) const OPERATORS: &[Operator] = &[
    many("BatchNormalization", batch).note("In training mode, no saved mean or variance"),
    // The statistics are always taken in 32 bits or more.
    one("GroupNormalization", group).ignoring(&["stash_type"]),
    one("InstanceNormalization", instance),
    one("LRN", local_response),
    many("LayerNormalization", layer),
    one("LpNormalization", lp),
    one("MeanVarianceNormalization", mean_variance),
    one("RMSNormalization", |b, n| Ok(root_mean_square(b, n)?[0])),
    many("SimplifiedLayerNormalization", root_mean_square)
        .note("Written by ONNX Runtime's optimizer"),
];

/// `x * scale + bias`, in the type of `x`. Neither may make it larger.
pub(super) fn affine(
    b: &mut Builder,
    x: Value,
    scale: Value,
    bias: Option<Value>,
) -> Result<Value> {
    let (shape, dtype) = (b.shape(x), b.dtype(x));
    let mut fitted = |other| b.cast(other, dtype).and_then(|other| b.broadcast_to(other, &shape));
    let scaled = of(x) * fitted(scale)?;
    bias.map(fitted).transpose()?.map_or(scaled.clone(), |bias| scaled + bias).build(b)
}

/// A norm's (result, mean, reciprocal of the deviation), each in the working type.
pub(super) fn normalized(
    b: &mut Builder,
    x: Value,
    axes: &[usize],
    epsilon: f64,
    centred: bool,
) -> Result<[Value; 3]> {
    let x = widen(b, x)?;
    let mean = b.mean(x, axes, true)?;
    let x = if centred { b.sub(x, mean)? } else { x };
    let squares = b.square(x)?;
    let inverse = (of(1.0) / (of(b.mean(squares, axes, true)?) + epsilon).sqrt()).build(b)?;
    Ok([b.rms_norm(x, axes, epsilon)?, mean, inverse])
}

fn trailing(b: &mut Builder, node: &Node, centred: bool, dtype: DType) -> Result<Vec<Value>> {
    let x = node.input(0)?;
    let axes: Vec<usize> = (node.axis(b, x, -1)?..b.rank(x)).collect();
    let [unit, mean, inverse] = normalized(b, x, &axes, node.float("epsilon", 1e-5)?, centred)?;
    let result = affine(b, unit, node.input(1)?, if centred { node.optional(2)? } else { None })?;
    let stash = node.dtype("stash_type")?.unwrap_or(DType::F32);
    Ok(vec![b.cast(result, dtype)?, b.cast(mean, stash)?, b.cast(inverse, stash)?])
}

fn layer(b: &mut Builder, node: &Node) -> Result<Vec<Value>> {
    trailing(b, node, true, b.dtype(node.input(0)?))
}

fn root_mean_square(b: &mut Builder, node: &Node) -> Result<Vec<Value>> {
    let results = trailing(b, node, false, b.dtype(node.input(1)?))?;
    Ok(vec![results[0], results[2]])
}

fn batch(b: &mut Builder, node: &Node) -> Result<Vec<Value>> {
    let input = node.input(0)?;
    let x = if b.rank(input) == 1 { b.unsqueeze(input, 1)? } else { input };
    let x = widen(b, x)?;
    let mut parameter = |at| {
        let stored = b.cast(node.input(at)?, b.dtype(x))?;
        // Before opset 9, there could be one of each for every position too.
        if node.flag("spatial", true)? { per_channel(b, stored, x) } else { Ok(stored) }
    };
    let (scale, bias, mean, variance) =
        (parameter(1)?, parameter(2)?, parameter(3)?, parameter(4)?);
    let (epsilon, mut running) = (node.float("epsilon", 1e-5)?, Vec::new());
    let momentum = node.float("momentum", 0.9)?;
    // Before opset 14, a node trains if it has the outputs for that.
    let trains = match node.opset {
        14.. => node.flag("training_mode", false)?,
        _ => node.stored.outputs.len() > 1 && !node.flag("is_test", false)?,
    };
    node.ignore(&["is_test"]);
    let result = if trains {
        let axes: Vec<usize> = (0..b.rank(x)).filter(|&axis| axis != 1).collect();
        for (at, old, new) in
            [(3, mean, b.mean(x, &axes, true)?), (4, variance, b.variance(x, &axes, true)?)]
        {
            let ty = b.ty(node.input(at)?).clone();
            let blend =
                (of(old) * momentum + of(new) * (1.0 - momentum)).cast(ty.dtype).build(b)?;
            running.push(b.reshape(blend, &ty.shape)?);
        }
        of(b.layer_norm(x, &axes, epsilon)?) * scale + bias
    } else {
        // One scale and one shift a channel, which the compiler can fold into a convolution.
        let factor = of(scale) / (of(variance) + epsilon).sqrt();
        of(x) * &factor + (of(bias) - of(mean) * &factor)
    };
    let result = result.cast(b.dtype(input)).build(b)?;
    Ok([vec![b.reshape(result, &b.shape(input))?], running].concat())
}

fn instance(b: &mut Builder, node: &Node) -> Result<Value> {
    as_float(b, node, |b, x| {
        let axes: Vec<usize> = (2..2 + spatial_shape(b, x)?.len()).collect();
        let unit = b.layer_norm(x, &axes, node.float("epsilon", 1e-5)?)?;
        let (scale, bias) =
            (per_channel(b, node.input(1)?, x)?, per_channel(b, node.input(2)?, x)?);
        affine(b, unit, scale, Some(bias))
    })
}

fn group(b: &mut Builder, node: &Node) -> Result<Value> {
    as_float(b, node, |b, x| {
        let (shape, groups) = (b.shape(x), node.count("num_groups", None)?);
        let (area, each) = (Dim::product(&spatial_shape(b, x)?), b.size(x, 1)?.floor_div(groups));
        let x = b.coerce_axis(x, 1, &(&each * groups))?;
        let grouped = b.reshape(x, &[shape[0].clone(), groups.into(), each * area])?;
        let mut unit = b.layer_norm(grouped, &[2], node.float("epsilon", 1e-5)?)?;
        // Opset 18 had one scale and one bias for each group, not for each channel.
        if node.opset >= 21 {
            unit = b.reshape(unit, &shape)?;
        }
        let (scale, bias) =
            (per_channel(b, node.input(1)?, unit)?, per_channel(b, node.input(2)?, unit)?);
        let result = affine(b, unit, scale, Some(bias))?;
        b.reshape(result, &shape)
    })
}

fn local_response(b: &mut Builder, node: &Node) -> Result<Value> {
    as_float(b, node, |b, x| {
        let (size, last) = (node.count("size", None)?, b.axis(x, -1)?);
        let squares = b.square(x).and_then(|squares| b.move_axis(squares, 1, last))?;
        let window =
            Sliding { padding: (((size - 1) / 2).into(), (size / 2).into()), ..Sliding::default() };
        let sums = b.pool(Reduction::Sum, squares, &[size.into()], &[window])?;
        let level = of(b.move_axis(sums, last, 1)?) * (node.float("alpha", 1e-4)? / size as f64);
        (of(x) / (level + node.float("bias", 1.0)?).pow(node.float("beta", 0.75)?)).build(b)
    })
}

fn lp(b: &mut Builder, node: &Node) -> Result<Value> {
    let p = node.int("p", 2)?;
    ensure!(p == 1 || p == 2, "p must be 1 or 2, not {p}");
    as_float(b, node, |b, x| {
        let terms = if p == 1 { b.abs(x)? } else { b.square(x)? };
        let sum = of(b.sum(terms, &[node.axis(b, x, -1)?], true)?);
        let norm = if p == 1 { sum } else { sum.sqrt() };
        norm.eq(0.0).select(0.0, of(x) / &norm).build(b)
    })
}

fn mean_variance(b: &mut Builder, node: &Node) -> Result<Value> {
    as_float(b, node, |b, x| {
        let axes = match node.ints("axes")?.unwrap_or(&[0, 2, 3]) {
            [] => (0..b.rank(x)).collect(),
            axes => distinct_axes(axes, b.rank(x))?,
        };
        let (mean, variance) = (b.mean(x, &axes, true)?, b.variance(x, &axes, true)?);
        ((of(x) - mean) / (of(variance).sqrt() + node.float("epsilon", 1e-9)?)).build(b)
    })
}
