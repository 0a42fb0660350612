//! The nodes that are actions of their own: branches, loops, late sizes and calls to the host.
//!
//! A buffer that the host allocated is handed into and out of a body, and not copied. So a list
//! that grows in place stays linear, however deep in branches and loops it is written.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tensorkiln_ir::graph::{Condition, Guard, HostCall};
use tensorkiln_ir::program::{Action, Buffer, Place};
use tensorkiln_ir::{Dim, Graph, Op, Symbol, TensorType, Value};

use super::is_late;
use super::region::RegionScheduler;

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

impl RegionScheduler<'_, '_> {
    /// Schedules `value` if it is such a node, and gives the buffers of its results.
    pub fn control(&mut self, value: Value) -> Option<Vec<Buffer>> {
        let node = &self.graph[value];
        let operands = |body: &Self| {
            node.operands.iter().map(|&operand| body.buffer(operand)).collect::<Vec<_>>()
        };
        Some(match &node.op {
            Op::DefineSize(size) => {
                let message = format!("{}: a size or a position is out of range", node.origin);
                let status = self.scheduler.status(message);
                let from = self.duplicate(operands(self)[0]);
                self.actions.push(Action::ReadSize { size: size.clone(), from, status });
                self.define(std::slice::from_ref(size));
                vec![from]
            }
            Op::If { results, .. } => self.branch(value, results, &operands(self)),
            &Op::RandomKey { stream } => {
                let to = self.create(&node.ty);
                self.actions.push(Action::MakeKey { stream, to });
                self.scheduler.program.is_random = true;
                vec![to]
            }
            Op::While(_) => self.repeat(value, &operands(self)),
            Op::Call(call) => self.call_host(value, call),
            _ => return None,
        })
    }

    fn set_sizes(&mut self, sizes: Vec<(Symbol, Dim)>) {
        // Memory is planned at the bounds, so none is taken on trust.
        for (size, value) in &sizes {
            if let Some(bound) = size.bound() {
                let condition = Condition::AtMost(value.clone(), bound.clone());
                let message = "a size that a branch or a loop yields exceeds its bound".into();
                self.check(Guard { condition, message });
            }
        }
        if !sizes.is_empty() {
            self.actions.push(Action::SetSizes(sizes));
        }
    }

    /// Whether the buffer's memory can be had only once its late sizes have their values.
    fn follows_sizes(&self, buffer: Buffer) -> bool {
        matches!(self.data(buffer).place, Place::Allocated(_)) && is_late(&self.data(buffer).ty)
    }

    /// The buffers that follow sizes, and that the node of `value` takes once and is last to read.
    fn dying(&self, value: Value) -> Vec<Buffer> {
        let operands: Vec<Value> = self.graph.buffer_operands(value).collect();
        let mut uses: FxHashMap<Value, usize> = FxHashMap::default();
        operands.iter().for_each(|&operand| *uses.entry(operand).or_default() += 1);
        let dies = |x: &Value| uses[x] == 1 && self.last_use[x.position()] == value.position();
        let buffers = operands.into_iter().filter(dies).map(|operand| self.buffer(operand));
        buffers.filter(|&buffer| self.can_give(buffer)).collect()
    }

    fn can_give(&self, buffer: Buffer) -> bool {
        self.owned.contains(&buffer) && self.follows_sizes(buffer)
    }

    /// Fills each target from its source, which ends its life if it is ours to give. A target that
    /// follows sizes starts its life here.
    fn hand_over(&mut self, pairs: Vec<(Buffer, Buffer)>, may_give: impl Fn(Buffer) -> bool) {
        let mut moves = Vec::new();
        for (from, to) in pairs {
            if self.follows_sizes(to) {
                if may_give(from) && self.can_give(from) {
                    self.owned.remove(&from);
                    moves.push(Action::Move { from, to });
                    continue;
                }
                self.actions.push(Action::CreateTmp(to));
            }
            self.copy(from, to);
        }
        // Last, since a source may also be copied to another target.
        self.actions.extend(moves);
    }

    fn branch(&mut self, value: Value, types: &[TensorType], operands: &[Buffer]) -> Vec<Buffer> {
        let results = self.results(types);
        let mut dying = self.dying(value);
        dying.retain(|&buffer| buffer != operands[0]);
        let (mut arms, mut defined) = ([Vec::new(), Vec::new()], Vec::new());
        for (region, actions) in self.region.nested[&value].iter().zip(&mut arms) {
            let mut arm = RegionScheduler::new(self.scheduler, region, &operands[1..]);
            arm.owned.extend(&dying);
            let values = arm.run();
            let sizes = passed_sizes(types, output_types(region.graph));
            defined.extend(sizes.iter().map(|(size, _)| size.clone()));
            arm.set_sizes(sizes);
            arm.hand_over(values.into_iter().zip(results.iter().copied()).collect(), |_| true);
            *actions = arm.finish();
        }
        self.actions.push(Action::If { condition: operands[0], arms });
        dying.iter().for_each(|buffer| _ = self.owned.remove(buffer));
        results.iter().for_each(|&result| self.adopt(result));
        self.define(&defined);
        results
    }

    /// New buffers, of which those that do not follow sizes start their lives.
    fn results(&mut self, types: &[TensorType]) -> Vec<Buffer> {
        let results: Vec<Buffer> = types.iter().map(|ty| self.scheduler.temporary(ty)).collect();
        for &result in &results {
            if !self.follows_sizes(result) {
                self.actions.push(Action::CreateTmp(result));
            }
        }
        results
    }

    fn repeat(&mut self, value: Value, operands: &[Buffer]) -> Vec<Buffer> {
        let (node, region) = (&self.graph[value], &self.region.nested[&value][0]);
        let types = node.op.results().unwrap_or_default();
        let first =
            passed_sizes(&types, node.operands[1..].iter().map(|&operand| &self.graph[operand].ty));
        let varying: Vec<Symbol> = first.iter().map(|(size, _)| size.clone()).collect();
        self.set_sizes(first);
        let condition = self.create(&self.graph[node.operands[0]].ty);
        self.copy(operands[0], condition);
        let (carried, dying) = (self.results(&types), self.dying(value));
        let pairs = operands[1..].iter().copied().zip(carried.iter().copied());
        self.hand_over(pairs.collect(), |buffer| dying.contains(&buffer));
        carried.iter().for_each(|&buffer| self.adopt(buffer));
        self.scheduler.defined.extend(varying.iter().cloned());

        let inputs = [&carried[..], &operands[1 + carried.len()..]].concat();
        let allocated: Vec<Buffer> =
            carried.iter().copied().filter(|&buffer| self.follows_sizes(buffer)).collect();
        let mut body = RegionScheduler::new(self.scheduler, region, &inputs);
        body.writable.clone_from(&carried);
        body.owned.extend(&allocated);
        let next = body.run();
        let targets = [condition].into_iter().chain(carried.iter().copied());
        let (kept, mut changed): (Vec<_>, Vec<_>) =
            next.into_iter().zip(targets).partition(|(from, to)| from == to);
        // A value that moves from one carried buffer to another must be saved before any is written.
        for (from, _) in &mut changed {
            if carried.contains(from) {
                *from = body.duplicate(*from);
            }
        }
        kept.iter().for_each(|(buffer, _)| _ = body.owned.remove(buffer));
        allocated.into_iter().for_each(|buffer| body.destroy(buffer));
        body.set_sizes(passed_sizes(&types, output_types(region.graph).skip(1)));
        body.hand_over(changed, |_| true);
        let body = body.finish();
        self.actions.push(Action::While { condition, body });
        self.destroy(condition);
        self.define(&varying);
        carried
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
