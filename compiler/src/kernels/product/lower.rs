//! The loops around the tile. A task is a block of rows by a group of panels.
//!
//! ```text
//! parallel for (batch, rows, columns):
//!     if B is no constant and the columns are new: pack them, unless a prologue has packed all
//!     for block of k, small enough that a panel's part stays in level 1 cache while all rows pass:
//!         accumulators[rows][columns] += tile(A[rows][block], B[block][columns])
//!     for (row, column): epilogue(accumulators[row][column])
//! ```
//!
//! Where all of B stays in level 2 cache, a task is a few whole rows instead. Their accumulators then
//! stay in level 1, and the tile has time to prefetch what the epilogue will read and write.

use tensorkiln_ir::kernel::{Access, CompareOp, Var};
use tensorkiln_ir::limits::SUM_ALIGNMENT;
use tensorkiln_ir::{Dim, Index, Target};

use super::tasks::{Tasks, even_blocks};
use super::{Prefetch, Product, TileArguments, TileCall, direct_output};
use crate::emit::{ControlFlow, KernelEmitter, Range};
use crate::fused::Prologue;
use crate::stage::Storage;
use crate::stage::index::{runs, separate};
use crate::vectorize::run_epilogue;

/// The most words of `k` in one call of the tile.
const BLOCK_WORDS: usize = 384;
/// The scratch of one product, and how its `k` is cut.
#[derive(Clone)]
pub struct Workspace<'a> {
    product: &'a Product,
    /// The part of A's offset that depends on the batch and the row.
    row_offset: Dim,
    taps: Dim,
    run: Dim,
    /// In bytes.
    a_step: Dim,
    tap_table: Var,
    row_table: Var,
    /// The columns of a group.
    pub columns: usize,
    /// Whether all of B stays in cache, and a group has all columns.
    resident: bool,
    /// Where `k` is one run, the words of it beyond which all terms are known to be 0.
    pub depth: Option<Dim>,
}

/// Lowers a product that is done for each value of `sibling`, after `choose` has placed that one's
/// tensors. All have one left side, and if there are several their right sides are packed.
pub fn lower_several(
    e: &mut KernelEmitter,
    product: &Product,
    sibling: &Index,
    choose: &dyn Fn(&mut KernelEmitter),
) -> Dim {
    let ((batch, m, n), tasks) = (product.axes(), Tasks::of(product, &sibling.extent, &e.target));
    let ((size, blocks), most) =
        (even_blocks(&m.extent, tasks.height, tasks.multiple), m.extent.minimum(tasks.height));
    let space =
        Workspace { resident: tasks.resident, ..Workspace::new(e, product, &most, tasks.columns) };
    let accumulators = e.reserve(most * space.row_bytes());
    let (block, group) = (e.fresh(blocks), e.fresh(n.extent.ceil_div(space.columns)));
    let (rows, columns) = (Range::block(m, &block, size), Range::block(n, &group, space.columns));
    if product.packed || e.shared().is_some() {
        let first = if product.packed {
            product.b.clone()
        } else {
            Storage::Shared.at(product.batch_offset())
        };
        return e.tasks(
            &[batch, &[block, sibling.clone(), group.clone()]].concat(),
            |e, starts| {
                choose(e);
                e.when(starts, |e| space.find_rows(e, &rows));
                let panels = e.address(&first);
                let panels = e.at(panels, space.group_bytes() * &group);
                space.multiply(e, [&rows, &columns], panels, accumulators);
            },
        );
    }
    let panels = e.reserve(space.group_bytes());
    e.tasks(&[batch, &[group, block]].concat(), |e, starts| {
        e.when(starts, |e| product.pack(e, &columns, panels));
        space.find_rows(e, &rows);
        space.multiply(e, [&rows, &columns], panels, accumulators);
    })
}

/// Packs all of B, if several blocks of rows on different threads would each need a part.
pub fn prologue<'a>(product: &'a Product, target: &Target) -> Option<Prologue<'a>> {
    let (tasks, (batch, m, _)) = (
        (!product.packed && target.threads > 1).then(|| Tasks::of(product, &Dim::ONE, target))?,
        product.axes(),
    );
    let lower = Box::new(move |e: &mut KernelEmitter| {
        let panel = e.fresh(product.panels());
        e.tasks(&[batch, std::slice::from_ref(&panel)].concat(), |e, _| {
            product.pack_one(e, &panel, e.start(Storage::Shared))
        })
    });
    let is_one_block = even_blocks(&m.extent, tasks.height, tasks.multiple).1.is_at_most(1);
    (!is_one_block).then(|| Prologue { bytes: product.packed_bytes(), lower })
}

impl<'a> Workspace<'a> {
    /// For tasks of at most so many rows and columns.
    pub fn new(e: &mut KernelEmitter, product: &'a Product, rows: &Dim, columns: usize) -> Self {
        let (k, size, width) = (&product.k, e.dtype(product.a.storage).size(), product.tile.width);
        let (row_offset, along) = separate(&product.a.offset, k).expect("matching checked A");
        let (run, stride) = runs(&along, k).expect("matching checked A");
        let (taps, a_step) = (k.extent.exact_div(&run).unwrap_or(Dim::ONE), stride * size);
        let tap_table = e.reserve(&taps * 8);
        e.repeat(&taps, |e, tap| {
            let entry = e.at(tap_table, &tap * 8);
            let distance = e.dim(along.with(k, &(tap * &run)) * size);
            e.b.store(Access::at(entry, 0), distance);
        });
        let all = product.axes().2.extent.as_usize().unwrap_or(usize::MAX);
        let (columns, row_table) =
            ((columns / width).min(all.div_ceil(width)).max(1) * width, e.reserve(rows * 8));
        Self {
            product,
            row_offset,
            taps,
            run,
            a_step,
            tap_table,
            row_table,
            columns,
            resident: false,
            depth: None,
        }
    }

    /// The bytes of one row of a task's accumulators.
    pub fn row_bytes(&self) -> usize {
        self.columns * self.product.tile.factors.accumulator().size()
    }

    pub fn group_bytes(&self) -> Dim {
        self.product.panel_bytes() * (self.columns / self.product.tile.width)
    }

    /// Fills the table of where these rows of A start.
    pub fn find_rows(&self, e: &mut KernelEmitter, rows: &Range) {
        e.each(rows, |e| {
            let start = e.address(&self.product.a.storage.at(&self.row_offset));
            let entry = e.at(self.row_table, rows.position() * 8);
            e.b.store(Access::at(entry, 0), start);
        });
    }

    /// The product of `rows` by `columns`, in the scratch at `accumulators`, and its epilogue.
    pub fn multiply(
        &self,
        e: &mut KernelEmitter,
        [rows, columns]: [&Range; 2],
        panels: Var,
        accumulators: Var,
    ) {
        let (Product { tile, epilogue, .. }, (_, m, n)) = (self.product, self.product.axes());
        if let Some((output, stride)) = direct_output(epilogue, [m, n], tile.width) {
            let corner = e.address(&output.with(m, &rows.start).with(n, &columns.start));
            return self.accumulate(
                e,
                [rows, columns],
                panels,
                (corner, stride * tile.factors.accumulator().size()),
            );
        }
        self.accumulate(e, [rows, columns], panels, (accumulators, self.row_bytes().into()));
        let block = (accumulators, tile.factors.accumulator());
        run_epilogue(e, epilogue, block, &[rows.clone(), columns.clone()], &[self.columns.into()]);
    }

    /// Writes the product of `rows` by whole panels from `c` on, with rows `c_stride` bytes apart.
    pub fn accumulate(
        &self,
        e: &mut KernelEmitter,
        [rows, columns]: [&Range; 2],
        panels: Var,
        (c, c_stride): (Var, Dim),
    ) {
        let (tile, taps, run) = (self.product.tile, &self.taps, &self.run);
        // A block of k is either some whole taps, or a part of one.
        let (block, first_tap, tap_count, start, words);
        if let Some(short) = run.as_usize().filter(|&run| run <= BLOCK_WORDS) {
            let each = taps.ceil_div(taps.ceil_div(BLOCK_WORDS / short.max(1)));
            block = e.fresh(taps.ceil_div(&each).maximum(1));
            (first_tap, start, words) = (Dim::from(&block) * &each, Dim::ZERO, run.clone());
            tap_count = each.minimum(taps - &first_tap);
        } else {
            let is_fixed = e.batch_invariant && run.as_const().is_none();
            let parts = run.ceil_div(if is_fixed { SUM_ALIGNMENT } else { BLOCK_WORDS }).maximum(1);
            let each =
                if is_fixed { SUM_ALIGNMENT.into() } else { run.ceil_div(&parts).round_up(16) };
            block = e.fresh((taps * &parts).maximum(1));
            first_tap = Dim::from(&block).floor_div(&parts);
            (tap_count, start) = (taps.minimum(1), Dim::from(&block).modulo(&parts) * &each);
            words = each.minimum(run - &start).maximum(0);
        }
        let words =
            self.depth.as_ref().map_or(words.clone(), |it| words.minimum(it - &start).maximum(0));
        e.each(&Range::whole(&block), |e| {
            let b = e.at(panels, (&first_tap * run + &start) * tile.panel_row());
            let next_block = e.at(b, &tap_count * &words * tile.panel_row());
            let (next_group, left) =
                (e.at(panels, self.group_bytes()), e.dim(&block.extent - &block));
            let is_last = e.b.compare_to(CompareOp::Eq, left, 1);
            let upcoming = e.b.select(is_last, next_group, next_block);
            let prefetch = (self
                .resident
                .then(|| Prefetch::epilogue(e, self.product, rows))
                .flatten())
            .unwrap_or_else(|| {
                Prefetch::panels(e, tile, (b, &self.product.panel_bytes()), &rows.length, upcoming)
            });
            let arguments = TileArguments {
                a_rows: self.row_table,
                rows: e.dim(&rows.length),
                taps: e.at(self.tap_table, &first_tap * 8),
                tap_count: e.dim(&tap_count),
                a_offset: e.dim(&start * &self.a_step),
                run: e.dim(&words),
                a_step: e.dim(&self.a_step),
                b,
                panels: e.dim(columns.length.ceil_div(tile.width)),
                panel_stride: e.dim(self.product.panel_bytes()),
                c,
                c_stride: e.dim(&c_stride),
                accumulate: e.dim(&block),
                prefetch: prefetch.first,
                prefetch_stride: prefetch.stride,
                last_prefetch: prefetch.last,
                prefetch_step: prefetch.step,
                second_prefetch: prefetch.second,
            };
            e.call(
                TileCall {
                    tile,
                    dense: self.a_step == tile.factors.accumulator().size() as i64,
                    splits_sums: self.product.splits_sums(),
                    rows: rows.length.clone(),
                },
                arguments,
            );
        });
    }
}
