//! Activation functions, and softmax in its forms.

use tensorkiln_ir::graph::Reduction;
use tensorkiln_ir::{Dim, Result, Value};
use tensorkiln_ops::{Builder, of};

use super::{as_float, widen};
use crate::onnx::convert::node::Node;
use crate::onnx::convert::operator::{Operator, one};

pub(super) const OPERATORS: &[Operator] = &[
    one("Celu", celu),
    one("Elu", |b, n| b.elu(n.input(0)?, n.float("alpha", 1.0)?)),
    one("GeGLU", |b, n| gated(b, n, gelu)),
    one("Gelu", |b, n| gelu(b, n, n.input(0)?)),
    one("HardSigmoid", |b, n| {
        b.hard_sigmoid(n.input(0)?, n.float("alpha", 0.2)?, n.float("beta", 0.5)?)
    }),
    one("HardSwish", |b, n| b.hard_swish(n.input(0)?)),
    one("Hardmax", |b, n| along_rows(b, n, hardmax)),
    one("LeakyRelu", |b, n| b.leaky_relu(n.input(0)?, n.float("alpha", 0.01)?)),
    one("LogSoftmax", |b, n| along_rows(b, n, Builder::log_softmax)),
    one("Mish", |b, n| b.mish(n.input(0)?)),
    one("PRelu", prelu),
    one("Relu", |b, n| b.relu(n.input(0)?)),
    one("Selu", selu),
    one("Shrink", shrink),
    one("Sigmoid", |b, n| b.sigmoid(n.input(0)?)),
    one("Softmax", |b, n| along_rows(b, n, Builder::softmax)),
    one("Softplus", |b, n| b.softplus(n.input(0)?)),
    one("Softsign", |b, n| as_float(b, n, softsign)),
    one("SwiGLU", |b, n| gated(b, n, swish)),
    one("Swish", |b, n| swish(b, n, n.input(0)?)),
    one("Tanh", |b, n| b.tanh(n.input(0)?)),
    one("ThresholdedRelu", |b, n| thresholded_relu(b, n.input(0)?, n.float("alpha", 1.0)?)),
];

fn celu(b: &mut Builder, node: &Node) -> Result<Value> {
    let alpha = node.float("alpha", 1.0)?;
    as_float(b, node, |b, x| (of(x).max(0.0) + ((of(x) / alpha).expm1() * alpha).min(0.0)).build(b))
}

fn gelu(b: &mut Builder, node: &Node, x: Value) -> Result<Value> {
    match node.choice("approximate", &["none", "tanh"])? {
        "none" => b.gelu(x),
        _ => b.gelu_tanh(x),
    }
}

fn swish(b: &mut Builder, node: &Node, x: Value) -> Result<Value> {
    match node.float("alpha", 1.0)? {
        1.0 => b.silu(x),
        alpha => b.widened(x, |b, x| (of(x) * (of(x) * alpha).sigmoid()).build(b)),
    }
}

fn gated(
    b: &mut Builder,
    node: &Node,
    activation: fn(&mut Builder, &Node, Value) -> Result<Value>,
) -> Result<Value> {
    as_float(b, node, |b, gate| {
        let (gate, line) = (activation(b, node, gate)?, widen(b, node.input(1)?)?);
        let line = b.coerce(line, &b.shape(gate))?;
        b.mul(gate, line)
    })
}

fn prelu(b: &mut Builder, node: &Node) -> Result<Value> {
    let (x, mut slope) = (node.input(0)?, node.input(1)?);
    if node.opset < 7 && b.rank(slope) == 1 && b.rank(x) > 1 {
        slope = b.along_axis(slope, 1, b.rank(x))?;
    }
    let slope = b.broadcast_to(slope, &b.shape(x))?;
    b.leaky_relu(x, slope)
}

fn selu(b: &mut Builder, node: &Node) -> Result<Value> {
    let (alpha, gamma) = (node.float("alpha", 1.673_263_2)?, node.float("gamma", 1.050_701)?);
    as_float(b, node, |b, x| b.elu(x, alpha).and_then(|curve| b.mul(curve, gamma)))
}

fn shrink(b: &mut Builder, node: &Node) -> Result<Value> {
    let (bias, limit) = (node.float("bias", 0.0)?, node.float("lambd", 0.5)?);
    as_float(b, node, |b, x| {
        let x = of(x);
        x.lt(-limit).select(&x + bias, x.gt(limit).select(&x - bias, 0.0)).build(b)
    })
}

pub(super) fn softsign(b: &mut Builder, x: Value) -> Result<Value> {
    (of(x) / (of(x).abs() + 1.0)).build(b)
}

pub(super) fn thresholded_relu(b: &mut Builder, x: Value, alpha: f64) -> Result<Value> {
    of(x).gt(alpha).select(x, 0.0).build(b)
}

fn hardmax(b: &mut Builder, x: Value, axis: usize) -> Result<Value> {
    let best = b.unchecked_arg_extreme(Reduction::Max, x, axis, true, false)?;
    let positions = b.iota_along(&b.shape(x), axis)?;
    of(best).eq(positions).cast(b.dtype(x)).build(b)
}

type RowFunction = fn(&mut Builder, Value, usize) -> Result<Value>;

fn along_rows(b: &mut Builder, node: &Node, function: RowFunction) -> Result<Value> {
    let axis = node.int("axis", if node.opset >= 13 { -1 } else { 1 })?;
    rows(b, node.input(0)?, axis, node.opset, function)
}

/// `function` along an axis. Before opset 13, a row was all axes from that one on.
pub(super) fn rows(
    b: &mut Builder,
    x: Value,
    axis: i64,
    opset: i64,
    function: RowFunction,
) -> Result<Value> {
    let (shape, axis) = (b.shape(x), b.axis(x, axis)?);
    if opset >= 13 {
        return function(b, x, axis);
    }
    let rows = b.reshape(x, &[&shape[..axis], &[Dim::product(&shape[axis..])]].concat())?;
    let result = function(b, rows, axis)?;
    b.reshape(result, &shape)
}
