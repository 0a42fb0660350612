//! Hands the math functions of a loop to wide routines, a strip of values at a time.
//!
//! The loop becomes several passes over a strip in level 1 cache. Each pass stores the arguments
//! of the functions that are ready, and any value that a later pass needs again.

use tensorkiln_ir::kernel::{BinaryOp, Callee};
use tensorkiln_ir::{DType, Dim};
use tensorkiln_lanes::math::Math;

use super::arithmetic::math;
use super::cost::widest;
use super::emitter::{Emitter, Range};
use super::evaluate::Accumulator;
use super::sweep::{boundaries, factors_along};
use crate::fuse::expr::{Element, Expr, Id, Stage};

/// The values of one strip.
const STRIP: usize = 256;

/// A loop shorter than this gains less from wide vectors than the calls cost.
const SHORTEST: usize = 16;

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

fn passes(stage: &Stage, body: Id, range: &Range) -> Vec<Pass> {
    let varies = stage.dependents(&range.index);
    // What lies under a choice, a lookup or a reduction is not evaluated once for each lane.
    let plain = |id: Id| matches!(stage.expr(id), Expr::Apply(..) | Expr::Keep(..));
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
            return self.in_vectors(stage, body, range, accumulator);
        }
        let single = range.length.is_at_most(STRIP);
        let strips = self.fresh(if single { Dim::ONE } else { range.length.ceil_div(STRIP) });
        let strip = range.part(&strips, STRIP);
        self.carry(&Range::whole(&strips), 1, accumulator, |e, accumulator| {
            passes.iter().for_each(|pass| e.pass(stage, pass, None, &strip));
            e.in_vectors(stage, body, &strip, accumulator)
        })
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
            passes.iter().for_each(|pass| e.pass(stage, pass, Some(&rows), row));
            e.each(&rows, |e| _ = e.in_vectors(stage, body, row, None));
        });
        true
    }

    /// One pass over `strip`, or over that of each of `rows`, which have room for twice as much.
    fn pass(&mut self, stage: &Stage, pass: &Pass, rows: Option<&Range>, strip: &Range) {
        let (room, before, count) = match rows {
            Some(rows) => {
                (2 * STRIP, rows.position() * &strip.length, &rows.length * &strip.length)
            }
            None => (STRIP, Dim::ZERO, strip.length.clone()),
        };
        let source = |&(id, function): &(Id, Option<Math>)| match function {
            Some(_) => stage.expr(id).operands()[0],
            None => id,
        };
        let sources: Vec<Id> = pass.iter().map(source).collect();
        let places = sources.iter().map(|&id| {
            let slot = self.b.slot(room * stage.dtype(id).size() + 64);
            let past = self.b.plus(slot, 63);
            let aligned = self.b.immediate(BinaryOp::And, past, -64);
            Element {
                memory: self.staging(aligned, stage.dtype(id)),
                offset: &before + strip.position(),
            }
        });
        let places: Vec<Element> = places.collect();
        let width = widest(self.target, stage, &sources, strip, &self.context);
        let store = |e: &mut Self| {
            e.vectors(strip, width, DType::F32, None, &|e, _| {
                for (&id, place) in sources.iter().zip(&places) {
                    let value = e.value(stage, id);
                    e.store(place, value);
                }
                None
            });
        };
        match rows {
            Some(rows) => self.each(rows, store),
            None => store(self),
        }
        for (&(id, function), place) in pass.iter().zip(places) {
            if let Some(function) = function {
                let arguments = [self.memories[&place.memory].0, self.dim(&count)];
                self.b.call_void(Callee::External(function.routine()), &arguments);
            }
            self.context.stored.insert(id, place);
        }
    }
}
