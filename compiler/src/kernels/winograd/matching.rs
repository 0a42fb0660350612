//! When Winograd's method pays, and the weights that it needs.

use tensorkiln_ir::graph::{Conv, Extension, Resolve, apply};
use tensorkiln_ir::{Array, DType, Dim, Index, Op, Result, TensorType, Value};

use super::Winograd;
use super::transforms::Transforms;
use crate::fused::{Operands, Operator, WithEpilogue};
use crate::kernels::convolution::{Convolution, Stencil, reference};
use crate::kernels::product::{Factors, Tile};
use crate::rewrite::{Rewriter, chain};

/// The bytes of weights that one core streams from memory in a cycle.
pub const STREAMED_BYTES: f64 = 3.0;
/// The cycles that transforming costs for each transformed value, going in or coming out.
const TRANSFORM_CYCLES: f64 = 0.7;
/// Larger weights also cost memory and time to load, so the gain must be at least this clear.
pub const SHARE_OF_DIRECT: f64 = 0.8;
/// The side of the image that is assumed where it is symbolic.
const USUAL_SIDE: usize = 28;

/// The side of the output tile that is quickest, if any beats the direct product clearly.
///
/// The batch is left out, so that programs for different batches share their weights.
fn choose(new: &Rewriter, convolution: Convolution) -> Option<usize> {
    let Convolution { conv, filter, shape, strict, layout, .. } = convolution;
    let &[outputs, inputs, 3, 3] = &new.graph[filter].ty.fixed_shape()?[..] else { return None };
    let dense = conv.windows.iter().all(|window| (window.stride, window.dilation) == (1, 1));
    let fits =
        dense && conv.groups == 1 && conv.accumulator == DType::F32 && new.is_constant(filter);
    if strict || !fits || inputs.min(outputs) < 8 {
        return None;
    }
    let [height, width] = [1, 2].map(|axis| shape[axis].as_usize().unwrap_or(USUAL_SIDE));
    let (weights, rate) = ((inputs * outputs) as f64, 2.0 * layout.lanes as f64);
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

/// Takes a 3x3 convolution for which the method pays.
pub fn convolve(new: &mut Rewriter, convolution: Convolution) -> Result<Option<Value>> {
    let Some(side) = choose(new, convolution) else { return Ok(None) };
    let Convolution { conv, x, filter, shape, layout, .. } = convolution;
    let [columns, inputs] = [0, 1].map(|axis| new.graph.shape(filter)[axis].clone());
    let tile @ Tile { width, .. } = Tile::new(Factors::F32, layout, &columns);
    let panels = columns.ceil_div(width);
    let rows = Transforms::for_tile(side).filter;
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
    let operator = WinogradConv { conv: conv.clone(), side, tile };
    new.private(operator, &[x, filter], TensorType::new(DType::F32, shape)).map(Some)
}

/// A 3x3 convolution of `[n, height, width, c]` with stride 1, whose transformed weights are
/// `[panel, (side + 2)^2, c, width]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct WinogradConv {
    conv: Conv,
    side: usize,
    tile: Tile,
}

impl Extension for WinogradConv {
    fn describe(&self) -> String {
        format!("winograd F({}, 3) by {} {}", self.side, self.tile, self.conv)
    }

    fn evaluate(&self, operands: &[&Array], ty: &TensorType, resolve: Resolve) -> Result<Array> {
        let [panels, positions, inputs, width] = [0, 1, 2, 3].map(|axis| operands[1].shape()[axis]);
        let (transforms, mut matrix) = (Transforms::for_tile(self.side), vec![0.0; positions * 9]);
        (0..9).for_each(|tap| {
            transforms.terms_of(tap).for_each(|(at, factor)| matrix[at * 9 + tap] = factor)
        });
        let rows = apply(&Op::Permute(vec![0, 3, 2, 1]), &[operands[1]])?;
        let rows = rows.reshape(vec![panels * width * inputs, positions])?;
        let taps = apply(
            &Op::MatMul { accumulator: ty.dtype },
            &[&rows, &Array::from_vec(matrix, &[positions, 9])?],
        )?;
        let used = Op::Slice { axis: 0, start: Dim::ZERO, step: 1, size: ty.shape[3].clone() };
        let filter = chain(&taps.reshape(vec![panels * width, inputs, 3, 3])?, [used])?;
        reference(&self.conv, operands[0], &filter, resolve)
    }
}

impl Operator for WinogradConv {
    fn kernel(&self, operands: &mut dyn Operands, _: &[Index]) -> WithEpilogue {
        let Self { side, tile, .. } = *self;
        Stencil::of(&self.conv, operands, move |stencil| Winograd { stencil, side, tile })
    }
}
