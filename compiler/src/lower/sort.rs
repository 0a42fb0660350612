//! The sort kernel: a stable merge sort, bottom up, of each row's positions by their keys.

use tensorkiln_ir::Dim;
use tensorkiln_ir::kernel::{Access, Builder, Callee, CompareOp, Type, Var};

use super::emitter::Emitter;
use crate::fuse::expr::{Element, Memory};

fn element(b: &mut Builder, array: Var, position: Var) -> Access {
    Access::at(b.step(array, position, 8), 0)
}

fn read(b: &mut Builder, array: Var, position: Var) -> Var {
    let place = element(b, array, position);
    b.load(Type::I64, place)
}

impl Emitter<'_> {
    pub fn sort(&mut self, rows: &Dim, length: &Dim) -> Dim {
        let (row, spare) = (self.fresh(rows), self.reserve(length * 8));
        self.tasks(std::slice::from_ref(&row), |e, _| {
            let offset = Dim::from(&row) * length;
            let [sorted, keys] = [0, 1].map(|slot| {
                e.address(&Element { memory: Memory::Slot(slot), offset: offset.clone() })
            });
            let length = e.dim(length);
            let b = &mut e.b;
            let (zero, one) = (b.int(0), b.int(1));
            b.each(zero, length, 1, |b, position| {
                let place = element(b, sorted, position);
                b.store(place, position);
            });
            let unsorted = b.compare(CompareOp::Lt, one, length);
            let (passes, pass) = b.open_while(&[unsorted, one]);
            let (bytes, run) = (b.times(length, 8), pass[1]);
            b.call(Callee::External("memcpy".to_owned()), &[spare, sorted, bytes], Type::I64);
            let (pairs, pair) = b.open_while(&[unsorted, zero]);
            let middle = b.add(pair[1], run);
            let end = b.add(middle, run);
            let (middle, end) = (b.min(middle, length), b.min(end, length));
            merge(b, keys, (spare, sorted), [pair[1], middle, end]);
            let more = b.compare(CompareOp::Lt, end, length);
            b.end(pairs, &[more, end]);
            let doubled = b.add(run, run);
            let more = b.compare(CompareOp::Lt, doubled, length);
            b.end(passes, &[more, doubled]);
        })
    }
}

/// Merges the sorted runs `start..middle` and `middle..end` of `from` into `to`.
fn merge(b: &mut Builder, keys: Var, (from, to): (Var, Var), [start, middle, end]: [Var; 3]) {
    let (open, next, heads) = b.open_for(start, end, 1, &[start, middle]);
    let last = b.plus(end, -1);
    // An exhausted run still reads something valid, which is then not taken.
    let [left, right] = [heads[0], heads[1]].map(|head| {
        let head = b.min(head, last);
        read(b, from, head)
    });
    let (left_key, right_key) = (read(b, keys, left), read(b, keys, right));
    let (left_first, right_done) =
        (b.compare(CompareOp::Le, left_key, right_key), b.compare(CompareOp::Eq, heads[1], end));
    let (preferred, left_remains) =
        (b.or(left_first, right_done), b.compare(CompareOp::Lt, heads[0], middle));
    let takes_left = b.and(preferred, left_remains);
    let (place, taken) = (element(b, to, next), b.select(takes_left, left, right));
    b.store(place, taken);
    let (left_next, right_next) = (b.plus(heads[0], 1), b.plus(heads[1], 1));
    let heads =
        [b.select(takes_left, left_next, heads[0]), b.select(takes_left, heads[1], right_next)];
    b.end(open, &heads);
}
