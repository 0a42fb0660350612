//! Loops across the lanes of vectors, and reductions across lanes.

use tensorkiln_ir::graph::Reduction;
use tensorkiln_ir::kernel::{
    Access, BinaryOp, CompareOp, Conversion, Inst, Lane, LoopState, Type, Var,
};
use tensorkiln_ir::{DType, Dim, Index};

use super::convert::literal;
use super::{ControlFlow, Emitter, Range};
use crate::stage::index::is_multiple;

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

impl Vector {
    /// Its part of the array of 32-bit values at `start`.
    pub fn of<Frame>(&self, e: &mut Emitter<Frame>, start: Var) -> Access {
        Access { count: self.count, ..Access::at(e.at(start, Dim::from(&self.index) * 4), 0) }
    }

    /// `values`, with the first lane's in each lane that is not in use.
    pub fn without_unused<Frame>(&self, e: &mut Emitter<Frame>, values: Var) -> Var {
        let Some(count) = self.count else { return values };
        let (used, first) = (e.first_lanes(self.width, count), e.b.extract(values, 0));
        let first = e.b.splat(first, self.width);
        e.b.select(used, values, first)
    }
}

/// A running reduction.
#[derive(Clone, Copy)]
pub struct Accumulator {
    pub reduction: Reduction,
    pub dtype: DType,
    pub value: Var,
}

/// What a loop carries: nothing, unless it reduces.
pub type Carry = Option<Accumulator>;

impl Accumulator {
    pub fn with(self, value: Var) -> Self {
        Self { value, ..self }
    }
}

impl LoopState for Accumulator {
    fn visit(&mut self, visit: &mut dyn FnMut(&mut Var)) {
        visit(&mut self.value);
    }
}

impl<Frame> Emitter<Frame> {
    /// A scalar accumulator that has seen no value.
    pub fn identity(&mut self, reduction: Reduction, dtype: DType) -> Accumulator {
        Accumulator { reduction, dtype, value: literal(&mut self.b, reduction.identity(dtype), 1) }
    }

    pub fn accumulate(&mut self, so_far: Accumulator, value: Var) -> Accumulator {
        so_far.with(self.binary(so_far.reduction.binary(), so_far.dtype, so_far.value, value))
    }

    /// Whether this is a rounded sum whose order must not depend on its length.
    pub fn keeps_order(&self, range: &Range, accumulator: Carry) -> bool {
        let rounds = |it: Accumulator| it.reduction == Reduction::Sum && it.dtype.is_float();
        self.batch_invariant && accumulator.is_some_and(rounds) && range.length.as_const().is_none()
    }

    /// Runs `body` on vectors that cover `range`. The accumulator, if there is one, starts as a
    /// scalar identity and ends with any number of lanes.
    ///
    /// ```text
    /// for vector in whole vectors of `width`
    /// for vector in what is left, in narrower vectors down to one register
    /// the tail, with a count
    /// ```
    pub fn vectors(
        &mut self,
        range: &Range,
        mut width: usize,
        mut accumulator: Carry,
        body: impl Fn(&mut Self, &Vector, Carry) -> Carry,
    ) -> Carry {
        // With a tail of the whole width, each term goes to the same lane whatever the length.
        let keeps_width = self.keeps_order(range, accumulator);
        let native = if keeps_width { width } else { self.target.lanes.min(width) };
        let (mut done, mut started) = (Dim::ZERO, false);
        let mut run = |e: &mut Self, width: usize, length: Dim, count: Option<Dim>, done: &Dim| {
            let part = Range { index: range.index.clone(), start: &range.start + done, length };
            accumulator = accumulator.map(|so_far| match started {
                true => so_far.with(e.reduce_lanes(so_far, width)),
                false => so_far.with(e.b.splat(so_far.value, width)),
            });
            started = true;
            let (index, aligned) = (range.index.clone(), is_multiple(&range.start, width));
            accumulator = e.fold(&part, width, accumulator, |e, before| {
                let count = count.map(|count| e.dim(count));
                let after = body(e, &Vector { index, width, count, aligned }, before);
                let (Some((before, after)), Some(count)) = (before.zip(after), count) else {
                    return after;
                };
                let used = e.first_lanes(width, count);
                Some(after.with(e.b.select(used, after.value, before.value)))
            });
        };
        // A known length steps down by halves; an unknown one goes straight to single registers.
        loop {
            let left = &range.length - &done;
            let whole =
                if is_multiple(&left, width) { left } else { left.floor_div(width) * width };
            if whole != 0
                && !(range.length.as_const().is_none() && range.length.is_at_most(width - 1))
            {
                run(self, width, whole.clone(), None, &done);
                done = done + whole;
            }
            if width == native {
                break;
            }
            width = if range.length.as_const().is_some() { width / 2 } else { native };
        }
        let left = &range.length - &done;
        match left.as_usize() {
            Some(0) => {}
            Some(count) => {
                let width = count.next_power_of_two().max(4);
                run(self, width, width.into(), (count < width).then_some(left), &done);
            }
            None => run(self, native, left.clone(), Some(left), &done),
        }
        accumulator
    }

    /// The mask of the lanes below `count`.
    fn first_lanes(&mut self, width: usize, count: Var) -> Var {
        let numbers = self.b.pure(Inst::LaneNumbers, Lane::I32.by(width));
        let count = self.b.convert(Conversion::Signed, count, Lane::I32);
        let count = self.b.splat(count, width);
        self.b.compare(CompareOp::Lt, numbers, count)
    }

    /// Combines the lanes of an accumulator pairwise until `width` are left.
    pub fn reduce_lanes(&mut self, lanes: Accumulator, width: usize) -> Var {
        let (mut value, mut live) = (lanes.value, self.b.ty(lanes.value).lanes);
        while live > width {
            live /= 2;
            let low = if live >= 4 { self.b.shuffle(value, value, 0..live) } else { value };
            let high = self.b.shuffle(value, value, (0..live.max(4)).map(|lane| lane ^ live));
            value = self.accumulate(lanes.with(low), high).value;
        }
        if width == 1 { self.b.extract(value, 0) } else { value }
    }

    /// The bits of the largest magnitude in `rows` of `length` floats, which are `stride` bytes apart.
    pub fn largest_bits(&mut self, start: Var, (rows, stride): (Var, Var), length: Var) -> Var {
        let (position, lanes, first) = (self.fresh_below(length), self.target.lanes, self.b.int(0));
        let zero = Accumulator {
            reduction: Reduction::Max,
            dtype: DType::I32,
            value: self.b.constant(Type::I32, 0),
        };
        let zeros = self.b.splat(zero.value, lanes);
        let (_, largest) = self.for_loop(first..rows, 1, (start, zeros), |e, _, (row, before)| {
            let own =
                e.vectors(&Range::whole(&position), 2 * lanes, Some(zero), |e, vector, so_far| {
                    let from = vector.of(e, row);
                    let bits = e.b.load(Lane::I32.by(vector.width), from);
                    let magnitude = e.b.immediate(BinaryOp::And, bits, i32::MAX.into());
                    Some(e.accumulate(so_far?, magnitude))
                });
            let own = own.map_or(before, |own| e.reduce_lanes(own, lanes));
            (e.b.add(row, stride), e.b.max(before, own))
        });
        self.reduce_words(Reduction::Max, largest)
    }

    /// The reduction of all lanes of an `i32` vector.
    pub fn reduce_words(&mut self, reduction: Reduction, value: Var) -> Var {
        self.reduce_lanes(Accumulator { reduction, dtype: DType::I32, value }, 1)
    }
}
