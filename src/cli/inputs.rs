//! A model's inputs: found in files, or made up.

use std::path::{Path, PathBuf};

use crate::{Error, Result, Tensor, internal};
use clap::Args;
use tensorkiln_import::onnx::Input;
use tensorkiln_import::tensors::extension;
use tensorkiln_ir::{Array, DType, Scalar, ensure};

use crate::cli::flags::{Flags, NamedFile, named_file};
use crate::cli::input_files::{Given, read_all, read_one};
use crate::cli::model::{Model, find};
use crate::cli::terminal;

/// Tensors by the name of their input.
pub type Named = Vec<(String, Tensor)>;

#[derive(Args)]
pub struct InputFlags {
    /// A folder with a file for each input, called input_K or by the input's name; or an .npz or
    /// .safetensors file with a tensor for each. For `run`, also a .csv or .tsv table, or - for one on stdin
    #[arg(long, value_name = "DIR")]
    inputs: Option<PathBuf>,
    /// One input, from an .npy, .npz, .pb or .safetensors file
    #[arg(long = "input", value_name = "NAME=FILE", value_parser = named_file)]
    files: Vec<NamedFile>,
}

impl InputFlags {
    /// Whether no input is given.
    pub fn is_empty(&self) -> bool {
        self.inputs.is_none() && self.files.is_empty()
    }

    /// The table that is all of the inputs, if one is given.
    pub fn table(&self) -> Option<&Path> {
        let path = self.inputs.as_deref().filter(|_| self.files.is_empty())?;
        let is_text = ["csv", "tsv", "txt"].contains(&&*extension(path)) && !path.is_dir();
        (is_text || path == "-").then_some(path)
    }

    /// A tensor for each input that is no constant. If none is given, all are made up.
    pub fn read(&self, model: &Model, flags: &Flags) -> Result<Given> {
        let is_free = |name: &str| find(&model.constants, name).is_none();
        ensure!(self.table().is_none(), "only `run` reads a table");
        if self.is_empty() {
            let overridable =
                model.defaults.iter().filter(|input| flags.overridable.contains(&input.name));
            let free =
                model.declared.iter().chain(overridable).filter(|input| is_free(&input.name));
            let tensors: Named = free
                .zip(0..)
                .map(|(input, seed)| make_up(input, seed, flags))
                .collect::<Result<_>>()?;
            let types =
                tensors.iter().map(|(name, tensor)| Ok(format!("{name:?} {}", tensor.ty()?)));
            let types = types.collect::<Result<Vec<_>>>()?.join(", ");
            if !tensors.is_empty() {
                terminal::tell(format_args!(
                    "note: no inputs were given, so seeded ones are used: {types}"
                ));
            }
            return Ok(Given { tensors, files: Vec::new() });
        }
        let mut given = match &self.inputs {
            Some(path) => read_all(path, model)?,
            None => Given::default(),
        };
        let names =
            Vec::from_iter(model.declared.iter().chain(&model.defaults).map(|input| &*input.name));
        for (name, path) in NamedFile::resolve(&self.files, "--input", &names)? {
            ensure!(
                extension(&path) != "csv",
                "a table has all inputs: give it with --inputs {}",
                path.display()
            );
            ensure!(is_free(&name), "input {name:?} is given by both --input and --const");
            given.tensors.retain(|(earlier, _)| *earlier != name);
            given.tensors.push((name.clone(), read_one(&path, &name, &model.text)?));
            given.files.push(path);
        }
        Ok(given)
    }
}

/// Floats are normal, and other elements are 0 or 1, which suits indices and masks. A named size
/// that `--dim` does not fix is 1.
fn make_up(input: &Input, seed: u64, flags: &Flags) -> Result<(String, Tensor)> {
    let no_shape =
        || Error::new(format!("input {:?} has no declared shape, so it must be given", input.name));
    let size = |size: &tensorkiln_ir::Dim| {
        let fixed = flags
            .dims
            .iter()
            .find(|(name, _)| size.as_symbol().is_some_and(|own| own.name() == name));
        size.as_usize().or(fixed.map(|&(_, size)| size)).unwrap_or(1)
    };
    let shape: Vec<usize> = input.shape.as_ref().ok_or_else(no_shape)?.iter().map(size).collect();
    let normal = Tensor::normal(&shape, seed);
    if input.dtype == DType::F32 {
        normal.view()?;
        return Ok((input.name.clone(), normal));
    }
    let values = normal.as_slice::<f32>()?;
    let element = |at: usize| match input.dtype.is_float() {
        true => Scalar::from_f64(input.dtype, values[at].into()),
        false => Scalar::from_i64(input.dtype, (at == 0 || values[at] > 0.0).into()),
    };
    Ok((input.name.clone(), internal::tensor(&Array::from_fn(input.dtype, shape, element))?))
}
