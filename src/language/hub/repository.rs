//! The local folder of one repository, and filling it.
//!
//! Files are checked, and then wait in a hidden folder that is named after their commit, so a
//! download that was interrupted goes on only with the same commit. Once all of a model's files
//! are there, they move into place, and a marker says so.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use tensorkiln_import::decoder::{Hyperparameters, read_json, shard_names};
use tensorkiln_ir::{Access, Bytes, bail, ensure};

use super::client::{self, Answer};
use super::{Hub, Progress, is_plain, verify};
use crate::language::check_cancel;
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
    hub: &'a Hub,
    folder: PathBuf,
    name: String,
    progress: &'a mut Progress<'a>,
    /// Known from the first answer on.
    revision: Option<String>,
    /// The files that are waiting.
    fetched: Vec<String>,
}

fn at(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error::new(cause).at(path.display())
}

fn remove(path: &Path) -> Result<()> {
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

impl<'a> Repository<'a> {
    pub(super) fn new(
        hub: &'a Hub,
        folder: PathBuf,
        name: String,
        progress: &'a mut Progress<'a>,
    ) -> Self {
        Self { hub, folder, name, progress, revision: None, fetched: Vec::new() }
    }

    pub(super) fn gguf(&mut self, file: &str) -> Result<()> {
        let mut parts = vec![file.to_owned()];
        if let Some((stem, count)) =
            file.strip_suffix(".gguf").and_then(|it| it.rsplit_once("-00001-of-"))
        {
            let numbers = 2..=count.parse().unwrap_or(0u16);
            parts.extend(numbers.map(|part| format!("{stem}-{part:05}-of-{count}.gguf")));
        }
        self.provide(&format!("{file}{COMPLETE}"), &|_| Some(parts.clone()), &[], &|it| {
            parts.iter().try_for_each(|part| it.require(part))
        })
    }

    pub(super) fn checkpoint(&mut self) -> Result<()> {
        let needed = |folder: &Path| {
            let weights = match folder.join(WEIGHTS).exists() {
                true => vec![WEIGHTS.to_owned()],
                false => shards(folder).ok()?,
            };
            let optional = OPTIONAL_FILES.into_iter().filter(|file| folder.join(file).exists());
            let files = optional.chain([CONFIG, TOKENIZER]).map(str::to_owned).chain(weights);
            folder.join(COMPLETE).exists().then(|| files.collect())
        };
        let optional = [&OPTIONAL_FILES[..], &[WEIGHTS, INDEX]].concat();
        self.provide(COMPLETE, &needed, &optional, &Self::fetch_checkpoint)
    }

    fn fetch_checkpoint(&mut self) -> Result<()> {
        ensure!(
            self.fetch(CONFIG)?,
            "the hub has no config.json for it; to get a GGUF file, add /FILE.gguf to the name"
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

    /// Runs `fetch` and moves its files into place, unless those that are `needed` are there.
    /// No earlier copy of an `optional` file is left beside them.
    fn provide(
        &mut self,
        marker: &str,
        needed: &dyn Fn(&Path) -> Option<Vec<String>>,
        optional: &[&str],
        fetch: &dyn Fn(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let (folder, marker) = (self.folder.clone(), self.folder.join(marker));
        let is_there = || needed(&folder).is_some_and(|files| is_whole(&folder, &files, &marker));
        if is_there() {
            return Ok(());
        }
        ensure!(!self.hub.offline, "it has not been downloaded whole, and HF_HUB_OFFLINE is set");
        fs::create_dir_all(&folder).map_err(at(&folder))?;
        let lock = File::create(folder.join(".lock")).map_err(at(&folder))?;
        // Some file systems have no locks. Two downloads at once may then fail each other.
        let _ = lock.lock();
        if is_there() {
            return Ok(());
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
        Ok(())
    }

    fn revision(&self) -> &str {
        self.revision.as_deref().unwrap_or(BRANCH)
    }

    fn waiting(&self) -> PathBuf {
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

    fn download(&mut self, file: &str) -> Result<bool> {
        if self.revision.is_some() && self.waiting().join(file).exists() {
            return Ok(true);
        }
        let path = format!("{}/resolve/{}/{file}", self.name, self.revision());
        let Some(answer) = client::get(self.hub, &path)? else { return Ok(false) };
        match (&self.revision, answer.commit.as_deref()) {
            (None, commit) => self.pin(commit.unwrap_or(BRANCH))?,
            (Some(pinned), Some(commit)) => {
                ensure!(pinned == commit, "the hub sends commit {commit:?} in place of {pinned:?}");
            }
            (Some(_), None) => {}
        }
        if !self.waiting().join(file).exists() {
            self.save(file, answer)?;
        }
        Ok(true)
    }

    /// Settles the revision, and removes what waits from any other, or from an unknown one.
    fn pin(&mut self, revision: &str) -> Result<()> {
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

    fn save(&mut self, file: &str, answer: Answer) -> Result<()> {
        let (waiting, Answer { body, length, tag, is_framed, .. }) = (self.waiting(), answer);
        let path = waiting.join(file);
        fs::create_dir_all(path.parent().unwrap_or(&waiting)).map_err(at(&waiting))?;
        // The name is always the same, so what a killed process left does not pile up.
        let partial = waiting.join(".partial");
        remove(&partial)?;
        let mut out = File::create_new(&partial).map_err(at(&partial))?;
        let partial = tempfile::TempPath::try_from_path(partial)?;
        let mut body = body.into_reader().take(length.map_or(u64::MAX, |it| it.saturating_add(1)));
        let (mut buffer, mut done) = (vec![0; 1 << 20], 0);
        loop {
            (self.progress)(file, done, length);
            check_cancel()?;
            match body.read(&mut buffer)? {
                0 => break,
                count => {
                    out.write_all(&buffer[..count])?;
                    done += count as u64;
                }
            }
        }
        out.sync_all()?;
        drop(out);
        if let Some(length) = length {
            ensure!(done <= length, "it is longer than the {length} bytes that the hub gives");
            ensure!(done == length, "it ends after {done} of its {length} bytes");
        }
        // The file is this process's own until it gets its name.
        let contents = Bytes::load(&partial, Access::Map)?;
        let is_hashed = tag.map_or(Ok(false), |tag| verify::hash(&contents, &tag))?;
        ensure!(
            is_hashed || is_framed || length.is_some(),
            "the hub gives neither its size nor its hash"
        );
        verify::format(file, &contents, is_hashed)?;
        drop(contents);
        partial.persist(&path).map_err(|cause| at(&path)(cause.error))
    }
}

/// Whether `files` can be used. Those that no marker vouches for are checked, once.
fn is_whole(folder: &Path, files: &[String], marker: &Path) -> bool {
    if marker.metadata().is_ok_and(|marker| marker.len() > 0) {
        return files.iter().all(|file| folder.join(file).exists());
    }
    let is_whole = files.iter().all(|file| {
        let contents = Bytes::load(&folder.join(file), Access::Snapshot);
        contents.is_ok_and(|contents| verify::format(file, &contents, false).is_ok())
    });
    if is_whole {
        let _ = fs::write(marker, BRANCH);
    }
    is_whole
}
