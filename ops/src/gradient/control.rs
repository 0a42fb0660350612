//! The gradients of branches and scans, whose bodies compute their values again.

use std::sync::Arc;

use rustc_hash::FxHashSet;
use tensorkiln_ir::graph::Recurrence;
use tensorkiln_ir::{DType, Graph, Node, Result, Value};

use super::{is_active, passes_gradient, result};
use crate::dependence::marked_outputs;
use crate::{Builder, Sizes, Steps};

impl Builder {
    /// The inputs and the outputs of a copy of `body`, in which the inputs at `sources` are new.
    fn recompute(
        &mut self,
        body: &Graph,
        operands: &[Value],
        sources: &[usize],
    ) -> Result<[Vec<Value>; 2]> {
        self.literally(|b| {
            let mut inputs = operands.to_vec();
            for &at in sources {
                inputs[at] = b.duplicate(inputs[at])?;
            }
            let outputs = b.inline_with(body, &inputs, &mut Sizes::default())?;
            Ok([inputs, outputs])
        })
    }

    /// A second branch, in which each side carries gradients back.
    pub(super) fn branch_gradients(
        &mut self,
        node: &Node,
        bodies: &[Arc<Graph>; 2],
        of_results: &[(usize, Value)],
        wanted: &[usize],
    ) -> Result<Vec<Value>> {
        let wanted: Vec<usize> = wanted.iter().map(|at| at - 1).collect();
        let mut side = |body: &Graph| {
            let scope = self.begin_body();
            let forward = self.recompute(body, &node.operands[1..], &wanted);
            // A side that does not fit these sizes is a fault only if taken, here as before.
            let may_fail = forward.is_err();
            let gradients = forward.and_then(|[inputs, outputs]| {
                let seeds: Vec<_> = of_results.iter().map(|&(at, g)| (outputs[at], g)).collect();
                let sources: Vec<_> = wanted.iter().map(|&at| inputs[at]).collect();
                self.pull_back(&seeds, &sources, &FxHashSet::default())
            });
            let side = self.end_body(scope, gradients);
            if may_fail { Ok(side) } else { side.map(Ok) }
        };
        let sides = [side(&bodies[0])?, side(&bodies[1])?];
        self.branch(node.operands[0], sides)
    }

    /// A second scan, the other way, over the states that the first began its steps with. It carries
    /// the gradients of the state and the sums for what is fixed, and stacks those of the elements.
    pub(super) fn recur_gradients(
        &mut self,
        node: Value,
        body: &Graph,
        recurrence: &Recurrence,
        of_results: &[(usize, Value)],
        wanted: &[usize],
    ) -> Result<Vec<Value>> {
        let (operands, carried) = (self.graph[node].operands.clone(), recurrence.carried);
        let (varying, next) = (carried + recurrence.scanned, &body.outputs[..carried]);
        // A state that the result does not follow from is left out, since 0 times infinity is NaN.
        let mut active: Vec<bool> = (0..operands.len()).map(|at| wanted.contains(&at)).collect();
        marked_outputs(body, &mut active, next, &is_active);
        let roots = of_results.iter().map(|&(at, _)| recurrence.source(body, at));
        let reached = body.sources(roots, next, passes_gradient);
        let counts = |&at: &usize| {
            let input = body.inputs[at].value;
            active[at] && reached[input.position()] && body.dtype(input).is_float()
        };
        let [states, sums, elements] = [0..carried, varying..operands.len(), carried..varying]
            .map(|positions| positions.filter(counts).collect::<Vec<usize>>());
        let sources = [&states[..], &sums, &elements].concat();

        let mut initial = Vec::new();
        for &at in states.iter().chain(&sums) {
            let ty = self.ty(operands[at]).clone();
            let dtype = if at >= carried && ty.dtype.is_half() { DType::F32 } else { ty.dtype };
            let last = of_results.iter().find(|&&(own, _)| own == at && at < carried);
            initial.push(last.map_or_else(|| self.zeros(dtype, &ty.shape), |&(_, g)| Ok(g))?);
        }
        let stacks: Vec<_> = of_results.iter().filter(|&&(at, _)| at >= carried).collect();
        let history = (0..carried).map(|state| result(node, body.outputs.len() + state));
        let scanned = history.chain(operands[carried..varying].iter().copied());
        let scanned: Vec<Value> = scanned.chain(stacks.iter().map(|&&(_, g)| g)).collect();
        let steps = Steps { count: recurrence.steps.clone(), reverse: !recurrence.reverse };
        let results = self.recur(&steps, &initial, &scanned, |b, all| {
            let (so_far, read) = all.split_at(initial.len());
            let taken = [&read[..varying], &operands[varying..]].concat();
            let [inputs, outputs] = b.recompute(body, &taken, &sources)?;
            let yielded = [&outputs[..], &inputs[..carried]].concat();
            let seeded = states.iter().chain(stacks.iter().map(|(at, _)| at));
            let seeds = so_far[..states.len()].iter().chain(&read[varying..]);
            let seeds: Vec<_> = seeded.zip(seeds).map(|(&at, &g)| (yielded[at], g)).collect();
            let sources: Vec<Value> = sources.iter().map(|&at| inputs[at]).collect();
            let mut gradients = b.pull_back(&seeds, &sources, &FxHashSet::default())?;
            for (g, &sum) in gradients.iter_mut().zip(so_far).skip(states.len()) {
                *g = b.cast(*g, b.dtype(sum)).and_then(|g| b.add(sum, g))?;
            }
            Ok(gradients)
        })?;
        let gradient = |at: &usize| match sources.iter().position(|source| source == at) {
            Some(position) => Ok(results[position]),
            None => self.full_like(operands[*at], 0.0),
        };
        wanted.iter().map(gradient).collect()
    }
}
