//! Keeps an outlier from spoiling the outputs of a Winograd tile whose windows do not hold it.
//!
//! The transforms mix all pixels of a tile, so each output's error follows the largest of them, and
//! one NaN reaches all. Where that pixel dwarfs some output's own window, the kernel convolves
//! directly. It gets the filter's taps back from the transformed weights, so none are kept twice.
//!
//! Both steps are routines, which a module compiles once for all of its convolutions.

use tensorkiln_ir::Dim;
use tensorkiln_ir::kernel::{Access, CompareOp, Lane, Type, Var};

use super::transforms::Transforms;
use crate::emit::{ControlFlow, Emitter, KernelEmitter, Range, Routine, arguments};
use crate::kernels::convolution::Stencil;

/// A tile's largest value may be 32 times that of a window. This is the distance of their bits.
const WIDEST_RANGE: i64 = 5 << 23;

/// The bits of 2^100. Above it the transforms may overflow, and infinity and NaN are above it.
const LARGEST: i64 = (127 + 100) << 23;

/// The most transformed positions that make up one tap.
const TERMS: usize = 4;

/// A term of a tap is the `i64` number of a position in its panel, and then an `f32` factor.
const TERM_BYTES: usize = 16;

arguments! {
    OutlierArguments {
        /// A channels-last `f32` image.
        start,
        height,
        width,
        channels,
        /// The tile's first row and column, which are negative in the padding.
        top,
        left,
        /// An `i32` that is set to 1 if the tile has an outlier, and otherwise left alone.
        found,
    }
}

/// Sets the `i32` at `found` to whether any of `tiles` has an outlier. `place` is a tile's image, row
/// and column.
pub fn find_outliers(
    e: &mut KernelEmitter,
    stencil: &Stencil,
    side: usize,
    (tiles, place): (&Range, &[Dim]),
    found: Var,
) {
    let ([height, width, channels], zero) = (&stencil.input_shape, e.b.constant(Type::I32, 0));
    e.b.store(Access::at(found, 0), zero);
    e.each(tiles, |e| {
        let corner = |axis: usize| &place[axis + 1] * side - &stencil.conv.padding[axis].0;
        let arguments = OutlierArguments {
            start: e.address(&stencil.input.at(&place[0] * height * width * channels)),
            height: e.dim(height),
            width: e.dim(width),
            channels: e.dim(channels),
            top: e.dim(corner(0)),
            left: e.dim(corner(1)),
            found,
        };
        e.call(TestTile { side }, arguments);
    });
}

struct TestTile {
    side: usize,
}

impl Routine for TestTile {
    type Arguments = OutlierArguments;

    fn name(&self) -> String {
        format!("winograd_outliers_{}", self.side)
    }

    fn emit(&self, e: &mut Emitter, at: OutlierArguments, _: u32) {
        let largest = largest_bits(e, &at, [at.top, at.left], self.side + 2);
        // Each window holds the whole of one 2x2 square of the tile's inner pixels.
        let (square, across) = (e.fresh(self.side * self.side / 4), self.side / 2);
        let least = e.fold(&Range::whole(&square), 1, largest, |e, least| {
            let square = Dim::from(&square);
            let corner = [(at.top, square.floor_div(across)), (at.left, square.modulo(across))]
                .map(|(first, step)| e.at(first, step * 2 + 1));
            let own = largest_bits(e, &at, corner, 2);
            e.b.min(least, own)
        });
        let range = e.b.sub(largest, least);
        let [wide, huge] = [(range, WIDEST_RANGE), (largest, LARGEST)].map(|(bits, limit)| {
            let limit = e.b.constant(Type::I32, limit as _);
            e.b.compare(CompareOp::Lt, limit, bits)
        });
        let (either, one) = (e.b.or(wide, huge), e.b.constant(Type::I32, 1));
        e.when(either, |e| e.b.store(Access::at(at.found, 0), one));
    }
}

/// The bits of the largest magnitude in a square of pixels. One that lies in the padding is moved to
/// the image's edge, which is inside any window that holds it and reads the image.
fn largest_bits(e: &mut Emitter, image: &OutlierArguments, corner: [Var; 2], side: usize) -> Var {
    let [(top, rows), (left, columns)] =
        [(corner[0], image.height), (corner[1], image.width)].map(|(at, size)| {
            let (zero, one) = (e.b.int(0), e.b.int(1));
            let (last, past) = (e.b.plus(size, -1), e.b.plus(at, side as i64));
            let (first, end) = (e.b.min(at, last), e.b.max(past, one));
            let (first, end) = (e.b.max(first, zero), e.b.min(end, size));
            (first, e.b.sub(end, first))
        });
    // A row's pixels are neighbours in memory.
    let (length, pixel) = (e.b.mul(columns, image.channels), e.b.times(image.channels, 4));
    let (stride, above) = (e.b.mul(image.width, pixel), e.b.mul(top, image.width));
    let first = e.b.add(above, left);
    let first = e.b.mul(first, pixel);
    let start = e.b.add(image.start, first);
    e.largest_bits(start, (rows, stride), length)
}

arguments! {
    RecoveryArguments {
        /// From 0 to 8.
        tap,
        /// A panel of transformed weights, with `count` for each position.
        from,
        to,
        count,
    }
}

/// Gets one tap's weights back from those that were transformed for tiles of this side.
pub struct RecoverTap {
    pub side: usize,
}

impl Routine for RecoverTap {
    type Arguments = RecoveryArguments;

    fn name(&self) -> String {
        format!("winograd_tap_{}", self.side)
    }

    fn emit(&self, e: &mut Emitter, at: RecoveryArguments, _: u32) {
        let (table, transforms) =
            (e.b.slot(9 * TERMS * TERM_BYTES), Transforms::for_tile(self.side));
        let all =
            (0..9).flat_map(|tap| transforms.terms_of(tap).chain([(0, 0.0); TERMS]).take(TERMS));
        for (offset, (position, factor)) in (0..).step_by(TERM_BYTES).zip(all) {
            let (position, factor) =
                (e.b.int(position as i64), e.b.number(Lane::F32.by(1), factor.into()));
            e.b.store(Access::at(table, offset), position);
            e.b.store(Access::at(table, offset + 8), factor);
        }
        let own = e.b.step(table, at.tap, (TERMS * TERM_BYTES) as _);
        let terms: [(Var, Var); TERMS] = std::array::from_fn(|term| {
            let position = e.b.load(Type::I64, Access::at(own, (term * TERM_BYTES) as i32));
            let factor = e.b.load(Lane::F32.by(1), Access::at(own, (term * TERM_BYTES) as i32 + 8));
            let first = e.b.mul(position, at.count);
            (e.b.step(at.from, first, 4), factor)
        });
        let weight = e.fresh_below(at.count);
        e.vectors(&Range::whole(&weight), e.target.lanes, None, |e, vector, _| {
            let products = terms.map(|(position, factor)| {
                let from = vector.of(e, position);
                let value = e.b.load(Lane::F32.by(vector.width), from);
                let factor = e.b.splat(factor, vector.width);
                e.b.mul(value, factor)
            });
            let (sum, to) =
                (products.into_iter().reduce(|a, b| e.b.add(a, b))?, vector.of(e, at.to));
            e.b.store(to, sum);
            None
        });
    }
}
