//! Tensors that are not computed from other tensors' elements: constants, ranges and noise.

use std::f64::consts::TAU;

use tensorkiln_ir::graph::{Condition, Reduction};
use tensorkiln_ir::{Array, DType, Dim, Result, Scalar, Value, bail, ensure};
use tensorkiln_ops::Builder;

use super::{Operator, item, one, widen, working_type};
use crate::onnx::formula::{Formula, of};
use crate::onnx::node::{Item, Node, shape_of};
use crate::onnx::{Model, known, proto, tensor};

const SEEDED: &str = "Random: the same numbers on each call";

pub(super) const OPERATORS: &[Operator] = &[
    one("Bernoulli", bernoulli).note(SEEDED),
    item("Constant", constant),
    one("ConstantOfShape", constant_of_shape),
    one("EyeLike", eye_like),
    one("Multinomial", multinomial).note(SEEDED),
    one("RandomNormal", |b, n| random(b, n, None, normal)).note(SEEDED),
    one("RandomNormalLike", |b, n| random(b, n, Some(n.input(0)?), normal)).note(SEEDED),
    one("RandomUniform", |b, n| random(b, n, None, between)).note(SEEDED),
    one("RandomUniformLike", |b, n| random(b, n, Some(n.input(0)?), between)).note(SEEDED),
    one("Range", range),
];

/// An initializer, or the value of a `Constant`.
pub fn stored_tensor(b: &mut Builder, model: &Model, stored: &proto::Tensor) -> Result<Item> {
    let dtype = match stored.data_type {
        21 => DType::U8,
        22 => DType::I8,
        _ => return b.constant(model.array(stored)?).map(Item::Tensor),
    };
    // Two 4-bit integers share a byte, the first in its low half.
    let mut bytes = model.raw(stored, 4)?;
    if bytes.is_empty() {
        let packed = stored.int32_data.iter().map(|&pair| pair as u8).collect::<Vec<_>>();
        bytes = tensorkiln_ir::Bytes::from_vec(packed);
    }
    let shape: Vec<Dim> = tensor::shape(&stored.dims)?.into_iter().map(Dim::from).collect();
    let (count, length) = (Dim::product(&shape), bytes.len());
    ensure!(count.ceil_div(2) == length as i64, "tensor {:?} has the wrong length", stored.name);
    let pairs = b.constant(Array::new(dtype, vec![length, 1], bytes)?)?;
    let shifts = b.constant(Array::vector(vec![4u8, 0]))?;
    let halves = ((of(pairs) << of(shifts).cast(dtype)) >> 4).build(b)?;
    let flat = b.reshape(halves, &[(2 * length).into()])?;
    let flat = b.narrow(flat, 0, 0, count)?;
    b.reshape(flat, &shape).map(Item::Nibbles)
}

fn constant(b: &mut Builder, node: &Node) -> Result<Item> {
    let array = if let Some(stored) = node.attribute("value").and_then(|a| a.tensor.as_ref()) {
        return stored_tensor(b, node.model, stored);
    } else if let Some(sparse) =
        node.attribute("sparse_value").and_then(|a| a.sparse_tensor.as_ref())
    {
        node.model.sparse_array(sparse)?
    } else if let Some(number) = node.optional_float("value_float")? {
        Array::scalar(Scalar::from_f64(DType::F32, number))
    } else if let Some(number) = node.optional_int("value_int")? {
        Array::scalar(Scalar::from_i64(DType::I64, number))
    } else if let Some(numbers) = node.floats("value_floats")? {
        Array::vector(numbers.to_vec())
    } else if let Some(numbers) = node.ints("value_ints")? {
        Array::vector(numbers.to_vec())
    } else {
        bail!("the constant holds no numbers, and strings are not supported");
    };
    b.constant(array).map(Item::Tensor)
}

fn constant_of_shape(b: &mut Builder, node: &Node) -> Result<Value> {
    let value = match node.attribute("value").and_then(|a| a.tensor.as_ref()) {
        Some(stored) => node.model.array(stored)?.reshape(Vec::new())?.get(0),
        None => Scalar::from_f64(DType::F32, 0.0),
    };
    let shape = known::sizes(b, node.input(0)?)?;
    b.full(value, &shape)
}

fn eye_like(b: &mut Builder, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    let shape = shape_of::<2>(b, x)?;
    let (rows, columns) = (b.iota_along(&shape, 0)?, b.iota_along(&shape, 1)?);
    (of(columns) - rows)
        .eq(node.int("k", 0)?)
        .cast(node.dtype("dtype")?.unwrap_or(b.dtype(x)))
        .build(b)
}

fn range(b: &mut Builder, node: &Node) -> Result<Value> {
    let dtype = b.dtype(node.input(0)?);
    let wide = if dtype.is_float() { working_type(dtype) } else { DType::I64 };
    let mut scalar = |at| b.reshape(node.input(at)?, &[]).and_then(|x| b.cast(x, wide));
    let (start, limit, delta) = (scalar(0)?, scalar(1)?, scalar(2)?);
    let distance = of(limit) - start;
    let steps = if dtype.is_float() {
        (distance.cast(DType::F64) / of(delta).cast(DType::F64)).ceil().cast(DType::I64)
    } else {
        let ahead = of(delta).lt(0).select(-distance.clone(), distance);
        (ahead.max(0) + of(delta).abs() - 1) / of(delta).abs()
    };
    // The count is made negative, and so a fault, by a step of 0.
    let count = of(delta).eq(0).select(-1, steps.max(0)).build(b)?;
    let count = known::size(b, count, None).map_err(|_| b.error("a range's step cannot be 0"))?;
    let mut values = of(b.iota(&count)?).cast(wide);
    let is = |x, number| b.as_uniform(x).is_some_and(|own| own.to_f64() == number);
    values = if is(delta, 1.0) { values } else { values * delta };
    values = if is(start, 0.0) { values } else { values + start };
    values.cast(dtype).build(b)
}

/// The finalizer of SplitMix64, which turns a counter into independent bits.
fn mixed(b: &mut Builder, counter: Formula) -> Result<Value> {
    let mut bits = (counter * 0x9E37_79B9_7F4A_7C15_u64 as i64).build(b)?;
    for (shift, factor) in [(30, 0xBF58_476D_1CE4_E5B9_u64), (27, 0x94D0_49BB_1331_11EB)] {
        bits = ((of(bits) ^ (of(bits) >> shift)) * factor as i64).build(b)?;
    }
    (of(bits) ^ (of(bits) >> 31)).build(b)
}

/// Floats in `[0, 1)`. Each is a function of the seed, the node, the pass of each loop around it,
/// `stream` and its own position, so the result does not depend on threads or on fusion.
pub(super) fn uniform(
    b: &mut Builder,
    node: &Node,
    shape: &[Dim],
    dtype: DType,
    stream: i64,
) -> Result<Value> {
    let own_seed =
        node.attribute("seed").map(|a| a.float.map_or(a.int.unwrap_or(0), |f| f.to_bits().into()));
    let seeds = own_seed.map_or([node.options.seed as i64, node.serial as i64], |seed| [seed, 0]);
    let mut key = b.scalar(DType::U64, 1.0)?;
    for part in seeds.into_iter().chain([stream]).map(Dim::from).chain(node.passes.clone()) {
        key = mixed(b, of(key) + part)?;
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
    b.require(Condition::AtMost(Dim::ONE, classes), "there are no classes to choose from")?;
    let weights = b.softmax(logits, 1)?;
    let totals = b.cumsum(weights, 1)?;
    let totals = b.unsqueeze(totals, 1)?;
    let whole = b.reduce(Reduction::Max, totals, &[2], true)?;
    let shape = [batch, node.count("sample_size", Some(1))?.into(), Dim::ONE];
    let draws = of(uniform(b, node, &shape, DType::F64, 0)?) * whole;
    let passed = of(totals).le(draws).cast(node.dtype("dtype")?.unwrap_or(DType::I32)).build(b)?;
    b.sum(passed, &[2], false)
}
