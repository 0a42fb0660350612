//! Replaces each [`Op::Recur`] by one kernel if its body is small, and else by a `While`.
//!
//! What no wanted result follows from is dropped first: a gradient reads few of the stored states.

use std::borrow::Cow;
use std::cell::Cell;

use rustc_hash::FxHashMap;
use tensorkiln_ir::graph::{Binary, Compare, Recurrence};
use tensorkiln_ir::{Array, DType, Dim, Graph, Op, Result, Scalar, Symbol, TensorType, Value};

use super::simplify;
use crate::kernels::recurrence::in_registers;
use crate::rewrite::{Materialize, Rewriter, if_any_node, is_anchor, rewrite};

/// `graph` without recurrences.
pub fn lower_recurrences(graph: &Graph, strict: bool) -> Result<Cow<'_, Graph>> {
    let lowering = Lowering { strict, loops: Cell::new(0) };
    if_any_node(graph, |_, node| matches!(node.op, Op::Recur(..)), |graph| lowering.graph(graph))
}

/// Which inputs of a recurrence's body the `wanted` results and its effects follow from.
fn needed_inputs(body: &Graph, recurrence: &Recurrence, wanted: &[bool]) -> Vec<bool> {
    let results = (0..wanted.len()).filter(|&at| wanted[at]).map(|at| recurrence.source(body, at));
    let is_effect = |op: &Op| is_anchor(op) && !matches!(op, Op::Input(..));
    let effects = body.values().filter(|&value| is_effect(&body[value].op));
    let found = body.sources(results.chain(effects), &body.outputs[..recurrence.carried], |_| true);
    body.inputs.iter().map(|port| found[port.value.position()]).collect()
}

/// For each recurrence, which of its results are read.
fn wanted_results(graph: &Graph) -> FxHashMap<Value, Vec<bool>> {
    let mut live: Vec<bool> = graph.nodes().iter().map(|node| is_anchor(&node.op)).collect();
    graph.outputs.iter().for_each(|output| live[output.value.position()] = true);
    let mut wanted = FxHashMap::default();
    for value in graph.values() {
        if let Op::Recur(body, recurrence) = &graph[value].op {
            wanted.insert(value, vec![false; body.outputs.len() + recurrence.carried]);
        }
    }
    for value in graph.values().rev() {
        let node = &graph[value];
        let mut reads = vec![live[value.position()]; node.operands.len()];
        match &node.op {
            Op::Result(at) if let Some(all) = wanted.get_mut(&node.operands[0]) => {
                all[*at] |= reads[0]
            }
            Op::Recur(body, recurrence) => reads = needed_inputs(body, recurrence, &wanted[&value]),
            _ => {}
        }
        node.operands.iter().zip(reads).for_each(|(x, is_read)| live[x.position()] |= is_read);
    }
    wanted
}

fn kept<T: Clone>(all: &[T], keeps: &[bool]) -> Vec<T> {
    all.iter().zip(keeps).filter(|(_, keep)| **keep).map(|(it, _)| it.clone()).collect()
}

/// Adds the nodes and the guards of `body` to `into`, and gives its outputs.
fn splice(into: &mut Graph, body: &Graph, inputs: &[Value]) -> Result<Vec<Value>> {
    into.guards.extend_from_slice(&body.guards);
    let mut copies: Vec<Value> = Vec::new();
    for node in body.nodes() {
        let operands: Vec<Value> = node.operands.iter().map(|x| copies[x.position()]).collect();
        copies.push(if let Op::Input(at, _) = node.op {
            inputs[at]
        } else {
            into.push(node.op.clone(), &operands, &node.origin)?
        });
    }
    Ok(body.outputs.iter().map(|port| copies[port.value.position()]).collect())
}

fn zeros(new: &mut Rewriter, ty: &TensorType) -> Result<Value> {
    new.filled(Scalar::from_i64(ty.dtype, 0), &ty.shape)
}

struct Lowering {
    strict: bool,
    /// How many loops have named their step.
    loops: Cell<usize>,
}

impl Lowering {
    fn graph(&self, graph: &Graph) -> Result<Graph> {
        let wanted = wanted_results(graph);
        let mut results: FxHashMap<Value, Vec<Option<Value>>> = FxHashMap::default();
        let lowered = rewrite(graph, &|body| self.graph(body), &mut |new, old, operands| {
            let node = &graph[old];
            let own = match &node.op {
                Op::Recur(body, recurrence) => {
                    results.insert(
                        old,
                        self.recurrence(new, body, recurrence, operands, &wanted[&old])?,
                    );
                    None
                }
                Op::Result(at) if let Some(all) = results.get(&node.operands[0]) => all[*at],
                _ => return Ok(None),
            };
            // Zeros stand in for what nothing reads.
            own.map_or_else(|| zeros(new, &node.ty), Ok).map(Some)
        })?;
        simplify(&lowered)
    }

    fn recurrence(
        &self,
        new: &mut Rewriter,
        body: &Graph,
        recurrence: &Recurrence,
        operands: &[Value],
        wanted: &[bool],
    ) -> Result<Vec<Option<Value>>> {
        let (carried, inputs) = (recurrence.carried, needed_inputs(body, recurrence, wanted));
        if recurrence.steps == 0 {
            return Ok((0..wanted.len()).map(|at| operands[..carried].get(at).copied()).collect());
        }
        let outputs = [&inputs[..carried], &wanted[carried..body.outputs.len()]].concat();
        // Whatever reads an input that is not needed is dead, and `simplify` drops it.
        let (mut pruned, mut taken) = (Graph::default(), Vec::new());
        for (port, &is_needed) in body.inputs.iter().zip(&inputs) {
            let ty = body[port.value].ty.clone();
            let unread = Materialize::op(&ty);
            taken.push(if is_needed {
                pruned.input("", ty)?
            } else {
                pruned.push(unread, &[], &new.origin)?
            });
        }
        let yielded = splice(&mut pruned, body, &taken)?;
        kept(&yielded, &outputs).into_iter().for_each(|value| pruned.output("", value));
        let (states, elements, _) = recurrence.split(&inputs);
        let [carried, scanned] = [states, elements].map(|all| all.iter().filter(|it| **it).count());
        let (body, recurrence) =
            (simplify(&pruned)?, Recurrence { carried, scanned, ..recurrence.clone() });
        let (operands, exists) = (kept(operands, &inputs), [&outputs, states].concat());
        let wanted = kept(wanted, &exists);
        let mut results =
            match in_registers(new, (&body, &recurrence), &operands, &wanted, self.strict)? {
                Some(results) => results.into_iter(),
                None => self.as_loop(new, &body, &recurrence, &operands, &wanted)?.into_iter(),
            };
        Ok(exists.into_iter().map(|exists| exists.then(|| results.next())??).collect())
    }

    /// A loop that carries a count of its passes, the state, and the wanted stacks.
    fn as_loop(
        &self,
        new: &mut Rewriter,
        body: &Graph,
        recurrence: &Recurrence,
        operands: &[Value],
        wanted: &[bool],
    ) -> Result<Vec<Option<Value>>> {
        let (Recurrence { steps, carried, .. }, origin) = (recurrence, new.origin.clone());
        let (initial, others) = operands.split_at(*carried);
        let mut state = [
            &[new.emit(Op::Constant(Array::scalar(Scalar::from_i64(DType::I64, 0))), &[])?],
            initial,
        ]
        .concat();
        for ty in kept(&recurrence.results(body)[*carried..], &wanted[*carried..]) {
            state.push(zeros(new, &ty)?);
        }
        let (mut pass, mut inputs) = (Graph::default(), Vec::new());
        for &x in state.iter().chain(others) {
            inputs.push(pass.input("", new.graph[x].ty.clone())?);
        }
        let number = self.loops.replace(self.loops.get() + 1);
        let made = Symbol::late(&format!("@{number}"), (steps - 1).maximum(0).upper_bound());
        let mut push = |op, operands: &[Value]| pass.push(op, operands, &origin);
        push(Op::DefineSize(made.clone()), &inputs[..1])?;
        let step = if recurrence.reverse { steps - Dim::from(made) - 1 } else { made.into() };
        let mut taken = [&inputs[1..=*carried], &inputs[state.len()..]].concat();
        for (x, port) in taken.iter_mut().zip(&body.inputs).skip(*carried).take(recurrence.scanned)
        {
            let one =
                push(Op::Slice { axis: 0, start: step.clone(), step: 1, size: Dim::ONE }, &[*x])?;
            *x = push(Op::Reshape(body.shape(port.value).to_vec()), &[one])?;
        }
        let mut next = splice(&mut pass, body, &taken)?;
        let elements = [next.split_off(*carried), taken[..*carried].to_vec()].concat();
        for (element, &stack) in
            kept(&elements, &wanted[*carried..]).into_iter().zip(&inputs[1 + carried..])
        {
            let shape = [&[Dim::ONE], pass.shape(element)].concat();
            let mut starts = vec![Dim::ZERO; shape.len()];
            starts[0] = step.clone();
            let row = pass.push(Op::Reshape(shape), &[element], &origin)?;
            next.push(pass.push(Op::UpdateSlice(starts), &[stack, row], &origin)?);
        }
        let mut push = |op, operands: &[Value]| pass.push(op, operands, &origin);
        let one = push(Op::Constant(Array::scalar(Scalar::from_i64(DType::I64, 1))), &[])?;
        let count = push(Op::Binary(Binary::Add), &[inputs[0], one])?;
        let again = is_below(count, steps, push)?;
        [again, count].into_iter().chain(next).for_each(|value| pass.output("", value));
        let first = is_below(state[0], steps, |op, operands| new.emit(op, operands))?;
        let node = new
            .emit(Op::While(self.graph(&pass)?.into()), &[&[first], &state[..], others].concat())?;
        let mut positions = 1..;
        let result = |(at, &is_wanted): (usize, &bool)| {
            let position = (at < *carried || is_wanted).then(|| positions.next()).flatten();
            position.map(|position| new.emit(Op::Result(position), &[node])).transpose()
        };
        wanted.iter().enumerate().map(result).collect()
    }
}

fn is_below(
    count: Value,
    steps: &Dim,
    mut add: impl FnMut(Op, &[Value]) -> Result<Value>,
) -> Result<Value> {
    let limit = add(Op::Sizes(vec![steps.clone()]), &[])
        .and_then(|it| add(Op::Reshape(Vec::new()), &[it]))?;
    add(Op::Compare(Compare::Lt), &[count, limit])
}
