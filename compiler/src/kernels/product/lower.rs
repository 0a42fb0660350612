//! The loops around the tile. A task is a block of rows by a group of panels.
//!
//! ```text
//! parallel for (batch, rows, columns):
//!     if B is no constant and the columns are new: pack them into panels
//!     for block of k, small enough that a panel's part stays in level 1 cache while all rows pass:
//!         accumulators[rows][columns] += tile(A[rows][block], B[block][columns])
//!     for (row, column): epilogue(accumulators[row][column])
//! ```
//!
//! Where all of B stays in level 2 cache, a task is a few whole rows instead. Their accumulators then
//! stay in level 1, and the tile has time to prefetch what the epilogue will read and write.

use tensorkiln_ir::kernel::{Access, CompareOp, Var};
use tensorkiln_ir::limits::SUM_ALIGNMENT;
use tensorkiln_ir::{Cpu, DType, Dim};

use super::{MAX_ROWS, Prefetch, Product, TileArguments, TileCall, direct_output};
use crate::emit::{ControlFlow, KernelEmitter, Range, transpose};
use crate::stage::index::{estimate, is_multiple, runs, separate};
use crate::stage::{Stage, Storage};
use crate::vectorize::{run_epilogue, run_stage};

/// A task has a tile's rows for each so many bytes of level 2 cache, where its part of A and its
/// accumulators then stay. Each word of B that is fetched serves all of those rows.
const CACHE_PER_TILE: usize = (512 << 10) / 24;
/// Beyond this many tiles in a task, B is no longer what it waits for.
const MOST_TILES: usize = 48;
/// The most words of `k` in one call of the tile.
const BLOCK_WORDS: usize = 384;
/// The fewest and the most columns of a task.
pub const GROUP_COLUMNS: [usize; 2] = [64, 256];
/// Groups shrink until there are this many tasks, so that threads can share them evenly.
const ENOUGH_TASKS: f64 = 12.0;

/// Weights stay in level 2 cache, next to the rows that pass, if they fill at most this share of it.
const RESIDENT_SHARE: f64 = 0.6;
/// The accumulators of a task over such weights, and its fewest rows.
const RESIDENT_ACCUMULATORS: usize = 6144;
const RESIDENT_ROWS: usize = 4 * MAX_ROWS;
/// The first of those tasks waits for the weights, so there must be this many.
const RESIDENT_TASKS: usize = 8;

/// The rows of each block when `rows` are cut evenly into whole tiles, and the number of blocks.
pub fn even_blocks(rows: &Dim, most: usize) -> (Dim, Dim) {
    let size = rows.ceil_div(rows.ceil_div(most)).round_up(MAX_ROWS).minimum(most);
    let size = if rows.as_const().is_some() { size.minimum(rows).maximum(1) } else { size };
    (size.clone(), rows.ceil_div(size))
}

/// The scratch of one product, and how its `k` is cut.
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
}

pub fn lower(e: &mut KernelEmitter, product: &Product) -> Dim {
    let ((batch, m, n), cpu) = (product.axes(), e.target.cpu);
    let resident = resident_task(product, &cpu);
    let (height, columns) = resident.unwrap_or_else(|| streaming_task(product, &cpu));
    let ((size, blocks), most) = (even_blocks(&m.extent, height), m.extent.minimum(height));
    let space =
        Workspace { resident: resident.is_some(), ..Workspace::new(e, product, &most, columns) };
    let accumulators = e.reserve(most * (4 * space.columns));
    let (block, group) = (e.fresh(blocks), e.fresh(n.extent.ceil_div(space.columns)));
    let (rows, columns) = (Range::block(m, &block, size), Range::block(n, &group, space.columns));
    if product.packed {
        return e.tasks(&[batch, &[block, group.clone()]].concat(), |e, starts| {
            e.when(starts, |e| space.find_rows(e, &rows));
            let panels = e.address(&product.b);
            let panels = e.at(panels, space.group_bytes() * &group);
            space.multiply(e, [&rows, &columns], panels, accumulators);
        });
    }
    let panels = e.reserve(space.group_bytes());
    e.tasks(&[batch, &[group, block]].concat(), |e, starts| {
        e.when(starts, |e| space.pack(e, &columns, panels));
        space.find_rows(e, &rows);
        space.multiply(e, [&rows, &columns], panels, accumulators);
    })
}

/// The most rows and columns of a task, if all of B can stay in cache and that pays.
fn resident_task(product: &Product, cpu: &Cpu) -> Option<(usize, usize)> {
    let (_, m, n) = product.axes();
    let columns = n.extent.as_usize()?.max(1).next_multiple_of(product.tile.width);
    let bytes =
        estimate(&product.k.extent) * (columns * product.tile.factors.panel_word().1) as f64;
    let share = bytes / cpu.l2_bytes as f64;
    let fits = share <= RESIDENT_SHARE && columns <= 4 * GROUP_COLUMNS[1];
    // Symbolic rows may turn out to be few, which costs little only if B is small.
    let fewest = m.extent.evaluate(&mut |_| Some(1)).unwrap_or(0) as f64;
    let rows = if share <= RESIDENT_SHARE / 8.0 { estimate(&m.extent) } else { fewest };
    let most = rows as usize / RESIDENT_TASKS;
    let height =
        (RESIDENT_ACCUMULATORS / columns).max(RESIDENT_ROWS).min(most) / MAX_ROWS * MAX_ROWS;
    (product.packed && fits && height >= RESIDENT_ROWS).then_some((height, columns))
}

/// The most rows and columns of a task that streams its part of B.
fn streaming_task(product: &Product, cpu: &Cpu) -> (usize, usize) {
    let (batch, m, n) = product.axes();
    let height = (cpu.l2_bytes / CACHE_PER_TILE).min(MOST_TILES) * MAX_ROWS;
    let others = batch.iter().map(|index| estimate(&index.extent)).product::<f64>()
        * estimate(&even_blocks(&m.extent, height).1);
    let mut columns = GROUP_COLUMNS[1];
    while columns > GROUP_COLUMNS[0]
        && others * (estimate(&n.extent) / columns as f64) < ENOUGH_TASKS
    {
        columns /= 2;
    }
    (height, columns)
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
        }
    }

    pub fn panel_bytes(&self) -> Dim {
        &self.product.k.extent * self.product.tile.panel_row()
    }

    pub fn group_bytes(&self) -> Dim {
        self.panel_bytes() * (self.columns / self.product.tile.width)
    }

    /// Fills the table of where these rows of A start.
    pub fn find_rows(&self, e: &mut KernelEmitter, rows: &Range) {
        e.each(rows, |e| {
            let start = e.address(&self.product.a.storage.at(&self.row_offset));
            let entry = e.at(self.row_table, rows.position() * 8);
            e.b.store(Access::at(entry, 0), start);
        });
    }

    /// Copies `columns` of B, which start at a panel's edge, into panels.
    pub fn pack(&self, e: &mut KernelEmitter, columns: &Range, panels: Var) {
        let (Product { k, b, .. }, width) = (self.product, self.product.tile.width);
        let panel = e.fresh(columns.length.ceil_div(width));
        let (start, part) = (&k.extent * width * &panel, columns.part(&panel, width));
        let packed = Storage::Panels.at(&start + Dim::from(k) * width + part.position());
        e.place(Storage::Panels, panels, DType::F32);
        e.each(&Range::whole(&panel), |e| {
            // The tile multiplies the unused columns too, and denormals there would slow it.
            let used = e.dim(&part.length);
            let short = e.b.compare_to(CompareOp::Lt, used, width as i64);
            e.when(short, |e| {
                let start = e.at(panels, &start * 4);
                e.clear(start, self.panel_bytes());
            });
            // Where B lies along k, whole squares are transposed in registers.
            let mut rest = part.clone();
            if b.offset.linear_in(k).is_some_and(|(_, step)| step == 1) && is_multiple(&k.extent, 4)
            {
                let done = transpose(e, [b, &packed], k, &part);
                rest = Range { start: &part.start + &done, length: &part.length - done, ..rest };
            }
            if rest.length != 0 {
                run_stage(e, &Stage::copy(b.clone(), packed, DType::F32), &[Range::whole(k), rest]);
            }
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
            return self.accumulate(e, [rows, columns], panels, (corner, stride * 4));
        }
        self.accumulate(e, [rows, columns], panels, (accumulators, Dim::from(4 * self.columns)));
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
        e.each(&Range::whole(&block), |e| {
            let b = e.at(panels, (&first_tap * run + &start) * tile.panel_row());
            let next_block = e.at(b, &tap_count * &words * tile.panel_row());
            let (next_group, left) =
                (e.at(panels, self.group_bytes()), e.dim(&block.extent - &block));
            let is_last = e.b.compare_to(CompareOp::Eq, left, 1);
            let upcoming = e.b.select(is_last, next_group, next_block);
            let prefetch =
                (self.resident.then(|| Prefetch::epilogue(e, self.product, rows)).flatten())
                    .unwrap_or_else(|| {
                        Prefetch::panels(e, tile, (b, &self.panel_bytes()), &rows.length, upcoming)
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
                panel_stride: e.dim(self.panel_bytes()),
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
                TileCall { tile, dense: self.a_step == 4, rows: rows.length.clone() },
                arguments,
            );
        });
    }
}
