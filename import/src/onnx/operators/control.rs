//! `If`, `Loop` and `Scan`, as native branches and loops.

use tensorkiln_ir::limits::{MAX_SEQUENCE, MAX_TENSOR_BYTES};
use tensorkiln_ir::{DType, Dim, Error, Result, Value, bail, ensure};
use tensorkiln_ops::Builder;

use super::iterate::{self, Pass};
use super::{Operator, nested};
use crate::onnx::convert::Converter;
use crate::onnx::formula::of;
use crate::onnx::node::{Item, Node};
use crate::onnx::{known, proto};

pub(super) const OPERATORS: &[Operator] = &[
    nested("If", branch)
        .note("Branches that differ in rank need a condition that is known at load"),
    nested("Loop", repeat).note("One that carries a sequence is unrolled, and needs a known count"),
    nested("Scan", scan).note("No `sequence_lens` (opset 8)"),
];

fn items(values: impl IntoIterator<Item = Value>) -> Vec<Item> {
    values.into_iter().map(Item::Tensor).collect()
}

fn tensors(items: &[Item]) -> Result<Vec<Value>> {
    items.iter().map(Item::tensor).collect()
}

fn branch<'m>(
    converter: &mut Converter<'m>,
    b: &mut Builder,
    node: &Node<'m>,
) -> Result<Vec<Item>> {
    let (condition, graphs) =
        (node.input(0)?, [node.graph("then_branch")?, node.graph("else_branch")?]);
    let size = known::as_size(b, condition);
    if let Some(holds) = size.as_ref().and_then(Dim::as_const) {
        return converter.graph(b, graphs[usize::from(holds == 0)], Vec::new());
    }
    let bodies = graphs.map(|graph| b.body(|b| tensors(&converter.graph(b, graph, Vec::new())?)));
    if let [Ok(first), Ok(second)] = &bodies
        && let Some((x, y)) =
            first.types().iter().zip(second.types()).find(|(x, y)| x.rank() != y.rank())
    {
        let what = format!("whether the result is {x} or {y}");
        return Err(match (size, known::constant(b, condition)) {
            (Some(size), _) => known::needs_size(b, &what, &size),
            (None, Err(error)) => error,
            (None, Ok(_)) => Error::new(format!("{what} cannot be decided at load")),
        });
    }
    b.branch(condition, bodies).map(items)
}

/// Converts one pass of a loop's body.
fn pass<'m>(
    converter: &mut Converter<'m>,
    b: &mut Builder,
    body: &'m proto::Graph,
    at: &Dim,
    inputs: Vec<Item>,
) -> Result<Vec<Item>> {
    converter.passes.push(at.clone());
    let outputs = converter.graph(b, body, inputs);
    converter.passes.pop();
    outputs
}

fn repeat<'m>(
    converter: &mut Converter<'m>,
    b: &mut Builder,
    node: &Node<'m>,
) -> Result<Vec<Item>> {
    let (body, start) = (node.graph("body")?, node.optional(1)?);
    let initial = node.items.get(2..).unwrap_or_default();
    let Some(stacks) = body.outputs.len().checked_sub(1 + initial.len()) else {
        bail!("the body yields fewer values than the loop carries");
    };
    // Exporters write the greatest integer for a loop that only its condition ends.
    let limit = match node.optional(0)?.map(|count| (count, known::as_size(b, count))) {
        Some((_, Some(count))) => Some(count.maximum(0)),
        Some((count, None)) => Some(
            of(count).clamp(0, MAX_TENSOR_BYTES).build(b).and_then(|n| b.define_size(n, None))?,
        ),
        None => None,
    };
    let limit = limit.filter(|limit| limit.as_const().is_none_or(|limit| limit < MAX_TENSOR_BYTES));
    let mut step = |b: &mut Builder, at: &Dim, carried: Vec<Item>| {
        let counters = items([b.size_value(at, DType::I64)?, b.scalar(DType::Bool, 1.0)?]);
        let mut carried = pass(converter, b, body, at, [counters, carried].concat())?;
        let stacked = tensors(&carried.split_off(1 + initial.len()))?;
        let again = carried.remove(0).tensor()?;
        Ok((start.map(|_| again), carried, stacked))
    };
    let Ok(first) = tensors(initial) else {
        return unroll(b, limit, start, initial.to_vec(), stacks, &mut step);
    };
    let mut native = |b: &mut Builder, at: &Dim, carried: &[Value]| {
        let (again, carried, stacked) = step(b, at, items(carried.iter().copied()))?;
        Ok(Pass { again, carried: tensors(&carried)?, stacked })
    };
    iterate::iterate(b, limit.as_ref(), start, &first, stacks, &mut native).map(items)
}

/// As [`iterate::Step`], where what is carried need not be tensors.
type ItemStep<'a> = &'a mut dyn FnMut(
    &mut Builder,
    &Dim,
    Vec<Item>,
) -> Result<(Option<Value>, Vec<Item>, Vec<Value>)>;

/// A loop that carries a sequence, whose length must be known in every pass.
fn unroll(
    b: &mut Builder,
    limit: Option<Dim>,
    mut again: Option<Value>,
    mut carried: Vec<Item>,
    stacks: usize,
    step: ItemStep,
) -> Result<Vec<Item>> {
    let what = "the number of passes of a loop that carries a sequence";
    let limit = limit.map(|limit| known::fixed(b, what, &limit)).transpose()?;
    let mut columns = vec![Vec::new(); stacks];
    for at in 0..limit.unwrap_or(usize::MAX) {
        if again.map(|again| known::int(b, again)).transpose()? == Some(0) {
            break;
        }
        ensure!(at < MAX_SEQUENCE, "{what} is past the limit of {MAX_SEQUENCE}");
        let stacked;
        (again, carried, stacked) = step(b, &at.into(), carried)?;
        columns.iter_mut().zip(stacked).for_each(|(column, element)| column.push(element));
    }
    for column in columns {
        carried.push(Item::Tensor(b.stack(&column, 0)?));
    }
    Ok(carried)
}

fn scan<'m>(converter: &mut Converter<'m>, b: &mut Builder, node: &Node<'m>) -> Result<Vec<Item>> {
    if node.opset >= 9 {
        return scan_one(converter, b, node, &node.inputs()?).map(items);
    }
    // The first version has a batch axis before all others.
    ensure!(node.optional(0)?.is_none(), "sequence_lens is not supported");
    let (batch, inputs) = (b.size(node.input(1)?, 0)?, tensors(&node.items[1..])?);
    let stacks = node.graph("body")?.outputs.len();
    let mut step = |b: &mut Builder, at: &Dim, _: &[Value]| {
        let own =
            inputs.iter().map(|&x| iterate::element(b, x, 0, at)).collect::<Result<Vec<_>>>()?;
        Ok(Pass { again: None, carried: Vec::new(), stacked: scan_one(converter, b, node, &own)? })
    };
    iterate::counted(b, &batch, &[], stacks, &mut step).map(items)
}

fn scan_one<'m>(
    converter: &mut Converter<'m>,
    b: &mut Builder,
    node: &Node<'m>,
    inputs: &[Value],
) -> Result<Vec<Value>> {
    let (body, scanned) = (node.graph("body")?, node.count("num_scan_inputs", None)?);
    let states = inputs.len().checked_sub(scanned).filter(|&states| states <= body.outputs.len());
    let Some(states) = states else {
        bail!("num_scan_inputs does not fit the inputs and the body")
    };
    let stacks = body.outputs.len() - states;
    let backwards = if node.opset < 9 { "directions" } else { "scan_input_directions" };
    let (axes, backwards) =
        (node.ints_for("scan_input_axes", scanned, 0)?, node.ints_for(backwards, scanned, 0)?);
    let mut sequences = Vec::new();
    for ((&x, axis), backwards) in inputs[states..].iter().zip(axes).zip(backwards) {
        let x = b.move_axis(x, b.axis(x, axis)?, 0)?;
        let x = b.coerce_axis(x, 0, &b.size(*sequences.first().unwrap_or(&x), 0)?)?;
        sequences.push(if backwards != 0 { b.flip(x, 0)? } else { x });
    }
    let mut step = |b: &mut Builder, at: &Dim, carried: &[Value]| {
        let mut inputs = carried.to_vec();
        for &x in &sequences {
            inputs.push(iterate::element(b, x, 0, at)?);
        }
        let mut next = tensors(&pass(converter, b, body, at, items(inputs))?)?;
        let stacked = next.split_off(states);
        // A state keeps its shape, even where that is not seen from its sizes' names.
        for (next, &state) in next.iter_mut().zip(carried) {
            *next = b.coerce(*next, &b.shape(state))?;
        }
        Ok(Pass { again: None, carried: next, stacked })
    };
    let mut results =
        iterate::counted(b, &b.size(sequences[0], 0)?, &inputs[..states], stacks, &mut step)?;
    let axes = node.ints_for("scan_output_axes", stacks, 0)?;
    let backwards = node.ints_for("scan_output_directions", stacks, 0)?;
    for ((stack, axis), backwards) in results[states..].iter_mut().zip(axes).zip(backwards) {
        let x = if backwards != 0 { b.flip(*stack, 0)? } else { *stack };
        *stack = b.move_axis(x, 0, b.axis(x, axis)?)?;
    }
    Ok(results)
}
