//! The block tile: some rows of activations by [`PANELS`] panels, over all of `k`.
//!
//! ```text
//! for block in k:
//!     for panels, a few at a time:
//!         decode their block onto the stack
//!         for rows, as many at a time as the registers hold:
//!             accumulators[rows][panels] += weights * activations[block][rows]
//! ```
//!
//! A single row keeps its accumulators in registers, and uses each decoded step at once. A row's
//! result has the same bits either way.

use tensorkiln_ir::encoding::ACTIVATION_BLOCK;
use tensorkiln_ir::kernel::{Access, BinaryOp, CompareOp, Dot, Lane, Var};

use super::format::{Block, Format, PANELS, STEPS, activations};
use crate::emit::{ControlFlow, Emitter, Lanes, Read, Routine, arguments};

/// The most rows of one call. Their accumulators stay on the stack.
pub const MAX_ROWS: usize = 64;

const LINE: usize = 64;

/// How far ahead several rows prefetch their weights, which they read too slowly for the processor
/// to see a stream. A single row is quicker without.
const PREFETCH_BYTES: usize = 512;

/// The panels that a single row multiplies at once. With more, their words would be spilled.
const ONE_ROW_PANELS: usize = 2;

arguments! {
    /// Distances are bytes.
    BlockArguments {
        /// The first row's first block of activations.
        a,
        /// From there to the row's next block if they are quantized, and else to the next row. The
        /// other distance is a block's size.
        a_stride,
        /// From 1 to [`MAX_ROWS`].
        rows,
        /// The first panel.
        b,
        /// The blocks of 32 of each panel.
        blocks,
        panel_stride,
        /// The results: for each row, the columns of one panel after another.
        c,
        c_stride,
    }
}

pub struct BlockTile {
    pub format: Format,
    /// Whether the call may have one row, and whether it may have more.
    pub heights: [bool; 2],
}

/// An item of one panel's block of 32.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Item {
    /// See [`Format::values`].
    Values { step: usize },
    /// See [`Format::factors`].
    Factors { part: usize },
    /// One weight, as a float.
    Weight { position: usize },
}

/// Gives an item of the block of one of the panels at hand.
type Weights<'a> = dyn Fn(&Lanes, usize, Item) -> Vec<Var> + 'a;

impl Routine for BlockTile {
    type Arguments = BlockArguments;

    fn name(&self) -> String {
        let dot = self.format.dot.map_or("float".to_owned(), |dot| format!("{dot:?}"));
        format!("blocks_{}_{dot}", self.format.encoding).to_lowercase()
    }

    fn variants(&self) -> u32 {
        u32::from(self.heights[0]) | u32::from(self.heights[1]) << 1
    }

    fn emit(&self, e: &mut Emitter, at: BlockArguments, heights: u32) {
        let tile = Tile { format: self.format, at };
        let one_row = match heights {
            3 => e.b.compare_to(CompareOp::Eq, at.rows, 1),
            _ => e.b.constant(Lane::Mask.by(1), u64::from(heights & 1)),
        };
        e.branch(one_row, |e, one_row| if one_row { tile.one_row(e) } else { tile.many_rows(e) });
    }
}

struct Tile {
    format: Format,
    at: BlockArguments,
}

impl Tile {
    fn one_row(&self, e: &mut Emitter) {
        let (format, zero) = (self.format, e.b.int(0));
        let together = ONE_ROW_PANELS;
        let zeros = vec![e.b.constant(Lane::F32.by(format.width), 0); PANELS];
        let sums = e.for_loop(zero..self.at.blocks, 1, zeros, |e, block, mut sums| {
            let row = self.activations(e, block);
            for (sums, first) in sums.chunks_mut(together).zip((0..).step_by(together)) {
                let panels = (first..first + together).map(|panel| e.b.int(panel as i64));
                let panels = Vec::from_iter(panels);
                let blocks = Vec::from_iter(panels.iter().map(|&it| self.block(e, it, block, 0)));
                let l = e.lanes(format.width);
                let factors = Vec::from_iter(blocks.iter().map(|&it| self.float_factors(&l, it)));
                let weights =
                    |l: &Lanes, at: usize, item| self.decode(l, blocks[at], &factors[at], item);
                self.multiply(&l, &[row], together, &weights, &mut |_, _, panel, add| {
                    sums[panel] = add(sums[panel]);
                });
            }
            sums
        });
        for (offset, sum) in (0..).step_by(4 * format.width).zip(sums) {
            e.b.store(Access::at(self.at.c, offset), sum);
        }
    }

    fn many_rows(&self, e: &mut Emitter) {
        let (Self { format, at }, [zero, panels]) =
            (self, [0, PANELS as i64].map(|it| e.b.int(it)));
        let (ty, vector) = (Lane::F32.by(format.width), 4 * format.width);
        let ((height, together), items) = (self.shape(e.target.registers), self.items());
        // The vectors of a panel's items, and where each item starts among them.
        let size: usize = items.iter().map(|(_, vectors)| vectors).sum();
        let place = |panel: usize, item| {
            let earlier = items.iter().take_while(|own| own.0 != item);
            panel * size + earlier.map(|(_, vectors)| vectors).sum::<usize>()
        };
        // Aligned by hand, since a vector that straddles two lines is slow to read back.
        let slot = e.b.slot((together * size + PANELS * MAX_ROWS + 1) * vector);
        let slot = e.b.plus(slot, vector as i64 - 1);
        let decoded = e.b.immediate(BinaryOp::And, slot, -(vector as i64));
        let (sums, sum_stride) =
            (e.b.plus(decoded, (together * size * vector) as i64), PANELS * vector);
        let (end, nothing) = (e.b.step(sums, at.rows, sum_stride as i64), e.b.constant(ty, 0));
        e.for_loop(sums..end, vector, (), |e, sum, ()| e.b.store(Access::at(sum, 0), nothing));
        let row_stride = format.dot.map_or(at.a_stride, |_| e.b.int(activations::BYTES as i64));
        let weights = |l: &Lanes, panel: usize, item| {
            let vectors = items.iter().find(|own| own.0 == item).map_or(0, |own| own.1);
            let places = (place(panel, item)..).take(vectors);
            places.map(|place| l.read(Read::Words, decoded, place * vector)).collect()
        };

        e.for_loop(zero..at.blocks, 1, (), |e, block, ()| {
            let first_row = self.activations(e, block);
            e.for_loop(zero..panels, together, (), |e, first, ()| {
                let count = e.b.int(together as i64);
                e.for_loop(zero..count, 1, (), |e, own, ()| {
                    let (panel, to) =
                        (e.b.add(first, own), e.b.step(decoded, own, (size * vector) as i64));
                    let (block, l) =
                        (self.block(e, panel, block, PREFETCH_BYTES), e.lanes(format.width));
                    let factors = self.float_factors(&l, block);
                    for &(item, _) in &items {
                        for (value, place) in
                            self.decode(&l, block, &factors, item).into_iter().zip(place(0, item)..)
                        {
                            l.write(to, place * vector, value);
                        }
                    }
                });
                let start = e.b.step(sums, first, vector as i64);
                [height, 1].into_iter().take(height).fold(
                    (start, first_row),
                    |(start, row), height| {
                        let last = e.b.plus(end, -(((height - 1) * sum_stride) as i64));
                        e.for_loop(
                            start..last,
                            height * sum_stride,
                            (start, row),
                            |e, sums, (_, row)| {
                                let mut rows = vec![row];
                                (0..height).for_each(|at| rows.push(e.b.add(rows[at], row_stride)));
                                let l = e.lanes(format.width);
                                self.multiply(
                                    &l,
                                    &rows[..height],
                                    together,
                                    &weights,
                                    &mut |l, row, panel, add| {
                                        let offset = row * sum_stride + panel * vector;
                                        l.write(
                                            sums,
                                            offset,
                                            add(l.read(Read::Words, sums, offset)),
                                        );
                                    },
                                );
                                (e.b.plus(sums, (height * sum_stride) as i64), rows[height])
                            },
                        )
                    },
                );
            });
        });
        e.for_loop(sums..end, sum_stride, at.c, |e, sums, to| {
            let l = e.lanes(format.width);
            (0..sum_stride)
                .step_by(vector)
                .for_each(|at| l.write(to, at, l.read(Read::Words, sums, at)));
            e.b.add(to, at.c_stride)
        });
    }

    /// The rows and the panels that are multiplied at once.
    fn shape(&self, registers: usize) -> (usize, usize) {
        let (format, planes) = (self.format, if self.format.is_split() { 2 } else { 1 });
        let together = registers / 8 / planes;
        // A weight for each, an activation and a product need registers too.
        let spare = registers - together * planes - 2;
        let each = planes + usize::from(self.run() < STEPS / format.parts());
        ((spare / (together * each)).min(4), together)
    }

    /// The steps whose products an accumulator holds before it is widened.
    fn run(&self) -> usize {
        match self.format.dot {
            // 8 * 2 * 15 * 127 is below 2^15.
            Some(Dot::U8I8Halves) if !self.format.is_split() => 128 >> self.format.value_bits(),
            _ => STEPS,
        }
        .min(STEPS / self.format.parts())
    }

    /// The items that a block is decoded to, with the vectors of each.
    fn items(&self) -> Vec<(Item, usize)> {
        let format = self.format;
        if format.dot.is_none() {
            return (0..ACTIVATION_BLOCK).map(|position| (Item::Weight { position }, 1)).collect();
        }
        let [values, factors] =
            [format.is_split(), format.has_minimum()].map(|more| 1 + usize::from(more));
        let values = (0..STEPS).map(|step| (Item::Values { step }, values));
        values.chain((0..format.parts()).map(|part| (Item::Factors { part }, factors))).collect()
    }

    /// The first row's activations for a block.
    fn activations(&self, e: &mut Emitter, block: Var) -> Var {
        let stride =
            self.format.dot.map_or(e.b.int(4 * ACTIVATION_BLOCK as i64), |_| self.at.a_stride);
        let distance = e.b.mul(block, stride);
        e.b.add(self.at.a, distance)
    }

    /// Finds a block of a panel, and prefetches as much from so many bytes `ahead`.
    fn block(&self, e: &mut Emitter, panel: Var, block: Var, ahead: usize) -> Block {
        let (format, b) = (self.format, &mut e.b);
        let unit = b.immediate(BinaryOp::Shr, block, format.blocks().ilog2().into());
        let index = match format.blocks() {
            1 => b.int(0),
            blocks => b.immediate(BinaryOp::And, block, blocks as i64 - 1),
        };
        let (plane, distance) =
            (b.mul(panel, self.at.panel_stride), b.times(unit, format.unit_bytes() as i64));
        let first = b.add(self.at.b, plane);
        let unit = b.add(first, distance);
        if ahead > 0 {
            let share = format.unit_bytes() / format.blocks();
            let start = b.step(unit, index, share as i64);
            for offset in (ahead..ahead + share).step_by(LINE) {
                let line = b.plus(start, offset as i64);
                b.prefetch(line);
            }
        }
        let multipliers = b.step(unit, index, (format.parts() * format.width) as i64);
        Block { unit, multipliers, codes: b.step(unit, index, format.block_bytes() as i64) }
    }

    /// The factors of each part, if weights become floats.
    fn float_factors(&self, l: &Lanes, block: Block) -> Vec<Vec<Var>> {
        let parts = if self.format.dot.is_none() { self.format.parts() } else { 0 };
        (0..parts).map(|part| self.format.factors(l, block, part)).collect()
    }

    fn decode(&self, l: &Lanes, block: Block, float_factors: &[Vec<Var>], item: Item) -> Vec<Var> {
        let format = self.format;
        match item {
            Item::Values { step } => format.values(l, block, step),
            Item::Factors { part } => format.factors(l, block, part),
            Item::Weight { position } => {
                let bytes = format.values(l, block, position / 4)[0];
                let value =
                    l.to_float(l.and(l.shift_right(bytes, position as u32 % 4 * 8), l.bits(255)));
                vec![match float_factors[position * format.parts() / ACTIVATION_BLOCK][..] {
                    [scale, minimum] => l.mul_add(value, scale, minimum),
                    ref only => l.mul(value, only[0]),
                }]
            }
        }
    }

    /// Multiplies one block of `rows` by that of so many `panels`. `update` gets each row and
    /// panel, with what to do to its accumulator.
    fn multiply(
        &self,
        l: &Lanes,
        rows: &[Var],
        panels: usize,
        weights: &Weights,
        update: &mut Update,
    ) {
        let Some(dot) = self.format.dot else {
            return multiply_floats(l, rows, panels, weights, update);
        };
        let (parts, zero) = (self.format.parts(), l.bits(0));
        for part in 0..parts {
            let mut wholes = vec![vec![zero; panels]; rows.len()];
            for first in (part * STEPS / parts..(part + 1) * STEPS / parts).step_by(self.run()) {
                let mut sums = vec![vec![[zero; 2]; panels]; rows.len()];
                for step in first..first + self.run() {
                    let values = |panel| weights(l, panel, Item::Values { step });
                    // One row uses each at once, which leaves more registers.
                    let shared = (rows.len() > 1).then(|| Vec::from_iter((0..panels).map(values)));
                    for (&row, sums) in rows.iter().zip(&mut sums) {
                        let bytes = l.read(Read::Broadcast, row, 4 * step);
                        for (panel, sums) in sums.iter_mut().enumerate() {
                            let own = shared
                                .as_ref()
                                .map_or_else(|| values(panel), |all| all[panel].clone());
                            sums.iter_mut()
                                .zip(own)
                                .for_each(|(sum, it)| *sum = l.dot(dot, *sum, it, bytes));
                        }
                    }
                }
                for (whole, &[low, high]) in wholes.iter_mut().flatten().zip(sums.iter().flatten())
                {
                    *whole = match dot {
                        Dot::U8I8Halves => l.dot(Dot::I16, *whole, low, l.bits(0x0001_0001)),
                        _ => low,
                    };
                    if self.format.is_split() {
                        *whole = l.dot(Dot::I16, *whole, high, l.bits(0x0010_0010));
                    }
                }
            }
            let total = if parts == 1 { activations::SUM } else { activations::HALF_SUMS[part] };
            let factors =
                Vec::from_iter((0..panels).map(|it| weights(l, it, Item::Factors { part })));
            for (at, (&row, wholes)) in rows.iter().zip(wholes).enumerate() {
                let [scale, total] =
                    [activations::SCALE, total].map(|it| l.read(Read::Broadcast, row, it));
                for (panel, (whole, factors)) in wholes.into_iter().zip(&factors).enumerate() {
                    update(l, at, panel, &|sum| {
                        let sum =
                            factors.get(1).map_or(sum, |&minimum| l.mul_add(minimum, total, sum));
                        l.mul_add(l.to_float(whole), l.mul(factors[0], scale), sum)
                    });
                }
            }
        }
    }
}

type Update<'a> = dyn FnMut(&Lanes, usize, usize, &dyn Fn(Var) -> Var) + 'a;

fn multiply_floats(l: &Lanes, rows: &[Var], panels: usize, weights: &Weights, update: &mut Update) {
    let mut sums = vec![vec![l.bits(0); panels]; rows.len()];
    for position in 0..ACTIVATION_BLOCK {
        let each =
            Vec::from_iter((0..panels).map(|it| weights(l, it, Item::Weight { position })[0]));
        for (&row, sums) in rows.iter().zip(&mut sums) {
            let a = l.read(Read::Broadcast, row, 4 * position);
            sums.iter_mut().zip(&each).for_each(|(sum, &weight)| *sum = l.mul_add(a, weight, *sum));
        }
    }
    for (row, sums) in sums.into_iter().enumerate() {
        for (panel, own) in sums.into_iter().enumerate() {
            update(l, row, panel, &|sum| l.add(sum, own));
        }
    }
}
