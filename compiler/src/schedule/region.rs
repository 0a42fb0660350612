//! The actions of one graph, outermost or nested: which buffer holds each value, and for how long.

use std::collections::BTreeSet;

use rustc_hash::{FxHashMap, FxHashSet};
use tensorkiln_ir::graph::{Condition, Guard};
use tensorkiln_ir::limits::MAX_TENSOR_BYTES;
use tensorkiln_ir::program::{Action, Buffer, BufferData};
use tensorkiln_ir::{DType, Dim, Graph, Op, Symbol, TensorType, Value};

use super::{Scheduler, is_late};
use crate::bind::BoundKernel;
use crate::fused::Region;
use crate::stage::index::estimate;

/// The last use of a value that the graph yields.
const YIELDED: usize = usize::MAX;

/// A call that has only so much left to do need not stop for a cancel.
const FINAL_CYCLES: f64 = 1e6;

pub struct RegionScheduler<'s, 'a> {
    pub scheduler: &'s mut Scheduler<'a>,
    pub graph: &'s Graph,
    pub actions: Vec<Action>,
    /// Inputs whose buffers may be updated in place: what a loop carries.
    pub writable: Vec<Buffer>,
    pub region: &'s Region<'s, BoundKernel>,
    buffers: FxHashMap<Value, Buffer>,
    /// The temporaries that are alive, and are this body's to destroy.
    pub owned: BTreeSet<Buffer>,
    pub last_use: Vec<usize>,
    /// The outputs that kernels write directly.
    destinations: FxHashMap<Value, Buffer>,
    /// The guards that are yet to be checked, by a late size that each waits for.
    waiting: FxHashMap<Symbol, Vec<Guard>>,
}

impl<'s, 'a> RegionScheduler<'s, 'a> {
    pub fn new(
        scheduler: &'s mut Scheduler<'a>,
        region: &'s Region<'s, BoundKernel>,
        inputs: &[Buffer],
    ) -> Self {
        let Region { graph, kernels, .. } = region;
        let mut last_use: Vec<usize> = (0..graph.nodes().len()).collect();
        let by_kernels = kernels.iter().flat_map(|kernel| {
            kernel.inputs.iter().chain(&kernel.outputs).map(|&value| (value, kernel.root))
        });
        let by_nodes = graph
            .values()
            .flat_map(|user| graph.buffer_operands(user).map(move |value| (value, user)));
        for (value, user) in by_kernels.chain(by_nodes) {
            last_use[value.position()] = last_use[value.position()].max(user.position());
        }
        for output in &graph.outputs {
            last_use[graph.before_reshapes(output.value).position()] = YIELDED;
        }
        Self {
            scheduler,
            graph,
            actions: Vec::new(),
            writable: Vec::new(),
            region,
            buffers: graph
                .inputs
                .iter()
                .map(|input| input.value)
                .zip(inputs.iter().copied())
                .collect(),
            owned: BTreeSet::new(),
            last_use,
            destinations: FxHashMap::default(),
            waiting: FxHashMap::default(),
        }
    }

    /// Lets kernels write the graph's outputs straight into the caller's buffers, where that is safe.
    pub fn aim_at(&mut self, outputs: &[Buffer]) {
        let graph = self.graph;
        let may_fail = |value: &Value| {
            let node = &graph[*value];
            let unplanned = is_late(&node.ty) && node.ty.bytes().upper_bound().is_none();
            unplanned
                || matches!(node.op, Op::If { .. } | Op::While(_) | Op::Call(_) | Op::DefineSize(_))
        };
        let faulting = self
            .region
            .kernels
            .iter()
            .filter(|kernel| !kernel.faults.is_empty())
            .map(|kernel| kernel.root);
        let last_fault = graph.values().filter(may_fail).chain(faulting).max();
        let allocates = self.scheduler.options.fenced
            || graph.outputs.iter().any(|output| is_late(&graph[output.value].ty));
        let writers: FxHashMap<Value, &BoundKernel> = self
            .region
            .kernels
            .iter()
            .flat_map(|kernel| kernel.outputs.iter().map(move |&value| (value, kernel)))
            .collect();
        let later_work = self.work_before_commit();
        for (position, (output, &buffer)) in graph.outputs.iter().zip(outputs).enumerate() {
            let value = graph.before_reshapes(output.value);
            let Some(kernel) = writers.get(&value).filter(|_| !is_late(&graph[output.value].ty))
            else {
                continue;
            };
            let safe =
                graph.states.iter().find(|state| state.output == position).is_none_or(|state| {
                    let old = graph.inputs[state.input].value;
                    let dead = self.last_use[old.position()] <= kernel.root.position()
                        && !kernel.inputs.contains(&old);
                    // Once state has changed, the call must end, and can no longer be cancelled.
                    let copy = estimate(&graph[old].ty.bytes());
                    let ends_soon = later_work[&kernel.root] <= (8.0 * copy).max(FINAL_CYCLES);
                    let succeeds = last_fault < Some(kernel.root) && !allocates && ends_soon;
                    dead && (state.append_only || succeeds)
                });
            if safe {
                self.destinations.entry(value).or_insert(buffer);
            }
        }
    }

    /// For each kernel, the cycles of the later ones that do not write state.
    fn work_before_commit(&self) -> FxHashMap<Value, f64> {
        let graph = self.graph;
        let outputs = graph.states.iter().map(|state| graph.outputs[state.output].value);
        let states: FxHashSet<Value> = outputs.map(|value| graph.before_reshapes(value)).collect();
        let kernels = self.region.kernels.iter().rev().filter(|_| !states.is_empty());
        let totals = kernels.scan(0.0, |later, kernel| {
            let own =
                kernel.blueprint.filter(|_| !kernel.outputs.iter().any(|it| states.contains(it)));
            let own = own.map_or(0.0, |id| estimate(&self.scheduler.kernels[id].cycles));
            Some((kernel.root, std::mem::replace(later, *later + own)))
        });
        totals.collect()
    }

    /// Schedules every node, and gives the buffers of the graph's outputs.
    pub fn run(&mut self) -> Vec<Buffer> {
        let graph = self.graph;
        graph.guards.iter().cloned().chain(size_limits(graph)).for_each(|guard| self.check(guard));
        let mut kernels = self.region.kernels.iter().peekable();
        let mut results: FxHashMap<Value, Vec<(usize, Value)>> = FxHashMap::default();
        for value in graph.values() {
            if let Op::Result(position) = graph[value].op {
                results.entry(graph[value].operands[0]).or_default().push((position, value));
            }
        }
        for value in graph.values() {
            let mut touched: Vec<Value> = graph.buffer_operands(value).collect();
            if let Some(kernel) = kernels.next_if(|kernel| kernel.root == value) {
                touched.extend(kernel.inputs.iter().chain(&kernel.outputs));
                self.kernel(kernel);
            } else if let Some(buffers) = self.control(value) {
                let taken = results.remove(&value).unwrap_or_default();
                for (position, buffer) in buffers.into_iter().enumerate() {
                    let named = taken.iter().find(|(wanted, _)| *wanted == position);
                    let own = graph[value].op.results().is_none().then_some(value);
                    match named.map(|&(_, result)| result).or(own) {
                        Some(result) => _ = self.buffers.insert(result, buffer),
                        None => self.destroy(buffer),
                    }
                }
            }
            for value_read in touched.into_iter().chain([value]) {
                if self.last_use[value_read.position()] == value.position()
                    && let Some(buffer) = self.buffers.remove(&value_read)
                {
                    self.destroy(buffer);
                }
            }
        }
        graph.outputs.iter().map(|output| self.buffer(output.value)).collect()
    }

    /// The actions, ending with the destruction of every temporary that is left.
    pub fn finish(mut self) -> Vec<Action> {
        self.actions.extend(self.owned.into_iter().map(Action::DestroyTmp));
        self.actions
    }

    fn kernel(&mut self, kernel: &BoundKernel) {
        let (graph, root) = (self.graph, kernel.root);
        for &value in &kernel.outputs {
            let updated = graph.buffer_operands(value).next();
            let in_place = updated.filter(|old| {
                let (buffer, dies) =
                    (self.buffers[old], self.last_use[old.position()] == root.position());
                let ours = self.owned.contains(&buffer) || self.writable.contains(&buffer);
                ours && dies && !kernel.inputs.contains(old)
            });
            let buffer = match (self.destinations.get(&value).copied(), in_place) {
                (Some(destination), _) => destination,
                (None, Some(old)) => {
                    self.buffers.remove(&old).unwrap_or_else(|| self.create(&graph[value].ty))
                }
                (None, None) => self.create(&graph[value].ty),
            };
            if let Some(&old) = updated.and_then(|old| self.buffers.get(&old)) {
                self.copy(old, buffer);
            }
            self.buffers.insert(value, buffer);
        }
        let buffers = |values: &[Value]| values.iter().map(|value| self.buffers[value]).collect();
        let (mut inputs, outputs): (Vec<_>, _) =
            (buffers(&kernel.inputs), buffers(&kernel.outputs));
        let prologue = kernel.blueprint.and_then(|id| self.scheduler.kernels[id].prologue.as_ref());
        let ty = prologue.map(|(_, bytes)| TensorType::new(DType::U8, [bytes]));
        let shared = ty.map(|ty| self.create(&ty));
        inputs.extend(shared);
        self.actions.extend(self.scheduler.calls(kernel, inputs, outputs));
        shared.into_iter().for_each(|buffer| self.destroy(buffer));
    }

    pub fn buffer(&self, value: Value) -> Buffer {
        self.buffers[&self.graph.before_reshapes(value)]
    }

    pub fn data(&self, buffer: Buffer) -> &BufferData {
        &self.scheduler.program.buffers[buffer]
    }

    pub fn create(&mut self, ty: &TensorType) -> Buffer {
        let buffer = self.scheduler.temporary(ty);
        self.actions.push(Action::CreateTmp(buffer));
        self.adopt(buffer);
        buffer
    }

    /// Takes on the duty to destroy a temporary.
    pub fn adopt(&mut self, buffer: Buffer) {
        self.owned.insert(buffer);
    }

    pub fn destroy(&mut self, buffer: Buffer) {
        if self.owned.remove(&buffer) {
            self.actions.push(Action::DestroyTmp(buffer));
        }
    }

    pub fn copy(&mut self, from: Buffer, to: Buffer) {
        let bytes = self.data(to).ty.bytes();
        if from != to && bytes != 0 {
            self.actions.push(Action::Copy { from, to, bytes });
        }
    }

    /// A new temporary with the contents of `buffer`.
    pub fn duplicate(&mut self, buffer: Buffer) -> Buffer {
        let copy = self.create(&self.data(buffer).ty.clone());
        self.copy(buffer, copy);
        copy
    }

    /// Checks `guard` now, or once all of its sizes have values.
    pub fn check(&mut self, guard: Guard) {
        let symbols = guard.condition.dims().map(Dim::symbols).concat();
        if let Some(missing) = symbols
            .into_iter()
            .find(|symbol| symbol.is_late() && !self.scheduler.defined.contains(symbol))
        {
            return self.waiting.entry(missing).or_default().push(guard);
        }
        if guard.condition.decide() != Some(true) {
            let status = self.scheduler.status(guard.message.to_string());
            self.actions.push(Action::Check { guard, status });
        }
    }

    /// Notes that `sizes` have values from here on.
    pub fn define(&mut self, sizes: &[Symbol]) {
        self.scheduler.defined.extend(sizes.iter().cloned());
        for size in sizes {
            self.waiting.remove(size).into_iter().flatten().for_each(|guard| self.check(guard));
        }
    }
}

/// Guards that keep every tensor, stored or not, small enough that its indices cannot overflow.
fn size_limits(graph: &Graph) -> impl Iterator<Item = Guard> {
    let mut seen = FxHashSet::default();
    graph.nodes().iter().filter_map(move |node| {
        let symbolic = node.ty.shape.iter().any(|size| size.as_const().is_none());
        let count = symbolic.then(|| node.ty.count()).filter(|count| seen.insert(count.clone()))?;
        let condition = Condition::AtMost(count * node.ty.dtype.size(), MAX_TENSOR_BYTES.into());
        let message = format!(
            "{}: {} is too large: the limit is {MAX_TENSOR_BYTES} bytes",
            node.origin, node.ty
        );
        Some(Guard { condition, message: message.into() })
    })
}
