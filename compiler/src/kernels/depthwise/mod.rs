//! Depthwise convolution, and convolution in groups too small to fill a vector.
//!
//! ```text
//! parallel for (image, row, some pixels):
//!     for group of channels:
//!         the tile for all pixels whose taps lie inside the input, and for each at an edge alone
//!     epilogue
//! ```

mod matching;
mod microkernel;
mod sliding;

use tensorkiln_ir::graph::{Conv, Extension, Resolve, Window, apply};
use tensorkiln_ir::kernel::{CompareOp, Lane, Var};
use tensorkiln_ir::{Array, DType, Dim, Index, Op, Result, TensorType};

pub use self::matching::convolve;
use self::microkernel::{DepthwiseArguments, DepthwiseTile, PIXELS};
use self::sliding::{SLIDING_PIXELS, SlidingTile};
use crate::emit::{ControlFlow, KernelEmitter, Range};
use crate::fused::{Kind, Operands, Operator, Parts, WithEpilogue};
use crate::kernels::convolution::{Stencil, reference};
use crate::stage::index::estimate;
use crate::vectorize::cost::Work;
use crate::vectorize::run_epilogue;

/// The accumulators of one task, which should stay in level 1 cache until the epilogue.
const BLOCK_ACCUMULATORS: f64 = 4096.0;

/// Channels go in groups whose weights and window of the input are about this many values, so
/// that the next pixels find them in level 1 cache.
const REUSED_VALUES: f64 = 6144.0;

/// Each small group of channels of `[n, height, width, c]` convolved to as many, with its own of the
/// weights `[rows, columns, member of the group, c]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct DepthwiseConv(Conv);

impl Extension for DepthwiseConv {
    fn describe(&self) -> String {
        format!("depthwise {}", self.0)
    }

    fn evaluate(&self, operands: &[&Array], _: &TensorType, resolve: Resolve) -> Result<Array> {
        let filter = apply(&Op::Permute(vec![3, 2, 0, 1]), &[operands[1]])?;
        reference(&self.0, operands[0], &filter, resolve)
    }
}

impl Operator for DepthwiseConv {
    fn kernel(&self, operands: &mut dyn Operands, _: &[Index]) -> WithEpilogue {
        Stencil::of(&self.0, operands, Depthwise)
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Depthwise(pub Stencil);

impl Kind for Depthwise {
    fn describe(&self) -> String {
        format!("  depthwise\n{}", self.0.epilogue)
    }

    fn name(&self) -> &'static str {
        "depthwise"
    }

    fn parts(&self) -> Parts<'_> {
        self.0.parts()
    }

    fn cost(&self) -> Work {
        self.0.cost()
    }

    fn lower(&self, e: &mut KernelEmitter) -> Dim {
        let ([image, y, ..], rows) = (self.0.axes(), DepthwiseRows::new(e, &self.0));
        e.tasks(&[image.clone(), y.clone(), rows.block.clone()], |e, _| rows.convolve(e))
    }
}

/// How the kernel goes through a row of its output.
pub struct DepthwiseRows<'a> {
    stencil: &'a Stencil,
    /// Counts the parts of a row.
    pub block: Index,
    pixels: Range,
    accumulators: Var,
}

impl<'a> DepthwiseRows<'a> {
    pub fn new(e: &mut KernelEmitter, stencil: &'a Stencil) -> Self {
        let (x, channels) = (stencil.axes()[2], &stencil.input_shape[2]);
        let size = ((BLOCK_ACCUMULATORS / estimate(channels)) as usize).max(2 * SLIDING_PIXELS);
        // Parts of equal length, so that none is too short for the sliding tile.
        let size =
            x.extent.ceil_div(x.extent.ceil_div(size).maximum(1)).round_up(PIXELS).maximum(1);
        let block = e.fresh(x.extent.ceil_div(&size));
        let accumulators = e.reserve(x.extent.minimum(&size) * channels * 4);
        Self { stencil, pixels: Range::block(x, &block, size), block, accumulators }
    }

    /// The part that `block` and the variables of the image and the row are at, with its epilogue.
    pub fn convolve(&self, e: &mut KernelEmitter) {
        let Self { stencil, pixels, accumulators, .. } = self;
        let Stencil { conv, input_shape: [height, width, channels], epilogue, members, .. } =
            stencil;
        let ([image, y, x, c], [down, along]) =
            (stencil.axes(), [0, 1].map(|axis| &conv.windows[axis]));
        let (pixel, tap, before) = (channels * 4, channels * (4 * members), &conv.padding[1].0);
        let reach = estimate(&down.taps)
            * ((1 + members) as f64 * estimate(&along.taps) + (PIXELS * along.stride) as f64);
        let step = 4 * e.target.lanes;
        let most = ((REUSED_VALUES / reach) as usize).max(64).next_multiple_of(step);
        let each = channels.ceil_div(channels.ceil_div(most).maximum(1)).round_up(step).maximum(1);
        let group = e.fresh(channels.ceil_div(&each));
        let (first_row, row, rows) = taps_inside(down, &conv.padding[0].0, height, y);
        let (first_column, column, columns) = taps_inside(along, before, width, x);
        let (start, end) = (e.dim(&pixels.start), e.dim(&pixels.start + &pixels.length));
        let inside_end = e.dim(along.positions(&(width + before)));
        let (inside_end, yes) = (e.b.min(inside_end, end), e.b.constant(Lane::Mask.by(1), 1));
        let is_long = *members == 1 && !along.positions(width).is_at_most(SLIDING_PIXELS - 1);
        let sliding = SlidingTile::for_window(along).filter(|_| is_long);

        e.each(&Range::whole(&group), |e| {
            let part = Range::block(c, &group, &each);
            let [input, weights, output] =
                [e.start(stencil.input), e.start(stencil.weights), *accumulators]
                    .map(|start| e.at(start, &part.start * 4));
            e.while_loop(yes, start, |e, first| {
                e.sizes.bind(x, first);
                let (skipped, inside, one) =
                    (e.dim(&first_column), e.b.sub(inside_end, first), e.b.int(1));
                let (whole, inside) =
                    (e.b.compare_to(CompareOp::Eq, skipped, 0), e.b.max(inside, one));
                let count = e.b.select(whole, inside, one);
                let arguments = DepthwiseArguments {
                    input: e.at(input, ((height * image + &row) * width + column) * &pixel),
                    pixels: count,
                    pixel_step: e.dim(&pixel * along.stride),
                    rows: e.dim(&rows),
                    row_step: e.dim(&pixel * width * down.dilation),
                    columns: e.dim(columns),
                    column_step: e.dim(&pixel * along.dilation),
                    weights: e.at(weights, (&first_row * &along.taps + first_column) * &tap),
                    weight_row_step: e.dim(&tap * &along.taps),
                    channels: e.dim(&part.length),
                    pixel_bytes: e.dim(&pixel),
                    output: e.at(output, pixels.position() * &pixel),
                };
                let few = sliding
                    .map_or(yes, |_| e.b.compare_to(CompareOp::Lt, count, SLIDING_PIXELS as i64));
                e.branch(few, |e, few| match sliding.filter(|_| !few) {
                    Some(sliding) => e.call(sliding, arguments),
                    None => e.call(DepthwiseTile { members: *members }, arguments),
                });
                let next = e.b.add(first, count);
                (e.b.compare(CompareOp::Lt, next, end), next)
            });
        });
        let ranges = [pixels.clone(), Range::whole(c)];
        run_epilogue(
            e,
            epilogue,
            (*accumulators, DType::F32),
            &ranges,
            std::slice::from_ref(channels),
        );
    }
}

/// For the window at `position`: its first tap inside an axis of `size`, the element that this tap
/// reads, and the number of taps inside.
fn taps_inside(window: &Window, before: &Dim, size: &Dim, position: &Index) -> (Dim, Dim, Dim) {
    let origin = Dim::from(position) * window.stride - before;
    let first = (-&origin).maximum(0).ceil_div(window.dilation);
    let end = (size - &origin).ceil_div(window.dilation).minimum(&window.taps);
    (first.clone(), origin + &first * window.dilation, (end - first).maximum(0))
}
