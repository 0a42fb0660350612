//! A compiled graph as data: the sequence of actions, its kernels, and where weights come from.

mod print;
mod verify;

use std::sync::Arc;

use cranelift_entity::{PrimaryMap, entity_impl};

use crate::graph::{Guard, HostCall, State};
use crate::{Array, Bytes, Dim, Graph, Origin, Symbol, TensorType, kernel};

/// Memory that holds one tensor at a time.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Buffer(u32);
entity_impl!(Buffer, "t");

/// Where a buffer's memory is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Place {
    /// The caller's input at this position.
    Input(usize),
    /// The caller's output at this position.
    Output(usize),
    /// In the arena, at this offset.
    Arena(Dim),
    /// Asked of the host by `CreateTmp`: a temporary, or else the output at this position.
    Allocated(Option<usize>),
}

/// A buffer's type and place.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BufferData {
    /// What it holds.
    pub ty: TensorType,
    /// Where it is.
    pub place: Place,
}

/// One call of a kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Call {
    /// The nodes that were fused into it.
    pub origins: Vec<Origin>,
    /// A function of the program's module, an [`abi::KernelFn`](crate::abi::KernelFn).
    pub func_name: String,
    /// Whether it only prepares a buffer for the next call, with which profiles count it.
    pub is_prologue: bool,
    /// The buffers that it reads. Constants reach it through its record.
    pub inputs: Vec<Buffer>,
    /// The buffers that it writes.
    pub outputs: Vec<Buffer>,
    /// The sizes that follow the buffers among its arguments.
    pub sizes: Vec<Symbol>,
    /// Where its record starts in params.
    pub param_start_offset: usize,
    /// The end of its parallel range, which starts at 0.
    pub tasks: Dim,
    /// The scratch memory that each worker needs.
    pub scratch_bytes: Dim,
    /// Its floating-point or integer operations.
    pub operations: Dim,
    /// The constants that it reads, such as packed weights.
    pub constant_bytes: Dim,
    /// An estimate of its time on one core, which decides whether threads are worth waking.
    pub cycles: Dim,
    /// The program's status for the kernel's fault `k` is this plus `k`.
    pub status_base: i32,
    /// The number of faults that it can report.
    pub faults: usize,
}

/// One step of a program.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Action {
    /// A buffer's life starts.
    CreateTmp(Buffer),
    /// A buffer's life ends.
    DestroyTmp(Buffer),
    /// A change of layout that no kernel absorbed. It is called like any other kernel.
    TransposeTensor(Call),
    CallFunction(Call),
    /// Copies bytes, unless the two buffers are the same memory.
    Copy {
        from: Buffer,
        to: Buffer,
        bytes: Dim,
    },
    /// Ends the life of one allocated temporary, and starts that of another with its memory.
    Move {
        from: Buffer,
        to: Buffer,
    },
    /// Fails with `status` unless the guard holds.
    Check {
        guard: Guard,
        status: i32,
    },
    /// Defines a late size from an `i64` scalar; fails with `status` if it is out of range.
    ReadSize {
        size: Symbol,
        from: Buffer,
        status: i32,
    },
    /// Defines late sizes, all at once.
    SetSizes(Vec<(Symbol, Dim)>),
    /// Writes the three words of an [`Op::RandomKey`](crate::Op::RandomKey).
    MakeKey {
        stream: u64,
        to: Buffer,
    },
    /// Runs the first arm if the bool scalar is true, else the second.
    If {
        condition: Buffer,
        arms: [Vec<Action>; 2],
    },
    /// Runs the body, which writes the bool scalar anew, while that is true.
    While {
        condition: Buffer,
        body: Vec<Action>,
    },
    /// Calls the `EnvFunc` at `index` in [`Program::host_calls`]; fails with `status`.
    CallHost {
        index: usize,
        inputs: Vec<Buffer>,
        outputs: Vec<Buffer>,
        status: i32,
    },
}

/// A large constant, which kernels find through the blob table.
#[derive(Clone, Debug)]
pub enum Blob {
    /// These bytes as they are, of any alignment.
    Original(Bytes),
    /// The one output of a graph without symbolic sizes, given `sources` as its inputs.
    /// Recipes for equal layers are equal graphs.
    Recipe {
        /// The work to do, once.
        graph: Arc<Graph>,
        /// The weights that it starts from.
        sources: Vec<Array>,
    },
}

/// What a caller passes and gets.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Signature {
    /// Names and types.
    pub inputs: Vec<(String, TensorType)>,
    /// Names and types. One with a late size in its shape is allocated through the host.
    pub outputs: Vec<(String, TensorType)>,
    /// The entry function's `dims`: [`Graph::input_sizes`].
    pub sizes: Vec<Symbol>,
    /// The inputs and outputs that may be the same memory.
    pub states: Vec<State>,
    /// As [`Graph::legend`]. Only an object's has one, since no code depends on it.
    pub legend: Option<Arc<crate::Legend>>,
}

/// Everything that a back end and the runtime need.
#[derive(Clone, Debug, Default)]
pub struct Program {
    /// Inputs, outputs and sizes.
    pub signature: Signature,
    /// Every buffer that the sequence names.
    pub buffers: PrimaryMap<Buffer, BufferData>,
    /// The actions, in order.
    pub sequence: Vec<Action>,
    /// The kernels, and the functions that [`abi`](crate::abi) names.
    pub module: kernel::Module,
    /// Zeros where the header goes, then each call's record.
    pub params: Vec<u8>,
    /// The blob table's contents.
    pub blobs: Vec<Blob>,
    /// The message for status `k` is at `k - 1`.
    pub faults: Vec<String>,
    /// The `EnvFunc`s that it calls.
    pub host_calls: Vec<Arc<HostCall>>,
    /// Whether it reads the host's [key](crate::abi::Host::key).
    pub is_random: bool,
    /// The part of the arena that holds temporaries. Each worker's scratch follows it.
    pub temporary_bytes: Dim,
    /// One worker's scratch.
    pub worker_bytes: Dim,
}

impl Program {
    /// Every action, nested ones included, in the order in which they are written.
    pub fn actions(&self) -> Vec<&Action> {
        flatten(&self.sequence)
    }

    /// Every call of a kernel, in the order of [`Program::actions`].
    pub fn calls(&self) -> Vec<&Call> {
        calls(&self.sequence)
    }
}

fn flatten(sequence: &[Action]) -> Vec<&Action> {
    fn collect<'a>(actions: &'a [Action], all: &mut Vec<&'a Action>) {
        for action in actions {
            all.push(action);
            match action {
                Action::If { arms, .. } => arms.iter().for_each(|arm| collect(arm, all)),
                Action::While { body, .. } => collect(body, all),
                _ => {}
            }
        }
    }
    let mut all = Vec::new();
    collect(sequence, &mut all);
    all
}

/// Every call of a kernel in `sequence`, nested ones included.
pub fn calls(sequence: &[Action]) -> Vec<&Call> {
    let calls = flatten(sequence).into_iter().filter_map(|action| match action {
        Action::CallFunction(call) | Action::TransposeTensor(call) if !call.is_prologue => {
            Some(call)
        }
        _ => None,
    });
    calls.collect()
}
