//! Fourier transforms, windows and the mel scale.

use std::f64::consts::TAU;

use tensorkiln_ir::graph::{Condition, Window};
use tensorkiln_ir::{DType, Dim, Result, Value, ensure};
use tensorkiln_ops::{Builder, Formula, known, of};

use super::as_float;
use super::fourier::Complex;
use crate::onnx::convert::node::{Node, shape_of};
use crate::onnx::convert::operator::{Operator, one};

pub(super) const OPERATORS: &[Operator] = &[
    one("BlackmanWindow", |b, n| window(b, n, [0.42, 0.5, 0.08])),
    one("DFT", |b, n| as_float(b, n, |b, x| dft(b, n, x))),
    one("HammingWindow", |b, n| match n.opset {
        29.. => window(b, n, [n.float("alpha", 0.54)?, n.float("beta", 0.46)?, 0.0]),
        _ => window(b, n, [25.0 / 46.0, 21.0 / 46.0, 0.0]),
    }),
    one("HannWindow", |b, n| window(b, n, [0.5, 0.5, 0.0])),
    one("MelWeightMatrix", mel_weights),
    one("STFT", |b, n| as_float(b, n, |b, x| stft(b, n, x))),
];

fn dft(b: &mut Builder, node: &Node, x: Value) -> Result<Value> {
    let axis = match node.optional(2)? {
        Some(axis) => known::int(b, axis)?,
        None => node.int("axis", if node.opset < 20 { 1 } else { -2 })?,
    };
    let axis = b.axis(x, axis)?;
    ensure!(axis + 1 < b.rank(x), "the last axis holds the parts of each number, not a signal");
    let (inverse, onesided) = (node.flag("inverse", false)?, node.flag("onesided", false)?);
    let (size, last) = (b.size(x, axis)?, b.rank(x) - 2);
    let length = match node.optional(1)? {
        Some(length) => known::size(b, length, None)?,
        None if inverse && onesided => (size - 1) * 2,
        None => size,
    };
    let half = length.floor_div(2) + 1;
    let mut signal = Complex::unpack(b, x)?.map(b, |b, x| b.move_axis(x, axis, last))?;
    if inverse && onesided {
        // Each bin that has a mirror image stands for that too.
        let bins = of(b.iota(&half)?);
        let counts =
            (bins.eq(0) | (&bins * 2).eq(&length)).select(1.0, 2.0).cast(b.dtype(x)).build(b)?;
        signal = signal.resized(b, &half)?.map(b, |b, x| b.mul(x, counts))?;
    }
    let bins = if onesided && !inverse { &half } else { &length };
    let mut result =
        signal.resized(b, &length)?.transform(b, bins, if inverse { TAU } else { -TAU })?;
    if inverse {
        result.imaginary = result.imaginary.filter(|_| !onesided);
        result = result.map(b, |b, x| (of(x) / &length).build(b))?;
    }
    result.map(b, |b, x| b.move_axis(x, last, axis))?.pack(b)
}

fn stft(b: &mut Builder, node: &Node, x: Value) -> Result<Value> {
    // PyTorch's exporter leaves out the last axis of a real signal.
    let x = if b.rank(x) == 2 { b.unsqueeze(x, 2)? } else { x };
    let ([_, size, _], step) = (shape_of(b, x)?, known::size(b, node.input(1)?, None)?);
    let weights = node.optional(2)?.map(|weights| b.cast(weights, b.dtype(x))).transpose()?;
    let mut length = match node.optional(3)? {
        Some(length) => known::size(b, length, None)?,
        None => weights.map_or(Ok(size.clone()), |weights| b.size(weights, 0))?,
    };
    if let Some(weights) = weights {
        let own = b.size(weights, 0)?;
        b.require(Condition::Equal(length, own.clone()), "the window must be as long as a frame")?;
        length = own;
    }
    b.require(Condition::AtMost(Dim::ONE, step.clone()), "frame_step must be at least 1")?;
    let frames = Complex::unpack(b, x)?.map(b, |b, x| {
        let frames = if let Some(stride) = step.as_usize() {
            b.windows(x, 1, Window { taps: length.clone(), stride, dilation: 1 })?
        } else {
            let grid = [(&size - &length).floor_div(&step) + 1, length.clone()];
            let positions =
                (of(b.iota_along(&grid, 0)?) * &step + b.iota_along(&grid, 1)?).build(b)?;
            b.take(x, positions, 1)?
        };
        weights.map_or(Ok(frames), |weights| b.mul(frames, weights))
    })?;
    let bins = if node.flag("onesided", true)? { length.floor_div(2) + 1 } else { length };
    frames.transform(b, &bins, -TAU)?.pack(b)
}

fn output_type(node: &Node) -> Result<DType> {
    Ok(node.dtype("output_datatype")?.unwrap_or(DType::F32))
}

/// A window that is a sum of cosines with alternating signs.
fn window(b: &mut Builder, node: &Node, [level, first, second]: [f64; 3]) -> Result<Value> {
    let size = known::size(b, node.input(0)?, None)?;
    let period = if node.flag("periodic", true)? { size.clone() } else { &size - 1 };
    let angles = of(b.iota(&size)?).cast(DType::F64) * TAU / period;
    (of(level) - angles.cos() * first + (&angles * 2.0).cos() * second)
        .cast(output_type(node)?)
        .build(b)
}

fn mel_weights(b: &mut Builder, node: &Node) -> Result<Value> {
    let (bands, length) =
        (known::size(b, node.input(0)?, None)?, known::size(b, node.input(1)?, None)?);
    let mut number = |at| b.reshape(node.input(at)?, &[]).map(|x| of(x).cast(DType::F64));
    // The mel scale's constant factor cancels, since the edges are evenly spaced on it.
    let (rate, low, high) =
        (number(2)?, (number(3)? / 700.0).log1p(), (number(4)? / 700.0).log1p());
    let grid = [length.floor_div(2) + 1, bands.clone()];
    let bin = of(b.iota_along(&grid, 0)?).cast(DType::F64);
    let band = of(b.iota(&bands)?).cast(DType::F64);
    let edge = |step: i32| -> Formula {
        let hertz = ((&band + step) * ((&high - &low) / (&bands + 2)) + &low).expm1() * 700.0;
        (hertz * (&length + 1) / &rate).floor()
    };
    let [left, centre, right] = [0, 1, 2].map(edge);
    let (rising, falling) =
        ((&bin - &left) / (&centre - &left), (&right - &bin) / (&right - &centre));
    let slopes = bin.lt(&centre).select(rising, falling).max(0.0);
    bin.eq(&centre).select(1.0, slopes).cast(output_type(node)?).build(b)
}
