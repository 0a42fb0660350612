//! The cost model of loops: which variable goes across the lanes, and how wide to go.
//!
//! Costs count instructions, roughly. They only have to tell good choices from bad ones.

use std::ops::Add;

use cranelift_entity::EntitySet;
use tensorkiln_ir::kernel::Type;
use tensorkiln_ir::{Atom, Dim, Index, Op, Target};

use super::strides::{MAX_SHUFFLED_STRIDE, assuming, boundaries, factors_along, lane_stride};
use crate::emit::Range;
use crate::emit::arithmetic::{is_math, is_scalar_only};
use crate::stage::index::{count, estimate, is_multiple};
use crate::stage::{Expr, ExprId, Stage};

const MATH: f64 = 20.0;
const LIBRARY_CALL: f64 = 40.0;
/// Entering and leaving a vector loop.
const LOOP_OVERHEAD: f64 = 3.0;
/// Checking the positions of a gather in all lanes.
const CHECKING_LANES: f64 = 4.0;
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
pub fn plan(target: &Target, stage: &Stage, body: ExprId, ranges: &[Range], reduces: bool) -> Plan {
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
        let (varies, gathered) = stage.dependents(&range.index);
        let across = Across { range, lanes, ones: &ones, varies, gathered };
        let vectors = (lengths[lane] / target.lanes as f64).ceil();
        let ragged = if lengths[lane] % 4.0 == 0.0 { 0.0 } else { 0.5 };
        let ends = LOOP_OVERHEAD + if reduces { ACROSS_LANES } else { 0.0 };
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
    varies: EntitySet<ExprId>,
    /// The variables that gathers set to a position for each lane.
    gathered: Vec<Index>,
}

impl Across<'_> {
    fn gathers(&self, dim: &Dim) -> bool {
        self.gathered.iter().any(|index| dim.mentions(index))
    }
}

fn stride_of(dim: &Dim, range: &Range, ones: &[Atom], width: usize) -> Option<Dim> {
    lane_stride(&assuming(dim, ones), &range.index, width, is_multiple(&range.start, width))
}

/// The cost of evaluating `root` once, on one register or on a scalar.
fn point(target: &Target, stage: &Stage, root: ExprId, across: Option<&Across<'_>>) -> f64 {
    let cost = |id: ExprId| {
        let across = across.filter(|across| {
            across.varies.contains(id) || !matches!(stage.expr(id), Expr::Apply(..) | Expr::Term(_))
        });
        let lanes = across.map_or(1.0, |across| across.lanes as f64);
        let access = |dim: &Dim, stores: bool| {
            let Some(across) = across else { return 1.0 };
            if across.gathers(dim) {
                let is_linear = across.gathered.iter().all(|it| dim.linear_in(it).is_some());
                // Lanes might write over each other.
                return lanes
                    * if stores {
                        f64::INFINITY
                    } else if is_linear {
                        1.2
                    } else {
                        4.0
                    };
            }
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
            Expr::Literal(_) => 0.0,
            Expr::Index(dim) => access(dim, false).min(lanes * 4.0),
            Expr::Load(at) => access(&at.offset, false),
            Expr::Store(at, _) => access(&at.offset, true),
            Expr::Apply(op, _) if is_math(op, stage.dtype(id)) => MATH,
            Expr::Apply(op, _) if is_scalar_only(op, stage.dtype(id)) => lanes * LIBRARY_CALL,
            Expr::If { test, .. } if across.is_some_and(|it| it.gathers(test)) => f64::INFINITY,
            Expr::Apply(..) | Expr::Term(_) | Expr::If { .. } => 1.0,
            Expr::Gather { operands: [position, _], .. } => match across {
                Some(across) if across.varies.contains(*position) => CHECKING_LANES,
                _ => 2.0,
            },
            Expr::Reduce { indices, body, scan, .. } => match (across, scan) {
                (None, None) => plan(target, stage, *body, &Range::all(indices), true).cost,
                _ => {
                    let store = scan.as_ref().map_or(0.0, |at| access(&at.offset, true));
                    estimate(&count(indices)).max(1.0)
                        * (1.0 + store + point(target, stage, *body, across))
                }
            },
        }
    };
    outside_reductions(stage, root).into_iter().map(cost).sum()
}

fn outside_reductions(stage: &Stage, root: ExprId) -> Vec<ExprId> {
    stage.subtree_within(root, |expr| !matches!(expr, Expr::Reduce { .. }))
}

/// The lanes to evaluate `root` on at once: enough registers to hide a polynomial's latency,
/// which is worth some spills.
pub fn widest(target: &Target, stage: &Stage, root: ExprId, range: &Range, ones: &[Atom]) -> usize {
    let (mut size, mut most, (varies, _)) = (0, 4, stage.dependents(&range.index));
    for id in stage.subtree(root) {
        size += match stage.expr(id) {
            Expr::Literal(_) => 0,
            Expr::Apply(op, _) if is_math(op, stage.dtype(id)) => 16,
            Expr::Apply(op, _) if is_scalar_only(op, stage.dtype(id)) => return target.lanes,
            Expr::Gather { operands: [at, _], .. } if varies.contains(*at) => return target.lanes,
            _ => 1,
        };
        // A math function of two operands works in `f64`.
        let widens = matches!(stage.expr(id), Expr::Apply(op @ Op::Binary(_), _) if is_math(op, stage.dtype(id)));
        if widens || stage.dtype(id).size() == 8 && !matches!(stage.expr(id), Expr::Literal(_)) {
            most = most.min(2);
        }
        if let Some(dim) =
            stage.expr(id).dim().filter(|_| !matches!(stage.expr(id), Expr::If { .. }))
        {
            let whole = |registers: &usize| {
                let stride = stride_of(dim, range, ones, registers * target.lanes);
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

/// What a kernel, or a part of one, has to do.
#[derive(Clone, Default)]
pub struct Work {
    /// Arithmetic operations on single numbers.
    pub operations: Dim,
    /// All instructions, as if each had one lane.
    pub instructions: Dim,
}

impl Work {
    pub fn new(operations: impl Into<Dim>, instructions: impl Into<Dim>) -> Self {
        Self { operations: operations.into(), instructions: instructions.into() }
    }

    /// That of a stage, over its own loops.
    pub fn of(stage: &Stage) -> Self {
        Self::under(stage, stage.root()).times(count(&stage.indices))
    }

    fn under(stage: &Stage, root: ExprId) -> Self {
        let own = |id: ExprId| match stage.expr(id) {
            Expr::Reduce { indices, body, .. } => {
                (Self::under(stage, *body) + Self::new(1, 1)).times(count(indices))
            }
            Expr::Apply(op, _) if is_math(op, stage.dtype(id)) => Self::new(1, MATH as i64),
            Expr::Apply(op, _) if is_scalar_only(op, stage.dtype(id)) => {
                Self::new(1, 8 * LIBRARY_CALL as i64)
            }
            Expr::Apply(..) | Expr::Term(_) => Self::new(1, 1),
            Expr::Load(_) | Expr::Store(..) => Self::new(0, 3),
            Expr::Literal(_) | Expr::Index(_) | Expr::If { .. } | Expr::Gather { .. } => {
                Self::default()
            }
        };
        outside_reductions(stage, root).into_iter().map(own).fold(Self::default(), Add::add)
    }

    pub fn times(self, count: Dim) -> Self {
        Self::new(self.operations * &count, self.instructions * count)
    }

    /// About its cycles on one core.
    pub fn cycles(&self, target: &Target) -> Dim {
        self.instructions.floor_div(2 * target.cpu.isa.lanes())
    }
}

impl Add for Work {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self::new(self.operations + other.operations, self.instructions + other.instructions)
    }
}
