//! The file format of saved graphs.
//!
//! | Bytes | Contents |
//! |---|---|
//! | 8 | `TKGRAPH` and a zero byte |
//! | 4 | The format's version |
//! | 4 | The CRC-32 of all that follows |
//! | 8 | The length of the file |
//! | 8 | The length of the description |
//! | | The description: JSON, in which everything is spelled by name |
//! | | The tensors' elements, each at a multiple of 64 bytes |
//!
//! Numbers are little-endian. Nodes carry no types: loading works them out, and so checks them.

mod forest;
mod names;
mod read;
mod schema;
mod write;

use std::io::{BufWriter, Write};
use std::path::Path;

use tensorkiln_ir::{Bytes, ensure};

use super::Graph;
use crate::{Error, Result};

const MAGIC: &[u8; 8] = b"TKGRAPH\0";
const VERSION: u32 = 1;
const HEADER_BYTES: usize = 32;
/// Where the bytes that the checksum covers start.
const CHECKED_FROM: usize = 16;
const ALIGNMENT: usize = 64;

pub(super) fn is_saved(bytes: &[u8]) -> bool {
    bytes.starts_with(&MAGIC[..4])
}

pub(super) fn read(bytes: &Bytes) -> Result<Graph> {
    ensure!(bytes.len() >= HEADER_BYTES, "the saved graph is cut short, inside its header");
    ensure!(bytes.starts_with(MAGIC), "the saved graph has been altered: its header is damaged");
    let number = |at: usize, size: usize| {
        bytes[at..at + size].iter().rfold(0, |n, &byte| n << 8 | u64::from(byte))
    };
    let (version, length, own) = (number(8, 4), number(16, 8), bytes.len() as u64);
    ensure!(
        version == u64::from(VERSION),
        Unsupported,
        "the saved graph has format version {version}, and this release reads {VERSION}"
    );
    ensure!(own >= length, "the saved graph is cut short: it has {own} bytes of {length}");
    let is_intact = u64::from(crc32fast::hash(&bytes[CHECKED_FROM..])) == number(12, 4);
    ensure!(
        own == length && is_intact,
        "the saved graph has been altered: its checksum does not match"
    );
    let end = HEADER_BYTES.saturating_add(number(24, 8) as usize);
    let description = bytes.get(HEADER_BYTES..end);
    let parts = description
        .and_then(|text| Some((text, bytes.slice(end.next_multiple_of(ALIGNMENT)..bytes.len())?)));
    let damaged = |cause: Error| cause.at("the saved graph is not valid");
    let (description, elements) =
        parts.ok_or_else(|| damaged(Error::new("its description is too long")))?;
    let description = serde_json::from_slice(description).map_err(Error::new);
    let (graph, state) =
        description.and_then(|description| read::whole(description, &elements)).map_err(damaged)?;
    Graph::bind(graph, state)
}

impl Graph {
    /// Saves the graph with its constants, state and metadata, and its `EnvFunc`s by name.
    ///
    /// The file is replaced at once and whole, or not at all. [`Graph::load`] reads it, and
    /// refuses one that has been cut or altered.
    ///
    /// ```
    /// use tensorkiln::{Graph, Tensor, jit};
    /// let f = jit(|x: &Tensor| x + 1);
    /// f.call(&Tensor::scalar(0u8))?;
    /// let folder = tempfile::tempdir()?;
    /// f.take_graph()?.save(folder.path().join("next.tkg"))?;
    /// assert_eq!(Graph::load(folder.path().join("next.tkg"))?.inputs().len(), 1);
    /// # Ok::<(), tensorkiln::Error>(())
    /// ```
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let mut staging = tensorkiln_driver::Staging::default();
        staging.add(path.as_ref(), |out| Ok(self.write(out)?))?;
        Ok(staging.commit()?)
    }

    /// The bytes that [`Graph::save`] writes.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.write(&mut bytes).map(|()| bytes)
    }

    fn write(&self, out: &mut dyn Write) -> Result<()> {
        let (description, tensors) = write::whole(self.ir(), &self.state)?;
        let description = serde_json::to_string(&description).map_err(Error::new)?;
        let readable = serde_json::from_str::<serde_json::Value>(&description).is_ok();
        ensure!(readable, "the graph's branches, loops or sizes nest too deep to be saved");
        let padding = |bytes: usize| &[0; ALIGNMENT][..bytes.next_multiple_of(ALIGNMENT) - bytes];
        let mut parts = vec![description.as_bytes(), padding(HEADER_BYTES + description.len())];
        parts.extend(tensors.iter().flat_map(|bytes| [&**bytes, padding(bytes.len())]));
        let length = HEADER_BYTES + parts.iter().map(|part| part.len()).sum::<usize>();
        let lengths = [length, description.len()].map(|length| (length as u64).to_le_bytes());
        parts.insert(0, lengths.as_flattened());
        let mut checksum = crc32fast::Hasher::new();
        parts.iter().for_each(|part| checksum.update(part));
        let mut out = BufWriter::new(out);
        out.write_all(
            &[&MAGIC[..], &VERSION.to_le_bytes(), &checksum.finalize().to_le_bytes()].concat(),
        )?;
        parts.iter().try_for_each(|part| out.write_all(part))?;
        Ok(out.flush()?)
    }
}
