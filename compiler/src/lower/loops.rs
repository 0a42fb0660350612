//! Loop kernels: how their rows are shared out as tasks.

use tensorkiln_ir::{Dim, Index};

use super::cost::{Plan, plan};
use super::emitter::{Emitter, Range};
use crate::fuse::expr::{Memory, Stage};
use crate::fuse::index::estimate;
use crate::fuse::kernel::Loops;

/// The cost of one task of a single-stage kernel: far above that of finding its place.
const TASK_COST: f64 = 4096.0;

fn ranges(stage: &Stage) -> Vec<Range> {
    stage.indices.iter().map(Range::whole).collect()
}

impl Emitter<'_> {
    /// Gives the number of tasks, as do the other kinds of kernel.
    pub fn loops(&mut self, loops: &Loops) -> Dim {
        if let [stage] = &loops.stages[..] {
            return self.single_stage(stage, loops.ordered);
        }
        let cost = |loops: &Loops, extra: &[Range]| -> f64 {
            let of = |stage: &Stage| {
                plan(self.target, stage, stage.root(), &[&ranges(stage), extra].concat(), false)
            };
            loops.stages.iter().map(|stage| of(stage).cost).sum()
        };
        // Short or strided rows do better side by side, one in each lane.
        let (alone, size) = (cost(loops, &[]), 2 * self.target.lanes);
        let side_by_side = loops.rows.iter().enumerate().map(|(position, row)| {
            let block = Index { id: u32::MAX - 2, extent: row.extent.ceil_div(size) };
            let range = Range::block(row, &block, size);
            let mut blocked = interleave(loops, &range, size);
            blocked.rows[position] = block;
            let each =
                cost(&blocked, std::slice::from_ref(&range)) / estimate(&range.length).max(1.0);
            (each, blocked, vec![range])
        });
        let best = side_by_side
            .filter(|(each, ..)| *each < 0.7 * alone)
            .min_by(|a, b| a.0.total_cmp(&b.0));
        let (loops, extra) =
            best.map_or((loops.clone(), Vec::new()), |(_, loops, extra)| (loops, extra));
        for (local, (dtype, count)) in loops.locals.iter().enumerate() {
            let address = self.reserve(count * dtype.size());
            self.memories.insert(Memory::Local(local), (address, *dtype));
        }
        self.tasks(&loops.rows, |e, _| {
            for stage in &loops.stages {
                e.nest(stage, &[&ranges(stage)[..], &extra].concat());
            }
        })
    }

    fn single_stage(&mut self, stage: &Stage, ordered: bool) -> Dim {
        let mut inner = ranges(stage);
        let chosen = plan(self.target, stage, stage.root(), &inner, false);
        if let Some(lane) = chosen.lane {
            inner[lane..].rotate_left(1);
        }
        // From the inside out, loops join a task until it is large enough; the next is cut in blocks.
        let mut cost = chosen.cost
            / inner.iter().map(|range| estimate(&range.length).max(1.0)).product::<f64>();
        let mut outer: Vec<Index> = Vec::new();
        for position in (0..inner.len()).rev().filter(|_| !ordered) {
            let index = inner[position].index.clone();
            let mut size = (TASK_COST / cost.max(0.01)).max(1.0) as usize;
            if chosen.lane.is_some() && position + 1 == inner.len() {
                size = size.next_multiple_of(if size > 128 { 256 } else { 4 * self.target.lanes });
            }
            if index.extent.is_at_most(size) {
                cost *= estimate(&index.extent).max(1.0);
                continue;
            }
            let block = self.fresh(index.extent.ceil_div(size));
            inner[position] = Range::block(&index, &block, size);
            outer = inner.drain(..position).map(|range| range.index).chain([block]).collect();
            break;
        }
        let plan = Plan { lane: chosen.lane.map(|_| inner.len() - 1), ..chosen };
        self.tasks(&outer, |e, _| {
            e.nest_with(stage, stage.root(), &inner, plan, None);
        })
    }
}

/// `loops` with the locals of the `size` rows of `range` interleaved.
fn interleave(loops: &Loops, range: &Range, size: usize) -> Loops {
    let mut loops = loops.clone();
    loops.locals.iter_mut().for_each(|(_, count)| *count = &*count * size);
    for element in loops.stages.iter_mut().flat_map(Stage::elements_mut) {
        if let Memory::Local(_) = element.memory {
            element.offset = &element.offset * size + range.position();
        }
    }
    loops
}
