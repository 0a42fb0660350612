//! `tensorkiln run`.

use std::fmt;
use std::path::{Path, PathBuf};

use crate::{Error, Port, Result, Tensor, internal};
use clap::{Args, ValueEnum};
use tensorkiln_driver::Staging;
use tensorkiln_import::tensors::{npy, pb, safetensors};
use tensorkiln_ir::{Array, bail, ensure};

use crate::cli::flags::Flags;
use crate::cli::input_files::file_stem;
use crate::cli::inputs::InputFlags;
use crate::cli::model::{self, Model};
use crate::cli::table;
use crate::cli::terminal::{print_line, tell, with_progress};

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
    /// Write the outputs to this folder, instead of printing their first values. A table's go to
    /// outputs.csv there, or to this file if it ends in .csv
    #[arg(long, value_name = "DIR")]
    outputs: Option<PathBuf>,
    /// NAME.npy, which is the default, or output_K.pb for each output; or one outputs.safetensors
    #[arg(long, value_enum, requires = "outputs")]
    format: Option<Format>,
    /// A table's numbers are written as in 1.234,5. Without it, the table must show that
    #[arg(long)]
    decimal_comma: bool,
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
        if let Some(input) = self.inputs.table() {
            ensure!(self.format.is_none(), "a table's results are CSV, so --format does not apply");
            let (output, decimal_comma) = (self.outputs.as_deref(), self.decimal_comma);
            return table::score(
                &mut model,
                flags,
                &table::Request { input, output, decimal_comma },
            );
        }
        let given = self.inputs.read(&model, flags)?;
        let graph = model.load(flags, &given.tensors, !flags.dynamic)?.graph;
        let arguments = model::arguments(graph.inputs(), &given.tensors)?;
        let function = model::compile(graph, flags.options())?;
        let results = with_progress("running", || function.call(&arguments))?;
        let outputs =
            function.outputs().iter().zip(&results).map(|(port, result)| Output::new(port, result));
        let outputs = outputs.collect::<Result<Vec<_>>>()?;
        match &self.outputs {
            Some(folder) => {
                let sources = [model.files(), given.files].concat();
                write(folder, self.format.unwrap_or(Format::Npy), outputs, &sources)
            }
            None => outputs.iter().try_for_each(|(_, output)| print_line(output)),
        }
    }
}

struct Output<'a> {
    port: &'a Port,
    array: Array,
    /// What the array stands for, if it is text.
    texts: Option<Vec<&'a str>>,
}

impl<'a> Output<'a> {
    /// With its name.
    fn new(port: &'a Port, result: &Tensor) -> Result<(String, Self)> {
        let texts = port.texts().map(|_| port.decode(result)).transpose()?;
        Ok((port.name().to_owned(), Self { port, array: internal::array(result)?, texts }))
    }
}

impl fmt::Display for Output<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { port, array, texts } = self;
        let list = |count: usize, value: &dyn Fn(usize) -> String| {
            let more = (count > SHOWN_VALUES).then(|| "...".to_owned());
            Vec::from_iter((0..count.min(SHOWN_VALUES)).map(value).chain(more)).join(", ")
        };
        let (dtype, values) = match texts {
            Some(texts) => ("text", list(texts.len(), &|at| format!("{:?}", texts[at]))),
            None => (array.dtype().name(), list(array.len(), &|at| array.get(at).to_string())),
        };
        write!(f, "{}: {dtype}{:?} = [{values}]", port.name().escape_debug(), array.shape())?;
        let Some(labels) = port.labels() else { return Ok(()) };
        write!(
            f,
            " for [{}]",
            list(labels.len(), &|at| labels[at].to_string().escape_debug().to_string())
        )
    }
}

/// No file gets its name until all are whole, and none replaces one of `sources`.
fn write(
    folder: &Path,
    format: Format,
    mut outputs: Vec<(String, Output)>,
    sources: &[PathBuf],
) -> Result<()> {
    std::fs::create_dir_all(folder)
        .map_err(|cause| Error::new(format!("cannot make {}: {cause}", folder.display())))?;
    let mut staging = Staging::protecting(sources);
    match format {
        Format::Pb => (outputs.iter().enumerate()).try_for_each(
            |(position, (name, Output { array, texts, .. }))| {
                staging.add(&folder.join(format!("output_{position}.pb")), |out| match texts {
                    Some(texts) => pb::write_texts(name, array.shape(), texts, out),
                    None => pb::write(name, array, out),
                })
            },
        )?,
        Format::Npy => {
            outputs.iter_mut().for_each(|(name, _)| *name = file_stem(name));
            // Some file systems ignore case.
            make_distinct(&mut outputs, |stem| {
                (stem.len() <= MAX_STEM_BYTES).then(|| stem.to_lowercase())
            });
            outputs.iter().try_for_each(|(stem, Output { array, texts, .. })| {
                staging.add(&folder.join(format!("{stem}.npy")), |out| match texts {
                    Some(texts) => npy::write_texts(array.shape(), texts, out),
                    None => npy::write(array, out),
                })
            })?;
        }
        Format::Safetensors => {
            if let Some((name, _)) = outputs.iter().find(|(_, output)| output.texts.is_some()) {
                bail!(
                    "output {name:?} is text, which safetensors cannot hold; use the npy or pb format"
                );
            }
            make_distinct(&mut outputs, |name| Some(name.to_owned()));
            let arrays =
                Vec::from_iter(outputs.iter().map(|(name, it)| (name.clone(), it.array.clone())));
            staging
                .add(&folder.join("outputs.safetensors"), |out| safetensors::write(&arrays, out))?;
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
fn make_distinct(outputs: &mut [(String, Output)], identity: impl Fn(&str) -> Option<String>) {
    let mut taken = std::collections::HashSet::new();
    for (position, (name, _)) in outputs.iter_mut().enumerate() {
        let mut fallback = format!("output_{position}");
        while name.is_empty() || !identity(name).is_some_and(|identity| taken.insert(identity)) {
            name.clone_from(&fallback);
            fallback.push('_');
        }
    }
}
