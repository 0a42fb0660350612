//! A few positions of short rows, with one row in each lane and no branch.
//!
//! ```text
//! parallel for block of rows:
//!     for position in row, from last to first:
//!         insert it into the best so far, which are registers, before any equal one
//! ```

use tensorkiln_ir::kernel::{Access, CompareOp, Conversion, Lane, Var};
use tensorkiln_ir::{DType, Dim, Target};

use super::Sort;
use crate::emit::{ControlFlow, KernelEmitter};

/// With more, their keys and positions would not stay in registers.
const MOST_POSITIONS: usize = 8;
/// About the instructions that `selection` takes for a row, and for each of its elements.
const SELECTION: [usize; 2] = [800, 2];

/// 1 if this method is the quicker, and else 0.
pub fn suits(sort: &Sort, target: &Target) -> Dim {
    let count = sort.count.as_usize().filter(|count| (1..=MOST_POSITIONS).contains(count));
    let Some(count) = count.filter(|_| sort.keys.dtype != DType::Bool) else { return Dim::ZERO };
    let rows = sort.rows.as_usize().map_or(target.lanes, |rows| rows.clamp(1, target.lanes));
    let each = (2 * target.lanes + 8 + 5 * count) * sort.keys.bytes() / 4 / rows;
    let longest = SELECTION[0] / each.saturating_sub(SELECTION[1]).max(1);
    (Dim::from(longest + 1) - &sort.length).maximum(0).minimum(1)
}

pub fn lower(sort: &Sort, e: &mut KernelEmitter, block: &Dim) {
    let (lanes, keys, count) = (e.target.lanes, sort.keys, sort.count.constant() as usize);
    // Lanes past the last row repeat it.
    let number = |lane: usize| (block * lanes + lane).minimum(&sort.rows - 1);
    let rows: Vec<_> = (0..lanes).map(|lane| sort.row(e, &number(lane))).collect();
    let none = [
        e.b.constant(keys.lane().by(lanes), keys.greatest()),
        e.b.constant(Lane::I32.by(lanes), 0),
    ];
    let (zero, last) = (e.b.int(0), e.b.plus(rows[0].length, -1));
    let best = e.for_loop(zero..rows[0].length, 1, vec![none; count], |e, step, best| {
        let (position, b) = (e.b.sub(last, step), &mut e.b);
        let bits: Vec<Var> =
            rows.iter().map(|row| keys.bits(b, row.values, position, 1, None)).collect();
        let (bits, position) =
            (b.assemble(&bits), b.convert(Conversion::Signed, position, Lane::I32));
        let new = [keys.of(b, bits), b.splat(position, lanes)];
        // What takes a place if its holder gives way: the new one, or the one from the place before.
        let mut next = new;
        let places = best.into_iter().map(|[key, position]| {
            let stays = b.compare(CompareOp::Lt, key, new[0]);
            let own = [b.min(key, next[0]), b.select(stays, position, next[1])];
            next = [b.max(key, new[0]), b.select(stays, new[1], position)];
            own
        });
        places.collect()
    });
    for (lane, row) in rows.iter().enumerate() {
        for ([_, positions], offset) in best.iter().zip((0..).step_by(8)) {
            let position = e.b.extract(*positions, lane);
            let position = e.b.convert(Conversion::Unsigned, position, Lane::I64);
            e.b.store(Access::at(row.positions, offset), position);
        }
    }
}
