//! `tensorkiln check`.

use std::path::{Path, PathBuf};

use crate::{CompiledFunction, Error, Port, Result, Tensor, internal};
use clap::Args;
use tensorkiln_ir::{bail, ensure};

use crate::cli::flags::Flags;
use crate::cli::input_files::{entries, position, read_all, read_among, tensor_files};
use crate::cli::inputs::Named;
use crate::cli::model::{self, Model, Reading};
use crate::cli::terminal::{print_line, with_progress};
use crate::cli::text::TextPorts;
use crate::cli::tolerance::Tolerance;

const MODEL_FILES: [&str; 2] = ["model.onnx", "model.tkg"];

/// Compare models' outputs with recorded ones
#[derive(Args)]
pub struct Check {
    /// A folder with model.onnx or model.tkg, and test_data_set_N/{input,output}_K.pb; or a
    /// folder of such cases
    #[arg(required = true, value_name = "CASE")]
    cases: Vec<PathBuf>,
}

impl Check {
    pub fn execute(&self, flags: &Flags) -> Result<()> {
        let mut cases = Vec::new();
        for path in &self.cases {
            let earlier = cases.len();
            find_cases(path, &mut cases)?;
            ensure!(
                cases.len() > earlier,
                "{} has no model.onnx, and no folder with one",
                path.display()
            );
        }
        let (mut failures, mut last_error) = (0, None);
        for case in &cases {
            match check(case, flags) {
                Ok(sets) => {
                    print_line(format_args!("ok    {} ({sets} data sets)", case.display()))?
                }
                Err(error) => {
                    print_line(format_args!("FAIL  {}: {error}", case.display()))?;
                    (failures, last_error) = (failures + 1, Some(error));
                }
            }
        }
        match last_error {
            None => print_line(format_args!("{0} of {0} cases pass", cases.len())),
            Some(error) if cases.len() == 1 => Err(error),
            Some(_) => bail!("{failures} of {} cases fail", cases.len()),
        }
    }
}

/// A link to nowhere counts, so that it is reported.
fn models_of(case: &Path) -> Vec<PathBuf> {
    let paths = MODEL_FILES.iter().map(|file| case.join(file));
    paths.filter(|path| path.symlink_metadata().is_ok()).collect()
}

fn data_sets(case: &Path) -> Result<Vec<PathBuf>> {
    let mut sets = entries(case)?;
    sets.retain(|path| {
        path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"test_data_set_"))
    });
    Ok(sets)
}

/// Adds `path` if it is a case, or else the cases in it. A folder with data and no model is a
/// case that fails. Any other folder is named as skipped.
fn find_cases(path: &Path, cases: &mut Vec<PathBuf>) -> Result<()> {
    let is_case = |path: &Path| {
        !models_of(path).is_empty() || data_sets(path).map_or(true, |sets| !sets.is_empty())
    };
    if !models_of(path).is_empty() || !data_sets(path)?.is_empty() {
        cases.push(path.to_owned());
        return Ok(());
    }
    for folder in entries(path)?.into_iter().filter(|entry| entry.is_dir() || !entry.exists()) {
        match is_case(&folder) {
            true => cases.push(folder),
            false => print_line(format_args!("skip  {}: it has no model.onnx", folder.display()))?,
        }
    }
    Ok(())
}

/// Gives the number of data sets.
fn check(case: &Path, flags: &Flags) -> Result<usize> {
    let (sets, models, tolerance) = (data_sets(case)?, models_of(case), Tolerance::of(case)?);
    ensure!(!models.is_empty(), "there is no model.onnx or model.tkg");
    ensure!(!sets.is_empty(), "there is no folder test_data_set_0");
    models.iter().try_for_each(|model| check_model(model, &sets, &tolerance, flags))?;
    Ok(sets.len())
}

fn check_model(path: &Path, sets: &[PathBuf], tolerance: &Tolerance, flags: &Flags) -> Result<()> {
    let mut model = Model::open(path, flags)?;
    let data =
        sets.iter().map(|set| Ok(read_all(set, &model)?.tensors)).collect::<Result<Vec<_>>>()?;
    let types = |given: &Named| Vec::from_iter(given.iter().map(|(_, tensor)| tensor.ty()));
    let specialize = !flags.dynamic && data.iter().all(|given| types(given) == types(&data[0]));
    let mut compiled: Option<(CompiledFunction, Reading)> = None;
    for (set, given) in sets.iter().zip(&data) {
        let mut run = || {
            let reading = model.reading(flags, given);
            let (function, is_reusable) = match compiled.take().filter(|it| it.1 == reading) {
                Some((function, _)) => (function, true),
                None => {
                    let loaded = model.load(flags, given, specialize)?;
                    (model::compile(loaded.graph, flags.options())?, loaded.bound.is_empty())
                }
            };
            let arguments = model::arguments(function.inputs(), given)
                .map_err(|error| model::without_help(error, "give it with --input"))?;
            let results = with_progress("running", || function.call(&arguments))?;
            let names = Vec::from_iter(function.outputs().iter().map(Port::name));
            let recorded = recorded_outputs(set, &names, &TextPorts::among(function.outputs()))?;
            for ((name, result), wanted) in names.iter().zip(&results).zip(&recorded) {
                let (got, wanted) = (internal::array(result)?, internal::array(wanted)?);
                if let Some(difference) = tolerance.difference(&got, &wanted) {
                    bail!("output {name:?} {difference}");
                }
            }
            function.reset()?;
            compiled = is_reusable.then_some((function, reading));
            Ok(())
        };
        let name = set.file_name().unwrap_or_default().display();
        run().map_err(|error: Error| Error::new(format!("{name}: {error}")))?;
    }
    Ok(())
}

fn recorded_outputs(set: &Path, names: &[&str], text: &TextPorts) -> Result<Vec<Tensor>> {
    let (count, mut files) = (names.len(), vec![None; names.len()]);
    for (stem, file) in tensor_files(set)? {
        let Some(at) = position(&stem, "output_") else { continue };
        ensure!(at < count, "more outputs are recorded than the model's {count}");
        ensure!(files[at].replace(file).is_none(), "{stem} is recorded in two files");
    }
    let read = |(at, file): (usize, Option<PathBuf>)| match file {
        Some(file) => read_among(&file, names[at], names, text),
        None => bail!("output_{at}.pb is missing"),
    };
    files.into_iter().enumerate().map(read).collect()
}
