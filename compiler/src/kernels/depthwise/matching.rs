//! Which convolutions become the kernel, which is for `f32` images with as many outputs as inputs.

use tensorkiln_ir::graph::{Binary, Conv, Window};
use tensorkiln_ir::{DType, Dim, Op, Result, TensorType, Value};

use super::DepthwiseConv;
use crate::kernels::convolution::Convolution;
use crate::rewrite::Rewriter;

/// An `f32` holds any sum of so many products of bytes exactly.
const EXACT_TERMS: usize = (1 << 24) / (255 * 255);

/// The most taps along the depth of a volume, each of which is a call of the kernel.
const MOST_PLANES: usize = 7;

/// Takes a convolution whose groups have one channel, or so few that a product would leave lanes idle.
pub fn convolve(new: &mut Rewriter, convolution: Convolution) -> Result<Option<Value>> {
    let Convolution { conv, x, filter, shape, layout, .. } = convolution;
    let sizes = new.graph[filter].ty.fixed_shape().unwrap_or_default();
    let [outputs, members, ref taps @ ..] = sizes[..] else { return Ok(None) };
    let (each, terms) = (outputs / conv.groups, members * taps.iter().product::<usize>());
    let square = each == members && members.is_power_of_two() && conv.groups >= 4;
    let multiplies = members == 1 && each > 1 && conv.groups >= 2;
    let bytes = [x, filter].iter().all(|&it| new.graph.dtype(it).size() == 1);
    let exact = conv.accumulator == DType::F32
        || (conv.accumulator == DType::I32 && bytes && terms <= EXACT_TERMS);
    let shaped = matches!(taps, [_] | [_, _] | [1..=MOST_PLANES, _, _]);
    if !((square || multiplies) && each < layout.lanes && exact && shaped) {
        return Ok(None);
    }
    let (mut x, filter) = (new.cast(x, DType::F32)?, new.cast(filter, DType::F32)?);
    if multiplies {
        // Each output gets a copy of its input.
        let pixels = new.shape(x)[..=taps.len()].to_vec();
        let with = |last: &[usize]| {
            pixels.iter().cloned().chain(last.iter().map(|&it| it.into())).collect::<Vec<_>>()
        };
        x = new.reshape(x, with(&[conv.groups, 1]))?;
        x = new.broadcast(x, with(&[conv.groups, each]))?;
        x = new.reshape(x, with(&[outputs]))?;
    }
    let floats = Conv { groups: outputs / members, accumulator: DType::F32, ..conv.clone() };
    let result = match taps.len() {
        3 => volumes(new, floats, [x, filter], shape)?,
        _ => images(new, floats, [x, filter], shape)?,
    };
    let result = new.reshape(result, shape)?;
    new.cast(result, conv.accumulator).map(Some)
}

/// A signal is an image of one row.
fn images(
    new: &mut Rewriter,
    mut conv: Conv,
    [mut x, mut filter]: [Value; 2],
    shape: &[Dim],
) -> Result<Value> {
    let mut shape = shape.to_vec();
    if conv.windows.len() == 1 {
        conv.windows.insert(0, Window { taps: Dim::ONE, stride: 1, dilation: 1 });
        conv.padding.insert(0, (Dim::ZERO, Dim::ZERO));
        shape.insert(1, Dim::ONE);
        for (value, axis) in [(&mut x, 1), (&mut filter, 2)] {
            let mut own = new.shape(*value);
            own.insert(axis, Dim::ONE);
            *value = new.reshape(*value, own)?;
        }
    }
    let filter = new.permute(filter, [2, 3, 1, 0])?;
    new.private(DepthwiseConv(conv), &[x, filter], TensorType::new(DType::F32, shape))
}

/// For each tap along the depth, convolves every plane as an image. The result is the sum of those,
/// each shifted by its tap.
fn volumes(
    new: &mut Rewriter,
    mut conv: Conv,
    [x, filter]: [Value; 2],
    shape: &[Dim],
) -> Result<Value> {
    let (window, (before, after)) = (conv.windows.remove(0), conv.padding.remove(0));
    let (own, mut weights) = (new.shape(x), new.shape(filter));
    let planes = [Dim::product(&own[..2])];
    let x = new.reshape(x, [&planes, &own[2..]].concat())?;
    let (taps, mut total) = (weights.remove(2).as_usize().unwrap_or(1), None);
    for tap in 0..taps {
        let part = new.slice(filter, 2, tap.into(), Dim::ONE)?;
        let part = new.reshape(part, &*weights)?;
        let part = images(new, conv.clone(), [x, part], &[&planes, &shape[2..]].concat())?;
        let part = new.reshape(part, [&own[..2], &shape[2..]].concat())?;
        let part = new.pad_with_zeros(part, 1, before.clone(), after.clone())?;
        let (start, step) = (Dim::from(tap * window.dilation), window.stride as i64);
        let part = new.emit(Op::Slice { axis: 1, start, step, size: shape[1].clone() }, &[part])?;
        total = Some(total.map_or(Ok(part), |total| new.binary(Binary::Add, total, part))?);
    }
    Ok(total.unwrap_or(x))
}
