//! Turns a graph into the sequence of actions: its kernels in order, with the buffers' lifetimes,
//! the guards, and control flow around them.

mod arena;
mod body;
mod calls;
mod control;

use rustc_hash::FxHashSet;
use tensorkiln_ir::graph::Port;
use tensorkiln_ir::program::{Action, Buffer, BufferData, Place, Signature};
use tensorkiln_ir::{Dim, Graph, Program, Result, Symbol, Target, TensorType, Value, abi};

pub use self::arena::plan_arena;
use self::body::Body;
use self::calls::Calls;
use crate::weights::before_reshapes;
use crate::{Options, Share};

/// A program under construction.
struct Scheduler<'a> {
    target: &'a Target,
    options: &'a Options,
    /// Whether work on constants becomes recipes.
    recipes: bool,
    program: Program,
    calls: Calls,
    /// The late sizes that have a value by now.
    defined: FxHashSet<Symbol>,
}

/// The values that the node of `value` takes as whole buffers, rather than through a kernel's loads.
pub fn buffer_operands(graph: &Graph, value: Value) -> Vec<Value> {
    let node = &graph[value];
    let operands = node.op.buffer_operands(&node.operands);
    operands.iter().map(|&operand| before_reshapes(graph, operand)).collect()
}

fn is_late(ty: &TensorType) -> bool {
    ty.shape.iter().any(Dim::is_late)
}

/// The program of `graph`, with each temporary yet to be given its offset.
pub fn schedule(
    graph: &Graph,
    target: &Target,
    options: &Options,
    recipes: bool,
    share: Share<'_>,
) -> Result<Program> {
    let typed = |ports: &[Port]| -> Vec<(String, TensorType)> {
        ports.iter().map(|port| (port.name.clone(), graph[port.value].ty.clone())).collect()
    };
    let (inputs, outputs) = (typed(&graph.inputs), typed(&graph.outputs));
    let signature =
        Signature { inputs, outputs, sizes: graph.input_sizes(), states: graph.states.clone() };
    let program = Program {
        signature: signature.clone(),
        params: vec![0; abi::PARAMS_HEADER_BYTES],
        ..Program::default()
    };
    let mut scheduler = Scheduler {
        target,
        options,
        recipes,
        program,
        calls: Calls::default(),
        defined: FxHashSet::default(),
    };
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

    let mut body = Body::new(&mut scheduler, graph, &inputs);
    body.aim_at(&outputs);
    let results = body.run()?;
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
    scheduler.calls.finish(&mut scheduler.program, target, share)?;
    Ok(scheduler.program)
}

impl Scheduler<'_> {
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
