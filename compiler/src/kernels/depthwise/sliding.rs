//! The depthwise tile for long runs of pixels. It keeps a row of weights in registers and loads each
//! input once for all the pixels that read it, where the general tile loads one for each product.
//! The terms are added in the same order.
//!
//! ```text
//! for SLIDING_PIXELS pixels at a time, of which the last may overlap those before:
//!     for vector in channels:
//!         for row in taps:
//!             for input in the row's span:
//!                 for (pixel, tap) that reads it: accumulators[pixel] += input * weights[row][tap]
//! ```

use tensorkiln_ir::graph::Window;
use tensorkiln_ir::kernel::{Access, Lane, Var};

use super::microkernel::DepthwiseArguments;
use crate::emit::{ControlFlow, Emitter, Range, Routine};

/// Enough accumulators to hide the latency of adding to them.
pub const SLIDING_PIXELS: usize = 8;

/// For calls with at least [`SLIDING_PIXELS`] pixels, and all of a row's `taps`.
#[derive(Clone, Copy)]
pub struct SlidingTile {
    taps: usize,
    stride: usize,
}

impl SlidingTile {
    /// The tile for windows that overlap much, and whose weights fit the remaining registers.
    pub fn for_window(window: &Window) -> Option<Self> {
        let taps = window.taps.as_usize().filter(|&taps| taps > 2 * window.stride && taps <= 7)?;
        (window.dilation == 1).then_some(Self { taps, stride: window.stride })
    }
}

impl Routine for SlidingTile {
    type Arguments = DepthwiseArguments;

    fn name(&self) -> String {
        format!("depthwise_sliding_{}_by_{}", self.taps, self.stride)
    }

    fn emit(&self, e: &mut Emitter, at: DepthwiseArguments, _: u32) {
        let (zero, last) = (e.b.int(0), e.b.plus(at.pixels, -(SLIDING_PIXELS as i64)));
        let channel = e.fresh_below(at.channels);
        e.for_loop(zero..at.pixels, SLIDING_PIXELS, (), |e, pixel, ()| {
            let pixel = e.b.min(pixel, last);
            let [input, output] =
                [(at.input, at.pixel_step), (at.output, at.pixel_bytes)].map(|(start, step)| {
                    let distance = e.b.mul(pixel, step);
                    e.b.add(start, distance)
                });
            e.vectors(&Range::whole(&channel), e.target.lanes, None, |e, vector, _| {
                let ty = Lane::F32.by(vector.width);
                // Gives what is at `from`, and moves that on to the next pixel or tap.
                let next = |e: &mut Emitter, from: &mut Var| {
                    let access = Access { count: vector.count, ..Access::at(*from, 0) };
                    *from = e.b.add(*from, at.pixel_bytes);
                    access
                };
                let [input, weights, mut output] =
                    [input, at.weights, output].map(|it| vector.of(e, it).address);
                let first = (input, weights, vec![e.b.constant(ty, 0); SLIDING_PIXELS]);
                let (.., accumulators) = e.for_loop(
                    zero..at.rows,
                    1,
                    first,
                    |e, _, (row, mut weight, mut accumulators)| {
                        let load = |e: &mut Emitter, from: &mut Var| {
                            let access = next(e, from);
                            e.b.load(ty, access)
                        };
                        let (weights, mut input) =
                            (Vec::from_iter((0..self.taps).map(|_| load(e, &mut weight))), row);
                        for position in 0..(SLIDING_PIXELS - 1) * self.stride + self.taps {
                            let value = load(e, &mut input);
                            for (pixel, sum) in accumulators.iter_mut().enumerate() {
                                if let Some(&weight) = position
                                    .checked_sub(pixel * self.stride)
                                    .and_then(|tap| weights.get(tap))
                                {
                                    *sum = e.lanes(ty.lanes).mul_add(value, weight, *sum);
                                }
                            }
                        }
                        (e.b.add(row, at.row_step), weight, accumulators)
                    },
                );
                for sum in accumulators {
                    let to = next(e, &mut output);
                    e.b.store(to, sum);
                }
                None
            });
        });
    }
}
