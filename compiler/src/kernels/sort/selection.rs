//! The first `count` positions of a row, by sorting only the elements that can be among them.
//!
//! ```text
//! parallel for row in rows:
//!     if the row is long beside `count`:
//!         deal it into about 2 * count groups, and sort their least keys
//!         candidates = the elements up to number `count` of those, which are about 1.4 * count
//!     else:
//!         candidates = the row
//!     sort the candidates
//! ```
//!
//! Unlike a heap, this takes as long for a row that is in order as for any other.

use tensorkiln_ir::kernel::{Access, Callee, CompareOp, Type, Var};

use super::keys::{Keys, each_vector};
use super::pairs::{Pairs, SortPairs};
use super::{Row, Sort, element};
use crate::emit::{ControlFlow, KernelEmitter};

struct Selection {
    keys: Keys,
    row: Row,
    /// The keys that are looked at together.
    lanes: usize,
    /// Its count is not yet known.
    pairs: Pairs,
}

pub fn lower(sort: &Sort, e: &mut KernelEmitter, row: Row) {
    let (keys, room) = (sort.keys, &sort.length + Type::MAX_LANES);
    let [own_keys, sorted_keys, positions, sorted_positions] =
        [keys.bytes(), keys.bytes(), 8, 8].map(|size| e.reserve(&room * size));
    let lanes = 16 * e.target.lanes / keys.bytes();
    let pairs =
        Pairs { keys: own_keys, positions, sorted_keys, sorted_positions, count: row.length };
    let selection = Selection { keys, row, lanes, pairs };
    let groups = (&sort.count * 2).round_up(lanes);
    let (groups, shortest) = (e.dim(&groups), e.dim(&groups * 2));
    let is_long = e.b.compare(CompareOp::Le, shortest, row.length);
    let count = e.branch(is_long, |e, is_long| {
        if !is_long {
            return selection.take_all(e);
        }
        let bound = selection.bound(e, groups);
        selection.take_up_to(e, bound)
    });
    e.call(SortPairs(keys.lane()), Pairs { count, ..pairs });
    let arguments = [row.positions, sorted_positions, e.b.times(row.count, 8)];
    e.b.call(Callee::External("memcpy".to_owned()), &arguments, Type::I64);
}

impl Selection {
    fn load(&self, e: &mut KernelEmitter, first: Var, count: Option<Var>) -> Var {
        let bits = self.keys.bits(&mut e.b, self.row.values, first, self.lanes, count);
        self.keys.of(&mut e.b, bits)
    }

    /// Makes each element a candidate, and gives their number.
    fn take_all(&self, e: &mut KernelEmitter) -> Var {
        each_vector(e, (self.row.length, self.lanes), (), |e, first, (count, _), ()| {
            let (keys, numbers) = (self.load(e, first, count), e.lane_numbers(self.lanes));
            let start = e.b.splat(first, self.lanes);
            let positions = e.b.add(numbers, start);
            for (array, size, values) in
                [(self.pairs.keys, self.keys.bytes(), keys), (self.pairs.positions, 8, positions)]
            {
                let to = element(&mut e.b, array, first, size);
                e.b.store(to, values);
            }
        });
        self.row.length
    }

    /// A key that at least as many elements as are wanted do not exceed.
    fn bound(&self, e: &mut KernelEmitter, groups: Var) -> Var {
        let (ty, size, zero) = (self.keys.lane().by(self.lanes), self.keys.bytes(), e.b.int(0));
        e.for_loop(zero..groups, self.lanes, (), |e, group, ()| {
            let (to, none) = (
                element(&mut e.b, self.pairs.keys, group, size),
                e.b.constant(ty, self.keys.greatest()),
            );
            e.b.store(to, none);
        });
        let rounds = e.b.div(self.row.length, groups);
        e.for_loop(zero..rounds, 1, (), |e, round, ()| {
            let start = e.b.mul(round, groups);
            e.for_loop(zero..groups, self.lanes, (), |e, group, ()| {
                let (place, first) =
                    (element(&mut e.b, self.pairs.keys, group, size), e.b.add(start, group));
                let (keys, so_far) = (self.load(e, first, None), e.b.load(ty, place));
                let least = e.b.min(keys, so_far);
                e.b.store(place, least);
            });
        });
        e.call(SortPairs(self.keys.lane()), Pairs { count: groups, ..self.pairs });
        let last = e.b.plus(self.row.count, -1);
        let from = element(&mut e.b, self.pairs.sorted_keys, last, size);
        e.b.load(ty.lane.by(1), from)
    }

    /// Makes candidates of the elements up to `bound`, and gives their number. Once there are
    /// enough, one that equals the bound could only come after them, and is left out.
    fn take_up_to(&self, e: &mut KernelEmitter, bound: Var) -> Var {
        let (scalar, size, zero) = (e.b.ty(bound), self.keys.bytes(), e.b.int(0));
        let second_least = e.b.constant(scalar, self.keys.greatest().wrapping_neg());
        let raised = e.b.max(bound, second_least);
        let (below, spilled) = (e.b.plus(raised, -1), e.b.slot(size * self.lanes));
        let start = (zero, e.b.splat(bound, self.lanes));
        let pass = |e: &mut KernelEmitter, first, (count, used), (taken, limit)| {
            let keys = self.load(e, first, count);
            let is_over = e.b.compare(CompareOp::Lt, limit, keys);
            let over = e.b.mask_bits(is_over);
            let others = e.b.not(over);
            let lanes = e.b.and(others, used);
            let any = e.b.compare_to(CompareOp::Ne, lanes, 0);
            e.branch(any, |e, any| {
                if !any {
                    return (taken, limit);
                }
                e.b.store(Access::at(spilled, 0), keys);
                let taken = e.each_bit(lanes, taken, |e, lane, taken| {
                    let b = &mut e.b;
                    let (from, position) = (element(b, spilled, lane, size), b.add(first, lane));
                    let key = b.load(scalar, from);
                    let places = [(self.pairs.keys, size), (self.pairs.positions, 8)]
                        .map(|(array, size)| element(b, array, taken, size));
                    b.store(places[0], key);
                    b.store(places[1], position);
                    b.plus(taken, 1)
                });
                let wants_more = e.b.compare(CompareOp::Lt, taken, self.row.count);
                let limit = e.b.select(wants_more, bound, below);
                (taken, e.b.splat(limit, self.lanes))
            })
        };
        each_vector(e, (self.row.length, self.lanes), start, pass).0
    }
}
