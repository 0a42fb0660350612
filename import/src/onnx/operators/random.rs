//! Random numbers, each a pure function of a key and its own position.

use std::f64::consts::TAU;

use tensorkiln_ir::graph::{Condition, Reduction};
use tensorkiln_ir::{DType, Dim, Op, Result, Value, bail};
use tensorkiln_ops::{Builder, Formula, of};

use super::{widen, working_type};
use crate::onnx::convert::node::{Node, shape_of};
use crate::onnx::convert::operator::{Operator, one};

pub(super) const OPERATORS: &[Operator] = &[
    one("Bernoulli", bernoulli),
    one("Multinomial", multinomial),
    one("RandomNormal", |b, n| random(b, n, None, normal)),
    one("RandomNormalLike", |b, n| random(b, n, Some(n.input(0)?), normal)),
    one("RandomUniform", |b, n| random(b, n, None, between)),
    one("RandomUniformLike", |b, n| random(b, n, Some(n.input(0)?), between)),
];

/// The finalizer of SplitMix64, which turns a counter into independent bits.
fn mixed(b: &mut Builder, counter: Formula) -> Result<Value> {
    let mut bits = (counter * 0x9E37_79B9_7F4A_7C15_u64 as i64).build(b)?;
    for (shift, factor) in [(30, 0xBF58_476D_1CE4_E5B9_u64), (27, 0x94D0_49BB_1331_11EB)] {
        bits = ((of(bits) ^ (of(bits) >> shift)) * factor as i64).build(b)?;
    }
    (of(bits) ^ (of(bits) >> 31)).build(b)
}

/// Floats in `[0, 1)`. Each is a function of the seed, the node, the call, how often the node has run
/// in that call, `stream` and its own position, so the result does not depend on threads or on fusion.
pub(super) fn uniform(
    b: &mut Builder,
    node: &Node,
    shape: &[Dim],
    dtype: DType,
    stream: i64,
) -> Result<Value> {
    let own_seed =
        node.attribute("seed").map(|a| a.float.map_or(a.int.unwrap_or(0), |f| f.to_bits().into()));
    let words = b.push(Op::RandomKey { stream: 2 * node.serial + stream as u64 }, &[])?;
    let mut word = |at: i64| b.narrow(words, 0, at, 1).map(of);
    let (call, fresh, runs) = (word(0)?, word(1)?, word(2)?);
    let (seed, serial) = match (own_seed, node.options.seed) {
        (Some(own), _) => (of(own), 0),
        (None, Some(given)) => (of(given as i64), node.serial as i64),
        (None, None) => (fresh, node.serial as i64),
    };
    let mut key = b.scalar(DType::U64, 1.0)?;
    for part in [seed, of(serial), of(stream), call, runs] {
        key = mixed(b, of(key) + part)?;
    }
    // The passes of a loop that has been unrolled are nodes of their own.
    for pass in node.passes.iter().filter(|pass| pass.as_const().is_some()) {
        key = mixed(b, of(key) + pass.clone())?;
    }
    let positions = b.iota(&Dim::product(shape))?;
    let bits = mixed(b, of(positions).cast(DType::U64) + key)?;
    let digits = match dtype {
        DType::BF16 => 8,
        DType::F16 => 11,
        DType::F32 => 24,
        DType::F64 => 53,
        _ => bail!("random numbers must be floats, not {dtype}"),
    };
    let whole = (of(bits) >> (64 - digits)).cast(if digits > 31 { DType::I64 } else { DType::I32 });
    let fraction = (whole.cast(working_type(dtype)) * 0.5f64.powi(digits)).build(b)?;
    b.reshape(fraction, shape)
}

type Distribution = fn(&mut Builder, &Node, &[Dim], DType) -> Result<Formula>;

fn random(b: &mut Builder, node: &Node, like: Option<Value>, draw: Distribution) -> Result<Value> {
    let (shape, dtype) = match like {
        Some(x) => (b.shape(x), b.dtype(x)),
        None => (node.required_ints("shape")?.iter().map(|&n| n.into()).collect(), DType::F32),
    };
    let dtype = node.dtype("dtype")?.unwrap_or(dtype);
    draw(b, node, &shape, dtype)?.cast(dtype).build(b)
}

fn between(b: &mut Builder, node: &Node, shape: &[Dim], dtype: DType) -> Result<Formula> {
    let (low, high) = (node.float("low", 0.0)?, node.float("high", 1.0)?);
    Ok(of(uniform(b, node, shape, dtype, 0)?) * (high - low) + low)
}

/// By the transform of Box and Muller.
fn normal(b: &mut Builder, node: &Node, shape: &[Dim], dtype: DType) -> Result<Formula> {
    let mut draw = |stream| uniform(b, node, shape, working_type(dtype), stream).map(of);
    let (radius, angle) = (((-draw(0)?).log1p() * -2.0).sqrt(), draw(1)? * TAU);
    Ok(radius * angle.cos() * node.float("scale", 1.0)? + node.float("mean", 0.0)?)
}

fn bernoulli(b: &mut Builder, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    let chance = widen(b, x)?;
    let noise = uniform(b, node, &b.shape(x), b.dtype(chance), 0)?;
    of(noise).lt(chance).cast(node.dtype("dtype")?.unwrap_or(b.dtype(x))).build(b)
}

/// Each sample is the number of classes whose running total of weight lies below a uniform draw.
fn multinomial(b: &mut Builder, node: &Node) -> Result<Value> {
    let logits = b.cast(node.input(0)?, DType::F64)?;
    let [batch, classes] = shape_of(b, logits)?;
    let message = "there are no classes to choose from";
    b.require(Condition::AtMost(Dim::ONE, classes.clone()), message)?;
    let weights = (of(logits) - b.reduce(Reduction::Max, logits, &[1], true)?).exp().build(b)?;
    let totals = b.cumsum(weights, 1)?;
    let whole = b.narrow(totals, 1, classes - 1, 1)?;
    let shape = [batch, node.count("sample_size", Some(1))?.into()];
    let draws = (of(uniform(b, node, &shape, DType::F64, 0)?) * whole).build(b)?;
    let passed = b.search_sorted(totals, draws)?;
    b.cast(passed, node.dtype("dtype")?.unwrap_or(DType::I32))
}
