//! Weights kept in other files, and the rules that keep a model inside its own folder.

use std::borrow::Cow;
use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use tensorkiln_ir::{Bytes, Error, FileAccess, FileVersion, Result, bail, ensure};

use super::proto;
use crate::download::failed_download;

/// The files that a model's tensors may name.
pub struct ExternalFiles {
    /// The model's own path, if it came from a file.
    model: Option<PathBuf>,
    access: FileAccess,
    /// By location: those that the caller lent, and those loaded so far.
    files: Mutex<HashMap<PathBuf, Bytes>>,
    /// By location, the files as they were when the model was opened. They are loaded later, and
    /// another export's weights must not be taken for this one's.
    versions: HashMap<PathBuf, FileVersion>,
}

impl ExternalFiles {
    /// `weights` are those that are known to belong to the model.
    pub fn new(model: Option<&Path>, access: FileAccess, weights: &[proto::Tensor]) -> Self {
        let mut versions = HashMap::new();
        let locations = weights.iter().filter_map(|tensor| entry(tensor, "location"));
        for location in locations.map(|location| normalized(&location)).filter(|it| is_plain(it)) {
            if let Some(model) = model {
                let version =
                    |location: &PathBuf| FileVersion::of(&folder_of(model).join(location));
                versions.entry(location).or_insert_with_key(version);
            }
        }
        Self { model: model.map(Path::to_owned), access, files: Mutex::default(), versions }
    }

    /// The paths of the files that the model is known to use.
    pub fn paths(&self) -> Vec<PathBuf> {
        let Some(model) = &self.model else { return Vec::new() };
        let files = self.files.lock().unwrap_or_else(PoisonError::into_inner);
        files.keys().chain(self.versions.keys()).map(|it| folder_of(model).join(it)).collect()
    }

    pub fn supply(&mut self, location: &str, bytes: Bytes) {
        let files = self.files.get_mut().unwrap_or_else(PoisonError::into_inner);
        files.insert(normalized(location), bytes);
    }

    /// The `needed` bytes of an external tensor.
    pub fn read(&self, tensor: &proto::Tensor, needed: usize) -> Result<Bytes> {
        let entry = |key| entry(tensor, key);
        let number = |key| {
            let malformed = |text: &str| Error::new(format!("{text:?} is no {key} in a file"));
            entry(key).map(|text| text.parse::<usize>().map_err(|_| malformed(&text))).transpose()
        };
        let Some(location) = entry("location") else { bail!("the external data has no location") };
        let start = number("offset")?.unwrap_or(0);
        // Some exporters write a length of 0, which ONNX Runtime takes as none.
        let length = number("length")?.filter(|&length| length > 0).unwrap_or(needed);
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
        let path = confined(model, &location)?;
        let bytes = Bytes::load(&path, self.access)?;
        self.versions.get(&location).map_or(Ok(()), |version| version.check(&path))?;
        // A pointer is long enough to pass for the first few small tensors.
        if let Some(cause) = failed_download(&bytes).filter(|_| !bytes.is_empty()) {
            bail!("{cause}");
        }
        files.insert(location, bytes.clone());
        Ok(bytes)
    }
}

fn entry<'a>(tensor: &'a proto::Tensor, key: &str) -> Option<Cow<'a, str>> {
    let found = tensor.external_data.iter().find(|entry| entry.key == key);
    found.map(|entry| String::from_utf8_lossy(&entry.value))
}

/// A location as a path, whichever system's separators it was written with.
fn normalized(location: &str) -> PathBuf {
    let location = location.replace('\\', "/");
    Path::new(&location).components().filter(|part| *part != Component::CurDir).collect()
}

fn is_plain(location: &Path) -> bool {
    location.components().all(|part| matches!(part, Component::Normal(_)))
}

fn folder_of(model: &Path) -> &Path {
    model.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."))
}

/// The real path of `location`, if `model` may read it.
fn confined(model: &Path, location: &Path) -> Result<PathBuf> {
    ensure!(
        is_plain(location),
        "a location must be relative and free of `..`, to stay in the model's folder"
    );
    let resolve = |path: &Path| {
        let failed = |cause| Error::from(cause).at(format_args!("cannot read {}", path.display()));
        path.canonicalize().map_err(failed)
    };
    let target = resolve(&folder_of(model).join(location))?;
    let (folder, model) = (resolve(folder_of(model))?, resolve(model)?);
    let inside = target.starts_with(&folder)
        || target.parent() == model.parent()
        || in_one_hub_cache(&folder, &model, &target);
    ensure!(inside, "it is a link that leads outside the model's folder");
    Ok(target)
}

/// Whether `target` is a blob of the Hugging Face cache that holds the model. All paths are real.
///
/// A file in `CACHE/REPOSITORY/snapshots/COMMIT` is a link to `CACHE/REPOSITORY/blobs/HASH`, which
/// may in turn be a link to `CACHE/blobs/XX/HASH`, in the store that all repositories share.
fn in_one_hub_cache(folder: &Path, model: &Path, target: &Path) -> bool {
    let store = |file: &'_ Path| {
        let prefix = file.parent()?.file_name()?.to_str()?;
        let is_prefix = prefix.len() == 2 && prefix.bytes().all(|digit| digit.is_ascii_hexdigit());
        Some(file.parent()?.parent()?.to_owned()).filter(|it| is_prefix && it.ends_with("blobs"))
    };
    let snapshots = folder.ancestors().skip(1).filter(|it| it.ends_with("snapshots"));
    let own_blobs = model.parent().filter(|it| it.ends_with("blobs"));
    let mut repositories = snapshots.chain(own_blobs).filter_map(Path::parent);
    let shared = store(target);
    (shared.is_some() && shared == store(model))
        || repositories.any(|repository| {
            target.parent() == Some(&repository.join("blobs"))
                || shared == Some(repository.with_file_name("blobs"))
        })
}
