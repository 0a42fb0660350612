//! The params file: the header, the records, the blobs, and a description in JSON.

use std::fmt;
use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};
use tensorkiln_ir::abi::{ALIGNMENT, PARAMS_HEADER_BYTES};
use tensorkiln_ir::params::{Header, VERSION};
use tensorkiln_ir::{Bytes, Error, Program, Result, ensure};
use xxhash_rust::xxh3::xxh3_64;

use super::checksum;
use super::description::{BlobEntry, Description};
use super::request::Request;
use super::variants::Variant;

/// What an object's code must know of its params.
pub(super) struct Placement {
    pub(super) header: Header,
    pub(super) blob_offsets: Vec<usize>,
}

pub(super) fn assemble(
    request: &Request,
    (program, variants): (&Program, &[Variant]),
    blobs: &[Bytes],
) -> Result<(Vec<u8>, Placement)> {
    let (mut file, mut written) = (program.params.clone(), FxHashMap::default());
    let places = Vec::from_iter(blobs.iter().map(|blob| {
        *written.entry(blob.identity()).or_insert_with(|| {
            let offset = file.len().next_multiple_of(ALIGNMENT);
            file.resize(offset, 0);
            file.extend_from_slice(blob);
            blob.release_pages();
            BlobEntry { offset, bytes: blob.len() }
        })
    }));
    file.resize(file.len().next_multiple_of(ALIGNMENT), 0);
    let description_offset = file.len() as u64;
    let program_hash = FxBuildHasher.hash_one((variants, program.params.len(), &places));
    let blob_offsets = places.iter().map(|place| place.offset).collect();
    let description = Description::new(request, program, variants, places);
    serde_json::to_writer(&mut file, &description).map_err(Error::new)?;
    file.resize(file.len().max(PARAMS_HEADER_BYTES + checksum::MIN_BYTES), b' ');
    let (length, checksum) = (file.len() as u64, xxh3_64(&file[PARAMS_HEADER_BYTES..]));
    let header = Header { length, program_hash, checksum, description_offset };
    header.write(&mut file);
    Ok((file, Placement { header, blob_offsets }))
}

/// A params file whose header and description have been read. It prints as a summary.
pub struct ParamsFile {
    pub(super) bytes: Bytes,
    pub(super) header: Header,
    pub(super) description: Description,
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
}

impl fmt::Display for ParamsFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Description { name, target, isa, variants, inputs, outputs, calls, blobs, .. } =
            &self.description;
        let isas = Vec::from_iter(variants.iter().map(|variant| &*variant.isa)).join(", ");
        let isas = if isas.is_empty() { isa } else { &isas };
        let [name, target, isas] = [name, target, isas].map(|text| text.escape_debug());
        let Header { length, program_hash, checksum, .. } = self.header;
        writeln!(f, "params of {name}, for {target} with {isas}")?;
        writeln!(f, "format version {VERSION}, {length} bytes")?;
        writeln!(f, "program hash {program_hash:016x}, checksum {checksum:016x}")?;
        for (kind, ports) in [("input", inputs), ("output", outputs)] {
            for port in ports {
                let shape = serde_json::to_string(&port.shape).map_err(|_| fmt::Error)?;
                writeln!(f, "{kind} {:?}: {}{shape}", port.name, port.dtype.escape_debug())?;
            }
        }
        for call in calls {
            writeln!(
                f,
                "record at {} for {}",
                call.param_start_offset,
                call.function.escape_debug()
            )?;
        }
        blobs
            .iter()
            .try_for_each(|blob| writeln!(f, "blob at {} of {} bytes", blob.offset, blob.bytes))
    }
}
