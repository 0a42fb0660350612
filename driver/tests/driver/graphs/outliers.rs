//! One extreme pixel must change only the outputs of a convolution whose windows hold it.

use tensorkiln_driver::{Listing, listing};
use tensorkiln_ir::graph::interpret;
use tensorkiln_ir::{Array, DType, Dim, Result, Scalar, Value};
use tensorkiln_ops::Sliding;

use super::exact::{numbers, results};
use super::{Case, build, configurations, noise};

/// Values near 0.01, but for the outliers at their places.
fn image(shape: &[usize], outliers: &[(usize, f64)]) -> Array {
    let plain = noise(DType::F32, shape, 0);
    Array::from_fn(DType::F32, shape.to_vec(), |at| {
        let outlier = outliers.iter().find(|(place, _)| *place == at);
        Scalar::from_f64(DType::F32, outlier.map_or(0.01 * plain.get(at).to_f64(), |it| it.1))
    })
}

fn assert_near(got: &[f64], wanted: &[f64]) {
    for (at, (&got, &wanted)) in got.iter().zip(wanted).enumerate() {
        let near = (got - wanted).abs() <= 2e-6 + 1e-3 * wanted.abs() && wanted.is_finite();
        assert!(
            near || got == wanted || (got.is_nan() && wanted.is_nan()),
            "{got} at {at} is not {wanted}"
        );
    }
}

#[test]
fn winograd_keeps_an_outlier_in_its_window() {
    let mut tiles = Vec::new();
    for (channels, outputs, side, padding) in
        [(16, 72, 23, 1), (24, 24, 10, 0), (48, 48, 6, 1), (17, 16, 13, 2)]
    {
        let (shape, plane) = ([2, channels, side, side], side * side);
        let places = [
            0,
            plane * 3 + plane / 2,
            plane * (channels + 1) - 1,
            plane * (channels + 5) + side + 2,
        ];
        let outliers = [-9999.0, f64::INFINITY, f64::NAN, 1e30];
        let body = |c: &mut Case| {
            let filter = c.weights(DType::F32, &[outputs, channels, 3, 3])?;
            let sliding =
                Sliding { padding: (padding.into(), padding.into()), ..Sliding::default() };
            let mut convolve = |outliers: &[(usize, f64)]| -> Result<Value> {
                let x = c.given(image(&shape, outliers), 1)?;
                c.b.conv(x, filter, &[sliding.clone(), sliding.clone()], 1)
            };
            let all: Vec<_> = places.into_iter().zip(outliers).collect();
            Ok(vec![convolve(&all)?, convolve(&[(places[3], -9999.0)])?])
        };
        let (graph, inputs) = build(false, &body);
        let text: String = configurations()
            .iter()
            .map(|it| listing(&graph, it, Listing::After("fuse")).unwrap())
            .collect();
        tiles
            .extend([2, 4].into_iter().filter(|tile| text.contains(&format!("Winograd F({tile}"))));
        let wanted = interpret(&graph, &inputs).unwrap();
        for got in results(&body) {
            got.iter().zip(&wanted).for_each(|(got, wanted)| assert_near(got, &numbers(wanted)));
        }
    }
    assert!(tiles.contains(&2) && tiles.contains(&4), "{tiles:?}");
}

#[test]
fn a_transposed_convolution_carries_nan_only_through_its_taps() {
    for (taps, stride, dilation) in [([3, 3], 2, 1), ([5, 2], 3, 1), ([2, 3], 2, 3), ([4, 1], 2, 1)]
    {
        let (x, filter) = (
            image(&[1, 2, 4, 5], &[(7, f64::NAN)]),
            noise(DType::F32, &[2, 3, taps[0], taps[1]], 1),
        );
        let size = |axis: usize| (3 + axis) * stride + (taps[axis] - 1) * dilation + 1;
        let mut wanted = vec![0.0; 3 * size(0) * size(1)];
        for (pixel, value) in numbers(&x).into_iter().enumerate() {
            let each = taps[0] * taps[1];
            for (at, weight) in
                numbers(&filter).into_iter().skip(pixel / 20 * 3 * each).take(3 * each).enumerate()
            {
                let row = pixel % 20 / 5 * stride + at % each / taps[1] * dilation;
                let column = pixel % 5 * stride + at % taps[1] * dilation;
                wanted[(at / each * size(0) + row) * size(1) + column] += value * weight;
            }
        }
        let body = |c: &mut Case| {
            let (x, filter) = (c.given(x.clone(), 4)?, c.b.constant(filter.clone())?);
            let sliding = Sliding { stride, dilation, padding: (Dim::ZERO, Dim::ZERO) };
            Ok(vec![c.b.conv_transpose(x, filter, &[sliding.clone(), sliding], 1)?])
        };
        for got in results(&body) {
            assert_eq!(got[0].len(), wanted.len());
            assert_near(&got[0], &wanted);
        }
    }
}
