//! Names generated functions for Linux's `perf`, which reads them from `/tmp/perf-PID.map`.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};

use rustc_hash::FxHashMap;

/// `perf record` sets the first for the programs that it starts. The second is for attaching later.
const SWITCHES: [&str; 2] = ["PERF_BUILDID_DIR", "TENSORKILN_PERF_MAP"];

/// Lists the symbols that lie in `code`, if that is asked for. A failure only leaves them unnamed.
pub(crate) fn add(code: &[u8], symbols: &FxHashMap<String, Range<usize>>) {
    if SWITCHES.iter().any(|name| std::env::var_os(name).is_some_and(|value| !value.is_empty())) {
        let lines = symbols.iter().filter_map(|(name, range)| {
            let function = code.get(range.clone()).filter(|bytes| !bytes.is_empty())?;
            let (start, bytes) = (function.as_ptr().addr(), function.len());
            Some(format!("{start:x} {bytes:x} {}\n", name.escape_debug()))
        });
        let _ = append(&String::from_iter(lines));
    }
}

/// Anyone can guess the file's name, so it is written only if it is this user's own plain file.
fn append(lines: &str) -> io::Result<()> {
    let mut options = File::options();
    options.append(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
    let mut file = options.open(format!("/tmp/perf-{}.map", std::process::id()))?;
    // SAFETY: it has no arguments, and cannot fail.
    let (user, metadata) = (unsafe { libc::geteuid() }, file.metadata()?);
    let is_own = metadata.is_file() && metadata.uid() == user && metadata.nlink() == 1;
    if is_own { file.write_all(lines.as_bytes()) } else { Ok(()) }
}
