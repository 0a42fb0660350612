//! Convolutions with so few outputs that they would leave most lanes of a tile idle, as the last
//! layer of an image or audio model does.
//!
//! Each tap along a row gets output channels of its own, in a convolution that is one tap wide.
//! Adding those up, each shifted by its tap, gives the same terms in another order.

use tensorkiln_ir::graph::{Binary, Conv};
use tensorkiln_ir::{Cpu, DType, Dim, Op, Result, Value};

use super::convolution::as_product;
use super::rewriter::Rewriter;

/// The additions are written out, so there is a limit to them.
const MOST_TAPS: usize = 16;
/// Each sum must have this many terms, to repay storing and adding it.
const FEWEST_TERMS: usize = 8;

/// The taps along a row, if it pays to make channels of them.
pub fn choose(new: &Rewriter, cpu: &Cpu, conv: &Conv, filter: Value) -> Option<usize> {
    let shape = new.graph[filter].ty.fixed_shape()?;
    let [outputs, ref depth @ .., taps] = shape[..] else { return None };
    let plain = conv.groups == 1 && conv.accumulator == DType::F32;
    let narrow = (1..=cpu.isa.lanes().max(8) / 2).contains(&outputs);
    let pays = (2..=MOST_TAPS).contains(&taps)
        && depth.iter().product::<usize>() >= FEWEST_TERMS * outputs;
    (plain && narrow && pays && conv.windows.last()?.stride == 1).then_some(taps)
}

/// The convolution of channels-last `x`, whose result has `shape`.
pub fn convolve(
    new: &mut Rewriter,
    cpu: &Cpu,
    conv: &Conv,
    taps: usize,
    [x, filter]: [Value; 2],
    shape: &[Dim],
) -> Result<Value> {
    let (row, channel) = (shape.len() - 2, shape.len() - 1);
    let mut thin = conv.clone();
    let (window, (before, after)) = (&mut thin.windows[row - 1], &conv.padding[row - 1]);
    window.taps = Dim::ONE;
    let dilation = window.dilation;

    let mut wide = shape.to_vec();
    (wide[row], wide[channel]) =
        (&new.graph.shape(x)[row] + before + after, &shape[channel] * taps);
    let mut by_tap = new.shape(filter);
    (by_tap[0], by_tap[channel]) = (wide[channel].clone(), Dim::ONE);
    let filter = new.permute(filter, [channel].into_iter().chain(0..channel))?;
    let filter = new.reshape(filter, by_tap)?;
    // Whole vectors of 128 bits are stored without a mask, and fewer than one would not be tiled.
    let unused = wide[channel].round_up(4) - &wide[channel];
    wide[channel] = &wide[channel] + &unused;
    let filter = new.pad_with_zeros(filter, 0, Dim::ZERO, unused)?;
    let sums = as_product(new, cpu, &thin, x, filter, &wide)?;
    let sums = new.reshape(sums, wide)?;

    let share = |new: &mut Rewriter, tap: usize| {
        let shifted = new.slice(sums, row, (tap * dilation).into(), shape[row].clone())?;
        new.slice(shifted, channel, &shape[channel] * tap, shape[channel].clone())
    };
    let first = share(new, 0)?;
    (1..taps).try_fold(first, |total, tap| {
        let next = share(new, tap)?;
        new.emit(Op::Binary(Binary::Add), &[total, next])
    })
}
