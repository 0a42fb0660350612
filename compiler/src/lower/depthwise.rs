//! Depthwise convolution: its kernel, and its tile as kernel IR.
//!
//! A task is part of one row of the output. Pixels whose taps all lie inside the input go to the
//! tile together; each one at an edge goes alone, with just the taps that it has.

use tensorkiln_ir::graph::Window;
use tensorkiln_ir::kernel::{Access, BinaryOp, Builder, CompareOp, Function, Lane, Type, Var};
use tensorkiln_ir::{DType, Dim, Target};

use super::emitter::{Emitter, Range, Routine, fields, load_fields};
use crate::fuse::index::estimate;
use crate::fuse::kernel::Stencil;
use crate::microkernel::Lanes;
use crate::microkernel::depthwise::{Arguments, PIXELS};

/// The sums of one task, which should stay in level 1 cache until the epilogue.
const BLOCK_SUMS: f64 = 4096.0;

/// Channels go in groups whose weights and window of the input are about this many values, so
/// that the next pixels find them in level 1 cache.
const REUSED_VALUES: f64 = 6144.0;

/// For the window at `position`: its first tap inside an axis of `size`, the element that this tap
/// reads, and the number of taps inside.
fn taps_inside(window: &Window, before: &Dim, size: &Dim, position: &Dim) -> (Dim, Dim, Dim) {
    let origin = position * window.stride - before;
    let first = (-&origin).maximum(0).ceil_div(window.dilation);
    let end = (size - &origin).ceil_div(window.dilation).minimum(&window.taps);
    (first.clone(), origin + &first * window.dilation, (end - first).maximum(0))
}

impl Emitter<'_> {
    pub fn depthwise(&mut self, stencil: &Stencil) -> Dim {
        let Stencil { conv, input_shape: [height, width, channels], epilogue, .. } = stencil;
        let ([image, y, x, c], [down, along]) = (&epilogue.indices[..], &conv.windows[..]) else {
            unreachable!("a stencil has two spatial axes");
        };
        let size = ((BLOCK_SUMS / estimate(channels)) as usize).max(16).next_multiple_of(PIXELS);
        let (block, pixel) = (self.fresh(x.extent.ceil_div(size)), channels * 4);
        let sums = self.reserve(x.extent.minimum(size) * &pixel);
        let members = stencil.members;
        let tap = &pixel * members;
        let reach = estimate(&down.taps)
            * ((1 + members) as f64 * estimate(&along.taps) + (PIXELS * along.stride) as f64);
        let step = 4 * self.target.lanes;
        let most = ((REUSED_VALUES / reach) as usize).max(64).next_multiple_of(step);
        let each = channels.ceil_div(channels.ceil_div(most).maximum(1)).round_up(step).maximum(1);
        let group = self.fresh(channels.ceil_div(&each));
        let [input, weights] =
            [stencil.input, stencil.weights].map(|memory| self.memories[&memory].0);
        self.tasks(&[image.clone(), y.clone(), block.clone()], |e, _| {
            let (pixels, before) = (Range::block(x, &block, size), &conv.padding[1].0);
            let (first_row, row, rows) =
                taps_inside(down, &conv.padding[0].0, height, &Dim::from(y));
            let (start, end) = (e.dim(&pixels.start), e.dim(&pixels.start + &pixels.length));
            let inside_end = e.dim(along.positions(&(width + before)));
            let (inside_end, yes) = (e.b.min(inside_end, end), e.b.constant(Lane::Mask.by(1), 1));

            e.each(&Range::whole(&group), |e| {
                let part = Range::block(c, &group, &each);
                let [input, weights, sums] =
                    [input, weights, sums].map(|at| e.at(at, &part.start * 4));
                let (open, state) = e.b.open_while(&[yes, start]);
                e.sizes.bind(x, state[1]);
                let (first_column, column, columns) =
                    taps_inside(along, before, width, &Dim::from(x));
                let (skipped, inside, one) =
                    (e.dim(&first_column), e.b.sub(inside_end, state[1]), e.b.int(1));
                let (whole, inside) =
                    (e.b.compare_to(CompareOp::Eq, skipped, 0), e.b.max(inside, one));
                let count = e.b.select(whole, inside, one);
                let arguments = fields!(Arguments {
                    input: e
                        .at(input, ((Dim::from(image) * height + &row) * width + column) * &pixel),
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
                    output: e.at(sums, pixels.position() * &pixel),
                });
                e.call(Routine::Depthwise(members), &arguments);
                let next = e.b.add(state[1], count);
                let more = e.b.compare(CompareOp::Lt, next, end);
                e.b.end(open, &[more, next]);
            });
            e.epilogue(
                epilogue,
                (sums, DType::F32),
                &[pixels, Range::whole(c)],
                std::slice::from_ref(channels),
            );
        })
    }
}

/// The tile. `microkernel::depthwise` describes its arguments.
pub fn generate(name: &str, target: &Target, members: usize) -> Function {
    let (mut builder, [arguments]) = Builder::new(name, [Type::I64]);
    let f = &mut builder;
    load_fields!(
        f,
        arguments,
        Arguments {
            input,
            pixels,
            pixel_step,
            rows,
            row_step,
            columns,
            column_step,
            weights,
            weight_row_step,
            channels,
            pixel_bytes,
            output
        }
    );
    let zero = f.int(0);
    // `count` pixels by `lanes` channels, of which only the first `used` may exist.
    let block = |f: &mut Builder,
                 (pixel, count): (Var, usize),
                 (channel, lanes): (Var, usize),
                 used: Option<Var>| {
        let ty = Lane::F32.by(lanes);
        let place = |f: &mut Builder, base: Var, step: Var, times: usize| {
            let distance = f.times(step, times as i64);
            Access { count: used, ..Access::at(f.add(base, distance), 0) }
        };
        let corner = |f: &mut Builder, base: Var, step: Var| {
            let distance = f.mul(pixel, step);
            let start = f.add(base, distance);
            f.step(start, channel, 4)
        };
        let mut state = vec![corner(f, input, pixel_step), f.step(weights, channel, 4)];
        state.resize(2 + count, f.constant(ty, 0));
        let (each_row, _, row) = f.open_for(zero, rows, 1, &state);
        let (each_tap, _, mut tap) = f.open_for(zero, columns, 1, &row);
        let values: Vec<Var> = (0..count)
            .map(|offset| {
                let from = place(f, tap[0], pixel_step, offset);
                f.load(ty, from)
            })
            .collect();
        for member in 0..members {
            let weight = f.load(ty, Access { count: used, ..Access::at(tap[1], 0) });
            for (sum, &value) in tap[2..].iter_mut().zip(&values) {
                let picks = (0..lanes).map(|lane| lane / members * members + member);
                let value = if members == 1 { value } else { f.shuffle(value, value, picks) };
                *sum = Lanes::new(f, target, lanes).mul_add(value, weight, *sum);
            }
            tap[1] = f.add(tap[1], pixel_bytes);
        }
        tap[0] = f.add(tap[0], column_step);
        let mut next = f.end(each_tap, &tap);
        (next[0], next[1]) = (f.add(row[0], row_step), f.add(row[1], weight_row_step));
        let (sums, first) = (f.end(each_row, &next), corner(f, output, pixel_bytes));
        for (offset, &sum) in sums[2..].iter().enumerate() {
            let to = place(f, first, pixel_bytes, offset);
            f.store(to, sum);
        }
    };
    let round_down = |f: &mut Builder, value: Var, step: usize| {
        f.immediate(BinaryOp::And, value, -(step as i64))
    };
    let (grouped, fewest) = (round_down(f, pixels, PIXELS), target.lanes.max(members));
    for (start, end, count, vectors) in [(zero, grouped, PIXELS, 2), (grouped, pixels, 1, 4)] {
        f.each(start, end, count as i64, |f, pixel| {
            let mut done = zero;
            for lanes in [vectors * target.lanes, fewest] {
                let end = round_down(f, channels, lanes);
                f.each(done, end, lanes as i64, |f, channel| {
                    block(f, (pixel, count), (channel, lanes), None)
                });
                done = end;
            }
            let (some, left) = (f.compare(CompareOp::Lt, done, channels), f.sub(channels, done));
            f.when(some, |f| block(f, (pixel, count), (done, fewest), Some(left)));
        });
    }
    builder.finish(None)
}
