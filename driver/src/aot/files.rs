//! Libraries made by the system's tools, and writing a build's files all or not at all.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use target_lexicon::Triple;
use tensorkiln_ir::{Error, Result, ensure};

use super::Machine;
use crate::Staging;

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
    let mut staging = Staging::sparing(sources);
    for ((_, contents), path) in files.iter().zip(&paths) {
        staging.add(path, |out| out.write_all(contents).map_err(Error::from))?;
    }
    staging.commit().map(|()| paths)
}

/// The file name and the contents of a shared library of `object`, linked by `$CC` or its default.
pub fn shared_library(name: &str, object: &[u8], machine: &Machine) -> Result<(String, Vec<u8>)> {
    let (file, flags) = match machine.is_apple() {
        true => (format!("lib{name}.dylib"), "-Wl,-install_name,@rpath/"),
        false => (format!("lib{name}.so"), "-Wl,-soname,"),
    };
    let host = Triple::host();
    ensure!(
        host.binary_format == machine.triple.binary_format || std::env::var_os("CC").is_some(),
        "to link a shared library for {}, set CC to a C compiler for it",
        machine.triple
    );
    let default = match host.architecture == machine.triple.architecture {
        true => "cc".to_owned(),
        false if machine.is_apple() => format!("cc -target {}", machine.triple),
        false => format!("{}-linux-gnu-gcc", machine.triple.architecture),
    };
    let arguments =
        ["-shared", &format!("{flags}{file}"), "-o", &file, &format!("{name}.o"), "-lm"];
    Ok((file.clone(), run_tool("CC", &default, &arguments, (name, object), &file)?))
}

/// The file name and the contents of a static library of `object`, made by `$AR` or `ar`.
pub fn archive(name: &str, object: &[u8]) -> Result<(String, Vec<u8>)> {
    let file = format!("lib{name}.a");
    Ok((
        file.clone(),
        run_tool("AR", "ar", &["crs", &file, &format!("{name}.o")], (name, object), &file)?,
    ))
}

/// Runs the tool that `variable` names in a folder that holds the object, and reads `output`.
fn run_tool(
    variable: &str,
    default: &str,
    arguments: &[&str],
    (name, object): (&str, &[u8]),
    output: &str,
) -> Result<Vec<u8>> {
    let tool = std::env::var(variable).ok().filter(|tool| !tool.trim().is_empty());
    let tool = tool.as_deref().unwrap_or(default);
    let failed = |cause| {
        Error::new(format!(
            "cannot make {output} with {tool:?}: {cause}\n  help: {variable} names the tool to use"
        ))
    };
    // As in a makefile, the variable may hold flags too.
    let mut words: Vec<OsString> = tool.split_whitespace().map(OsString::from).collect();
    if tool.split_whitespace().next().is_some_and(|program| program.contains('/')) {
        words[0] = std::path::absolute(&words[0]).map_err(failed)?.into();
    }
    let folder = tempfile::tempdir().map_err(failed)?;
    fs::write(folder.path().join(format!("{name}.o")), object).map_err(failed)?;
    let ran = Command::new(&words[0])
        .args(&words[1..])
        .args(arguments)
        .current_dir(&folder)
        .output()
        .map_err(failed)?;
    let said = String::from_utf8_lossy(&ran.stderr);
    ensure!(
        ran.status.success(),
        "{tool:?} failed to make {output} ({}): {}",
        ran.status,
        said.trim()
    );
    fs::read(folder.path().join(output)).map_err(failed)
}
