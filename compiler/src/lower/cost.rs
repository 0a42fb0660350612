//! The cost model of loops: which variable goes across the lanes, and how wide to go.
//!
//! Costs count instructions, roughly. They only have to tell good choices from bad ones.

use tensorkiln_ir::kernel::Type;
use tensorkiln_ir::{Atom, Dim, Index, Target};

use super::access::{MAX_SHUFFLED_STRIDE, assuming, lane_stride};
use super::arithmetic::{is_scalar_only, math};
use super::emitter::{Context, Range};
use super::sweep::{boundaries, factors_along, is_multiple};
use crate::fuse::expr::{Expr, Id, Stage};
use crate::fuse::index::estimate;
use crate::fuse::kernel::Body;
use crate::microkernel::tile::Kind;

const MATH: f64 = 20.0;
const LIBRARY_CALL: f64 = 40.0;
/// Entering and leaving a vector loop.
const SWEEP: f64 = 3.0;
/// Combining the lanes of an accumulator.
const ACROSS_LANES: f64 = 12.0;

/// A loop of more instructions than this has enough independent work without being unrolled far.
const LONG_BODY: usize = 160;

/// How to run a nest of loops.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    /// The loop that goes across the lanes, if any does.
    pub lane: Option<usize>,
    pub cost: f64,
}

/// The best way to evaluate `body` over `ranges`, where it is reduced or else only stored.
pub fn plan(target: &Target, stage: &Stage, body: Id, ranges: &[Range], reduces: bool) -> Plan {
    let lengths: Vec<f64> = ranges.iter().map(|range| estimate(&range.length).max(1.0)).collect();
    let total: f64 = lengths.iter().product();
    let mut best = Plan { lane: None, cost: total * (1.0 + point(target, stage, body, None)) };
    for (lane, range) in ranges.iter().enumerate().filter(|(_, range)| !range.length.is_at_most(1))
    {
        if boundaries(stage, body, &range.index).is_none() {
            continue;
        }
        let ones = factors_along(stage, body, &range.index);
        // A short loop gets a vector no wider than it needs.
        let needed = range.length.as_usize().map_or(target.lanes, |it| it.min(target.lanes));
        let lanes = needed.next_power_of_two().max(4);
        let across = Across { range, lanes, ones: &ones, varies: stage.dependents(&range.index) };
        let vectors = (lengths[lane] / target.lanes as f64).ceil();
        let ragged = if lengths[lane] % 4.0 == 0.0 { 0.0 } else { 0.5 };
        let ends = SWEEP + if reduces { ACROSS_LANES } else { 0.0 };
        let cost = total / lengths[lane]
            * ((vectors + ragged) * point(target, stage, body, Some(&across)) + ends);
        // The innermost loop wins a near tie: it walks memory in order.
        if cost <= best.cost * if best.lane.is_some() { 1.25 } else { 1.0 } {
            best = Plan { lane: Some(lane), cost };
        }
    }
    best
}

struct Across<'a> {
    range: &'a Range,
    lanes: usize,
    ones: &'a [Atom],
    varies: Vec<bool>,
}

fn stride_of(dim: &Dim, range: &Range, ones: &[Atom], width: usize) -> Option<Dim> {
    lane_stride(&assuming(dim, ones), &range.index, width, is_multiple(&range.start, width))
}

/// The cost of evaluating `root` once, on one register or on a scalar.
fn point(target: &Target, stage: &Stage, root: Id, across: Option<&Across<'_>>) -> f64 {
    let cost = |id: Id| {
        let across = across.filter(|across| {
            across.varies[id] || !matches!(stage.expr(id), Expr::Apply(..) | Expr::Term(_))
        });
        let lanes = across.map_or(1.0, |across| across.lanes as f64);
        let access = |dim: &Dim, stores: bool| {
            let Some(across) = across else { return 1.0 };
            match stride_of(dim, across.range, across.ones, target.lanes)
                .map(|stride| stride.as_const())
            {
                // Lanes would write over each other.
                Some(Some(0)) if stores => f64::INFINITY,
                Some(Some(0 | 1)) => 1.0,
                Some(Some(stride @ 2..=MAX_SHUFFLED_STRIDE)) if !stores => 1.0 + stride as f64,
                Some(_) => lanes * if stores { 1.6 } else { 1.2 },
                None => lanes * 4.0,
            }
        };
        match stage.expr(id) {
            Expr::Literal(_) | Expr::Same(_) => 0.0,
            Expr::Index(dim) => access(dim, false).min(lanes * 4.0),
            Expr::Load(element) => access(&element.offset, false),
            Expr::Keep(element, _) => access(&element.offset, true),
            Expr::Apply(op, _) if math(op, stage.dtype(id)).is_some() => MATH,
            Expr::Apply(op, _) if is_scalar_only(op, stage.dtype(id)) => lanes * LIBRARY_CALL,
            Expr::Apply(..) | Expr::Term(_) | Expr::Choose { .. } => 1.0,
            Expr::Lookup { position, .. } => match across {
                Some(across) if across.varies[*position] => f64::INFINITY,
                _ => 2.0,
            },
            Expr::Reduce { indices, body, trace, .. } => match (across, trace) {
                (None, None) => {
                    plan(
                        target,
                        stage,
                        *body,
                        &indices.iter().map(Range::whole).collect::<Vec<_>>(),
                        true,
                    )
                    .cost
                }
                _ => {
                    let store = trace.as_ref().map_or(0.0, |element| access(&element.offset, true));
                    estimate(&count(indices)).max(1.0)
                        * (1.0 + store + point(target, stage, *body, across))
                }
            },
        }
    };
    outside_reductions(stage, root).into_iter().map(cost).sum()
}

fn outside_reductions(stage: &Stage, root: Id) -> Vec<Id> {
    stage.cone_within(root, |id| !matches!(stage.expr(id), Expr::Reduce { .. }))
}

fn count(indices: &[Index]) -> Dim {
    Dim::product(indices.iter().map(|index| &index.extent))
}

/// The lanes to evaluate `root` on at once: enough registers to hide a polynomial's latency,
/// which is worth some spills.
pub fn widest(target: &Target, stage: &Stage, root: Id, range: &Range, context: &Context) -> usize {
    let (mut size, mut most) = (0, 4);
    for id in stage.cone(root) {
        size += match stage.expr(id) {
            Expr::Literal(_) => 0,
            Expr::Apply(op, _) if math(op, stage.dtype(id)).is_some() => 16,
            Expr::Apply(op, _) if is_scalar_only(op, stage.dtype(id)) => return target.lanes,
            _ => 1,
        };
        if stage.dtype(id).size() == 8 && !matches!(stage.expr(id), Expr::Literal(_)) {
            most = most.min(2);
        }
        if let Some(dim) =
            stage.expr(id).dim().filter(|_| !matches!(stage.expr(id), Expr::Choose { .. }))
        {
            let whole = |registers: &usize| {
                let stride = stride_of(dim, range, &context.ones, registers * target.lanes);
                stride
                    .and_then(|stride| stride.as_const())
                    .is_some_and(|s| (0..=MAX_SHUFFLED_STRIDE).contains(&s))
            };
            most =
                [4, 2].into_iter().filter(|&registers| registers <= most).find(whole).unwrap_or(1);
        }
    }
    let registers = if size <= LONG_BODY { 4 } else { 2 };
    (registers.min(most) * target.lanes).min(Type::MAX_LANES)
}

/// The arithmetic operations under `root`, and all of its instructions.
fn work(stage: &Stage, root: Id) -> (Dim, Dim) {
    let (mut operations, mut instructions) = (Dim::ZERO, Dim::ZERO);
    for id in outside_reductions(stage, root) {
        let (own, all) = match stage.expr(id) {
            Expr::Reduce { indices, body, .. } => {
                let (own, all) = work(stage, *body);
                ((own + 1) * count(indices), (all + 1) * count(indices))
            }
            Expr::Apply(op, _) if math(op, stage.dtype(id)).is_some() => {
                (Dim::ONE, (MATH as i64).into())
            }
            Expr::Apply(op, _) if is_scalar_only(op, stage.dtype(id)) => {
                (Dim::ONE, (8 * LIBRARY_CALL as i64).into())
            }
            Expr::Apply(..) | Expr::Term(_) => (Dim::ONE, Dim::ONE),
            Expr::Load(_) | Expr::Keep(..) => (Dim::ZERO, 3.into()),
            _ => continue,
        };
        (operations, instructions) = (operations + own, instructions + all);
    }
    (operations, instructions)
}

/// A whole kernel's arithmetic operations, and about the cycles that it takes on one core.
pub fn totals(body: &Body, target: &Target) -> (Dim, Dim) {
    let (mut operations, mut instructions) = (Dim::ZERO, Dim::ZERO);
    let mut add = |times: Dim, (own, all): (Dim, Dim)| {
        (operations, instructions) = (&operations + &times * own, &instructions + times * all);
    };
    let rows = body.loops().map_or(Dim::ONE, |loops| count(&loops.rows));
    for stage in body.stages() {
        let in_rows = body
            .loops()
            .is_some_and(|loops| loops.stages.iter().any(|own| std::ptr::eq(own, stage)));
        add(
            count(&stage.indices) * if in_rows { &rows } else { &Dim::ONE },
            work(stage, stage.root()),
        );
    }
    for product in body.products() {
        let (batch, m, n) = product.axes();
        let words = count(batch) * &n.extent * &product.k.extent;
        // Reading a word of B from outside the core costs as much as several rows do.
        let steps = if let Kind::Blocks(_) = product.kind { 12 } else { 1 };
        add(words, (&m.extent * (2 * product.kind.depth()), (&m.extent + 4) * steps));
    }
    match body {
        Body::Stencil(stencil) => {
            let taps = Dim::product(stencil.conv.windows.iter().map(|window| &window.taps));
            let each = taps * stencil.members;
            add(count(&stencil.epilogue.indices) * each, (2.into(), Dim::ONE));
        }
        Body::Records { rows, blocks } => add(rows * blocks, (96.into(), 600.into())),
        Body::Sort { rows, length } => add(rows * length, (Dim::ZERO, 1000.into())),
        _ => {}
    }
    (operations, instructions.floor_div(2 * target.cpu.isa.lanes()))
}
