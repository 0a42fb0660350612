//! Row-block kernels: a product, work along each row, and a second product, for a few rows at once.
//! What lies between is never stored whole. Attention has this structure, whatever its mask.
//!
//! ```text
//! parallel for (batch, rows):
//!     if the batch is new: pack both right sides, unless a prologue has
//!     scores[rows] = first product, but for columns that a mask hides from all of them
//!     for some rows, few enough to stay in level 1 cache:
//!         for step in the first epilogue, then the stages:
//!             for row in those: step, where the last one's results replace spent scores
//!     second product of those results, but for the zeros that end them, and its epilogue
//! ```

mod masked;
mod matching;

use tensorkiln_ir::abi::ALIGNMENT;
use tensorkiln_ir::kernel::{CompareOp, Var};
use tensorkiln_ir::{DType, Dim, Target};

pub use self::matching::join_row_blocks;
use crate::emit::{ControlFlow, KernelEmitter, Range};
use crate::fused::{Kind, Parts, Prologue};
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
            (even_blocks(&m.extent, BLOCK_ROWS, 1), m.extent.minimum(BLOCK_ROWS));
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
            (
                space,
                e.shared().is_none().then(|| e.reserve(product.panel_bytes() * product.panels())),
            )
        });
        // The panels of a product: its own, or what the prologue has packed so many bytes in.
        let panels_of = |e: &mut KernelEmitter,
                         product: &Product,
                         own: Option<Var>,
                         bytes: Dim,
                         starts: Var| {
            let Some(own) = own else {
                return e.address(&Storage::Shared.at(bytes + product.batch_offset()));
            };
            e.when(starts, |e| product.pack(e, &Range::whole(product.axes().2), own));
            own
        };
        let last_accumulators = e.reserve(&most * (4 * right.columns));

        e.tasks(&[instance.clone(), block.clone()], |e, starts| {
            let (rows, columns) = (Range::block(m, &block, &size), [Range::whole(n)]);
            let first_row = &m.extent * &instance + &rows.start;
            e.bind_digits(batch, &Dim::from(&instance));
            let left_panels = panels_of(e, first, left_panels, Dim::ZERO, starts);
            left.find_rows(e, &rows);
            let visible =
                masked::visible_columns(e, first, &rows, left_panels, (accumulators, &stride));
            left.accumulate(e, [&rows, &visible], left_panels, (accumulators, stride.clone()));

            e.place_part(second.a.storage, results, &first_row * &result_bytes);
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
                    e.place_part(*scores, row_scores, &flat * &scores_bytes);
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
            let right_panels = panels_of(e, second, right_panels, first.packed_bytes(), starts);
            let mut right = right.clone();
            right.depth = masked::used_depth(e, second, (results, &rows.length), right_panels);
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

    /// Packs both right sides, a panel to a task.
    fn prologue(&self, target: &Target) -> Option<Prologue<'_>> {
        let (Self { first, second, .. }, (batch, m, _)) = (self, self.first.axes());
        let lower = Box::new(move |e: &mut KernelEmitter| {
            let (instance, part) =
                (e.fresh(count(batch)), e.fresh(first.panels() + second.panels()));
            e.tasks(&[instance.clone(), part.clone()], |e, _| {
                let beyond = e.dim(Dim::from(&part) - first.panels());
                let is_first = e.b.compare_to(CompareOp::Lt, beyond, 0);
                e.branch(is_first, |e, is_first| {
                    let (product, number, bytes) = match is_first {
                        true => (first, e.dim(&part), Dim::ZERO),
                        false => (second, beyond, first.packed_bytes()),
                    };
                    let (panel, all) =
                        (e.fresh(product.panels()), e.address(&Storage::Shared.at(bytes)));
                    e.sizes.bind(&panel, number);
                    e.bind_digits(product.axes().0, &Dim::from(&instance));
                    product.pack_one(e, &panel, all);
                });
            })
        });
        let shares = target.threads > 1 && !m.extent.is_at_most(BLOCK_ROWS);
        shares.then(|| Prologue { bytes: first.packed_bytes() + second.packed_bytes(), lower })
    }
}
