//! Strings as codes. An operator that only moves elements needs no telling: it gets the codes.

use std::ops::Range;
use std::rc::Rc;

use tensorkiln_ir::{Array, Meaning, Result, Value, Vocabulary, ensure};
use tensorkiln_ops::Builder;

use super::node::{Item, Node, Text};
use crate::onnx::file::{Model, tensor};

/// The codes of texts that the file holds.
pub fn codes(model: &Model, texts: &[&str]) -> Result<Vec<i64>> {
    let codes = Vec::from_iter(texts.iter().map(|text| model.vocabulary().code(text)));
    let are_known = !codes.contains(&Vocabulary::UNKNOWN);
    ensure!(are_known, Unsupported, "strings that a function's call passes in are not supported");
    Ok(codes)
}

pub fn constant(b: &mut Builder, model: &Model, texts: &[&str], shape: &[usize]) -> Result<Item> {
    let codes = b.constant(Array::from_vec(codes(model, texts)?, shape)?)?;
    Ok(Item::Text(Text { codes, is_open: false }))
}

/// What an input stands for.
pub fn from_edge(value: Value, meaning: &Meaning) -> Item {
    let item = if meaning.is_text {
        Item::Text(Text { codes: value, is_open: true })
    } else {
        value.into()
    };
    match &meaning.labels {
        Some(labels) => Item::Maps(Rc::new(item), labels[..].into()),
        None => item,
    }
}

/// An output, and what it stands for.
pub fn to_edge(item: &Item) -> Result<(Value, Meaning)> {
    match item {
        Item::Text(Text { codes, is_open }) => {
            ensure!(!is_open, Unsupported, "strings that come from an input cannot be an output");
            Ok((*codes, Meaning { is_text: true, labels: None }))
        }
        Item::Maps(values, labels) => {
            let (values, meaning) = to_edge(values)?;
            Ok((values, Meaning { labels: Some(labels.to_vec()), ..meaning }))
        }
        _ => Ok((item.tensor()?, Meaning::default())),
    }
}

/// The inputs that may be strings, and whether the results then are.
fn moved_inputs(node: &Node) -> Result<Option<(Range<usize>, bool)>> {
    Ok(Some(match &*node.stored.op_type {
        "ArrayFeatureExtractor"
        | "Compress"
        | "Expand"
        | "Flatten"
        | "Gather"
        | "GatherElements"
        | "GatherND"
        | "Reshape"
        | "Slice"
        | "Split"
        | "Squeeze"
        | "Tile"
        | "Transpose"
        | "Unsqueeze" => (0..1, true),
        "Cast" if node.int("to", 0)? == i64::from(tensor::TEXT) => (0..1, true),
        "Concat" => (0..node.items.len(), true),
        "Where" => (1..3, true),
        "Equal" => (0..2, false),
        "Shape" | "Size" => (0..1, false),
        _ => return Ok(None),
    }))
}

/// The results of `convert`, which gets codes in the place of any strings that it only moves.
pub fn with_codes<'m>(
    node: &mut Node<'m>,
    convert: impl FnOnce(&Node<'m>) -> Result<Vec<Item>>,
) -> Result<Vec<Item>> {
    let has_text = node.items.unread().any(|(_, item)| matches!(item, Item::Text(_)));
    let moved = if has_text { moved_inputs(node)? } else { None };
    let Some((moved, gives_text)) = moved else { return convert(node) };
    let (mut items, mut open) = (node.items.read_all().to_vec(), 0);
    for item in items.iter_mut().take(moved.end).skip(moved.start) {
        let Item::Text(text) = *item else {
            return Err(tensorkiln_ir::Error::new("strings are mixed with numbers"));
        };
        (*item, open) = (text.codes.into(), open + usize::from(text.is_open));
    }
    // Two texts with no code may differ.
    ensure!(gives_text || open < 2, Unsupported, "comparing two inputs' strings is not supported");
    node.items = items.into_iter().collect();
    let results = match &*node.stored.op_type {
        "Cast" => vec![node.item(0).clone()],
        _ => convert(node)?,
    };
    let wrap = |item: Item| match gives_text {
        true => Ok(Item::Text(Text { codes: item.tensor()?, is_open: open > 0 })),
        false => Ok(item),
    };
    results.into_iter().map(wrap).collect()
}
