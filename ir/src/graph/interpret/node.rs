//! One node, on known operands.

use super::suppress::suppress;
use super::{movement, sums};
use crate::graph::{Op, TensorType};
use crate::{Array, DType, Dim, Error, Result, Scalar, bail, ensure};

/// The result, of type `ty`, of one operation whose sizes are all numbers.
///
/// Inputs, late sizes, control flow and host calls belong to a whole graph, and are refused.
pub fn evaluate(op: &Op, operands: &[&Array], ty: &TensorType) -> Result<Array> {
    let types: Vec<TensorType> = operands.iter().map(|operand| operand.ty()).collect();
    let mut symbolic = None;
    op.map_dims(&mut |dim| {
        symbolic = symbolic.take().or_else(|| dim.as_const().is_none().then(|| dim.clone()));
        dim.clone()
    });
    if let Some(dim) = symbolic {
        bail!("the size {dim} is unknown or too large");
    }
    // With every size a number, the typing rule is also a complete check of bounds.
    let inferred = op.result_type(&types)?;
    ensure!(inferred == *ty, "the result is {inferred}, not {ty}");
    let shape: Vec<usize> = ty.shape.iter().map(size).collect();
    match op {
        Op::Constant(array) => return Ok(array.clone()),
        Op::Reshape(_) => return operands[0].reshape(shape),
        Op::Bitcast(_) => return Array::new(ty.dtype, shape, operands[0].bytes().clone()),
        _ => {}
    }
    Vec::<u8>::new()
        .try_reserve_exact(size(&ty.bytes()))
        .map_err(|_| Error::new(format!("there is not enough memory for {ty}")))?;
    let each = |element: &dyn Fn(usize) -> Scalar| Array::from_fn(ty.dtype, shape.clone(), element);
    let flag = |holds: bool| Scalar::from_bits(DType::Bool, holds.into());
    Ok(match (op, operands) {
        (Op::Sizes(sizes), _) => Array::vector(sizes.iter().map(Dim::constant).collect()),
        (Op::Iota(count), _) => Array::vector((0..count.constant()).collect()),
        (Op::Unary(function), [x]) => each(&|at| function.apply(x.get(at))),
        (Op::Binary(function), [a, b]) => each(&|at| function.apply(a.get(at), b.get(at))),
        (Op::Compare(test), [a, b]) => each(&|at| flag(test.holds(a.get(at), b.get(at)))),
        (Op::Select, [which, a, b]) => {
            each(&|at| if which.get(at).bits() != 0 { a.get(at) } else { b.get(at) })
        }
        (Op::Cast(dtype) | Op::Demote(dtype), [x]) => each(&|at| x.get(at).cast(*dtype)),
        (_, [x]) if op.is_view() => movement::view(op, x, shape)?,
        (Op::Pad { axis, before, between, .. }, [x, fill]) => {
            movement::pad(x, fill, *axis, size(before), *between, shape)?
        }
        (Op::Concat(axis), _) => movement::concat(operands, *axis, shape)?,
        (Op::UpdateSlice(starts), [target, update]) => movement::update(target, update, starts)?,
        (Op::Gather, [data, indices @ ..]) => movement::gather(data, indices, shape)?,
        (Op::Scatter(reduction), [data, updates, indices @ ..]) => {
            movement::scatter(data, updates, indices, *reduction)?
        }
        (Op::ArgSort { descending }, [x]) => movement::arg_sort(x, *descending)?,
        (Op::Suppress, &[boxes, groups, threshold, most]) => {
            suppress(boxes, groups, threshold, most)?
        }
        (Op::Forest(forest), [x]) => forest.evaluate(x, 0..forest.roots.len()),
        (Op::Reduce(reduction, axes), [x]) => sums::reduce(x, *reduction, axes, shape)?,
        (Op::Scan(reduction), [x]) => sums::scan(x, *reduction),
        (Op::MatMul { accumulator }, [a, b]) => sums::matmul(a, b, *accumulator, shape),
        (Op::Conv(conv), [x, filter]) => sums::convolve(conv, x, filter, shape)?,
        (Op::Dequantize(encoding), [blocks]) => encoding.dequantize(blocks)?,
        (Op::Quantize, [x]) => crate::encoding::quantize(x)?,
        _ => bail!("the operation has no value outside a running graph"),
    })
}

/// As [`evaluate`], with the type that the operands give.
pub fn apply(op: &Op, operands: &[&Array]) -> Result<Array> {
    let types: Vec<TensorType> = operands.iter().map(|operand| operand.ty()).collect();
    evaluate(op, operands, &op.result_type(&types)?)
}

/// A size that the typing rule has shown to be a number, and not negative.
pub(super) fn size(dim: &Dim) -> usize {
    dim.constant() as usize
}
