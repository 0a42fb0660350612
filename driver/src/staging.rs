//! Writing files whole or not at all.
//!
//! They are written into a hidden folder next to their places, and renamed once all are on disk. A
//! writer holds a lock in its hidden folder, so the next one can tell, and removes, what a killed
//! writer left.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use tensorkiln_ir::{Error, Result, ensure};

/// Starts the name of a hidden folder.
const PREFIX: &str = ".tensorkiln-partial-";
const LOCK: &str = "lock";

/// Files that get their names together. Dropping it before [`Staging::commit`] removes them.
#[derive(Debug, Default)]
pub struct Staging {
    /// The real paths of files that must not be replaced.
    sources: HashSet<PathBuf>,
    /// By the folder that each is in.
    hidden: HashMap<PathBuf, HiddenFolder>,
    /// Where each file is, and where it goes.
    files: Vec<(PathBuf, PathBuf)>,
}

fn cannot_write(path: &Path, cause: impl Into<Error>) -> Error {
    cause.into().at(format_args!("cannot write {}", path.display()))
}

impl Staging {
    /// A staging that refuses to replace any of `sources`, by whatever path it is reached.
    pub fn protecting(sources: &[PathBuf]) -> Self {
        let sources = sources.iter().filter_map(|path| path.canonicalize().ok()).collect();
        Self { sources, ..Self::default() }
    }

    /// The real path that writing to `path` would replace, unless that is refused.
    pub fn target(&self, path: &Path) -> Result<PathBuf> {
        let check = || {
            let Ok(target) = path.canonicalize() else {
                let target = std::path::absolute(path)?;
                ensure!(
                    target.parent().is_some_and(Path::is_dir),
                    NotFound,
                    "its folder does not exist"
                );
                return Ok(target);
            };
            let earlier = target.metadata()?;
            ensure!(!earlier.is_dir(), Io, "it is a folder");
            ensure!(earlier.is_file(), Io, "it is not a file");
            ensure!(!self.sources.contains(&target), "it is one of this command's own inputs");
            // A rename asks only for the right to write the folder.
            let is_denied = || {
                let opened = File::options().write(true).open(&target);
                opened.is_err_and(|cause| cause.kind() == ErrorKind::PermissionDenied)
            };
            ensure!(!earlier.permissions().readonly() && !is_denied(), Io, "it is read-only");
            Ok(target)
        };
        check().map_err(|cause: Error| cannot_write(path, cause))
    }

    /// Writes what is to become `path`. A symbolic link is followed.
    pub fn add(
        &mut self,
        path: &Path,
        write: impl FnOnce(&mut dyn Write) -> Result<()>,
    ) -> Result<()> {
        let target = self.target(path)?;
        let is_taken = path.is_symlink() && self.files.iter().any(|(_, other)| *other == target);
        ensure!(!is_taken, "cannot write {}: it is a link to another output", path.display());
        let failed = |cause: io::Error| cannot_write(path, cause);
        let folder = target.parent().unwrap_or(&target);
        if !self.hidden.contains_key(folder) {
            self.hidden.insert(folder.to_owned(), HiddenFolder::new(folder).map_err(failed)?);
        }
        let partial = self.hidden[folder].folder.path().join(self.files.len().to_string());
        let file = File::create(&partial).map_err(failed)?;
        if let Ok(earlier) = target.metadata() {
            file.set_permissions(earlier.permissions()).map_err(failed)?;
        }
        let mut out = BufWriter::new(&file);
        write(&mut out).map_err(|cause| cannot_write(path, cause))?;
        out.flush().and_then(|()| file.sync_all()).map_err(failed)?;
        self.files.push((partial, target));
        Ok(())
    }

    /// Gives the files their names, in the place of any earlier ones.
    ///
    /// If this is interrupted, some may be missing, but old and new ones never lie side by side.
    pub fn commit(self) -> Result<()> {
        for file @ (_, target) in self.files.iter().skip(1) {
            match or_after_moving_aside(file, || fs::remove_file(target)) {
                Err(cause) if cause.kind() != ErrorKind::NotFound => {
                    return Err(cannot_write(target, cause));
                }
                _ => {}
            }
        }
        self.files.iter().try_for_each(|file @ (partial, target)| {
            or_after_moving_aside(file, || fs::rename(partial, target))
                .map_err(|cause| cannot_write(target, cause))
        })
    }
}

#[derive(Debug)]
struct HiddenFolder {
    /// First, since some file systems cannot remove a folder that holds an open file.
    _lock: File,
    folder: TempDir,
}

impl HiddenFolder {
    fn new(parent: &Path) -> io::Result<Self> {
        remove_abandoned(parent);
        // Until it is locked, another writer may take it for abandoned.
        loop {
            let folder = tempfile::Builder::new().prefix(PREFIX).tempdir_in(parent)?;
            let path = folder.path().join(LOCK);
            let lock = match File::create(&path) {
                Err(cause) if cause.kind() == ErrorKind::NotFound => continue,
                created => created?,
            };
            // Where there are no locks, nothing is taken for abandoned either.
            let _ = lock.lock();
            if path.exists() {
                return Ok(Self { _lock: lock, folder });
            }
        }
    }
}

fn remove_abandoned(parent: &Path) {
    for entry in parent.read_dir().into_iter().flatten().flatten() {
        let is_ours = entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes());
        if is_ours && entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            let _ = match File::options().read(true).write(true).open(entry.path().join(LOCK)) {
                Ok(lock) if lock.try_lock().is_ok() => remove_locked(&entry.path(), lock),
                Ok(_) => continue,
                Err(_) => fs::remove_dir(entry.path()),
            };
        }
    }
}

/// Windows may keep a folder for as long as a file in it is open, so this tries again without the lock.
fn remove_locked(folder: &Path, lock: File) -> io::Result<()> {
    fs::remove_dir_all(folder).or_else(|_| {
        drop(lock);
        fs::remove_dir_all(folder)
    })
}

/// Windows cannot remove or replace a file that is mapped, but can move it. So there it goes into
/// the hidden folder of `partial`, which a later writer removes if this one cannot.
fn or_after_moving_aside(
    (partial, target): &(PathBuf, PathBuf),
    change: impl Fn() -> io::Result<()>,
) -> io::Result<()> {
    match change() {
        Err(cause) if cfg!(windows) && cause.kind() != ErrorKind::NotFound => {
            let aside = partial.with_extension("old");
            fs::rename(target, &aside).map_err(|_| cause)?;
            // If the change fails again for any other reason, the earlier file must not be lost.
            change().inspect_err(|cause| {
                if cause.kind() != ErrorKind::NotFound {
                    let _ = fs::rename(&aside, target);
                }
            })
        }
        outcome => outcome,
    }
}
