//! Contraction kernels: the loops around the tile, and the epilogue on each block of sums.
//!
//! A task is a block of rows by a group of panels. Its sums build up in scratch over blocks of `k`
//! small enough that a panel's part stays in level 1 cache while all rows pass it.
//!
//! Where all of B stays in level 2 cache, a task is a few whole rows instead. Their sums then stay in
//! level 1, and the tile has time to prefetch what the epilogue will read and write.

use tensorkiln_ir::kernel::{Access, Callee, CompareOp, Type, Var};
use tensorkiln_ir::{DType, Dim};

use super::emitter::{Emitter, Range, Routine, fields};
use super::sweep::is_multiple;
use super::tile::Heights;
use crate::fuse::expr::{Element, Expr, Memory, Stage};
use crate::fuse::index::{estimate, flatten, runs, separate};
use crate::fuse::kernel::Product;
use crate::microkernel::tile::{Arguments, Kind, MAX_ROWS};

/// A task has a tile's rows for each so many bytes of level 2 cache, where its part of A and its
/// sums then stay. Each word of B that is fetched serves all of those rows.
const CACHE_PER_TILE: usize = (512 << 10) / 24;
/// Beyond this many tiles in a task, B is no longer what it waits for.
const MOST_TILES: usize = 48;
/// The most words of `k` in one call of the tile.
const BLOCK_WORDS: usize = 384;
/// The fewest and the most columns of a task.
pub const GROUP_COLUMNS: [usize; 2] = [64, 256];
/// Groups shrink until there are this many tasks, so that threads can share them evenly.
const ENOUGH_TASKS: f64 = 12.0;

/// Weights stay in level 2 cache, beside the rows that pass, if they fill at most this share of it.
const RESIDENT_SHARE: f64 = 0.6;
/// The sums of a task over such weights, and its fewest rows.
const RESIDENT_SUMS: usize = 6144;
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

impl Workspace<'_> {
    /// The bytes of one word of every column of a panel.
    fn panel_row(&self) -> usize {
        self.product.kind.panel_word().1 * self.product.width
    }

    pub fn panel_bytes(&self) -> Dim {
        &self.product.k.extent * self.panel_row()
    }
}

impl Emitter<'_> {
    pub fn product(&mut self, product: &Product) -> Dim {
        if let Kind::Blocks(format) = product.kind {
            return self.block_product(product, format);
        }
        let (batch, m, n) = product.axes();
        let resident = self.resident_task(product);
        let (height, columns) = resident.unwrap_or_else(|| self.streaming_task(product));
        let (rows, blocks) = even_blocks(&m.extent, height);
        let most = m.extent.minimum(height);
        let space = self.workspace(product, &most, columns);
        let space = Workspace { resident: resident.is_some(), ..space };
        let sums = self.reserve(most * (4 * space.columns));
        let (block, group) = (self.fresh(blocks), self.fresh(n.extent.ceil_div(space.columns)));
        let (rows, columns) =
            (Range::block(m, &block, rows), Range::block(n, &group, space.columns));
        if product.packed {
            return self.tasks(&[batch, &[block, group.clone()]].concat(), |e, starts| {
                e.when(starts, |e| e.find_rows(&space, &rows));
                let panels = e.address(&product.b);
                let panels = e.at(
                    panels,
                    Dim::from(&group) * (space.columns / product.width) * space.panel_bytes(),
                );
                e.multiply(&space, &rows, &columns, panels, sums);
            });
        }
        let panels = self.reserve(space.panel_bytes() * (space.columns / product.width));
        self.tasks(&[batch, &[group, block]].concat(), |e, starts| {
            e.when(starts, |e| e.pack(product, &columns, panels));
            e.find_rows(&space, &rows);
            e.multiply(&space, &rows, &columns, panels, sums);
        })
    }

    /// The most rows and columns of a task, if all of B can stay in cache and that pays.
    fn resident_task(&self, product: &Product) -> Option<(usize, usize)> {
        let (_, m, n) = product.axes();
        let columns = n.extent.as_usize()?.max(1).next_multiple_of(product.width);
        let bytes = estimate(&product.k.extent) * (columns * product.kind.panel_word().1) as f64;
        let share = bytes / self.target.cpu.l2_bytes as f64;
        let fits = share <= RESIDENT_SHARE && columns <= 4 * GROUP_COLUMNS[1];
        // Symbolic rows may turn out to be few, which costs little only if B is small.
        let fewest = m.extent.evaluate(&mut |_| Some(1)).unwrap_or(0) as f64;
        let rows = if share <= RESIDENT_SHARE / 8.0 { estimate(&m.extent) } else { fewest };
        let most = rows as usize / RESIDENT_TASKS;
        let height = (RESIDENT_SUMS / columns).max(RESIDENT_ROWS).min(most) / MAX_ROWS * MAX_ROWS;
        (product.packed && fits && height >= RESIDENT_ROWS).then_some((height, columns))
    }

    /// The most rows and columns of a task that streams its part of B.
    fn streaming_task(&self, product: &Product) -> (usize, usize) {
        let (batch, m, n) = product.axes();
        let height = (self.target.cpu.l2_bytes / CACHE_PER_TILE).min(MOST_TILES) * MAX_ROWS;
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

    pub fn workspace<'p>(
        &mut self,
        product: &'p Product,
        rows: &Dim,
        columns: usize,
    ) -> Workspace<'p> {
        let (k, size) = (&product.k, self.memories[&product.a.memory].1.size());
        let (row_offset, along) =
            separate(&product.a.offset, k).expect("fusion checked the operand");
        let (run, stride) = runs(&along, k).expect("fusion checked the operand");
        let taps = k.extent.exact_div(&run).unwrap_or(Dim::ONE);
        let tap_table = self.reserve(&taps * 8);
        self.repeat(&taps, |e, tap| {
            let (entry, distance) =
                (e.at(tap_table, &tap * 8), e.dim(along.with(k, &(tap * &run)) * size));
            e.b.store(Access::at(entry, 0), distance);
        });
        let all = product.axes().2.extent.as_usize().unwrap_or(usize::MAX);
        let columns =
            (columns / product.width).min(all.div_ceil(product.width)).max(1) * product.width;
        let row_table = self.reserve(rows * 8);
        Workspace {
            product,
            row_offset,
            taps,
            run,
            a_step: stride * size,
            tap_table,
            row_table,
            columns,
            resident: false,
        }
    }

    pub fn find_rows(&mut self, space: &Workspace<'_>, rows: &Range) {
        self.each(rows, |e| {
            let start = e.address(&Element { offset: space.row_offset.clone(), ..space.product.a });
            let entry = e.at(space.row_table, rows.position() * 8);
            e.b.store(Access::at(entry, 0), start);
        });
    }

    /// Copies `columns` of B, which start at a panel's edge, into panels.
    pub fn pack(&mut self, product: &Product, columns: &Range, panels: Var) {
        let (k, width) = (&product.k, product.width);
        let (panel, memory) =
            (self.fresh(columns.length.ceil_div(width)), self.staging(panels, DType::F32));
        let first = Dim::from(&panel) * width;
        let part = columns.part(&panel, width);
        let offset = &first * &k.extent + Dim::from(k) * width + part.position();
        let (mut copy, packed) = (Stage::default(), Element { memory, offset });
        let value = copy.push(Expr::Load(product.b.clone()), DType::F32);
        copy.push(Expr::Keep(packed.clone(), value), DType::F32);
        self.each(&Range::whole(&panel), |e| {
            // The tile multiplies the unused columns too, and denormals there would slow it.
            let short = e.dim(&part.length);
            let short = e.b.compare_to(CompareOp::Lt, short, width as i64);
            e.when(short, |e| {
                let (start, zero) =
                    (e.at(panels, &first * &k.extent * 4), e.b.constant(Type::I32, 0));
                let bytes = e.dim(&k.extent * (4 * width));
                e.b.call(Callee::External("memset".to_owned()), &[start, zero, bytes], Type::I64);
            });
            // Where B lies along k, whole squares are transposed in registers.
            let along_k = product.b.offset.linear_in(k).is_some_and(|(_, step)| step == 1);
            let mut rest = part.clone();
            if along_k && is_multiple(&k.extent, 4) && e.memories[&product.b.memory].1 == DType::F32
            {
                let done = e.transpose(&product.b, &packed, k, &part);
                rest = Range { start: &part.start + &done, length: &part.length - done, ..rest };
            }
            if rest.length != 0 {
                e.nest(&copy, &[Range::whole(k), rest]);
            }
        });
    }

    /// The sums of `rows` by `columns`, in the scratch at `sums`, and their epilogue.
    pub fn multiply(
        &mut self,
        space: &Workspace<'_>,
        rows: &Range,
        columns: &Range,
        panels: Var,
        sums: Var,
    ) {
        let product = space.product;
        if let Some((output, stride)) = direct_output(product) {
            let corner =
                output.offset.with(&rows.index, &rows.start).with(&columns.index, &columns.start);
            let corner = self.address(&Element { offset: corner, ..output });
            return self.sum(space, rows, columns, panels, (corner, stride * 4));
        }
        self.sum(space, rows, columns, panels, (sums, Dim::from(4 * space.columns)));
        let dtype = if let Kind::Integer(_) = product.kind { DType::I32 } else { DType::F32 };
        let ranges = [rows.clone(), columns.clone()];
        self.epilogue(&product.epilogue, (sums, dtype), &ranges, &[space.columns.into()]);
    }

    /// Writes the sums of `rows` by whole panels from `sums` on, with rows `stride` bytes apart.
    pub fn sum(
        &mut self,
        space: &Workspace<'_>,
        rows: &Range,
        columns: &Range,
        panels: Var,
        (sums, stride): (Var, Dim),
    ) {
        let (product, width) = (space.product, space.product.width);
        // A block of k is either some whole taps, or a part of one.
        let (taps, run) = (&space.taps, &space.run);
        let (block, first_tap, tap_count, start, words);
        if let Some(short) = run.as_usize().filter(|&run| run <= BLOCK_WORDS) {
            let each = taps.ceil_div(taps.ceil_div(BLOCK_WORDS / short.max(1)));
            block = self.fresh(taps.ceil_div(&each).maximum(1));
            (first_tap, start, words) = (Dim::from(&block) * &each, Dim::ZERO, run.clone());
            tap_count = each.minimum(taps - &first_tap);
        } else {
            let parts = run.ceil_div(BLOCK_WORDS).maximum(1);
            let each = run.ceil_div(&parts).round_up(16);
            block = self.fresh((taps * &parts).maximum(1));
            first_tap = Dim::from(&block).floor_div(&parts);
            (tap_count, start) = (taps.minimum(1), Dim::from(&block).modulo(&parts) * &each);
            words = each.minimum(run - &start).maximum(0);
        }
        self.each(&Range::whole(&block), |e| {
            let b = e.at(panels, (&first_tap * run + &start) * space.panel_row());
            let (next_block, next_group) = (
                e.at(b, &tap_count * &words * space.panel_row()),
                e.at(panels, space.panel_bytes() * (space.columns / width)),
            );
            let left = e.dim(&block.extent - &block);
            let is_last = e.b.compare_to(CompareOp::Eq, left, 1);
            let upcoming = e.b.select(is_last, next_group, next_block);
            let for_epilogue = space.resident.then(|| e.prefetch_epilogue(product, rows));
            let prefetch = for_epilogue.flatten().unwrap_or_else(|| {
                let stride = space.panel_bytes();
                e.prefetch_panels((product.kind, width), (b, &stride), &rows.length, upcoming)
            });
            let arguments = fields!(Arguments {
                a_rows: space.row_table,
                rows: e.dim(&rows.length),
                taps: e.at(space.tap_table, &first_tap * 8),
                tap_count: e.dim(&tap_count),
                a_offset: e.dim(&start * &space.a_step),
                run: e.dim(&words),
                a_step: e.dim(&space.a_step),
                b: b,
                panels: e.dim(columns.length.ceil_div(width)),
                panel_stride: e.dim(space.panel_bytes()),
                c: sums,
                c_stride: e.dim(&stride),
                accumulate: e.dim(&block),
                ahead: prefetch.ahead,
                ahead_stride: prefetch.ahead_stride,
                last_ahead: prefetch.last_ahead,
                pace: prefetch.pace,
                beside: prefetch.beside,
            });
            e.call(
                Routine::Tile {
                    kind: product.kind,
                    width,
                    dense: space.a_step == 4,
                    heights: Heights::of(&rows.length),
                },
                &arguments,
            );
        });
    }

    /// Runs `stage` over `ranges` of a block of sums, whose axes after the first have `sizes`.
    pub fn epilogue(&mut self, stage: &Stage, sums: (Var, DType), ranges: &[Range], sizes: &[Dim]) {
        let positions: Vec<Dim> = ranges.iter().map(Range::position).collect();
        let offset = flatten(&positions, &[&[Dim::ONE], sizes].concat());
        let mut stage = stage.clone();
        stage
            .elements_mut()
            .filter(|element| element.memory == Memory::Block)
            .for_each(|element| element.offset = offset.clone());
        self.memories.insert(Memory::Block, sums);
        self.scoped(|e| e.nest(&stage, ranges));
    }
}

/// Where the epilogue stores the sums, if that is all that it does.
pub fn plain_output(product: &Product) -> Option<&Element> {
    match &product.epilogue.exprs[..] {
        [(Expr::Load(_), _), (Expr::Keep(output, _), _)] => Some(output),
        _ => None,
    }
}

/// If the epilogue only stores whole panels in rows, where to and how far apart: the tile can do it.
pub fn direct_output(product: &Product) -> Option<(Element, Dim)> {
    let output = plain_output(product)?;
    let (_, m, n) = product.axes();
    let (rest, across) = output.offset.linear_in(n)?;
    let whole = across == 1 && is_multiple(&n.extent, product.width);
    Some((output.clone(), rest.linear_in(m).filter(|_| whole)?.1))
}
