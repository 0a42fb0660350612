//! Operators that read a shape, or give the same elements another one.

use tensorkiln_ir::{DType, Dim, Op, Result, Value, bail, ensure};
use tensorkiln_ops::{Builder, known, of};

use crate::onnx::convert::Converter;
use crate::onnx::convert::node::{Item, Node, distinct_axes, missing, shape_of};
use crate::onnx::convert::operator::{Operator, nested, one};

const KNOWN_AXES: &str = "`axes` must be known at load";

pub(super) const OPERATORS: &[Operator] = &[
    one("Concat", concat),
    one("DepthToSpace", depth_to_space),
    one("Expand", expand),
    one("Flatten", flatten),
    one("Reshape", reshape),
    one("Shape", shape),
    one("Size", |b, n| b.size_value(&b.ty(n.input(0)?).count(), DType::I64)),
    one("SpaceToDepth", space_to_depth),
    nested("Squeeze", squeeze).note(KNOWN_AXES),
    one("Tile", |b, n| {
        known::sizes(b, n.input(1)?).and_then(|counts| b.tile(n.input(0)?, &counts))
    }),
    one("Transpose", transpose),
    one("Unsqueeze", unsqueeze).note(KNOWN_AXES),
];

fn concat(b: &mut Builder, node: &Node) -> Result<Value> {
    let mut parts = node.inputs()?;
    // Exporters start a growing tensor from an empty vector, whatever its rank will be.
    if parts.iter().any(|&part| b.rank(part) > 1) {
        parts.retain(|&part| b.shape(part) != [Dim::ZERO]);
    }
    let axis = node.axis(b, parts[0], 1)?;
    b.concat(&parts, axis)
}

fn expand(b: &mut Builder, node: &Node) -> Result<Value> {
    let (x, sizes) = (node.input(0)?, known::sizes(b, node.input(1)?)?);
    let shape = b.broadcast_shapes(&b.shape(x), &sizes)?;
    b.broadcast_to(x, &shape)
}

fn flatten(b: &mut Builder, node: &Node) -> Result<Value> {
    let (x, axis) = (node.input(0)?, node.int("axis", 1)?);
    let shape = b.shape(x);
    let axis = if axis == shape.len() as i64 { shape.len() } else { b.axis(x, axis)? };
    b.reshape(x, &[Dim::product(&shape[..axis]), Dim::product(&shape[axis..])])
}

fn reshape(b: &mut Builder, node: &Node) -> Result<Value> {
    let (x, target) = (node.input(0)?, node.list(b, "shape", 1)?.ok_or_else(|| missing("shape"))?);
    let (own, copies_zero) = (b.shape(x), !node.flag("allowzero", false)?);
    let mut entries = known::elements(b, target)?;
    for (entry, size) in entries.iter_mut().zip(&own).filter(|_| copies_zero) {
        // A size that came from a shape stands for itself, even if it turns out to be 0.
        if known::as_size(b, *entry).is_none_or(|known| known == 0) {
            *entry = of(*entry).eq(0).select(size, *entry).build(b)?;
        }
    }
    let is_inferred = |b: &Builder, entry| known::as_size(b, entry).is_some_and(|size| size == -1);
    let may_be_inferred = |b: &Builder, entry| match known::as_size(b, entry) {
        Some(size) => size.as_const().is_none() && !size.is_non_negative() && size.is_late(),
        None => true,
    };
    if !entries.iter().any(|&entry| is_inferred(b, entry))
        && entries.iter().any(|&entry| may_be_inferred(b, entry))
    {
        let others = entries.iter().try_fold(b.scalar(DType::I64, 1.0)?, |product, &entry| {
            (of(product) * of(entry).abs()).build(b)
        })?;
        let rest = of(others).cast(DType::I64);
        for entry in &mut entries {
            if may_be_inferred(b, *entry) {
                *entry = of(*entry).eq(-1).select(of(b.ty(x).count()) / &rest, *entry).build(b)?;
            }
        }
    }
    let size = |entry| match is_inferred(b, entry) {
        true => Ok(None),
        false => known::size(b, entry, None).map(Some),
    };
    let shape = entries.into_iter().map(size).collect::<Result<Vec<_>>>()?;
    b.reshape_inferring(x, &shape)
}

fn shape(b: &mut Builder, node: &Node) -> Result<Value> {
    let shape = b.shape(node.input(0)?);
    let rank = shape.len() as i64;
    let place = |at: i64| (if at < 0 { at + rank } else { at }).clamp(0, rank) as usize;
    let (start, end) = (place(node.int("start", 0)?), place(node.int("end", rank)?));
    b.sizes(&shape[start..end.max(start)])
}

fn squeeze(converter: &mut Converter, b: &mut Builder, node: &Node) -> Result<Vec<Item>> {
    let x = node.input(0)?;
    let shape = b.shape(x);
    let mut axes = match node.known_list(b, "axes", 1)?.filter(|axes| !axes.is_empty()) {
        Some(axes) => distinct_axes(&axes, shape.len())?,
        None => {
            let mut ones = Vec::new();
            for (axis, size) in shape.iter().enumerate() {
                let is_one = of(size).eq(1).build(b).and_then(|is_one| known::truth(b, is_one))?;
                let why = || known::needs_size(b, "the rank of a Squeeze without axes", size);
                ones.extend(converter.forks.decide(&is_one, why)?.then_some(axis));
            }
            ones
        }
    };
    axes.sort_unstable();
    Ok(vec![Item::Tensor(axes.into_iter().rev().try_fold(x, |x, axis| b.squeeze(x, axis))?)])
}

fn unsqueeze(b: &mut Builder, node: &Node) -> Result<Value> {
    let (x, axes) =
        (node.input(0)?, node.known_list(b, "axes", 1)?.ok_or_else(|| missing("axes"))?);
    let mut axes = distinct_axes(&axes, b.rank(x) + axes.len())?;
    axes.sort_unstable();
    let mut shape = b.shape(x);
    axes.into_iter().for_each(|axis| shape.insert(axis, Dim::ONE));
    b.push(Op::Reshape(shape), &[x])
}

fn transpose(b: &mut Builder, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    let order = match node.ints("perm")?.filter(|order| !order.is_empty()) {
        Some(order) => distinct_axes(order, b.rank(x))?,
        None => (0..b.rank(x)).rev().collect(),
    };
    b.permute(x, &order)
}

fn depth_to_space(b: &mut Builder, node: &Node) -> Result<Value> {
    let (x, block) = (node.input(0)?, Dim::from(node.count("blocksize", None)?));
    let [n, depth, h, w] = shape_of(b, x)?;
    let c = depth.floor_div(&block * &block);
    let x = b.coerce_axis(x, 1, &(&c * &block * &block))?;
    let (parts, order) = match node.choice("mode", &["DCR", "CRD"])? {
        "DCR" => ([&n, &block, &block, &c, &h, &w], [0, 3, 4, 1, 5, 2]),
        _ => ([&n, &c, &block, &block, &h, &w], [0, 1, 4, 2, 5, 3]),
    };
    b.rearrange(x, &parts.map(Dim::from), &order, &[n, c, h * &block, w * &block])
}

fn space_to_depth(b: &mut Builder, node: &Node) -> Result<Value> {
    let (x, block) = (node.input(0)?, Dim::from(node.count("blocksize", None)?));
    let [n, c, height, width] = shape_of(b, x)?;
    let (h, w) = (height.floor_div(&block), width.floor_div(&block));
    let x = b.coerce(x, &[n.clone(), c.clone(), &h * &block, &w * &block])?;
    let order = match node.choice("mode", &["DCR", "CRD"])? {
        "DCR" => [0, 3, 5, 1, 2, 4],
        _ => [0, 1, 3, 5, 2, 4],
    };
    let parts = [&n, &c, &h, &block, &w, &block].map(Dim::from);
    b.rearrange(x, &parts, &order, &[n, c * &block * &block, h, w])
}

/// The sizes of `x` after its batch and its channels.
pub(super) fn spatial_shape(b: &Builder, x: Value) -> Result<Vec<Dim>> {
    let Some(sizes) = b.ty(x).shape.get(2..) else {
        bail!("{} lacks a batch or a channel axis", b.ty(x));
    };
    Ok(sizes.to_vec())
}

/// A vector with one element for each channel of `x`, shaped to broadcast against it.
pub(super) fn per_channel(b: &mut Builder, vector: Value, x: Value) -> Result<Value> {
    ensure!(b.rank(vector) == 1, "{} must have one axis", b.ty(vector));
    let vector = b.coerce_axis(vector, 0, &b.size(x, 1)?)?;
    b.along_axis(vector, 1, b.rank(x))
}
