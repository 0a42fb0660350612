//! The typing rule of each primitive.

use super::{Binary, Conv, Graph, Op, Recurrence, Reduction, TensorType, Unary, Value, Window};
use crate::encoding::ACTIVATION_BLOCK;
use crate::limits::{MAX_RANK, MAX_STRIDE, MAX_TENSOR_BYTES};
use crate::{DType, Dim, Error, Result, Symbol, bail, ensure};

pub(super) fn infer(graph: &Graph, op: &Op, operands: &[Value]) -> Result<TensorType> {
    for operand in operands {
        let Some(node) = graph.nodes().get(operand.position()) else {
            bail!("{operand} is used before it is defined");
        };
        let fits = node.op.has_results() == matches!(op, Op::Result(_));
        ensure!(fits, "{operand} has the wrong kind of result");
    }
    let ty = match (op, operands) {
        (Op::Result(position), &[source]) => {
            let ty = graph[source].op.results().and_then(|all| all.into_iter().nth(*position));
            ty.ok_or_else(|| Error::new(format!("{source} has no result {position}")))?
        }
        _ => rule(op, &operands.iter().map(|&value| &graph[value].ty).collect::<Vec<_>>())?,
    };
    checked(ty)
}

impl Op {
    /// The type that the operation yields for operands of these types.
    pub fn result_type(&self, operands: &[TensorType]) -> Result<TensorType> {
        checked(rule(self, &operands.iter().collect::<Vec<_>>())?)
    }
}

/// Refuses a type that is past the limits.
pub(super) fn checked(ty: TensorType) -> Result<TensorType> {
    ensure!(ty.rank() <= MAX_RANK, "{} axes are more than the limit of {MAX_RANK}", ty.rank());
    let mut bytes = ty.dtype.size() as i64;
    for size in &ty.shape {
        ensure!(
            size.as_const().is_none_or(|size| size >= 0),
            "the shape {:?} has a negative size",
            ty.shape
        );
        // The greatest number in a symbolic size, so that the product of the sizes has none too great.
        let numbers = size.terms().iter().map(|term| term.coefficient.saturating_abs());
        let greatest = numbers.max().unwrap_or(size.constant());
        bytes = bytes.saturating_mul(greatest.max(1));
    }
    ensure!(bytes <= MAX_TENSOR_BYTES, "{ty} is too large: the limit is {MAX_TENSOR_BYTES} bytes");
    Ok(ty)
}

fn rule(op: &Op, operands: &[&TensorType]) -> Result<TensorType> {
    let like = |x: &TensorType, dtype| TensorType { dtype, shape: x.shape.clone() };
    Ok(match (op, operands) {
        (Op::Input(_, ty), []) | (Op::Extension(_, ty), _) => ty.clone(),
        (Op::Constant(array), []) => array.ty(),
        (Op::Sizes(sizes), []) => TensorType::new(DType::I64, [sizes.len()]),
        (Op::Iota(size), []) => TensorType::new(DType::I64, [size]),
        (Op::RandomKey { .. }, []) => TensorType::new(DType::U64, [3]),
        (Op::DefineSize(symbol), &[x]) => {
            ensure!(symbol.is_late(), "{symbol} is a size of the inputs");
            scalar(x, DType::I64)?
        }
        (Op::Unary(function), &[x]) => {
            let fits = match function {
                Unary::Neg | Unary::Abs => x.dtype != DType::Bool,
                Unary::Not => !x.dtype.is_float(),
                _ => x.dtype.is_float(),
            };
            ensure!(fits, "{function:?} is not defined for {}", x.dtype);
            x.clone()
        }
        (Op::Binary(function), &[a, b]) => {
            let fits = match function {
                Binary::Min | Binary::Max => true,
                Binary::Pow => a.dtype.is_float(),
                Binary::And | Binary::Or | Binary::Xor => !a.dtype.is_float(),
                Binary::Shl | Binary::Shr => a.dtype.is_integer(),
                _ => a.dtype != DType::Bool,
            };
            ensure!(fits, "{function:?} is not defined for {}", a.dtype);
            same(a, b)?
        }
        (Op::Compare(_), &[a, b]) => like(&same(a, b)?, DType::Bool),
        (Op::Select, &[condition, a, b]) => {
            same(condition, &like(a, DType::Bool))?;
            same(a, b)?
        }
        (&Op::Cast(dtype), &[x]) => like(x, dtype),
        (&Op::Demote(dtype), &[x]) => {
            ensure!(x.dtype == DType::F32 && dtype.is_half(), "{x} cannot be demoted to {dtype}");
            like(x, dtype)
        }
        (&Op::Bitcast(dtype), &[x]) => {
            let fits = dtype.size() == x.dtype.size() && ![dtype, x.dtype].contains(&DType::Bool);
            ensure!(fits, "the bits of {} cannot be read as {dtype}", x.dtype);
            like(x, dtype)
        }
        (Op::Dequantize(encoding), &[x]) => {
            let blocks = whole_blocks(x, DType::U8, encoding.block_bytes())?;
            like(&with_axis(x, x.rank() - 1, blocks * encoding.block_len()), DType::F32)
        }
        (Op::Quantize, &[x]) => whole_blocks(x, DType::F32, ACTIVATION_BLOCK).map(|_| x.clone())?,
        (_, &[x]) if op.is_view() => TensorType { dtype: x.dtype, shape: view(op, x)? },
        (Op::Pad { axis, before, after, between }, &[x, fill]) => {
            scalar(fill, x.dtype)?;
            ensure!(!before.is_at_most(-1) && !after.is_at_most(-1), "padding cannot be negative");
            ensure!(*between < MAX_STRIDE, "a gap of {between} is over the limit of {MAX_STRIDE}");
            let size = size_of_axis(x, *axis)?;
            let gaps = if *between == 0 { Dim::ZERO } else { (size - 1).maximum(0) * *between };
            with_axis(x, *axis, size + before + after + gaps)
        }
        (&Op::Concat(axis), &[first, ..]) => {
            let sizes: Result<Dim> = operands.iter().map(|x| size_of_axis(x, axis).cloned()).sum();
            let whole = with_axis(first, axis, sizes?);
            for &x in operands {
                let fits = with_axis(x, axis, whole.shape[axis].clone()) == whole;
                ensure!(fits, "{first} and {x} cannot be joined along axis {axis}");
            }
            whole
        }
        (Op::UpdateSlice(starts), &[target, update]) => {
            let alike = (update.dtype, update.rank()) == (target.dtype, target.rank());
            let mut axes = starts.iter().zip(&update.shape).zip(&target.shape);
            let outside =
                axes.any(|((at, n), size)| at.is_at_most(-1) || size.is_at_most(at + n - 1));
            let fits = alike && starts.len() == target.rank() && !outside;
            ensure!(fits, "{update} does not fit {target} at {starts:?}");
            target.clone()
        }
        (Op::Reduce(reduction, axes), &[x]) => {
            reducible(*reduction, x)?;
            let fits = axes.is_sorted_by(|a, b| a < b) && axes.iter().all(|&axis| axis < x.rank());
            ensure!(fits, "{x} cannot be reduced along axes {axes:?}");
            let kept = (0..x.rank()).filter(|axis| !axes.contains(axis));
            TensorType::new(x.dtype, kept.map(|axis| &x.shape[axis]))
        }
        (Op::Scan(reduction), &[x]) => size_of_axis(x, 0).and(reducible(*reduction, x))?,
        (Op::ArgSort { .. }, &[x]) => size_of_axis(x, 0).map(|_| like(x, DType::I64))?,
        (Op::Suppress, &[boxes, groups, threshold, most]) => {
            let count = boxes.shape.first().cloned().unwrap_or_default();
            same(boxes, &TensorType::new(DType::F32, [count.clone(), 4.into()]))?;
            same(groups, &TensorType::new(DType::I64, [count]))?;
            scalar(threshold, DType::F32)?;
            scalar(most, DType::I64)?;
            like(groups, DType::Bool)
        }
        (Op::Forest(forest), &[x]) => {
            let rows = size_of_axis(x, 0)?;
            same(x, &TensorType::new(forest.dtype, [rows.clone(), forest.columns.into()]))?;
            with_axis(x, 1, forest.targets.into())
        }
        (&Op::MatMul { accumulator }, &[a, b]) => {
            accumulates(a, b, accumulator)?;
            match (&a.shape[..], &b.shape[..]) {
                ([batch @ .., m, k], [other @ .., depth, n]) if batch == other && k == depth => {
                    TensorType::new(accumulator, batch.iter().chain([m, n]))
                }
                _ => bail!("{a} and {b} cannot be multiplied"),
            }
        }
        (Op::Conv(conv), &[x, filter]) => convolution(conv, x, filter)?,
        (Op::Gather, [data, indices @ ..]) => gathered(data, indices)?,
        (Op::Scatter(reduction), &[data, updates, ref indices @ ..]) => {
            same(updates, &gathered(data, indices)?)?;
            reducible(reduction.unwrap_or(Reduction::Max), data)?
        }
        (Op::If { bodies, results }, [condition, operands @ ..]) => {
            scalar(condition, DType::Bool)?;
            for body in bodies {
                passes(operands.iter().copied(), body.inputs.iter().map(|p| &body[p.value].ty), 0)?;
                passes(body.outputs.iter().map(|p| &body[p.value].ty), results.iter(), usize::MAX)?;
            }
            TensorType::new(DType::Bool, [0])
        }
        (Op::While(body), [condition, operands @ ..]) => {
            let Some((again, carried)) = body.outputs.split_first() else {
                bail!("a loop's body must yield a condition");
            };
            scalar(condition, DType::Bool).and(scalar(&body[again.value].ty, DType::Bool))?;
            let inputs = body.inputs.iter().map(|port| &body[port.value].ty);
            passes(operands.iter().copied(), inputs.clone(), carried.len())?;
            let outputs = carried.iter().map(|port| &body[port.value].ty);
            passes(outputs, inputs.take(carried.len()), carried.len())?;
            TensorType::new(DType::Bool, [0])
        }
        (Op::Recur(body, recurrence), _) => {
            let Recurrence { carried, scanned, .. } = *recurrence;
            let fits = carried.saturating_add(scanned) <= body.inputs.len();
            ensure!(fits && carried <= body.outputs.len(), "a scan's body has too few ports");
            ensure!(!recurrence.steps.is_at_most(-1), "a scan's length cannot be negative");
            let mut taken: Vec<_> = body.inputs.iter().map(|p| body[p.value].ty.clone()).collect();
            taken[carried..][..scanned].iter_mut().for_each(|ty| *ty = recurrence.stacked(ty));
            passes(operands.iter().copied(), taken.iter(), 0)?;
            let next = body.outputs[..carried].iter().map(|port| &body[port.value].ty);
            passes(next, taken[..carried].iter(), 0)?;
            TensorType::new(DType::Bool, [0])
        }
        (Op::Call(_) | Op::Compound(..), _) => TensorType::new(DType::Bool, [0]),
        _ => bail!("the operation cannot take {} operands", operands.len()),
    })
}

fn view(op: &Op, x: &TensorType) -> Result<Vec<Dim>> {
    Ok(match op {
        Op::Reshape(shape) => {
            let fits = !Dim::product(shape).differs_from(&x.count());
            ensure!(fits, "{x} cannot be reshaped to {shape:?}");
            shape.clone()
        }
        Op::Permute(order) => {
            let fits = order.len() == x.rank() && (0..x.rank()).all(|axis| order.contains(&axis));
            ensure!(fits, "{order:?} is no order of the axes of {x}");
            order.iter().map(|&axis| x.shape[axis].clone()).collect()
        }
        Op::Broadcast(shape) => {
            let clash =
                |(a, b): (&Dim, _)| a != b && a.differs_from(&Dim::ONE) && a.differs_from(b);
            let fits = shape.len() == x.rank() && !x.shape.iter().zip(shape).any(clash);
            ensure!(fits, "{x} cannot be broadcast to {shape:?}");
            shape.clone()
        }
        Op::Slice { axis, start, step, size } => {
            let extent = size_of_axis(x, *axis)?;
            let outside = |at: &Dim| at.is_at_most(-1) || extent.is_at_most(at);
            let last = start + (size - 1) * *step;
            let wrong = Dim::ONE.is_at_most(size) && (outside(start) || outside(&last));
            ensure!(
                !wrong,
                "{size} elements from {start} in steps of {step} leave axis {axis} of {x}"
            );
            with_axis(x, *axis, size.clone()).shape
        }
        Op::Windows { axis, window } => {
            let mut shape = x.shape.clone();
            shape.splice(
                *axis..=*axis,
                [positions(window, size_of_axis(x, *axis)?)?, window.taps.clone()],
            );
            shape
        }
        _ => bail!("the operation is no view"),
    })
}

fn positions(window: &Window, size: &Dim) -> Result<Dim> {
    let moves = window.stride > 0 && window.dilation > 0 && !window.taps.is_at_most(0);
    ensure!(moves, "a window's size, stride and dilation must be at least 1");
    let step = window.stride.max(window.dilation);
    ensure!(step <= MAX_STRIDE, "a stride or dilation of {step} is over the limit of {MAX_STRIDE}");
    let count = window.positions(size);
    ensure!(!count.is_at_most(-1), "a window of {} does not fit an axis of {size}", window.span());
    Ok(count)
}

fn spatial_positions(conv: &Conv, sizes: &[Dim]) -> Result<Vec<Dim>> {
    let fits = sizes.len() == conv.windows.len() && sizes.len() == conv.padding.len();
    ensure!(fits, "the convolution does not have {} spatial axes", sizes.len());
    let axes = conv.windows.iter().zip(&conv.padding).zip(sizes);
    axes.map(|((window, (before, after)), size)| {
        ensure!(!before.is_at_most(-1) && !after.is_at_most(-1), "padding cannot be negative");
        positions(window, &(size + before + after))
    })
    .collect()
}

fn convolution(conv: &Conv, x: &TensorType, filter: &TensorType) -> Result<TensorType> {
    accumulates(x, filter, conv.accumulator)?;
    match (&x.shape[..], &filter.shape[..]) {
        ([n, channels, sizes @ ..], [outputs, each, taps @ ..])
            if *channels == each * conv.groups
                && outputs.exact_div(&conv.groups.into()).is_some()
                && taps.iter().eq(conv.windows.iter().map(|window| &window.taps)) =>
        {
            let spatial = spatial_positions(conv, sizes)?;
            Ok(TensorType::new(conv.accumulator, [n, outputs].into_iter().chain(&spatial)))
        }
        _ => bail!("{x} cannot be convolved with {filter} in {} groups", conv.groups),
    }
}

fn gathered(data: &TensorType, indices: &[&TensorType]) -> Result<TensorType> {
    let (Some(&first), Some(rest)) = (indices.first(), data.shape.get(indices.len()..)) else {
        bail!("{data} cannot be indexed along {} axes", indices.len());
    };
    ensure!(first.dtype == DType::I64, "indices must be i64, not {}", first.dtype);
    for index in indices {
        same(first, index)?;
    }
    Ok(TensorType::new(data.dtype, first.shape.iter().chain(rest)))
}

/// Checks values against the types that receive them. The first `varying` may define late sizes.
fn passes<'a>(
    given: impl ExactSizeIterator<Item = &'a TensorType>,
    taken: impl ExactSizeIterator<Item = &'a TensorType>,
    varying: usize,
) -> Result<()> {
    ensure!(given.len() == taken.len(), "{} values are given for {}", given.len(), taken.len());
    for (position, (given, taken)) in given.zip(taken).enumerate() {
        let defines =
            |dim: &Dim| position < varying && dim.as_symbol().is_some_and(Symbol::is_late);
        let fits = (given.dtype, given.rank()) == (taken.dtype, taken.rank())
            && given.shape.iter().zip(&taken.shape).all(|(a, b)| a == b || defines(b));
        ensure!(fits, "{given} is given where {taken} is expected");
    }
    Ok(())
}

fn accumulates(a: &TensorType, b: &TensorType, accumulator: DType) -> Result<()> {
    let types = [a.dtype, b.dtype, accumulator];
    let fits = types.iter().all(|t| t.is_float()) || types.iter().all(|t| t.is_integer());
    ensure!(fits, "products of {} and {} cannot be summed as {accumulator}", a.dtype, b.dtype);
    Ok(())
}

/// The number of blocks along the last axis.
fn whole_blocks(x: &TensorType, dtype: DType, block: usize) -> Result<Dim> {
    let blocks = x.shape.last().and_then(|size| size.exact_div(&block.into()));
    let blocks = blocks.filter(|_| x.dtype == dtype);
    blocks.ok_or_else(|| Error::new(format!("{x} is not made of blocks of {block} {dtype}")))
}

fn reducible(reduction: Reduction, x: &TensorType) -> Result<TensorType> {
    let fits = x.dtype != DType::Bool || matches!(reduction, Reduction::Min | Reduction::Max);
    ensure!(fits, "{reduction:?} is not defined for bool");
    Ok(x.clone())
}

fn same(a: &TensorType, b: &TensorType) -> Result<TensorType> {
    ensure!(a == b, "{a} and {b} should be the same type");
    Ok(a.clone())
}

fn scalar(x: &TensorType, dtype: DType) -> Result<TensorType> {
    ensure!(x.dtype == dtype && x.rank() == 0, "a {dtype} scalar is needed, not {x}");
    Ok(x.clone())
}

fn size_of_axis(x: &TensorType, axis: usize) -> Result<&Dim> {
    x.shape.get(axis).ok_or_else(|| Error::new(format!("{x} has no axis {axis}")))
}

fn with_axis(x: &TensorType, axis: usize, size: Dim) -> TensorType {
    let mut ty = x.clone();
    ty.shape[axis] = size;
    ty
}
