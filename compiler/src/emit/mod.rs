//! The builder that lowering is written in: kernel IR with loops over [`Index`] variables, and
//! addresses as [`Dim`]s of those.

pub mod arithmetic;
pub mod convert;
pub mod evidence;
mod frame;
mod integers;
mod lanes;
pub mod math;
mod routine;
mod sizes;
mod transpose;
mod vector;

pub use tensorkiln_ir::kernel::ControlFlow;
use tensorkiln_ir::kernel::{Builder, Callee, LoopState, Type, Var};
use tensorkiln_ir::{Dim, Index, Target};

pub use self::frame::{KernelEmitter, KernelFrame};
pub use self::lanes::{Lanes, Read};
pub(crate) use self::routine::arguments;
pub use self::routine::{Arguments, Routine, RoutineUse};
pub use self::sizes::SizeVars;
pub use self::transpose::transpose;
pub use self::vector::{Accumulator, Carry, Vector};
use crate::stage::index::{is_multiple, unflatten};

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

    /// The whole of each.
    pub fn all(indices: &[Index]) -> Vec<Self> {
        indices.iter().map(Self::whole).collect()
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

    /// Its first `count` values, which it must have.
    pub fn first(&self, count: Dim) -> Self {
        Self { length: count, ..self.clone() }
    }

    /// The values after those.
    pub fn after(&self, count: Dim) -> Self {
        Self {
            index: self.index.clone(),
            start: &self.start + &count,
            length: &self.length - count,
        }
    }

    /// The most values that make whole steps of `step`.
    pub fn whole_steps(&self, step: usize) -> Dim {
        match is_multiple(&self.length, step) {
            true => self.length.clone(),
            false => self.length.floor_div(step) * step,
        }
    }

    /// The distance of the variable from the start.
    pub fn position(&self) -> Dim {
        Dim::from(&self.index) - &self.start
    }
}

/// A function under construction. A kernel has a [`KernelFrame`], and a [`Routine`] has none.
pub struct Emitter<Frame = ()> {
    pub b: Builder,
    pub target: Target,
    /// See [`Options::batch_invariant`](crate::Options::batch_invariant).
    pub batch_invariant: bool,
    pub sizes: SizeVars,
    pub frame: Frame,
    pub routines: Vec<RoutineUse>,
    next_index: u32,
}

impl<Frame> ControlFlow for Emitter<Frame> {
    fn builder(&mut self) -> &mut Builder {
        &mut self.b
    }
}

impl<Frame> Emitter<Frame> {
    pub fn new(b: Builder, target: Target, frame: Frame) -> Self {
        let (sizes, routines) = Default::default();
        Self { b, target, batch_invariant: false, sizes, frame, routines, next_index: FIRST_INDEX }
    }

    pub fn fresh(&mut self, extent: impl Into<Dim>) -> Index {
        self.next_index += 1;
        Index { id: self.next_index, extent: extent.into() }
    }

    /// A new variable that goes up to `count`, which is not negative.
    pub fn fresh_below(&mut self, count: Var) -> Index {
        let extent = self.fresh(tensorkiln_ir::limits::MAX_TENSOR_BYTES);
        self.sizes.bind(&extent, count);
        self.fresh(&extent)
    }

    pub fn dim(&mut self, dim: impl Into<Dim>) -> Var {
        self.sizes.emit(&mut self.b, &dim.into())
    }

    /// `base` plus a number of bytes.
    pub fn at(&mut self, base: Var, bytes: impl Into<Dim>) -> Var {
        self.sizes.offset(&mut self.b, base, &bytes.into())
    }

    /// Arithmetic on `lanes` 32-bit values at once.
    pub fn lanes(&mut self, lanes: usize) -> Lanes<'_> {
        Lanes::new(&mut self.b, &self.target, lanes)
    }

    /// `for range.index in range.step_by(step) { state = body(state) }`.
    pub fn fold<S: LoopState>(
        &mut self,
        range: &Range,
        step: usize,
        state: S,
        body: impl FnOnce(&mut Self, S) -> S,
    ) -> S {
        let pass = |e: &mut Self, index: Var, state: S| {
            e.sizes.bind(&range.index, index);
            body(e, state)
        };
        let start = self.dim(&range.start);
        if range.length == step as i64 {
            return pass(self, start, state);
        }
        let end = self.at(start, &range.length);
        self.for_loop(start..end, step, state, pass)
    }

    pub fn each(&mut self, range: &Range, body: impl FnOnce(&mut Self)) {
        self.fold(range, 1, (), |e, ()| body(e));
    }

    /// Loops over `0..count` with a new variable.
    pub fn repeat(&mut self, count: impl Into<Dim>, body: impl FnOnce(&mut Self, Dim)) {
        let index = self.fresh(count);
        self.each(&Range::whole(&index), |e| body(e, Dim::from(&index)));
    }

    /// Binds `indices` to the digits of the row-major position `flat`.
    pub fn bind_digits(&mut self, indices: &[Index], flat: &Dim) {
        let extents: Vec<Dim> = indices.iter().map(|index| index.extent.clone()).collect();
        for (index, digit) in indices.iter().zip(unflatten(flat, &extents)) {
            let value = self.dim(digit);
            self.sizes.bind(index, value);
        }
    }

    /// Sets `bytes` from `start` on to zero.
    pub fn clear(&mut self, start: Var, bytes: impl Into<Dim>) {
        let (zero, bytes) = (self.b.constant(Type::I32, 0), self.dim(bytes));
        self.b.call(Callee::External("memset".to_owned()), &[start, zero, bytes], Type::I64);
    }
}
