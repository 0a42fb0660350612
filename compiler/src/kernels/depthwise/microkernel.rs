//! The depthwise tile: for some pixels of one row, every channel's own sum over the taps. The caller
//! leaves out the taps that fall on padding, so the input is read where it lies.
//!
//! ```text
//! for pixels, PIXELS at a time and then singly:
//!     for channels, some vectors at a time:
//!         for (row, column, member of the group) in taps:
//!             accumulators[pixel] += shuffle(input[pixel][tap], member) * weights[tap][member]
//! ```

use tensorkiln_ir::kernel::{Access, BinaryOp, CompareOp, Lane, Var};

use crate::emit::{ControlFlow, Emitter, Routine, arguments};

/// The pixels that share each load of a weight.
pub const PIXELS: usize = 4;

arguments! {
    /// Channels are consecutive `f32`, and distances are bytes.
    DepthwiseArguments {
        /// The first pixel's first tap.
        input,
        pixels,
        /// In the input, from one pixel's taps to the next one's.
        pixel_step,
        /// The rows of taps, and their distance in the input.
        rows,
        row_step,
        /// The taps of each row, and their distance in the input.
        columns,
        column_step,
        /// The first tap's weights.
        weights,
        weight_row_step,
        channels,
        /// In the weights from one member or tap to the next, and in the output from pixel to pixel.
        pixel_bytes,
        output,
    }
}

/// For groups of so many channels.
pub struct DepthwiseTile {
    pub members: usize,
}

impl Routine for DepthwiseTile {
    type Arguments = DepthwiseArguments;

    fn name(&self) -> String {
        format!("depthwise_tile_{}", self.members)
    }

    fn emit(&self, e: &mut Emitter, at: DepthwiseArguments, _: u32) {
        let round_down = |e: &mut Emitter, value: Var, step: usize| {
            e.b.immediate(BinaryOp::And, value, -(step as i64))
        };
        let (zero, grouped) = (e.b.int(0), round_down(e, at.pixels, PIXELS));
        let fewest = e.target.lanes.max(self.members);
        for (range, count, vectors) in [(zero..grouped, PIXELS, 2), (grouped..at.pixels, 1, 4)] {
            e.for_loop(range, count, (), |e, pixel, ()| {
                let mut done = zero;
                for lanes in [vectors * e.target.lanes, fewest] {
                    let end = round_down(e, at.channels, lanes);
                    e.for_loop(done..end, lanes, (), |e, channel, ()| {
                        self.block(e, &at, (pixel, count), (channel, lanes), None)
                    });
                    done = end;
                }
                let (some, left) =
                    (e.b.compare(CompareOp::Lt, done, at.channels), e.b.sub(at.channels, done));
                e.when(some, |e| self.block(e, &at, (pixel, count), (done, fewest), Some(left)));
            });
        }
    }
}

impl DepthwiseTile {
    /// `count` pixels by `lanes` channels, of which only the first `used` may exist.
    fn block(
        &self,
        e: &mut Emitter,
        at: &DepthwiseArguments,
        (pixel, count): (Var, usize),
        (channel, lanes): (Var, usize),
        used: Option<Var>,
    ) {
        let (ty, zero, members) = (Lane::F32.by(lanes), e.b.int(0), self.members);
        let place = |e: &mut Emitter, base: Var, step: Var, times: usize| {
            let distance = e.b.times(step, times as i64);
            Access { count: used, ..Access::at(e.b.add(base, distance), 0) }
        };
        let corner = |e: &mut Emitter, base: Var, step: Var| {
            let distance = e.b.mul(pixel, step);
            let start = e.b.add(base, distance);
            e.b.step(start, channel, 4)
        };
        let tap = |e: &mut Emitter,
                   _,
                   (input, mut weights, mut accumulators): (Var, Var, Vec<Var>)| {
            let load = |nth| {
                let from = place(e, input, at.pixel_step, nth);
                e.b.load(ty, from)
            };
            let values: Vec<Var> = (0..count).map(load).collect();
            for member in 0..members {
                let weight = e.b.load(ty, Access { count: used, ..Access::at(weights, 0) });
                for (sum, &value) in accumulators.iter_mut().zip(&values) {
                    let picks = (0..lanes).map(|lane| lane / members * members + member);
                    let value = if members == 1 { value } else { e.b.shuffle(value, value, picks) };
                    *sum = e.lanes(lanes).mul_add(value, weight, *sum);
                }
                weights = e.b.add(weights, at.pixel_bytes);
            }
            (e.b.add(input, at.column_step), weights, accumulators)
        };
        let (input, weights) =
            (corner(e, at.input, at.pixel_step), e.b.step(at.weights, channel, 4));
        let first = (input, weights, vec![e.b.constant(ty, 0); count]);
        let (.., accumulators) =
            e.for_loop(zero..at.rows, 1, first, |e, _, row @ (input, weights, _)| {
                let (.., accumulators) = e.for_loop(zero..at.columns, 1, row, tap);
                (e.b.add(input, at.row_step), e.b.add(weights, at.weight_row_step), accumulators)
            });
        let output = corner(e, at.output, at.pixel_bytes);
        for (nth, sum) in accumulators.into_iter().enumerate() {
            let to = place(e, output, at.pixel_bytes, nth);
            e.b.store(to, sum);
        }
    }
}
