//! An object as a library, and writing a build's files all or not at all.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use ar_archive_writer::{ArchiveKind, DEFAULT_OBJECT_READER, NewArchiveMember};
use target_lexicon::{BinaryFormat, Environment, Triple};
use tensorkiln_ir::{Error, Result, bail, ensure};

use super::machine::Machine;
use crate::staging::Staging;

/// Writes each (name, contents) into `folder`, which is made if need be, and gives the paths.
///
/// A failure leaves no partial file and changes no earlier one. None of `sources` is replaced.
pub fn write_files(
    folder: &Path,
    files: &[(String, Vec<u8>)],
    sources: &[PathBuf],
) -> Result<Vec<PathBuf>> {
    fs::create_dir_all(folder).map_err(|cause| {
        Error::from(cause).at(format_args!("cannot write {}", folder.display()))
    })?;
    let paths: Vec<_> = files.iter().map(|(name, _)| folder.join(name)).collect();
    let mut staging = Staging::protecting(sources);
    for ((_, contents), path) in files.iter().zip(&paths) {
        staging.add(path, |out| out.write_all(contents).map_err(Error::from))?;
    }
    staging.commit().map(|()| paths)
}

/// The file name and the contents of a shared library of `object`, linked by `$CC` or its default.
pub fn shared_library(name: &str, object: &[u8], machine: &Machine) -> Result<(String, Vec<u8>)> {
    let (triple, host) = (&machine.triple, Triple::host());
    ensure!(
        triple.environment != Environment::Msvc,
        Unsupported,
        "cannot link a DLL for {triple}: link {name}.o with that toolchain, or build for x86_64-pc-windows-gnu"
    );
    let (file, flags) = match triple.binary_format {
        BinaryFormat::Macho => {
            (format!("lib{name}.dylib"), format!("-Wl,-install_name,@rpath/lib{name}.dylib"))
        }
        BinaryFormat::Coff => (format!("{name}.dll"), "-Wl,--export-all-symbols".to_owned()),
        _ => (format!("lib{name}.so"), format!("-Wl,-soname,lib{name}.so")),
    };
    let named = std::env::var("CC").ok().filter(|compiler| !compiler.trim().is_empty());
    let compiler = match (named, triple.binary_format) {
        (Some(named), _) => named,
        (None, BinaryFormat::Coff) => "x86_64-w64-mingw32-gcc".to_owned(),
        (None, format) if format != host.binary_format => {
            bail!("to link a shared library for {triple}, set CC to a C compiler for it")
        }
        _ if host.architecture == triple.architecture => "cc".to_owned(),
        (None, BinaryFormat::Macho) => format!("cc -target {triple}"),
        _ => format!("{}-linux-gnu-gcc", triple.architecture),
    };

    let failed = |cause| {
        Error::new(format!(
            "cannot make {file} with {compiler:?}: {cause}\n  help: CC names the tool to use"
        ))
    };
    // As in a makefile, the variable may hold flags too.
    let mut words: Vec<OsString> = compiler.split_whitespace().map(OsString::from).collect();
    if Path::new(&words[0]).components().count() > 1 {
        words[0] = std::path::absolute(&words[0]).map_err(failed)?.into();
    }
    let (folder, object_file) = (tempfile::tempdir().map_err(failed)?, format!("{name}.o"));
    fs::write(folder.path().join(&object_file), object).map_err(failed)?;
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).args(["-shared", &flags, "-o", &file, &object_file, "-lm"]);
    let ran = command.current_dir(&folder).output().map_err(failed)?;
    let said = String::from_utf8_lossy(&ran.stderr);
    ensure!(
        ran.status.success(),
        "{compiler:?} failed to make {file} ({}): {}",
        ran.status,
        said.trim()
    );
    let contents = fs::read(folder.path().join(&file)).map_err(failed)?;
    Ok((file, contents))
}

/// The file name and the contents of a static library of `object`.
pub fn archive(name: &str, object: &[u8], machine: &Machine) -> Result<(String, Vec<u8>)> {
    let (file, kind) = match machine.triple.environment {
        Environment::Msvc => (format!("{name}.lib"), ArchiveKind::Coff),
        _ if machine.is_apple() => (format!("lib{name}.a"), ArchiveKind::Darwin),
        _ => (format!("lib{name}.a"), ArchiveKind::Gnu),
    };
    let members = [NewArchiveMember::new(object, &DEFAULT_OBJECT_READER, format!("{name}.o"))];
    let mut contents = std::io::Cursor::new(Vec::new());
    ar_archive_writer::write_archive_to_stream(&mut contents, &members, kind, false, None)?;
    Ok((file, contents.into_inner()))
}
