//! The nodes that are actions of their own: branches, loops, late sizes and calls to the host.

use std::sync::Arc;

use tensorkiln_ir::graph::HostCall;
use tensorkiln_ir::program::{Action, Buffer, Place};
use tensorkiln_ir::{Dim, Graph, Op, Result, Symbol, TensorType, Value};

use super::body::Body;
use super::is_late;

/// The sizes of `types` that are defined by passing values of the types `given`, with those values.
fn passed_sizes<'t>(
    types: &[TensorType],
    given: impl Iterator<Item = &'t TensorType>,
) -> Vec<(Symbol, Dim)> {
    let axes = types.iter().zip(given).flat_map(|(ty, given)| ty.shape.iter().zip(&given.shape));
    let differing = axes.filter(|(size, given)| size != given);
    differing.filter_map(|(size, given)| Some((size.as_symbol()?.clone(), given.clone()))).collect()
}

fn output_types(graph: &Graph) -> impl Iterator<Item = &TensorType> {
    graph.outputs.iter().map(|output| &graph[output.value].ty)
}

impl Body<'_, '_> {
    /// Schedules `value` if it is such a node, and gives the buffers of its results.
    pub fn control(&mut self, value: Value) -> Result<Option<Vec<Buffer>>> {
        let node = &self.graph[value];
        let operands = |body: &Self| {
            node.operands.iter().map(|&operand| body.buffer(operand)).collect::<Vec<_>>()
        };
        Ok(Some(match &node.op {
            Op::DefineSize(size) => {
                let range = size
                    .bound()
                    .map_or("negative".to_owned(), |bound| format!("outside 0 to {bound}"));
                let status = self
                    .scheduler
                    .status(format!("{}: a size or a position is {range}", node.origin));
                let from = self.duplicate(operands(self)[0]);
                self.actions.push(Action::ReadSize { size: size.clone(), from, status });
                self.define(std::slice::from_ref(size));
                vec![from]
            }
            Op::If { bodies, results } => self.branch(bodies, results, &operands(self))?,
            Op::While(body) => self.repeat(value, body, &operands(self))?,
            Op::Call(call) => self.call_host(value, call),
            _ => return Ok(None),
        }))
    }

    fn set_sizes(&mut self, sizes: Vec<(Symbol, Dim)>) {
        if !sizes.is_empty() {
            self.actions.push(Action::SetSizes(sizes));
        }
    }

    /// Whether the buffer's memory can be had only once its late sizes have their values.
    fn follows_sizes(&self, buffer: Buffer) -> bool {
        matches!(self.data(buffer).place, Place::Allocated(_)) && is_late(&self.data(buffer).ty)
    }

    fn branch(
        &mut self,
        bodies: &[Arc<Graph>; 2],
        types: &[TensorType],
        operands: &[Buffer],
    ) -> Result<Vec<Buffer>> {
        let results: Vec<Buffer> = types.iter().map(|ty| self.scheduler.temporary(ty)).collect();
        let (inside, before): (Vec<Buffer>, Vec<Buffer>) =
            results.iter().partition(|&&result| self.follows_sizes(result));
        self.actions.extend(before.into_iter().map(Action::CreateTmp));
        let (mut arms, mut defined) = ([Vec::new(), Vec::new()], Vec::new());
        for (graph, actions) in bodies.iter().zip(&mut arms) {
            let mut arm = Body::new(self.scheduler, graph, &operands[1..]);
            let values = arm.run()?;
            let sizes = passed_sizes(types, output_types(graph));
            defined.extend(sizes.iter().map(|(size, _)| size.clone()));
            arm.set_sizes(sizes);
            arm.actions.extend(inside.iter().copied().map(Action::CreateTmp));
            values.into_iter().zip(&results).for_each(|(from, &to)| arm.copy(from, to));
            *actions = arm.finish();
        }
        self.actions.push(Action::If { condition: operands[0], arms });
        results.iter().for_each(|&result| self.adopt(result));
        self.define(&defined);
        Ok(results)
    }

    fn repeat(&mut self, value: Value, graph: &Graph, operands: &[Buffer]) -> Result<Vec<Buffer>> {
        let node = &self.graph[value];
        let types = node.op.results().unwrap_or_default();
        let first =
            passed_sizes(&types, node.operands[1..].iter().map(|&operand| &self.graph[operand].ty));
        let varying: Vec<Symbol> = first.iter().map(|(size, _)| size.clone()).collect();
        self.set_sizes(first);
        let condition = self.duplicate(operands[0]);
        let carried: Vec<Buffer> = types.iter().map(|ty| self.create(ty)).collect();
        operands[1..].iter().zip(&carried).for_each(|(&from, &to)| self.copy(from, to));
        self.scheduler.defined.extend(varying.iter().cloned());

        let inputs = [&carried[..], &operands[1 + carried.len()..]].concat();
        let mut body = Body::new(self.scheduler, graph, &inputs);
        body.writable.clone_from(&carried);
        let mut next = body.run()?;
        let targets = [&[condition], &carried[..]].concat();
        let sizes = passed_sizes(&types, output_types(graph).skip(1));
        let is_resized = |body: &Body<'_, '_>, buffer: Buffer| {
            let symbols = body.data(buffer).ty.bytes().symbols();
            body.follows_sizes(buffer) && sizes.iter().any(|(size, _)| symbols.contains(size))
        };
        let resized: Vec<Buffer> =
            carried.iter().copied().filter(|&buffer| is_resized(&body, buffer)).collect();
        // A value that moves from one carried buffer to another must be saved before any is written.
        for (from, to) in next.iter_mut().zip(&targets) {
            if carried.contains(from) && (from != to || resized.contains(from)) {
                *from = body.duplicate(*from);
            }
        }
        body.set_sizes(sizes);
        body.actions.extend(
            resized
                .iter()
                .flat_map(|&buffer| [Action::DestroyTmp(buffer), Action::CreateTmp(buffer)]),
        );
        next.into_iter().zip(targets).for_each(|(from, to)| body.copy(from, to));
        let body = body.finish();
        self.actions.push(Action::While { condition, body });
        self.destroy(condition);
        self.define(&varying);
        Ok(carried)
    }

    fn call_host(&mut self, value: Value, call: &Arc<HostCall>) -> Vec<Buffer> {
        let (node, mut reshaped) = (&self.graph[value], Vec::new());
        // The host sees a buffer's shape, which a reshape does not change.
        let input = |&operand: &Value| {
            let (buffer, ty) = (self.buffer(operand), &self.graph[operand].ty);
            if self.data(buffer).ty == *ty {
                return buffer;
            }
            let copy = self.create(ty);
            self.copy(buffer, copy);
            reshaped.push(copy);
            copy
        };
        let inputs = node.operands.iter().map(input).collect();
        let outputs: Vec<Buffer> = call.results.iter().map(|ty| self.create(ty)).collect();
        let status =
            self.scheduler.status(format!("{}: the EnvFunc {:?} failed", node.origin, call.name));
        let index = self.scheduler.program.host_calls.len();
        self.scheduler.program.host_calls.push(call.clone());
        self.actions.push(Action::CallHost { index, inputs, outputs: outputs.clone(), status });
        reshaped.into_iter().for_each(|buffer| self.destroy(buffer));
        outputs
    }
}
