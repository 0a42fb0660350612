//! A scan with a small body as one kernel, which keeps the state in registers.
//!
//! The body is unrolled to a scalar expression for each element of each value. One size, such as that
//! of `vmap`'s batch, may stay rolled up if no node mixes its positions: it goes across the lanes.

mod indexing;
mod lower;
mod program;
mod reference;
mod unroll;

use std::sync::Arc;

use tensorkiln_ir::graph::{Binary, Recurrence, Reduction};
use tensorkiln_ir::{Dim, Graph, Op, Result, TensorType, Value};

use self::program::Output;
pub use self::program::Program;
use self::unroll::{Layout, Unrolled, unroll};
use crate::rewrite::Rewriter;
use crate::stage::index::estimate;

/// A smaller size is unrolled rather than put across the lanes.
const FEWEST_LANES: usize = 4;

/// The most instructions of a step, which bounds the time to compile it.
const LARGEST_STEP: usize = 8192;

/// With no lanes, a step may have this many scalar instructions for each node of the body. Beyond
/// that, vectorized kernels gain more than their calls cost.
const SCALARS_PER_NODE: usize = 32;

/// The `wanted` results of a recurrence, if its body is small enough for the kernel.
pub fn in_registers(
    new: &mut Rewriter,
    (body, recurrence): (&Graph, &Recurrence),
    operands: &[Value],
    wanted: &[bool],
    strict: bool,
) -> Result<Option<Vec<Option<Value>>>> {
    let ports = body.inputs[..recurrence.carried + recurrence.scanned].iter().chain(&body.outputs);
    let mut sizes: Vec<&Dim> = ports.flat_map(|port| body.shape(port.value)).collect();
    sizes.retain(|size| size.as_usize().is_none_or(|size| size >= FEWEST_LANES));
    sizes.sort_unstable_by(|a, b| estimate(b).total_cmp(&estimate(a)).then_with(|| a.cmp(b)));
    sizes.dedup();
    for lanes in sizes.into_iter().chain([&Dim::ONE]) {
        let Some(unrolled) = unroll(body, recurrence, wanted, lanes, &new.graph.guards, strict)
        else {
            continue;
        };
        let programs = [true, false].map(|across| program(&unrolled, recurrence, across));
        let size: usize = programs.iter().map(Program::size).sum();
        if size <= LARGEST_STEP && (*lanes != 1 || size <= SCALARS_PER_NODE * unrolled.nodes) {
            return emit(new, unrolled, programs, operands, wanted.len()).map(Some);
        }
    }
    Ok(None)
}

/// What computes the results that go `across` the lanes, or else the others. Those have a kernel of
/// their own, since they are needed once even if there are no lanes.
fn program(unrolled: &Unrolled, recurrence: &Recurrence, across: bool) -> Program {
    let own = unrolled.results.iter().filter(|(_, _, value)| value.varies() == across);
    let output = |(position, _, value): &(usize, _, unroll::Elements)| Output {
        elements: value.ids.clone(),
        is_stacked: *position >= recurrence.carried,
    };
    let mut lane = unrolled.lane.clone();
    if !across {
        lane.extent = Dim::ONE;
    }
    let (exprs, states) = (unrolled.exprs.all.clone(), unrolled.states.clone());
    let (outputs, step, reverse) =
        (own.map(output).collect(), unrolled.step.clone(), recurrence.reverse);
    Program { exprs, states, outputs, lane, step, reverse }.pruned()
}

fn emit(
    new: &mut Rewriter,
    unrolled: Unrolled,
    programs: [Program; 2],
    operands: &[Value],
    count: usize,
) -> Result<Vec<Option<Value>>> {
    let (mut operands, mut results) = (operands.to_vec(), vec![None; count]);
    for array in unrolled.tables {
        operands.push(new.emit(Op::Constant(array), &[])?);
    }
    for (program, across) in programs.into_iter().zip([true, false]) {
        let own: Vec<_> = unrolled.results.iter().filter(|it| it.2.varies() == across).collect();
        if own.is_empty() {
            continue;
        }
        let mut types = Vec::new();
        for ((_, ty, value), output) in own.iter().zip(&program.outputs) {
            let steps = output.is_stacked.then(|| program.step.extent.clone());
            let shape = steps.into_iter().chain(value.layout.shape.iter().map(|&it| it.into()));
            types.push(TensorType::new(ty.dtype, shape.chain([program.lane.extent.clone()])));
        }
        let kernel = new.append(Op::Compound(Arc::new(program), types), &operands)?;
        let stored: Vec<Value> = (0..own.len())
            .map(|at| new.append(Op::Result(at), &[kernel]))
            .collect::<Result<_>>()?;
        for ((position, ty, value), x) in own.into_iter().zip(stored) {
            results[*position] = Some(match value.is_summed {
                true => {
                    let sum = new.emit(Op::Reduce(Reduction::Sum, vec![ty.rank()]), &[x])?;
                    new.binary(Binary::Add, operands[*position], sum)?
                }
                false => in_declared_order(new, x, ty, &value.layout)?,
            });
        }
    }
    Ok(results)
}

/// A view of `x`, whose last axis is the lanes, as a `ty`. Another such kernel reads through it.
fn in_declared_order(
    new: &mut Rewriter,
    x: Value,
    ty: &TensorType,
    layout: &Layout,
) -> Result<Value> {
    let mut order: Vec<usize> = (0..=ty.rank()).collect();
    if let Some(axis) = layout.lane_axis {
        order[axis + ty.rank() - layout.shape.len()..].rotate_right(1);
    }
    new.permute(x, order).and_then(|x| new.reshape(x, ty.shape.clone()))
}
