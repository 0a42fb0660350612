//! Transposed convolution, as plain convolutions whose results are interleaved.
//!
//! Output `j * stride + p` is the sum over `q` of `x[j - q] * filter[q * stride + p]`. So each phase
//! `p` has output channels of its own in a plain convolution over the rounds `q`. If the stride does
//! not divide the taps, the later phases have one round less, and get a convolution of their own: a
//! weight of zero in its place would carry a NaN to outputs that it does not reach.

use tensorkiln_ir::graph::Condition;
use tensorkiln_ir::{DType, Dim, Result, Value};

use crate::{Builder, Sliding};

/// How one spatial axis splits into phases.
struct Phases {
    stride: usize,
    dilation: usize,
    /// The rounds of the first phases, and the number of phases that have so many.
    rounds: Dim,
    full: usize,
    /// The first step `j` that the result needs, and the number of steps.
    first: Dim,
    steps: Dim,
}

impl Builder {
    /// The transpose of [`Builder::conv`], with `filter` as `[input, output / groups, taps..]`.
    ///
    /// An axis of `size` becomes `(size - 1) * stride + span`, less its padding. So output
    /// padding is written as less padding after, which may be negative.
    pub fn conv_transpose(
        &mut self,
        x: Value,
        filter: Value,
        axes: &[Sliding],
        groups: usize,
    ) -> Result<Value> {
        self.accumulate([x, filter], |b, accumulator| {
            b.conv_transpose_as(x, filter, axes, groups, accumulator)
        })
    }

    /// As [`Builder::conv_transpose`], summed as `accumulator`.
    pub fn conv_transpose_as(
        &mut self,
        mut x: Value,
        filter: Value,
        axes: &[Sliding],
        groups: usize,
        accumulator: DType,
    ) -> Result<Value> {
        self.require_spatial(x, axes.len()).and(self.require_spatial(filter, axes.len()))?;
        if groups == 0 || axes.iter().any(|axis| axis.stride == 0 || axis.dilation == 0) {
            return Err(self.error("groups, strides and dilations must be at least 1"));
        }
        let (rank, ty, image) = (axes.len(), self.ty(filter).clone(), self.shape(x));
        let (each, outputs) = (ty.shape[0].floor_div(groups), ty.shape[1].clone());
        let even = Condition::Equal(ty.shape[0].clone(), &each * groups);
        self.require(even, format_args!("{ty} cannot be split in {groups} groups"))?;
        let mut filter = self.coerce_axis(filter, 0, &(&each * groups))?;
        let mut parts = vec![groups.into(), each, outputs.clone()];
        let (mut phases, mut crops) = (Vec::new(), Vec::new());
        for (at, axis) in (2..).zip(axes) {
            let (taps, (before, after)) = (&ty.shape[at], &axis.padding);
            let length = (&image[at] - 1) * axis.stride + axis.window(taps).span() - before - after;
            // Where the phases are irregular or unknown, the input is spread out with zeros instead.
            let (stride, full) = match taps.as_usize() {
                Some(taps @ 1..) if axis.dilation == 1 => {
                    (axis.stride, (taps - 1) % axis.stride + 1)
                }
                _ => (1, 1),
            };
            x = self.dilate(x, at, axis.stride - stride)?;
            let rounds = taps.ceil_div(stride);
            filter = self.pad(filter, at, &Dim::ZERO, &(&rounds * stride - taps), 0.0)?;
            let first = before.floor_div(stride);
            let steps = (before + &length).ceil_div(stride) - &first;
            crops.push((before - &first * stride, length));
            parts.extend([rounds.clone(), stride.into()]);
            phases.push(Phases { stride, dilation: axis.dilation, rounds, full, first, steps });
        }
        // From [group, input, output, (round, phase)..] to [group, phase.., output, input, round..].
        let order = [0].into_iter().chain((0..rank).map(|at| 4 + 2 * at)).chain([2, 1]);
        let order: Vec<usize> = order.chain((0..rank).map(|at| 3 + 2 * at)).collect();
        let filter = self.reshape(filter, &parts)?;
        let filter = self.permute(filter, &order)?;
        let sums = self.convolve_phases([x, filter], &phases, 0, accumulator)?;

        // From [batch, step.., group, phase.., output] to [batch, (step, phase).., group, output].
        let order = [0].into_iter().chain((1..=rank).flat_map(|at| [at, at + rank + 1]));
        let order: Vec<usize> = order.chain([rank + 1, 2 * rank + 2]).collect();
        let sizes = phases.iter().map(|axis| &axis.steps * axis.stride);
        let joined: Vec<Dim> =
            [image[0].clone()].into_iter().chain(sizes).chain([outputs * groups]).collect();
        let whole = self.rearrange(sums, &self.shape(sums), &order, &joined)?;
        let whole = self.move_axis(whole, rank + 1, 1)?;
        (2..)
            .zip(crops)
            .try_fold(whole, |x, (axis, (start, length))| self.narrow(x, axis, start, length))
    }

    /// The `[batch, step.., group, phase.., output]` of `[group, phase.., output, input, round..]`.
    /// Along the axes before `axis`, all phases of the filter have all of its rounds.
    fn convolve_phases(
        &mut self,
        [x, filter]: [Value; 2],
        phases: &[Phases],
        axis: usize,
        accumulator: DType,
    ) -> Result<Value> {
        let rank = phases.len();
        let Some(Phases { stride, full, rounds, .. }) = phases.get(axis) else {
            return self.convolve_rounds([x, filter], phases, accumulator);
        };
        let (in_filter, in_sums) = (1 + axis, rank + 2 + axis);
        let longer = self.narrow(filter, in_filter, 0, *full)?;
        let sums = self.convolve_phases([x, longer], phases, axis + 1, accumulator)?;
        if full == stride || *rounds == 1 {
            return self.pad(sums, in_sums, &Dim::ZERO, &(stride - full).into(), 0.0);
        }
        let shorter = self.narrow(filter, in_filter, *full, stride - full)?;
        let shorter = self.narrow(shorter, rank + 3 + axis, 0, rounds - 1)?;
        let others = self.convolve_phases([x, shorter], phases, axis + 1, accumulator)?;
        self.concat(&[sums, others], in_sums)
    }

    /// As [`Builder::convolve_phases`], by one convolution.
    fn convolve_rounds(
        &mut self,
        [x, filter]: [Value; 2],
        phases: &[Phases],
        accumulator: DType,
    ) -> Result<Value> {
        let (rank, shape, image) = (phases.len(), self.shape(filter), self.shape(x));
        let (channels, window) = shape.split_at(rank + 2);
        let filter = self.reshape(filter, &[&[Dim::product(channels)], window].concat())?;
        let filter = (2..2 + rank).try_fold(filter, |filter, axis| self.flip(filter, axis))?;
        let sliding = |(at, Phases { dilation, first, steps, .. }): (usize, &Phases)| Sliding {
            stride: 1,
            dilation: *dilation,
            padding: ((&window[1 + at] - 1) * *dilation - first, first + steps - &image[2 + at]),
        };
        let axes: Vec<Sliding> = phases.iter().enumerate().map(sliding).collect();
        let groups = channels[0].as_usize().unwrap_or(1);
        let sums = self.conv_as(x, filter, &axes, groups, accumulator)?;
        // Channels last, where they are computed.
        let sums = self.move_axis(sums, 1, rank + 1)?;
        let steps = phases.iter().map(|axis| axis.steps.clone());
        let shape = [image[0].clone()].into_iter().chain(steps).chain(channels.iter().cloned());
        self.reshape(sums, &shape.collect::<Vec<_>>())
    }
}
