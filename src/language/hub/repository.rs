//! The local folder of one repository, and filling it.
//!
//! Files are checked, and then wait in a hidden folder that is named after their commit, so a
//! download that was interrupted goes on only with the same commit. Once all of a model's files
//! are there, they move into place, and a marker says so.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use tensorkiln_import::decoder::{Hyperparameters, read_json, shard_names};
use tensorkiln_import::onnx;
use tensorkiln_ir::{Bytes, FileAccess, bail, ensure};

use super::{Hub, Progress, is_plain, verify};
use crate::language::folder_vocabulary::{OPTIONAL_FILES, TOKENIZER};
use crate::{Error, Result};

const CONFIG: &str = "config.json";
const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
/// The marker of a checkpoint, and the end of the name of a GGUF file's. It holds the revision.
/// Release 0.1.0 checked nothing, and left it empty or, for GGUF, wrote none.
const COMPLETE: &str = ".complete";
/// Starts the name of a folder where files wait.
const WAITING: &str = ".waiting-";
/// The revision that is asked for first, and throughout if the hub names no commit.
const BRANCH: &str = "main";

pub(super) struct Repository<'a> {
    pub(super) hub: &'a Hub,
    folder: PathBuf,
    pub(super) name: String,
    pub(super) progress: &'a mut Progress<'a>,
    /// Known from the first answer on.
    pub(super) revision: Option<String>,
    /// The files that are waiting.
    fetched: Vec<String>,
}

pub(super) fn at(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error::from(cause).at(path.display())
}

pub(super) fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(cause) if cause.kind() != ErrorKind::NotFound => Err(at(path)(cause)),
        _ => Ok(()),
    }
}

/// The files that the index in `folder` lists.
fn shards(folder: &Path) -> Result<Vec<String>> {
    let index = read_json(&folder.join(INDEX))?;
    let names = shard_names(&index).map_err(|error| error.at(INDEX))?;
    if let Some(name) = names.iter().find(|name| !is_plain(name)) {
        bail!("{INDEX} lists the unusual file name {name:?}");
    }
    Ok(names.into_iter().map(str::to_owned).collect())
}

/// The files of the checkpoint in `folder`.
fn checkpoint_files(folder: &Path) -> Option<Vec<String>> {
    let weights = match folder.join(WEIGHTS).exists() {
        true => vec![WEIGHTS.to_owned()],
        false => shards(folder).ok()?,
    };
    let optional = OPTIONAL_FILES.into_iter().filter(|file| folder.join(file).exists());
    Some(optional.chain([CONFIG, TOKENIZER]).map(str::to_owned).chain(weights).collect())
}

/// The files that go with `file`: an ONNX model's external data, or a GGUF file's other parts.
fn companions(folder: &Path, file: &str) -> Result<Vec<String>> {
    let Some(stem) = file.strip_suffix(".gguf") else {
        // Only the names in it are read, so it is not worth a copy.
        let (path, access) = (folder.join(file), FileAccess::Map);
        let paths =
            onnx::Model::from_file(Bytes::load(&path, access)?, &path, access)?.external_paths();
        let names = paths.iter().map(|path| {
            let parts = path.strip_prefix(folder).unwrap_or(path).iter();
            let parts = Vec::from_iter(parts.map(|part| part.to_string_lossy()));
            let name = parts.join("/");
            ensure!(parts.iter().all(|it| is_plain(it)), "{file} names the unusual file {name:?}");
            Ok(name)
        });
        return names.collect();
    };
    let (stem, count) = stem.rsplit_once("-00001-of-").unwrap_or_default();
    let numbers = 2..=count.parse().unwrap_or(0u16);
    Ok(numbers.map(|part| format!("{stem}-{part:05}-of-{count}.gguf")).collect())
}

impl<'a> Repository<'a> {
    pub(super) fn new(
        hub: &'a Hub,
        folder: PathBuf,
        name: String,
        progress: &'a mut Progress<'a>,
    ) -> Self {
        Self { hub, folder, name, progress, revision: None, fetched: Vec::new() }
    }

    /// The folder that holds the checkpoint, or else the GGUF or ONNX `file`.
    pub(super) fn get(&mut self, file: Option<&str>) -> Result<PathBuf> {
        let Some(file) = file else {
            let optional = [&OPTIONAL_FILES[..], &[WEIGHTS, INDEX]].concat();
            return self.provide(COMPLETE, &checkpoint_files, &optional, &Self::fetch_checkpoint);
        };
        let needed =
            |folder: &Path| Some([vec![file.to_owned()], companions(folder, file).ok()?].concat());
        self.provide(&format!("{file}{COMPLETE}"), &needed, &[], &|it| {
            it.require(file)?;
            companions(&it.waiting(), file)?.iter().try_for_each(|other| it.require(other))
        })
    }

    /// The snapshot of `main` in the cache that Hugging Face's own tools fill.
    fn shared_snapshot(&self) -> Option<PathBuf> {
        let name = format!("models--{}", self.name.replace('/', "--"));
        let repository = self.hub.shared_cache.as_ref()?.join(name);
        let commit = fs::read_to_string(repository.join("refs").join(BRANCH)).ok()?;
        is_plain(commit.trim()).then(|| repository.join("snapshots").join(commit.trim()))
    }

    fn fetch_checkpoint(&mut self) -> Result<()> {
        ensure!(
            self.fetch(CONFIG)?,
            "the hub has no config.json for it; to get one file, add /FILE.gguf or /FILE.onnx to the name"
        );
        // Before the weights, so that an unsupported model costs no long download.
        Hyperparameters::from_config(&read_json(&self.waiting().join(CONFIG))?)?;
        self.require(TOKENIZER)?;
        OPTIONAL_FILES.iter().try_for_each(|file| self.fetch(file).map(drop))?;
        if !self.fetch(WEIGHTS)? {
            ensure!(self.fetch(INDEX)?, "the hub has no safetensors weights for it");
            shards(&self.waiting())?.iter().try_for_each(|shard| self.require(shard))?;
        }
        Ok(())
    }

    /// Runs `fetch` and moves its files into place, unless those that are `needed` are there or in
    /// the shared cache, and gives their folder.
    /// No earlier copy of an `optional` file is left beside them.
    fn provide(
        &mut self,
        marker: &str,
        needed: &dyn Fn(&Path) -> Option<Vec<String>>,
        optional: &[&str],
        fetch: &dyn Fn(&mut Self) -> Result<()>,
    ) -> Result<PathBuf> {
        let needs_marker = marker == COMPLETE;
        let (folder, marker) = (self.folder.clone(), self.folder.join(marker));
        let is_there = || {
            (marker.exists() || !needs_marker)
                && needed(&folder).is_some_and(|files| is_whole(&folder, &files, &marker))
        };
        if is_there() {
            return Ok(folder);
        }
        let has_all = |snapshot: &PathBuf| {
            needed(snapshot).is_some_and(|files| files.iter().all(|it| snapshot.join(it).exists()))
        };
        if let Some(snapshot) = self.shared_snapshot().filter(has_all) {
            return Ok(snapshot);
        }
        ensure!(!self.hub.offline, "it has not been downloaded whole, and HF_HUB_OFFLINE is set");
        fs::create_dir_all(&folder).map_err(at(&folder))?;
        let lock = File::create(folder.join(".lock")).map_err(at(&folder))?;
        // Some file systems have no locks. Two downloads at once may then fail each other.
        let _ = lock.lock();
        if is_there() {
            return Ok(folder);
        }
        fetch(self)?;
        remove(&marker)?;
        let earlier = optional.iter().copied().chain(self.fetched.iter().map(String::as_str));
        earlier.into_iter().try_for_each(|file| remove(&folder.join(file)))?;
        for file in &self.fetched {
            let path = folder.join(file);
            fs::create_dir_all(path.parent().unwrap_or(&folder)).map_err(at(&path))?;
            fs::rename(self.waiting().join(file), &path).map_err(at(&path))?;
        }
        fs::write(&marker, self.revision()).map_err(at(&marker))?;
        let _ = fs::remove_dir_all(self.waiting());
        Ok(folder)
    }

    pub(super) fn revision(&self) -> &str {
        self.revision.as_deref().unwrap_or(BRANCH)
    }

    /// Whether the files are known to stay as they are, so that a start of one can be kept.
    pub(super) fn is_pinned(&self) -> bool {
        self.revision() != BRANCH
    }

    pub(super) fn waiting(&self) -> PathBuf {
        self.folder.join(format!("{WAITING}{}", self.revision()))
    }

    fn require(&mut self, file: &str) -> Result<()> {
        ensure!(self.fetch(file)?, "the hub has no {file} for it");
        Ok(())
    }

    /// Whether the file exists. If so, it is now waiting.
    fn fetch(&mut self, file: &str) -> Result<bool> {
        let exists =
            self.download(file).map_err(|it| it.at(format_args!("cannot download {file}")))?;
        if exists && !self.fetched.iter().any(|other| other == file) {
            self.fetched.push(file.to_owned());
        }
        Ok(exists)
    }

    /// Settles the revision, and removes what waits from any other, or from an unknown one.
    pub(super) fn pin(&mut self, commit: Option<&str>) -> Result<()> {
        let revision = commit.unwrap_or(BRANCH);
        ensure!(is_plain(revision), "the hub names the unusual commit {revision:?}");
        self.revision = Some(revision.to_owned());
        for entry in self.folder.read_dir().map_err(at(&self.folder))?.flatten() {
            let is_waiting = entry.file_name().as_encoded_bytes().starts_with(WAITING.as_bytes());
            if is_waiting && (revision == BRANCH || entry.path() != self.waiting()) {
                fs::remove_dir_all(entry.path()).map_err(at(&entry.path()))?;
            }
        }
        Ok(())
    }
}

/// Whether `files` can be used. Those that no marker vouches for are checked, once.
fn is_whole(folder: &Path, files: &[String], marker: &Path) -> bool {
    if marker.metadata().is_ok_and(|marker| marker.len() > 0) {
        return files.iter().all(|file| folder.join(file).exists());
    }
    let is_whole = files.iter().all(|file| {
        let contents = Bytes::load(&folder.join(file), FileAccess::Snapshot);
        contents.is_ok_and(|contents| verify::format(file, &contents, false).is_ok())
    });
    if is_whole {
        let _ = fs::write(marker, BRANCH);
    }
    is_whole
}
