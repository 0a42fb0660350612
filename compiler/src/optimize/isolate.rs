//! The last pass: gives each node operands in the form that its kernel or action needs.
//!
//! A constant lives in params, where only kernels reach it. So one that an output, a branch, a
//! loop or the host needs as a buffer is copied into one.

use tensorkiln_ir::{Graph, Result};

use crate::rewrite::{Materialize, constants, rewrite, with_bodies};

/// `graph` as fusion takes it.
pub fn isolate(graph: &Graph) -> Result<Graph> {
    let mut isolated = rewrite(graph, &isolate, &mut |new, old, operands| {
        let op = &graph[old].op;
        let buffers = op.buffer_operands(operands);
        if !buffers.iter().any(|&operand| new.is_constant(operand)) {
            return Ok(None);
        }
        let mut operands = operands.to_vec();
        for operand in &mut operands[..buffers.len()] {
            if new.is_constant(*operand) {
                *operand = new.append(Materialize::op(&new.graph[*operand].ty), &[*operand])?;
            }
        }
        new.emit(with_bodies(op, &isolate)?, &operands).map(Some)
    })?;
    let constant = constants(&isolated);
    for position in 0..isolated.outputs.len() {
        let value = isolated.outputs[position].value;
        if constant[value.position()] {
            let (copy, origin) =
                (Materialize::op(&isolated[value].ty), isolated[value].origin.clone());
            isolated.outputs[position].value = isolated.push(copy, &[value], &origin)?;
        }
    }
    Ok(isolated)
}
