//! The innermost loop of a nest, across the lanes of vectors.
//!
//! ```text
//! if no operand turns out to be broadcast:
//!     for part between two places where a test changes its outcome:
//!         for vector in part, several registers wide until only a tail is left
//! else:
//!     for scalar in range
//! ```

use tensorkiln_ir::Dim;
use tensorkiln_ir::kernel::CompareOp;

use super::access::LoopVersion;
use super::cost::widest;
use super::strides::{boundaries, factors_along, is_scattered};
use crate::emit::{Carry, ControlFlow, KernelEmitter, Range};
use crate::stage::{ExprId, Stage};

/// Below this many, scattered elements are quicker one by one than gathered into a vector.
const FEWEST_SCATTERED: i64 = 4;

/// Runs `pass`, which evaluates `body`, over `range`. The accumulator is a scalar, before and after.
pub fn vector_loop(
    e: &mut KernelEmitter,
    outer: &LoopVersion,
    (stage, body): (&Stage, ExprId),
    range: &Range,
    accumulator: Carry,
    pass: &dyn Fn(&mut KernelEmitter, LoopVersion, Carry) -> Carry,
) -> Carry {
    let factors = factors_along(stage, body, &range.index);
    let all = e.dim(Dim::product(&factors.iter().cloned().map(Dim::from).collect::<Vec<_>>()));
    let mut in_lanes = e.b.compare_to(CompareOp::Eq, all, 1);
    // One by one, sums inside the body would be planned anew, and added up in another order.
    if !e.batch_invariant
        && is_scattered(stage, body, &range.index, &factors)
        && range.index.extent.as_const().is_none()
    {
        // The plan took the size to be a usual one. It may be a batch of 1.
        let (length, few) = (e.dim(&range.index.extent), e.b.int(FEWEST_SCATTERED));
        let enough = e.b.compare(CompareOp::Le, few, length);
        in_lanes = e.b.and(in_lanes, enough);
    }
    e.branch(in_lanes, |e, in_lanes| {
        if !in_lanes {
            return e.fold(range, 1, accumulator, |e, so_far| pass(e, outer.clone(), so_far));
        }
        let parts = parts(stage, body, range).into_iter();
        parts.fold(accumulator, |before, (part, decided)| {
            let mut version = outer.clone();
            version.ones.extend(factors.iter().cloned());
            version.decided.extend(decided);
            let width = widest(&e.target, stage, body, &part, &version.ones);
            let start = before.map(|before| e.identity(before.reduction, before.dtype));
            let lanes = e.vectors(&part, width, start, |e, vector, so_far| {
                pass(e, LoopVersion { vector: Some(vector.clone()), ..version.clone() }, so_far)
            });
            let total = e.reduce_lanes(lanes?, 1);
            Some(e.accumulate(before?, total))
        })
    })
}

/// `range` cut where tests change, with the outcome of each test in each part.
fn parts(stage: &Stage, body: ExprId, range: &Range) -> Vec<(Range, Vec<(Dim, bool)>)> {
    let boundaries = boundaries(stage, body, &range.index).unwrap_or_default();
    let (mut start, end) = (range.start.clone(), &range.start + &range.length);
    let cuts = boundaries.iter().map(|next| next.at.maximum(&range.start).minimum(&end));
    let parts = cuts.chain([end.clone()]).enumerate().map(|(passed, stop)| {
        let (length, start) = (&stop - &start, std::mem::replace(&mut start, stop));
        let outcomes = boundaries.iter().enumerate();
        let outcomes = outcomes.map(|(k, it)| (it.test.clone(), (k < passed) == it.holds_above));
        (Range { index: range.index.clone(), start, length }, outcomes.collect())
    });
    parts.filter(|(part, _)| part.length != 0).collect()
}
