//! The last pass: gives each node operands in the form that its kernel or action needs.
//!
//! A constant lives in params, where only kernels reach it. So one that an output, a branch, a
//! loop or the host needs as a buffer is copied into one. And a sort gets integer keys.

use tensorkiln_ir::graph::{Binary, Compare};
use tensorkiln_ir::{DType, Graph, Op, Result, Scalar, Value};

use super::rewriter::{Rewriter, rewrite};

pub fn isolate(graph: &Graph) -> Result<Graph> {
    let mut keyed = rewrite(graph, &|body| Ok(body.clone()), &mut |new, old, operands| {
        let Op::ArgSort { descending } = graph[old].op else { return Ok(None) };
        let keys = sort_keys(new, operands[0], descending)?;
        new.emit(Op::ArgSort { descending: false }, &[keys]).map(Some)
    })?;
    let constant = crate::weights::constants(&keyed);
    let mut buffered = vec![false; constant.len()];
    for node in keyed.nodes() {
        let operands = match node.op {
            Op::If { .. } | Op::While(_) | Op::Call(_) | Op::DefineSize(_) => &node.operands[..],
            Op::UpdateSlice(_) | Op::Scatter(_) => &node.operands[..1],
            _ => &[],
        };
        operands.iter().for_each(|operand| buffered[operand.position()] = true);
    }
    for position in 0..keyed.outputs.len() {
        let value = keyed.outputs[position].value;
        if constant[value.position()] {
            let origin = keyed[value].origin.clone();
            keyed.outputs[position].value = keyed.push(Op::Contiguous, &[value], &origin)?;
        }
    }
    rewrite(&keyed, &isolate, &mut |new, old, operands| {
        let node = &keyed[old];
        let needs_copy = |old: Value| constant[old.position()] && buffered[old.position()];
        let takes_buffers =
            matches!(node.op, Op::UpdateSlice(_) | Op::Scatter(_) | Op::DefineSize(_))
                || node.op.results().is_some();
        if !takes_buffers || !node.operands.iter().any(|&old| needs_copy(old)) {
            return Ok(None);
        }
        let mut operands = operands.to_vec();
        for (operand, _) in
            operands.iter_mut().zip(&node.operands).filter(|(_, old)| needs_copy(**old))
        {
            *operand = new.append(Op::Contiguous, &[*operand])?;
        }
        new.emit(super::rewriter::with_bodies(&node.op, &isolate)?, &operands).map(Some)
    })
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
