//! `Scan`, as a native loop.

use tensorkiln_ir::{Dim, Result, Value, bail, ensure};
use tensorkiln_ops::iterate::Pass;
use tensorkiln_ops::{Builder, iterate};

use super::hidden::hiding_empty_axes;
use crate::onnx::convert::Converter;
use crate::onnx::convert::node::{Item, Node, items, tensors};
use crate::onnx::convert::operator::{Operator, nested};

pub(super) const OPERATORS: &[Operator] =
    &[nested("Scan", scan).note("No `sequence_lens` (opset 8)")];

fn scan<'m>(converter: &mut Converter<'m>, b: &mut Builder, node: &Node<'m>) -> Result<Vec<Item>> {
    if node.opset >= 9 {
        return scan_one(converter, b, node, &node.inputs()?).map(items);
    }
    // The first version has a batch axis before all others.
    ensure!(node.optional(0)?.is_none(), Unsupported, "sequence_lens is not supported");
    let (batch, inputs) = (b.size(node.input(1)?, 0)?, tensors(&node.items.read_all()[1..])?);
    let mut step = |b: &mut Builder, at: &Dim, _: &[Value]| {
        let own =
            inputs.iter().map(|&x| iterate::element(b, x, 0, at)).collect::<Result<Vec<_>>>()?;
        Ok(Pass { again: None, carried: Vec::new(), stacked: scan_one(converter, b, node, &own)? })
    };
    iterate::counted(b, &batch, &[], &mut step).map(items)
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
    let length = b.size(sequences[0], 0)?;
    let mut step = |b: &mut Builder, at: &Dim, carried: &[Value]| {
        let mut inputs = carried.to_vec();
        for &x in &sequences {
            inputs.push(iterate::element(b, x, 0, at)?);
        }
        let pass = |converter: &mut Converter<'m>, b: &mut Builder, inputs| {
            converter.pass(b, body, at, inputs)
        };
        let mut next = tensors(&match length.is_at_most(0) {
            true => hiding_empty_axes(converter, b, node.stored, items(inputs), pass)?,
            false => pass(converter, b, items(inputs))?,
        })?;
        let stacked = next.split_off(states);
        // A state keeps its shape, even where that is not seen from its sizes' names.
        for (next, &state) in next.iter_mut().zip(carried) {
            *next = b.coerce(*next, &b.shape(state))?;
        }
        Ok(Pass { again: None, carried: next, stacked })
    };
    let mut results = iterate::counted(b, &length, &inputs[..states], &mut step)?;
    let axes = node.ints_for("scan_output_axes", stacks, 0)?;
    let backwards = node.ints_for("scan_output_directions", stacks, 0)?;
    for ((stack, axis), backwards) in results[states..].iter_mut().zip(axes).zip(backwards) {
        let x = if backwards != 0 { b.flip(*stack, 0)? } else { *stack };
        *stack = b.move_axis(x, 0, b.axis(x, axis)?)?;
    }
    Ok(results)
}
