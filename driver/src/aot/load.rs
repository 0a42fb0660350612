//! Loads a built model into this process, without compiling anything.
//!
//! The object keeps the program's own functions as local symbols, and params describe the rest.
//! Together they make an [`Executable`] like any other, but for the sequence, which is empty.

use std::path::Path;
use std::sync::Arc;

use serde_json::Value;
use tensorkiln_ir::graph::{HostCall, State};
use tensorkiln_ir::program::{Blob, Signature};
use tensorkiln_ir::{
    Access, Bytes, DType, Dim, Error, Isa, Program, Result, Symbol, TensorType, ensure,
};
use tensorkiln_runtime::{
    Buffer, Executable, LoadedObjects, Settings, host_supports, resolve_external,
};

use super::ParamsFile;
use super::interface::{EMBEDDED_PARAMS, PROGRAM_HASH};

/// Loads the ELF object at `path`, with its embedded params or else the `.params` file beside it.
///
/// The object's code gets run, so the files are trusted as a library would be. `access`
/// is for the params file.
pub fn load(path: &Path, access: Access, settings: Settings) -> Result<Executable> {
    let in_object = |error: Error| error.at(path.display());
    let code = LoadedObjects::load(&[&Bytes::load(path, Access::Read)?], &resolve_external)
        .map_err(in_object)?;
    let hash = code.contents(PROGRAM_HASH);
    let hash = hash
        .ok_or_else(|| in_object(Error::new("it is stripped, or tensorkiln did not build it")))?;
    let (bytes, source) = match code.contents(EMBEDDED_PARAMS) {
        Some(params) => (Bytes::from_owner(Buffer::copy_of(params)?), path.to_owned()),
        None => {
            (Bytes::load(&path.with_extension("params"), access)?, path.with_extension("params"))
        }
    };
    let read = || {
        let params = ParamsFile::new(bytes)?;
        ensure!(
            hash == params.header.program_hash.to_le_bytes(),
            "it was made for another program"
        );
        // The description sizes every buffer, so it must be what the build wrote.
        params.verify()?;
        program(&params).ok_or_else(|| Error::new("its description is incomplete"))
    };
    let (program, blobs, isa) = read().map_err(|error| error.at(source.display()))?;
    ensure!(host_supports(isa), "{}: it needs {isa}, which this processor lacks", path.display());
    Executable::new(program, Box::new(code), blobs, settings).map_err(in_object)
}

fn all<T>(values: &[Value], read: impl Fn(&Value) -> Option<T>) -> Option<Vec<T>> {
    values.iter().map(read).collect()
}

fn number(value: &Value) -> Option<usize> {
    value.as_u64()?.try_into().ok()
}

fn port(value: &Value) -> Option<(String, TensorType)> {
    let dtype = DType::ALL.into_iter().find(|dtype| value["dtype"] == dtype.name())?;
    // An output's size is computed by the object. Here an expression is only a name to show.
    let shape = all(value["shape"].as_array()?, |size| match size {
        Value::Null => Some(Symbol::late("?", None).into()),
        Value::String(name) => Some(Dim::named(name)),
        _ => number(size).map(Dim::from),
    });
    Some((value["name"].as_str()?.to_owned(), TensorType { dtype, shape: shape? }))
}

fn program(params: &ParamsFile) -> Option<(Program, Vec<Bytes>, Isa)> {
    let signature = Signature {
        inputs: all(params.list("inputs"), port)?,
        outputs: all(params.list("outputs"), port)?,
        sizes: all(params.list("sizes"), |name| name.as_str().map(Symbol::new))?,
        states: all(params.list("states"), |state| {
            let (input, output) = (number(&state["input"])?, number(&state["output"])?);
            Some(State { input, output, append_only: state["append_only"].as_bool()? })
        })?,
    };
    let blobs = all(params.list("blobs"), |blob| {
        let start = number(&blob["offset"])?;
        params.bytes.slice(start..start.checked_add(number(&blob["bytes"])?)?)
    })?;
    let host_calls = all(params.list("env_funcs"), |call| {
        let attributes =
            all(call["attributes"].as_array()?, |byte| byte.as_u64()?.try_into().ok())?;
        let name = call["name"].as_str()?.to_owned();
        Some(Arc::new(HostCall { name, attributes, results: Vec::new(), pure: false }))
    })?;
    let program = Program {
        signature,
        params: params.bytes.get(..number(&params.description["records_end"])?)?.to_vec(),
        blobs: blobs.iter().cloned().map(Blob::Original).collect(),
        faults: all(params.list("faults"), |message| message.as_str().map(str::to_owned))?,
        host_calls,
        is_random: params.description["random"] == true,
        ..Program::default()
    };
    Some((
        program,
        blobs,
        Isa::ALL.into_iter().find(|isa| params.description["isa"] == isa.name())?,
    ))
}
