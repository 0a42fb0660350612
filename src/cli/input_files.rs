//! Which file, or which entry of an archive, feeds which input of a model.

use std::path::{Path, PathBuf};

use crate::{Error, Result, Tensor};
use tensorkiln_import::tensors::extension;
use tensorkiln_ir::{bail, ensure};

use crate::cli::inputs::Named;
use crate::cli::model::Model;
use crate::cli::terminal::tell;
use crate::cli::text::{TextPorts, read_file};

const EXTENSIONS: [&str; 4] = ["pb", "npy", "npz", "safetensors"];

/// Tensors for inputs, and the files that they came from.
#[derive(Default)]
pub struct Given {
    pub tensors: Named,
    pub files: Vec<PathBuf>,
}

/// What is in a folder, in the order of the names.
pub fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let list =
        || folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>();
    let mut paths =
        list().map_err(|cause| Error::new(format!("cannot read {}: {cause}", folder.display())))?;
    paths.sort();
    Ok(paths)
}

/// The tensor files of a folder, each with its name less the extension.
pub fn tensor_files(folder: &Path) -> Result<Vec<(String, PathBuf)>> {
    let files = entries(folder)?.into_iter().filter(|path| EXTENSIONS.contains(&&*extension(path)));
    let stem = |path: &Path| path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
    Ok(files.map(|path| (stem(&path), path)).collect())
}

/// The `K` of a name such as `input_K`.
pub fn position(stem: &str, prefix: &str) -> Option<usize> {
    let digits = stem.strip_prefix(prefix)?;
    digits.parse().ok().filter(|number: &usize| number.to_string() == digits)
}

/// The only tensor in a file, or else the one called `name`.
pub fn read_one(path: &Path, name: &str, text: &TextPorts) -> Result<Tensor> {
    read_among(path, name, &[], text)
}

/// As [`read_one`], for a file that was chosen by its place. The name that it stores must not be
/// that of another of `names`.
pub fn read_among(path: &Path, name: &str, names: &[&str], text: &TextPorts) -> Result<Tensor> {
    let mut tensors = read_file(path)?;
    let position =
        if tensors.len() == 1 { Some(0) } else { tensors.iter().position(|(own, _)| own == name) };
    let Some(position) = position else {
        let names = Vec::from_iter(tensors.iter().map(|(name, _)| name));
        bail!("{} has no tensor {name:?}; it has {names:?}", path.display());
    };
    let (stored, contents) = tensors.swap_remove(position);
    ensure!(
        stored == name || stored.is_empty() || !names.contains(&&*stored),
        "{} stands for {name:?}, but the tensor in it is called {stored:?}",
        path.display()
    );
    text.tensor(name, contents?)
}

/// The tensors that a folder or an archive has for the model's inputs. The rest get a note.
pub fn read_all(path: &Path, model: &Model) -> Result<Given> {
    let names =
        Vec::from_iter(model.declared.iter().chain(&model.defaults).map(|input| &*input.name));
    // Only the inputs that have no default are counted.
    let required = &names[..model.declared.len()];
    if !path.is_dir() {
        return Ok(Given {
            tensors: read_archive(path, &names, required, &model.text)?,
            files: vec![path.to_owned()],
        });
    }
    let (files, stems) =
        (tensor_files(path)?, Vec::from_iter(names.iter().map(|it| file_stem(it))));
    let numbered = |stem: &str| position(stem, "input_").filter(|&at| at < required.len());
    let named = |stem: &str| {
        let by_name = || names.iter().position(|name| *name == stem);
        stems.iter().position(|own| own == stem).or_else(by_name)
    };
    // Keras calls its first input `input_1`. Such files count inputs if the folder is a test case,
    // or if one of them can only be meant so. All are read the same way.
    let counts = files.iter().any(|(stem, file)| {
        file.ends_with("input_0.pb") || (numbered(stem).is_some() && named(stem).is_none())
    });
    let mut given = Given::default();
    let mut origins: Vec<&Path> = Vec::new();
    for (stem, file) in &files {
        let tensors = match numbered(stem).filter(|_| counts).or_else(|| named(stem)) {
            Some(at) => {
                vec![(names[at].to_owned(), read_among(file, names[at], &names, &model.text)?)]
            }
            None if stem == "inputs" => read_archive(file, &names, required, &model.text)?,
            // A further numbered file may say which default it overrides.
            None if position(stem, "input_").is_some() && !model.defaults.is_empty() => {
                read_archive(file, &names, &[], &model.text)?
            }
            None => {
                if position(stem, "output_").is_none() && stem != "outputs" {
                    note_unused(file.display(), &names);
                }
                continue;
            }
        };
        for (name, tensor) in tensors {
            if let Some(earlier) = given.tensors.iter().position(|(own, _)| *own == name) {
                let (one, other) = (origins[earlier].display(), file.display());
                bail!("input {name:?} is given by both {one} and {other}");
            }
            given.tensors.push((name, tensor));
            origins.push(file);
        }
        given.files.push(file.clone());
    }
    let place = |name: &str| names.iter().position(|own| *own == name);
    given.tensors.sort_by_cached_key(|(name, _)| place(name));
    Ok(given)
}

fn read_archive(path: &Path, names: &[&str], required: &[&str], text: &TextPorts) -> Result<Named> {
    let mut tensors = read_file(path)?;
    if let ([(name, _)], [only]) = (&mut tensors[..], required)
        && !names.contains(&&**name)
    {
        // NumPy calls an array that was saved with no name `arr_0`.
        if !["", "arr_0"].contains(&&**name) {
            tell(format_args!("note: {name:?} in {} is taken for input {only:?}", path.display()));
        }
        *name = (*only).to_owned();
    }
    let (used, unused): (Vec<_>, Vec<_>) =
        tensors.into_iter().partition(|(name, _)| names.contains(&&**name));
    for (name, _) in unused {
        note_unused(format_args!("{name:?} in {}", path.display()), names);
    }
    used.into_iter()
        .map(|(name, contents)| text.tensor(&name, contents?).map(|tensor| (name, tensor)))
        .collect()
}

fn note_unused(what: impl std::fmt::Display, names: &[&str]) {
    tell(format_args!("note: {what} is not used; the inputs are {names:?}"));
}

/// A tensor's name as that of a file. What a file system or a shell would read as more than text
/// is written as `%` and two hex digits, so that different names stay different.
pub fn file_stem(name: &str) -> String {
    let mut stem = String::new();
    for (position, letter) in name.char_indices() {
        let is_plain = letter.is_alphanumeric() || letter == '_';
        let is_kept = if position == 0 {
            is_plain && !is_device(name)
        } else {
            is_plain || matches!(letter, '.' | '-')
        };
        if is_kept {
            stem.push(letter);
        } else {
            stem.extend(letter.to_string().bytes().map(|byte| format!("%{byte:02X}")));
        }
    }
    stem
}

/// Whether Windows takes a file of this name, with any extension, for a device. Such a name is
/// escaped on every system, so that a folder of outputs can be copied anywhere.
fn is_device(name: &str) -> bool {
    let base = name.split('.').next().unwrap_or_default().to_ascii_lowercase();
    let port = base.strip_prefix("com").or_else(|| base.strip_prefix("lpt"));
    let is_port = |number: &str| number.chars().count() == 1 && "0123456789¹²³".contains(number);
    ["con", "prn", "aux", "nul"].contains(&&*base) || port.is_some_and(is_port)
}

#[test]
fn no_file_gets_the_name_of_a_device() {
    let escaped = [("aux", "%61ux"), ("NUL.x", "%4EUL.x"), ("Com1", "%43om1"), ("lpt²", "%6Cpt²")];
    escaped.iter().for_each(|(name, stem)| assert_eq!(file_stem(name), *stem));
    ["auxiliary", "com", "com10", "x.aux"]
        .iter()
        .for_each(|name| assert_eq!(file_stem(name), *name));
}
