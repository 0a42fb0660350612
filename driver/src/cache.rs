//! The disk cache of LLVM's code.
//!
//! An entry is one file, named by a hash of all that the code depends on. It appears by a rename,
//! so processes need no lock, and it carries a checksum, so a damaged one is a miss. No failure
//! here is an error: the code is then compiled again.
//!
//! The checksum does not stop forgery, so a folder or a file that another user could have written
//! is not used at all.
//!
//! The file is the magic, the checksum of the key and of what follows, and then each object after
//! its length. Numbers are little-endian.

use std::fs;
use std::hash::Hash;
use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use xxhash_rust::xxh3::Xxh3;

use crate::private_folder::PrivateFolder;

/// Ends with the format's version.
const MAGIC: &[u8; 8] = b"TKCACHE1";
const EXTENSION: &str = "tkcode";
/// Of a file that is being written. One older than `ABANDONED` was left by a crash.
const PARTIAL_EXTENSION: &str = "tkpartial";
const ABANDONED: Duration = Duration::from_secs(3600);

/// The size of a cache unless the user gives one: the code of about a thousand models.
pub const DEFAULT_CACHE_BYTES: u64 = 256 << 20;

/// A folder of compiled code. Its contents get executed, so it is ignored if another user can
/// write it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Cache {
    /// Made when it is first written.
    pub directory: PathBuf,
    /// Past this size, the entries that were used longest ago are removed.
    pub max_bytes: u64,
}

impl Cache {
    /// A cache of the default size in `directory`.
    pub fn at(directory: impl Into<PathBuf>) -> Self {
        Self { directory: directory.into(), max_bytes: DEFAULT_CACHE_BYTES }
    }

    /// Why the folder is ignored, if it exists and is.
    pub fn refusal(&self) -> Option<io::Error> {
        PrivateFolder::open(&self.directory).err().filter(|_| self.directory.exists())
    }

    pub(crate) fn entry(&self, inputs: &impl Hash) -> Entry<'_> {
        let mut hasher = Xxh3::new();
        inputs.hash(&mut hasher);
        Entry { cache: self, key: hasher.digest128() }
    }

    /// Removes what is abandoned, and then the oldest entries until the rest fit.
    fn trim(&self) -> io::Result<()> {
        let mut entries = Vec::new();
        for file in fs::read_dir(&self.directory)?.flatten() {
            let (path, Ok(metadata)) = (file.path(), file.metadata()) else { continue };
            let age = metadata.modified()?.elapsed().unwrap_or_default();
            match path.extension().and_then(|extension| extension.to_str()) {
                Some(EXTENSION) => entries.push((age, metadata.len(), path)),
                Some(PARTIAL_EXTENSION) if age > ABANDONED => drop(fs::remove_file(path)),
                _ => {}
            }
        }
        entries.sort();
        let mut total = 0;
        for (_, bytes, path) in entries {
            total += bytes;
            if total > self.max_bytes {
                // Another process may have been first.
                let _ = fs::remove_file(path);
            }
        }
        Ok(())
    }
}

/// The place of one module's code.
pub(crate) struct Entry<'a> {
    cache: &'a Cache,
    key: u128,
}

impl Entry<'_> {
    fn name(&self) -> String {
        format!("{:032x}.{EXTENSION}", self.key)
    }

    fn checksum(&self, contents: &[u8]) -> [u8; 16] {
        let mut hasher = Xxh3::new();
        hasher.update(&self.key.to_le_bytes());
        hasher.update(contents);
        hasher.digest128().to_le_bytes()
    }

    pub(crate) fn read(&self) -> Option<Vec<Vec<u8>>> {
        let mut file = PrivateFolder::open(&self.cache.directory).ok()?.file(&self.name()).ok()?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).ok()?;
        let (checksum, mut rest) = bytes.strip_prefix(MAGIC)?.split_first_chunk()?;
        if *checksum != self.checksum(rest) {
            return None;
        }
        let mut objects = Vec::new();
        while let Some((length, after)) = rest.split_first_chunk() {
            let (object, after) = after.split_at_checked(u64::from_le_bytes(*length) as usize)?;
            objects.push(object.to_vec());
            rest = after;
        }
        let _ = file.set_modified(SystemTime::now());
        Some(objects)
    }

    pub(crate) fn write(&self, objects: &[Vec<u8>]) {
        let _ = self.try_write(objects).and_then(|()| self.cache.trim());
    }

    fn try_write(&self, objects: &[Vec<u8>]) -> io::Result<()> {
        let mut contents = Vec::new();
        for object in objects {
            contents.extend((object.len() as u64).to_le_bytes());
            contents.extend(object);
        }
        let mut folders = fs::DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut folders, 0o700);
        folders.recursive(true).create(&self.cache.directory)?;
        PrivateFolder::open(&self.cache.directory)?;
        let suffix = format!(".{PARTIAL_EXTENSION}");
        let mut file =
            tempfile::Builder::new().suffix(&suffix).tempfile_in(&self.cache.directory)?;
        file.write_all(&[&MAGIC[..], &self.checksum(&contents), &contents].concat())?;
        file.persist(self.cache.directory.join(self.name()))?;
        Ok(())
    }
}
