//! Fused kernels: the IR between the graph and kernel IR.
//!
//! A kernel is a [`Kind`] and the tensors that it is applied to. The kind holds its stages and every
//! decision made for it, and names no graph node, so equal layers have equal kinds.

mod join;
mod region;
mod verify;

use std::fmt::{self, Display, Formatter};
use std::sync::Arc;

use cranelift_entity::PrimaryMap;
use tensorkiln_ir::{DType, Dim, Index, Origin, Structural, Symbol, Target, Value};

pub use self::join::sole_producers;
pub use self::region::Region;
use crate::emit::KernelEmitter;
use crate::stage::{Expr, FaultId, LocalId, Stage, Storage, Subscript, TensorId};
use crate::vectorize::cost::Work;

/// A kind of kernel. Each has a folder in [`kernels`](crate::kernels).
pub trait Kind: Structural {
    /// The start of its function's name.
    fn name(&self) -> &'static str;
    /// Its lines in `inspect --emit fused`.
    fn describe(&self) -> String;
    fn parts(&self) -> Parts<'_>;
    fn cost(&self) -> Work;
    /// Emits its loops, and gives the number of its tasks.
    fn lower(&self, e: &mut KernelEmitter) -> Dim;

    /// What must be done first, if tasks on different threads would each have to do it.
    fn prologue(&self, _target: &Target) -> Option<Prologue<'_>> {
        None
    }
}

/// A function that runs before a kernel, with its arguments, and fills [`Storage::Shared`].
pub struct Prologue<'a> {
    pub bytes: Dim,
    pub lower: Lowering<'a>,
}

/// As [`Kind::lower`].
pub type Lowering<'a> = Box<dyn FnOnce(&mut KernelEmitter) -> Dim + 'a>;

tensorkiln_ir::structural_object!(Kind);

/// What a kind is made of, for the code that treats all kinds alike.
#[derive(Default)]
pub struct Parts<'a> {
    /// In the order in which they run.
    pub stages: Vec<&'a Stage>,
    /// What it reads outside its stages.
    pub operands: Vec<Subscript>,
    /// The variables of its loops, besides those of its stages.
    pub indices: Vec<&'a Index>,
    /// The type and the number of elements of each local.
    pub locals: Option<&'a PrimaryMap<LocalId, (DType, Dim)>>,
    /// Any other sizes that its code evaluates.
    pub sizes: Vec<&'a Dim>,
}

impl Parts<'_> {
    /// Those of a kind that is made of two, of which one has no locals.
    pub fn then(mut self, next: Self) -> Self {
        self.stages.extend(next.stages);
        self.operands.extend(next.operands);
        self.indices.extend(next.indices);
        self.sizes.extend(next.sizes);
        Self { locals: self.locals.or(next.locals), ..self }
    }

    fn dims(&self) -> impl Iterator<Item = &Dim> {
        let exprs = || self.stages.iter().flat_map(|stage| stage.all());
        let loops = self.stages.iter().flat_map(|stage| &stage.indices);
        let indices =
            loops.chain(exprs().flat_map(Expr::bound_indices)).chain(self.indices.clone());
        (indices.map(|index| &index.extent).chain(exprs().filter_map(Expr::dim)))
            .chain(self.operands.iter().map(|operand| &operand.offset))
            .chain(self.locals.into_iter().flatten().map(|(_, (_, count))| count))
            .chain(self.sizes.clone())
    }

    pub fn has_overflowed(&self) -> bool {
        self.dims().any(Dim::has_overflowed)
    }

    /// The named sizes that its code needs.
    pub fn symbols(&self) -> Vec<Symbol> {
        let mut symbols: Vec<Symbol> = self.dims().flat_map(Dim::symbols).collect();
        symbols.sort_unstable();
        symbols.dedup();
        symbols
    }
}

/// A node that a kind of kernel computes by its own schedule, rather than as an expression.
pub trait Operator {
    /// Whether its results go through an epilogue, into which the node's readers can be fused.
    /// Otherwise the kernel stores them in [`Storage::RESULT`].
    fn has_epilogue(&self) -> bool {
        true
    }

    /// Finds its operands, for a result that is indexed by `loops`.
    fn kernel(&self, operands: &mut dyn Operands, loops: &[Index]) -> WithEpilogue;
}

/// Completes a kind, once fusion has built its epilogue.
pub type WithEpilogue = Box<dyn FnOnce(Stage) -> Arc<dyn Kind>>;

/// The operands of an [`Operator`]'s node, by position.
pub trait Operands {
    fn shape(&self, operand: usize) -> Vec<Dim>;
    /// A new loop variable.
    fn fresh(&mut self, extent: &Dim) -> Index;
    /// All of an operand, in row-major order.
    fn whole(&mut self, operand: usize) -> Storage;
    /// An operand's element at `index`, read through as many views as give an offset that `fits`.
    fn in_place(&mut self, operand: usize, index: &[Dim], fits: &dyn Fn(&Dim) -> bool)
    -> Subscript;
    /// Where one of several results goes, if anything reads it.
    fn result(&mut self, position: usize) -> Option<Storage>;
    /// The fault of an index that is out of range.
    fn index_fault(&mut self, origin: &Origin) -> FaultId;
}

/// How a kernel uses one of its tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Usage {
    Input,
    Output,
    /// Read from params.
    Constant,
    /// Passed from one part of the kernel to the next, and never stored whole.
    Internal,
}

/// A kind, and what ties it to its graph.
#[derive(Clone, Debug)]
pub struct FusedKernel {
    /// The last node that it computes, whose place in the graph is its place in the sequence.
    pub root: Value,
    pub kind: Arc<dyn Kind>,
    pub tensors: PrimaryMap<TensorId, (Value, Usage)>,
    /// The message of each fault.
    pub faults: PrimaryMap<FaultId, String>,
    pub origins: Vec<Origin>,
}

impl FusedKernel {
    pub fn with_usage(&self, usage: Usage) -> impl Iterator<Item = Value> {
        self.tensors.values().filter(move |tensor| tensor.1 == usage).map(|tensor| tensor.0)
    }
}

impl Display for FusedKernel {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "kernel {}: {}", self.root, self.origins.join(", "))?;
        for (tensor, (value, usage)) in &self.tensors {
            writeln!(f, "  {tensor}: {usage:?} {value}")?;
        }
        writeln!(f, "{}", self.kind.describe())
    }
}
