//! The scalar expressions that a stage is made of.

use cranelift_entity::entity_impl;
use tensorkiln_ir::graph::Reduction;
use tensorkiln_ir::{Dim, Index, Op, Scalar};

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident $prefix:literal)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub struct $name(u32);
        entity_impl!($name, $prefix);
    )*};
}

ids! {
    /// An expression of a stage.
    ExprId "e"
    /// One of the tensors that a kernel reads or writes.
    TensorId "tensor"
    /// A value of which a kernel holds one row at a time.
    LocalId "local"
    /// One of the faults that a kernel can report.
    FaultId "fault"
}

/// Memory that a kernel addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Storage {
    Tensor(TensorId),
    Local(LocalId),
    /// The block of results that a kernel hands to its epilogue, which decides the offset.
    Accumulators,
    /// Scratch that a kernel stages values in, such as the panels of a product's right side.
    Scratch,
    /// What a kernel's prologue prepares for all of its tasks.
    Shared,
}

impl Storage {
    /// The value of the kernel's root.
    pub const RESULT: Self = Self::Tensor(TensorId(0));

    pub fn at(self, offset: impl Into<Dim>) -> Subscript {
        Subscript { storage: self, offset: offset.into() }
    }
}

/// One element of some storage.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Subscript {
    pub storage: Storage,
    /// In elements.
    pub offset: Dim,
}

impl Subscript {
    /// The element where `index` is `value`.
    pub fn with(&self, index: &Index, value: &Dim) -> Self {
        self.storage.at(self.offset.with(index, value))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Expr {
    Literal(Scalar),
    /// Index arithmetic as an `i64`.
    Index(Dim),
    Load(Subscript),
    /// Stores a value, and is that value.
    Store(Subscript, ExprId),
    /// An elementwise primitive.
    Apply(Op, Vec<ExprId>),
    /// One term of a matrix product. Unlike a multiplication of the graph's own, it need not be
    /// rounded before it is added.
    Term([ExprId; 2]),
    /// Evaluates the first arm only if `test` is at least 0, and else only the second.
    If {
        test: Dim,
        arms: [ExprId; 2],
    },
    /// Of (position, body): the body with `index` at that position, or `fault` if it is out of range.
    Gather {
        index: Index,
        fault: FaultId,
        operands: [ExprId; 2],
    },
    /// Combines `body` over `indices`. A `scan` goes in order, and stores each running result.
    Reduce {
        reduction: Reduction,
        indices: Vec<Index>,
        body: ExprId,
        scan: Option<Subscript>,
    },
}

/// Writes a method that borrows a part of an expression, and another that borrows it mutably.
macro_rules! accessors {
    ($operands:ident, $subscript:ident, $dim:ident, $one:ident $(, $mut:tt)?) => {
        pub fn $operands(&$($mut)? self) -> &$($mut)? [ExprId] {
            match self {
                Self::Literal(_) | Self::Index(_) | Self::Load(_) => &$($mut)? [],
                Self::Apply(_, operands) => operands,
                Self::Term(pair) | Self::If { arms: pair, .. } => pair,
                Self::Gather { operands, .. } => operands,
                Self::Reduce { body, .. } | Self::Store(_, body) => std::slice::$one(body),
            }
        }

        /// The element that it reads or writes.
        pub fn $subscript(&$($mut)? self) -> Option<&$($mut)? Subscript> {
            match self {
                Self::Load(at) | Self::Store(at, _) | Self::Reduce { scan: Some(at), .. } => Some(at),
                _ => None,
            }
        }

        /// The index arithmetic that it evaluates.
        pub fn $dim(&$($mut)? self) -> Option<&$($mut)? Dim> {
            match self {
                Self::Index(dim) | Self::If { test: dim, .. } => Some(dim),
                _ => self.$subscript().map(|subscript| &$($mut)? subscript.offset),
            }
        }
    };
}

impl Expr {
    accessors!(operands, subscript, dim, from_ref);
    accessors!(operands_mut, subscript_mut, dim_mut, from_mut, mut);

    /// The element that it writes.
    pub fn stored(&self) -> Option<&Subscript> {
        self.subscript().filter(|_| !matches!(self, Self::Load(_)))
    }

    /// The variables that it binds for its operands.
    pub fn bound_indices(&self) -> &[Index] {
        match self {
            Self::Reduce { indices, .. } => indices,
            Self::Gather { index, .. } => std::slice::from_ref(index),
            _ => &[],
        }
    }
}
