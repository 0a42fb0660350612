//! What this project's own command line needs beyond the public API. It may change in any release.

use std::path::PathBuf;

use tensorkiln_driver as driver;
use tensorkiln_ir as ir;
use tensorkiln_runtime::{Executable, Timing};

pub use crate::graph::ModelFile;
use crate::{Build, CompiledFunction, DType, Dim, Graph, Options, Result, Tensor, TensorView};

/// The graph's nodes. Its last inputs and outputs are its state.
pub fn ir_graph(graph: &Graph) -> &ir::Graph {
    graph.ir()
}

/// A graph of these nodes, which has no state.
pub fn graph_from_ir(graph: ir::Graph) -> Result<Graph> {
    ir::ensure!(graph.states.is_empty(), "the graph's state has no values");
    Graph::bind(graph, Vec::new())
}

/// The tensor's elements, without a copy.
pub fn array(tensor: &Tensor) -> Result<ir::Array> {
    tensor.to_array()
}

/// The array's elements, without a copy if they are aligned.
pub fn tensor(array: &ir::Array) -> Result<Tensor> {
    Tensor::from_array(array)
}

/// The public name of an element type.
pub fn dtype(dtype: ir::DType) -> DType {
    DType::from_ir(dtype)
}

/// The inverse of [`dtype`].
pub fn ir_dtype(dtype: DType) -> ir::DType {
    dtype.to_ir()
}

/// The public form of a size.
pub fn dim(size: &ir::Dim) -> Dim {
    Dim::from_ir(size)
}

/// The options as the driver takes them.
pub fn driver_options(options: &Options) -> Result<driver::Options> {
    options.for_driver()
}

/// The options, for a function that [`call_timed`] can time.
pub fn profiled(mut options: Options) -> Options {
    options.driver.profile = true;
    options
}

/// The code that the function now runs.
pub fn executable(function: &CompiledFunction) -> Result<&Executable> {
    function.executable()
}

/// Calls the function, and adds the time of each of its kernel calls to `times`.
pub fn call_timed(
    function: &CompiledFunction,
    inputs: &[TensorView<'_>],
    times: &mut [Timing],
) -> Result<()> {
    function.call_timed(inputs, times)
}

/// The build, which then refuses to replace any of `sources`.
pub fn protecting(mut build: Build, sources: Vec<PathBuf>) -> Build {
    build.sources = sources;
    build
}

/// The options, with a choice of how the weights are held.
#[cfg(feature = "language")]
pub fn with_access(
    mut options: crate::language::LanguageOptions,
    access: ir::FileAccess,
) -> crate::language::LanguageOptions {
    options.access = access;
    options
}

/// The files that a language model was made from.
#[cfg(feature = "language")]
pub fn files_of(model: &crate::language::LanguageModel) -> &[PathBuf] {
    &model.files
}

/// Feeds a model that was compiled [`profiled`], and tells `record` the time of each call.
#[cfg(feature = "language")]
pub fn feed_timed(
    model: &mut crate::language::LanguageModel,
    tokens: &[u32],
    record: &mut crate::language::engine::Record,
) -> Result<()> {
    model.own.feed_recording(tokens, Some(record))
}
