//! The sort kernel: a stable merge sort, bottom up, of each row's positions by their keys.
//!
//! ```text
//! parallel for row in rows:
//!     for run in 1, 2, 4, ..:
//!         for pair of runs in row: merge
//! ```

use std::sync::Arc;

use tensorkiln_ir::graph::{Binary, Compare};
use tensorkiln_ir::kernel::{Access, Builder, Callee, CompareOp, Type, Var};
use tensorkiln_ir::{DType, Dim, Index, Op, Result, Scalar, Value};

use crate::emit::{ControlFlow, KernelEmitter};
use crate::fused::{Kind, Operands, Operator, Parts, WithEpilogue};
use crate::rewrite::Rewriter;
use crate::stage::Storage;
use crate::vectorize::cost::Work;

/// `i64` keys whose rising order is the order asked for.
pub fn sort_keys(new: &mut Rewriter, x: Value, descending: bool) -> Result<Value> {
    let keys = match new.graph.dtype(x) {
        DType::U64 => {
            let signed = new.emit(Op::Bitcast(DType::I64), &[x])?;
            new.with_number(Binary::Xor, signed, i64::MIN)?
        }
        dtype if dtype.is_float() => {
            // Adding 0 makes the two zeros one key.
            let wide = new.cast(x, DType::F64)?;
            let wide = new.with_number(Binary::Add, wide, 0)?;
            let bits = new.emit(Op::Bitcast(DType::I64), &[wide])?;
            let sign = new.with_number(Binary::Shr, bits, 63)?;
            let flip = new.with_number(Binary::And, sign, i64::MAX)?;
            let ordered = new.binary(Binary::Xor, bits, flip)?;
            let is_nan = new.emit(Op::Compare(Compare::Ne), &[wide, wide])?;
            let last = new.filled(Scalar::highest(DType::I64), &new.shape(x))?;
            new.emit(Op::Select, &[is_nan, last, ordered])?
        }
        _ => new.cast(x, DType::I64)?,
    };
    new.with_number(Binary::Xor, keys, if descending { -1 } else { 0 })
}

/// [`Op::ArgSort`] of [`sort_keys`].
pub struct ArgSort;

impl Operator for ArgSort {
    fn has_epilogue(&self) -> bool {
        false
    }

    fn kernel(&self, operands: &mut dyn Operands, _: &[Index]) -> WithEpilogue {
        let (keys, mut shape) = (operands.whole(0), operands.shape(0));
        let sort =
            Sort { keys, length: shape.pop().unwrap_or_default(), rows: Dim::product(&shape) };
        Box::new(|_| Arc::new(sort))
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Sort {
    keys: Storage,
    rows: Dim,
    length: Dim,
}

impl Kind for Sort {
    fn describe(&self) -> String {
        format!("  sort {:#} rows of {:#}\n", self.rows, self.length)
    }

    fn name(&self) -> &'static str {
        "sort"
    }

    fn parts(&self) -> Parts<'_> {
        Parts {
            operands: vec![self.keys.at(0)],
            sizes: vec![&self.rows, &self.length],
            ..Parts::default()
        }
    }

    fn cost(&self) -> Work {
        Work::new(0, 1000).times(&self.rows * &self.length)
    }

    fn lower(&self, e: &mut KernelEmitter) -> Dim {
        let (row, spare) = (e.fresh(&self.rows), e.reserve(&self.length * 8));
        e.tasks(std::slice::from_ref(&row), |e, _| {
            let [sorted, keys] =
                [Storage::RESULT, self.keys].map(|it| e.address(&it.at(&self.length * &row)));
            let (length, b) = (e.dim(&self.length), &mut e.b);
            let (zero, one) = (b.int(0), b.int(1));
            b.each(zero, length, 1, |b, position| {
                let place = element(b, sorted, position);
                b.store(place, position);
            });
            let unsorted = b.compare(CompareOp::Lt, one, length);
            b.while_loop(unsorted, one, |b, run| {
                let bytes = b.times(length, 8);
                b.call(Callee::External("memcpy".to_owned()), &[spare, sorted, bytes], Type::I64);
                b.while_loop(unsorted, zero, |b, start| {
                    let middle = b.add(start, run);
                    let end = b.add(middle, run);
                    let (middle, end) = (b.min(middle, length), b.min(end, length));
                    merge(b, keys, (spare, sorted), [start, middle, end]);
                    (b.compare(CompareOp::Lt, end, length), end)
                });
                let doubled = b.add(run, run);
                (b.compare(CompareOp::Lt, doubled, length), doubled)
            });
        })
    }
}

fn element(b: &mut Builder, array: Var, position: Var) -> Access {
    Access::at(b.step(array, position, 8), 0)
}

fn read(b: &mut Builder, array: Var, position: Var) -> Var {
    let place = element(b, array, position);
    b.load(Type::I64, place)
}

/// Merges the sorted runs `start..middle` and `middle..end` of `from` into `to`.
fn merge(b: &mut Builder, keys: Var, (from, to): (Var, Var), [start, middle, end]: [Var; 3]) {
    b.for_loop(start..end, 1, (start, middle), |b, next, (left_head, right_head)| {
        let last = b.plus(end, -1);
        // An exhausted run still reads something valid, which is then not taken.
        let [left, right] = [left_head, right_head].map(|head| {
            let head = b.min(head, last);
            read(b, from, head)
        });
        let (left_key, right_key) = (read(b, keys, left), read(b, keys, right));
        let left_first = b.compare(CompareOp::Le, left_key, right_key);
        let right_done = b.compare(CompareOp::Eq, right_head, end);
        let preferred = b.or(left_first, right_done);
        let left_remains = b.compare(CompareOp::Lt, left_head, middle);
        let takes_left = b.and(preferred, left_remains);
        let (place, taken) = (element(b, to, next), b.select(takes_left, left, right));
        b.store(place, taken);
        let (left_next, right_next) = (b.plus(left_head, 1), b.plus(right_head, 1));
        (b.select(takes_left, left_next, left_head), b.select(takes_left, right_head, right_next))
    });
}
