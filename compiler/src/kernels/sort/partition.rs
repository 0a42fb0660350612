//! The order of bools, which is how the positions of a mask's true elements are found.
//!
//! ```text
//! parallel for row in rows:
//!     for value in the first and the second, while positions are wanted:
//!         for vector in row: append the position of each lane that has the value
//! ```

use tensorkiln_ir::kernel::{BinaryOp, CompareOp, Type};

use super::keys::each_vector;
use super::{Row, Sort, element};
use crate::emit::{ControlFlow, KernelEmitter};

pub fn lower(sort: &Sort, e: &mut KernelEmitter, row: Row) {
    // The loop over a vector's bits ends with a mispredicted branch, so the widest is the best.
    let lanes = Type::MAX_LANES;
    let (always, zero) = (e.b.compare_to(CompareOp::Ne, row.count, 0), e.b.int(0));
    let flips = e.b.int(if sort.keys.descending { -1 } else { 0 });
    e.while_loop(always, (zero, flips), |e, (done, flips)| {
        let done = each_vector(e, (row.length, lanes), done, |e, first, (count, used), done| {
            let values = sort.keys.bits(&mut e.b, row.values, first, lanes, count);
            let is_false = e.b.compare_to(CompareOp::Eq, values, 0);
            let falses = e.b.mask_bits(is_false);
            let matching = e.b.xor(falses, flips);
            let matching = e.b.and(matching, used);
            e.each_bit(matching, done, |e, lane, done| {
                let is_wanted = e.b.compare(CompareOp::Lt, done, row.count);
                e.when(is_wanted, |e| {
                    let (to, position) =
                        (element(&mut e.b, row.positions, done, 8), e.b.add(first, lane));
                    e.b.store(to, position);
                });
                e.b.plus(done, 1)
            })
        });
        let others = e.b.immediate(BinaryOp::Xor, flips, -1);
        (e.b.compare(CompareOp::Lt, done, row.count), (done, others))
    });
}
