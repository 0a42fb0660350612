//! The tests of the public crate and of the command line, and the compiler's property tests.

#[cfg(feature = "cli")]
mod cli;
mod env_funcs;
mod functions;
mod gradients;
mod graphs;
#[cfg(feature = "language")]
mod language;
mod random;
mod state;
mod trees;

use tensorkiln::{Result, Tensor};

fn vector(values: &[f32]) -> Tensor {
    values.into()
}

#[track_caller]
fn floats(tensor: &Tensor) -> Vec<f32> {
    tensor.to_vec().unwrap()
}

/// The text of the error that `result` must be.
#[track_caller]
fn failure<T>(result: Result<T>) -> String {
    result.map(drop).unwrap_err().to_string()
}
