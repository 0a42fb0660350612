//! Each math function against its documented bound, measured from the `f64` result.

use tensorkiln_driver::compile;
use tensorkiln_ir::graph::Unary::*;
use tensorkiln_ir::graph::interpret;
use tensorkiln_ir::{Array, DType};

use super::{build, configurations};

/// Floats spread over all bit patterns, many more where the functions bend, and the special ones.
fn arguments() -> Vec<f32> {
    let everywhere = (0..=u32::MAX).step_by(65_521).map(f32::from_bits);
    let near = (-60_000..60_000).flat_map(|k| [k as f32 * 7.3e-5, k as f32 * 1.79e-3]);
    let special =
        [0.0, 1.0, f32::INFINITY, f32::MAX, f32::MIN_POSITIVE, 1e-45, 88.72, 88.73, 103.9];
    // Where the periodic functions cancel most.
    let roots = (1..50_000).map(|k| (f64::from(k) * std::f64::consts::FRAC_PI_2) as f32);
    everywhere.chain(near).chain(roots).chain(special.into_iter().flat_map(|x| [x, -x])).collect()
}

fn ulps(got: f32, exact: f64) -> f64 {
    let nearest = exact as f32;
    if !nearest.is_finite() || exact == 0.0 {
        let same = got.to_bits() == nearest.to_bits() || (got.is_nan() && nearest.is_nan());
        return if same { 0.0 } else { f64::INFINITY };
    }
    let unit = f64::from(nearest.abs()) - f64::from(nearest.abs().next_down());
    let unit =
        unit.max(f64::from(nearest.abs().next_up().min(f32::MAX)) - f64::from(nearest.abs()));
    if got.is_nan() { f64::INFINITY } else { (f64::from(got) - exact).abs() / unit }
}

#[test]
fn each_function_keeps_its_bound() {
    let arguments = arguments();
    let bounds: [(f64, &[_]); 3] =
        [(2.0, &[Exp, Log]), (3.0, &[Expm1, Log1p, Sin, Cos]), (4.0, &[Tanh, Sigmoid, Erf])];
    for (bound, math) in
        bounds.into_iter().flat_map(|(bound, all)| all.iter().map(move |&it| (bound, it)))
    {
        let graph = |dtype: DType| {
            build(false, &|c| {
                let x = c.given(Array::vector(arguments.clone()), 0)?;
                let x = c.b.cast(x, dtype)?;
                Ok(vec![c.b.unary(math, x)?])
            })
        };
        let ((single, inputs), (double, _)) = (graph(DType::F32), graph(DType::F64));
        let exact: Vec<f64> = interpret(&double, &inputs).unwrap()[0].to_vec().unwrap();
        for options in configurations() {
            let got: Vec<f32> =
                compile(&single, &options).unwrap().call(&inputs).unwrap()[0].to_vec().unwrap();
            let errors = got.iter().zip(&exact).map(|(&got, &exact)| ulps(got, exact));
            let (error, at) = errors.zip(&arguments).max_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
            assert!(error <= bound, "{math:?}({at:e}) is {error} ULPs off with {options:?}");
        }
    }
}
