//! Loops and branches as closures, with the values that they carry as named state.
//!
//! ```text
//! let (sum, peak) = b.for_loop(zero..count, 1, (sum, peak), |b, i, (sum, peak)| {
//!     let x = load(b, i);
//!     (b.add(sum, x), b.max(peak, x))
//! });
//! ```

use std::ops::Range;

use super::{Builder, CompareOp, Count, Var};

/// Values that a loop carries or a branch yields: a [`Var`], or a tuple, list or option of them.
pub trait LoopState: Sized {
    /// Calls `visit` on each value, always in the same order.
    fn visit(&mut self, visit: &mut dyn FnMut(&mut Var));
}

impl LoopState for Var {
    fn visit(&mut self, visit: &mut dyn FnMut(&mut Var)) {
        visit(self);
    }
}

macro_rules! collections {
    ($([$($generics:tt)*] $ty:ty),*) => {$(
        impl<S: LoopState, $($generics)*> LoopState for $ty {
            fn visit(&mut self, visit: &mut dyn FnMut(&mut Var)) {
                self.iter_mut().for_each(|state| state.visit(visit));
            }
        }
    )*};
}
collections!([] Option<S>, [] Vec<S>, [const N: usize] [S; N]);

macro_rules! tuples {
    ($(($($name:ident $field:tt),*))*) => {$(
        impl<$($name: LoopState),*> LoopState for ($($name,)*) {
            fn visit(&mut self, _visit: &mut dyn FnMut(&mut Var)) {
                $(self.$field.visit(_visit);)*
            }
        }
    )*};
}
tuples!(() (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3));

fn values(state: &mut impl LoopState) -> Vec<Var> {
    let mut values = Vec::new();
    state.visit(&mut |value| values.push(*value));
    values
}

fn replaced<S: LoopState>(mut state: S, values: Vec<Var>) -> S {
    let mut values = values.into_iter();
    state.visit(&mut |value| *value = values.next().expect("the state keeps its shape"));
    state
}

/// Control flow for a [`Builder`], and for whatever wraps one.
pub trait ControlFlow: Sized {
    /// The function under construction.
    fn builder(&mut self) -> &mut Builder;

    /// `for index in range.step_by(step) { state = body(index, state) }`.
    fn for_loop<S: LoopState>(
        &mut self,
        range: Range<Var>,
        step: usize,
        mut state: S,
        body: impl FnOnce(&mut Self, Var, S) -> S,
    ) -> S {
        let (open, index, current) =
            self.builder().open_for(range.start, range.end, step as i64, &values(&mut state));
        let mut next = body(self, index, replaced(state, current));
        let results = self.builder().end(open, &values(&mut next));
        replaced(next, results)
    }

    /// `while again { (again, state) = body(state) }`.
    fn while_loop<S: LoopState>(
        &mut self,
        again: Var,
        state: S,
        body: impl FnOnce(&mut Self, S) -> (Var, S),
    ) -> S {
        let mut both = (again, state);
        let (open, current) = self.builder().open_while(&values(&mut both));
        let mut next = body(self, replaced(both, current).1);
        let results = self.builder().end(open, &values(&mut next));
        replaced(next, results).1
    }

    /// `for bit in set bits, lowest first { state = body(number of the bit, state) }`.
    fn each_bit<S: LoopState>(
        &mut self,
        bits: Var,
        state: S,
        body: impl FnOnce(&mut Self, Var, S) -> S,
    ) -> S {
        let any = self.builder().compare_to(CompareOp::Ne, bits, 0);
        let pass = |it: &mut Self, (bits, state)| {
            let number = it.builder().count(Count::TrailingZeros, bits);
            let (state, b) = (body(it, number, state), it.builder());
            let lower = b.plus(bits, -1);
            let rest = b.and(bits, lower);
            (b.compare_to(CompareOp::Ne, rest, 0), (rest, state))
        };
        self.while_loop(any, (bits, state), pass).1
    }

    /// `arm(condition)`, emitted for each value that the condition can have.
    fn branch<S: LoopState>(
        &mut self,
        condition: Var,
        mut arm: impl FnMut(&mut Self, bool) -> S,
    ) -> S {
        if let Some(known) = self.builder().as_int(condition) {
            return arm(self, known != 0);
        }
        let mut open = self.builder().open_if(condition);
        let first = values(&mut arm(self, true));
        self.builder().otherwise(&mut open, &first);
        let mut second = arm(self, false);
        let results = self.builder().end(open, &values(&mut second));
        replaced(second, results)
    }

    /// Runs `body` if `condition` holds.
    fn when(&mut self, condition: Var, body: impl FnOnce(&mut Self)) {
        let mut body = Some(body);
        self.branch(condition, |it, holds| body.take_if(|_| holds).map_or((), |body| body(it)));
    }
}

impl ControlFlow for Builder {
    fn builder(&mut self) -> &mut Builder {
        self
    }
}

impl Builder {
    /// Runs `body` for each index from `start`, by `step`, below `end`.
    pub fn each(&mut self, start: Var, end: Var, step: i64, body: impl FnOnce(&mut Self, Var)) {
        self.for_loop(start..end, step as usize, (), |builder, index, ()| body(builder, index));
    }
}
