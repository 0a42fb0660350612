//! The params file: the header, the records, the blobs, and a description in JSON.
//!
//! The object's code never reads the description. It serves `inspect`, and loading in Rust.

use std::fmt;
use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;
use serde_json::{Value, json};
use tensorkiln_ir::abi::{ALIGNMENT, PARAMS_HEADER_BYTES};
use tensorkiln_ir::params::{Header, VERSION};
use tensorkiln_ir::{Bytes, Dim, Error, Program, Result, TensorType, ensure};
use xxhash_rust::xxh3::xxh3_64;

use super::Request;

/// What an object's code must know of its params.
pub(super) struct Layout {
    pub(super) header: Header,
    pub(super) blob_offsets: Vec<usize>,
}

fn program_hash(program: &Program, blob_ends: &[(usize, usize)]) -> u64 {
    FxBuildHasher.hash_one((&program.module, program.params.len(), blob_ends))
}

/// Fills in the header of params that stay in this process.
pub(crate) fn write_header(program: &mut Program) {
    let (length, program_hash) = (program.params.len() as u64, program_hash(program, &[]));
    Header { length, program_hash, ..Header::default() }.write(&mut program.params);
}

pub(super) fn assemble(program: &Program, blobs: &[Bytes], request: &Request) -> (Vec<u8>, Layout) {
    let (mut file, mut places) = (program.params.clone(), Vec::<(usize, usize)>::new());
    for (position, blob) in blobs.iter().enumerate() {
        let same =
            blobs[..position].iter().position(|earlier| earlier.identity() == blob.identity());
        places.push(
            same.map_or((file.len().next_multiple_of(ALIGNMENT), blob.len()), |same| places[same]),
        );
        if same.is_none() {
            file.resize(places[position].0, 0);
            file.extend_from_slice(blob);
            blob.release_pages();
        }
    }
    file.resize(file.len().next_multiple_of(ALIGNMENT), 0);
    let description_offset = file.len() as u64;
    file.extend(describe(program, &places, request).to_string().bytes());
    let header = Header {
        length: file.len() as u64,
        program_hash: program_hash(program, &places),
        checksum: xxh3_64(&file[PARAMS_HEADER_BYTES..]),
        description_offset,
    };
    header.write(&mut file);
    (file, Layout { header, blob_offsets: places.iter().map(|&(offset, _)| offset).collect() })
}

fn describe(program: &Program, blobs: &[(usize, usize)], request: &Request) -> Value {
    let signature = &program.signature;
    let size = |dim: &Dim| match (dim.as_const(), dim.as_symbol()) {
        _ if dim.is_late() => Value::Null,
        (Some(size), _) => json!(size),
        (_, Some(symbol)) => json!(symbol.name()),
        _ => json!(dim.to_string()),
    };
    let ports = |ports: &[(String, TensorType)]| -> Value {
        let port = |(name, ty): &(String, TensorType)| json!({"name": name, "dtype": ty.dtype.name(), "shape": Value::from_iter(ty.shape.iter().map(size))});
        ports.iter().map(port).collect()
    };
    let states = signature.states.iter();
    let states =
        states.map(|s| json!({"input": s.input, "output": s.output, "append_only": s.append_only}));
    let calls = program.calls().into_iter();
    let calls = calls.map(
        |call| json!({"function": call.func_name, "param_start_offset": call.param_start_offset}),
    );
    let env_funcs = program
        .host_calls
        .iter()
        .map(|call| json!({"name": call.name, "attributes": call.attributes}));
    json!({
        "name": request.name,
        "target": request.machine.triple.to_string(),
        "isa": request.machine.cpu.isa.name(),
        "inputs": ports(&signature.inputs),
        "outputs": ports(&signature.outputs),
        "sizes": Value::from_iter(signature.sizes.iter().map(|size| size.name())),
        "states": Value::from_iter(states),
        "calls": Value::from_iter(calls),
        "records_end": program.params.len(),
        "blobs": Value::from_iter(blobs.iter().map(|(offset, bytes)| json!({"offset": offset, "bytes": bytes}))),
        "env_funcs": Value::from_iter(env_funcs),
        "faults": program.faults,
        "random": program.is_random,
    })
}

/// A params file whose header and description have been read. It prints as a summary.
pub struct ParamsFile {
    pub(super) bytes: Bytes,
    pub(super) header: Header,
    pub(super) description: Value,
}

impl ParamsFile {
    /// Reads the header and the description, and no weights.
    pub fn new(bytes: Bytes) -> Result<Self> {
        let header = Header::read(&bytes)?;
        let text = bytes.get(header.description_offset as usize..).unwrap_or_default();
        let description = serde_json::from_slice(text)
            .map_err(|cause| Error::new(format!("its description is damaged: {cause}")))?;
        Ok(Self { bytes, header, description })
    }

    /// Reads the whole file, and compares it with its checksum.
    pub fn verify(&self) -> Result<()> {
        let (found, wanted) = (xxh3_64(&self.bytes[PARAMS_HEADER_BYTES..]), self.header.checksum);
        ensure!(found == wanted, "it is damaged: its checksum is {found:016x}, not {wanted:016x}");
        Ok(())
    }

    pub(super) fn list(&self, key: &str) -> &[Value] {
        self.description[key].as_array().map_or(&[], Vec::as_slice)
    }
}

impl fmt::Display for ParamsFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = |value: &Value| value.as_str().unwrap_or_default().escape_debug().to_string();
        let [name, target, isa] = ["name", "target", "isa"].map(|key| text(&self.description[key]));
        let Header { length, program_hash, checksum, .. } = self.header;
        writeln!(f, "params of {name}, for {target} with {isa}")?;
        writeln!(f, "format version {VERSION}, {length} bytes")?;
        writeln!(f, "program hash {program_hash:016x}, checksum {checksum:016x}")?;
        for (kind, key) in [("input", "inputs"), ("output", "outputs")] {
            for port in self.list(key) {
                writeln!(f, "{kind} {}: {}{}", port["name"], text(&port["dtype"]), port["shape"])?;
            }
        }
        for call in self.list("calls") {
            writeln!(
                f,
                "record at {} for {}",
                call["param_start_offset"],
                text(&call["function"])
            )?;
        }
        self.list("blobs").iter().try_for_each(|blob| {
            writeln!(f, "blob at {} of {} bytes", blob["offset"], blob["bytes"])
        })
    }
}
