//! The tests of the public crate and of the command line, and the compiler's property tests.

#[cfg(feature = "cli")]
mod cli;
#[cfg(feature = "cli")]
mod cli_files;
#[cfg(feature = "cli")]
mod cli_profiles;
#[cfg(feature = "cli")]
mod cli_tables;
mod env_funcs;
mod faults;
mod files;
mod functions;
mod gradients;
mod graphs;
#[cfg(feature = "language")]
mod language;
mod linalg;
mod onnx;
mod random;
mod random_numbers;
mod state;
mod tabular;
mod transforms;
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

/// Runs `command` where no file can grow, as on a full disk.
#[cfg(all(unix, feature = "cli"))]
fn on_a_full_disk(command: &std::process::Command) -> std::process::Output {
    let mut shell = std::process::Command::new("sh");
    shell.args(["-c", r#"trap "" XFSZ; ulimit -f 0; exec "$@""#, "sh"]);
    shell.arg(command.get_program()).args(command.get_args());
    shell.current_dir(command.get_current_dir().unwrap()).output().unwrap()
}
