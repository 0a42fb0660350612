//! One call of a kernel: its record in params, its blobs, and the function that it shares with
//! every kernel like it.

use std::collections::hash_map::Entry;
use std::sync::{Arc, OnceLock};

use rustc_hash::FxHashMap;
use tensorkiln_ir::abi::ALIGNMENT;
use tensorkiln_ir::program::{Action, Blob, Buffer, Call};
use tensorkiln_ir::{Array, Dim, Graph, Program, Result, Target, Value, ensure};

use super::Scheduler;
use crate::fuse::expr::Expr;
use crate::fuse::kernel::{Body, Kernel, Role};
use crate::lower::{Blueprint, Lowered, Routine, Source, lower};
use crate::{Share, weights};

/// A constant up to this size is copied into each record that needs it. A larger one is a blob.
const RECORD_BYTES: usize = 8192;

#[derive(Default)]
pub struct Calls {
    /// Each distinct kernel, with its number.
    known: FxHashMap<Blueprint, usize>,
    /// The position of each blob, by its recipe and its sources.
    blobs: FxHashMap<(Option<Arc<Graph>>, Vec<Array>), usize>,
}

impl Calls {
    /// Lowers the kernels into `program`, with each micro-kernel that they call, and tells the calls
    /// what their functions need.
    pub fn finish(self, program: &mut Program, target: &Target, share: Share<'_>) -> Result<()> {
        let mut kernels: Vec<_> = self.known.iter().collect();
        kernels.sort_unstable_by_key(|&(_, &number)| number);
        let results: Vec<_> = kernels.iter().map(|_| OnceLock::new()).collect();
        share(kernels.len(), &|number| {
            let blueprint = kernels[number].0;
            let name = name_of(&blueprint.body, number);
            results[number].get_or_init(|| lower(blueprint, &name, target));
        });
        let all =
            results.into_iter().filter_map(OnceLock::into_inner).collect::<Result<Vec<_>>>()?;
        let by_name = all.iter().map(|lowered| (&*lowered.function.name, lowered)).collect();
        complete(&mut program.sequence, &by_name);

        let mut routines: Vec<Routine> = Vec::new();
        for lowered in all {
            program.module.functions.push(lowered.function);
            for routine in lowered.routines {
                if !routines.iter_mut().any(|known| known.absorb(routine)) {
                    routines.push(routine);
                }
            }
        }
        program
            .module
            .functions
            .extend(routines.into_iter().map(|routine| routine.generate(target)));
        Ok(())
    }
}

fn complete(actions: &mut [Action], by_name: &FxHashMap<&str, &Lowered>) {
    for action in actions {
        match action {
            Action::CallFunction(call) | Action::TransposeTensor(call) => {
                let lowered = by_name[&*call.func_name];
                call.sizes.clone_from(&lowered.sizes);
                call.tasks = lowered.tasks.clone();
                call.scratch_bytes = lowered.scratch_bytes.clone();
                call.operations = lowered.operations.clone();
                call.cycles = lowered.cycles.clone();
            }
            Action::If { arms, .. } => arms.iter_mut().for_each(|arm| complete(arm, by_name)),
            Action::While { body, .. } => complete(body, by_name),
            _ => {}
        }
    }
}

/// Whether the kernel only moves elements, and not in the order in which they lie.
fn is_transposition(body: &Body) -> bool {
    let Body::Loops(loops) = body else { return false };
    match &loops.stages[..] {
        [stage] => matches!(&stage.exprs[..], [(Expr::Load(from), _), (Expr::Keep(to, _), _)]
        if stage.indices.len() > 1 && stage.indices.last().is_some_and(|last| {
            from.offset.linear_in(last).map(|(_, stride)| stride) != to.offset.linear_in(last).map(|(_, stride)| stride)
        })),
        _ => false,
    }
}

fn name_of(body: &Body, number: usize) -> String {
    let kind = match body {
        Body::Loops(_) if is_transposition(body) => "transpose",
        Body::Loops(loops) if loops.ordered => "scatter",
        Body::Loops(loops) if loops.stages.len() > 1 => "rows",
        Body::Loops(_) => "loop",
        Body::Product(_) => "product",
        Body::Stencil(stencil) if stencil.winograd.is_some() => "winograd",
        Body::Stencil(_) => "depthwise",
        Body::RowBlock(_) => "row_block",
        Body::Sort { .. } => "sort",
        Body::Records { .. } => "quantize",
    };
    format!("{kind}_{number}")
}

impl Scheduler<'_> {
    /// The action that runs `kernel`. `buffer` gives where a value is, unless it is a constant.
    pub(super) fn call(
        &mut self,
        graph: &Graph,
        kernel: Kernel,
        buffer: &dyn Fn(Value) -> Option<Buffer>,
    ) -> Result<Action> {
        let origin = &graph[kernel.root].origin;
        ensure!(!kernel.body.has_overflowed(), "{origin}: an index is too large to compute");
        let param_start_offset = self.program.params.len();
        let with_role = |role: Role| kernel.slots.iter().filter(move |slot| slot.1 == role);
        let outputs: Vec<Buffer> =
            with_role(Role::Write).filter_map(|slot| buffer(slot.0)).collect();
        let (mut inputs, mut written, mut slots) = (Vec::new(), 0, Vec::new());
        for &(value, role) in &kernel.slots {
            let source = match role {
                Role::Passed => Source::Scratch,
                Role::Write => {
                    written += 1;
                    Source::Argument(written - 1)
                }
                Role::Read => match buffer(value) {
                    Some(input) => {
                        inputs.push(input);
                        Source::Argument(outputs.len() + inputs.len() - 1)
                    }
                    None => self.record(graph, value, param_start_offset)?,
                },
            };
            slots.push((source, graph.dtype(value)));
        }
        let end = self.program.params.len().next_multiple_of(ALIGNMENT);
        self.program.params.resize(end, 0);

        let transposes = is_transposition(&kernel.body);
        let (blueprint, next) = (Blueprint { body: kernel.body, slots }, self.calls.known.len());
        let entry = self.calls.known.entry(blueprint);
        let number = if let Entry::Occupied(known) = &entry { *known.get() } else { next };
        let func_name = name_of(&entry.key().body, number);
        entry.or_insert(number);
        let call = Call {
            origins: kernel.origins,
            func_name,
            inputs,
            outputs,
            param_start_offset,
            // `finish` fills these in.
            sizes: Vec::new(),
            tasks: Dim::ZERO,
            scratch_bytes: Dim::ZERO,
            operations: Dim::ZERO,
            cycles: Dim::ZERO,
            status_base: self.program.faults.len() as i32,
            faults: kernel.faults.len(),
        };
        self.program.faults.extend(kernel.faults);
        Ok(if transposes { Action::TransposeTensor(call) } else { Action::CallFunction(call) })
    }

    /// Adds the constant `value` to the record that starts at `start`.
    fn record(&mut self, graph: &Graph, value: Value, start: usize) -> Result<Source> {
        let params = &mut self.program.params;
        let mut append = |bytes: &[u8]| {
            let offset =
                params.len().next_multiple_of(bytes.len().next_power_of_two().min(ALIGNMENT));
            params.resize(offset, 0);
            params.extend_from_slice(bytes);
            offset - start
        };
        let array = graph.constant(value);
        if let Some(small) = array.filter(|array| array.bytes().len() <= RECORD_BYTES) {
            return Ok(Source::Record(append(small.bytes())));
        }
        let blob = weights::blob(graph, value)?;
        let key = match &blob {
            Blob::Original(_) => (None, array.into_iter().cloned().collect()),
            Blob::Recipe { graph, sources } => (Some(graph.clone()), sources.clone()),
        };
        let index = *self.calls.blobs.entry(key).or_insert_with(|| {
            self.program.blobs.push(blob);
            self.program.blobs.len() - 1
        });
        Ok(Source::Blob(append(&(index as u64).to_le_bytes())))
    }
}
