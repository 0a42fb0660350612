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
/// one that cannot be read, such as an array of text, is an error only to those who use it.
pub type Entry = (String, Result<Array>);

/// The tensors of a file. Its extension tells its format.
pub fn read(path: &Path, access: FileAccess) -> Result<Vec<Entry>> {
    let format = extension(path);
    // An archive's arrays are copied out of it.
    let bytes = Bytes::load(path, if format == "npz" { FileAccess::Read } else { access })?;
    let entries = || match format.as_str() {
        "npy" => Ok(vec![(String::new(), Ok(npy::read(&bytes)?))]),
        "npz" => npy::read_archive(&bytes),
        "pb" => pb::read(&bytes).map(|(name, array)| vec![(name, Ok(array))]),
        "safetensors" => safetensors::read(&bytes),
        _ => bail!("a tensor file must end in .npy, .npz, .pb or .safetensors"),
    };
    let in_file = |error: Error| error.at(path.display());
    let entries = entries().map_err(in_file)?.into_iter();
    Ok(entries.map(|(name, array)| (name, array.map_err(in_file))).collect())
}
