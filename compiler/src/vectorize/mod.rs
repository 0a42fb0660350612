//! Lowers a stage to loops, of which the cost model puts one across the lanes.

mod access;
pub mod cost;
mod evaluate;
mod positions;
mod strides;
mod vector_loop;

use tensorkiln_ir::kernel::Var;
use tensorkiln_ir::{DType, Dim};

pub use self::access::LoopVersion;
use self::evaluate::Evaluator;
pub use self::positions::{checked, checked_in_lanes};
pub use self::strides::boundaries;
use crate::emit::{KernelEmitter, Range};
use crate::stage::index::flatten;
use crate::stage::{Stage, Storage};

/// Runs a stage over `ranges`, in the way that costs least.
pub fn run_stage(e: &mut KernelEmitter, stage: &Stage, ranges: &[Range]) {
    e.b.barrier();
    run_planned(e, stage, ranges, cost::plan(&e.target, stage, stage.root(), ranges, false).lane);
}

/// Runs a stage over `ranges` in order, but for the one at `lane`, which goes across the lanes.
pub fn run_planned(e: &mut KernelEmitter, stage: &Stage, ranges: &[Range], lane: Option<usize>) {
    Evaluator::new(stage).nest(e, stage.root(), ranges, lane, None);
}

/// Runs an epilogue over `ranges` of a block of accumulators, whose axes after the first have `sizes`.
pub fn run_epilogue(
    e: &mut KernelEmitter,
    epilogue: &Stage,
    (accumulators, dtype): (Var, DType),
    ranges: &[Range],
    sizes: &[Dim],
) {
    let positions: Vec<Dim> = ranges.iter().map(Range::position).collect();
    let offset = flatten(&positions, &[&[Dim::ONE], sizes].concat());
    let mut stage = epilogue.clone();
    let loads = stage.subscripts_mut().filter(|at| at.storage == Storage::Accumulators);
    loads.for_each(|at| at.offset = offset.clone());
    e.place(Storage::Accumulators, accumulators, dtype);
    run_stage(e, &stage, ranges);
}
