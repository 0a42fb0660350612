//! `tensorkiln build`, and what `inspect` says of the params that it writes.

use std::path::{Path, PathBuf};

use crate::{Result, internal};
use clap::Args;
use tensorkiln_driver::aot::ParamsFile;
use tensorkiln_ir::{Bytes, params};

use crate::cli::flags::Flags;
use crate::cli::inputs::Named;
use crate::cli::model::{Model, starts_with};
use crate::cli::terminal::{print_line, tell, with_progress};

/// Compile a model to an object file, a C header and a params file
#[derive(Args)]
pub struct Build {
    /// An ONNX file or a saved graph
    model: PathBuf,
    /// The folder to write into
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Starts each file's name and each exported symbol
    #[arg(long, default_value = "net")]
    name: String,
    /// The system to build for, such as aarch64-unknown-linux-gnu [default: this one]
    #[arg(long, value_name = "TRIPLE")]
    target: Option<String>,
    /// Such as haswell, znver4 or neoverse-n1 [default: this one, or with --target all of its processors]
    #[arg(long)]
    cpu: Option<String>,
    /// Put params inside the object
    #[arg(long)]
    embed: bool,
    /// Also link a shared library, with $CC
    #[arg(long)]
    shared: bool,
}

impl Build {
    pub fn execute(&self, flags: &Flags) -> Result<()> {
        tensorkiln_ir::ensure!(
            !flags.flush_denormals,
            "--flush-denormals does not apply to build: an object runs in its caller's mode"
        );
        let mut build = crate::Build::new(&self.name).options(flags.options());
        build = build.embed(self.embed).shared(self.shared);
        if let Some(target) = &self.target {
            build = build.target(target);
        }
        if let Some(cpu) = &self.cpu {
            build = build.cpu(cpu);
        }
        let mut model = Model::open(&self.model, flags)?;
        let graph = model.load(flags, &Named::new(), false)?.graph;
        let build = internal::protecting(build, model.files());
        let report = with_progress("building", || build.write(&graph, &self.out))?;
        report.notes().iter().for_each(|note| tell(format_args!("note: {note}")));
        report.files().iter().try_for_each(|file| print_line(file.display()))
    }
}

/// The summary of a params file, once its checksum holds. `None` for any other file.
pub fn describe_params(path: &Path, flags: &Flags) -> Option<Result<String>> {
    let named = tensorkiln_import::tensors::extension(path) == "params";
    if !named && !starts_with(path, params::MAGIC) {
        return None;
    }
    let bytes = Bytes::load(path, flags.access()).ok()?;
    let summary = ParamsFile::new(bytes)
        .and_then(|file| file.verify().map(|()| format!("{file}the checksum holds\n")));
    Some(summary.map_err(|error| error.at(path.display()).into()))
}
