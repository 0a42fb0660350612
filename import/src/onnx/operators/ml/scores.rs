//! From a model's raw scores to its outputs: the transform, and the label.

use std::f64::consts::{PI, SQRT_2};

use tensorkiln_ir::graph::Reduction;
use tensorkiln_ir::{Array, DType, Label, Result, Value, ensure};
use tensorkiln_ops::{Builder, of};

use crate::onnx::convert::node::{Item, Node, Text};
use crate::onnx::convert::text;

/// By the numbers that `TreeEnsemble` gives them.
pub const TRANSFORMS: [&str; 5] = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"];

pub fn transform_of(node: &Node) -> Result<&'static str> {
    node.choice("post_transform", &TRANSFORMS)
}

/// One of [`TRANSFORMS`] of each row of `scores`.
pub fn transform(b: &mut Builder, name: &str, scores: Value) -> Result<Value> {
    let x = of(scores);
    match name {
        "SOFTMAX" => b.softmax(scores, 1),
        "LOGISTIC" => x.sigmoid().build(b),
        "SOFTMAX_ZERO" => {
            let is_zero = x.abs().le(1e-7);
            let masked = is_zero.select(f64::NEG_INFINITY, &x).build(b)?;
            is_zero.select(0.0, b.softmax(masked, 1)?).build(b)
        }
        // Winitzki's inverse of the error function, by which ONNX's reference defines it.
        "PROBIT" => {
            let (centred, a) = (x * 2.0 - 1.0, 0.147);
            let log = ((of(1.0) - &centred) * (of(1.0) + &centred)).log();
            let half = &log * 0.5 + 2.0 / (PI * a);
            let size = ((half.square() - log / a).sqrt() - half).max(0.0).sqrt() * SQRT_2;
            let size = centred.abs().eq(1.0).select(f64::INFINITY, size);
            centred.lt(0.0).select(-size.clone(), size).build(b)
        }
        _ => Ok(scores),
    }
}

/// The scores of two classes, from the column of the second's: they add up to `total`.
pub fn both_sides(b: &mut Builder, second: Value, total: f64) -> Result<Value> {
    let (first, class) =
        (if total == 0.0 { -of(second) } else { of(total) - second }, b.iota(&2.into())?);
    of(class).eq(0).select(first, second).build(b)
}

/// The classes of a classifier, or the keys of a `ZipMap`.
pub fn labels(node: &Node) -> Result<Vec<Label>> {
    let lists = [node.ints("classlabels_int64s")?, node.ints("classlabels_ints")?];
    let (integers, texts) =
        (lists.into_iter().flatten().flatten(), node.texts("classlabels_strings")?);
    let integers = Vec::from_iter(integers.copied().map(Label::Integer));
    ensure!(
        integers.is_empty() != texts.is_empty(),
        "the class labels must be given once, as integers or as strings"
    );
    Ok(integers.into_iter().chain(texts.into_iter().map(|text| Label::Text(text.into()))).collect())
}

/// The label of the first class that is highest in each row of `ranking`, and the `f32` scores.
pub fn classified(
    b: &mut Builder,
    node: &Node,
    labels: &[Label],
    ranking: Value,
    scores: Value,
) -> Result<Vec<Item>> {
    let code = |label: &Label| match label {
        Label::Integer(number) => Ok(*number),
        Label::Text(own) => Ok(text::codes(node.model, &[own])?[0]),
    };
    let codes = labels.iter().map(code).collect::<Result<Vec<_>>>()?;
    let mut best = b.unchecked_arg_extreme(Reduction::Max, ranking, 1, false, false)?;
    if !codes.iter().copied().eq(0..codes.len() as i64) {
        let table = b.constant(Array::vector(codes))?;
        best = b.gather(table, &[best])?;
    }
    let label = match labels[0] {
        Label::Integer(_) => best.into(),
        Label::Text(_) => Item::Text(Text { codes: best, is_open: false }),
    };
    Ok(vec![label, b.cast(scores, DType::F32)?.into()])
}
