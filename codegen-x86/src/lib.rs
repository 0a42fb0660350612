//! Internal to tensorkiln, with no stable interface: kernel IR to machine code for AVX2 and AVX-512.
//!
//! Cranelift's vectors stop at 128 bits, so it hands each function with a wider one to this crate,
//! scalars and all. Selection and the passes after it are ours; `regalloc2` allocates registers,
//! and `iced-x86` turns instructions into bytes. [`compile`] is the list of steps.

mod allocate;
mod convention;
mod encode;
mod opcode;
mod passes;
mod program;
mod select;

pub use convention::Convention;
use tensorkiln_ir::kernel::Function;
use tensorkiln_ir::{Error, ErrorKind, Isa, Result, ensure};

/// What code is generated for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Machine {
    /// AVX2 or better.
    pub isa: Isa,
    /// Of the function itself, and of all that it calls.
    pub convention: Convention,
    /// Whether a linker will bring imports within reach of a call, as it does for an object file.
    pub near_imports: bool,
}

impl Machine {
    fn has_avx512(self) -> bool {
        self.isa.lanes() == 16
    }
}

/// A name that code refers to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Symbol {
    /// A function of the same module.
    Function(String),
    /// A function from outside.
    Import(String),
    /// Data of the module.
    Data(String),
}

/// How a symbol's address is written into code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reference {
    /// Four bytes of a call: the distance from their end.
    Call,
    /// The same in any other instruction.
    Relative,
    /// Eight bytes: the address itself.
    Absolute,
}

/// A place in the code that linking must fill.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Relocation {
    /// Of its first byte.
    pub offset: u32,
    /// What is written there.
    pub reference: Reference,
    /// Whose address that is.
    pub symbol: Symbol,
}

/// One function's instructions, followed by its constants. It must be placed at a multiple of 64.
#[derive(Clone, Debug)]
pub struct Code {
    /// The first is the entry.
    pub bytes: Vec<u8>,
    /// In no order.
    pub relocations: Vec<Relocation>,
    /// For unwinding: each change to the frame, with the offset from which it holds, in order.
    pub frame: Vec<(usize, FrameStep)>,
}

/// A change to a function's frame. Registers have their numbers in the encoding, and "the caller"
/// is its stack pointer before the call, which DWARF names the canonical frame address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum FrameStep {
    Pushed {
        register: u8,
    },
    /// The caller is this register plus this offset.
    CallerAt {
        register: u8,
        offset: i32,
    },
    /// The caller is in the word at this offset from the stack pointer.
    CallerStoredAt {
        offset: i32,
    },
    /// On Windows only, as are the next two: the stack pointer has moved down.
    Allocated {
        bytes: i32,
    },
    /// rbp is now equal to the stack pointer.
    FramePointerSet,
    /// The low 16 bytes of a vector register are at this offset from rbp.
    VectorSaved {
        register: u8,
        offset: i32,
    },
    EpilogueStarted,
    /// Any code that follows has the frame as it was before the epilogue.
    EpilogueEnded,
}

/// The allocator's tables. One that is used for many functions saves making them for each.
#[derive(Default)]
pub struct Context(Box<regalloc2::Ctx>);

/// Whether `function` has a vector over 128 bits, and `isa` has registers that wide.
pub fn is_wide(function: &Function, isa: Isa) -> bool {
    let is_wide =
        |ty: &tensorkiln_ir::kernel::Type| ty.lanes * ty.lane.bits().max(32) as usize > 128;
    isa.lanes() > 4 && function.types.values().any(is_wide)
}

/// Compiles a function of a valid module.
pub fn compile(function: &Function, machine: Machine, context: &mut Context) -> Result<Code> {
    run(function, machine, context, None)
}

/// As [`compile`], but checking the allocator's work, and with the instructions as text:
/// each line is an offset in hexadecimal, a colon, and Intel's syntax.
pub fn compile_with_listing(function: &Function, machine: Machine) -> Result<(Code, String)> {
    let mut listing = String::new();
    run(function, machine, &mut Context::default(), Some(&mut listing)).map(|code| (code, listing))
}

fn run(
    function: &Function,
    machine: Machine,
    context: &mut Context,
    listing: Option<&mut String>,
) -> Result<Code> {
    ensure!(machine.isa.lanes() > 4, "the x86 encoder needs avx2 or better, not {}", machine.isa);
    let mut program = select::select(function, machine);
    passes::drop_dead(&mut program);
    passes::fold_loads(&mut program, machine);
    passes::schedule(&mut program, machine);
    passes::copy_invariants(&mut program);
    // After scheduling, which decides how many registers a loop has to spare.
    passes::place_constants(&mut program, machine);
    passes::choose_tied(&mut program);
    allocate::allocate(&program, machine, listing.is_some(), &mut context.0)
        .and_then(|allocation| encode::encode(&program, allocation, machine, listing))
        .map_err(|cause| {
            Error::of(
                ErrorKind::Internal,
                format!("the x86 encoder failed in {}: {cause}", function.name),
            )
        })
}
