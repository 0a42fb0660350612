//! The operators on sequences and optionals. An optional exists only at import.

use tensorkiln_ir::graph::Condition;
use tensorkiln_ir::{DType, Dim, Result, Value, bail, ensure};
use tensorkiln_ops::iterate::{Loop, Pass};
use tensorkiln_ops::{Builder, known, of};

use super::slicing::pieces;
use crate::onnx::convert::Converter;
use crate::onnx::convert::carry::{carry, learning};
use crate::onnx::convert::node::{Item, Node, tensors};
use crate::onnx::convert::operator::{Operator, item, nested, one};
use crate::onnx::convert::sequence::{LISTED_PIECES, Sequence, Split};

pub(super) const OPERATORS: &[Operator] = &[
    one("ConcatFromSequence", |b, n| {
        sequence(n.item(0))?.concat(b, n.required_int("axis")?, n.flag("new_axis", false)?)
    }),
    // What is empty takes its type from whatever is put in.
    item("Optional", |_, n| Ok(n.item(0).clone())).ignoring(&["type"]),
    item("OptionalGetElement", optional_element),
    one("OptionalHasElement", |b, n| {
        b.scalar(DType::Bool, (!matches!(n.item(0), Item::Absent)).into())
    }),
    one("SequenceAt", at),
    item("SequenceConstruct", |_, n| Ok(Item::Sequence(n.inputs()?.into()))),
    item("SequenceEmpty", |_, _| Ok(Item::Sequence(Vec::new().into()))).ignoring(&["dtype"]),
    item("SequenceErase", erase),
    item("SequenceInsert", insert),
    one("SequenceLength", |b, n| b.size_value(&sequence(n.item(0))?.length(), DType::I64)),
    nested("SequenceMap", map),
    item("SplitToSequence", |b, n| split(b, n).map(Item::Sequence)),
];

fn sequence(item: &Item) -> Result<&Sequence> {
    let Item::Sequence(sequence) = item else { bail!("input 0 must be a sequence") };
    Ok(sequence)
}

fn optional_element(b: &mut Builder, node: &Node) -> Result<Item> {
    match node.item(0) {
        Item::Absent => Err(b.error("the optional is empty")),
        item => Ok(item.clone()),
    }
}

/// The place that an input names in a sequence of `length`; by default `last`, the greatest.
fn position(b: &mut Builder, given: Option<Value>, length: &Dim, last: Dim) -> Result<Dim> {
    let message = "the position is outside the sequence";
    let Some(given) = given else {
        return b.require(Condition::AtMost(Dim::ZERO, last.clone()), message).map(|()| last);
    };
    let given = b.reshape(given, &[]).and_then(|given| b.as_indices(given))?;
    let place = of(given).lt(0).select(of(given) + length, given).build(b)?;
    let (place, message) = match (known::as_size(b, place), known::as_size(b, given)) {
        (Some(place), Some(given)) if !given.is_late() && !length.is_late() => {
            (place, format!("a sequence of {length} has no position {given}"))
        }
        (Some(place), _) => (place, message.to_owned()),
        (None, _) => {
            let place = of(place).lt(0).select(&last + 1, place).build(b)?;
            (b.define_size(place, None)?, message.to_owned())
        }
    };
    b.require(Condition::AtMost(Dim::ZERO, place.clone()), &message)?;
    b.require(Condition::AtMost(place.clone(), last), &message)?;
    Ok(place)
}

fn at(b: &mut Builder, node: &Node) -> Result<Value> {
    let all = sequence(node.item(0))?;
    let place = position(b, Some(node.input(1)?), &all.length(), all.length() - 1)?;
    all.at(b, &place)
}

fn erase(b: &mut Builder, node: &Node) -> Result<Item> {
    let all = sequence(node.item(0))?;
    let place = position(b, node.optional(1)?, &all.length(), all.length() - 1)?;
    all.erase(b, &place).map(Item::Sequence)
}

fn insert(b: &mut Builder, node: &Node) -> Result<Item> {
    let all = sequence(node.item(0))?;
    let place = position(b, node.optional(2)?, &all.length(), all.length())?;
    all.insert(b, &place, node.input(1)?).map(Item::Sequence)
}

fn split(b: &mut Builder, node: &Node) -> Result<Sequence> {
    let (x, keeps_axis) = (node.input(0)?, node.flag("keepdims", true)?);
    let axis = node.axis(b, x, 0)?;
    let split = match node.optional(1)? {
        None if keeps_axis => Split::even(b, x, axis, Dim::ONE)?,
        None => Split::rows(b, x, axis)?,
        Some(each) if b.rank(each) == 0 => {
            let each = known::size(b, each, None)?;
            if keeps_axis {
                Split::even(b, x, axis, each)?
            } else {
                // As in ONNX Runtime, which PyTorch's `unbind` relies on.
                let message = "without keepdims, each piece must have the size 1";
                b.require(Condition::Equal(each, Dim::ONE), message)?;
                Split::rows(b, x, axis)?
            }
        }
        Some(sizes) if matches!(b.ty(sizes).count().as_usize(), Some(..=LISTED_PIECES)) => {
            let sizes = known::sizes(b, sizes)?;
            return Ok(pieces(b, x, axis, &sizes)?.into());
        }
        Some(sizes) => Split::listed(b, x, axis, sizes)?,
    };
    Ok(Sequence::Split(split.into()))
}

fn map<'m>(converter: &mut Converter<'m>, b: &mut Builder, node: &Node<'m>) -> Result<Vec<Item>> {
    let (body, first) = (node.graph("body")?, sequence(node.item(0))?);
    let length = first.length();
    for other in node.items.read_all().iter().filter_map(|item| sequence(item).ok()) {
        let same = Condition::Equal(other.length(), length.clone());
        b.require(same, "the sequences differ in length")?;
    }
    let mut step = |converter: &mut Converter<'m>, b: &mut Builder, at: &Dim, made: Vec<Item>| {
        let own = node.items.read_all().iter().map(|item| match item {
            Item::Sequence(all) => all.at(b, at).map(Item::Tensor),
            shared => Ok(shared.clone()),
        });
        let inputs = own.collect::<Result<_>>()?;
        let outputs = tensors(&converter.pass(b, body, at, inputs)?)?;
        ensure!(outputs.len() == made.len(), "the body's outputs changed in number");
        let longer = made.iter().zip(outputs).map(|(all, x)| {
            let all = sequence(all)?;
            all.insert(b, &all.length(), x).map(Item::Sequence)
        });
        longer.collect::<Result<_>>().map(Pass::carrying)
    };
    let empty = vec![Item::Sequence(Vec::new().into()); body.outputs.len()];
    // Inside a loop nothing is unrolled that need not be, or the work would multiply with the depth.
    let is_short = converter.passes.is_empty() && length.is_at_most(LISTED_PIECES);
    match length.as_usize() {
        _ if length.is_at_most(0) => Ok(empty),
        Some(count) if is_short || first.element(b).is_err() => {
            (0..count).try_fold(empty, |made, at| Ok(step(converter, b, &at.into(), made)?.carried))
        }
        _ => learning(converter, b, |converter, b, lesson| {
            let looping = Loop { limit: Some(&length), start: None, stated: &[] };
            carry(converter, b, lesson, looping, &empty, &mut step)
        }),
    }
}
