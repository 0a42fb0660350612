//! A model's inputs: found in files, or made up.

use std::path::{Path, PathBuf};

use clap::Args;
use tensorkiln::{Error, Result, Tensor, internal};
use tensorkiln_import::onnx::Input;
use tensorkiln_ir::{Array, DType, Scalar, bail, ensure};

use crate::flags::{Flags, named_file};
use crate::terminal;

const EXTENSIONS: [&str; 4] = ["pb", "npy", "npz", "safetensors"];

/// Tensors by the name of their input.
pub type Named = Vec<(String, Tensor)>;

#[derive(Args)]
pub struct InputFlags {
    /// A folder with a file for each input, called input_K or by the input's name; or an .npz or
    /// .safetensors file with a tensor for each
    #[arg(long, value_name = "DIR")]
    inputs: Option<PathBuf>,
    /// One input, from an .npy, .npz, .pb or .safetensors file
    #[arg(long = "input", value_name = "NAME=FILE", value_parser = named_file)]
    files: Vec<(String, PathBuf)>,
}

impl InputFlags {
    /// A tensor for each input that is no constant. If none is given, all are made up.
    pub fn read(&self, declared: &[Input], flags: &Flags) -> Result<Named> {
        let mut given = match &self.inputs {
            Some(path) => read_all(path, declared)?,
            None => Named::new(),
        };
        for (name, path) in &self.files {
            let names = Vec::from_iter(declared.iter().map(|input| &input.name));
            ensure!(names.contains(&name), "there is no input {name:?}; the inputs are {names:?}");
            given.retain(|(earlier, _)| earlier != name);
            given.push((name.clone(), read_one(path, name)?));
        }
        if self.inputs.is_none() && self.files.is_empty() {
            let free = declared
                .iter()
                .filter(|input| flags.constants.iter().all(|(name, _)| *name != input.name));
            given = free
                .zip(0..)
                .map(|(input, seed)| make_up(input, seed, flags))
                .collect::<Result<_>>()?;
            let types = given.iter().map(|(name, tensor)| Ok(format!("{name:?} {}", tensor.ty()?)));
            let types = types.collect::<Result<Vec<_>>>()?.join(", ");
            if !given.is_empty() {
                terminal::tell(format_args!(
                    "note: no inputs were given, so seeded ones are used: {types}"
                ));
            }
        }
        Ok(given)
    }
}

/// The only tensor in a file, or else the one called `name`.
pub fn read_one(path: &Path, name: &str) -> Result<Tensor> {
    let mut tensors = Tensor::load_all(path)?;
    let position =
        if tensors.len() == 1 { Some(0) } else { tensors.iter().position(|(own, _)| own == name) };
    let Some(position) = position else {
        let names = Vec::from_iter(tensors.iter().map(|(name, _)| name));
        bail!("{} has no tensor {name:?}; it has {names:?}", path.display());
    };
    Ok(tensors.swap_remove(position).1)
}

/// The tensors that a folder or an archive has for the declared inputs.
pub fn read_all(path: &Path, declared: &[Input]) -> Result<Named> {
    if !path.is_dir() {
        let mut tensors = Tensor::load_all(path)?;
        if let ([(name, _)], [input]) = (&mut tensors[..], declared) {
            name.clone_from(&input.name);
        }
        tensors.retain(|(name, _)| declared.iter().any(|input| input.name == *name));
        return Ok(tensors);
    }
    let mut given = Named::new();
    for (position, input) in declared.iter().enumerate() {
        let stems = [file_stem(&input.name), format!("input_{position}"), "inputs".to_owned()];
        // Tools call inputs `input_1` too. In a test case's layout, that is the second input.
        let order = if path.join("input_0.pb").exists() { [1, 0, 2] } else { [0, 1, 2] };
        if let Some(file) = order.into_iter().find_map(|at| find_file(path, &stems[at])) {
            match file.file_stem().is_some_and(|stem| stem == "inputs") && input.name != "inputs" {
                true => given.extend(
                    read_all(&file, declared)?.into_iter().filter(|(name, _)| *name == input.name),
                ),
                false => given.push((input.name.clone(), read_one(&file, &input.name)?)),
            }
        }
    }
    Ok(given)
}

/// The tensor file in `folder` that is called `stem`, in any format.
pub fn find_file(folder: &Path, stem: &str) -> Option<PathBuf> {
    EXTENSIONS
        .iter()
        .flat_map(|&extension| [extension.to_owned(), extension.to_uppercase()])
        .map(|extension| folder.join(format!("{stem}.{extension}")))
        .find(|path| path.exists())
}

/// A tensor's name as that of a file. What a file system or a shell would read as more than text
/// is written as `%` and two hex digits, so that different names stay different.
pub fn file_stem(name: &str) -> String {
    let mut stem = String::new();
    for (position, letter) in name.char_indices() {
        if letter.is_alphanumeric()
            || letter == '_'
            || (position > 0 && matches!(letter, '.' | '-'))
        {
            stem.push(letter);
        } else {
            stem.extend(letter.to_string().bytes().map(|byte| format!("%{byte:02X}")));
        }
    }
    stem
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
            .rfind(|(name, _)| size.as_symbol().is_some_and(|own| own.name() == name));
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
