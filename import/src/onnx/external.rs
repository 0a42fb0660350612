//! Weights kept in other files, and the rules that keep a model inside its own folder.

use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use tensorkiln_ir::{Bytes, Error, Result, bail, ensure};

use super::proto;
use crate::tensors::failed_download;

/// The files that a model's tensors may name.
pub struct ExternalFiles {
    /// The model's own path, if it came from a file.
    model: Option<PathBuf>,
    /// By location: those that the caller lent, and those mapped so far.
    files: Mutex<HashMap<PathBuf, Bytes>>,
}

impl ExternalFiles {
    pub fn new(model: Option<&Path>) -> Self {
        Self { model: model.map(Path::to_owned), files: Mutex::default() }
    }

    pub fn lend(&mut self, location: &str, bytes: Bytes) {
        let files = self.files.get_mut().unwrap_or_else(PoisonError::into_inner);
        files.insert(normalized(location), bytes);
    }

    /// The `needed` bytes of an external tensor.
    pub fn read(&self, tensor: &proto::Tensor, needed: usize) -> Result<Bytes> {
        let entry = |key: &str| {
            let found = tensor.external_data.iter().find(|entry| entry.key == key);
            found.map(|entry| String::from_utf8_lossy(&entry.value))
        };
        let number = |key: &str| {
            let malformed = |text: &str| Error::new(format!("{text:?} is no {key} in a file"));
            entry(key).map(|text| text.parse::<usize>().map_err(|_| malformed(&text))).transpose()
        };
        let Some(location) = entry("location") else { bail!("the external data has no location") };
        let (start, length) = (number("offset")?.unwrap_or(0), number("length")?.unwrap_or(needed));
        let file = self.file(&location).map_err(|e| e.at(format!("external data {location:?}")))?;
        file.slice(start..start.saturating_add(length)).ok_or_else(|| {
            let cause = failed_download(&file).unwrap_or("the file is truncated");
            Error::new(format!(
                "{length} bytes are needed from offset {start} of {location:?}, which has {}: \
                 {cause}",
                file.len()
            ))
        })
    }

    fn file(&self, location: &str) -> Result<Bytes> {
        let mut files = self.files.lock().unwrap_or_else(PoisonError::into_inner);
        let location = normalized(location);
        if let Some(bytes) = files.get(&location) {
            return Ok(bytes.clone());
        }
        let Some(model) = &self.model else {
            bail!("the model was loaded from memory, so this file must be lent with it");
        };
        let bytes = Bytes::map(&confined(model, &location)?)?;
        // A pointer is long enough to pass for the first few small tensors.
        if let Some(cause) = failed_download(&bytes).filter(|_| !bytes.is_empty()) {
            bail!("{cause}");
        }
        files.insert(location, bytes.clone());
        Ok(bytes)
    }
}

/// A location as a path, whichever system's separators it was written with.
fn normalized(location: &str) -> PathBuf {
    let location = location.replace('\\', "/");
    Path::new(&location).components().filter(|part| *part != Component::CurDir).collect()
}

/// The real path of `location`, if `model` may read it.
fn confined(model: &Path, location: &Path) -> Result<PathBuf> {
    let plain = location.components().all(|part| matches!(part, Component::Normal(_)));
    ensure!(plain, "a location must be relative and free of `..`, to stay in the model's folder");
    let resolve = |path: &Path| {
        let failed = |cause| Error::new(format!("cannot read {}: {cause}", path.display()));
        path.canonicalize().map_err(failed)
    };
    let folder = model.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    let target = resolve(&folder.join(location))?;
    // In a Hugging Face cache, the model and its weights are both links into one other folder.
    let inside =
        target.starts_with(resolve(folder)?) || target.parent() == resolve(model)?.parent();
    ensure!(inside, "it is a link that leads outside the model's folder");
    Ok(target)
}
