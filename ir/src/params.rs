//! The header of params. `docs/params-format.md` describes the whole file.

use crate::abi::PARAMS_HEADER_BYTES;
use crate::{Result, bail, ensure};

/// The first bytes of params.
pub const MAGIC: &[u8; 8] = b"TKPARAMS";
/// The version of the format.
pub const VERSION: u64 = 1;

/// What follows the magic and the version, each as a little-endian `u64`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    /// The bytes of all params, the header included.
    pub length: u64,
    /// Of the program's code and of the layout of its params, but not of their contents.
    pub program_hash: u64,
    /// In a file, of all that follows the header.
    pub checksum: u64,
    /// In a file, where the description starts. It runs to the end.
    pub description_offset: u64,
}

impl Header {
    /// Where the version is.
    pub const VERSION_OFFSET: i32 = 8;
    /// Where [`Header::length`] is.
    pub const LENGTH_OFFSET: i32 = 16;
    /// Where [`Header::program_hash`] is.
    pub const PROGRAM_HASH_OFFSET: i32 = 24;
    /// Where [`Header::checksum`] is.
    pub const CHECKSUM_OFFSET: i32 = 32;

    /// Fills the start of `params`.
    pub fn write(&self, params: &mut [u8]) {
        let Self { length, program_hash, checksum, description_offset } = *self;
        let words = [
            u64::from_le_bytes(*MAGIC),
            VERSION,
            length,
            program_hash,
            checksum,
            description_offset,
            0,
            0,
        ];
        params[..PARAMS_HEADER_BYTES].copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
    }

    /// Reads the header, and checks the magic, the version and the length.
    pub fn read(params: &[u8]) -> Result<Self> {
        ensure!(params.starts_with(MAGIC), "it is not a params file");
        let Some(header) = params.first_chunk::<PARAMS_HEADER_BYTES>() else {
            bail!("it is cut short inside its header");
        };
        let words: [[u8; 8]; 8] = bytemuck::cast(*header);
        let [_, version, length, program_hash, checksum, description_offset, ..] =
            words.map(u64::from_le_bytes);
        ensure!(
            version == VERSION,
            Unsupported,
            "its format is version {version}, and this release reads {VERSION}"
        );
        let found = params.len() as u64;
        ensure!(found >= length, "it is cut short: it has {found} of {length} bytes");
        ensure!(found == length, "it has {found} bytes, but its header says {length}");
        Ok(Self { length, program_hash, checksum, description_offset })
    }
}
