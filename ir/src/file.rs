//! Files as [`Bytes`] that stay the same whatever later happens to the file.
//!
//! A mapped file changes with its original, and reading past a new end is a crash. A copy in memory
//! is safe, but would stay as long as the packed weights do, since a later compilation may need
//! it. So a large file is copied to a *snapshot*: a file with no name, which nobody else can reach.
//! That is mapped, and its pages can be given back.

#![allow(unsafe_code)]

use std::fs::{File, Metadata};
use std::io::{self, Read, Seek};
use std::path::Path;
use std::time::SystemTime;

use memmap2::{Mmap, MmapMut};

use crate::{Bytes, Error, Result, ensure};

/// A file up to this size is read into memory, where a second copy costs little.
const SMALL_FILE_BYTES: u64 = 1 << 20;

/// How a file's contents are held.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum FileAccess {
    /// As a private copy, whose pages [`Bytes::release_pages`] can give back if it is large.
    #[default]
    Snapshot,
    /// As a private copy in memory, for contents that are used as they are or soon dropped.
    Read,
    /// As a map of the file itself. The user has promised not to change it while it is in use.
    Map,
}

/// What a file was like at one moment, to tell whether it has been written since.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FileVersion(Option<(u64, Option<SystemTime>)>);

impl FileVersion {
    /// The version of the file at `path`, which need not exist.
    pub fn of(path: &Path) -> Self {
        Self::from_metadata(path.metadata())
    }

    fn from_metadata(metadata: io::Result<Metadata>) -> Self {
        Self(metadata.ok().map(|metadata| (metadata.len(), metadata.modified().ok())))
    }

    /// Fails unless `path` still has this version.
    pub fn check(&self, path: &Path) -> Result<()> {
        self.check_against(&Self::of(path), path)
    }

    fn check_against(&self, now: &Self, path: &Path) -> Result<()> {
        ensure!(self == now, Io, "{} changed while it was being loaded", path.display());
        Ok(())
    }
}

impl Bytes {
    /// The contents of a file, aligned to a page. A write to it during the copy is an error.
    pub fn load(path: &Path, access: FileAccess) -> Result<Self> {
        let failed = |cause| Error::from(cause).at(format_args!("cannot read {}", path.display()));
        // Checked before opening, since opening a pipe would wait for a writer.
        let is_file = path.metadata().map_err(failed)?.is_file();
        ensure!(is_file, Io, "cannot read {}: it is not a file", path.display());
        let file = File::open(path).map_err(failed)?;
        let metadata = file.metadata().map_err(failed)?;
        let length = metadata.len();
        let bytes = match access {
            FileAccess::Map => {
                // SAFETY: the map is read-only, and the user promised that the file will not change.
                return unsafe { Mmap::map(&file) }.map(Self::from_owner).map_err(failed);
            }
            FileAccess::Snapshot if length > SMALL_FILE_BYTES => {
                snapshot(&file, path, length).map_or_else(|| read(&file, length), Ok)
            }
            _ => read(&file, length),
        };
        let now = FileVersion::from_metadata(file.metadata());
        FileVersion::from_metadata(Ok(metadata)).check_against(&now, path)?;
        bytes.map_err(failed)
    }
}

fn read(mut file: &File, length: u64) -> io::Result<Bytes> {
    // It stays an `MmapMut`, so that `release_pages` does not take it for a file.
    let mut memory = MmapMut::map_anon(length.try_into().map_err(io::Error::other)?)?;
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    file.rewind()?;
    file.read_exact(&mut memory)?;
    Ok(Bytes::from_owner(memory))
}

/// `None` if there is no place for one.
fn snapshot(file: &File, path: &Path, length: u64) -> Option<Bytes> {
    // Writing past this limit raises a signal.
    #[cfg(unix)]
    if rustix::process::getrlimit(rustix::process::Resource::Fsize).current.unwrap_or(u64::MAX)
        < length
    {
        return None;
    }
    let folders = [Some(std::env::temp_dir()), cfg!(unix).then(|| "/var/tmp".into())];
    let copy = || folders.iter().flatten().find_map(|folder| copy_in(folder, file, length).ok());
    let private = reflink(file, path).ok().or_else(copy)?;
    // SAFETY: the file has no name, and this is its only handle, so nothing can change it.
    let map = unsafe { Mmap::map(&private) }.ok()?;
    (map.len() as u64 == length).then(|| Bytes::from_owner(map))
}

/// A file with no name that shares the blocks of `file`, as Btrfs and XFS can make at no cost.
#[cfg(target_os = "linux")]
fn reflink(file: &File, path: &Path) -> io::Result<File> {
    use rustix::fs::{Mode, OFlags};
    let flags = OFlags::TMPFILE | OFlags::EXCL | OFlags::RDWR | OFlags::CLOEXEC;
    let folder = path.canonicalize()?.with_file_name("");
    let private = rustix::fs::open(folder, flags, Mode::RUSR | Mode::WUSR)?;
    rustix::fs::ioctl_ficlone(&private, file)?;
    Ok(private.into())
}

#[cfg(not(target_os = "linux"))]
fn reflink(_: &File, _: &Path) -> io::Result<File> {
    Err(io::ErrorKind::Unsupported.into())
}

fn copy_in(folder: &Path, mut file: &File, length: u64) -> io::Result<File> {
    let mut private = tempfile::tempfile_in(folder)?;
    #[cfg(target_os = "linux")]
    {
        const TMPFS: rustix::fs::FsWord = 0x0102_1994;
        let system = rustix::fs::fstatfs(&private)?;
        // A folder in memory would never give pages back, and a disk is not ours to fill.
        if system.f_type == TMPFS
            || system.f_bavail.saturating_mul(system.f_bsize as u64) / 2 < length
        {
            return Err(io::ErrorKind::StorageFull.into());
        }
        // Only for speed: with its blocks reserved, the copy takes a sixth less time.
        let _ = rustix::fs::fallocate(&private, rustix::fs::FallocateFlags::KEEP_SIZE, 0, length);
    }
    file.rewind()?;
    io::copy(&mut file.take(length), &mut private)?;
    Ok(private)
}
