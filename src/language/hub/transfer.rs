//! Bringing one file to the folder where it waits: with retries, and on from where it broke off.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use tensorkiln_ir::{Bytes, FileAccess, ensure};

use super::client::{self, Answer, Failure};
use super::repository::{Repository, at, remove};
use super::verify;
use crate::Result;
use crate::language::check_cancel;

/// The pauses before each further try. They start anew whenever a try gets further.
const PAUSES: [Duration; 3] =
    [Duration::from_millis(100), Duration::from_millis(400), Duration::from_millis(1600)];

fn length_of(path: &Path) -> u64 {
    path.metadata().map_or(0, |file| file.len())
}

impl Repository<'_> {
    /// Whether the hub has the file. If so, it is now waiting.
    pub(super) fn download(&mut self, file: &str) -> Result<bool> {
        let (mut pauses, mut furthest) = (PAUSES.iter(), 0);
        loop {
            let failure = match self.try_download(file) {
                Ok(exists) => return Ok(exists),
                Err(failure) => failure,
            };
            let length = length_of(&self.partial(file));
            if length > furthest {
                (pauses, furthest) = (PAUSES.iter(), length);
            }
            match pauses.next().filter(|_| failure.is_transient) {
                Some(&pause) => std::thread::sleep(pause),
                None => return Err(failure.error),
            }
            check_cancel()?;
        }
    }

    /// Where the start of a file is kept. No file of a repository has a name that starts with a dot.
    fn partial(&self, file: &str) -> PathBuf {
        self.waiting().join(".partial").join(file)
    }

    fn try_download(&mut self, file: &str) -> Result<bool, Failure> {
        if self.revision.is_some() && self.waiting().join(file).exists() {
            return Ok(true);
        }
        let from = if self.is_pinned() { length_of(&self.partial(file)) } else { 0 };
        let path = format!("{}/resolve/{}/{file}", self.name, self.revision());
        let Some(answer) = client::get(self.hub, &path, from)? else { return Ok(false) };
        match (&self.revision, answer.commit.as_deref()) {
            (None, commit) => {
                self.pin(commit)?;
                // Only now is it known whether an earlier download left something of this commit.
                if self.waiting().join(file).exists() || self.partial(file).exists() {
                    return self.try_download(file);
                }
            }
            (Some(pinned), Some(commit)) => {
                ensure!(pinned == commit, "the hub sends commit {commit:?} in place of {pinned:?}");
            }
            (Some(_), None) => {}
        }
        let (partial, is_resumed) = (self.partial(file), answer.start > 0);
        let (length, tag, is_framed) = (answer.length, answer.tag.clone(), answer.is_framed);
        self.receive(file, answer)?;
        if let Err(error) = check(file, &partial, length, tag, is_framed) {
            remove(&partial)?;
            // The fault may lie in what was there before.
            return Err(Failure { error, is_transient: is_resumed });
        }
        let path = self.waiting().join(file);
        fs::create_dir_all(path.parent().unwrap_or(&path)).map_err(at(&path))?;
        fs::rename(&partial, &path).map_err(at(&path))?;
        Ok(true)
    }

    /// Writes the body to the partial file, or appends it.
    fn receive(&mut self, file: &str, answer: Answer) -> Result<(), Failure> {
        let (partial, Answer { body, length, start, .. }) = (self.partial(file), answer);
        fs::create_dir_all(partial.parent().unwrap_or(&partial)).map_err(at(&partial))?;
        if start == 0 {
            remove(&partial)?;
        }
        let out = File::options().append(true).create_new(start == 0).open(&partial);
        let mut out = out.map_err(at(&partial))?;
        let most = length.map_or(u64::MAX, |it| it.saturating_sub(start).saturating_add(1));
        let mut body = body.into_reader().take(most);
        let (mut buffer, mut done) = (vec![0; 1 << 20], start);
        loop {
            (self.progress)(file, done, length);
            check_cancel()?;
            match body.read(&mut buffer).map_err(Failure::transient)? {
                0 => break,
                count => {
                    out.write_all(&buffer[..count]).map_err(at(&partial))?;
                    done += count as u64;
                }
            }
        }
        out.sync_all().map_err(at(&partial))?;
        match length.filter(|&length| done < length) {
            Some(length) => {
                Err(Failure::transient(format!("it ends after {done} of its {length} bytes")))
            }
            None => Ok(()),
        }
    }
}

/// Compares the file at `path` with what the hub has said of it.
fn check(
    file: &str,
    path: &Path,
    length: Option<u64>,
    tag: Option<String>,
    is_framed: bool,
) -> Result<()> {
    if let Some(length) = length {
        ensure!(
            length_of(path) == length,
            "it is longer than the {length} bytes that the hub gives"
        );
    }
    // The repository's lock keeps others from the file.
    let contents = Bytes::load(path, FileAccess::Map)?;
    let is_hashed = tag.map_or(Ok(false), |tag| verify::hash(&contents, &tag))?;
    ensure!(
        is_hashed || is_framed || length.is_some(),
        "the hub gives neither its size nor its hash"
    );
    verify::format(file, &contents, is_hashed)
}
