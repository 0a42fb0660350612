//! Files of tensors: NumPy's `.npy` and `.npz`, safetensors, and ONNX's `.pb`.
//!
//! Wherever a file already stores row-major, little-endian elements, its arrays are ranges of the
//! loaded file.

pub mod npy;
pub mod pb;
pub mod safetensors;

use std::path::Path;

use tensorkiln_ir::{Array, Bytes, Error, FileAccess, Result, bail};

/// A file's extension in lower case, since some systems write it in capitals.
pub fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// A tensor of a file, with the name stored for it, which is empty if there is none. In an archive,
/// one that cannot be read, such as an array of records, is an error only to those who use it.
pub type Entry<T = Array> = (String, Result<T>);

/// What a tensor holds.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Contents {
    Numbers(Array),
    /// In row-major order.
    Texts {
        shape: Vec<usize>,
        texts: Vec<String>,
    },
}

impl Contents {
    /// Its array, unless it is text.
    pub fn numbers(self) -> Result<Array> {
        let Self::Numbers(array) = self else {
            bail!(Unsupported, "the tensor holds strings, where numbers are needed");
        };
        Ok(array)
    }
}

/// The tensors of a file. Its extension tells its format.
pub fn read(path: &Path, access: FileAccess) -> Result<Vec<Entry>> {
    let numbers = |contents: Contents| contents.numbers().map_err(|error| error.at(path.display()));
    let entries = read_contents(path, access)?.into_iter();
    Ok(entries.map(|(name, contents)| (name, contents.and_then(numbers))).collect())
}

/// As [`read`], with those that hold text.
pub fn read_contents(path: &Path, access: FileAccess) -> Result<Vec<Entry<Contents>>> {
    let format = extension(path);
    // An archive's arrays are copied out of it.
    let bytes = Bytes::load(path, if format == "npz" { FileAccess::Read } else { access })?;
    let entries = || match format.as_str() {
        "npy" => Ok(vec![(String::new(), Ok(npy::read(&bytes)?))]),
        "npz" => npy::read_archive(&bytes),
        "pb" => pb::read(&bytes).map(|(name, contents)| vec![(name, Ok(contents))]),
        "safetensors" => {
            let entries = safetensors::read(&bytes)?.into_iter();
            Ok(entries.map(|(name, array)| (name, array.map(Contents::Numbers))).collect())
        }
        _ => bail!("a tensor file must end in .npy, .npz, .pb or .safetensors"),
    };
    let in_file = |error: Error| error.at(path.display());
    let entries = entries().map_err(in_file)?.into_iter();
    Ok(entries.map(|(name, contents)| (name, contents.map_err(in_file))).collect())
}
