//! Activations, norms and products with their neighbours fused in.

use tensorkiln_ir::{DType, Result, Value};
use tensorkiln_ops::{Builder, of};

use crate::onnx::convert::node::{Node, shape_of};
use crate::onnx::convert::operator::{Operator, many, one};
use crate::onnx::operators::normalize::{affine, normalized};
use crate::onnx::operators::product::{gemm, transposed};
use crate::onnx::operators::quantize::Quantized;
use crate::onnx::operators::recurrent::Activation;
use crate::onnx::operators::{as_float, conv, widen};

pub const OPERATORS: &[Operator] = &[
    one("BiasGelu", |b, n| biased(b, n, Builder::gelu)),
    // ONNX Runtime gives the lengths, whatever the type of mask index.
    many("EmbedLayerNormalization", |b, n| embed_norm(b, n, false)).ignoring(&["mask_index_type"]),
    one("FastGelu", |b, n| biased(b, n, Builder::gelu_tanh)),
    one("FusedConv", fused_conv),
    // No activation that is supported has a gamma.
    one("FusedGemm", fused_gemm).ignoring(&["activation_gamma"]),
    one("FusedMatMul", fused_matmul),
    one("Gelu", |b, n| b.gelu(n.input(0)?)),
    many("QEmbedLayerNormalization", |b, n| embed_norm(b, n, true)),
    one("QuickGelu", |b, n| {
        as_float(b, n, |b, x| (of(x) * (of(x) * n.float("alpha", 1.702)?).sigmoid()).build(b))
    }),
    many("SkipLayerNormalization", |b, n| skip_norm(b, n, true)),
    many("SkipSimplifiedLayerNormalization", |b, n| skip_norm(b, n, false)),
];

/// `x` plus an optional input, in the type of `x`.
pub(super) fn plus(b: &mut Builder, x: Value, term: Option<Value>) -> Result<Value> {
    term.map_or(Ok(x), |term| (of(x) + of(term).cast(b.dtype(x))).build(b))
}

fn biased(
    b: &mut Builder,
    node: &Node,
    function: fn(&mut Builder, Value) -> Result<Value>,
) -> Result<Value> {
    as_float(b, node, |b, x| plus(b, x, node.optional(1)?).and_then(|x| function(b, x)))
}

fn skip_norm(b: &mut Builder, node: &Node, centred: bool) -> Result<Vec<Value>> {
    let (x, dtype) = (widen(b, node.input(0)?)?, b.dtype(node.input(0)?));
    let (shift, bias) =
        if centred { (node.optional(3)?, node.optional(4)?) } else { (None, node.optional(3)?) };
    let sum = plus(b, x, bias).and_then(|x| plus(b, x, Some(node.input(1)?)))?;
    let [unit, mean, inverse] =
        normalized(b, sum, &[b.axis(sum, -1)?], node.float("epsilon", 1e-12)?, centred)?;
    let result = affine(b, unit, node.input(2)?, shift)?;
    Ok(vec![
        b.cast(result, dtype)?,
        b.cast(mean, DType::F32)?,
        b.cast(inverse, DType::F32)?,
        b.cast(sum, dtype)?,
    ])
}

fn embed_norm(b: &mut Builder, node: &Node, quantized: bool) -> Result<Vec<Value>> {
    // What `values` from the input `at` stand for. Its scale and its zero point come after the mask.
    let floats = |b: &mut Builder, at: usize, values: Value| match quantized {
        true => Quantized { values, ..Quantized::new(b, node, [at, at + 6, at + 11])? }
            .floats(b)
            .build(b),
        false => Ok(values),
    };
    let rows = |b: &mut Builder, at: usize, ids: Value| {
        b.gather(node.input(at)?, &[ids]).and_then(|rows| floats(b, at, rows))
    };
    let [batch, length] = shape_of(b, node.input(0)?)?;
    let places = match if quantized { None } else { node.optional(8)? } {
        Some(places) => rows(b, 3, places)?,
        None => b.narrow(node.input(3)?, 0, 0, length).and_then(|first| floats(b, 3, first))?,
    };
    let segments = node.optional(1)?.map(|segments| rows(b, 4, segments)).transpose()?;
    let words = rows(b, 2, node.input(0)?)?;
    let (dtype, sum) = (b.dtype(words), widen(b, words)?);
    let sum = plus(b, sum, Some(places)).and_then(|sum| plus(b, sum, segments))?;
    let unit = b.layer_norm(sum, &[2], node.float("epsilon", 1e-12)?)?;
    let gain = floats(b, 5, node.input(5)?)?;
    let shift = node.optional(6)?.map(|shift| floats(b, 6, shift)).transpose()?;
    let result = affine(b, unit, gain, shift)?;
    let lengths = match node.optional(7)? {
        Some(mask) => {
            of(mask).eq(1).cast(DType::I32).build(b).and_then(|ones| b.sum(ones, &[1], false))?
        }
        None => b.zeros(DType::I32, &[batch])?,
    };
    Ok(vec![b.cast(result, dtype)?, lengths, b.cast(sum, dtype)?])
}

fn activate(b: &mut Builder, node: &Node, x: Value, parameters: [Option<f64>; 2]) -> Result<Value> {
    match node.text("activation")? {
        Some(name) => Activation::new(name, |which| parameters[which]).apply(b, x),
        None => Ok(x),
    }
}

fn fused_conv(b: &mut Builder, node: &Node) -> Result<Value> {
    let sums = conv::conv(b, node).and_then(|sums| plus(b, sums, node.optional(3)?))?;
    let parameters = node.floats("activation_params")?.unwrap_or_default();
    activate(b, node, sums, [0, 1].map(|at| parameters.get(at).map(|&x| x.into())))
}

fn fused_gemm(b: &mut Builder, node: &Node) -> Result<Value> {
    let parameters =
        [node.optional_float("activation_alpha")?, node.optional_float("activation_beta")?];
    gemm(b, node).and_then(|sums| activate(b, node, sums, parameters))
}

fn fused_matmul(b: &mut Builder, node: &Node) -> Result<Value> {
    let mut operand = |at, side: &str| {
        let mut x = node.input(at)?;
        if node.is_nonzero(&format!("transBatch{side}"))? {
            x = b.move_axis(x, 0, b.axis(x, -2)?)?;
        }
        transposed(b, x, node.is_nonzero(&format!("trans{side}"))?)
    };
    let (x, y) = (operand(0, "A")?, operand(1, "B")?);
    let product = b.matmul(x, y)?;
    match node.float("alpha", 1.0)? {
        1.0 => Ok(product),
        alpha => b.mul(product, alpha),
    }
}
