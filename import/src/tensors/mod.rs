//! Files of tensors: NumPy's `.npy` and `.npz`, safetensors, and ONNX's `.pb`.
//!
//! Wherever a file already stores row-major, little-endian elements, its arrays are ranges of the
//! mapped file, not copies.

pub mod npy;
pub mod pb;
pub mod safetensors;

use std::path::Path;

use tensorkiln_ir::{Array, Bytes, Result, bail};

/// A file's extension in lower case, since some systems write it in capitals.
pub fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// The tensors of a file, each with the name stored for it, which is empty if there is none.
/// The file's extension tells its format.
pub fn read(path: &Path) -> Result<Vec<(String, Array)>> {
    let bytes = Bytes::map(path)?;
    let tensors = || match extension(path).as_str() {
        "npy" => Ok(vec![(String::new(), npy::read(&bytes)?)]),
        "npz" => npy::read_archive(&bytes),
        "pb" => Ok(vec![pb::read(&bytes)?]),
        "safetensors" => safetensors::read(&bytes),
        _ => bail!("a tensor file must end in .npy, .npz, .pb or .safetensors"),
    };
    tensors().map_err(|error| error.at(path.display()))
}

/// What `bytes` are, if they are one of the things that get saved in place of a download.
pub fn failed_download(bytes: &[u8]) -> Option<&'static str> {
    let text = bytes.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(bytes).trim_ascii_start();
    let starts = |prefix: &[u8]| {
        text.get(..prefix.len()).is_some_and(|start| start.eq_ignore_ascii_case(prefix))
    };
    if bytes.is_empty() {
        Some("the file is empty")
    } else if starts(b"version https://git-lfs") {
        Some("the file is a Git LFS pointer; `git lfs pull` fetches its contents")
    } else if starts(b"<!doctype") || starts(b"<html") || starts(b"<?xml") {
        Some("the file is a web page (HTML), as a failed download leaves")
    } else {
        None
    }
}
