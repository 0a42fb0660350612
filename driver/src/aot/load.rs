//! Loads a built model into this process, without compiling anything.
//!
//! The object keeps the program's own functions as local symbols, and params describe the rest.
//! Together they make an [`Executable`] like any other, but for the schedule, which it lacks.

#![allow(unsafe_code)]

use std::path::Path;

use target_lexicon::{OperatingSystem, Triple};
use tensorkiln_ir::params::Header;
use tensorkiln_ir::{Bytes, Error, FileAccess, Isa, Result, bail, ensure};
use tensorkiln_runtime::{
    Buffer, Executable, Settings, host_supports, load_objects, resolve_external,
};

use super::description::Description;
use super::interface::{EMBEDDED_PARAMS, PROGRAM_HASH};
use super::params::ParamsFile;

/// Loads the object at `path`, with its embedded params or else the `.params` file next to it.
/// `access` is for the params file.
///
/// # Safety
/// The object's code gets run, so the files must be what a build wrote. Damage to params is caught.
pub unsafe fn load(path: &Path, access: FileAccess, settings: Settings) -> Result<Executable> {
    let in_object = |error: Error| error.at(path.display());
    let object = Bytes::load(path, FileAccess::Read)?;
    let code = load_objects(&[&object], &resolve_external).map_err(in_object)?;
    let hash = code.contents(PROGRAM_HASH).and_then(|bytes| bytes.first_chunk().copied());
    let hash = hash
        .ok_or_else(|| in_object(Error::new("it is stripped, or tensorkiln did not build it")))?;
    let (bytes, source) = match code.contents(EMBEDDED_PARAMS) {
        Some(rest) => (Bytes::from_owner(Buffer::copy_of(embedded(rest))?), path.to_owned()),
        None => {
            (Bytes::load(&path.with_extension("params"), access)?, path.with_extension("params"))
        }
    };
    let read = || {
        let params = ParamsFile::new(bytes)?;
        ensure!(
            u64::from_le_bytes(hash) == params.header.program_hash,
            "it was made for another program"
        );
        // The description sizes every buffer, so it must be what the build wrote.
        params.verify()?;
        let ParamsFile { bytes, description, .. } = params;
        let part = |offset: usize, length| {
            let part = bytes.slice(offset..offset.saturating_add(length));
            part.ok_or_else(|| Error::new("its description points outside it"))
        };
        let blobs = description.blobs.iter().map(|blob| part(blob.offset, blob.bytes));
        let (records, blobs) = (part(0, description.records_end)?, blobs.collect::<Result<_>>()?);
        Ok((description.metadata()?, records, blobs, description))
    };
    let (metadata, records, blobs, description) =
        read().map_err(|error: Error| error.at(source.display()))?;
    let prefix = choose_variant(&description).map_err(in_object)?;
    // SAFETY: the caller says that a build wrote the object, the hash ties these params to it, and
    // the variant is one for this processor and this calling convention.
    unsafe { Executable::new(metadata, (code, prefix), &records, blobs, settings) }
        .map_err(in_object)
}

/// The params at the start of `bytes`. In COFF, the rest of their section follows.
fn embedded(bytes: &[u8]) -> &[u8] {
    let length = bytes.get(Header::LENGTH_OFFSET as usize..).and_then(<[u8]>::first_chunk);
    length.and_then(|length| bytes.get(..u64::from_le_bytes(*length) as usize)).unwrap_or(bytes)
}

/// The prefix of the best variant that can run here.
fn choose_variant(description: &Description) -> Result<&str> {
    let Description { target, isa, variants, .. } = description;
    let is_windows =
        target.parse().is_ok_and(|it: Triple| it.operating_system == OperatingSystem::Windows);
    ensure!(
        is_windows == cfg!(windows),
        Unsupported,
        "it is built for {target}, whose calling convention is not that of {}",
        Triple::host()
    );
    let can_run = |isa: &str| Isa::named(isa).is_some_and(host_supports);
    match variants.iter().find(|variant| can_run(&variant.isa)) {
        Some(variant) => Ok(&variant.prefix),
        None if variants.is_empty() && can_run(isa) => Ok(""),
        None => bail!(Unsupported, "it needs {isa}, which this processor lacks"),
    }
}
