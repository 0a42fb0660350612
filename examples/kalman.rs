//! The likelihood of a Kalman filter over 10,000 steps, and its gradient: `scan` and small solves.
//!
//! The state is a position and a velocity in the plane, of which the position is observed.

mod timing;

use tensorkiln::{CompiledFunction, DType, Options, Result, Tensor, Tree, jit_with, scan};

const STEPS: usize = 10_000;

type Matrix<const ROWS: usize, const COLUMNS: usize> = [[f64; COLUMNS]; ROWS];

const TRANSITION: Matrix<4, 4> =
    [[1.0, 0.0, 0.1, 0.0], [0.0, 1.0, 0.0, 0.1], [0.0, 0.0, 0.99, 0.0], [0.0, 0.0, 0.0, 0.99]];
const OBSERVATION: Matrix<2, 4> = [[1.0, 0.0, 0.0, 0.0], [0.0, 1.0, 0.0, 0.0]];
const DRIFT: Matrix<4, 4> =
    [[0.01, 0.0, 0.0, 0.0], [0.0, 0.01, 0.0, 0.0], [0.0, 0.0, 0.1, 0.0], [0.0, 0.0, 0.0, 0.1]];
const NOISE: Matrix<2, 2> = [[0.5, 0.1], [0.1, 0.5]];

/// What is fitted.
#[derive(Clone, Tree)]
pub struct Model {
    transition: Tensor,
    observation: Tensor,
    /// The covariance that a step adds, and that of a measurement.
    drift: Tensor,
    noise: Tensor,
}

/// A point that goes round, measured with an error.
pub fn track() -> Vec<[f64; 2]> {
    let point = |t: f64| {
        [(0.01 * t).cos() * 10.0 + (7.0 * t).sin(), (0.01 * t).sin() * 10.0 + (3.0 * t).cos()]
    };
    (0..STEPS).map(|step| point(step as f64)).collect()
}

/// The model and the track, as tensors.
pub fn inputs() -> Result<(Model, Tensor)> {
    let (transition, observation) = (TRANSITION.into(), OBSERVATION.into());
    let model = Model { transition, observation, drift: DRIFT.into(), noise: NOISE.into() };
    Ok((model, Tensor::from_vec(track().concat(), &[STEPS, 2])?))
}

/// Twice the negative logarithm of the likelihood, but for a constant.
fn deviance((model, track): &(Model, Tensor)) -> Tensor {
    let Model { transition, observation, drift, noise } = model;
    let start =
        (Tensor::zeros([4], DType::F64), Tensor::eye(4, DType::F64), Tensor::scalar(0.0f64));
    let ((_, _, total), ()) = scan(&start, track, |(mean, covariance, total), seen| {
        let mean = transition.matmul(mean);
        let covariance = transition.matmul(covariance).matmul(&transition.t()) + drift;
        let (error, shared) = (seen - observation.matmul(&mean), observation.matmul(&covariance));
        let spread = shared.matmul(&observation.t()) + noise;
        let (gain, weighted) = (spread.solve(&shared).t(), spread.solve(&error));
        let total = total + error.matmul(&weighted) + spread.logdet();
        // Kept symmetric, since any asymmetry would grow from step to step.
        let covariance = covariance - gain.matmul(&shared);
        ((mean + gain.matmul(&error), (&covariance + covariance.t()) * 0.5, total), ())
    });
    total
}

/// The deviance.
pub fn forward() -> CompiledFunction<(Model, Tensor), Tensor> {
    jit_with(deviance, Options::new().threads(1))
}

/// Its gradient with respect to the whole model.
pub fn gradient() -> CompiledFunction<(Model, Tensor), Model> {
    jit_with(|inputs: &(Model, Tensor)| deviance(inputs).grad(&inputs.0), Options::new().threads(1))
}

fn product<const M: usize, const K: usize, const N: usize>(
    a: Matrix<M, K>,
    b: Matrix<K, N>,
) -> Matrix<M, N> {
    a.map(|row| std::array::from_fn(|column| (0..K).map(|k| row[k] * b[k][column]).sum()))
}

fn transposed<const M: usize, const N: usize>(a: Matrix<M, N>) -> Matrix<N, M> {
    std::array::from_fn(|column| a.map(|row| row[column]))
}

fn plus<const M: usize, const N: usize>(
    a: Matrix<M, N>,
    sign: f64,
    b: Matrix<M, N>,
) -> Matrix<M, N> {
    std::array::from_fn(|row| std::array::from_fn(|column| a[row][column] + sign * b[row][column]))
}

/// The deviance, in plain Rust. The model is hidden from the optimizer, as it is an input above.
pub fn plain(track: &[[f64; 2]]) -> f64 {
    let (transition, observation, drift, noise) =
        std::hint::black_box((TRANSITION, OBSERVATION, DRIFT, NOISE));
    let (mut mean, mut total) = ([[0.0]; 4], 0.0);
    let mut covariance: Matrix<4, 4> =
        std::array::from_fn(|row| std::array::from_fn(|at| f64::from(at == row)));
    for &seen in track {
        mean = product(transition, mean);
        covariance =
            plus(product(product(transition, covariance), transposed(transition)), 1.0, drift);
        let (error, shared) = (
            plus(transposed([seen]), -1.0, product(observation, mean)),
            product(observation, covariance),
        );
        let [[a, b], [c, d]] = plus(product(shared, transposed(observation)), 1.0, noise);
        let determinant = a * d - b * c;
        let inverse = [[d, -b], [-c, a]].map(|row| row.map(|x| x / determinant));
        let gain = transposed(product(inverse, shared));
        total += product(transposed(error), product(inverse, error))[0][0] + determinant.ln();
        mean = plus(mean, 1.0, product(gain, error));
        covariance = plus(covariance, -1.0, product(gain, shared));
        covariance = plus(covariance, 1.0, transposed(covariance)).map(|row| row.map(|x| x * 0.5));
    }
    total
}

fn main() -> Result<()> {
    let (inputs, track, forward, gradient) = (inputs()?, track(), forward(), gradient());
    timing::report("gradient", || gradient.call(&inputs)?.noise.to_vec())?;
    timing::report("forward", || forward.call(&inputs)?.to_vec())?;
    timing::report("plain Rust", || Ok(vec![plain(&track)]))
}
