//! The operators that ONNX Runtime's quantizers write.

use tensorkiln_ir::graph::Binary;
use tensorkiln_ir::{DType, Result, Value, ensure};
use tensorkiln_ops::{Builder, of};

use super::fused::plus;
use crate::onnx::convert::node::Node;
use crate::onnx::convert::operator::{Operator, many, one};
use crate::onnx::operators::product::transposed;
use crate::onnx::operators::quantize::{Quantized, integer_matmul, requantize, scaled_matmul};
use crate::onnx::operators::{activation, pool, quantize, recurrent};

pub const OPERATORS: &[Operator] = &[
    one("DequantizeLinear", quantize::dequantize),
    many("DynamicQuantizeLSTM", recurrent::lstm),
    one("DynamicQuantizeMatMul", dynamic_matmul),
    one("MatMulIntegerToFloat", |b, n| {
        let (x, y) = (Quantized::new(b, n, [0, 2, 4])?, Quantized::new(b, n, [1, 3, 5])?);
        let product = scaled_matmul(b, &x, &y)?.build(b)?;
        plus(b, product, n.optional(6)?).and_then(|sum| b.cast(sum, b.dtype(x.scale)))
    }),
    one("QGemm", gemm),
    one("QLinearAdd", |b, n| binary(b, n, Binary::Add)),
    one("QLinearAveragePool", |b, n| unary(b, n, pool::average)).note("Channels first"),
    one("QLinearConcat", concat),
    one("QLinearGlobalAveragePool", |b, n| {
        unary(b, n, |b, _, x| b.mean(x, &(2..b.rank(x)).collect::<Vec<_>>(), true))
    })
    .note("Channels first"),
    one("QLinearLeakyRelu", |b, n| unary(b, n, |b, n, x| b.leaky_relu(x, n.float("alpha", 0.01)?))),
    one("QLinearMul", |b, n| binary(b, n, Binary::Mul)),
    one("QLinearSigmoid", |b, n| unary(b, n, |b, _, x| b.sigmoid(x))),
    one("QLinearSoftmax", |b, n| {
        unary(b, n, |b, n, x| {
            activation::rows(b, x, n.int("axis", -1)?, n.required_int("opset")?, Builder::softmax)
        })
    }),
    one("QuantizeLinear", quantize::quantize),
];

/// The floats that the inputs (values, scale, zero point) from `first` on stand for.
fn floats(b: &mut Builder, node: &Node, first: usize) -> Result<Value> {
    Quantized::new(b, node, [first, first + 1, first + 2])?.floats(b).build(b)
}

fn unary(
    b: &mut Builder,
    node: &Node,
    work: fn(&mut Builder, &Node, Value) -> Result<Value>,
) -> Result<Value> {
    ensure!(!node.flag("channels_last", false)?, Unsupported, "channels_last is not supported");
    let result = floats(b, node, 0).and_then(|x| work(b, node, x))?;
    requantize(b, node, of(result), 3)
}

fn binary(b: &mut Builder, node: &Node, function: Binary) -> Result<Value> {
    let (x, y) = (floats(b, node, 0)?, floats(b, node, 3)?);
    let result = b.binary(function, x, y)?;
    requantize(b, node, of(result), 6)
}

fn concat(b: &mut Builder, node: &Node) -> Result<Value> {
    let parts = (2..node.items.len().max(3)).step_by(3).map(|first| floats(b, node, first));
    let parts = parts.collect::<Result<Vec<_>>>()?;
    let whole = b.concat(&parts, node.axis(b, parts[0], 0)?)?;
    requantize(b, node, of(whole), 0)
}

fn dynamic_matmul(b: &mut Builder, node: &Node) -> Result<Value> {
    let weights = Quantized::new(b, node, [1, 2, 3])?;
    let product = quantize::dynamic_matmul(b, node.input(0)?, &weights)?;
    plus(b, product, node.optional(4)?)
}

fn gemm(b: &mut Builder, node: &Node) -> Result<Value> {
    let (mut x, mut y) = (Quantized::new(b, node, [0, 1, 2])?, Quantized::new(b, node, [3, 4, 5])?);
    x.values = transposed(b, x.values, node.is_nonzero("transA")?)?;
    y.values = transposed(b, y.values, node.is_nonzero("transB")?)?;
    let sums = integer_matmul(b, &x, &y).and_then(|sums| plus(b, sums, node.optional(6)?))?;
    let result = of(sums).cast(DType::F32) * (of(x.scale) * y.scale * node.float("alpha", 1.0)?);
    if node.optional(7)?.is_some() { requantize(b, node, result, 7) } else { result.build(b) }
}
