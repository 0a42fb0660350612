//! A folder whose files no other user can have written.
//!
//! Owners and modes are read from open handles, and files are opened through the folder's handle,
//! so nothing can be swapped between a check and its use.

use std::fs::File;
use std::io;
use std::path::Path;

#[cfg(unix)]
pub(crate) struct PrivateFolder(File);

#[cfg(unix)]
impl PrivateFolder {
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        use std::os::unix::fs::MetadataExt;

        use rustix::fs::{Mode, OFlags};

        let path = path.canonicalize()?;
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let folder = File::from(rustix::fs::open(&path, flags, Mode::empty())?);
        check(&folder.metadata()?, GROUP_WRITES | OTHERS_WRITE, &path)?;
        for parent in path.ancestors().skip(1) {
            let metadata = parent.symlink_metadata()?;
            // In a sticky folder, such as /tmp, nobody can move what is another's. And many systems
            // give each user a group of their own, and make folders that it can write.
            let forbidden = match metadata.mode() & STICKY {
                0 if metadata.gid() == rustix::process::getegid().as_raw() => OTHERS_WRITE,
                0 => GROUP_WRITES | OTHERS_WRITE,
                _ => 0,
            };
            check(&metadata, forbidden, parent)?;
        }
        Ok(Self(folder))
    }

    /// Opens a plain file in it for reading.
    pub(crate) fn file(&self, name: &str) -> io::Result<File> {
        use rustix::fs::{Mode, OFlags};

        // Not blocking, since opening a pipe would wait for a writer.
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::openat(&self.0, name, flags, Mode::empty())?);
        let metadata = file.metadata()?;
        check(&metadata, GROUP_WRITES | OTHERS_WRITE, Path::new(name))?;
        if metadata.is_file() { Ok(file) } else { Err(io::ErrorKind::InvalidInput.into()) }
    }
}

#[cfg(unix)]
const GROUP_WRITES: u32 = 0o020;
#[cfg(unix)]
const OTHERS_WRITE: u32 = 0o002;
#[cfg(unix)]
const STICKY: u32 = 0o1000;

/// Fails unless the owner is this user or root, and the mode has none of the `forbidden` bits.
#[cfg(unix)]
fn check(metadata: &std::fs::Metadata, forbidden: u32, path: &Path) -> io::Result<()> {
    use std::os::unix::fs::MetadataExt;

    let fault = if ![0, rustix::process::geteuid().as_raw()].contains(&metadata.uid()) {
        "belongs to another user"
    } else if metadata.mode() & forbidden != 0 {
        "can be written by other users"
    } else {
        return Ok(());
    };
    Err(io::Error::new(io::ErrorKind::PermissionDenied, format!("{} {fault}", path.display())))
}

/// Access lists are not read here: a user's own folders are private by default.
#[cfg(not(unix))]
pub(crate) struct PrivateFolder(std::path::PathBuf);

#[cfg(not(unix))]
impl PrivateFolder {
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        path.canonicalize().map(Self)
    }

    pub(crate) fn file(&self, name: &str) -> io::Result<File> {
        File::open(self.0.join(name))
    }
}
