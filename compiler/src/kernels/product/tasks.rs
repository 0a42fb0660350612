//! How a product is cut into tasks, each a block of rows by a group of panels.

use tensorkiln_ir::{Cpu, Dim, Target};

use super::{MAX_ROWS, Product};
use crate::stage::index::{count, estimate, fewest};

/// A task has a tile's rows for each so many bytes of level 2 cache, where its part of A and its
/// accumulators then stay. Each word of B that is fetched serves all of those rows.
const CACHE_PER_TILE: usize = (512 << 10) / 24;
/// Beyond this many tiles in a task, B is no longer what it waits for.
const MOST_TILES: usize = 48;
/// The fewest and the most columns of a task.
pub const GROUP_COLUMNS: [usize; 2] = [64, 256];
/// Groups shrink until there are this many tasks, unless the number of threads decides.
const ENOUGH_TASKS: f64 = 12.0;

/// Weights stay in level 2 cache, next to the rows that pass, if they fill at most this share of it.
const RESIDENT_SHARE: f64 = 0.6;
/// The accumulators of a task over such weights, and its fewest rows.
const RESIDENT_ACCUMULATORS: usize = 6144;
const RESIDENT_ROWS: usize = 4 * MAX_ROWS;
/// The first of those tasks waits for the weights, so there must be this many.
const RESIDENT_TASKS: usize = 8;

/// Fetching a task's part of B takes as long as multiplying so many more rows, and its part of A as
/// long as so many more columns.
const FETCH_ROWS: f64 = 6.0;
const FETCH_COLUMNS: f64 = 8.0;
/// Starting a task takes as long as so many multiplications.
const TASK_PRODUCTS: f64 = 4096.0;
/// Threads do not end together. On average the last one is this share of a task late.
const STRAGGLING: f64 = 0.25;

#[derive(Clone, Copy)]
pub struct Tasks {
    /// The most rows of a block.
    pub height: usize,
    /// The number of blocks is raised to a multiple of this, if there are rows enough.
    pub multiple: usize,
    /// The most columns of a group.
    pub columns: usize,
    /// Whether all of B stays in cache, and a group has all columns.
    pub resident: bool,
}

impl Tasks {
    /// For so many `siblings` that are done as one.
    pub fn of(product: &Product, siblings: &Dim, target: &Target) -> Self {
        let resident = resident_task(product, &target.cpu);
        let (height, columns) = resident.unwrap_or_else(|| streaming_task(product, &target.cpu));
        let alone = Self { height, multiple: 1, columns, resident: resident.is_some() };
        // The order of such a product's sums depends on where it is cut.
        if target.threads == 1 || product.splits_sums() {
            return alone;
        }
        let (width, widest) = (product.tile.width, columns.max(GROUP_COLUMNS[1]));
        let panels = (estimate(&product.axes().2.extent) as usize).div_ceil(width).max(1);
        let fewest_groups = panels.div_ceil((widest / width).max(1));
        let groups = (fewest_groups..=panels).take(2 * target.threads);
        let multiples = || (1..=target.threads).filter(|&it| target.threads.is_multiple_of(it));
        let candidates = groups.flat_map(|groups| {
            let (columns, resident) =
                (panels.div_ceil(groups) * width, alone.resident && groups == 1);
            multiples().map(move |multiple| Self { height, multiple, columns, resident })
        });
        let (batch, m, n) = product.axes();
        let [columns, depth] = [&n.extent, &product.k.extent].map(|size| estimate(size).max(1.0));
        // A symbolic size may be small or large.
        let cases =
            |size: &Dim| [fewest(size), (fewest(size) * estimate(size)).sqrt(), estimate(size)];
        let cases: Vec<_> =
            cases(&(count(batch) * siblings)).into_iter().zip(cases(&m.extent)).collect();
        let time = |tasks: &Self| -> f64 {
            let of = |&(batch, rows): &(f64, f64)| {
                tasks.time([batch, rows, columns, depth], target.threads)
            };
            cases.iter().map(of).product()
        };
        candidates
            .map(|it| (time(&it), it))
            .min_by(|a, b| a.0.total_cmp(&b.0))
            .map_or(alone, |it| it.1)
    }

    /// About the time of a product of these sizes, in multiplications.
    fn time(&self, [batch, rows, columns, depth]: [f64; 4], threads: usize) -> f64 {
        let (size, blocks) =
            even_blocks(&Dim::from(rows.clamp(1.0, 1e12) as usize), self.height, self.multiple);
        let tasks = batch.max(1.0) * estimate(&blocks) * (columns / self.columns as f64).ceil();
        let each = (estimate(&size) + FETCH_ROWS) * (self.columns as f64 + FETCH_COLUMNS) * depth;
        ((tasks / threads as f64).ceil() + STRAGGLING) * (each + TASK_PRODUCTS)
    }
}

/// The rows of each block when `rows` are cut evenly into whole tiles, and the number of blocks.
pub fn even_blocks(rows: &Dim, most: usize, multiple: usize) -> (Dim, Dim) {
    let size =
        rows.ceil_div(rows.ceil_div(most).round_up(multiple)).round_up(MAX_ROWS).minimum(most);
    let size = if rows.as_const().is_some() { size.minimum(rows).maximum(1) } else { size };
    (size.clone(), rows.ceil_div(size))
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
    let rows = if share <= RESIDENT_SHARE / 8.0 { estimate(&m.extent) } else { fewest(&m.extent) };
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
        * estimate(&even_blocks(&m.extent, height, 1).1);
    let mut columns = GROUP_COLUMNS[1];
    while columns > GROUP_COLUMNS[0]
        && others * (estimate(&n.extent) / columns as f64) < ENOUGH_TASKS
    {
        columns /= 2;
    }
    (height, columns)
}
