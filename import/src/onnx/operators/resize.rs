//! `Resize` and `Upsample`, one axis at a time: a table of positions and weights, then gathers.

use tensorkiln_ir::{Array, DType, Dim, Error, Result, Value, bail, ensure};
use tensorkiln_ops::{Builder, Formula, known, of};

use super::quantize::repeat_each;
use super::sampling::cubic_weight;
use super::widen;
use crate::onnx::convert::node::{Node, distinct_axes};
use crate::onnx::convert::operator::{Operator, one};

pub(super) const OPERATORS: &[Operator] = &[one("Resize", resize), one("Upsample", resize)];

const TRANSFORMS: &[&str] = &[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
];

/// How one axis changes. The formulas are `f64` scalars.
struct Stretch {
    axis: usize,
    from: Dim,
    to: Dim,
    /// The scale as (new, old). Kept as a fraction, a ratio of sizes puts positions exactly.
    ratio: (Formula, Formula),
    /// The scale, if it is known to be a whole number.
    factor: Option<i64>,
    /// Whether the axis is known to get shorter.
    shrinks: bool,
    /// The region of interest's start and end.
    region: Option<[Formula; 2]>,
}

fn real(x: impl Into<Formula>) -> Formula {
    of(x).cast(DType::F64)
}

/// How values are read between and beyond the input's.
struct Filter {
    rounding: &'static str,
    /// The cubic's coefficient, or `None` for a line.
    cubic: Option<f64>,
    antialias: bool,
    excludes_outside: bool,
    extrapolation: f64,
}

impl Filter {
    fn of(node: &Node, mode: &str) -> Result<Self> {
        let modes = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"];
        let antialias = node.flag("antialias", false)?;
        ensure!(!antialias || mode != "nearest", "antialias needs the mode linear or cubic");
        Ok(Self {
            rounding: if is_legacy(node) { "legacy" } else { node.choice("nearest_mode", &modes)? },
            cubic: Some(node.float("cubic_coeff_a", -0.75)?).filter(|_| mode == "cubic"),
            antialias,
            excludes_outside: node.flag("exclude_outside", false)?,
            extrapolation: node.float("extrapolation_value", 0.0)?,
        })
    }
}

/// Whether the node is of the first kind, which had no choice of coordinates or rounding.
fn is_legacy(node: &Node) -> bool {
    node.opset < 11 || node.stored.op_type == "Upsample"
}

fn stretches(b: &mut Builder, node: &Node, transform: &str) -> Result<Vec<Stretch>> {
    let shape = b.shape(node.input(0)?);
    let axes = match node.ints("axes")? {
        Some(axes) => distinct_axes(axes, shape.len())?,
        None => (0..shape.len()).collect(),
    };
    let scales = match node.floats("scales")? {
        Some(scales) => Some(b.constant(Array::vector(scales.to_vec()))?),
        None => node.filled(b, if is_legacy(node) { 1 } else { 2 })?,
    };
    let (list, by_sizes) = match (scales, node.filled(b, 3)?) {
        (Some(list), None) => (list, false),
        (None, Some(list)) => (list, true),
        _ => bail!("exactly one of scales and sizes must be given"),
    };
    let entries = known::elements(b, list)?;
    ensure!(
        entries.len() == axes.len(),
        "{} values are given for {} axes",
        entries.len(),
        axes.len()
    );
    let mut all = Vec::new();
    for (&axis, entry) in axes.iter().zip(entries) {
        let from = shape[axis].clone();
        let (to, ratio, factor) = if by_sizes {
            let to = known::size(b, entry, None)?;
            (to.clone(), (real(&to), real(&from)), to.exact_div(&from).and_then(|n| n.as_const()))
        } else {
            let to = (of(entry) * &from).floor().cast(DType::I64).build(b)?;
            let scale = b.as_uniform(entry).map(|scale| scale.to_f64());
            ensure!(scale.is_none_or(|scale| scale > 0.0), "a scale must be above 0");
            let factor = scale.filter(|scale| scale.fract() == 0.0).map(|scale| scale as i64);
            let to =
                factor.map_or_else(|| known::size(b, to, None), |factor| Ok(&from * factor))?;
            (to, (real(entry), real(1.0)), factor)
        };
        let shrinks = match b.as_uniform(entry).filter(|_| !by_sizes) {
            Some(scale) => scale.to_f64() < 1.0,
            // A fixed size for an image of any size is how a model's input is made.
            None => {
                to.is_at_most(&from)
                    || by_sizes && to.as_const().is_some() && from.as_const().is_none()
            }
        };
        all.push(Stretch { axis, from, to, ratio, factor, shrinks, region: None });
    }
    let policy =
        node.choice("keep_aspect_ratio_policy", &["stretch", "not_larger", "not_smaller"])?;
    if by_sizes && policy != "stretch" {
        let mut common: Option<Value> = None;
        for Stretch { ratio: (new, old), .. } in &all {
            let own = new / old;
            let join = |other| if policy == "not_larger" { own.min(other) } else { own.max(other) };
            common = Some(common.map_or(own.clone(), join).build(b)?);
        }
        for (stretch, scale) in all.iter_mut().zip(common.iter().cycle()) {
            let to = (of(*scale) * &stretch.from + 0.5).cast(DType::I64).build(b)?;
            stretch.to = known::size(b, to, None)?;
            (stretch.ratio, stretch.factor) = ((of(*scale), real(1.0)), None);
        }
    }
    if transform == "tf_crop_and_resize" {
        let ends = known::elements(b, node.input(1)?)?;
        ensure!(ends.len() == 2 * axes.len(), "roi must have a start and an end for each axis");
        for (at, stretch) in all.iter_mut().enumerate() {
            let ends = [ends[at], ends[at + axes.len()]];
            let is_whole =
                ends.map(|end| b.as_uniform(end).map(|end| end.to_f64())) == [Some(0.0), Some(1.0)];
            stretch.factor = stretch.factor.filter(|_| is_whole);
            stretch.region = Some(ends.map(real));
        }
    } else {
        // No other transform has a region of interest.
        node.ignore_inputs(&[1]);
    }
    Ok(all)
}

impl Stretch {
    /// Where each element of the result lies in the input.
    fn coordinates(&self, b: &mut Builder, transform: &str) -> Result<Value> {
        let (at, (new, old), last) = (real(b.iota(&self.to)?), &self.ratio, real(&self.from - 1));
        let length = real(&self.from) * new / old;
        let centred = (&at + 0.5) * old / new - 0.5;
        match (transform, &self.region) {
            ("half_pixel", _) => centred,
            ("half_pixel_symmetric", _) => {
                centred + (of(1.0) - real(&self.to) / length) * &self.from / 2.0
            }
            ("pytorch_half_pixel", _) => of(&self.to).gt(1).select(centred, 0.0),
            ("align_corners", _) => of(&self.to).gt(1).select(at * last / (&self.to - 1), 0.0),
            ("tf_half_pixel_for_nn", _) => (at + 0.5) * old / new,
            (_, Some([start, end])) => {
                let reach = (end - start) * &last;
                start * last + of(&self.to).gt(1).select(at * &reach / (&self.to - 1), reach / 2.0)
            }
            _ => at * old / new,
        }
        .build(b)
    }

    fn take(&self, b: &mut Builder, x: Value, positions: &Formula) -> Result<Value> {
        let positions = positions.cast(DType::I64).clamp(0, &self.from - 1).build(b)?;
        b.take(x, positions, self.axis)
    }

    fn nearest(
        &self,
        b: &mut Builder,
        mode: &str,
        x: Value,
        transform: &str,
        at: Value,
    ) -> Result<Value> {
        let repeats = match transform {
            "asymmetric" | "tf_half_pixel_for_nn" => mode == "floor" || mode == "legacy",
            _ => transform.contains("half_pixel") && mode.starts_with("round"),
        };
        if let Some(factor) = self.factor.filter(|_| repeats) {
            return repeat_each(b, x, self.axis, &factor.into());
        }
        // A scale has only the digits of an `f32`, so a position that is whole in those is whole.
        let at = of(at).cast(DType::F32);
        let whole = match mode {
            "round_prefer_floor" => (at - 0.5).ceil(),
            "round_prefer_ceil" => (at + 0.5).floor(),
            "floor" => at.floor(),
            "ceil" => at.ceil(),
            _ => self.ratio.0.lt(&self.ratio.1).select(at.ceil(), at.floor()),
        };
        self.take(b, x, &whole)
    }

    fn interpolate(&self, b: &mut Builder, filter: &Filter, x: Value, at: Value) -> Result<Value> {
        let Filter { cubic, antialias, excludes_outside: excludes, .. } = *filter;
        // Antialiasing widens the filter by as much as the axis shrinks.
        let shrink = if antialias { (&self.ratio.0 / &self.ratio.1).min(1.0) } else { real(1.0) };
        let radius = (real(if cubic.is_some() { 2.0 } else { 1.0 }) / &shrink)
            .ceil()
            .cast(DType::I64)
            .build(b)?;
        let radius = known::size(b, radius, None)?;
        let taps = b.iota(&(&radius * 2)).and_then(|taps| b.unsqueeze(taps, 1))?;
        let positions = of((of(at).floor() + real(of(taps) - (&radius - 1))).build(b)?);
        let distances = ((&positions - at) * shrink).abs();
        let mut weights = match cubic {
            Some(coefficient) => cubic_weight(&distances, coefficient),
            None => (of(1.0) - distances).max(0.0),
        };
        if excludes {
            weights = (positions.ge(0.0) & positions.lt(&self.from)).select(weights, 0.0);
        }
        let mut weights = weights.build(b)?;
        if antialias || excludes {
            weights = b.sum(weights, &[0], true).and_then(|total| b.div(weights, total))?;
        }
        let (mut weights, positions) = (b.cast(weights, b.dtype(x))?, positions.build(b)?);
        for _ in self.axis + 1..b.rank(x) {
            weights = b.unsqueeze(weights, b.rank(weights))?;
        }
        let Some(radius @ 1..=2) = radius.as_usize() else {
            let terms = self.take(b, x, &of(positions)).and_then(|taken| b.mul(taken, weights))?;
            return b.sum(terms, &[self.axis], false);
        };
        // A few taps are written out, so that the whole stays elementwise.
        let mut term = |tap: usize| {
            let [positions, weights] =
                [positions, weights].map(|table| b.index_axis(table, 0, tap));
            Ok::<_, Error>(of(self.take(b, x, &of(positions?))?) * weights?)
        };
        let first = term(0)?;
        (1..2 * radius).try_fold(first, |sum, tap| Ok::<_, Error>(sum + term(tap)?))?.build(b)
    }
}

fn resize(b: &mut Builder, node: &Node) -> Result<Value> {
    let (input, mode) =
        (node.input(0)?, node.choice("mode", &["nearest", "linear", "bilinear", "cubic"])?);
    let transform = match is_legacy(node) {
        true => "asymmetric",
        false => node.choice("coordinate_transformation_mode", TRANSFORMS)?,
    };
    let (dtype, filter) = (b.dtype(input), Filter::of(node, mode)?);
    let (mut x, mut outside) =
        (if mode == "nearest" { input } else { widen(b, input)? }, Vec::new());
    let is_shifted = transform == "tf_half_pixel_for_nn";
    // The last axis costs most for each element, so it goes when the tensor is smallest.
    let mut stretches = stretches(b, node, transform)?;
    stretches.sort_by_key(|it| if it.shrinks { (0, it.axis) } else { (1, usize::MAX - it.axis) });
    for stretch in &stretches {
        if stretch.factor == Some(1) && (!is_shifted || stretch.axis < 2) {
            continue;
        }
        let at = stretch.coordinates(b, transform)?;
        x = match mode {
            "nearest" => stretch.nearest(b, filter.rounding, x, transform, at)?,
            _ => stretch.interpolate(b, &filter, x, at)?,
        };
        if stretch.region.is_some() {
            let at = of(b.along_axis(at, stretch.axis, b.rank(x))?).cast(DType::F32);
            outside.push(at.lt(0.0) | at.gt(&stretch.from - 1));
        }
    }
    for outside in outside {
        x = outside.select(filter.extrapolation, x).build(b)?;
    }
    let rounds = b.dtype(x).is_float() && !dtype.is_float();
    if rounds { of(x).round() } else { of(x) }.cast(dtype).build(b)
}
