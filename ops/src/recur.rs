//! Loops of a known length over sequences: see [`Op::Recur`].

use std::sync::Arc;

use tensorkiln_ir::graph::{Condition, Recurrence};
use tensorkiln_ir::{Dim, Op, Result, TensorType, Value};

use crate::inline::renamed;
use crate::{Builder, Closure, Sizes};

/// How many steps a recurrence makes, and in which direction.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Steps {
    pub count: Dim,
    pub reverse: bool,
}

impl Steps {
    /// From the first element to the last.
    pub fn forward(count: impl Into<Dim>) -> Self {
        Self { count: count.into(), reverse: false }
    }

    pub(crate) fn of(recurrence: &Recurrence, sizes: &Sizes) -> Self {
        Self { count: renamed(&recurrence.steps, sizes), reverse: recurrence.reverse }
    }
}

impl Builder {
    /// The type of one element along the first axis of `x`.
    pub fn element_type(&self, x: Value) -> Result<TensorType> {
        self.size(x, 0).map(|_| TensorType::new(self.dtype(x), &self.ty(x).shape[1..]))
    }

    /// A loop in which `step` maps (carried.., an element of each scanned..) to (carried..,
    /// stacked..). Gives the results of [`Op::Recur`].
    pub fn recur(
        &mut self,
        steps: &Steps,
        initial: &[Value],
        scanned: &[Value],
        step: impl FnOnce(&mut Self, &[Value]) -> Result<Vec<Value>>,
    ) -> Result<Vec<Value>> {
        let carried = initial.iter().map(|&x| Ok(self.ty(x).clone()));
        let types: Result<Vec<_>> =
            carried.chain(scanned.iter().map(|&x| self.element_type(x))).collect();
        let step = self.function(&types?, step)?;
        self.recur_with(steps, initial, scanned, step)
    }

    /// As [`Builder::recur`], with a step that is already built.
    pub fn recur_with(
        &mut self,
        steps: &Steps,
        initial: &[Value],
        scanned: &[Value],
        mut step: Closure,
    ) -> Result<Vec<Value>> {
        self.require_sizes(std::slice::from_ref(&steps.count))?;
        let mut operands = initial.to_vec();
        for &x in scanned {
            operands.push(self.coerce_axis(x, 0, &steps.count)?);
        }
        self.keep_types(&mut step, initial)?;
        // What every step requires alike is checked once, even if there is no step.
        for guard in std::mem::take(&mut step.graph.guards) {
            let is_own = guard.condition.dims().into_iter().any(|size| step.owns(size));
            match is_own {
                true => step.graph.guards.push(guard),
                false => self.guard(guard.condition, || guard.message.to_string())?,
            }
        }
        let (carried, scanned, reverse) = (initial.len(), scanned.len(), steps.reverse);
        let recurrence = Recurrence { steps: steps.count.clone(), carried, scanned, reverse };
        operands.extend(step.captured);
        self.push_several(Op::Recur(Arc::new(step.graph), recurrence), &operands)
    }

    /// Requires that `step` yields its state with the types that it began with.
    fn keep_types(&mut self, step: &mut Closure, initial: &[Value]) -> Result<()> {
        let mut types = step.graph.outputs.iter().map(|port| &step.graph[port.value].ty);
        if let Some(ty) = types.find(|ty| ty.shape.iter().any(|size| step.owns(size))) {
            return Err(self.error(format!("each step yields {ty}, whose shape depends on data")));
        }
        let graph = &mut step.graph;
        for (position, &first) in initial.iter().enumerate() {
            let (taken, next) = (self.ty(first).clone(), &graph[graph.outputs[position].value].ty);
            let message = format!("the state begins as {taken}, but a step yields {next} for it");
            if (taken.dtype, taken.rank()) != (next.dtype, next.rank()) {
                return Err(self.error(message));
            }
            let axes = taken.shape.into_iter().zip(next.shape.clone()).enumerate();
            for (axis, (size, given)) in axes.filter(|(_, (size, given))| size != given) {
                self.require(Condition::Equal(size.clone(), given), &message)?;
                let same = Op::Slice { axis, start: Dim::ZERO, step: 1, size };
                let next = graph.outputs[position].value;
                graph.outputs[position].value = graph.push(same, &[next], self.origin())?;
            }
        }
        Ok(())
    }

    /// The last state and the stacks of [`Builder::recur_with`], as a loop over loops of `block`
    /// steps. A gradient then stores one state for each block, and makes a block's steps again.
    pub fn recur_in_blocks(
        &mut self,
        steps: &Steps,
        block: usize,
        initial: &[Value],
        scanned: &[Value],
        step: &Closure,
    ) -> Result<Vec<Value>> {
        let (carried, yielded) = (initial.len(), step.graph.outputs.len());
        let run = |b: &mut Self, count: Dim, inputs: &[Value]| {
            let (state, scanned) = inputs.split_at(carried);
            let mut results =
                b.recur(&Steps { count, ..*steps }, state, scanned, |b, inputs| {
                    let inputs = [inputs, &step.captured].concat();
                    b.inline_with(&step.graph, &inputs, &mut Sizes::default())
                })?;
            results.truncate(yielded);
            Ok(results)
        };
        let block = Dim::from(block).minimum(steps.count.as_const().unwrap_or(i64::MAX).max(1));
        let blocks = steps.count.floor_div(&block);
        let (whole, rest) = (&blocks * &block, &steps.count - &blocks * &block);
        // The steps that fill no block are made last, in either direction.
        let starts = if steps.reverse { [&rest, &Dim::ZERO] } else { [&Dim::ZERO, &whole] };
        let (mut blocked, mut others) = (Vec::new(), Vec::new());
        for &x in scanned {
            let x = self.coerce_axis(x, 0, &steps.count)?;
            let mut part = |start: &Dim, size: &Dim| {
                self.push(
                    Op::Slice { axis: 0, start: start.clone(), step: 1, size: size.clone() },
                    &[x],
                )
            };
            let first = part(starts[0], &whole)?;
            others.push(part(starts[1], &rest)?);
            let shape = [&[blocks.clone(), block.clone()], &self.shape(x)[1..]].concat();
            blocked.push(self.reshape(first, &shape)?);
        }
        let outer = Steps { count: blocks, ..*steps };
        let first = self.recur(&outer, initial, &blocked, |b, all| run(b, block.clone(), all))?;
        let mut results = run(self, rest, &[&first[..carried], &others].concat())?;
        for (result, &stack) in results.iter_mut().zip(&first).skip(carried) {
            let shape = [std::slice::from_ref(&whole), &self.shape(stack)[2..]].concat();
            let stack = self.reshape(stack, &shape)?;
            let parts = if steps.reverse { [*result, stack] } else { [stack, *result] };
            *result = self.concat(&parts, 0).and_then(|x| self.coerce_axis(x, 0, &steps.count))?;
        }
        Ok(results)
    }
}
