//! Sequences of a known length, and optionals. Both exist only at import, as lists of tensors.

use tensorkiln_ir::limits::MAX_SEQUENCE;
use tensorkiln_ir::{DType, Dim, Result, Value, bail, ensure};
use tensorkiln_ops::Builder;

use super::slicing::pieces;
use super::{Operator, item, nested, one};
use crate::onnx::convert::Converter;
use crate::onnx::known;
use crate::onnx::node::{Item, Node, distinct_axes};

const KNOWN_POSITION: &str = "`position` must be known at load";

pub(super) const OPERATORS: &[Operator] = &[
    one("ConcatFromSequence", concat),
    item("Optional", |_, n| Ok(n.item(0).clone())),
    item("OptionalGetElement", optional_element),
    one("OptionalHasElement", |b, n| {
        b.scalar(DType::Bool, (!matches!(n.item(0), Item::Absent)).into())
    }),
    one("SequenceAt", at).note("`position` must be known at load, unless all shapes are equal"),
    item("SequenceConstruct", |_, n| sequence(n.inputs()?)),
    item("SequenceEmpty", |_, _| sequence(Vec::new())),
    item("SequenceErase", erase).note(KNOWN_POSITION),
    item("SequenceInsert", insert).note(KNOWN_POSITION),
    one("SequenceLength", |b, n| b.size_value(&elements(n)?.len().into(), DType::I64)),
    nested("SequenceMap", map),
    item("SplitToSequence", split).note("The number of pieces must be known at load"),
];

fn sequence(elements: Vec<Value>) -> Result<Item> {
    ensure!(elements.len() <= MAX_SEQUENCE, "a sequence is past the limit of {MAX_SEQUENCE}");
    Ok(Item::Sequence(elements.into()))
}

fn elements(node: &Node) -> Result<Vec<Value>> {
    let Item::Sequence(elements) = node.item(0) else { bail!("input 0 must be a sequence") };
    Ok(elements.to_vec())
}

fn optional_element(_: &mut Builder, node: &Node) -> Result<Item> {
    ensure!(!matches!(node.item(0), Item::Absent), "the optional is empty");
    Ok(node.item(0).clone())
}

/// The place that an input names in a sequence of `length`; by default `last`, the greatest.
fn position(b: &Builder, place: Option<Value>, length: usize, last: i64) -> Result<usize> {
    let given = place.map_or(Ok(last), |place| known::int(b, place))?;
    let place = if given < 0 { given + length as i64 } else { given };
    ensure!((0..=last).contains(&place), "a sequence of {length} has no position {given}");
    Ok(place as usize)
}

fn at(b: &mut Builder, node: &Node) -> Result<Value> {
    let (elements, place) = (elements(node)?, node.input(1)?);
    let alike = !elements.is_empty() && elements.iter().all(|&x| b.ty(x) == b.ty(elements[0]));
    if alike && b.as_small_constant(place).is_none() {
        let (stack, place) = (b.stack(&elements, 0)?, b.reshape(place, &[])?);
        return b.gather(stack, &[place]);
    }
    Ok(elements[position(b, Some(place), elements.len(), elements.len() as i64 - 1)?])
}

fn erase(b: &mut Builder, node: &Node) -> Result<Item> {
    let mut elements = elements(node)?;
    elements.remove(position(b, node.optional(1)?, elements.len(), elements.len() as i64 - 1)?);
    sequence(elements)
}

fn insert(b: &mut Builder, node: &Node) -> Result<Item> {
    let mut elements = elements(node)?;
    let place = position(b, node.optional(2)?, elements.len(), elements.len() as i64)?;
    elements.insert(place, node.input(1)?);
    sequence(elements)
}

fn concat(b: &mut Builder, node: &Node) -> Result<Value> {
    let (elements, new_axis) = (elements(node)?, node.flag("new_axis", false)?);
    let Some(&first) = elements.first() else { bail!("the sequence is empty") };
    let axis =
        distinct_axes(&[node.required_int("axis")?], b.rank(first) + usize::from(new_axis))?[0];
    if new_axis { b.stack(&elements, axis) } else { b.concat(&elements, axis) }
}

fn split(b: &mut Builder, node: &Node) -> Result<Item> {
    let (x, split) = (node.input(0)?, node.optional(1)?);
    let axis = node.axis(b, x, 0)?;
    let extent = b.size(x, axis)?;
    let sizes = match split {
        Some(sizes) if b.rank(sizes) > 0 => known::sizes(b, sizes)?,
        _ => {
            let each = split.map_or(Ok(1), |size| known::int(b, size))?;
            ensure!(each > 0, "a piece cannot have the size {each}");
            let count = known::fixed(b, "the length of a sequence", &extent.ceil_div(each))?;
            (0..count).map(|at| (&extent - Dim::from(at) * each).minimum(each)).collect()
        }
    };
    let mut pieces = pieces(b, x, axis, &sizes)?;
    if split.is_none() && !node.flag("keepdims", true)? {
        pieces = pieces.into_iter().map(|piece| b.squeeze(piece, axis)).collect::<Result<_>>()?;
    }
    sequence(pieces)
}

fn map<'m>(converter: &mut Converter<'m>, b: &mut Builder, node: &Node<'m>) -> Result<Vec<Item>> {
    let (body, length) = (node.graph("body")?, elements(node)?.len());
    let mut columns = vec![Vec::new(); body.outputs.len()];
    for at in 0..length {
        let own = node.items.iter().map(|item| match item {
            Item::Sequence(all) if all.len() == length => Ok(Item::Tensor(all[at])),
            Item::Sequence(_) => bail!("the sequences differ in length"),
            shared => Ok(shared.clone()),
        });
        let outputs = converter.graph(b, body, own.collect::<Result<_>>()?)?;
        for (column, output) in columns.iter_mut().zip(outputs) {
            column.push(output.tensor()?);
        }
    }
    columns.into_iter().map(sequence).collect()
}
