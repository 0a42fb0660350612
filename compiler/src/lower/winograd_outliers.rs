//! Keeps an outlier from spoiling the outputs of a Winograd tile whose windows do not hold it.
//!
//! The transforms mix all pixels of a tile, so each output's error follows the largest of them, and
//! one NaN reaches all. Where that pixel dwarfs some output's own window, the kernel convolves
//! directly. It gets the filter's taps back from the transformed weights, so none are kept twice.
//!
//! Both steps are routines, which a module compiles once for all of its convolutions.

use tensorkiln_ir::graph::Reduction;
use tensorkiln_ir::kernel::{Access, BinaryOp, Builder, CompareOp, Function, Lane, Type, Var};
use tensorkiln_ir::{DType, Dim, Index, Target};

use super::emitter::{Emitter, Range, Routine, fields, load_fields};
use crate::fuse::kernel::Stencil;
use crate::passes::Transforms;

/// A tile's largest value may be 32 times that of a window. This is the distance of their bits.
const WIDEST_RANGE: i64 = 5 << 23;

/// The bits of 2^100. Above it the transforms may overflow, and infinity and NaN are above it.
const LARGEST: i64 = (127 + 100) << 23;

/// The most transformed positions that make up one tap.
const TERMS: usize = 4;

/// A term of a tap is the `i64` number of a position in its panel, and then an `f32` factor.
const TERM_BYTES: usize = 16;

/// One call of [`Routine::Outliers`].
#[repr(C)]
struct Test {
    /// A channels-last `f32` image.
    start: *const f32,
    height: usize,
    width: usize,
    channels: usize,
    /// The tile's first row and column, which are negative in the padding.
    top: isize,
    left: isize,
    /// Set to 1 if the tile has an outlier, and otherwise left alone.
    found: *mut i32,
}

/// One call of [`Routine::Tap`].
#[repr(C)]
struct Recovery {
    /// From 0 to 8.
    tap: usize,
    /// A panel of transformed weights, with `count` for each position.
    from: *const f32,
    to: *mut f32,
    count: usize,
}

/// The first four fields of a [`Test`].
#[derive(Clone, Copy)]
struct Image {
    start: Var,
    height: Var,
    width: Var,
    channels: Var,
}

impl Emitter<'_> {
    /// Sets the `i32` at `found` to whether any of `tiles` has an outlier.
    /// `place` is a tile's image, row and column.
    pub fn find_outliers(
        &mut self,
        stencil: &Stencil,
        tile: usize,
        (tiles, place): (&Range, &[Dim]),
        found: Var,
    ) {
        let [height, width, channels] = &stencil.input_shape;
        let (input, zero) = (self.memories[&stencil.input].0, self.b.constant(Type::I32, 0));
        self.b.store(Access::at(found, 0), zero);
        self.each(tiles, |e| {
            let corner = |axis: usize| &place[axis + 1] * tile - &stencil.conv.padding[axis].0;
            let arguments = fields!(Test {
                start: e.at(input, &place[0] * height * width * channels * 4),
                height: e.dim(height),
                width: e.dim(width),
                channels: e.dim(channels),
                top: e.dim(corner(0)),
                left: e.dim(corner(1)),
                found: found,
            });
            e.call(Routine::Outliers(tile), &arguments);
        });
    }

    /// Stores the `count` weights of one tap at `to`, from the transformed panel at `from`.
    pub fn recover_tap(&mut self, tile: usize, tap: &Dim, (from, to): (Var, Var), count: Dim) {
        let arguments =
            fields!(Recovery { tap: self.dim(tap), from: from, to: to, count: self.dim(count) });
        self.call(Routine::Tap(tile), &arguments);
    }

    /// The bits of the largest magnitude in a square of pixels. One that lies in the padding is
    /// moved to the image's edge, which is inside any window that holds it and reads the image.
    fn largest_bits(&mut self, image: Image, corner: [Var; 2], side: usize) -> Var {
        let [(top, rows), (left, columns)] = [(corner[0], image.height), (corner[1], image.width)]
            .map(|(at, size)| {
                let (zero, one) = (self.b.int(0), self.b.int(1));
                let (last, past) = (self.b.plus(size, -1), self.b.plus(at, side as i64));
                let (first, end) = (self.b.min(at, last), self.b.max(past, one));
                let (first, end) = (self.b.max(first, zero), self.b.min(end, size));
                (first, self.b.sub(end, first))
            });
        // A row's pixels are neighbours in memory.
        let length = self.b.mul(columns, image.channels);
        let (row, position) = (self.below(rows), self.below(length));
        let zero = self.b.constant(Type::I32, 0);
        let lanes = self.b.splat(zero, self.target.lanes);
        let lanes = self.fold_over(&Range::whole(&row), 1, &[lanes], |e, before| {
            let row = e.at(top, &row);
            let pixel = e.b.mul(row, image.width);
            let pixel = e.b.add(pixel, left);
            let first = e.b.mul(pixel, image.channels);
            let first = e.b.step(image.start, first, 4);
            let (range, start) = (Range::whole(&position), Some((Reduction::Max, zero)));
            let own = e.vectors(&range, 2 * e.target.lanes, DType::I32, start, &|e, so_far| {
                let ((max, so_far), vector) = (so_far?, e.context.vector.clone()?);
                let address = e.at(first, Dim::from(&position) * 4);
                let access = Access { count: vector.count, ..Access::at(address, 0) };
                let bits = e.b.load(Lane::I32.by(vector.width), access);
                let magnitude = e.b.immediate(BinaryOp::And, bits, i32::MAX.into());
                Some((max, e.b.max(so_far, magnitude)))
            });
            let own = own.map(|(max, own)| e.narrow(max, DType::I32, own, e.target.lanes));
            vec![own.map_or(before[0], |own| e.b.max(before[0], own))]
        })[0];
        self.narrow(Reduction::Max, DType::I32, lanes, 1)
    }

    /// A new variable that goes up to `count`, which is not negative.
    fn below(&mut self, count: Var) -> Index {
        let extent = self.fresh(tensorkiln_ir::limits::MAX_TENSOR_BYTES);
        self.sizes.bind(&extent, count);
        self.fresh(&extent)
    }
}

/// [`Routine::Outliers`].
pub fn generate_test(name: &str, target: &Target, tile: usize) -> Function {
    let (mut b, [arguments]) = Builder::new(name, [Type::I64]);
    load_fields!(b, arguments, Test { start, height, width, channels, top, left, found });
    let (mut e, image) = (Emitter::routine(b, target), Image { start, height, width, channels });
    let largest = e.largest_bits(image, [top, left], tile + 2);
    // Each window holds the whole of one 2x2 square of the tile's inner pixels.
    let (square, across) = (e.fresh(tile * tile / 4), tile / 2);
    let least = e.fold_over(&Range::whole(&square), 1, &[largest], |e, least| {
        let square = Dim::from(&square);
        let corner = [(top, square.floor_div(across)), (left, square.modulo(across))]
            .map(|(first, step)| e.at(first, step * 2 + 1));
        let own = e.largest_bits(image, corner, 2);
        vec![e.b.min(least[0], own)]
    })[0];
    let range = e.b.sub(largest, least);
    let [wide, huge] = [(range, WIDEST_RANGE), (largest, LARGEST)].map(|(bits, limit)| {
        let limit = e.b.constant(Type::I32, limit as _);
        e.b.compare(CompareOp::Lt, limit, bits)
    });
    let (either, one) = (e.b.or(wide, huge), e.b.constant(Type::I32, 1));
    e.when(either, |e| e.b.store(Access::at(found, 0), one));
    e.b.finish(None)
}

/// [`Routine::Tap`].
pub fn generate_recovery(name: &str, target: &Target, tile: usize) -> Function {
    let (mut b, [arguments]) = Builder::new(name, [Type::I64]);
    load_fields!(b, arguments, Recovery { tap, from, to, count });
    let recipes = tap_recipes(&mut b, &Transforms::for_tile(tile));
    let recipe = b.step(recipes, tap, (TERMS * TERM_BYTES) as _);
    let terms: [(Var, Var); TERMS] = std::array::from_fn(|term| {
        let at = (term * TERM_BYTES) as i32;
        let position = b.load(Type::I64, Access::at(recipe, at));
        let factor = b.load(Lane::F32.by(1), Access::at(recipe, at + 8));
        let first = b.mul(position, count);
        (b.step(from, first, 4), factor)
    });
    let mut e = Emitter::routine(b, target);
    let weight = e.below(count);
    e.vectors(&Range::whole(&weight), target.lanes, DType::F32, None, &|e, _| {
        let vector = e.context.vector.clone()?;
        let place = |e: &mut Emitter<'_>, base: Var| Access {
            count: vector.count,
            ..Access::at(e.at(base, Dim::from(&weight) * 4), 0)
        };
        let products = terms.map(|(position, factor)| {
            let access = place(e, position);
            let value = e.b.load(Lane::F32.by(vector.width), access);
            let factor = e.b.splat(factor, vector.width);
            e.b.mul(value, factor)
        });
        let (sum, to) = (products.into_iter().reduce(|a, b| e.b.add(a, b))?, place(e, to));
        e.b.store(to, sum);
        None
    });
    e.b.finish(None)
}

/// Writes the table that says how to get each of the nine taps back, and gives its address.
fn tap_recipes(b: &mut Builder, transforms: &Transforms) -> Var {
    let (table, side) = (b.slot(9 * TERMS * TERM_BYTES), transforms.filter.len());
    for tap in 0..9 {
        let terms = transforms.taps[tap / 3].iter().flat_map(|&(row, down)| {
            let across = transforms.taps[tap % 3].iter();
            across.map(move |&(column, factor)| (row * side + column, down * factor))
        });
        for (term, (position, factor)) in terms.chain([(0, 0.0); TERMS]).take(TERMS).enumerate() {
            let at = ((tap * TERMS + term) * TERM_BYTES) as i32;
            let position = b.int(position as i64);
            let factor = b.number(Lane::F32.by(1), factor.into());
            b.store(Access::at(table, at), position);
            b.store(Access::at(table, at + 8), factor);
        }
    }
    table
}
