//! Compiles a model for Cargo's target, and links it into this crate.

use tensorkiln::{Build, Graph, Options, Result, Tensor, jit_with};

/// A network of two layers that computes the exclusive or of each row's two values.
///
/// For a model in a file, use `Graph::load`, and print `cargo::rerun-if-changed` with its path.
pub fn model() -> Result<Graph> {
    let network = |points: &Tensor| {
        let hidden = points.matmul(&Tensor::from([[1.0f32, 1.0], [1.0, 1.0]]));
        let hidden = (hidden + Tensor::from([0.0f32, -1.0])).relu();
        hidden.matmul(&Tensor::from([[1.0f32], [-2.0]]))
    };
    let function = jit_with(network, Options::new().symbolic("input", 0, "batch"));
    function.call(&Tensor::from([[0.0f32, 0.0], [0.0, 1.0]]))?;
    function.take_graph()
}

/// Writes `xor.rs` for the crate to include, and tells Cargo what to link.
pub fn main() -> Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    Build::new("xor").for_cargo(&model()?).map(drop)
}
