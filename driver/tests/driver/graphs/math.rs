//! Each math function against its documented bound. In `f32` that is measured from the `f64` result,
//! and in `f64` from libm's.

use tensorkiln_driver::compile;
use tensorkiln_ir::graph::Unary::{self, *};
use tensorkiln_ir::graph::{Binary, interpret};
use tensorkiln_ir::{Array, DType, Result, Scalar, Value};
use tensorkiln_ops::Builder;

use super::{build, configurations};

const BOUNDS: [(f64, &[Unary]); 3] = [
    (2.0, &[Exp, Log, Acos, Atan]),
    (3.0, &[Expm1, Log1p, Sin, Cos, Asin, Sinh, Cosh, Asinh, Acosh, Atanh]),
    (4.0, &[Tanh, Sigmoid, Erf, Tan]),
];

/// Floats spread over all bit patterns, many more where the functions bend, and the special ones.
fn arguments(dtype: DType) -> Vec<f64> {
    let everywhere = (0..=u32::MAX).step_by(262_139).map(|bits| match dtype {
        DType::F32 => f32::from_bits(bits).into(),
        _ => f64::from_bits(u64::from(bits) * 0x1_0000_0001),
    });
    let near = (-12_000..12_000).flat_map(|k| [f64::from(k) * 1.73e-4, f64::from(k) * 8.79e-3]);
    let ends = (0..54).flat_map(|k| [1.0 - 0.5_f64.powi(k), 1.0 + 0.5_f64.powi(k)]);
    let single =
        [f32::MAX, f32::MIN_POSITIVE, 1e-45, 88.72, 88.73, 89.41, 89.42, 103.9].map(f64::from);
    let double = [f64::MAX, f64::MIN_POSITIVE, 5e-324, 709.78, 709.79, 710.47, 710.48, 745.1, 1e4];
    let special =
        [0.0, 0.5, 1.0, 1e18, 1.1e18, f64::INFINITY].into_iter().chain(single).chain(double);
    // Where the periodic functions cancel most.
    let roots = (1..14_000).flat_map(|k| [k, 3 * k + 1, 50_021 * k]);
    let roots = roots.map(|k| f64::from(k) * std::f64::consts::FRAC_PI_2);
    everywhere.chain(near).chain(roots).chain(special.chain(ends).flat_map(|x| [x, -x])).collect()
}

fn ulps(dtype: DType, got: f64, exact: f64) -> f64 {
    let nearest = Scalar::from_f64(dtype, exact).to_f64();
    if !nearest.is_finite() || exact == 0.0 {
        let same = got.to_bits() == nearest.to_bits() || (got.is_nan() && nearest.is_nan());
        return if same { 0.0 } else { f64::INFINITY };
    }
    let [below, above] = match (dtype, nearest.abs()) {
        (DType::F32, it) => {
            [(it as f32).next_down(), (it as f32).next_up().min(f32::MAX)].map(f64::from)
        }
        (_, it) => [it.next_down(), it.next_up().min(f64::MAX)],
    };
    let unit = (nearest.abs() - below).max(above - nearest.abs());
    if got.is_nan() { f64::INFINITY } else { (got - exact).abs() / unit }
}

fn keeps_bound(
    dtype: DType,
    bound: f64,
    operands: &[Vec<f64>],
    function: impl Fn(&mut Builder, &[Value]) -> Result<Value>,
) {
    let graph = |working: DType| {
        build(false, &|c| {
            let mut values = Vec::new();
            for all in operands {
                let given =
                    Array::from_fn(dtype, vec![all.len()], |at| Scalar::from_f64(dtype, all[at]));
                values.push(c.given(given, 0).and_then(|x| c.b.cast(x, working))?);
            }
            Ok(vec![function(&mut c.b, &values)?])
        })
    };
    let ((own, inputs), (double, _)) = (graph(dtype), graph(DType::F64));
    let exact: Vec<f64> = interpret(&double, &inputs).unwrap()[0].to_vec().unwrap();
    for options in configurations() {
        let got = compile(&own, &options).unwrap().call(&inputs).unwrap().remove(0);
        let errors = got.iter().zip(&exact).map(|(got, &exact)| ulps(dtype, got.to_f64(), exact));
        let (at, error) = errors.enumerate().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap();
        let arguments: Vec<f64> = operands.iter().map(|all| all[at]).collect();
        assert!(error <= bound, "{error} ULPs off at {arguments:?} with {options:?}\n{own}");
    }
}

fn each_function_keeps_its_bound(dtype: DType) {
    let operands = [arguments(dtype)];
    for (bound, functions) in BOUNDS {
        for &function in functions {
            keeps_bound(dtype, bound, &operands, |b, x| b.unary(function, x[0]));
        }
    }
}

#[test]
fn each_f32_function_keeps_its_bound() {
    each_function_keeps_its_bound(DType::F32);
}

#[test]
fn each_f64_function_keeps_its_bound() {
    each_function_keeps_its_bound(DType::F64);
}

/// Each pair of special values, and bases of all sizes with exponents that keep many powers in range.
fn pairs() -> [Vec<f64>; 2] {
    let special = [0.0, 1.0, 0.5, 2.0, 3.0, 2.2, 7.0, 10.0, 1e-42, 3e38, 8388609.0, 16777216.0];
    let special = special.into_iter().chain([1.0000001, 0.99999994, f64::INFINITY, f64::NAN]);
    let special: Vec<f64> = special.flat_map(|x| [x, -x]).collect();
    let spread = arguments(DType::F32)
        .into_iter()
        .step_by(3)
        .zip(0..)
        .map(|(x, k)| (x, (f64::from(k % 1001) * 0.29 - 152.0) / x.abs().log2()));
    let each = special.iter().flat_map(|&x| special.iter().map(move |&y| (x, y)));
    let (bases, exponents) = each.chain(spread).unzip();
    [bases, exponents]
}

#[test]
fn a_power_is_all_but_correctly_rounded() {
    keeps_bound(DType::F32, 0.52, &pairs(), |b, x| b.binary(Binary::Pow, x[0], x[1]));
}

#[test]
fn a_remainder_is_exact() {
    keeps_bound(DType::F32, 0.0, &pairs(), |b, x| b.binary(Binary::Rem, x[0], x[1]));
}

#[test]
fn mish_and_softplus_keep_their_digits_in_the_tails() {
    let operands = [(-8000..12_000).map(|k| f64::from(k) * 0.01).collect()];
    keeps_bound(DType::F32, 5.0, &operands, |b, x| b.mish(x[0]));
    keeps_bound(DType::F32, 4.0, &operands, |b, x| b.softplus(x[0]));
}
