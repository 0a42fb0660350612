//! Tensors that are not computed from other tensors' elements: constants and ranges.

use tensorkiln_ir::{Array, DType, Result, Scalar, Value, bail};
use tensorkiln_ops::{Builder, known, of};

use super::working_type;
use crate::onnx::convert::node::{Item, Node, shape_of};
use crate::onnx::convert::operator::{Operator, item, one};
use crate::onnx::convert::stored::stored_tensor;
use crate::onnx::convert::text;

pub(super) const OPERATORS: &[Operator] = &[
    item("Constant", constant),
    one("ConstantOfShape", constant_of_shape),
    one("EyeLike", eye_like),
    one("Range", range).ignoring(&["stash_type"]),
];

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
    } else if let Some(one) = node.text("value_string")? {
        return text::constant(b, node.model, &[one], &[]);
    } else if node.attribute("value_strings").is_some() {
        let texts = node.texts("value_strings")?;
        return text::constant(b, node.model, &texts, &[texts.len()]);
    } else {
        bail!("the constant has no value");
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
