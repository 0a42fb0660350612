//! Keeps an outlier from spoiling the outputs of a Winograd tile whose windows do not hold it.
//!
//! The transforms mix all pixels of a tile, so each output's error follows the largest of them, and
//! one NaN reaches all. Where that pixel dwarfs some output's own window, the kernel convolves
//! directly. It gets the filter's taps back from the transformed weights, so none are kept twice.

use tensorkiln_ir::graph::Reduction;
use tensorkiln_ir::kernel::{Access, BinaryOp, CompareOp, Lane, Type, Var};
use tensorkiln_ir::{DType, Dim};

use super::emitter::{Emitter, Range};
use crate::fuse::kernel::Stencil;
use crate::passes::Transforms;

/// A tile's largest value may be 32 times that of a window. This is the distance of their bits.
const WIDEST_RANGE: i64 = 5 << 23;

/// The bits of 2^100. Above it the transforms may overflow, and infinity and NaN are above it.
const LARGEST: i64 = (127 + 100) << 23;

/// The most transformed positions that make up one tap.
const TERMS: usize = 4;

/// A term of a tap is the offset of a position in its panel, and then an `f32` factor.
const TERM_BYTES: usize = 16;

impl Emitter<'_> {
    /// The `i32` number of `tiles` that have an outlier. `place` is a tile's image, row and column.
    pub fn count_outliers(
        &mut self,
        stencil: &Stencil,
        tile: usize,
        tiles: &Range,
        place: &[Dim],
    ) -> Var {
        let zero = self.b.constant(Type::I32, 0);
        self.fold_over(tiles, 1, &[zero], |e, count| {
            let corner = [0, 1].map(|axis| &place[axis + 1] * tile - &stencil.conv.padding[axis].0);
            let largest = e.largest_bits(stencil, &place[0], &corner, tile + 2);
            // Each window holds the whole of one 2x2 square of the tile's inner pixels.
            let (square, across) = (e.fresh(tile * tile / 4), tile / 2);
            let least = e.fold_over(&Range::whole(&square), 1, &[largest], |e, least| {
                let square = Dim::from(&square);
                let steps = [square.floor_div(across), square.modulo(across)];
                let corner = [0, 1].map(|axis| &corner[axis] + &steps[axis] * 2 + 1);
                let own = e.largest_bits(stencil, &place[0], &corner, 2);
                vec![e.b.min(least[0], own)]
            })[0];
            let range = e.b.sub(largest, least);
            let [narrow, modest] = [(range, WIDEST_RANGE), (largest, LARGEST)]
                .map(|(bits, limit)| e.b.compare_to(CompareOp::Le, bits, limit));
            let (fine, more) = (e.b.and(narrow, modest), e.b.plus(count[0], 1));
            vec![e.b.select(fine, count[0], more)]
        })[0]
    }

    /// The bits of the largest magnitude in a square of pixels. One that lies in the padding is
    /// moved to the image's edge, which is inside any window that holds it and reads the image.
    fn largest_bits(
        &mut self,
        stencil: &Stencil,
        image: &Dim,
        corner: &[Dim; 2],
        side: usize,
    ) -> Var {
        let [height, width, channels] = &stencil.input_shape;
        let [(top, rows), (left, columns)] =
            [(&corner[0], height), (&corner[1], width)].map(|(at, size)| {
                let (at, size, zero, one) =
                    (self.dim(at), self.dim(size), self.b.int(0), self.b.int(1));
                let (last, past) = (self.b.plus(size, -1), self.b.plus(at, side as i64));
                let (first, end) = (self.b.min(at, last), self.b.max(past, one));
                let (first, end) = (self.b.max(first, zero), self.b.min(end, size));
                let count = self.b.sub(end, first);
                (self.named(first), self.named(count))
            });
        let (row, zero) = (self.fresh(rows), self.b.constant(Type::I32, 0));
        // A row's pixels are neighbours in memory.
        let position = self.fresh(columns * channels);
        let first = ((image * height + top + &row) * width + left) * channels;
        let input = self.memories[&stencil.input].0;
        let lanes = self.b.splat(zero, self.target.lanes);
        let lanes = self.fold_over(&Range::whole(&row), 1, &[lanes], |e, before| {
            let (range, start) = (Range::whole(&position), Some((Reduction::Max, zero)));
            let own = e.vectors(&range, 2 * e.target.lanes, DType::I32, start, &|e, so_far| {
                let ((max, so_far), vector) = (so_far?, e.context.vector.clone()?);
                let address = e.at(input, (&first + &position) * 4);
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

    /// A size that stands for `value`, which is not negative.
    fn named(&mut self, value: Var) -> Dim {
        let index = self.fresh(tensorkiln_ir::limits::MAX_TENSOR_BYTES);
        self.sizes.bind(&index, value);
        Dim::from(&index)
    }

    /// Writes the table that says how to get each of the nine taps back, and gives its address.
    pub fn tap_recipes(&mut self, transforms: &Transforms, position_bytes: &Dim) -> Var {
        let (table, side) = (self.reserve(9 * TERMS * TERM_BYTES), transforms.filter.len());
        for tap in 0..9 {
            let terms = transforms.taps[tap / 3].iter().flat_map(|&(row, down)| {
                let across = transforms.taps[tap % 3].iter();
                across.map(move |&(column, factor)| (row * side + column, down * factor))
            });
            for (term, (position, factor)) in terms.chain([(0, 0.0); TERMS]).take(TERMS).enumerate()
            {
                let at = ((tap * TERMS + term) * TERM_BYTES) as i32;
                let offset = self.dim(position_bytes * position);
                let factor = self.b.number(Lane::F32.by(1), factor.into());
                self.b.store(Access::at(table, at), offset);
                self.b.store(Access::at(table, at + 8), factor);
            }
        }
        table
    }

    /// Stores the `count` weights of one tap at `to`, from the transformed panel at `from`.
    pub fn recover_tap(&mut self, (recipes, tap): (Var, &Dim), (from, to): (Var, Var), count: Dim) {
        let (recipe, lanes) = (self.at(recipes, tap * (TERMS * TERM_BYTES)), self.target.lanes);
        let terms: [(Var, Var); TERMS] = std::array::from_fn(|term| {
            let at = (term * TERM_BYTES) as i32;
            let offset = self.b.load(Type::I64, Access::at(recipe, at));
            let factor = self.b.load(Lane::F32.by(1), Access::at(recipe, at + 8));
            (self.b.add(from, offset), factor)
        });
        let weight = self.fresh(count);
        self.vectors(&Range::whole(&weight), lanes, DType::F32, None, &|e, _| {
            let vector = e.context.vector.clone()?;
            let place = |e: &mut Self, base: Var| Access {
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
    }
}
