//! Winograd convolution as one kernel, which works in the worker's scratch.
//!
//! ```text
//! parallel for block of image tiles:
//!     look for outliers, and if there are none transform its tiles
//!     for group of output channels:
//!         for position in a transformed tile: multiply by that position's weights
//!         for tile in block: transform back, then the epilogue
//! ```
//!
//! With too few blocks for the threads, a prologue transforms all tiles, and the groups are parallel too.
//! A block that has [`outliers`] is convolved directly instead.

mod integer;
mod matching;
mod outliers;
mod transforms;

use tensorkiln_ir::kernel::{Access, CompareOp, Lane, Type, Var};
use tensorkiln_ir::{DType, Dim, Target};

pub use self::integer::convolve_bytes;
pub use self::matching::{WinogradConv, convolve};
use self::outliers::{RecoverTap, RecoveryArguments, find_outliers};
use self::transforms::Transforms;
use crate::emit::{ControlFlow, KernelEmitter, Lanes, Range};
use crate::fused::{Kind, Parts, Prologue};
use crate::kernels::convolution::Stencil;
use crate::kernels::product::{MAX_ROWS, Prefetch, Tile, TileArguments, TileCall, even_blocks};
use crate::stage::Storage;
use crate::stage::index::{estimate, fewest, unflatten};
use crate::vectorize::cost::Work;
use crate::vectorize::run_epilogue;

/// The most image tiles of a task.
const BLOCK_TILES: usize = 5 * MAX_ROWS;

/// Added between tiles in scratch, so that their rows do not all fall in one set of the cache.
const SKEW: usize = 64;

#[derive(Debug, PartialEq, Eq, Hash)]
struct Winograd {
    stencil: Stencil,
    /// The side of the square of outputs that one transform yields.
    side: usize,
    tile: Tile,
}

impl Kind for Winograd {
    fn describe(&self) -> String {
        format!("  Winograd F({}, 3) by {}\n{}", self.side, self.tile, self.stencil.epilogue)
    }

    fn name(&self) -> &'static str {
        "winograd"
    }

    fn parts(&self) -> Parts<'_> {
        self.stencil.parts()
    }

    fn cost(&self) -> Work {
        self.stencil.cost()
    }

    fn lower(&self, e: &mut KernelEmitter) -> Dim {
        let Self { ref stencil, side, tile } = *self;
        let ([image, y, x, c], channels) = (stencil.axes(), &stencil.input_shape[2]);
        let (span, width, matrices) = (side + 2, tile.width, Transforms::for_tile(side));
        let (grid, (columns, _)) = (self.grid(), self.tasks(&e.target));
        let number = e.fresh(Dim::product(&grid));
        let (size, blocks) = even_blocks(&number.extent, BLOCK_TILES, 1);
        let (block, group) = (e.fresh(blocks), e.fresh(c.extent.ceil_div(columns)));
        let (tiles, outputs) =
            (Range::block(&number, &block, size), Range::block(c, &group, columns));
        let place = unflatten(&Dim::from(&number), &grid);

        // Both the transformed input and the accumulators are laid out as [tile, position, channel].
        let (most, pixel, out_pixel) =
            (number.extent.minimum(BLOCK_TILES), channels * 4, 4 * columns);
        let (input_tile, out_tile) = (self.tile_bytes(), out_pixel * span * span + SKEW);
        // The direct method uses the same memory for one tap's weights, and for its results.
        let own_tiles = if e.shared().is_some() { Dim::ZERO } else { &most * &input_tile };
        let transformed = e.reserve(own_tiles.maximum(&pixel * columns));
        let (accumulators, is_direct) = (e.reserve(&most * out_tile), e.reserve(8));
        let halfway = e.reserve(pixel.maximum(out_pixel) * (span * span));
        let result_tile = out_pixel * side * side;
        let (results, row_table) = (e.reserve(result_tile), e.reserve(&most * 8 * side * side));
        // These zeros stand for padding, and for the distance of the one tap that each product has.
        let zeros = e.reserve(&pixel);
        e.clear(zeros, &pixel);
        let (position_bytes, panel_bytes) = (&pixel * width, &pixel * width * (span * span));

        // `upcoming` is the weights of the next product.
        let multiply = |e: &mut KernelEmitter,
                        (rows, a_offset): (Dim, Dim),
                        (b, stride, upcoming): (Var, &Dim, Var),
                        (c, c_stride, accumulate): (Var, usize, Dim)| {
            let prefetch = Prefetch::panels(e, tile, (b, stride), &rows, upcoming);
            let arguments = TileArguments {
                a_rows: row_table,
                rows: e.dim(&rows),
                taps: zeros,
                tap_count: e.dim(1),
                a_offset: e.dim(a_offset),
                run: e.dim(channels),
                a_step: e.dim(4),
                b,
                panels: e.dim(outputs.length.ceil_div(width)),
                panel_stride: e.dim(stride),
                c,
                c_stride: e.dim(c_stride),
                accumulate: e.dim(accumulate),
                prefetch: prefetch.first,
                prefetch_stride: prefetch.stride,
                last_prefetch: prefetch.last,
                prefetch_step: prefetch.step,
                second_prefetch: prefetch.second,
            };
            e.call(TileCall { tile, dense: true, splits_sums: false, rows }, arguments);
        };
        let list_tile = |e: &mut KernelEmitter, start: Var| {
            let entry = e.at(row_table, tiles.position() * 8);
            e.b.store(Access::at(entry, 0), start);
        };
        let multiply_positions = |e: &mut KernelEmitter, panels: Var| {
            e.repeat(span * span, |e, position| {
                let b = e.at(panels, &position * &position_bytes);
                let b = (b, &panel_bytes, e.at(b, &position_bytes));
                let c = (e.at(accumulators, &position * out_pixel), out_tile, Dim::ZERO);
                multiply(e, (tiles.length.clone(), position * &pixel), b, c);
            });
        };
        // Each output pixel is a row, and the accumulators are laid out as [tile, pixel, channel].
        let multiply_taps = |e: &mut KernelEmitter, panels: Var| {
            e.repeat(9, |e, tap| {
                e.repeat(outputs.length.ceil_div(width), |e, panel| {
                    let arguments = RecoveryArguments {
                        from: e.at(panels, &panel * &panel_bytes),
                        to: e.at(transformed, &panel * &position_bytes),
                        tap: e.dim(&tap),
                        count: e.dim(channels * width),
                    };
                    e.call(RecoverTap { side }, arguments);
                });
                e.each(&tiles, |e| {
                    e.repeat(side * side, |e, output| {
                        let row = &place[1] * side + output.floor_div(side) + tap.floor_div(3);
                        let column = &place[2] * side + output.modulo(side) + tap.modulo(3);
                        let from = pixel_or(e, stencil, &place[0], [row, column], zeros);
                        let entry = e.at(row_table, (tiles.position() * side * side + output) * 8);
                        e.b.store(Access::at(entry, 0), from);
                    });
                });
                let (a, b) = (
                    (&tiles.length * side * side, Dim::ZERO),
                    (transformed, &position_bytes, transformed),
                );
                multiply(e, a, b, (accumulators, out_pixel, tap.minimum(1)));
            });
        };
        let transform_output = |e: &mut KernelEmitter| {
            let from = e.at(accumulators, tiles.position() * out_tile);
            e.repeat(span, |e, column| {
                let from = spaced(e, from, &column * out_pixel, (out_pixel * span).into(), span);
                let to = spaced(e, halfway, &column * out_pixel, (out_pixel * span).into(), side);
                transform(e, matrices.output, &from, &to, &columns.into());
            });
            transform_rows(e, matrices.output, side, (halfway, results), &columns.into());
            results
        };

        let convolve = |e: &mut KernelEmitter, outliers: Var| {
            let direct = e.b.compare_to(CompareOp::Ne, outliers, 0);
            let panels = e.at(e.start(stencil.weights), &panel_bytes * (columns / width) * &group);
            e.branch(direct, |e, direct| match direct {
                true => multiply_taps(e, panels),
                false => multiply_positions(e, panels),
            });
            e.each(&tiles, |e| {
                let results = e.branch(direct, |e, direct| match direct {
                    true => e.at(accumulators, tiles.position() * result_tile),
                    false => transform_output(e),
                });
                let at = [0, 1, 2].map(|axis| e.fresh(&grid[axis]));
                e.bind_digits(&at, &Dim::from(&number));
                e.bind_digits(std::slice::from_ref(image), &Dim::from(&at[0]));
                let ranges =
                    [Range::block(y, &at[1], side), Range::block(x, &at[2], side), outputs.clone()];
                run_epilogue(
                    e,
                    &stencil.epilogue,
                    (results, DType::F32),
                    &ranges,
                    &[side.into(), columns.into()],
                );
            });
        };

        if let Some(shared) = e.shared() {
            return e.tasks(&[group.clone(), block.clone()], |e, _| {
                let none = e.b.constant(Type::I32, 0);
                let outliers = e.fold(&tiles, 1, none, |e, others| {
                    let start = e.at(shared, &input_tile * &number);
                    list_tile(e, start);
                    let flag = Access::at(e.at(start, &input_tile - SKEW), 0);
                    let own = e.b.load(Type::I32, flag);
                    e.b.or(others, own)
                });
                convolve(e, outliers);
            });
        }
        e.tasks(std::slice::from_ref(&block), |e, _| {
            find_outliers(e, stencil, side, (&tiles, &place), is_direct);
            let outliers = e.b.load(Type::I32, Access::at(is_direct, 0));
            let none = e.b.compare_to(CompareOp::Eq, outliers, 0);
            e.when(none, |e| {
                e.each(&tiles, |e| {
                    let start = e.at(transformed, tiles.position() * &input_tile);
                    list_tile(e, start);
                    self.transform_input(e, &place, start, (halfway, zeros));
                });
            });
            e.each(&Range::whole(&group), |e| convolve(e, outliers));
        })
    }

    /// Transforms each tile, and puts whether it has an outlier in the gap after it.
    fn prologue(&self, target: &Target) -> Option<Prologue<'_>> {
        let (grid, tile_bytes) = (self.grid(), self.tile_bytes());
        let bytes = Dim::product(&grid) * &tile_bytes;
        let lower = Box::new(move |e: &mut KernelEmitter| {
            let (number, pixel) = (e.fresh(Dim::product(&grid)), &self.stencil.input_shape[2] * 4);
            let (halfway, zeros) = (e.reserve(&tile_bytes), e.reserve(&pixel));
            e.clear(zeros, pixel);
            let (place, own) = (
                unflatten(&Dim::from(&number), &grid),
                Range::whole(&number).after(Dim::from(&number)).first(Dim::ONE),
            );
            e.tasks(std::slice::from_ref(&number), |e, _| {
                let start = e.at(e.start(Storage::Shared), &tile_bytes * &number);
                let flag = e.at(start, &tile_bytes - SKEW);
                find_outliers(e, &self.stencil, self.side, (&own, &place), flag);
                self.transform_input(e, &place, start, (halfway, zeros));
            })
        });
        self.tasks(target).1.then(|| Prologue { bytes, lower })
    }
}

impl Winograd {
    /// The images, and the rows and columns of tiles of each.
    fn grid(&self) -> [Dim; 3] {
        let [image, y, x, _] = self.stencil.axes();
        [image.extent.clone(), y.extent.ceil_div(self.side), x.extent.ceil_div(self.side)]
    }

    /// From one transformed tile of the input to the next.
    fn tile_bytes(&self) -> Dim {
        &self.stencil.input_shape[2] * (4 * (self.side + 2).pow(2)) + SKEW
    }

    /// The output channels of a group, and whether a task is one group of a block. It is all groups
    /// where there are blocks enough for the threads, since the transformed tiles then stay in cache.
    fn tasks(&self, target: &Target) -> (usize, bool) {
        let ([images, rows, columns], threads) = (self.grid(), target.threads);
        let tiles = (fewest(&images) * estimate(&rows) * estimate(&columns)) as usize;
        let (blocks, outputs) =
            (tiles.div_ceil(BLOCK_TILES), estimate(&self.stencil.axes()[3].extent) as usize);
        let [usual, narrower, narrowest] =
            [64, 32, 16].map(|it: usize| it.next_multiple_of(self.tile.width));
        if threads == 1 || blocks >= 3 * threads {
            return (usual, false);
        }
        let is_even = |&columns: &usize| {
            let tasks = blocks * outputs.div_ceil(columns);
            tasks >= 2 * threads && 8 * tasks >= 7 * tasks.next_multiple_of(threads)
        };
        ([usual, narrower].into_iter().find(is_even).unwrap_or(narrowest), true)
    }

    /// Writes the tile at `place` to `to`, transformed: first down each column, then along each row.
    fn transform_input(
        &self,
        e: &mut KernelEmitter,
        place: &[Dim],
        to: Var,
        (halfway, zeros): (Var, Var),
    ) {
        let (side, span, channels) = (self.side, self.side + 2, &self.stencil.input_shape[2]);
        let (matrix, pixel) = (Transforms::for_tile(side).input, channels * 4);
        e.repeat(span, |e, column| {
            let at = |row: usize| [&place[1] * side + row, &place[2] * side + &column];
            let from: Vec<Var> = (0..span)
                .map(|row| pixel_or(e, &self.stencil, &place[0], at(row), zeros))
                .collect();
            let to = spaced(e, halfway, &column * &pixel, &pixel * span, span);
            transform(e, matrix, &from, &to, channels);
        });
        transform_rows(e, matrix, span, (halfway, to), channels);
    }
}

/// The address of a pixel of the padded input, or `padding` if it is outside the image.
fn pixel_or(
    e: &mut KernelEmitter,
    stencil: &Stencil,
    image: &Dim,
    at: [Dim; 2],
    padding: Var,
) -> Var {
    let [height, width, channels] = &stencil.input_shape;
    let [row, column] = [0, 1].map(|axis| &at[axis] - &stencil.conv.padding[axis].0);
    let [in_rows, in_columns] = [(&row, height), (&column, width)].map(|(at, size)| {
        let (at, size) = (e.dim(at), e.dim(size));
        e.b.compare(CompareOp::LtUnsigned, at, size)
    });
    let inside = e.b.and(in_rows, in_columns);
    let pixel = e.address(&stencil.input.at(((image * height + row) * width + column) * channels));
    e.b.select(inside, pixel, padding)
}

/// `count` addresses, `step` bytes apart, from `first` bytes after `base`.
fn spaced(e: &mut KernelEmitter, base: Var, first: Dim, step: Dim, count: usize) -> Vec<Var> {
    (0..count).map(|k| e.at(base, &first + &step * k)).collect()
}

/// Applies `matrix` along each of `rows` rows of pixels.
fn transform_rows(
    e: &mut KernelEmitter,
    matrix: &[&[f32]],
    rows: usize,
    (from, to): (Var, Var),
    channels: &Dim,
) {
    let (pixel, inputs) = (channels * 4, matrix[0].len());
    e.repeat(rows, |e, row| {
        let from = spaced(e, from, &row * &pixel * inputs, pixel.clone(), inputs);
        let to = spaced(e, to, &row * &pixel * matrix.len(), pixel.clone(), matrix.len());
        transform(e, matrix, &from, &to, channels);
    });
}

/// For each channel, stores `matrix` times the values at `from` in `to`.
fn transform(e: &mut KernelEmitter, matrix: &[&[f32]], from: &[Var], to: &[Var], channels: &Dim) {
    let channel = e.fresh(channels);
    e.vectors(&Range::whole(&channel), e.target.lanes, None, |e, vector, _| {
        let load = |&start: &Var| {
            let from = vector.of(e, start);
            e.b.load(Lane::F32.by(vector.width), from)
        };
        let values: Vec<Var> = from.iter().map(load).collect();
        for (row, &start) in matrix.iter().zip(to) {
            let sum = combine(&e.lanes(vector.width), row, &values);
            let to = vector.of(e, start);
            e.b.store(to, sum);
        }
        None
    });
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
