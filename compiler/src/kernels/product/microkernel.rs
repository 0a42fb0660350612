//! The [`Tile`] as a routine.
//!
//! ```text
//! for panel in panels:
//!     for columns in panel, as many as the registers hold:
//!         for rows in all rows, at most MAX_ROWS at a time:
//!             for tap in taps:
//!                 for k in run:
//!                     accumulators[row][column] += broadcast(a[row][tap][k]) * b[k][column]
//!             store the accumulators
//! ```

use tensorkiln_ir::Dim;
use tensorkiln_ir::kernel::{Access, BinaryOp, CompareOp, Lane, Type, Var};

use super::tile::{MAX_ROWS, Tile};
use crate::emit::convert::register;
use crate::emit::{ControlFlow, Emitter, Lanes, Routine, arguments};

/// The most blocks of rows that are looked at, one by one, for the heights that they need.
const MOST_BLOCKS: usize = 32;

arguments! {
    /// Some rows by some panels, over some of `k`. Distances are bytes.
    TileArguments {
        /// A table of where each row of A starts.
        a_rows,
        /// At least 1.
        rows,
        /// A table of the distance from a row's start to each tap's first word.
        taps,
        tap_count,
        /// Added to each tap's distance.
        a_offset,
        /// The words of each tap.
        run,
        /// From one word of a tap to the next.
        a_step,
        /// The first panel's words for the first `k`. Those for the other `k` follow without gaps.
        b,
        panels,
        panel_stride,
        /// The results: for each row, the columns of one panel after another.
        c,
        c_stride,
        /// Whether to add to the results, rather than replace them.
        accumulate,
        /// Where the tiles of the first panel start to prefetch. It may be any address.
        prefetch,
        /// From there to where those of the next panel start.
        prefetch_stride,
        /// Where those of the last panel start instead.
        last_prefetch,
        /// From one prefetch to the next: at most a line, in each pass of the innermost loop.
        prefetch_step,
        /// From each prefetched address to a second one.
        second_prefetch,
    }
}

/// A call of a tile for so many `rows`.
pub struct TileCall {
    pub tile: Tile,
    /// Whether the words of A are neighbours.
    pub dense: bool,
    /// Whether a single row may split its sums, which changes their order.
    pub splits_sums: bool,
    pub rows: Dim,
}

/// The rows of the next tile, with `left` to go. Seven and eight split evenly, since a tile of one
/// or two rows has too few accumulators to hide the latency of adding to them.
const fn next_rows(left: usize) -> usize {
    match left {
        7 | 8 => 4,
        _ if left < MAX_ROWS => left,
        _ => MAX_ROWS,
    }
}

/// The heights of the tiles that cover `rows`, as bits, whatever the loops around them are at.
fn heights(rows: &Dim, blocks: usize) -> Option<u32> {
    if let Some(rows) = rows.as_const() {
        // Until the last dozen, all are full tiles.
        let (mut left, mut bits) = (rows.max(1) as usize, 0);
        left -= left.saturating_sub(2 * MAX_ROWS) / MAX_ROWS * MAX_ROWS;
        while left > 0 {
            bits |= 1 << next_rows(left);
            left -= next_rows(left);
        }
        return Some(bits);
    }
    let index = rows.indices().first().cloned()?;
    let count = index.extent.as_usize().filter(|count| (1..=blocks).contains(count))?;
    (0..count).try_fold(0, |bits, at| {
        Some(bits | heights(&rows.with(&index, &at.into()), blocks / count)?)
    })
}

impl Routine for TileCall {
    type Arguments = TileArguments;

    fn name(&self) -> String {
        let suffix = |holds: bool, text: &'static str| if holds { text } else { "" };
        format!(
            "{}{}{}",
            self.tile,
            suffix(!self.dense, "_strided"),
            suffix(self.splits_sums, "_split")
        )
    }

    /// Each height takes time to compile.
    fn variants(&self) -> u32 {
        heights(&self.rows, MOST_BLOCKS).unwrap_or(u32::MAX)
    }

    fn emit(&self, e: &mut Emitter, mut all: TileArguments, heights: u32) {
        let size = self.tile.factors.accumulator().size() as i64;
        all.a_step = if self.dense { e.b.int(size) } else { all.a_step };
        let (tile, zero) = (self.tile.on(e.target.cpu.isa), e.b.int(0));
        let lanes = tile.factors.vector(e.target.lanes);
        let (lanes, registers) = (lanes.0, e.target.registers / lanes.1);
        let panel = |e: &mut Emitter, index: Var| {
            let distance = e.b.mul(index, all.panel_stride);
            let (b, c) =
                (e.b.add(all.b, distance), e.b.step(all.c, index, size * tile.width as i64));
            TileArguments { b, c, ..all }
        };
        let (across, has) = (tile.width / lanes, |height: &usize| heights >> height & 1 == 1);
        // One row has too few accumulators to hide latency, so it takes several panels at once.
        let fits = |count: &usize| has(&1) && count * across <= registers / 2;
        let at_once: Vec<usize> = [4, 2, 1].into_iter().filter(fits).collect();
        let heights: Vec<usize> = (1 + at_once.len().min(1)..=MAX_ROWS).filter(has).collect();
        let vectors = (1..=registers / 8).rfind(|&it| across.is_multiple_of(it)).unwrap_or(1);
        let one_row = e.b.compare_to(CompareOp::Eq, all.rows, at_once.len().min(1) as i64);
        e.branch(one_row, |e, one_row| {
            if one_row {
                at_once.iter().fold(zero, |done, &panels| {
                    // With fewer than eight accumulators, it has a set for every so many words.
                    let sets = (8 / (panels * across).next_power_of_two()).clamp(1, 4);
                    let sets = if self.splits_sums && !e.batch_invariant { sets } else { 1 };
                    let end = e.b.immediate(BinaryOp::And, all.panels, -(panels as i64));
                    e.for_loop(done..end, panels, (), |e, index, ()| {
                        let corner = panel(e, index);
                        let shape = Registers { tile, rows: 1, panels, vectors: across, sets };
                        shape.multiply(e, &TileArguments { prefetch: zero, ..corner }, false);
                    });
                    end
                });
                return;
            }
            e.for_loop(zero..all.panels, 1, (), |e, index, ()| {
                let (whole, following) = (panel(e, index), e.b.plus(index, 1));
                let more = e.b.compare(CompareOp::Lt, following, all.panels);
                let passed = e.b.mul(index, all.prefetch_stride);
                let next = e.b.add(all.prefetch, passed);
                let prefetch = e.b.select(more, next, all.last_prefetch);
                // A tile may be narrower than its panel.
                let width = e.b.int(tile.width as i64);
                e.for_loop(zero..width, vectors * lanes, (), |e, column, ()| {
                    let b = e.b.step(whole.b, column, tile.factors.panel_word().1 as i64);
                    let corner =
                        TileArguments { b, c: e.b.step(whole.c, column, size), prefetch, ..all };
                    Registers { tile, rows: MAX_ROWS, panels: 1, vectors, sets: 1 }
                        .all_rows(e, &corner, &heights);
                });
            });
        });
    }
}

/// The accumulators that one tile keeps in registers: `rows` by `vectors` of each of `panels`.
#[derive(Clone, Copy)]
struct Registers {
    tile: Tile,
    rows: usize,
    panels: usize,
    vectors: usize,
    /// Of accumulators, which take turns.
    sets: usize,
}

impl Registers {
    fn all_rows(self, e: &mut Emitter, corner: &TileArguments, heights: &[usize]) {
        let yes = e.b.constant(Lane::Mask.by(1), 1);
        let first = (corner.rows, corner.a_rows, corner.c, corner.prefetch);
        e.while_loop(yes, first, |e, (left, a_rows, c, prefetch)| {
            let mut rows = left;
            for some in (MAX_ROWS + 1..=MAX_ROWS + 3).rev() {
                let relation = if some == MAX_ROWS + 3 { CompareOp::Le } else { CompareOp::Eq };
                let (some_rows, taken) = (e.b.int(some as i64), e.b.int(next_rows(some) as i64));
                let applies = e.b.compare(relation, some_rows, left);
                rows = e.b.select(applies, taken, rows);
            }
            let prefetch =
                self.dispatch(e, &TileArguments { rows, a_rows, c, prefetch, ..*corner }, heights);
            let (left, a_rows) = (e.b.sub(left, rows), e.b.step(a_rows, rows, 8));
            let distance = e.b.mul(rows, corner.c_stride);
            (e.b.compare_to(CompareOp::Ne, left, 0), (left, a_rows, e.b.add(c, distance), prefetch))
        });
    }

    /// The tile for the corner's rows, which are one of `heights`. With none, this is never reached.
    fn dispatch(self, e: &mut Emitter, corner: &TileArguments, heights: &[usize]) -> Var {
        let Some((&rows, others)) = heights.split_last() else { return corner.rows };
        let highest = |e: &mut Emitter| Self { rows, ..self }.multiply(e, corner, true);
        if others.is_empty() {
            return highest(e);
        }
        let is_highest = e.b.compare_to(CompareOp::Eq, corner.rows, rows as i64);
        e.branch(is_highest, |e, is| if is { highest(e) } else { self.dispatch(e, corner, others) })
    }

    /// One tile. Gives the next line to prefetch.
    fn multiply(self, e: &mut Emitter, at: &TileArguments, prefetches: bool) -> Var {
        let ty = register(self.tile.factors.accumulator()).by(self
            .tile
            .factors
            .vector(e.target.lanes)
            .0);
        let (zero, columns) = (e.b.int(0), self.panels * self.vectors);
        let start_of = |row| e.b.load(Type::I64, Access::at(at.a_rows, 8 * row as i32));
        let a_rows: Vec<Var> = (0..self.rows).map(start_of).collect();
        let sets = self.sets;
        let unroll = if self.rows == 1 { sets } else { self.tile.unroll() };
        let zeros = vec![vec![e.b.constant(ty, 0); columns]; sets * self.rows];

        let first = (at.b, at.prefetch, zeros);
        let (_, prefetch, mut accumulators) =
            e.for_loop(zero..at.tap_count, 1, first, |e, tap, (b, prefetch, accumulators)| {
                let entry = e.b.step(at.taps, tap, 8);
                let distance = e.b.load(Type::I64, Access::at(entry, 0));
                let mut state = (b, prefetch, accumulators, e.b.add(distance, at.a_offset));
                let unrolled = e.b.immediate(BinaryOp::And, at.run, -(unroll as i64));
                for (range, words) in
                    [(zero..unrolled, unroll), (unrolled..at.run, 1)].into_iter().take(unroll)
                {
                    state = e.for_loop(
                        range,
                        words,
                        state,
                        |e, _, (mut b, mut prefetch, mut accumulators, mut a)| {
                            if prefetches && words == unroll {
                                let second = e.b.add(prefetch, at.second_prefetch);
                                e.b.prefetch(prefetch);
                                e.b.prefetch(second);
                                prefetch = e.b.add(prefetch, at.prefetch_step);
                            }
                            for word in 0..words {
                                let weights = self.weights(e, b, at.panel_stride, ty);
                                self.step(
                                    e,
                                    (&a_rows, a),
                                    &weights,
                                    &mut accumulators[word % sets..],
                                );
                                (b, a) = (
                                    e.b.plus(b, self.tile.panel_row() as i64),
                                    e.b.add(a, at.a_step),
                                );
                            }
                            (b, prefetch, accumulators, a)
                        },
                    );
                }
                let (b, prefetch, accumulators, _) = state;
                (b, prefetch, accumulators)
            });
        for set in accumulators.split_off(self.rows) {
            accumulators[0].iter_mut().zip(set).for_each(|(sum, part)| *sum = e.b.add(*sum, part));
        }

        let adding = e.b.compare_to(CompareOp::Ne, at.accumulate, 0);
        e.branch(adding, |e, adding| {
            for (row, accumulators) in accumulators.iter().enumerate() {
                let distance = e.b.times(at.c_stride, row as i64);
                for (offset, &sum) in
                    (0..).step_by(ty.lane.bits() as usize / 8 * ty.lanes).zip(accumulators)
                {
                    let place = Access::at(e.b.add(at.c, distance), offset);
                    let before = adding.then(|| e.b.load(ty, place));
                    let total = before.map_or(sum, |before| e.b.add(before, sum));
                    e.b.store(place, total);
                }
            }
        });
        prefetch
    }

    fn lanes(e: &mut Emitter, ty: Type) -> Lanes<'_> {
        Lanes::of(
            &mut e.b,
            &e.target,
            if ty.lane == Lane::F64 { ty } else { Lane::F32.by(ty.lanes) },
        )
    }

    /// One word of each column.
    fn weights(self, e: &mut Emitter, b: Var, panel_stride: Var, ty: Type) -> Vec<Var> {
        let (read, size) = self.tile.factors.panel_word();
        let load = |column: usize| {
            let panel = e.b.times(panel_stride, (column / self.vectors) as i64);
            let (address, l) = (e.b.add(panel, b), Self::lanes(e, ty));
            l.cast(l.read(read, address, column % self.vectors * ty.lanes * size), ty.lane)
        };
        (0..self.panels * self.vectors).map(load).collect()
    }

    /// Adds the products of `weights` with each row's word at `offset`.
    fn step(
        self,
        e: &mut Emitter,
        (a_rows, offset): (&[Var], Var),
        weights: &[Var],
        accumulators: &mut [Vec<Var>],
    ) {
        let ty = e.b.ty(weights[0]);
        for (&start, row) in a_rows.iter().zip(accumulators) {
            let address = e.b.add(start, offset);
            let a = e.b.load(ty.lane.by(1), Access::at(address, 0));
            let a = e.b.splat(a, ty.lanes);
            for (sum, &weight) in row.iter_mut().zip(weights) {
                *sum = self.tile.factors.step(&Self::lanes(e, ty), *sum, a, weight);
            }
        }
    }
}
