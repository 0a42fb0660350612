//! Row-block kernels: a product, work along each row, and a second product, for a few rows at once.
//! What lies between is never stored whole. Attention has this structure, whatever its mask.
//!
//! ```text
//! parallel for (batch, rows):
//!     if the batch is new: pack both right sides
//!     scores[rows] = first product
//!     for some rows, few enough to stay in level 1 cache:
//!         for step in the first epilogue, then the stages:
//!             for row in those: step, where the last one's results replace spent scores
//!     second product of those results, and its epilogue
//! ```

mod matching;

use tensorkiln_ir::abi::ALIGNMENT;
use tensorkiln_ir::kernel::Var;
use tensorkiln_ir::{DType, Dim};

pub use self::matching::join_row_blocks;
use crate::emit::{ControlFlow, KernelEmitter, Range};
use crate::fused::{Kind, Parts};
use crate::kernels::loops::Loops;
use crate::kernels::product::{GROUP_COLUMNS, MAX_ROWS, Product, Workspace, even_blocks};
use crate::stage::Storage;
use crate::stage::index::{count, estimate};
use crate::vectorize::cost::Work;
use crate::vectorize::{run_epilogue, run_stage};

/// The most rows that pass through at once.
const BLOCK_ROWS: usize = 8 * MAX_ROWS;

/// Short rows go through each step several at a time, up to this many scores. One row is a single
/// chain of reductions, and the processor can overlap the chains of several.
const SCORES_AT_ONCE: f64 = 1024.0;
const MOST_AT_ONCE: usize = 2 * MAX_ROWS;

#[derive(Debug, PartialEq, Eq, Hash)]
struct RowBlock {
    first: Product,
    loops: Loops,
    second: Product,
    /// What the first product's epilogue stores.
    scores: Storage,
}

impl Kind for RowBlock {
    fn describe(&self) -> String {
        [self.first.describe(), self.loops.describe(), self.second.describe()].concat()
    }

    fn name(&self) -> &'static str {
        "row_block"
    }

    fn parts(&self) -> Parts<'_> {
        self.first.parts().then(self.loops.parts()).then(self.second.parts())
    }

    fn cost(&self) -> Work {
        self.first.cost() + self.loops.cost() + self.second.cost()
    }

    fn lower(&self, e: &mut KernelEmitter) -> Dim {
        let (Self { first, loops, second, scores }, (batch, m, n)) = (self, self.first.axes());
        let ((size, blocks), most) =
            (even_blocks(&m.extent, BLOCK_ROWS), m.extent.minimum(BLOCK_ROWS));
        let (instance, block) = (e.fresh(count(batch)), e.fresh(blocks));

        let scores_bytes = &n.extent * e.dtype(*scores).size();
        let in_order = first.epilogue.as_copy().and_then(|(_, to)| to.offset.linear_in(n));
        let at_once = ((SCORES_AT_ONCE / estimate(&n.extent)) as usize).clamp(1, MOST_AT_ONCE);
        // A place for each of those rows, and the distance between two.
        let mut reserve_rows = |bytes: &Dim| {
            let each = bytes.round_up(ALIGNMENT);
            (e.reserve(&each * at_once), each)
        };
        let own_scores =
            in_order.is_none_or(|(_, step)| step != 1).then(|| reserve_rows(&scores_bytes));
        let locals: Vec<_> = (loops.locals.iter())
            .map(|(local, (dtype, count))| (local, *dtype, reserve_rows(&(count * dtype.size()))))
            .collect();
        // The accumulators start some rows late, so that no result replaces one that is still needed.
        let result_bytes = &second.k.extent * 4;
        let stride = (n.extent.round_up(first.tile.width) * 4).maximum(&result_bytes);
        let results = e.reserve((&most + at_once) * &stride);
        let accumulators = e.at(results, &stride * at_once);
        let [(left, left_panels), (right, right_panels)] = [first, second].map(|product| {
            let space = Workspace::new(e, product, &most, GROUP_COLUMNS[1]);
            let panels = e.reserve(
                space.panel_bytes() * product.axes().2.extent.ceil_div(product.tile.width),
            );
            (space, panels)
        });
        let last_accumulators = e.reserve(&most * (4 * right.columns));

        e.tasks(&[instance.clone(), block.clone()], |e, starts| {
            let (rows, columns) = (Range::block(m, &block, &size), [Range::whole(n)]);
            let first_row = &m.extent * &instance + &rows.start;
            e.bind_digits(batch, &Dim::from(&instance));
            e.when(starts, |e| left.pack(e, &columns[0], left_panels));
            left.find_rows(e, &rows);
            left.accumulate(e, [&rows, &columns[0]], left_panels, (accumulators, stride.clone()));

            shift(e, second.a.storage, results, &first_row * &result_bytes);
            let (row, some) = (e.fresh(&most), e.fresh(rows.length.ceil_div(at_once)));
            let all = Range { index: row.clone(), start: Dim::ZERO, length: rows.length.clone() };
            let (part, flat) = (all.part(&some, at_once), &first_row + &row);
            let own = |e: &mut KernelEmitter, (start, each): &(Var, Dim)| {
                e.at(*start, part.position() * each)
            };
            let each_row = |e: &mut KernelEmitter, step: &dyn Fn(&mut KernelEmitter, Var)| {
                e.each(&part, |e| {
                    let accumulators = e.at(accumulators, &stride * &row);
                    let row_scores =
                        own_scores.as_ref().map_or(accumulators, |place| own(e, place));
                    shift(e, *scores, row_scores, &flat * &scores_bytes);
                    for (local, dtype, place) in &locals {
                        let start = own(e, place);
                        e.place(Storage::Local(*local), start, *dtype);
                    }
                    step(e, accumulators);
                });
            };
            e.each(&Range::whole(&some), |e| {
                if own_scores.is_some() {
                    each_row(e, &|e, accumulators| {
                        e.bind_digits(batch, &Dim::from(&instance));
                        e.bind_digits(std::slice::from_ref(m), &(&rows.start + &row));
                        run_epilogue(e, &first.epilogue, (accumulators, DType::F32), &columns, &[]);
                    });
                }
                for stage in &loops.stages {
                    each_row(e, &|e, _| {
                        e.bind_digits(&loops.rows, &flat);
                        run_stage(e, stage, &Range::all(&stage.indices));
                    });
                }
            });

            let (batch, m, n) = second.axes();
            e.bind_digits(batch, &Dim::from(&instance));
            e.when(starts, |e| right.pack(e, &Range::whole(n), right_panels));
            let (rows, group) =
                (Range::block(m, &block, &size), e.fresh(n.extent.ceil_div(right.columns)));
            right.find_rows(e, &rows);
            e.each(&Range::whole(&group), |e| {
                let panels = e.at(right_panels, right.group_bytes() * &group);
                let columns = Range::block(n, &group, right.columns);
                right.multiply(e, [&rows, &columns], panels, last_accumulators);
            });
        })
    }
}

/// Moves `storage` so that its byte at `offset` lies at `address`.
fn shift(e: &mut KernelEmitter, storage: Storage, address: Var, offset: Dim) {
    let start = e.at(address, -offset);
    e.place(storage, start, e.dtype(storage));
}
