//! Winograd convolution as one kernel.
//!
//! A task takes a block of image tiles and a group of output channels. It transforms the tiles,
//! multiplies each transformed position by its own weights, transforms back, and runs the
//! epilogue. All of that stays in the worker's scratch.

use tensorkiln_ir::kernel::{Access, Callee, CompareOp, Lane, Type, Var};
use tensorkiln_ir::{DType, Dim};
use tensorkiln_lanes::Lanes;
use tensorkiln_lanes::tile::{Arguments, Kind, MAX_ROWS};

use super::emitter::{Emitter, Range, Routine, fields};
use super::lanes::Inline;
use super::product::even_blocks;
use crate::fuse::index::{estimate, unflatten};
use crate::fuse::kernel::Stencil;
use crate::passes::Transforms;

/// The most image tiles of a task.
const BLOCK_TILES: usize = 5 * MAX_ROWS;

/// Added between tiles in scratch, so that their rows do not all fall in one set of the cache.
const SKEW: usize = 64;

impl Emitter<'_> {
    pub fn winograd(&mut self, stencil: &Stencil, tile: usize, width: usize) -> Dim {
        let Stencil { input_shape: [_, _, channels], epilogue, .. } = stencil;
        let [image, y, x, c] = &epilogue.indices[..] else {
            unreachable!("a stencil has two spatial axes")
        };
        let (side, matrices) = (tile + 2, Transforms::for_tile(tile));
        let grid = [image.extent.clone(), y.extent.ceil_div(tile), x.extent.ceil_div(tile)];
        let number = self.fresh(Dim::product(&grid));
        let (size, blocks) = even_blocks(&number.extent, BLOCK_TILES);
        let few = estimate(&blocks) * estimate(&c.extent) / 64.0 < 12.0;
        let columns = (if few { 32 } else { 64 } / width).max(1) * width;
        let (block, group) = (self.fresh(blocks), self.fresh(c.extent.ceil_div(columns)));
        let (tiles, outputs) =
            (Range::block(&number, &block, size), Range::block(c, &group, columns));
        let place = unflatten(&Dim::from(&number), &grid);

        // Both the transformed input and the sums are laid out as [tile, position, channel].
        let most = number.extent.minimum(BLOCK_TILES);
        let (pixel, sum_pixel) = (channels * 4, 4 * columns);
        let (input_tile, sum_tile) =
            (&pixel * (side * side) + SKEW, sum_pixel * side * side + SKEW);
        let (transformed, sums) =
            (self.reserve(&most * &input_tile), self.reserve(&most * sum_tile));
        let halfway = self.reserve(pixel.maximum(sum_pixel) * (side * side));
        let (results, row_table) = (self.reserve(sum_pixel * tile * tile), self.reserve(&most * 8));
        // These zeros stand for padding, and for the one tap's distance.
        let (zeros, zero, bytes) =
            (self.reserve(&pixel), self.b.constant(Type::I32, 0), self.dim(&pixel));
        self.b.call(Callee::External("memset".to_owned()), &[zeros, zero, bytes], Type::I64);
        let weights = self.memories[&stencil.weights].0;
        let position_bytes = &pixel * width;
        let panel_bytes = &position_bytes * (side * side);

        self.tasks(&[block.clone(), group.clone()], |e, starts| {
            e.when(starts, |e| {
                e.each(&tiles, |e| {
                    let (to, entry) = (
                        e.at(transformed, tiles.position() * &input_tile),
                        e.at(row_table, tiles.position() * 8),
                    );
                    e.b.store(Access::at(entry, 0), to);
                    e.repeat(side, |e, column| {
                        let at = |row: usize| (&place[1] * tile + row, &place[2] * tile + &column);
                        let from: Vec<Var> = (0..side)
                            .map(|row| e.pixel_or(stencil, &place[0], at(row), zeros))
                            .collect();
                        let to = e.spaced(halfway, &column * &pixel, &pixel * side, side);
                        e.transform(matrices.input, &from, &to, channels);
                    });
                    e.transform_rows(matrices.input, side, (halfway, to), channels);
                });
            });
            let panels = e.at(weights, Dim::from(&group) * (columns / width) * &panel_bytes);
            e.repeat(side * side, |e, position| {
                let b = e.at(panels, &position * &position_bytes);
                let upcoming = e.at(b, &position_bytes);
                let prefetch = e.prefetch_panels(
                    (Kind::Float, width),
                    (b, &panel_bytes),
                    &tiles.length,
                    upcoming,
                );
                let arguments = fields!(Arguments {
                    a_rows: row_table,
                    rows: e.dim(&tiles.length),
                    taps: zeros,
                    tap_count: e.dim(1),
                    a_offset: e.dim(&position * &pixel),
                    run: e.dim(channels),
                    a_step: e.dim(4),
                    b: b,
                    panels: e.dim(outputs.length.ceil_div(width)),
                    panel_stride: e.dim(&panel_bytes),
                    c: e.at(sums, position * sum_pixel),
                    c_stride: e.dim(sum_tile),
                    accumulate: e.dim(0),
                    ahead: prefetch.ahead,
                    ahead_stride: prefetch.ahead_stride,
                    last_ahead: prefetch.last_ahead,
                    pace: prefetch.pace,
                    beside: prefetch.beside,
                });
                e.call(Routine::Tile { kind: Kind::Float, width, dense: true }, &arguments);
            });
            e.each(&tiles, |e| {
                let from = e.at(sums, tiles.position() * sum_tile);
                e.repeat(side, |e, column| {
                    let from = e.spaced(from, &column * sum_pixel, (sum_pixel * side).into(), side);
                    let to =
                        e.spaced(halfway, &column * sum_pixel, (sum_pixel * side).into(), tile);
                    e.transform(matrices.output, &from, &to, &columns.into());
                });
                e.transform_rows(matrices.output, tile, (halfway, results), &columns.into());
                let at = [0, 1, 2].map(|axis| e.fresh(&grid[axis]));
                e.bind_digits(&at, &Dim::from(&number));
                let which = e.dim(&at[0]);
                e.sizes.bind(image, which);
                let ranges =
                    [Range::block(y, &at[1], tile), Range::block(x, &at[2], tile), outputs.clone()];
                e.epilogue(
                    epilogue,
                    (results, DType::F32),
                    &ranges,
                    &[tile.into(), columns.into()],
                );
            });
        })
    }

    /// The address of a pixel of the padded input, or `padding` if it is outside the image.
    fn pixel_or(
        &mut self,
        stencil: &Stencil,
        image: &Dim,
        (row, column): (Dim, Dim),
        padding: Var,
    ) -> Var {
        let [height, width, channels] = &stencil.input_shape;
        let (row, column) = (row - &stencil.conv.padding[0].0, column - &stencil.conv.padding[1].0);
        let [in_rows, in_columns] = [(&row, height), (&column, width)].map(|(at, size)| {
            let (at, size) = (self.dim(at), self.dim(size));
            self.b.compare(CompareOp::LtUnsigned, at, size)
        });
        let offset = ((image * height + row) * width + column) * channels * 4;
        let (inside, pixel) =
            (self.b.and(in_rows, in_columns), self.at(self.memories[&stencil.input].0, offset));
        self.b.select(inside, pixel, padding)
    }

    /// `count` addresses, `step` bytes apart, from `first` bytes after `base`.
    fn spaced(&mut self, base: Var, first: Dim, step: Dim, count: usize) -> Vec<Var> {
        (0..count).map(|k| self.at(base, &first + &step * k)).collect()
    }

    /// Applies `matrix` along each of `rows` rows of pixels.
    fn transform_rows(
        &mut self,
        matrix: &[&[f32]],
        rows: usize,
        (from, to): (Var, Var),
        channels: &Dim,
    ) {
        let (pixel, inputs) = (channels * 4, matrix[0].len());
        self.repeat(rows, |e, row| {
            let from = e.spaced(from, &row * &pixel * inputs, pixel.clone(), inputs);
            let to = e.spaced(to, &row * &pixel * matrix.len(), pixel.clone(), matrix.len());
            e.transform(matrix, &from, &to, channels);
        });
    }

    /// For each channel, stores `matrix` times the values at `from` in `to`.
    fn transform(&mut self, matrix: &[&[f32]], from: &[Var], to: &[Var], channels: &Dim) {
        let channel = self.fresh(channels);
        self.vectors(&Range::whole(&channel), self.target.lanes, DType::F32, None, &|e, _| {
            let (width, count) =
                e.context.vector.as_ref().map_or((1, None), |vector| (vector.width, vector.count));
            let place = |e: &mut Self, base: Var| Access {
                count,
                ..Access::at(e.at(base, Dim::from(&channel) * 4), 0)
            };
            let load = |&base: &Var| {
                let from = place(e, base);
                e.b.load(Lane::F32.by(width), from)
            };
            let values: Vec<Var> = from.iter().map(load).collect();
            for (row, &base) in matrix.iter().zip(to) {
                let sum = combine(&Inline::new(&mut e.b, e.target, width), row, &values);
                let to = place(e, base);
                e.b.store(to, sum);
            }
            None
        });
    }
}

/// The sum of each coefficient times its value. Every row of a transform has a 1 to start from.
fn combine<L: Lanes>(l: &L, coefficients: &[f32], values: &[L::Vector]) -> L::Vector {
    let first = coefficients.iter().position(|&coefficient| coefficient == 1.0).unwrap_or(0);
    let others = coefficients.iter().zip(values).enumerate().filter(|&(at, _)| at != first);
    others.fold(values[first], |sum, (_, (&coefficient, &value))| match coefficient {
        0.0 => sum,
        1.0 => l.add(sum, value),
        -1.0 => l.sub(sum, value),
        _ => l.mul_add(value, l.float(coefficient), sum),
    })
}
