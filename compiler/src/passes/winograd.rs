//! Winograd's F(2x2, 3x3) and F(4x4, 3x3): when each pays, and the weights that it needs.

use tensorkiln_ir::graph::{Conv, Tiled};
use tensorkiln_ir::{Array, Cpu, DType, Dim, Op, Result, Value};

use super::pack;
use super::rewriter::Rewriter;

/// The matrices of one variant, row by row. Each is applied along both axes.
pub struct Transforms {
    pub input: &'static [&'static [f32]],
    pub filter: &'static [[f64; 3]],
    pub output: &'static [&'static [f32]],
    /// Undoes `filter`: each tap as a sum of transformed positions, with their factors.
    pub taps: [&'static [(usize, f32)]; 3],
}

impl Transforms {
    /// For output tiles of side 2, or else 4. The points are 0, 1, -1, then 2, -2, and infinity.
    pub fn for_tile(tile: usize) -> Self {
        if tile == 2 {
            return Self {
                input: &[
                    &[1., 0., -1., 0.],
                    &[0., 1., 1., 0.],
                    &[0., -1., 1., 0.],
                    &[0., -1., 0., 1.],
                ],
                filter: &[[1., 0., 0.], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0., 0., 1.]],
                output: &[&[1., 1., 1., 0.], &[0., 1., -1., 1.]],
                taps: [&[(0, 1.)], &[(1, 1.), (2, -1.)], &[(3, 1.)]],
            };
        }
        Self {
            input: &[
                &[4., 0., -5., 0., 1., 0.],
                &[0., -4., -4., 1., 1., 0.],
                &[0., 4., -4., -1., 1., 0.],
                &[0., -2., -1., 2., 1., 0.],
                &[0., 2., -1., -2., 1., 0.],
                &[0., 4., 0., -5., 0., 1.],
            ],
            filter: &[
                [1. / 4., 0., 0.],
                [-1. / 6., -1. / 6., -1. / 6.],
                [-1. / 6., 1. / 6., -1. / 6.],
                [1. / 24., 1. / 12., 1. / 6.],
                [1. / 24., -1. / 12., 1. / 6.],
                [0., 0., 1.],
            ],
            output: &[
                &[1., 1., 1., 1., 1., 0.],
                &[0., 1., -1., 2., -2., 0.],
                &[0., 1., 1., 4., 4., 0.],
                &[0., 1., -1., 8., -8., 1.],
            ],
            taps: [&[(0, 4.)], &[(2, 3.), (1, -3.)], &[(5, 1.)]],
        }
    }
}

/// The bytes of weights that one core streams from memory in a cycle.
const STREAMED_BYTES: f64 = 3.0;
/// The cycles that transforming costs for each transformed value, going in or coming out.
const TRANSFORM_CYCLES: f64 = 0.7;
/// Larger weights also cost memory and time to load, so the gain must be at least this clear.
const SHARE_OF_DIRECT: f64 = 0.8;
/// The side of the image that is assumed where it is symbolic.
const USUAL_SIDE: usize = 28;

/// The side of the output tile that is quickest, if any beats the direct product clearly.
///
/// `shape` is the result's, channels last. The batch is left out, so that programs for different
/// batches share their weights.
pub fn choose(
    new: &Rewriter,
    cpu: &Cpu,
    conv: &Conv,
    filter: Value,
    shape: &[Dim],
) -> Option<usize> {
    let &[outputs, inputs, 3, 3] = &new.graph[filter].ty.fixed_shape()?[..] else { return None };
    let dense = conv.windows.iter().all(|window| (window.stride, window.dilation) == (1, 1));
    let fits =
        dense && conv.groups == 1 && conv.accumulator == DType::F32 && new.is_constant(filter);
    if !fits || inputs.min(outputs) < 8 {
        return None;
    }
    let [height, width] = [1, 2].map(|axis| shape[axis].as_usize().unwrap_or(USUAL_SIDE));
    let (weights, rate) = ((inputs * outputs) as f64, 2.0 * cpu.isa.lanes() as f64);
    // Streaming and multiplying overlap, though not fully.
    let cycles = |positions: f64, rows: f64| {
        (positions * weights * rows / rate).hypot(positions * weights * 4.0 / STREAMED_BYTES)
    };
    let transformed = |tile: usize| {
        let tiles = (height.div_ceil(tile) * width.div_ceil(tile)) as f64;
        let positions = ((tile + 2) * (tile + 2)) as f64;
        cycles(positions, tiles) + positions * tiles * (inputs + outputs) as f64 * TRANSFORM_CYCLES
    };
    let best = if transformed(4) < transformed(2) { 4 } else { 2 };
    (transformed(best) < SHARE_OF_DIRECT * cycles(9.0, (height * width) as f64)).then_some(best)
}

/// The convolution of channels-last `x`.
pub fn convolve(
    new: &mut Rewriter,
    cpu: &Cpu,
    conv: &Conv,
    tile: usize,
    x: Value,
    filter: Value,
) -> Result<Value> {
    let shape = new.shape(filter);
    let (columns, inputs) = (shape[0].as_usize().unwrap_or(0), shape[1].clone());
    let width = pack::panel_width(cpu, &shape[0]);
    let panels = Dim::from(columns.div_ceil(width));
    let rows = Transforms::for_tile(tile).filter;
    let positions = rows.len() * rows.len();
    let entry = |at: usize| {
        let (position, tap) = (at / 9, at % 9);
        (rows[position / rows.len()][tap / 3] * rows[position % rows.len()][tap % 3]) as f32
    };
    let both_axes = Array::from_vec((0..positions * 9).map(entry).collect(), &[1, positions, 9])?;
    let both_axes = new.emit(Op::Constant(both_axes), &[])?;
    let each_panel = Op::Broadcast(vec![panels.clone(), positions.into(), 9.into()]);
    let both_axes = new.emit(each_panel, &[both_axes])?;

    let filter = new.pad_with_zeros(filter, 0, Dim::ZERO, &panels * width - columns)?;
    let filter = new.reshape(filter, [panels.clone(), width.into(), inputs.clone(), 9.into()])?;
    let filter = new.permute(filter, [0, 3, 2, 1])?;
    let filter = new.reshape(filter, [panels.clone(), 9.into(), &inputs * width])?;
    let filter = new.emit(Op::MatMul { accumulator: DType::F32 }, &[both_axes, filter])?;
    let filter = new.reshape(filter, [panels, positions.into(), inputs, width.into()])?;
    new.emit(Op::Tiled(Tiled::Winograd { conv: conv.clone(), tile, columns }), &[x, filter])
}
