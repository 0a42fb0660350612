//! Moves a permutation past a reshape, or else moves that reshape on as well.

use std::ops::Range;

use tensorkiln_ir::limits::MAX_RANK;
use tensorkiln_ir::{Dim, Op, Result, Value};

use super::Rewriter;
use super::sink::inverse;

/// The shape that splits both `from` and `to`, and the axes of it that each axis of `to` merges.
fn common_split(from: &[Dim], to: &[Dim]) -> Option<(Vec<Dim>, Vec<Range<usize>>)> {
    let mut sources = from.iter().filter(|&size| *size != 1).cloned();
    let (mut split, mut runs, mut unused) = (Vec::new(), Vec::new(), Dim::ONE);
    for size in to {
        let (start, mut wanted) = (split.len(), size.clone());
        while wanted != 1 {
            if unused == 1 {
                unused = sources.next()?;
            }
            let part = if unused.exact_div(&wanted).is_some() { &wanted } else { &unused }.clone();
            (unused, wanted) = (unused.exact_div(&part)?, wanted.exact_div(&part)?);
            split.push(part);
        }
        if split.len() == start {
            split.push(Dim::ONE);
        }
        runs.push(start..split.len());
    }
    let whole = unused == 1 && sources.next().is_none();
    let legal = split.len() <= MAX_RANK && split.iter().all(Dim::is_non_negative);
    (whole && legal).then_some((split, runs))
}

impl Rewriter {
    /// A reshape can come first if each run of axes that it merges is a run in the source too.
    pub(super) fn sink_below_reshape(
        &mut self,
        x: Value,
        order: &[usize],
        to: &[Dim],
    ) -> Result<Option<Value>> {
        let (source, from) = (self.graph[x].operands[0], self.shape(x));
        let mut sources: Vec<usize> = (0..from.len()).filter(|&a| from[a] != 1).collect();
        sources.sort_unstable_by_key(|&axis| order[axis]);
        // For each axis of the result, where in the source its run starts.
        let (mut starts, mut run) = (Vec::new(), Vec::new());
        for axis in (0..from.len()).filter(|&axis| from[axis] != 1) {
            let place = sources.iter().position(|&own| own == axis).unwrap_or(0);
            if run.last().is_some_and(|&last| place != last + 1) {
                return Ok(None);
            }
            run.push(place);
            let count = Dim::product(run.iter().map(|&place| &from[sources[place]]));
            let rest = &to[starts.len()..];
            if let Some(taken) = (1..=rest.len()).find(|&n| Dim::product(&rest[..n]) == count) {
                starts.extend(std::iter::repeat_n(run[0], taken));
                run.clear();
            }
        }
        if !run.is_empty() || from.contains(&Dim::ZERO) {
            return Ok(None);
        }
        starts.resize(to.len(), starts.last().copied().unwrap_or(0));
        // A batch of 1 stays in front, as any other batch would.
        starts.iter_mut().zip(to).take_while(|(_, size)| **size == 1).for_each(|(at, _)| *at = 0);
        let mut axes: Vec<usize> = (0..to.len()).collect();
        axes.sort_by_key(|&axis| starts[axis]);
        let op = Op::Reshape(axes.iter().map(|&axis| to[axis].clone()).collect());
        self.below(x, inverse(&axes), |new| new.emit(op, &[source]))
    }

    /// If `value` reshapes a convolution's permuted result, that result.
    fn before_merge(&self, value: Value) -> Option<Value> {
        let (Op::Reshape(_), &[x]) = (&self.graph[value].op, &self.graph[value].operands[..])
        else {
            return None;
        };
        self.is_convolved(x).then_some(x)
    }

    /// Does `op` before the reshape that merges channels with pixels, as a group norm's does. The
    /// reshape that parts them again then meets this one, and the channels have stayed last.
    pub(super) fn postpone_merge(&mut self, op: &Op, operands: &[Value]) -> Result<Option<Value>> {
        let Some(source) = operands.iter().find_map(|&x| self.before_merge(x)) else {
            return Ok(None);
        };
        let follows =
            |&x: &Value| self.before_merge(x).is_some() || self.graph.before_broadcast(x) != x;
        let mut merged = self.shape(operands[0]);
        let movable = op.is_elementwise() || matches!(op, Op::Reduce(..));
        if !movable || !operands.iter().all(follows) || merged.contains(&Dim::ZERO) {
            return Ok(None);
        }
        let Some((split, runs)) = common_split(self.graph.shape(source), &merged) else {
            return Ok(None);
        };
        let mut parted = Vec::new();
        for &operand in operands {
            let small = self.graph.before_broadcast(operand);
            let mut shape = split.clone();
            for (run, _) in runs.iter().zip(self.shape(small)).filter(|(_, size)| *size == 1) {
                shape[run.clone()].fill(Dim::ONE);
            }
            let small = self.reshape(small, shape)?;
            parted.push(self.emit(Op::Broadcast(split.clone()), &[small])?);
        }
        let mut op = op.clone();
        if let Op::Reduce(_, axes) = &mut op {
            axes.iter().rev().for_each(|&axis| drop(merged.remove(axis)));
            *axes = axes.iter().flat_map(|&axis| runs[axis].clone()).collect();
        }
        // Not through `emit`, which would come back here if an operand is still merged.
        let Some(result) = self.sink_permutation(&op, &parted)? else { return Ok(None) };
        self.reshape(result, merged).map(Some)
    }
}
