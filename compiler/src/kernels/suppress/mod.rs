//! The kernel of [`Op::Suppress`](tensorkiln_ir::Op::Suppress).
//!
//! ```text
//! for box in boxes:
//!     if it starts a group: kept = none
//!     if the group has room:
//!         for vector in kept, until one of them overlaps the box
//!         if none did: append the box to kept
//! ```

use std::sync::Arc;

use tensorkiln_ir::kernel::{Access, Builder, CompareOp, Lane, Memory, Type, Var};
use tensorkiln_ir::{DType, Dim, Index};

use crate::emit::convert::encode;
use crate::emit::{ControlFlow, KernelEmitter, Lanes};
use crate::fused::{Kind, Operands, Operator, Parts, WithEpilogue};
use crate::stage::Storage;
use crate::vectorize::cost::Work;

pub struct Suppress;

impl Operator for Suppress {
    fn has_epilogue(&self) -> bool {
        false
    }

    fn kernel(&self, operands: &mut dyn Operands, _: &[Index]) -> WithEpilogue {
        let count = operands.shape(1).swap_remove(0);
        let kind = Suppression { operands: [0, 1, 2, 3].map(|at| operands.whole(at)), count };
        Box::new(|_| Arc::new(kind))
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Suppression {
    operands: [Storage; 4],
    count: Dim,
}

/// The intersection over the union of two boxes, each (low, high) along one axis and then the other.
fn overlap(l: &Lanes, boxes: [[Var; 4]; 2]) -> Var {
    let [a, b] = boxes;
    let side =
        |at: usize| l.max(l.sub(l.min(a[at + 1], b[at + 1]), l.max(a[at], b[at])), l.float(0.0));
    let shared = l.mul(side(0), side(2));
    let [first, second] = boxes.map(|it| l.mul(l.sub(it[1], it[0]), l.sub(it[3], it[2])));
    l.div(shared, l.sub(l.add(first, second), shared))
}

fn load(b: &mut Builder, ty: Type, array: Var, index: Var, size: i64, offset: i32) -> Var {
    let access = Access::at(b.step(array, index, size), offset);
    b.load(ty, access)
}

impl Kind for Suppression {
    fn describe(&self) -> String {
        format!("  suppress among {:#} boxes\n", self.count)
    }

    fn name(&self) -> &'static str {
        "suppress"
    }

    fn parts(&self) -> Parts<'_> {
        let operands = self.operands.iter().map(|storage| storage.at(0)).collect();
        Parts { operands, sizes: vec![&self.count], ..Parts::default() }
    }

    fn cost(&self) -> Work {
        Work::new(0, 1000).times(self.count.clone())
    }

    fn lower(&self, e: &mut KernelEmitter) -> Dim {
        let (lanes, single) = (e.target.lanes, Lane::F32.by(1));
        // An array for each edge of the kept boxes. Copies of the last box fill the last vector.
        let edges = [(); 4].map(|()| e.reserve((&self.count + lanes) * 4));
        e.tasks(&[], |e, _| {
            let [boxes, groups, threshold, most] = self.operands.map(|storage| e.start(storage));
            let (zero, count, result) = (e.b.int(0), e.dim(&self.count), e.start(Storage::RESULT));
            let (threshold, most) = (
                e.b.load(single, Access::at(threshold, 0)),
                e.b.load(Type::I64, Access::at(most, 0)),
            );
            e.for_loop(zero..count, 1, (zero, zero), |e, at, (kept, earlier_group)| {
                let b = &mut e.b;
                let group = load(b, Type::I64, groups, at, 8, 0);
                let continues = b.compare(CompareOp::Eq, group, earlier_group);
                let kept = b.select(continues, kept, zero);
                let own = [0, 4, 8, 12].map(|offset| {
                    let edge = load(b, single, boxes, at, 16, offset);
                    b.splat(edge, lanes)
                });
                let (has_room, has_others) =
                    (b.compare(CompareOp::Lt, kept, most), b.compare(CompareOp::Lt, zero, kept));
                let looks = b.and(has_room, has_others);
                let (_, stands) = e.while_loop(looks, (zero, has_room), |e, (first, _)| {
                    let others =
                        edges.map(|array| load(&mut e.b, Lane::F32.by(lanes), array, first, 4, 0));
                    let (ratios, b) = (overlap(&e.lanes(lanes), [own, others]), &mut e.b);
                    let threshold = b.splat(threshold, lanes);
                    let covers = b.compare(CompareOp::Lt, threshold, ratios);
                    let (covering, next) = (b.mask_bits(covers), b.plus(first, lanes as i64));
                    let (stands, more) = (
                        b.compare_to(CompareOp::Eq, covering, 0),
                        b.compare(CompareOp::Lt, next, kept),
                    );
                    (b.and(stands, more), (next, stands))
                });
                let (to, flag) =
                    (Access::at(e.b.add(result, at), 0), encode(&mut e.b, stands, DType::Bool));
                e.b.store(Access { memory: Memory::U8, ..to }, flag);
                let kept = e.b.branch(stands, |b, stands| {
                    for (array, edge) in edges.into_iter().zip(own).filter(|_| stands) {
                        let to = Access::at(b.step(array, kept, 4), 0);
                        b.store(to, edge);
                    }
                    b.plus(kept, stands.into())
                });
                (kept, group)
            });
        })
    }
}
