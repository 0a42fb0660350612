//! Whether a downloaded file is the one that the hub meant, and whole.

use std::path::Path;

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use tensorkiln_import::decoder::gguf::{self, Gguf};
use tensorkiln_import::download::failed_download;
use tensorkiln_import::tensors::{extension, safetensors};
use tensorkiln_ir::{Bytes, bail, ensure};

use crate::{Error, Result};

/// Compares `contents` with `tag`, and says whether that is a hash at all: Git's for a small
/// file, or the SHA-256 of one in large file storage.
pub(super) fn hash(contents: &Bytes, tag: &str) -> Result<bool> {
    let mut context = match tag.len() {
        _ if !tag.bytes().all(|digit| digit.is_ascii_hexdigit()) => return Ok(false),
        40 => Context::new(&SHA1_FOR_LEGACY_USE_ONLY),
        64 => Context::new(&SHA256),
        _ => return Ok(false),
    };
    if tag.len() == 40 {
        context.update(format!("blob {}\0", contents.len()).as_bytes());
    }
    // In parts, so that a large file is never resident whole.
    for start in (0..contents.len()).step_by(PART_BYTES) {
        if let Some(part) = contents.slice(start..contents.len().min(start + PART_BYTES)) {
            context.update(&part);
            part.release_pages();
        }
    }
    let found: String = context.finish().as_ref().iter().map(|it| format!("{it:02x}")).collect();
    let cause = failed_download(contents).unwrap_or("it is damaged");
    ensure!(found == tag, "{cause}: its hash is {found}, but the hub gives {tag}");
    Ok(true)
}

const PART_BYTES: usize = 16 << 20;

/// Checks that `contents` have the format that the file's name promises. With `is_hashed`, they
/// are known to be the hub's, so a file is not refused for what only a later release could read.
pub(super) fn format(name: &str, contents: &Bytes, is_hashed: bool) -> Result<()> {
    if let Some(cause) = failed_download(contents).filter(|_| !(is_hashed && contents.is_empty())) {
        bail!("{cause}");
    }
    match &*extension(Path::new(name)) {
        "json" => {
            let text = contents.strip_prefix("\u{feff}".as_bytes()).unwrap_or(contents);
            serde_json::from_slice::<serde_json::Value>(text).map_err(Error::new)?;
        }
        "safetensors" => drop(safetensors::read(contents)?),
        "gguf" if !(is_hashed && contents.starts_with(gguf::MAGIC)) => drop(Gguf::parse(contents)?),
        _ => {}
    }
    Ok(())
}
