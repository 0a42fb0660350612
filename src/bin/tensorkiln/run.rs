//! `tensorkiln run`.

use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use tensorkiln::{Error, Result, internal};
use tensorkiln_driver::Staging;
use tensorkiln_import::tensors::{npy, pb, safetensors};
use tensorkiln_ir::Array;

use crate::flags::Flags;
use crate::input_files::file_stem;
use crate::inputs::InputFlags;
use crate::model::{self, Model};
use crate::terminal::{print_line, tell, with_progress};

/// How many values of each output are printed.
const SHOWN_VALUES: usize = 10;
/// File systems stop at 255 bytes, and an extension follows.
const MAX_STEM_BYTES: usize = 240;

/// Compile a model and run it once
#[derive(Args)]
pub struct Run {
    /// An ONNX model or a saved graph
    model: PathBuf,
    #[command(flatten)]
    inputs: InputFlags,
    /// Write the outputs to this folder, instead of printing their first values
    #[arg(long, value_name = "DIR")]
    outputs: Option<PathBuf>,
    /// NAME.npy or output_K.pb for each output, or one outputs.safetensors
    #[arg(long, value_enum, default_value = "npy", requires = "outputs")]
    format: Format,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Npy,
    Pb,
    Safetensors,
}

impl Run {
    pub fn execute(&self, flags: &Flags) -> Result<()> {
        let mut model = Model::open(&self.model, flags)?;
        let given = self.inputs.read(&model, flags)?;
        let graph = model.load(flags, &given.tensors, !flags.dynamic)?.graph;
        let arguments = model::arguments(graph.inputs(), &given.tensors)?;
        let function = model::compile(graph, flags.options())?;
        let results = with_progress("running", || function.call(&arguments))?;
        let names = function.outputs().iter().map(|port| port.name().to_owned());
        let arrays = results.iter().map(internal::array).collect::<Result<Vec<_>>>()?;
        let outputs: Vec<(String, Array)> = names.zip(arrays).collect();
        match &self.outputs {
            Some(folder) => {
                write(folder, self.format, outputs, &[model.files(), given.files].concat())
            }
            None => outputs.iter().try_for_each(|(name, array)| {
                let mut values: Vec<_> =
                    array.iter().take(SHOWN_VALUES).map(|value| value.to_string()).collect();
                values.extend((array.len() > SHOWN_VALUES).then(|| "...".to_owned()));
                print_line(format_args!(
                    "{}: {} = [{}]",
                    name.escape_debug(),
                    array.ty(),
                    values.join(", ")
                ))
            }),
        }
    }
}

/// No file gets its name until all are whole, and none replaces one of `sources`.
fn write(
    folder: &Path,
    format: Format,
    mut outputs: Vec<(String, Array)>,
    sources: &[PathBuf],
) -> Result<()> {
    std::fs::create_dir_all(folder)
        .map_err(|cause| Error::new(format!("cannot make {}: {cause}", folder.display())))?;
    let mut staging = Staging::protecting(sources);
    match format {
        Format::Pb => (outputs.iter().enumerate()).try_for_each(|(position, (name, array))| {
            staging.add(&folder.join(format!("output_{position}.pb")), |out| {
                pb::write(name, array, out)
            })
        })?,
        Format::Npy => {
            outputs.iter_mut().for_each(|(name, _)| *name = file_stem(name));
            // Some file systems ignore case.
            make_distinct(&mut outputs, |stem| {
                (stem.len() <= MAX_STEM_BYTES).then(|| stem.to_lowercase())
            });
            outputs.iter().try_for_each(|(stem, array)| {
                staging.add(&folder.join(format!("{stem}.npy")), |out| npy::write(array, out))
            })?;
        }
        Format::Safetensors => {
            make_distinct(&mut outputs, |name| Some(name.to_owned()));
            staging.add(&folder.join("outputs.safetensors"), |out| {
                safetensors::write(&outputs, out)
            })?;
        }
    }
    staging.commit()?;
    let further = folder.join(format!("output_{}.pb", outputs.len()));
    if matches!(format, Format::Pb) && further.exists() {
        tell(format_args!("note: {} is not from this run", further.display()));
    }
    Ok(())
}

/// Calls an output `output_K` if its name is empty, has no `identity` or repeats an earlier one's.
fn make_distinct(outputs: &mut [(String, Array)], identity: impl Fn(&str) -> Option<String>) {
    let mut taken = std::collections::HashSet::new();
    for (position, (name, _)) in outputs.iter_mut().enumerate() {
        let mut fallback = format!("output_{position}");
        while name.is_empty() || !identity(name).is_some_and(|identity| taken.insert(identity)) {
            name.clone_from(&fallback);
            fallback.push('_');
        }
    }
}
