//! `tensorkiln check`.

use std::path::{Path, PathBuf};

use clap::Args;
use tensorkiln::{CompiledFunction, Error, Result, internal};
use tensorkiln_ir::{Array, DType, bail, ensure};

use crate::flags::Flags;
use crate::inputs::{Named, find_file, read_all, read_one};
use crate::model::{self, Model};
use crate::terminal::{print_line, with_progress};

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
            let mut found =
                if model_of(path).is_some() { vec![path.clone()] } else { entries(path)? };
            found.retain(|case| model_of(case).is_some());
            ensure!(
                !found.is_empty(),
                "{} has no model.onnx, and no folder with one",
                path.display()
            );
            cases.extend(found);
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

fn model_of(case: &Path) -> Option<PathBuf> {
    MODEL_FILES.iter().map(|file| case.join(file)).find(|path| path.exists())
}

fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let list =
        || folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>();
    let mut paths =
        list().map_err(|cause| Error::new(format!("cannot read {}: {cause}", folder.display())))?;
    paths.sort();
    Ok(paths)
}

/// Gives the number of data sets.
fn check(case: &Path, flags: &Flags) -> Result<usize> {
    let tolerance = Tolerance::of(case)?;
    let mut model = Model::open(&model_of(case).unwrap_or_default())?;
    let mut sets = entries(case)?;
    sets.retain(|path| {
        path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"test_data_set_"))
    });
    ensure!(!sets.is_empty(), "there is no folder test_data_set_0");
    let data = sets.iter().map(|set| read_all(set, &model.declared)).collect::<Result<Vec<_>>>()?;
    let types = |given: &Named| Vec::from_iter(given.iter().map(|(_, tensor)| tensor.ty()));
    let specialize = !flags.dynamic && data.iter().all(|given| types(given) == types(&data[0]));
    let mut compiled: Option<CompiledFunction> = None;
    for (set, given) in sets.iter().zip(&data) {
        let mut run = || {
            let (function, is_reusable) = match compiled.take() {
                Some(function) => (function, true),
                None => {
                    let loaded = model.load(flags, given, specialize)?;
                    (model::compile(loaded.graph, flags.options())?, loaded.bound.is_empty())
                }
            };
            let arguments = model::arguments(function.inputs(), given)?;
            let results = with_progress("running", || function.call(&arguments))?;
            let count = results.len();
            ensure!(
                find_file(set, &format!("output_{count}")).is_none(),
                "more outputs are recorded than the model's {count}"
            );
            for (position, (port, result)) in function.outputs().iter().zip(&results).enumerate() {
                let Some(file) = find_file(set, &format!("output_{position}")) else {
                    bail!("output_{position}.pb is missing")
                };
                let (got, wanted) =
                    (internal::array(result)?, internal::array(&read_one(&file, port.name())?)?);
                if let Some(difference) = tolerance.difference(&got, &wanted) {
                    bail!("output {:?} {difference}", port.name());
                }
            }
            function.reset()?;
            compiled = is_reusable.then_some(function);
            Ok(())
        };
        let name = set.file_name().unwrap_or_default().display();
        run().map_err(|error: Error| Error::new(format!("{name}: {error}")))?;
    }
    Ok(sets.len())
}

/// How close floats must be. A case's `data.json` may give each number.
#[derive(Default)]
struct Tolerance {
    relative: Option<f64>,
    absolute: Option<f64>,
    /// If given, outputs are compared as whole vectors.
    cosine: Option<f64>,
}

impl Tolerance {
    fn of(case: &Path) -> Result<Self> {
        let path = case.join("data.json");
        if !path.exists() {
            return Ok(Self::default());
        }
        let read = || -> Result<Self> {
            let text = std::fs::read_to_string(&path)?;
            let json: serde_json::Value =
                serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(Error::new)?;
            let number = |key: &str| match &json[key] {
                serde_json::Value::Null => Ok(None),
                value => value
                    .as_f64()
                    .map(Some)
                    .ok_or_else(|| Error::new(format!("{key} is not a number"))),
            };
            Ok(Self {
                relative: number("rtol")?,
                absolute: number("atol")?,
                cosine: number("cosine")?,
            })
        };
        read().map_err(|error| Error::new(format!("{}: {error}", path.display())))
    }

    /// How `got` differs from `wanted`, if it does.
    fn difference(&self, got: &Array, wanted: &Array) -> Option<String> {
        if got.ty() != wanted.ty() {
            return Some(format!("is {}, not {}", got.ty(), wanted.ty()));
        }
        let (dtype, pairs) = (wanted.dtype(), || got.iter().zip(wanted.iter()));
        let dot = |a: &Array, b: &Array| {
            a.iter().zip(b.iter()).map(|(a, b)| a.to_f64() * b.to_f64()).sum::<f64>()
        };
        if let Some(least) =
            self.cosine.filter(|_| dtype.is_float() && pairs().any(|(a, b)| a != b))
        {
            let (own, other) = (dot(got, got).sqrt(), dot(wanted, wanted).sqrt());
            let (cosine, ratio) = (dot(got, wanted) / (own * other), own / other);
            let is_near = cosine >= least && (ratio - 1.0).abs() <= 0.05;
            return (!is_near).then(|| {
                format!("has cosine similarity {cosine:.4}, and {ratio:.2} times the length")
            });
        }
        let finite = wanted.iter().map(|value| value.to_f64()).filter(|value| value.is_finite());
        let typical = finite.fold(0.0, f64::hypot) / (wanted.len().max(1) as f64).sqrt();
        let two_steps = match dtype {
            DType::F16 => 2f64.powi(-9),
            DType::BF16 => 2f64.powi(-6),
            _ => 0.0,
        };
        let (relative, absolute) =
            (self.relative.unwrap_or(1e-3).max(two_steps), self.absolute.unwrap_or(1e-4 * typical));
        let mut wrong = pairs().enumerate().filter(|&(_, (a, b))| {
            let (x, y) = (a.to_f64(), b.to_f64());
            let is_close = y.is_finite() && (x - y).abs() <= absolute + relative * y.abs();
            !(a == b || (dtype.is_float() && (is_close || (x.is_nan() && y.is_nan()))))
        });
        let (position, (a, b)) = wrong.next()?;
        Some(format!(
            "at {position} is {a}, not {b} ({} of {} differ)",
            1 + wrong.count(),
            wanted.len()
        ))
    }
}
