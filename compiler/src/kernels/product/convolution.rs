//! Convolutions as matrix products. The left side is a view of the padded input, so nothing is
//! copied for it.

use tensorkiln_ir::graph::Binary;
use tensorkiln_ir::{DType, Dim, Op, Result, Value};

use super::Factors;
use super::matching::{integer_dot, is_tiled};
use crate::kernels::convolution::Convolution;
use crate::rewrite::Rewriter;

/// The most taps that become channels, since their additions are written out.
const MOST_TAPS: usize = 16;
/// Each partial sum must have this many terms, to repay storing and adding it.
const FEWEST_TERMS: usize = 8;

/// Gives `[pixels, groups, outputs]`.
pub fn convolve(new: &mut Rewriter, convolution: Convolution) -> Result<Value> {
    let Convolution { conv, mut x, mut filter, shape, layout, .. } = convolution;
    let spatial = conv.windows.len();
    let groups = Dim::from(conv.groups);
    let mut channels = new.graph.shape(filter)[1].clone();
    let outputs = new.graph.shape(filter)[0].floor_div(&groups);
    let mut grouped = new.shape(x);
    grouped.splice(spatial + 1.., [groups.clone(), channels.clone()]);
    x = new.reshape(x, grouped)?;
    for (axis, (before, after)) in conv.padding.iter().enumerate() {
        x = new.pad_with_zeros(x, axis + 1, before.clone(), after.clone())?;
    }
    // An integer tile reads whole words. Converting here spares a copy of every window.
    let words =
        integer_dot(&new.graph, layout, [x, filter], conv.accumulator).map(Factors::Integer);
    if let Some(words) = words.filter(|_| is_tiled(&outputs)) {
        let missing = channels.round_up(words.depth()) - &channels;
        x = new.pad_with_zeros(x, spatial + 2, Dim::ZERO, missing.clone())?;
        filter = new.pad_with_zeros(filter, 1, Dim::ZERO, missing.clone())?;
        channels = channels + missing;
        if words.depth() == 2 {
            x = new.cast(x, DType::I16)?;
        }
    }
    let source = new.graph.before_reshapes(x);
    if new.graph[source].op.is_view() && !new.is_constant(x) {
        x = new.materialize(x)?;
    }
    for (axis, window) in conv.windows.iter().enumerate().rev() {
        x = new.emit(Op::Windows { axis: axis + 1, window: window.clone() }, &[x])?;
    }
    // From [n, (position, tap).., group, channel] to [group, n, position.., tap.., channel].
    let (positions, taps) = ((0..spatial).map(|a| 2 * a + 1), (0..spatial).map(|a| 2 * a + 2));
    let order = [2 * spatial + 1, 0].into_iter().chain(positions).chain(taps);
    x = new.permute(x, order.chain([2 * spatial + 2]))?;
    let pixels = Dim::product(&shape[..=spatial]);
    let taps = Dim::product(conv.windows.iter().map(|window| &window.taps));
    x = new.reshape(x, [groups.clone(), pixels, &taps * &channels])?;
    filter =
        new.reshape(filter, [groups.clone(), outputs.clone(), channels.clone(), taps.clone()])?;
    filter = new.permute(filter, [0, 3, 2, 1])?;
    filter = new.reshape(filter, [groups, taps * channels, outputs])?;
    let product = new.emit(Op::MatMul { accumulator: conv.accumulator }, &[x, filter])?;
    new.permute(product, [1, 0, 2])
}

/// Takes a convolution with so few outputs that they would leave most lanes of a tile idle, as the
/// last layer of an image or audio model does.
///
/// Each tap along a row gets output channels of its own, in a convolution that is one tap wide.
/// Adding those up, each shifted by its tap, gives the same terms in another order.
pub fn convolve_to_few(new: &mut Rewriter, convolution: Convolution) -> Result<Option<Value>> {
    let Convolution { conv, x, filter, shape, layout, .. } = convolution;
    let sizes = new.graph[filter].ty.fixed_shape().unwrap_or_default();
    let [outputs, ref depth @ .., taps] = sizes[..] else { return Ok(None) };
    let plain = conv.groups == 1 && conv.accumulator == DType::F32;
    let few = (1..=layout.lanes.max(8) / 2).contains(&outputs);
    let pays = (2..=MOST_TAPS).contains(&taps)
        && depth.iter().product::<usize>() >= FEWEST_TERMS * outputs;
    if !(plain && few && pays && conv.windows.last().is_some_and(|window| window.stride == 1)) {
        return Ok(None);
    }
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
    let partial = convolve(new, Convolution { conv: &thin, filter, shape: &wide, ..convolution })?;
    let partial = new.reshape(partial, wide)?;

    let share = |new: &mut Rewriter, tap: usize| {
        let shifted = new.slice(partial, row, (tap * dilation).into(), shape[row].clone())?;
        new.slice(shifted, channel, &shape[channel] * tap, shape[channel].clone())
    };
    let first = share(new, 0)?;
    let total = (1..taps).try_fold(first, |total, tap| {
        let next = share(new, tap)?;
        new.binary(Binary::Add, total, next)
    });
    total.map(Some)
}

/// Takes a convolution of so few channels that only pixels can fill the lanes, such as an image filter.
/// It works channels first, as a product of the filter with the windows of each row.
pub fn convolve_in_planes(new: &mut Rewriter, convolution: Convolution) -> Result<Option<Value>> {
    let Convolution { conv, x, filter, shape, .. } = convolution;
    let (spatial, sizes) =
        (conv.windows.len(), new.graph[filter].ty.fixed_shape().unwrap_or_default());
    let [outputs, members, ..] = sizes[..] else { return Ok(None) };
    let few = (1..=3).contains(&outputs) && (1..=3).contains(&(members * conv.groups));
    if !(few && conv.accumulator.is_float() && spatial > 0) {
        return Ok(None);
    }
    let mut x = new.permute(x, [0, spatial + 1].into_iter().chain(1..=spatial))?;
    for (axis, (before, after)) in (2..).zip(&conv.padding) {
        x = new.pad_with_zeros(x, axis, before.clone(), after.clone())?;
    }
    if new.graph[new.graph.before_reshapes(x)].op.is_view() && !new.is_constant(x) {
        x = new.materialize(x)?;
    }
    for (axis, window) in conv.windows.iter().enumerate().rev() {
        x = new.emit(Op::Windows { axis: axis + 2, window: window.clone() }, &[x])?;
    }
    // From [n, channel, (position, tap)..] to [n, row.., channel, tap.., column].
    let (rows, taps) = ((1..spatial).map(|axis| 2 * axis), (1..=spatial).map(|axis| 2 * axis + 1));
    x = new.permute(x, [0].into_iter().chain(rows).chain([1]).chain(taps).chain([2 * spatial]))?;
    let (batch, depth) = (&shape[..spatial], sizes[1..].iter().product::<usize>());
    let x = new.reshape(
        x,
        [batch, &[conv.groups.into(), depth.into(), shape[spatial].clone()]].concat(),
    )?;
    let own = [conv.groups, outputs / conv.groups, depth].map(Dim::from);
    let filter = new.reshape(filter, [&vec![Dim::ONE; spatial], &own[..]].concat())?;
    let filter = new.broadcast(filter, [batch, &own].concat())?;
    let product = new.emit(Op::MatMul { accumulator: conv.accumulator }, &[filter, x])?;
    let product =
        new.reshape(product, [batch, &[outputs.into(), shape[spatial].clone()]].concat())?;
    new.permute(product, (0..spatial).chain([spatial + 1, spatial])).map(Some)
}
