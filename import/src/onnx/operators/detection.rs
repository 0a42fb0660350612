//! The operators of object detectors: choosing boxes, and pooling inside them.

use tensorkiln_ir::graph::Reduction;
use tensorkiln_ir::{DType, Dim, Op, Result, Value};
use tensorkiln_ops::iterate::Pass;
use tensorkiln_ops::{Builder, Formula, iterate, known, of};

use super::as_float;
use super::sampling::{Tap, corners, taps, total};
use super::slicing::equal_pieces;
use crate::onnx::convert::node::{Node, shape_of};
use crate::onnx::convert::operator::{Operator, one};

pub(super) const OPERATORS: &[Operator] = &[
    one("MaxRoiPool", |b, n| as_float(b, n, |b, x| roi_pool(b, n, x))),
    one("NonMaxSuppression", suppress).note("The result's size depends on the data"),
    one("RoiAlign", |b, n| as_float(b, n, |b, x| roi_align(b, n, x))),
];

/// `[count, 4]` boxes as the node gives them, as (low, high) along one axis and then the other.
fn edges(b: &mut Builder, boxes: Value, centred: bool) -> Result<Value> {
    let [p, q, r, s] = equal_pieces(b, boxes, 1)?.map(of);
    let sides = [(p, r), (q, s)].map(|(first, second)| match centred {
        true => [&first - &second / 2.0, &first + &second / 2.0],
        false => [first.min(&second), first.max(&second)],
    });
    let edges = sides.iter().flatten().map(|edge| edge.build(b)).collect::<Result<Vec<_>>>()?;
    b.concat(&edges, 1)
}

/// Only the boxes whose scores pass are sorted, by image and class and then by score, and compared.
fn suppress(b: &mut Builder, node: &Node) -> Result<Value> {
    let (boxes, scores) = (b.cast(node.input(0)?, DType::F32)?, node.input(1)?);
    let [batch, classes, count] = &shape_of(b, scores)?;
    let boxes = b.coerce(boxes, &[batch.clone(), count.clone(), 4.into()])?;
    let mut setting = |at| node.filled(b, at)?.map(|x| b.reshape(x, &[])).transpose();
    let (most, overlap, least) = (setting(2)?, setting(3)?, setting(4)?);
    let (most, centred) =
        (most.map_or(of(0), of).cast(DType::I64).build(b)?, node.flag("center_point_box", false)?);
    if known::as_size(b, most).is_some_and(|most| most.is_at_most(0)) || b.ty(scores).count() == 0 {
        return b.zeros(DType::I64, &[Dim::ZERO, 3.into()]);
    }
    let scores = b.reshape(scores, &[b.ty(scores).count()])?;
    let live = least.map_or(of(scores).eq(scores), |least| of(scores).gt(least)).build(b)?;
    let mut places = b.compact(live)?;
    let by_score = b.gather(scores, &[places]).and_then(|own| b.argsort(own, 0, true))?;
    places = b.gather(places, &[by_score])?;
    if !(batch * classes).is_at_most(1) {
        let by_group =
            (of(places) / count).build(b).and_then(|groups| b.argsort(groups, 0, false))?;
        places = b.gather(places, &[by_group])?;
    }
    let groups = (of(places) / count).build(b)?;
    let own = [(of(groups) / classes).build(b)?, (of(places) - of(groups) * count).build(b)?];
    let candidates = b.gather(boxes, &own).and_then(|boxes| edges(b, boxes, centred))?;
    let overlap = overlap.map_or(of(0.0), of).cast(DType::F32).build(b)?;
    let kept = b.push(Op::Suppress, &[candidates, groups, overlap, most])?;
    let kept = of(b.compress(places, kept, 0)?);
    let columns = [&kept / (classes * count), &kept / count % classes, &kept % count];
    let columns = columns.iter().map(|column| column.build(b)).collect::<Result<Vec<_>>>()?;
    b.stack(&columns, 1)
}

fn roi_align(b: &mut Builder, node: &Node, x: Value) -> Result<Value> {
    let ([_, _, height, width], rois) = (shape_of(b, x)?, b.cast(node.input(1)?, b.dtype(x))?);
    let ([count, _], dtype) = (shape_of(b, rois)?, b.dtype(x));
    let (images, image) =
        (b.coerce(node.input(2)?, std::slice::from_ref(&count))?, b.move_axis(x, 1, 3)?);
    let bins = [node.count("output_height", Some(1))?, node.count("output_width", Some(1))?];
    let (scale, ratio) = (node.float("spatial_scale", 1.0)?, node.int("sampling_ratio", 0)?);
    let transforms = ["half_pixel", "output_half_pixel"];
    let shifted = node.opset >= 16
        && node.choice("coordinate_transformation_mode", &transforms)? == "half_pixel";
    let results = iterate::counted(b, &count, &[], &mut |b, at, _| {
        let roi = iterate::element(b, rois, 0, at)?;
        let (mut axes, mut samples) = (Vec::new(), Dim::ONE);
        for (axis, size) in [&height, &width].into_iter().enumerate() {
            let mut edge = |at: usize| {
                b.index_axis(roi, 0, at).map(|x| of(x) * scale - if shifted { 0.5 } else { 0.0 })
            };
            let (start, end) = (edge(1 - axis)?, edge(3 - axis)?);
            let bin = if shifted { end - &start } else { (end - &start).max(1.0) } / bins[axis];
            let each =
                if ratio > 0 { of(ratio) } else { bin.ceil().cast(DType::I64).max(0) }.build(b)?;
            let each = known::size(b, each, None)?;
            // The points are [bin row, bin column, sample row, sample column].
            let mut steps = |count: &Dim, axis| {
                b.iota(count)
                    .and_then(|steps| b.along_axis(steps, axis, 4))
                    .map(|steps| of(steps).cast(dtype))
            };
            let at = start
                + steps(&bins[axis].into(), axis)? * &bin
                + (steps(&each, 2 + axis)? + 0.5) * bin / &each;
            let inside = Some(at.ge(-1.0) & at.le(size));
            let confined = |tap: Tap| Tap {
                index: tap.index.clamp(0, size - 1),
                inside: inside.clone(),
                ..tap
            };
            axes.push(taps(b, &at.clamp(0.0, size - 1), 1)?.into_iter().map(confined).collect());
            samples = samples * each;
        }
        let source = iterate::element(b, images, 0, at)?;
        let terms = corners(b, image, &[source], &axes)?;
        let pooled = if node.choice("mode", &["avg", "max"])? == "avg" {
            of(total(b, &terms).and_then(|all| b.sum(all, &[2, 3], false))?) / samples.maximum(1)
        } else {
            let peaks = terms[1..].iter().try_fold(terms[0], |peak, &term| b.max(peak, term))?;
            of(samples).gt(0).select(b.reduce(Reduction::Max, peaks, &[2, 3], false)?, 0.0)
        };
        Ok(Pass { again: None, carried: Vec::new(), stacked: vec![pooled.build(b)?] })
    })?;
    b.move_axis(results[0], 3, 1)
}

fn roi_pool(b: &mut Builder, node: &Node, x: Value) -> Result<Value> {
    let (rois, dtype) = (b.cast(node.input(1)?, b.dtype(x))?, b.dtype(x));
    let ([_, _, height, width], [count, _]) = (shape_of(b, x)?, shape_of(b, rois)?);
    node.required_ints("pooled_shape")?;
    let (bins, scale) = (node.counts("pooled_shape", 2)?, node.float("spatial_scale", 1.0)?);
    let image = b.move_axis(x, 1, 3)?;
    let results = iterate::counted(b, &count, &[], &mut |b, at, _| {
        let roi = iterate::element(b, rois, 0, at)?;
        let source = b.index_axis(roi, 0, 0).and_then(|source| b.cast(source, DType::I64))?;
        // The pixels are [bin row, bin column, row, column]. A shorter bin repeats its last.
        let (mut pixels, mut filled) = (vec![source], of(b.scalar(DType::Bool, 1.0)?));
        for (axis, size) in [&height, &width].into_iter().enumerate() {
            let mut edge = |at: usize| b.index_axis(roi, 0, at).map(|x| of(x) * scale);
            let rounded = |x: Formula| x.lt(0.0).select((&x - 0.5).ceil(), (&x + 0.5).floor());
            let (start, end) = (rounded(edge(2 - axis)?), rounded(edge(4 - axis)?));
            let bin = (end - &start + 1.0).max(1.0) / bins[axis];
            let mut steps =
                |count: &Dim, axis| b.iota(count).and_then(|all| b.along_axis(all, axis, 4));
            let step = of(steps(&bins[axis].into(), axis)?).cast(dtype);
            let [low, high] = [(&step * &bin).floor(), ((step + 1.0) * bin).ceil()]
                .map(|offset| (offset + &start).cast(DType::I64).clamp(0, size));
            let lengths = (&high - &low).build(b)?;
            let longest =
                of(b.reduce(Reduction::Max, lengths, &[0, 1, 2, 3], false)?).max(0).build(b)?;
            let longest = known::size(b, longest, Some(size.clone()))?;
            let taps = b.iota(&longest).and_then(|taps| b.along_axis(taps, 2 + axis, 4))?;
            pixels.push((low + taps).min(high - 1).clamp(0, size - 1).build(b)?);
            filled = filled & of(lengths).gt(0);
        }
        let peaks = b
            .gather(image, &pixels)
            .and_then(|all| b.reduce(Reduction::Max, all, &[2, 3], false))?;
        let filled = filled.build(b).and_then(|filled| b.squeeze(filled, 3))?;
        let pooled = (of(filled) & of(peaks).ne(f64::NEG_INFINITY)).select(peaks, 0.0).build(b)?;
        Ok(Pass { again: None, carried: Vec::new(), stacked: vec![pooled] })
    })?;
    b.move_axis(results[0], 3, 1)
}
