//! The state of lowering, and the small vocabulary of loops, scratch and calls that it is written in.

use rustc_hash::FxHashMap;
use tensorkiln_ir::abi::ALIGNMENT;
use tensorkiln_ir::kernel::{Access, Builder, Callee, Function, Var};
use tensorkiln_ir::{Atom, DType, Dim, Index, Target};

use super::tile::Heights;
use crate::fuse::expr::{Element, Id, Memory};
use crate::fuse::index::unflatten;
use crate::microkernel::blocks::Format;
use crate::microkernel::tile::Kind;
use crate::sizes::Sizes;

/// Variables that lowering makes are numbered from here, above any that fusion made.
const FIRST_INDEX: u32 = 1 << 20;

/// The values that a loop variable takes.
#[derive(Clone, Debug)]
pub struct Range {
    pub index: Index,
    pub start: Dim,
    /// Never negative.
    pub length: Dim,
}

impl Range {
    pub fn whole(index: &Index) -> Self {
        Self { index: index.clone(), start: Dim::ZERO, length: index.extent.clone() }
    }

    /// Block number `block` of `index`, in blocks of `size`, of which the last may be shorter.
    pub fn block(index: &Index, block: &Index, size: impl Into<Dim>) -> Self {
        Self::whole(index).part(block, size)
    }

    /// As [`Range::block`], of this range.
    pub fn part(&self, block: &Index, size: impl Into<Dim>) -> Self {
        let size = size.into();
        let before = Dim::from(block) * &size;
        let even = self.length.exact_div(&size).is_some();
        let length = if even { size } else { size.minimum(&self.length - &before) };
        Self { index: self.index.clone(), start: &self.start + before, length }
    }

    /// The distance of the variable from the start.
    pub fn position(&self) -> Dim {
        Dim::from(&self.index) - &self.start
    }
}

/// The values of one loop variable that are evaluated at once. The variable is bound to the first.
#[derive(Clone, Debug)]
pub struct Vector {
    pub index: Index,
    pub width: usize,
    /// If only the first lanes are in use, how many: at least 1.
    pub count: Option<Var>,
    /// Whether the first lane's value is a multiple of the width.
    pub aligned: bool,
}

/// What is known at the point being emitted, and forgotten on leaving its block.
#[derive(Clone, Default)]
pub struct Context {
    pub vector: Option<Vector>,
    pub values: FxHashMap<Id, Var>,
    /// Tests whose outcome is the same throughout this part of a loop.
    pub decided: Vec<(Dim, bool)>,
    /// Broadcast factors that this version of a loop knows to be 1.
    pub ones: Vec<Atom>,
}

/// A micro-kernel that is generated as kernel IR, once for a module.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Routine {
    /// `dense` promises that the words of A are neighbours.
    Tile {
        kind: Kind,
        width: usize,
        dense: bool,
        heights: Heights,
    },
    /// For groups of so many channels.
    Depthwise(usize),
    Blocks(Format),
    /// Tests a Winograd tile of this side for outliers.
    Outliers(usize),
    /// Gets one tap back from weights that were transformed for tiles of this side.
    Tap(usize),
}

impl Routine {
    fn name(self) -> String {
        match self {
            Self::Tile { kind, width, dense: true, .. } => kind.routine(width),
            Self::Tile { kind, width, dense: false, .. } => kind.routine(width) + "_strided",
            Self::Blocks(format) => format.routine(),
            Self::Depthwise(members) => crate::microkernel::depthwise::routine(members),
            Self::Outliers(tile) => format!("winograd_outliers_{tile}"),
            Self::Tap(tile) => format!("winograd_tap_{tile}"),
        }
    }

    /// Makes this routine serve the calls of `other` too, if they have one name.
    pub fn absorb(&mut self, other: Self) -> bool {
        let is_same = self.name() == other.name();
        if let (true, Self::Tile { heights, .. }, Self::Tile { heights: more, .. }) =
            (is_same, self, other)
        {
            *heights = heights.with(more);
        }
        is_same
    }

    pub fn generate(self, target: &Target) -> Function {
        let name = self.name();
        match self {
            Self::Tile { kind, width, dense, heights } => {
                super::tile::generate(&name, target, kind, width, dense, heights)
            }
            Self::Blocks(format) => super::blocks::generate(&name, target, format),
            Self::Depthwise(members) => super::depthwise::generate(&name, target, members),
            Self::Outliers(tile) => super::winograd_outliers::generate_test(&name, target, tile),
            Self::Tap(tile) => super::winograd_outliers::generate_recovery(&name, target, tile),
        }
    }
}

pub struct Emitter<'a> {
    pub b: Builder,
    pub target: &'a Target,
    /// The argument that points at the host table.
    pub host: Access,
    pub sizes: Sizes,
    /// Where each memory starts, and what it holds.
    pub memories: FxHashMap<Memory, (Var, DType)>,
    pub context: Context,
    pub routines: Vec<Routine>,
    pub scratch_bytes: Dim,
    scratch: Var,
    share: (Var, Var),
    next_index: u32,
}

impl<'a> Emitter<'a> {
    pub fn new(
        b: Builder,
        target: &'a Target,
        host: Access,
        scratch: Var,
        share: (Var, Var),
    ) -> Self {
        Self {
            b,
            target,
            host,
            sizes: Sizes::default(),
            memories: FxHashMap::default(),
            context: Context::default(),
            routines: Vec::new(),
            scratch_bytes: Dim::ZERO,
            scratch,
            share,
            next_index: FIRST_INDEX,
        }
    }

    /// For the body of a [`Routine`], which has no host, no scratch and no tasks.
    pub fn routine(mut b: Builder, target: &'a Target) -> Self {
        let none = b.int(0);
        Self::new(b, target, Access::at(none, 0), none, (none, none))
    }

    pub fn fresh(&mut self, extent: impl Into<Dim>) -> Index {
        self.next_index += 1;
        Index { id: self.next_index, extent: extent.into() }
    }

    pub fn dim(&mut self, dim: impl Into<Dim>) -> Var {
        self.sizes.emit(&mut self.b, &dim.into())
    }

    /// `base` plus a number of bytes.
    pub fn at(&mut self, base: Var, bytes: impl Into<Dim>) -> Var {
        self.sizes.offset(&mut self.b, base, &bytes.into())
    }

    /// The address of an element.
    pub fn address(&mut self, Element { memory, offset }: &Element) -> Var {
        let (base, dtype) = self.memories[memory];
        self.at(base, offset * dtype.size())
    }

    /// Sets aside some of the worker's scratch for the whole kernel.
    pub fn reserve(&mut self, bytes: impl Into<Dim>) -> Var {
        let start = self.scratch_bytes.clone();
        self.scratch_bytes = &start + bytes.into().round_up(ALIGNMENT);
        self.at(self.scratch, start)
    }

    /// Names the memory at `address`, so that expressions can use it.
    pub fn staging(&mut self, address: Var, dtype: DType) -> Memory {
        let memory = Memory::Staging(self.memories.len());
        self.memories.insert(memory, (address, dtype));
        memory
    }

    /// Runs `body`, and then forgets what it learnt.
    pub fn scoped<T>(&mut self, body: impl FnOnce(&mut Self) -> T) -> T {
        let outer = self.context.clone();
        let result = body(self);
        self.context = outer;
        result
    }

    /// A loop over `range` that carries values from one pass to the next.
    pub fn fold_over(
        &mut self,
        range: &Range,
        step: usize,
        initial: &[Var],
        body: impl FnOnce(&mut Self, Vec<Var>) -> Vec<Var>,
    ) -> Vec<Var> {
        let start = self.dim(&range.start);
        if range.length == step as i64 {
            self.sizes.bind(&range.index, start);
            return self.scoped(|e| body(e, initial.to_vec()));
        }
        let end = self.at(start, &range.length);
        let (open, index, current) = self.b.open_for(start, end, step as i64, initial);
        self.sizes.bind(&range.index, index);
        let next = self.scoped(|e| body(e, current));
        self.b.end(open, &next)
    }

    pub fn each(&mut self, range: &Range, body: impl FnOnce(&mut Self)) {
        self.fold_over(range, 1, &[], |e, _| {
            body(e);
            Vec::new()
        });
    }

    /// Loops over `0..count` with a new variable.
    pub fn repeat(&mut self, count: impl Into<Dim>, body: impl FnOnce(&mut Self, Dim)) {
        let index = self.fresh(count);
        self.each(&Range::whole(&index), |e| body(e, Dim::from(&index)));
    }

    /// Runs one of two arms, and gives the values that it yields.
    pub fn branch(
        &mut self,
        condition: Var,
        mut arm: impl FnMut(&mut Self, bool) -> Vec<Var>,
    ) -> Vec<Var> {
        if let Some(known) = self.b.as_int(condition) {
            return self.scoped(|e| arm(e, known != 0));
        }
        let mut open = self.b.open_if(condition);
        let first = self.scoped(|e| arm(e, true));
        self.b.otherwise(&mut open, &first);
        let second = self.scoped(|e| arm(e, false));
        self.b.end(open, &second)
    }

    pub fn when(&mut self, condition: Var, body: impl FnOnce(&mut Self)) {
        let mut body = Some(body);
        self.branch(condition, |e, taken| {
            body.take_if(|_| taken).into_iter().for_each(|body| body(e));
            Vec::new()
        });
    }

    /// Binds `indices` to the digits of the row-major position `flat`.
    pub fn bind_digits(&mut self, indices: &[Index], flat: &Dim) {
        let extents: Vec<Dim> = indices.iter().map(|index| index.extent.clone()).collect();
        for (index, digit) in indices.iter().zip(unflatten(flat, &extents)) {
            let value = self.dim(digit);
            self.sizes.bind(index, value);
        }
    }

    /// The kernel's outer loop: its share of all combinations of `indices`, whose number it gives.
    ///
    /// The body is told whether the task is the share's first, or the last index starts again.
    pub fn tasks(&mut self, indices: &[Index], body: impl FnOnce(&mut Self, Var)) -> Dim {
        use tensorkiln_ir::kernel::CompareOp::Eq;
        let count = Dim::product(indices.iter().map(|index| &index.extent));
        let (task, (begin, end)) = (self.fresh(&count), self.share);
        let (open, value, _) = self.b.open_for(begin, end, 1, &[]);
        self.b.barrier();
        self.sizes.bind(&task, value);
        self.bind_digits(indices, &Dim::from(&task));
        let last = self.dim(indices.last().map(Dim::from).unwrap_or_default());
        let (first, again) = (self.b.compare(Eq, value, begin), self.b.compare_to(Eq, last, 0));
        let starts = self.b.or(first, again);
        self.scoped(|e| body(e, starts));
        self.b.end(open, &[]);
        count
    }

    /// Calls a micro-kernel, with the struct that has these 8-byte fields at these offsets.
    pub fn call(&mut self, routine: Routine, fields: &[(usize, Var)]) {
        let arguments = self.b.slot(8 * fields.len());
        for &(offset, value) in fields {
            self.b.store(Access::at(arguments, offset as i32), value);
        }
        self.routines.push(routine);
        self.b.call_void(Callee::Local(routine.name()), &[arguments]);
    }
}

/// `[(offset, value), ..]` for each field of a micro-kernel's arguments.
macro_rules! fields {
    ($arguments:ty { $($field:ident: $value:expr),* $(,)? }) => {
        [$((std::mem::offset_of!($arguments, $field), $value)),*]
    };
}

/// Loads the named fields of a micro-kernel's arguments into variables of the same names.
macro_rules! load_fields {
    ($b:ident, $address:ident, $arguments:ty { $($field:ident),* }) => {$(
        let offset = std::mem::offset_of!($arguments, $field) as i32;
        let $field = $b.load(Type::I64, Access::at($address, offset));
    )*};
}

pub(super) use {fields, load_fields};
