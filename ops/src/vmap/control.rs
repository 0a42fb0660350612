//! The rules of branches, loops and custom gradients.
//!
//! Where examples disagree on a condition, all of them run the body and each keeps only what it
//! should. That must then be harmless for those that would not have run it.

use std::sync::Arc;

use tensorkiln_ir::graph::{Recurrence, Reduction};
use tensorkiln_ir::{Dim, Graph, Node, Op, Result, TensorType, Value};

use super::{Mapped, Mapper, batched, differs, flags};
use crate::dependence::marked_outputs;
use crate::gradient::{Differentiated, Rule};
use crate::{Builder, Sizes, Steps};

/// A shared operand of a branch that is larger than this is not repeated for each example.
const MOST_REPEATED: usize = 256;

/// Whether `body` ends without a fault, whatever its inputs are. `counters` are those of its inputs
/// that stay below a size.
fn is_harmless(body: &Graph, counters: &[(usize, &Dim)]) -> bool {
    let is_inside = |(&index, extent): (&Value, &Dim)| {
        let source = |&x: &Value| body[x].op.is_view().then(|| body[x].operands[0]);
        match std::iter::successors(Some(index), source).last().map(|x| &body[x].op) {
            Some(Op::Input(position, _)) => counters.contains(&(*position, extent)),
            Some(Op::Iota(size)) => size.is_at_most(extent),
            _ => false,
        }
    };
    let is_safe = |node: &Node| match &node.op {
        Op::Gather | Op::Scatter(_) => {
            let indices = &node.operands[if node.op == Op::Gather { 1 } else { 2 }..];
            indices.iter().zip(body.shape(node.operands[0])).all(is_inside)
        }
        Op::Recur(inner, Recurrence { steps, carried, scanned, .. }) => {
            let counts = |&at: &usize| matches!(body[node.operands[at]].op, Op::Iota(_));
            let counters = (*carried..carried + scanned).filter(counts).map(|at| (at, steps));
            is_harmless(inner, &counters.collect::<Vec<_>>())
        }
        Op::While(_) | Op::Call(_) => false,
        op => op.bodies().iter().all(|inner| is_harmless(inner, &[])),
    };
    body.guards.is_empty() && body.nodes().iter().all(is_safe)
}

fn marked(values: &[Value], flags: &[bool]) -> Vec<Mapped> {
    values.iter().zip(flags).map(|(&value, &is_batched)| Mapped { value, is_batched }).collect()
}

impl Mapper<'_> {
    /// The results of `op` for all examples, if it has such a form.
    pub(super) fn control(
        &mut self,
        op: &Op,
        operands: &[Mapped],
        sizes: &Sizes,
    ) -> Result<Option<Vec<Mapped>>> {
        match op {
            Op::If { bodies, .. } if operands[0].is_batched => {
                self.both_sides(bodies, operands[0].value, &operands[1..], sizes)
            }
            Op::If { bodies, .. } => {
                let mut inputs = flags(&operands[1..]);
                let [a, b] =
                    bodies.each_ref().map(|it| marked_outputs(it, &mut inputs, &[], &differs));
                let outputs: Vec<bool> = a.into_iter().zip(b).map(|(a, b)| a || b).collect();
                let count = self.count;
                let results = self.b.branch_like(operands[0].value, bodies, |b, body| {
                    let mut mapper = Mapper { b, count };
                    mapper
                        .graph(body, &operands[1..], sizes)
                        .and_then(|it| mapper.batch_where(&it, &outputs))
                })?;
                Ok(Some(marked(&results, &outputs)))
            }
            Op::While(body) => self.repeat(body, operands[0], &operands[1..], sizes),
            Op::Recur(body, recurrence) => self.recur(body, recurrence, operands, sizes).map(Some),
            _ => op.compound().map(|mark| self.mark(mark, operands, sizes)).transpose(),
        }
    }

    /// `values`, with the axis of the examples wherever `flags` say.
    fn batch_where(&mut self, values: &[Mapped], flags: &[bool]) -> Result<Vec<Value>> {
        let each = |(&x, &flag): (&Mapped, &bool)| if flag { self.batch(x) } else { Ok(x.value) };
        values.iter().zip(flags).map(each).collect()
    }

    /// For each example, the first if its condition holds and else the second.
    fn choose(&mut self, condition: Value, pair: [Mapped; 2]) -> Result<Value> {
        let (first, second) = (self.batch(pair[0])?, self.batch(pair[1])?);
        let condition = self.leading(condition, self.b.rank(first))?;
        self.b.select(condition, first, second)
    }

    fn both_sides(
        &mut self,
        bodies: &[Arc<Graph>; 2],
        condition: Value,
        operands: &[Mapped],
        sizes: &Sizes,
    ) -> Result<Option<Vec<Mapped>>> {
        let is_large = |x: &Mapped| {
            let ty = self.b.ty(x.value);
            !x.is_batched && ty.dtype.is_float() && !ty.has_at_most(MOST_REPEATED)
        };
        if operands.iter().any(is_large) || !bodies.iter().all(|body| is_harmless(body, &[])) {
            return Ok(None);
        }
        let mut sides = Vec::new();
        for (body, taken) in bodies.iter().zip([condition, self.b.not(condition)?]) {
            // A side may have no finite slope for an example that does not take it.
            let mut inputs = operands.to_vec();
            for x in &mut inputs {
                if self.b.dtype(x.value).is_float() {
                    let own = self.batch(*x)?;
                    let detached = self.b.detach(own)?;
                    *x = batched(self.choose(taken, [own, detached].map(batched))?);
                }
            }
            sides.push(self.graph(body, &inputs, sizes)?);
        }
        let pairs = sides[0].iter().zip(&sides[1]);
        pairs.map(|(&a, &b)| self.choose(condition, [a, b]).map(batched).map(Some)).collect()
    }

    fn repeat(
        &mut self,
        body: &Graph,
        first: Mapped,
        operands: &[Mapped],
        sizes: &Sizes,
    ) -> Result<Option<Vec<Mapped>>> {
        let (mut inputs, count) = (flags(operands), self.count);
        let (initial, fixed) = operands.split_at(body.outputs.len() - 1);
        let outputs = marked_outputs(body, &mut inputs, &body.outputs[1..], &differs);
        if !first.is_batched && !outputs[0] {
            let initial = self.batch_where(initial, &inputs)?;
            let last = self.b.while_loop(first.value, &initial, |b, state| {
                let mut mapper = Mapper { b, count };
                let next = mapper.graph(body, &[&marked(state, &inputs), fixed].concat(), sizes)?;
                Ok((next[0].value, mapper.batch_where(&next[1..], &inputs)?))
            })?;
            return Ok(Some(marked(&last, &inputs)));
        } else if !is_harmless(body, &[]) {
            return Ok(None);
        }
        // The loop also carries which examples are still running, and goes on while any is.
        let any = |b: &mut Builder, running| b.reduce(Reduction::Max, running, &[0], false);
        let initial = self.all_batched(&[&[first], initial].concat())?;
        let starts = any(self.b, initial[0])?;
        let last = self.b.while_loop(starts, &initial, |b, state| {
            let (mut mapper, before) =
                (Mapper { b, count }, Vec::from_iter(state.iter().copied().map(batched)));
            let after = mapper.graph(body, &[&before[1..], fixed].concat(), sizes)?;
            let next = after.into_iter().zip(before).map(|(a, b)| mapper.choose(state[0], [a, b]));
            let next: Vec<Value> = next.collect::<Result<_>>()?;
            Ok((any(b, next[0])?, next))
        })?;
        Ok(Some(last[1..].iter().copied().map(batched).collect()))
    }

    /// In what is scanned and stacked, the examples come second while the loop runs.
    fn recur(
        &mut self,
        body: &Graph,
        recurrence: &Recurrence,
        operands: &[Mapped],
        sizes: &Sizes,
    ) -> Result<Vec<Mapped>> {
        let (mut inputs, carried, count) = (flags(operands), recurrence.carried, self.count);
        let mut outputs = marked_outputs(body, &mut inputs, &body.outputs[..carried], &differs);
        outputs[..carried].copy_from_slice(&inputs[..carried]);
        let swap = |b: &mut Builder, x: &Mapped| match x.is_batched {
            true => b.transpose(x.value, 0, 1),
            false => Ok(x.value),
        };
        let (initial, scanned, fixed) = recurrence.split(operands);
        let initial = self.batch_where(initial, &inputs)?;
        let scanned: Vec<Value> = scanned.iter().map(|x| swap(self.b, x)).collect::<Result<_>>()?;
        let results =
            self.b.recur(&Steps::of(recurrence, sizes), &initial, &scanned, |b, taken| {
                let mut mapper = Mapper { b, count };
                let yielded =
                    mapper.graph(body, &[&marked(taken, &inputs), fixed].concat(), sizes)?;
                mapper.batch_where(&yielded, &outputs)
            })?;
        let mut results = marked(&results, &[&outputs, &inputs[..carried]].concat());
        for stack in &mut results[carried..] {
            stack.value = swap(self.b, stack)?;
        }
        Ok(results)
    }

    /// Shared inputs are repeated, so that each example has a gradient of its own for them.
    fn mark(
        &mut self,
        mark: &Differentiated,
        operands: &[Mapped],
        sizes: &Sizes,
    ) -> Result<Vec<Mapped>> {
        let (results, inputs) = operands.split_at(mark.results);
        let (rule, mut repeated) = (mark.rule.renamed(sizes)?, vec![true; inputs.len()]);
        let rule = match rule {
            Rule::Zero => {
                let values: Vec<Value> = results.iter().map(|x| x.value).collect();
                return Ok(marked(&self.b.differentiated(rule, &values, &[])?, &flags(results)));
            }
            Rule::Given(backward) => {
                let own = backward.outputs.len();
                repeated[own..].copy_from_slice(&flags(&inputs[own..]));
                Rule::Given(self.backward(&backward, &repeated[own..])?.into())
            }
            rule => rule,
        };
        let (results, inputs) = (self.all_batched(results)?, self.batch_where(inputs, &repeated)?);
        Ok(self.b.differentiated(rule, &results, &inputs)?.into_iter().map(batched).collect())
    }

    /// `backward` for all examples. Of its last inputs, only those that `captured` says are batched.
    fn backward(&self, backward: &Graph, captured: &[bool]) -> Result<Graph> {
        let (mut b, mut inputs) = (Builder::literal(), Vec::new());
        b.late_sizes = self.b.late_sizes;
        let flags = [&vec![true; backward.inputs.len() - captured.len()], captured].concat();
        for (port, is_batched) in backward.inputs.iter().zip(flags) {
            let TensorType { dtype, shape } = backward[port.value].ty.clone();
            let shape = if is_batched { self.shape(&shape) } else { shape };
            inputs.push(Mapped { value: b.input("", TensorType { dtype, shape })?, is_batched });
        }
        let mut mapper = Mapper { b: &mut b, count: self.count };
        let outputs = mapper.function(backward, &inputs).and_then(|it| mapper.all_batched(&it))?;
        outputs.into_iter().for_each(|value| b.output("", value));
        Ok(b.finish())
    }
}
