//! The operators of object detectors: choosing boxes, and pooling inside them.

use tensorkiln_ir::graph::Reduction;
use tensorkiln_ir::{DType, Dim, Result, Scalar, Value};
use tensorkiln_ops::Builder;

use super::indexing::{select, zeros};
use super::iterate::{self, Pass};
use super::sampling::{Tap, corners, taps, total};
use super::slicing::equal_pieces;
use super::{Operator, as_float, one};
use crate::onnx::formula::{Formula, of};
use crate::onnx::known;
use crate::onnx::node::{Node, shape_of};

pub(super) const OPERATORS: &[Operator] = &[
    one("MaxRoiPool", |b, n| as_float(b, n, |b, x| roi_pool(b, n, x))),
    one("NonMaxSuppression", suppress).note("The result's size depends on the data"),
    one("RoiAlign", |b, n| as_float(b, n, |b, x| roi_align(b, n, x))),
];

/// The (low, high) edges of each box along each of the two axes, each as `[batch, 1, box]`.
fn edges(b: &mut Builder, node: &Node, boxes: Value) -> Result<[[Value; 2]; 2]> {
    let columns = b.transpose(boxes, 1, 2).and_then(|boxes| b.coerce_axis(boxes, 1, &4.into()))?;
    let [p, q, r, s] = equal_pieces(b, columns, 1)?.map(of);
    let centred = node.flag("center_point_box", false)?;
    let mut side = |first: Formula, second: Formula| -> Result<[Value; 2]> {
        let (low, high) = match centred {
            true => (&first - &second / 2.0, &first + &second / 2.0),
            false => (first.min(&second), first.max(&second)),
        };
        Ok([low.build(b)?, high.build(b)?])
    };
    Ok([side(p, r)?, side(q, s)?])
}

/// Each pass picks the best live box of every class of every image, and strikes out its overlaps.
fn suppress(b: &mut Builder, node: &Node) -> Result<Value> {
    let (boxes, scores) = (node.input(0)?, node.input(1)?);
    let shape @ [batch, classes, count] = &shape_of(b, scores)?;
    let boxes = b.coerce(boxes, &[batch.clone(), count.clone(), 4.into()])?;
    let mut setting = |at| node.filled(b, at)?.map(|x| b.reshape(x, &[])).transpose();
    let (most, overlap, least) = (setting(2)?, setting(3)?, setting(4)?);
    let most = most.map_or(of(0), of).clamp(0, count).build(b)?;
    let most = known::size(b, most, Some(count.clone()))?;
    let sides = edges(b, node, boxes)?;
    if most.is_at_most(0) {
        return zeros(b, DType::I64, &[Dim::ZERO, 3.into()]);
    }
    let live = least.map_or(of(scores).eq(scores), |least| of(scores).gt(least)).build(b)?;
    let picks =
        b.full(Scalar::from_i64(DType::I64, -1), &[batch.clone(), classes.clone(), most.clone()])?;
    let any = |b: &mut Builder, live| b.reduce(Reduction::Max, live, &[0, 1, 2], false);
    let start = any(b, live)?;
    let results =
        iterate::iterate(b, Some(&most), Some(start), &[live, picks], &mut |b, at, carried| {
            let (live, positions) = (of(carried[0]), b.iota_along(shape, 2)?);
            let ranked = live.select(scores, f64::NEG_INFINITY).build(b)?;
            let leads = &live & of(ranked).eq(b.reduce(Reduction::Max, ranked, &[2], true)?);
            let candidates = leads.select(positions, count).build(b)?;
            let best = of(b.reduce(Reduction::Min, candidates, &[2], true)?);
            let (place, pick) =
                (best.min(count - 1).build(b)?, best.lt(count).select(&best, -1).build(b)?);
            let (mut shared, mut own_area, mut best_area) = (of(1.0), of(1.0), of(1.0));
            for [low, high] in sides {
                let mut chosen = |edge| {
                    b.broadcast_to(edge, shape).and_then(|all| b.gather_along(all, place, 2))
                };
                let (best_low, best_high) = (chosen(low)?, chosen(high)?);
                shared = shared * (of(high).min(best_high) - of(low).max(best_low)).max(0.0);
                (own_area, best_area) =
                    (own_area * (of(high) - low), best_area * (of(best_high) - best_low));
            }
            let covered =
                (&shared / (own_area + best_area - &shared)).gt(overlap.map_or(of(0.0), of));
            let live = (live & !covered & best.ne(positions)).build(b)?;
            let picks = b.update_slice(carried[1], pick, &[Dim::ZERO, Dim::ZERO, at.clone()])?;
            Ok(Pass { again: Some(any(b, live)?), carried: vec![live, picks], stacked: Vec::new() })
        })?;
    let places = b.ge(results[1], 0).and_then(|made| b.nonzero(made))?;
    let mut columns = (0..3).map(|axis| select(b, places, 0, axis)).collect::<Result<Vec<_>>>()?;
    columns[2] = b.gather(results[1], &columns)?;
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
                select(b, roi, 0, at).map(|x| of(x) * scale - if shifted { 0.5 } else { 0.0 })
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
    let results = iterate::counted(b, &count, &[], &mut |b, at, _| {
        let roi = iterate::element(b, rois, 0, at)?;
        let source = select(b, roi, 0, 0).and_then(|source| b.cast(source, DType::I64))?;
        let mut peaks = b.gather(x, &[source])?;
        // Each round pools the last axis, and puts its bins before the other spatial axis.
        for (axis, size) in [(1, &width), (0, &height)] {
            let mut edge = |at: usize| select(b, roi, 0, at).map(|x| of(x) * scale);
            let rounded = |x: Formula| x.lt(0.0).select((&x - 0.5).ceil(), (&x + 0.5).floor());
            let (start, end) = (rounded(edge(2 - axis)?), rounded(edge(4 - axis)?));
            let (bin, grid) =
                ((end - &start + 1.0).max(1.0) / bins[axis], [bins[axis].into(), size.clone()]);
            let (step, pixel) = (
                of(b.iota_along(&grid, 0)?).cast(dtype),
                of(b.iota_along(&grid, 1)?).cast(dtype) - start,
            );
            let inside = pixel.ge((&step * &bin).floor()) & pixel.lt(((step + 1.0) * bin).ceil());
            let candidates = inside.select(b.unsqueeze(peaks, 2)?, f64::NEG_INFINITY).build(b)?;
            peaks = b
                .reduce(Reduction::Max, candidates, &[3], false)
                .and_then(|x| b.transpose(x, 1, 2))?;
        }
        let pooled = of(peaks).eq(f64::NEG_INFINITY).select(0.0, peaks).build(b)?;
        Ok(Pass { again: None, carried: Vec::new(), stacked: vec![pooled] })
    })?;
    Ok(results[0])
}
