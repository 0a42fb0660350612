//! Kernel IR: SSA with structured control flow, over scalars and explicit vectors.
//!
//! Every instruction is defined for every input, so a back end decides nothing. Registers hold
//! only 32 and 64-bit numbers and masks: narrower integers exist in memory alone. A vector may be
//! wider than the machine's, and is then several registers, which is how loops are unrolled.
//! Addresses are `i64`, and no access assumes any alignment.

mod builder;
mod control;
mod evaluate;
mod fold;
mod inst;
mod interpret;
mod parse;
mod print;
mod verify;
mod walk;

use cranelift_entity::{PrimaryMap, entity_impl};

pub use builder::{Builder, Open};
pub use control::{ControlFlow, LoopState};
pub use inst::{Access, BinaryOp, CompareOp, Conversion, Count, Dot, Inst, Memory, UnaryOp};
pub use interpret::Interpreter;
pub use walk::Import;

/// An SSA value.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Var(u32);
entity_impl!(Var, "v");

/// The type of one lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Lane {
    /// The result of a comparison. It is never stored, passed to a function or returned.
    Mask,
    I32,
    I64,
    F32,
    F64,
}

impl Lane {
    /// Whether this is `F32` or `F64`.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64)
    }

    /// The bits of one lane; 1 for a mask.
    pub const fn bits(self) -> u32 {
        match self {
            Self::Mask => 1,
            Self::I32 | Self::F32 => 32,
            Self::I64 | Self::F64 => 64,
        }
    }

    /// The type with this many of these lanes.
    pub const fn by(self, lanes: usize) -> Type {
        Type { lane: self, lanes }
    }
}

/// A scalar or a vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Type {
    /// The type of each lane.
    pub lane: Lane,
    /// 1, or a multiple of 4 up to [`Type::MAX_LANES`].
    pub lanes: usize,
}

impl Type {
    /// The most lanes of a vector.
    pub const MAX_LANES: usize = 64;
    /// A scalar `i32`.
    pub const I32: Self = Lane::I32.by(1);
    /// A scalar `i64`, or an address.
    pub const I64: Self = Lane::I64.by(1);
}

/// What a call runs. All use the platform's C convention, with scalars only.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Callee {
    /// A function of the same module.
    Local(String),
    /// `memcpy`, `memset`, or a function of libm.
    External(String),
    /// The function at this address.
    Indirect(Var),
}

/// Statements, and the values that they hand to what encloses them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Block {
    /// Run in order. Their results are visible only inside the block.
    pub statements: Vec<Statement>,
    /// An arm's results, a loop's next carried values, or a function's result.
    pub yields: Vec<Var>,
}

/// A value that passes from one iteration of a loop to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Carried {
    /// The value before the first iteration.
    pub initial: Var,
    /// Its name inside the loop.
    pub current: Var,
    /// Its name after the loop.
    pub result: Var,
}

/// One step of a function.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Statement {
    Let(Var, Inst),
    /// Stores a scalar or a vector. The access's stride is 1.
    Store(Access, Var),
    /// Hints that the line at this address, which may be anything, will soon be read.
    Prefetch(Var),
    Call {
        result: Option<Var>,
        callee: Callee,
        arguments: Vec<Var>,
    },
    /// Runs the body for the `i64` index from `start`, by a positive `step`, while it is below `end`.
    For {
        index: Var,
        start: Var,
        end: Var,
        step: i64,
        carried: Vec<Carried>,
        body: Block,
    },
    /// Runs the body while the first carried value, a scalar mask, is true.
    While {
        carried: Vec<Carried>,
        body: Block,
    },
    /// Runs the first arm if the scalar mask is true, else the second.
    If {
        condition: Var,
        arms: [Block; 2],
        results: Vec<Var>,
    },
    /// Returns this value from the function, from any depth. What follows in the block is dead.
    Fail(Var),
}

/// A function of scalars.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Function {
    /// Letters, digits and underscores.
    pub name: String,
    /// The arguments.
    pub parameters: Vec<Var>,
    /// The type of each value. Some values may have no definition and no use.
    pub types: PrimaryMap<Var, Type>,
    /// The bytes of each stack slot. Slots are aligned to 16 bytes.
    pub slots: Vec<usize>,
    /// It yields the result, if there is one.
    pub body: Block,
}

impl Function {
    /// The type of the result, if there is one.
    pub fn result(&self) -> Option<Type> {
        self.body.yields.first().map(|&result| self.types[result])
    }
}

/// Functions and read-only data that are compiled and linked together.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Module {
    /// In any order; their names differ.
    pub functions: Vec<Function>,
    /// Names and contents, each aligned to 64 bytes.
    pub data: Vec<(String, Vec<u8>)>,
}
