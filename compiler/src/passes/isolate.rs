//! The last pass: gives each node operands in the form that its kernel or action needs.
//!
//! A constant lives in params, where only kernels reach it. So one that an output, a branch, a
//! loop or the host needs as a buffer is copied into one. And a sort gets integer keys.

use tensorkiln_ir::graph::{Binary, Compare};
use tensorkiln_ir::{DType, Graph, Op, Result, Scalar, Value};

use super::rewriter::{Rewriter, rewrite, with_bodies};

pub fn isolate(graph: &Graph) -> Result<Graph> {
    let mut isolated = rewrite(graph, &isolate, &mut |new, old, operands| {
        let op = &graph[old].op;
        if let &Op::ArgSort { descending } = op {
            let keys = sort_keys(new, operands[0], descending)?;
            return new.emit(Op::ArgSort { descending: false }, &[keys]).map(Some);
        }
        let buffers = op.buffer_operands(operands);
        if !buffers.iter().any(|&operand| new.is_constant(operand)) {
            return Ok(None);
        }
        let mut operands = operands.to_vec();
        for operand in &mut operands[..buffers.len()] {
            if new.is_constant(*operand) {
                *operand = new.append(Op::Contiguous, &[*operand])?;
            }
        }
        new.emit(with_bodies(op, &isolate)?, &operands).map(Some)
    })?;
    let constant = crate::weights::constants(&isolated);
    for position in 0..isolated.outputs.len() {
        let value = isolated.outputs[position].value;
        if constant[value.position()] {
            let origin = isolated[value].origin.clone();
            isolated.outputs[position].value = isolated.push(Op::Contiguous, &[value], &origin)?;
        }
    }
    Ok(isolated)
}

/// `i64` keys whose rising order is the order asked for.
fn sort_keys(new: &mut Rewriter, x: Value, descending: bool) -> Result<Value> {
    let keys = match new.graph.dtype(x) {
        DType::U64 => {
            let signed = new.emit(Op::Bitcast(DType::I64), &[x])?;
            new.with_number(Binary::Xor, signed, i64::MIN)?
        }
        dtype if dtype.is_float() => {
            // Adding 0 makes the two zeros one key.
            let wide = new.cast(x, DType::F64)?;
            let wide = new.with_number(Binary::Add, wide, 0)?;
            let bits = new.emit(Op::Bitcast(DType::I64), &[wide])?;
            let sign = new.with_number(Binary::Shr, bits, 63)?;
            let flip = new.with_number(Binary::And, sign, i64::MAX)?;
            let ordered = new.emit(Op::Binary(Binary::Xor), &[bits, flip])?;
            let is_nan = new.emit(Op::Compare(Compare::Ne), &[wide, wide])?;
            let last = new.filled(Scalar::highest(DType::I64), &new.shape(x))?;
            new.emit(Op::Select, &[is_nan, last, ordered])?
        }
        _ => new.cast(x, DType::I64)?,
    };
    new.with_number(Binary::Xor, keys, if descending { -1 } else { 0 })
}
