//! Lowers the sequence to the entry function, and adds the functions that size a call.

mod actions;
mod checks;
mod host;
mod queries;
mod threads;

use std::collections::BTreeMap;
use std::rc::Rc;

use rustc_hash::FxHashMap;
use tensorkiln_ir::kernel::{
    Access, Builder, Callee, CompareOp, ControlFlow, Function, Module, Type,
};
use tensorkiln_ir::program::{Action, Buffer, Place};
use tensorkiln_ir::{Program, Symbol, Target, abi};

use self::actions::Part;
use crate::options::Options;

/// What changes while a program runs, kept in one block of the entry function's stack.
struct EntryFrame {
    /// The offsets of the late sizes.
    sizes: Rc<FxHashMap<Symbol, usize>>,
    /// The offsets of the addresses that the host gave. Temporaries come first, then scratch.
    addresses: FxHashMap<Buffer, usize>,
    scratch: usize,
    /// The offsets of the counts of each stream's random keys.
    streams: BTreeMap<u64, usize>,
    bytes: usize,
}

impl EntryFrame {
    fn of(program: &Program) -> Self {
        let allocated = |output: bool| {
            let wanted =
                move |place: &Place| matches!(place, Place::Allocated(k) if k.is_some() == output);
            program
                .buffers
                .iter()
                .filter(move |(_, data)| wanted(&data.place))
                .map(|(buffer, _)| buffer)
        };
        let scratch = 8 * allocated(false).count();
        let mut addresses: FxHashMap<_, _> = allocated(false).zip((0..).step_by(8)).collect();
        addresses.extend(allocated(true).zip((scratch + 8..).step_by(8)));
        let (mut sizes, first) = (FxHashMap::default(), 8 * (addresses.len() + 1));
        for action in program.actions() {
            let defined = match action {
                Action::ReadSize { size, .. } => vec![size],
                Action::SetSizes(sizes) => sizes.iter().map(|(size, _)| size).collect(),
                _ => continue,
            };
            for size in defined {
                let offset = first + 8 * sizes.len();
                sizes.entry(size.clone()).or_insert(offset);
            }
        }
        let (mut streams, first) = (BTreeMap::new(), first + 8 * sizes.len());
        for action in program.actions() {
            if let Action::MakeKey { stream, .. } = action {
                let offset = first + 8 * streams.len();
                streams.entry(*stream).or_insert(offset);
            }
        }
        Self {
            bytes: first + 8 * streams.len(),
            sizes: Rc::new(sizes),
            addresses,
            scratch,
            streams,
        }
    }
}

/// What the parts of the entry function share while they are emitted.
struct Shared<'a> {
    program: &'a Program,
    target: Target,
    options: &'a Options,
    frame: EntryFrame,
    module: Module,
    faults: Vec<String>,
    /// The calls emitted so far.
    calls: usize,
    parts: usize,
    uses_threads: bool,
    allocates: bool,
    /// The status of a cancelled call, once it has one.
    cancelled: Option<i64>,
    /// The work since the cancel flag was last read.
    unwatched_cycles: i64,
    /// Whether a kernel has changed some state.
    committed: bool,
}

impl Shared<'_> {
    /// The status that stands for `message`.
    fn status(&mut self, message: String) -> i64 {
        self.faults.push(message);
        (self.program.faults.len() + self.faults.len()) as i64
    }
}

/// `program` with the functions that a caller calls.
pub fn add_entry(mut program: Program, target: Target, options: &Options) -> Program {
    let mut shared = Shared {
        program: &program,
        target,
        options,
        frame: EntryFrame::of(&program),
        module: Module::default(),
        faults: Vec::new(),
        calls: 0,
        parts: 0,
        uses_threads: false,
        allocates: false,
        cancelled: None,
        unwatched_cycles: 0,
        committed: false,
    };
    let plain = shared.frame.bytes == 8;
    Part::function(&mut shared, if plain { abi::ENTRY } else { "entry_body" }, !plain, |part| {
        part.stop_if_cancelled(false);
        part.check_sizes();
        part.actions(&program.sequence);
        part.before_writing(&[]);
    });
    if !plain {
        let entry = with_frame(&shared);
        shared.module.functions.push(entry);
    }
    let Shared { mut module, faults, uses_threads, .. } = shared;
    if uses_threads {
        module.functions.extend([threads::spread(), threads::task()]);
    }
    queries::add(&program, options, &mut module);
    program.module.functions.extend(module.functions);
    program.module.data.extend(module.data);
    program.faults.extend(faults);
    program
}

/// The entry function of a program that has a frame. It releases what a failure left allocated.
fn with_frame(shared: &Shared<'_>) -> Function {
    let (mut b, parameters) = Builder::new(abi::ENTRY, [Type::I64; 7]);
    let (frame, zero) = (b.slot(shared.frame.bytes), b.int(0));
    let end = b.int(if shared.allocates { shared.frame.scratch as i64 + 8 } else { 0 });
    b.each(zero, end, 8, |b, offset| {
        let cell = b.add(frame, offset);
        b.store(Access::at(cell, 0), zero);
    });
    for &offset in shared.frame.streams.values() {
        b.store(Access::at(frame, offset as i32), zero);
    }
    let status = b.call(
        Callee::Local("entry_body".to_owned()),
        &[&parameters[..], &[frame]].concat(),
        Type::I32,
    );
    let failed = b.compare_to(CompareOp::Ne, status, 0);
    b.when(failed, |b| {
        b.each(zero, end, 8, |b, offset| {
            let cell = b.add(frame, offset);
            host::release(b, parameters[6], Access::at(cell, 0));
        });
    });
    b.finish(Some(status))
}
