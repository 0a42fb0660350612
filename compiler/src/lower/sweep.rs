//! The innermost loop of a nest, across the lanes of vectors.
//!
//! It is cut where a choice in it changes its outcome, has a version for operands that turn out
//! not to be broadcast, and runs several registers wide until only a tail is left.

use tensorkiln_ir::graph::Reduction;
use tensorkiln_ir::kernel::{CompareOp, Conversion, Inst, Lane, Var};
use tensorkiln_ir::{Atom, DType, Dim, Index};

use super::access::{MAX_SHUFFLED_STRIDE, assuming, broadcast_factors};
use super::convert::literal;
use super::cost::widest;
use super::emitter::{Emitter, Range, Vector};
use super::evaluate::Accumulator;
use crate::fuse::expr::{Expr, Id, Stage};

/// Below this many, scattered elements are quicker one by one than gathered into a vector.
const FEWEST_SCATTERED: i64 = 4;

/// Where a test changes as a variable rises, and whether it holds from there on.
pub struct Boundary {
    at: Dim,
    test: Dim,
    holds_above: bool,
}

/// The boundaries of the choices under `body` that depend on `index`, in order, if they have one.
pub fn boundaries(stage: &Stage, body: Id, index: &Index) -> Option<Vec<Boundary>> {
    let cone = stage.cone(body);
    let is_inner = |other: &Index| {
        cone.iter().any(|&id| match stage.expr(id) {
            Expr::Reduce { indices, .. } => indices.contains(other),
            Expr::Lookup { index, .. } => index == other,
            _ => false,
        })
    };
    let mut found: Vec<Boundary> = Vec::new();
    for &id in &cone {
        let Expr::Choose { test, .. } = stage.expr(id) else { continue };
        if !test.mentions(index) {
            continue;
        }
        let (base, slope) =
            test.linear_in(index).filter(|(base, _)| !base.indices().iter().any(is_inner))?;
        let at = match slope.as_const()? {
            slope @ 1.. => (-base).ceil_div(slope),
            slope => base.floor_div(-slope) + 1,
        };
        let place = found.iter().position(|other| !other.at.is_at_most(&at)).unwrap_or(found.len());
        if found.get(place).is_some_and(|next| !at.is_at_most(&next.at)) {
            return None;
        }
        found.insert(
            place,
            Boundary { at, test: test.clone(), holds_above: slope.is_non_negative() },
        );
    }
    Some(found)
}

/// Whether `dim` is seen to be a multiple of `step`.
pub fn is_multiple(dim: &Dim, step: usize) -> bool {
    let whole = |atom: &Atom| match atom {
        Atom::Min(a, b) | Atom::Max(a, b) => is_multiple(a, step) && is_multiple(b, step),
        _ => false,
    };
    let divides = |number: i64| number % step as i64 == 0;
    divides(dim.constant())
        && dim
            .terms()
            .iter()
            .all(|term| divides(term.coefficient) || term.factors.iter().any(whole))
}

/// The broadcast factors in the strides along `index`.
pub fn factors_along(stage: &Stage, body: Id, index: &Index) -> Vec<Atom> {
    let dims = stage.cone(body).into_iter().filter_map(|id| stage.expr(id).dim());
    let strides = dims.filter_map(|dim| dim.linear_in(index));
    let mut factors: Vec<Atom> =
        strides.flat_map(|(_, stride)| broadcast_factors(&stride)).collect();
    factors.sort_unstable();
    factors.dedup();
    factors
}

/// Whether some element under `body` is fetched or stored one lane at a time along `index`.
fn is_scattered(stage: &Stage, body: Id, index: &Index, ones: &[Atom]) -> bool {
    let dims = stage.cone(body).into_iter().filter_map(|id| stage.expr(id).dim());
    let mut strides = dims.filter_map(|dim| assuming(dim, ones).linear_in(index));
    strides.any(|(_, stride)| stride.as_const().is_none_or(|it| it > MAX_SHUFFLED_STRIDE))
}

impl Emitter<'_> {
    /// The accumulator is a scalar, before and after.
    pub fn sweep(
        &mut self,
        stage: &Stage,
        body: Id,
        range: &Range,
        accumulator: Accumulator,
    ) -> Accumulator {
        let factors = factors_along(stage, body, &range.index);
        let all =
            self.dim(Dim::product(&factors.iter().cloned().map(Dim::from).collect::<Vec<_>>()));
        let none_broadcast = self.b.compare_to(CompareOp::Eq, all, 1);
        let mut in_lanes = none_broadcast;
        if is_scattered(stage, body, &range.index, &factors)
            && range.index.extent.as_const().is_none()
        {
            // The plan took the size to be a usual one. It may be a batch of 1.
            let (length, few) = (self.dim(&range.index.extent), self.b.int(FEWEST_SCATTERED));
            let enough = self.b.compare(CompareOp::Le, few, length);
            in_lanes = self.b.and(none_broadcast, enough);
        }
        let results = self.branch(in_lanes, |e, in_lanes| {
            let result = if in_lanes {
                e.context.ones.extend(factors.iter().cloned());
                e.between_boundaries(stage, body, range, accumulator)
            } else {
                e.carry(range, 1, accumulator, |e, so_far| e.accumulate(stage, body, so_far))
            };
            result.iter().map(|&(_, value)| value).collect()
        });
        accumulator.map(|(reduction, _)| (reduction, results[0]))
    }

    fn between_boundaries(
        &mut self,
        stage: &Stage,
        body: Id,
        range: &Range,
        mut accumulator: Accumulator,
    ) -> Accumulator {
        let boundaries = boundaries(stage, body, &range.index).unwrap_or_default();
        let (mut start, end) = (range.start.clone(), &range.start + &range.length);
        for piece in 0..=boundaries.len() {
            let stop = boundaries
                .get(piece)
                .map_or(end.clone(), |next| next.at.maximum(&range.start).minimum(&end));
            let part = Range { index: range.index.clone(), length: &stop - &start, start };
            start = stop;
            if part.length == 0 {
                continue;
            }
            accumulator = self.scoped(|e| {
                let outcomes = boundaries
                    .iter()
                    .enumerate()
                    .map(|(k, b)| (b.test.clone(), (k < piece) == b.holds_above));
                e.context.decided.extend(outcomes);
                e.in_vectors(stage, body, &part, accumulator)
            });
        }
        accumulator
    }

    /// Evaluates `body` over `range` with whole vectors and a tail.
    fn in_vectors(
        &mut self,
        stage: &Stage,
        body: Id,
        range: &Range,
        accumulator: Accumulator,
    ) -> Accumulator {
        let width = widest(self.target, stage, body, range, &self.context);
        let dtype = stage.dtype(body);
        let start = accumulator
            .map(|(reduction, _)| (reduction, literal(&mut self.b, reduction.identity(dtype), 1)));
        let lanes = self
            .vectors(range, width, dtype, start, &|e, so_far| e.accumulate(stage, body, so_far));
        accumulator.zip(lanes).map(|((reduction, before), (_, lanes))| {
            let total = self.narrow(reduction, dtype, lanes, 1);
            (reduction, self.binary(reduction.binary(), dtype, before, total))
        })
    }

    /// Runs `body` on vectors of at most `width` that cover `range`. The accumulator starts as a
    /// scalar identity, and ends with any number of lanes.
    pub fn vectors(
        &mut self,
        range: &Range,
        width: usize,
        dtype: DType,
        mut accumulator: Accumulator,
        body: &dyn Fn(&mut Self, Accumulator) -> Accumulator,
    ) -> Accumulator {
        let native = self.target.lanes.min(width);
        let (mut done, mut started) = (Dim::ZERO, false);
        let mut run = |e: &mut Self, width: usize, length: Dim, count: Option<Dim>, done: &Dim| {
            let part = Range { index: range.index.clone(), start: &range.start + done, length };
            accumulator = accumulator.map(|(reduction, lanes)| match started {
                true => (reduction, e.narrow(reduction, dtype, lanes, width)),
                false => (reduction, e.b.splat(lanes, width)),
            });
            started = true;
            let aligned = is_multiple(&range.start, width);
            accumulator = e.carry(&part, width, accumulator, |e, before| {
                let count = count.map(|count| e.dim(count));
                e.context.vector =
                    Some(Vector { index: range.index.clone(), width, count, aligned });
                let after = body(e, before);
                match (before.zip(after), count) {
                    (Some(((reduction, before), (_, after))), Some(count)) => {
                        let used = e.first_lanes(width, count);
                        Some((reduction, e.b.select(used, after, before)))
                    }
                    _ => after,
                }
            });
        };
        // A known length steps down by halves; an unknown one goes straight to single registers.
        let mut width = width;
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

    /// Combines the lanes of `value` pairwise until `width` are left.
    pub fn narrow(
        &mut self,
        reduction: Reduction,
        dtype: DType,
        mut value: Var,
        width: usize,
    ) -> Var {
        let mut live = self.b.ty(value).lanes;
        while live > width {
            live /= 2;
            let kept = live.max(4);
            let low = if live >= 4 { self.b.shuffle(value, value, 0..live) } else { value };
            let high = self.b.shuffle(value, value, (0..kept).map(|lane| lane ^ live));
            value = self.binary(reduction.binary(), dtype, low, high);
        }
        if width == 1 { self.b.extract(value, 0) } else { value }
    }
}
