//! The operators that prepare columns of numbers, and those between tensors and maps.

use std::rc::Rc;

use rustc_hash::FxHashMap;
use tensorkiln_ir::graph::{Condition, Reduction};
use tensorkiln_ir::{Array, DType, Dim, Error, Result, Value, bail, ensure};
use tensorkiln_ops::{Builder, of};

use super::scores::labels;
use super::{as_reals, rows};
use crate::onnx::convert::node::{Item, Node, Text};
use crate::onnx::convert::operator::{Operator, item, one};
use crate::onnx::file::legend::keys;

pub const OPERATORS: &[Operator] = &[
    one("ArrayFeatureExtractor", extract),
    one("Binarizer", binarize),
    item("CastMap", cast_map)
        .ignoring(&["map_form", "max_map"])
        .note("The map is a row of values. No number becomes a string, or the reverse"),
    item("DictVectorizer", vectorize)
        .ignoring(&["int64_vocabulary", "string_vocabulary"])
        .note("The map is a row of values, with labels"),
    one("FeatureVectorizer", join),
    one("Imputer", impute),
    one("Normalizer", normalize)
        .note("`MAX` divides by the greatest magnitude, as scikit-learn does"),
    one("Scaler", scale),
    item("ZipMap", zip).note("The result is its tensor, with labels"),
];

fn extract(b: &mut Builder, node: &Node) -> Result<Value> {
    let (x, indices) = (b.with_rank(node.input(0)?, 2)?, node.input(1)?);
    let (axis, flat) = (b.rank(x) - 1, b.reshape(indices, &[b.ty(indices).count()])?);
    let known = b.graph().constant(indices).and_then(|known| known.to_vec::<i64>().ok());
    // A run of columns is a view.
    match known.as_deref() {
        Some(run @ &[first @ 0..=0x7fff_ffff, ..])
            if run.iter().zip(first..).all(|(&a, b)| a == b) =>
        {
            b.narrow(x, axis, first, run.len())
        }
        _ => b.take(x, flat, axis),
    }
}

fn binarize(b: &mut Builder, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    let exact = b.cast(x, if b.dtype(x) == DType::F32 { DType::F32 } else { DType::F64 })?;
    of(exact).gt(node.float("threshold", 0.0)?).cast(b.dtype(x)).build(b)
}

/// One of `numbers` for each column of `x`, or one for all.
fn for_columns(b: &mut Builder, name: &str, numbers: Array, x: Value) -> Result<Value> {
    let (count, columns) = (numbers.len(), b.shape(x).pop().unwrap_or(Dim::ONE));
    if count != 1 {
        let message = format!("{name} has {count} values, but a row has {columns}");
        b.require(Condition::Equal(count.into(), columns), message)?;
    }
    let numbers = b.constant(if count == 1 { numbers.reshape(Vec::new())? } else { numbers })?;
    b.cast(numbers, b.dtype(x))
}

fn scale(b: &mut Builder, node: &Node) -> Result<Value> {
    let x = as_reals(b, node.input(0)?)?;
    let mut numbers = |name, default| {
        let listed = node.floats(name)?.filter(|listed| !listed.is_empty());
        for_columns(b, name, Array::vector(listed.map_or(vec![default], <[_]>::to_vec)), x)
    };
    ((of(x) - numbers("offset", 0.0)?) * numbers("scale", 1.0)?).cast(DType::F32).build(b)
}

fn impute(b: &mut Builder, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    let floats = node.floats("imputed_value_floats")?.unwrap_or_default();
    let integers = node.ints("imputed_value_int64s")?.unwrap_or_default();
    let (float, integer) =
        (node.float("replaced_value_float", 0.0)?, node.int("replaced_value_int64", 0)?);
    let (fill, is_missing) = if !b.dtype(x).is_float() {
        (Array::vector(integers.to_vec()), of(x).cast(DType::I64).eq(integer))
    } else {
        (Array::vector(floats.to_vec()), if float.is_nan() { of(x).ne(x) } else { of(x).eq(float) })
    };
    ensure!(!fill.is_empty(), "there is no imputed value for {}", b.dtype(x));
    is_missing.select(for_columns(b, "the list of imputed values", fill, x)?, x).build(b)
}

fn normalize(b: &mut Builder, node: &Node) -> Result<Value> {
    let x = as_reals(b, node.input(0)?)?;
    let (norm, axis) = (node.choice("norm", &["MAX", "L1", "L2"])?, b.axis(x, -1)?);
    let terms = if norm == "L2" { b.square(x)? } else { of(x).abs().build(b)? };
    let total = of(b.reduce(
        if norm == "MAX" { Reduction::Max } else { Reduction::Sum },
        terms,
        &[axis],
        true,
    )?);
    let divisor = if norm == "L2" { total.sqrt() } else { total };
    (of(x) / divisor.eq(0.0).select(1.0, &divisor)).cast(DType::F32).build(b)
}

/// Each input is cut or padded to its stated number of columns.
fn join(b: &mut Builder, node: &Node) -> Result<Value> {
    let inputs = node.inputs()?;
    let widths = node.required_ints("inputdimensions")?;
    ensure!(
        widths.len() == inputs.len() && widths.iter().all(|&width| width >= 0),
        "inputdimensions must have a size for each input"
    );
    let mut parts = Vec::new();
    for (x, &width) in inputs.into_iter().zip(widths) {
        let x = b.with_rank(x, 2).and_then(|x| b.cast(x, DType::F32))?;
        let (shape, width) = (b.shape(x), Dim::from(width));
        let columns = Dim::product(&shape[1..]);
        let x = b.reshape(x, &[shape[0].clone(), columns.clone()])?;
        let x = b.narrow(x, 1, 0, columns.minimum(&width))?;
        let x = b.pad(x, 1, &Dim::ZERO, &(&width - columns).maximum(0), 0)?;
        parts.push(b.coerce_axis(x, 1, &width)?);
    }
    b.concat(&parts, 1)
}

fn zip(b: &mut Builder, node: &Node) -> Result<Item> {
    let (labels, x) = (labels(node)?, rows(b, node)?);
    let (count, columns) = (Dim::from(labels.len()), b.size(x, 1)?);
    ensure!(!columns.differs_from(&count), "there are {count} labels for rows of {columns} values");
    Ok(Item::Maps(Rc::new(b.coerce_axis(x, 1, &count)?.into()), labels.into()))
}

/// The map's value for each of the node's keys.
fn vectorize(b: &mut Builder, node: &Node) -> Result<Item> {
    let (values, labels, keys) = match (node.item(0), keys(node.stored)?) {
        (Item::Maps(values, labels), Some(keys)) => (&**values, labels, keys),
        (values @ (Item::Tensor(_) | Item::Text(_)), None) => return Ok(values.clone()),
        _ => bail!("input 0 must be a map, whose readers all list their keys"),
    };
    if labels[..] == keys[..] {
        return Ok(values.clone());
    }
    let columns = FxHashMap::from_iter(labels.iter().zip(0i64..));
    let column = |key| {
        columns.get(key).copied().ok_or_else(|| Error::new(format!("the map has no key {key}")))
    };
    let columns = b.constant(Array::vector(keys.iter().map(column).collect::<Result<_>>()?))?;
    Ok(match *values {
        Item::Text(text) => Item::Text(Text { codes: b.take(text.codes, columns, 1)?, ..text }),
        _ => b.take(values.tensor()?, columns, 1)?.into(),
    })
}

fn cast_map(b: &mut Builder, node: &Node) -> Result<Item> {
    match (vectorize(b, node)?, node.choice("cast_to", &["TO_FLOAT", "TO_INT64", "TO_STRING"])?) {
        (text @ Item::Text(_), "TO_STRING") => Ok(text),
        (_, "TO_STRING") => bail!(Unsupported, "writing numbers as strings is not supported"),
        (values, to) => Ok(b
            .cast(values.tensor()?, if to == "TO_FLOAT" { DType::F32 } else { DType::I64 })?
            .into()),
    }
}
