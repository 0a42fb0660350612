//! What this project's own command line and C library need beyond the public API. It may change
//! in any release.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tensorkiln_driver as driver;
use tensorkiln_ir as ir;
use tensorkiln_runtime::Executable;

pub use crate::graph::ModelFile;
use crate::{CompiledFunction, DType, Dim, Error, Graph, Options, Result, Tensor, TensorView};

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
    times: &mut [Duration],
) -> Result<()> {
    function.call_timed(inputs, times)
}

/// A file that is whole on disk, under a temporary name. Dropping it removes it.
#[derive(Debug)]
pub struct StagedFile {
    file: tempfile::TempPath,
    path: PathBuf,
}

fn cannot_write(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::new(format!("cannot write {}: {cause}", path.display()))
}

/// Writes what is to become `path`, beside it. A symbolic link is followed.
pub fn stage_file(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<StagedFile> {
    let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let stage = || -> Result<_> {
        let earlier = target.metadata().ok();
        ir::ensure!(earlier.as_ref().is_none_or(|earlier| earlier.is_file()), "it is not a file");
        let folder = target.parent().filter(|folder| !folder.as_os_str().is_empty());
        // Made as any new file is, so that it does not have a temporary file's private mode.
        let create = |path: &Path| std::fs::File::create_new(path);
        let mut file =
            tempfile::Builder::new().make_in(folder.unwrap_or(Path::new(".")), create)?;
        earlier.map_or(Ok(()), |earlier| file.as_file().set_permissions(earlier.permissions()))?;
        write(file.as_file_mut())?;
        file.as_file().sync_all()?;
        Ok(file.into_temp_path())
    };
    let file = stage().map_err(|cause| cannot_write(path, cause))?;
    Ok(StagedFile { file, path: target })
}

impl StagedFile {
    /// Gives the file its name, in the place of any earlier one.
    pub fn commit(self) -> Result<()> {
        self.file.persist(&self.path).map_err(|cause| cannot_write(&self.path, cause.error))
    }
}

/// Feeds a model that was compiled [`profiled`], and tells `record` the time of each call.
#[cfg(feature = "language")]
pub fn feed_timed(
    model: &mut crate::language::LanguageModel,
    tokens: &[u32],
    record: &mut crate::language::engine::Record,
) -> Result<()> {
    model.engine.feed_recording(tokens, Some(record))
}
