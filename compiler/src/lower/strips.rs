//! Hands the math functions and the reduction of a loop to wide routines, a strip of values at a time.
//!
//! The loop becomes several passes over a strip in level 1 cache. Each pass stores the arguments
//! of the functions that are ready, unless they lie in memory already, and any value that a later
//! pass needs again.

use tensorkiln_ir::graph::{Binary, Reduction};
use tensorkiln_ir::kernel::{BinaryOp, Callee, Lane};
use tensorkiln_ir::{DType, Dim, Op};
use tensorkiln_lanes::math::Math;
use tensorkiln_lanes::reduction_routine;

use super::access::assuming;
use super::arithmetic::math;
use super::cost::widest;
use super::emitter::{Emitter, Range};
use super::evaluate::Accumulator;
use super::sweep::{boundaries, factors_along};
use crate::fuse::expr::{Element, Expr, Id, Memory, Stage};
use crate::fuse::index::estimate;

/// The values of one strip.
const STRIP: usize = 256;

/// A loop shorter than this gains less from wide vectors than the calls cost.
const SHORTEST: usize = 16;

/// The same for a least or greatest value. A sum, which is less work, needs twice as many.
const SHORTEST_REDUCED: f64 = 64.0;

/// The most values that one loop stores in strips, which live on the stack.
const MAX_STRIPS: usize = 24;

/// One pass: the expressions that it stores, and the function that then replaces each.
type Pass = Vec<(Id, Option<Math>)>;

fn function_of(stage: &Stage, id: Id) -> Option<Math> {
    match stage.expr(id) {
        Expr::Apply(op, _) => math(op, stage.dtype(id)).filter(|math| math.limit().is_none()),
        _ => None,
    }
}

/// What lies under a choice, a lookup or a reduction is not evaluated once for each lane.
fn is_plain(stage: &Stage, id: Id) -> bool {
    matches!(stage.expr(id), Expr::Apply(..) | Expr::Term(_) | Expr::Keep(..))
}

fn passes(stage: &Stage, body: Id, range: &Range) -> Vec<Pass> {
    let varies = stage.dependents(&range.index);
    let plain = |id: Id| is_plain(stage, id);
    let mut level = vec![0; body + 1];
    let mut passes: Vec<Pass> = Vec::new();
    let cone = stage.cone_within(body, plain);
    for &id in cone.iter().filter(|&&id| plain(id)) {
        level[id] =
            stage.expr(id).operands().into_iter().map(|operand| level[operand]).max().unwrap_or(0);
        if let Some(function) = function_of(stage, id).filter(|_| varies[id]) {
            passes.resize(passes.len().max(level[id] + 1), Pass::new());
            passes[level[id]].push((id, Some(function)));
            level[id] += 1;
        }
    }
    let mut first_pass: Vec<Option<usize>> = vec![None; body + 1];
    let mut stored = vec![false; body + 1];
    for pass in 0..=passes.len() {
        let functions: Vec<Id> =
            passes.get(pass).into_iter().flatten().map(|&(id, _)| id).collect();
        let arguments = functions.iter().flat_map(|&id| stage.expr(id).operands());
        let roots: Vec<Id> = if pass < passes.len() { arguments.collect() } else { vec![body] };
        for root in roots {
            let is_new = |id: Id| !stored[id] && first_pass[id].is_none_or(|first| first == pass);
            for id in stage.cone_within(root, |id| plain(id) && is_new(id)) {
                let costly = varies[id] && !stage.expr(id).operands().is_empty();
                match first_pass[id] {
                    Some(first) if first < pass && costly && !stored[id] => {
                        stored[id] = true;
                        passes[first].push((id, None));
                    }
                    _ => first_pass[id] = first_pass[id].or(Some(pass)),
                }
            }
        }
        functions.into_iter().for_each(|id| stored[id] = true);
    }
    passes
}

impl Emitter<'_> {
    pub fn in_strips(
        &mut self,
        stage: &Stage,
        body: Id,
        range: &Range,
        accumulator: Accumulator,
    ) -> Accumulator {
        let wide = self.target.wide_routines && !range.length.is_at_most(SHORTEST - 1);
        let passes = if wide { passes(stage, body, range) } else { Vec::new() };
        if passes.is_empty() || passes.iter().map(Vec::len).sum::<usize>() > MAX_STRIPS {
            return self.last_pass(stage, body, range, accumulator);
        }
        let single = range.length.is_at_most(STRIP);
        let strips = self.fresh(if single { Dim::ONE } else { range.length.ceil_div(STRIP) });
        let strip = range.part(&strips, STRIP);
        self.carry(&Range::whole(&strips), 1, accumulator, |e, accumulator| {
            passes.iter().for_each(|pass| e.pass(stage, body, pass, None, &strip));
            e.last_pass(stage, body, &strip, accumulator)
        })
    }

    fn last_pass(
        &mut self,
        stage: &Stage,
        body: Id,
        range: &Range,
        accumulator: Accumulator,
    ) -> Accumulator {
        if let Some((reduction, so_far)) = accumulator.filter(|_| self.target.wide_routines)
            && let Some(routine) = reduction_routine(reduction)
            && estimate(&range.length)
                >= SHORTEST_REDUCED * if reduction == Reduction::Sum { 2.0 } else { 1.0 }
            && let Some(first) = self.in_memory(stage, body, None, range)
        {
            let arguments = [self.address(&first), self.dim(&range.length)];
            let part =
                self.b.call(Callee::External(routine.to_owned()), &arguments, Lane::F32.by(1));
            return Some((reduction, self.binary(reduction.binary(), DType::F32, so_far, part)));
        }
        self.in_vectors(stage, body, range, accumulator)
    }

    /// Runs short independent rows several to a strip, if that pays. A call for each row would
    /// wait for its stores, and then for its polynomial.
    pub fn rows_in_strips(&mut self, stage: &Stage, body: Id, [rows, row]: [&Range; 2]) -> bool {
        let Some(length @ 1..=STRIP) = row.length.as_usize() else { return false };
        let plain = self.target.wide_routines
            && !rows.length.is_at_most(1)
            && boundaries(stage, body, &row.index).is_some_and(|found| found.is_empty())
            && factors_along(stage, body, &row.index).is_empty();
        let passes = if plain { passes(stage, body, row) } else { Vec::new() };
        if passes.is_empty() || passes.iter().map(Vec::len).sum::<usize>() > MAX_STRIPS / 2 {
            return false;
        }
        let height = 2 * STRIP / length;
        let strips = self.fresh(rows.length.ceil_div(height));
        let rows = rows.part(&strips, height);
        self.each(&Range::whole(&strips), |e| {
            passes.iter().for_each(|pass| e.pass(stage, body, pass, Some(&rows), row));
            e.each(&rows, |e| _ = e.in_vectors(stage, body, row, None));
        });
        true
    }

    /// One pass over `strip`, or over that of each of `rows`, which have room for twice as much.
    fn pass(&mut self, stage: &Stage, body: Id, pass: &Pass, rows: Option<&Range>, strip: &Range) {
        let (room, before, count) = match rows {
            Some(rows) => {
                (2 * STRIP, rows.position() * &strip.length, &rows.length * &strip.length)
            }
            None => (STRIP, Dim::ZERO, strip.length.clone()),
        };
        let new_strip = |e: &mut Self, id: Id| {
            let slot = e.b.slot(room * stage.dtype(id).size() + 64);
            let past = e.b.plus(slot, 63);
            let aligned = e.b.immediate(BinaryOp::And, past, -64);
            Element {
                memory: e.staging(aligned, stage.dtype(id)),
                offset: &before + strip.position(),
            }
        };
        let values = pass.iter().filter(|(_, function)| function.is_none());
        let mut stores: Vec<(Id, Element)> =
            values.map(|&(id, _)| (id, new_strip(self, id))).collect();
        let mut stored = stores.clone();
        let mut calls = Vec::new();
        for &(id, function) in pass {
            let Some(function) = function else { continue };
            let argument = stage.expr(id).operands()[0];
            let kept = kept_locally(stage, body, id, strip).filter(|_| rows.is_none());
            let to = kept.clone().map_or_else(|| new_strip(self, id), |(_, element)| element);
            let found = |id: Id| match stored.iter().find(|(own, _)| *own == id) {
                Some((_, place)) => Some(first_of(place, rows, strip)),
                None => self.in_memory(stage, id, rows, strip),
            };
            let shifted = shifted(stage, argument, strip).filter(|_| rows.is_none());
            let direct = shifted.and_then(|(x, offset)| Some((found(x)?, Some(offset))));
            let (from, offset) =
                direct.or_else(|| Some((found(argument)?, None))).unwrap_or_else(|| {
                    stores.push((argument, to.clone()));
                    (first_of(&to, rows, strip), None)
                });
            calls.push((function, first_of(&to, rows, strip), from, offset));
            stored.extend([(id, to)].into_iter().chain(kept));
        }

        let sources: Vec<Id> = stores.iter().map(|&(id, _)| id).collect();
        let width = widest(self.target, stage, &sources, strip, &self.context);
        let store = |e: &mut Self| {
            e.vectors(strip, width, DType::F32, None, &|e, _| {
                for (id, place) in &stores {
                    let value = e.value(stage, *id);
                    e.store(place, value);
                }
                None
            });
        };
        match rows {
            _ if stores.is_empty() => {}
            Some(rows) => self.each(rows, store),
            None => store(self),
        }
        for (function, to, from, offset) in calls {
            let offset = match offset {
                Some(id) => self.scoped(|e| e.value(stage, id)),
                None => self.b.constant(Lane::F32.by(1), 0),
            };
            let arguments = [self.address(&to), self.address(&from), self.dim(&count), offset];
            self.b.call_void(Callee::External(function.routine()), &arguments);
        }
        self.context.stored.extend(stored);
    }

    /// The first of the values of `id`, if they are floats that lie side by side.
    fn in_memory(
        &self,
        stage: &Stage,
        id: Id,
        rows: Option<&Range>,
        strip: &Range,
    ) -> Option<Element> {
        let element = match (self.context.stored.get(&id), stage.expr(id), rows) {
            (Some(element), ..) | (None, Expr::Load(element), None) => element,
            _ => return None,
        };
        let element = Element { offset: assuming(&element.offset, &self.context.ones), ..*element };
        let is_float = self.memories[&element.memory].1 == DType::F32;
        (is_float && is_dense(&element, strip)).then(|| first_of(&element, rows, strip))
    }
}

fn is_dense(element: &Element, strip: &Range) -> bool {
    element.offset.linear_in(&strip.index).is_some_and(|(_, stride)| stride == 1)
}

fn first_of(element: &Element, rows: Option<&Range>, strip: &Range) -> Element {
    let start = |offset: Dim, range: &Range| offset.with(&range.index, &range.start);
    Element {
        offset: rows.into_iter().chain([strip]).fold(element.offset.clone(), start),
        ..*element
    }
}

/// The two sides of `id`, if it subtracts a plain value that is the same throughout the strip.
fn shifted(stage: &Stage, id: Id, strip: &Range) -> Option<(Id, Id)> {
    let Expr::Apply(Op::Binary(Binary::Sub), sides) = stage.expr(id) else { return None };
    let is_leaf = matches!(stage.expr(sides[1]), Expr::Load(_) | Expr::Literal(_));
    (is_leaf && !stage.dependents(&strip.index)[sides[1]]).then(|| (sides[0], sides[1]))
}

/// The store of `id` to a row's own scratch, if a routine may make it ahead of its turn.
fn kept_locally(stage: &Stage, body: Id, id: Id, strip: &Range) -> Option<(Id, Element)> {
    stage.cone_within(body, |id| is_plain(stage, id)).into_iter().find_map(|keep| {
        let Expr::Keep(element, value) = stage.expr(keep) else { return None };
        let only = stage.elements().filter(|other| other.memory == element.memory).count() == 1;
        let is_local = matches!(element.memory, Memory::Local(_));
        (*value == id && is_local && only && is_dense(element, strip))
            .then(|| (keep, element.clone()))
    })
}
