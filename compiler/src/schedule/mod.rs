//! Turns bound kernels into the sequence of actions: their calls in order, with the buffers' lifetimes,
//! the guards, and control flow around them.

mod arena;
mod control;
mod region;

use cranelift_entity::PrimaryMap;
use rustc_hash::FxHashSet;
use tensorkiln_ir::graph::Port;
use tensorkiln_ir::program::{Action, Buffer, BufferData, Call, Place, Signature};
use tensorkiln_ir::{Dim, Program, Symbol, TensorType};

use self::arena::plan_arena;
use self::region::RegionScheduler;
use crate::bind::{Blueprint, BlueprintId, Bound, BoundKernel};
use crate::kernels::loops::Loops;
use crate::lower::{KernelInfo, Lowered};
use crate::options::Options;

/// A program under construction.
struct Scheduler<'a> {
    options: &'a Options,
    blueprints: &'a PrimaryMap<BlueprintId, Blueprint>,
    kernels: PrimaryMap<BlueprintId, KernelInfo>,
    program: Program,
    /// The late sizes that have a value by now.
    defined: FxHashSet<Symbol>,
}

fn is_late(ty: &TensorType) -> bool {
    ty.shape.iter().any(Dim::is_late)
}

/// The program that calls the `lowered` kernels, as yet without an entry function.
pub fn schedule(bound: &Bound, lowered: Lowered, options: &Options) -> Program {
    let (Bound { region, blueprints, params, blobs }, Lowered { module, kernels }) =
        (bound, lowered);
    let graph = region.graph;
    let typed = |ports: &[Port]| -> Vec<(String, TensorType)> {
        ports.iter().map(|port| (port.name.clone(), graph[port.value].ty.clone())).collect()
    };
    let (inputs, outputs) = (typed(&graph.inputs), typed(&graph.outputs));
    let signature = Signature {
        inputs,
        outputs,
        sizes: graph.input_sizes(),
        states: graph.states.clone(),
        legend: None,
    };
    let (params, blobs) = (params.clone(), blobs.clone());
    let program =
        Program { signature: signature.clone(), module, params, blobs, ..Program::default() };
    let mut scheduler =
        Scheduler { options, blueprints, kernels, program, defined: FxHashSet::default() };
    let mut buffer = |ty: &TensorType, place| {
        scheduler.program.buffers.push(BufferData { ty: ty.clone(), place })
    };
    let inputs: Vec<Buffer> = signature
        .inputs
        .iter()
        .enumerate()
        .map(|(k, (_, ty))| buffer(ty, Place::Input(k)))
        .collect();
    let place =
        |k: usize, ty| if is_late(ty) { Place::Allocated(Some(k)) } else { Place::Output(k) };
    let outputs: Vec<Buffer> =
        signature.outputs.iter().enumerate().map(|(k, (_, ty))| buffer(ty, place(k, ty))).collect();

    let mut body = RegionScheduler::new(&mut scheduler, region, &inputs);
    body.aim_at(&outputs);
    let results = body.run();
    let state_inputs: Vec<Buffer> = graph.states.iter().map(|state| inputs[state.input]).collect();
    let (mut states, mut moves) = (Vec::new(), Vec::new());
    for (position, (&from, &to)) in results.iter().zip(&outputs).enumerate() {
        match graph.states.iter().find(|state| state.output == position) {
            // A state that is set to another's old value must have it before that one changes.
            Some(state) if from != inputs[state.input] && state_inputs.contains(&from) => {
                states.push((body.duplicate(from), to));
            }
            Some(_) => states.push((from, to)),
            None => moves.push((from, to)),
        }
    }
    // State is written last, when nothing can fail any more.
    for (from, to) in moves.into_iter().chain(states) {
        if let Place::Allocated(_) = body.data(to).place {
            body.actions.push(Action::CreateTmp(to));
        }
        body.copy(from, to);
    }
    scheduler.program.sequence = body.finish();
    plan_arena(scheduler.program)
}

impl Scheduler<'_> {
    /// The actions that run `kernel`: none if nothing need run, and two if it has a prologue.
    fn calls(
        &mut self,
        kernel: &BoundKernel,
        inputs: Vec<Buffer>,
        outputs: Vec<Buffer>,
    ) -> Vec<Action> {
        let Some(id) = kernel.blueprint else { return Vec::new() };
        let (info, kind) = (&self.kernels[id], &self.blueprints[id].kind);
        let call = Call {
            is_prologue: false,
            origins: kernel.origins.clone(),
            func_name: info.name.clone(),
            inputs,
            outputs,
            sizes: info.sizes.clone(),
            param_start_offset: kernel.param_start_offset,
            tasks: info.tasks.clone(),
            scratch_bytes: info.scratch_bytes.clone(),
            operations: info.operations.clone(),
            constant_bytes: kernel.constant_bytes.clone(),
            cycles: info.cycles.clone(),
            status_base: self.program.faults.len() as i32,
            faults: kernel.faults.len(),
        };
        self.program.faults.extend_from_slice(&kernel.faults);
        let transposes = kind.downcast().is_some_and(Loops::is_transposition);
        let prologue = info.prologue.as_ref().map(|(its, _)| {
            let (func_name, tasks) = (its.name.clone(), its.tasks.clone());
            Action::CallFunction(Call {
                func_name,
                tasks,
                is_prologue: true,
                faults: 0,
                ..call.clone()
            })
        });
        let own =
            if transposes { Action::TransposeTensor(call) } else { Action::CallFunction(call) };
        prologue.into_iter().chain([own]).collect()
    }

    /// A new status, which stands for `message`.
    fn status(&mut self, message: String) -> i32 {
        self.program.faults.push(message);
        self.program.faults.len() as i32
    }

    fn temporary(&mut self, ty: &TensorType) -> Buffer {
        let planned = !self.options.fenced && ty.bytes().upper_bound().is_some();
        let place = if planned { Place::Arena(Dim::ZERO) } else { Place::Allocated(None) };
        self.program.buffers.push(BufferData { ty: ty.clone(), place })
    }
}
