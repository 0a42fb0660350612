//! The block tile: some rows of 8-bit activations by [`PANELS`] panels, over all of `k`.
//!
//! ```text
//! for block in k:
//!     for panel in panels:
//!         weights = decode(panel[block])
//!         for row in rows: accumulators[panel][row] += weights * activations[block][row]
//! ```

use tensorkiln_ir::kernel::{Access, BinaryOp, CompareOp, Lane, Var};

use super::format::{Format, PANELS, activations};
use crate::emit::{ControlFlow, Emitter, Routine, arguments};

/// The most rows of one call. Their accumulators stay on the stack.
pub const MAX_ROWS: usize = 64;

arguments! {
    /// Distances are bytes.
    BlockArguments {
        /// The first row's first block of activations. The other rows' follow without gaps.
        a,
        /// From there to the row's next block.
        block_stride,
        /// From 1 to [`MAX_ROWS`].
        rows,
        /// The first panel.
        b,
        /// The units of each panel.
        units,
        panel_stride,
        /// The results: for each row, the columns of one panel after another.
        c,
        c_stride,
    }
}

/// For panels of `width` columns.
pub struct BlockTile {
    pub format: Format,
    pub width: usize,
}

impl Routine for BlockTile {
    type Arguments = BlockArguments;

    fn name(&self) -> String {
        format!("blocks_{}_{:?}", self.format.encoding, self.format.dot).to_lowercase()
    }

    fn emit(&self, e: &mut Emitter, at: BlockArguments, _: u32) {
        let Self { format, width } = *self;
        let (ty, vector_bytes) = (Lane::F32.by(width), 4 * width as i64);
        let [zero, one, panels] = [0, 1, PANELS as i64].map(|number| e.b.int(number));
        // Aligned by hand, since an accumulator that straddles two lines is slow to read back.
        let slot = e.b.slot((PANELS * MAX_ROWS + 1) * 4 * width);
        let slot = e.b.plus(slot, vector_bytes - 1);
        let accumulators = e.b.immediate(BinaryOp::And, slot, -vector_bytes);
        let accumulator = |e: &mut Emitter, rows: Var, panel: Var, row: Var| {
            let before = e.b.mul(panel, rows);
            let first = e.b.step(accumulators, before, vector_bytes);
            e.b.step(first, row, vector_bytes)
        };
        let block = |e: &mut Emitter, rows: Var, block: Var, panel: Var| {
            let unit = e.b.immediate(BinaryOp::Shr, block, format.blocks().ilog2().into());
            let index = match format.blocks() {
                1 => zero,
                blocks => e.b.immediate(BinaryOp::And, block, blocks as i64 - 1),
            };
            let unit = e.b.step(at.b, unit, format.unit_bytes(width) as i64);
            let plane = e.b.mul(panel, at.panel_stride);
            let unit = e.b.add(unit, plane);
            let small = e.b.step(unit, index, 2 * width as i64);
            let words = e.b.step(unit, index, format.block_bytes(width) as i64);
            let small = e.b.plus(small, format.small_scales(width) as i64);
            let words = e.b.plus(words, format.words(width) as i64);
            let weights = format.decode(&e.lanes(width), width, [unit, small, words]);
            let add = |e: &mut Emitter, sum: Var, a: Var| {
                let before = e.b.load(ty, Access::at(sum, 0));
                let after = format.accumulate(&e.lanes(width), &weights, a, before);
                e.b.store(Access::at(sum, 0), after);
                e.b.plus(a, activations::BYTES as i64)
            };
            let (start, distance) =
                (accumulator(e, rows, panel, zero), e.b.mul(block, at.block_stride));
            let first = e.b.add(at.a, distance);
            if rows == one {
                add(e, start, first);
            } else {
                let end = accumulator(e, rows, panel, rows);
                e.for_loop(start..end, 4 * width, first, add);
            }
        };

        let (end, nothing) = (accumulator(e, at.rows, panels, zero), e.b.constant(ty, 0));
        e.b.each(accumulators, end, vector_bytes, |b, sum| b.store(Access::at(sum, 0), nothing));
        // Without a loop over rows, each decoded step is used at once and none is spilled.
        let one_row = e.b.compare(CompareOp::Eq, at.rows, one);
        e.branch(one_row, |e, one_row| {
            let (rows, blocks) =
                (if one_row { one } else { at.rows }, e.b.times(at.units, format.blocks() as i64));
            e.for_loop(zero..blocks, 1, (), |e, index, ()| {
                e.for_loop(zero..panels, 1, (), |e, panel, ()| block(e, rows, index, panel))
            });
        });
        e.for_loop(zero..at.rows, 1, (), |e, row, ()| {
            let distance = e.b.mul(row, at.c_stride);
            let to = e.b.add(at.c, distance);
            for panel in 0..PANELS as i64 {
                let number = e.b.int(panel);
                let sum = accumulator(e, at.rows, number, row);
                let total = e.b.load(ty, Access::at(sum, 0));
                e.b.store(Access::at(to, (panel * vector_bytes) as i32), total);
            }
        });
    }
}
