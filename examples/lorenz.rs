//! 1,000 steps of Runge-Kutta on 4,096 Lorenz systems: `vmap` of a `scan` that is written for one.

mod timing;

use tensorkiln::{
    CompiledFunction, Options, Result, ScanOptions, Tensor, jit_with, scan_with, vmap,
};

const SYSTEMS: usize = 4096;
const STEPS: usize = 1000;
const TIME_STEP: f64 = 0.002;

/// Where each system starts.
pub fn starts() -> Vec<[f64; 3]> {
    (0..SYSTEMS).map(|system| [1.0 + system as f64 / SYSTEMS as f64, 1.0, 1.0]).collect()
}

fn velocity(point: &Tensor) -> Tensor {
    let [x, y, z] = [0, 1, 2].map(|axis| point.at(0, axis));
    Tensor::stack([&(10.0 * (&y - &x)), &(&x * (28.0 - &z) - &y), &(&x * &y - 8.0 / 3.0 * &z)], 0)
}

fn end(start: &Tensor) -> Tensor {
    let step = |point: &Tensor, (): &()| {
        let first = velocity(point);
        let second = velocity(&(point + &first * (TIME_STEP / 2.0)));
        let third = velocity(&(point + &second * (TIME_STEP / 2.0)));
        let fourth = velocity(&(point + &third * TIME_STEP));
        (point + (first + 2.0 * (second + third) + fourth) * (TIME_STEP / 6.0), ())
    };
    scan_with(start, &(), step, ScanOptions::new().length(STEPS)).0
}

/// Where each system ends.
pub fn compiled() -> CompiledFunction<Tensor, Tensor> {
    jit_with(|starts: &Tensor| vmap(starts, end), Options::new().threads(1))
}

/// The same, in plain Rust.
pub fn plain(starts: &[[f64; 3]]) -> Vec<[f64; 3]> {
    let velocity =
        |[x, y, z]: [f64; 3]| [10.0 * (y - x), x * (28.0 - z) - y, x * y - 8.0 / 3.0 * z];
    let step = |point: [f64; 3], _| {
        let moved = |by: [f64; 3], time: f64| std::array::from_fn(|at| point[at] + by[at] * time);
        let first = velocity(point);
        let second = velocity(moved(first, TIME_STEP / 2.0));
        let third = velocity(moved(second, TIME_STEP / 2.0));
        let fourth = velocity(moved(third, TIME_STEP));
        moved(
            std::array::from_fn(|at| first[at] + 2.0 * (second[at] + third[at]) + fourth[at]),
            TIME_STEP / 6.0,
        )
    };
    starts.iter().map(|&start| (0..STEPS).fold(start, step)).collect()
}

fn main() -> Result<()> {
    let (starts, compiled) = (starts(), compiled());
    let input = Tensor::from_vec(starts.concat(), &[SYSTEMS, 3])?;
    timing::report("compiled", || Ok(compiled.call(&input)?.as_slice()?[..3].to_vec()))?;
    timing::report("plain Rust", || Ok(std::hint::black_box(plain(&starts))[0].to_vec()))
}
