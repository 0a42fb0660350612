//! Winograd convolution as one kernel.
//!
//! A task takes a block of image tiles and a group of output channels. It transforms the tiles,
//! multiplies each transformed position by its own weights, transforms back, and runs the
//! epilogue. All of that stays in the worker's scratch.
//!
//! A block that has [outliers](super::winograd_outliers) is convolved directly instead.

use tensorkiln_ir::kernel::{Access, Callee, CompareOp, Lane, Type, Var};
use tensorkiln_ir::{DType, Dim};

use super::emitter::{Emitter, Range, Routine, fields};
use super::product::even_blocks;
use super::tile::Heights;
use crate::fuse::index::{estimate, unflatten};
use crate::fuse::kernel::Stencil;
use crate::microkernel::Lanes;
use crate::microkernel::tile::{Arguments, Kind, MAX_ROWS};
use crate::passes::Transforms;

/// The most image tiles of a task.
const BLOCK_TILES: usize = 5 * MAX_ROWS;

/// Added between tiles in scratch, so that their rows do not all fall in one set of the cache.
const SKEW: usize = 64;

/// What differs between two calls of the tile, by the names of its [`Arguments`].
struct Multiplication {
    rows: Dim,
    a_offset: Dim,
    b: Var,
    panel_stride: Dim,
    /// The weights of the next call, to prefetch.
    upcoming: Var,
    c: Var,
    c_stride: usize,
    accumulate: Dim,
}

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
        // The direct method uses the same memory for one tap's weights, and for its results.
        let transformed = self.reserve((&most * &input_tile).maximum(&pixel * columns));
        let (sums, is_direct) = (self.reserve(&most * sum_tile), self.reserve(8));
        let halfway = self.reserve(pixel.maximum(sum_pixel) * (side * side));
        let result_tile = sum_pixel * tile * tile;
        let (results, row_table) =
            (self.reserve(result_tile), self.reserve(&most * 8 * tile * tile));
        // These zeros stand for padding, and for the one tap's distance.
        let (zeros, zero, bytes) =
            (self.reserve(&pixel), self.b.constant(Type::I32, 0), self.dim(&pixel));
        self.b.call(Callee::External("memset".to_owned()), &[zeros, zero, bytes], Type::I64);
        let weights = self.memories[&stencil.weights].0;
        let position_bytes = &pixel * width;
        let panel_bytes = &position_bytes * (side * side);

        // The one tap of each call of the tile is at `zeros`.
        let multiply = |e: &mut Self, product: &Multiplication| {
            let Multiplication { rows, a_offset, b, panel_stride, c, c_stride, .. } = product;
            let panels = (*b, panel_stride);
            let prefetch = e.prefetch_panels((Kind::Float, width), panels, rows, product.upcoming);
            let arguments = fields!(Arguments {
                a_rows: row_table,
                rows: e.dim(rows),
                taps: zeros,
                tap_count: e.dim(1),
                a_offset: e.dim(a_offset),
                run: e.dim(channels),
                a_step: e.dim(4),
                b: *b,
                panels: e.dim(outputs.length.ceil_div(width)),
                panel_stride: e.dim(panel_stride),
                c: *c,
                c_stride: e.dim(*c_stride),
                accumulate: e.dim(&product.accumulate),
                ahead: prefetch.ahead,
                ahead_stride: prefetch.ahead_stride,
                last_ahead: prefetch.last_ahead,
                pace: prefetch.pace,
                beside: prefetch.beside,
            });
            let heights = Heights::of(rows);
            e.call(Routine::Tile { kind: Kind::Float, width, dense: true, heights }, &arguments);
        };
        let transform_input = |e: &mut Self| {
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
        };
        let multiply_positions = |e: &mut Self, panels: Var| {
            e.repeat(side * side, |e, position| {
                let b = e.at(panels, &position * &position_bytes);
                let product = Multiplication {
                    rows: tiles.length.clone(),
                    a_offset: &position * &pixel,
                    b,
                    panel_stride: panel_bytes.clone(),
                    upcoming: e.at(b, &position_bytes),
                    c: e.at(sums, position * sum_pixel),
                    c_stride: sum_tile,
                    accumulate: Dim::ZERO,
                };
                multiply(e, &product);
            });
        };
        // Each output pixel is a row, and the sums are laid out as [tile, pixel, channel].
        let multiply_taps = |e: &mut Self, panels: Var| {
            e.repeat(9, |e, tap| {
                e.repeat(outputs.length.ceil_div(width), |e, panel| {
                    let from = e.at(panels, &panel * &panel_bytes);
                    let to = e.at(transformed, &panel * &position_bytes);
                    e.recover_tap(tile, &tap, (from, to), channels * width);
                });
                e.each(&tiles, |e| {
                    e.repeat(tile * tile, |e, output| {
                        let row = &place[1] * tile + output.floor_div(tile) + tap.floor_div(3);
                        let column = &place[2] * tile + output.modulo(tile) + tap.modulo(3);
                        let from = e.pixel_or(stencil, &place[0], (row, column), zeros);
                        let entry = e.at(row_table, (tiles.position() * tile * tile + output) * 8);
                        e.b.store(Access::at(entry, 0), from);
                    });
                });
                let product = Multiplication {
                    rows: &tiles.length * tile * tile,
                    a_offset: Dim::ZERO,
                    b: transformed,
                    panel_stride: position_bytes.clone(),
                    upcoming: transformed,
                    c: sums,
                    c_stride: sum_pixel,
                    accumulate: tap.minimum(1),
                };
                multiply(e, &product);
            });
        };
        let transform_output = |e: &mut Self| {
            let from = e.at(sums, tiles.position() * sum_tile);
            e.repeat(side, |e, column| {
                let from = e.spaced(from, &column * sum_pixel, (sum_pixel * side).into(), side);
                let to = e.spaced(halfway, &column * sum_pixel, (sum_pixel * side).into(), tile);
                e.transform(matrices.output, &from, &to, &columns.into());
            });
            e.transform_rows(matrices.output, tile, (halfway, results), &columns.into());
        };

        self.tasks(&[block.clone(), group.clone()], |e, starts| {
            e.when(starts, |e| {
                e.find_outliers(stencil, tile, (&tiles, &place), is_direct);
                let outliers = e.b.load(Type::I32, Access::at(is_direct, 0));
                let none = e.b.compare_to(CompareOp::Eq, outliers, 0);
                e.when(none, transform_input);
            });
            let outliers = e.b.load(Type::I32, Access::at(is_direct, 0));
            let direct = e.b.compare_to(CompareOp::Ne, outliers, 0);
            let panels = e.at(weights, Dim::from(&group) * (columns / width) * &panel_bytes);
            e.branch(direct, |e, direct| {
                if direct {
                    multiply_taps(e, panels)
                } else {
                    multiply_positions(e, panels)
                }
                Vec::new()
            });
            e.each(&tiles, |e| {
                let results = e.branch(direct, |e, direct| {
                    if direct {
                        return vec![e.at(sums, tiles.position() * result_tile)];
                    }
                    transform_output(e);
                    vec![results]
                })[0];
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
                let sum = combine(&Lanes::new(&mut e.b, e.target, width), row, &values);
                let to = place(e, base);
                e.b.store(to, sum);
            }
            None
        });
    }
}

/// The sum of each coefficient times its value. Every row of a transform has a 1 to start from.
fn combine(l: &Lanes, coefficients: &[f32], values: &[Var]) -> Var {
    let first = coefficients.iter().position(|&coefficient| coefficient == 1.0).unwrap_or(0);
    let others = coefficients.iter().zip(values).enumerate().filter(|&(at, _)| at != first);
    others.fold(values[first], |sum, (_, (&coefficient, &value))| match coefficient {
        0.0 => sum,
        1.0 => l.add(sum, value),
        -1.0 => l.sub(sum, value),
        _ => l.mul_add(value, l.float(coefficient), sum),
    })
}
