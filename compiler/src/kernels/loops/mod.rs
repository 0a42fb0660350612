//! Loop kernels, which take whatever no other kind does.
//!
//! ```text
//! parallel for row in rows:
//!     for stage in stages:
//!         for point in stage: evaluate, keeping in locals what later stages read
//! ```

pub mod scan;
mod transposing;

use cranelift_entity::PrimaryMap;
use tensorkiln_ir::{DType, Dim, Index};

use crate::emit::{KernelEmitter, Range};
use crate::fused::{Kind, Parts};
use crate::stage::index::{count, estimate};
use crate::stage::{LocalId, Stage, Storage, Subscript, ranges};
use crate::vectorize::cost::{Work, plan};
use crate::vectorize::{boundaries, run_planned, run_stage};

/// The cost of one task of a single-stage kernel: far above that of finding its place.
const TASK_COST: f64 = 4096.0;

/// Testing fewer boundaries than this is no noticeable part of a task.
const FREE_BOUNDARIES: usize = 8;

/// Independent rows, each going through the stages in order.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Loops {
    pub rows: Vec<Index>,
    pub stages: Vec<Stage>,
    /// The type and the number of elements of each.
    pub locals: PrimaryMap<LocalId, (DType, Dim)>,
    /// Whether the points must run in order, on one thread.
    pub ordered: bool,
}

impl Kind for Loops {
    fn describe(&self) -> String {
        let rows =
            (!self.rows.is_empty()).then(|| format!("  each row ({})\n", ranges(&self.rows)));
        rows.into_iter().chain(self.stages.iter().map(Stage::to_string)).collect()
    }

    fn name(&self) -> &'static str {
        match self.stages.len() {
            _ if self.is_transposition() => "transpose",
            _ if self.ordered => "scatter",
            1 => "loop",
            _ => "rows",
        }
    }

    fn parts(&self) -> Parts<'_> {
        let (stages, indices) = (self.stages.iter().collect(), self.rows.iter().collect());
        Parts { stages, indices, locals: Some(&self.locals), ..Parts::default() }
    }

    fn cost(&self) -> Work {
        let each_row = self.stages.iter().fold(Work::default(), |sum, stage| sum + Work::of(stage));
        each_row.times(count(&self.rows))
    }

    fn lower(&self, e: &mut KernelEmitter) -> Dim {
        if let [stage] = &self.stages[..] {
            return single_stage(e, stage, self.ordered);
        }
        let (loops, rows) = self.side_by_side(e).unwrap_or_else(|| (self.clone(), Vec::new()));
        for (local, (dtype, count)) in &loops.locals {
            let start = e.reserve(count * dtype.size());
            e.place(Storage::Local(local), start, *dtype);
        }
        e.tasks(&loops.rows, |e, _| {
            for stage in &loops.stages {
                run_stage(e, stage, &[Range::all(&stage.indices), rows.clone()].concat());
            }
        })
    }
}

impl Loops {
    /// Whether it only moves elements, and not in the order in which they lie.
    pub fn is_transposition(&self) -> bool {
        let [stage] = &self.stages[..] else { return false };
        let (Some((from, to)), [_, .., last]) = (stage.as_copy(), &stage.indices[..]) else {
            return false;
        };
        let stride = |at: &Subscript| at.offset.linear_in(last).map(|(_, stride)| stride);
        stride(from) != stride(to)
    }

    /// Short or strided rows do better side by side, one in each lane. If these do, gives the loops
    /// over blocks of rows, with their locals interleaved, and the rows of one block.
    fn side_by_side(&self, e: &mut KernelEmitter) -> Option<(Self, Vec<Range>)> {
        let target = e.target;
        let cost = |loops: &Self, rows: &[Range]| -> f64 {
            let ranges = |stage: &Stage| [&Range::all(&stage.indices), rows].concat();
            let of = |stage: &Stage| plan(&target, stage, stage.root(), &ranges(stage), false).cost;
            loops.stages.iter().map(of).sum()
        };
        let (alone, size) = (cost(self, &[]), 2 * target.lanes);
        let candidates = self.rows.iter().enumerate().map(|(position, row)| {
            let mut blocked = self.clone();
            blocked.rows[position] = e.fresh(row.extent.ceil_div(size));
            let rows = vec![Range::block(row, &blocked.rows[position], size)];
            blocked.locals.values_mut().for_each(|(_, count)| *count = &*count * size);
            let subscripts = blocked.stages.iter_mut().flat_map(Stage::subscripts_mut);
            for at in subscripts.filter(|at| matches!(at.storage, Storage::Local(_))) {
                at.offset = &at.offset * size + rows[0].position();
            }
            (cost(&blocked, &rows) / estimate(&rows[0].length).max(1.0), (blocked, rows))
        });
        let better = candidates.filter(|(each, _)| *each < 0.7 * alone);
        better.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, best)| best)
    }
}

fn single_stage(e: &mut KernelEmitter, stage: &Stage, ordered: bool) -> Dim {
    let mut inner = Range::all(&stage.indices);
    let chosen = plan(&e.target, stage, stage.root(), &inner, false);
    if !ordered && let Some(tasks) = transposing::lower(e, stage, chosen.cost) {
        return tasks;
    }
    if let Some(lane) = chosen.lane {
        inner[lane..].rotate_left(1);
    }
    // From the inside out, loops join a task until it is large enough; the next is cut in blocks.
    let mut cost =
        chosen.cost / inner.iter().map(|range| estimate(&range.length).max(1.0)).product::<f64>();
    let mut outer: Vec<Index> = Vec::new();
    for position in (0..inner.len()).rev().filter(|_| !ordered) {
        let index = inner[position].index.clone();
        let mut size = (TASK_COST / cost.max(0.01)).max(1.0) as usize;
        if chosen.lane.is_some() && position + 1 == inner.len() {
            // Every block tests all of the boundaries, as between the operands of a concatenation.
            let tests = boundaries(stage, stage.root(), &index).map_or(0, |all| all.len());
            size *= 1 + tests / FREE_BOUNDARIES;
            size = size.next_multiple_of(if size > 128 { 256 } else { 4 * e.target.lanes });
        }
        if index.extent.is_at_most(size) {
            cost *= estimate(&index.extent).max(1.0);
            continue;
        }
        let block = e.fresh(index.extent.ceil_div(size));
        inner[position] = Range::block(&index, &block, size);
        outer = inner.drain(..position).map(|range| range.index).chain([block]).collect();
        break;
    }
    e.tasks(&outer, |e, _| run_planned(e, stage, &inner, chosen.lane.map(|_| inner.len() - 1)))
}
