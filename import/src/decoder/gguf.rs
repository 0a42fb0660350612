//! Reads GGUF files, versions 2 and 3: a header of typed keys, a table of tensors, and their data.
//!
//! Each tensor is a range of the loaded file. No count in the header is trusted
//! before the bytes that it promises have been seen.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::Value;
use tensorkiln_ir::{Bytes, DType, Encoding, Error, FileAccess, FileVersion, Result, bail, ensure};

use super::{Storage, Stored};

/// The first bytes of every GGUF file.
pub const MAGIC: &[u8; 4] = b"GGUF";

const MAX_AXES: u32 = 4;
/// Arrays may hold arrays; real files go no deeper than one level.
const MAX_NESTING: usize = 8;

/// The contents of a GGUF file, or of all parts of a split one.
#[derive(Debug, Default)]
pub struct Gguf {
    /// The header's keys.
    pub metadata: BTreeMap<String, Value>,
    /// The tensors by name, with their shapes outermost axis first.
    pub tensors: BTreeMap<String, Stored>,
    /// The files that were read.
    pub paths: Vec<PathBuf>,
}

impl Gguf {
    /// Loads a file. The first part of a split file brings the others with it.
    pub fn open(path: &Path, access: FileAccess) -> Result<Self> {
        let read = |path: &Path| {
            Self::parse(&Bytes::load(path, access)?).map_err(|error| error.at(path.display()))
        };
        let mut versions = vec![(path.to_owned(), FileVersion::of(path))];
        let mut whole = read(path)?;
        let parts = whole.get("split.count").as_u64().unwrap_or(1);
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        for part in 2..=parts {
            let Some(stem) = name.strip_suffix(&format!("-00001-of-{parts:05}.gguf")) else {
                bail!(
                    "{} is one of {parts} parts: give the one whose name ends in \
                     -00001-of-{parts:05}.gguf",
                    path.display()
                );
            };
            let next = path.with_file_name(format!("{stem}-{part:05}-of-{parts:05}.gguf"));
            versions.push((next.clone(), FileVersion::of(&next)));
            for (name, tensor) in read(&next)?.tensors {
                whole.insert(name, tensor).map_err(|error| error.at(next.display()))?;
            }
        }
        for (path, version) in versions {
            // The parts must be of one export.
            if parts > 1 {
                version.check(&path)?;
            }
            whole.paths.push(path);
        }
        Ok(whole)
    }

    /// Reads one file's bytes.
    pub fn parse(bytes: &Bytes) -> Result<Self> {
        ensure!(bytes.starts_with(MAGIC), "it is not a GGUF file");
        let mut reader = Reader { bytes, position: MAGIC.len() };
        let version = reader.u32()?;
        ensure!(
            !matches!(version.swap_bytes(), 1..=3),
            Unsupported,
            "big-endian GGUF is not supported"
        );
        ensure!(
            matches!(version, 2 | 3),
            Unsupported,
            "GGUF version {version} is not supported: 2 and 3 are"
        );
        let (tensor_count, key_count) = (reader.size()?, reader.size()?);

        let mut file = Self::default();
        for _ in 0..key_count {
            let key = reader.text()?;
            let value = reader.u32().and_then(|kind| reader.value(kind, 0));
            let value = value.map_err(|error| error.at(format!("key {key:?}")))?;
            ensure!(!file.metadata.contains_key(key), "the key {key:?} appears twice");
            file.metadata.insert(key.to_owned(), value);
        }
        let mut entries = Vec::new();
        for _ in 0..tensor_count {
            let name = reader.text()?;
            entries.push((name, reader.entry().map_err(|e| e.at(format!("tensor {name:?}")))?));
        }
        let alignment = file.metadata.get("general.alignment").map_or(Some(32), Value::as_u64);
        let Some(alignment) = alignment.filter(|it| it.is_power_of_two() && *it <= 1 << 30) else {
            bail!("general.alignment is not a power of two of at most 2^30");
        };
        let data = reader.position.next_multiple_of(alignment as usize);
        for (name, (shape, storage, offset)) in entries {
            let length = storage.bytes(&shape).map_err(|e| e.at(format!("tensor {name:?}")))?;
            let start = data.saturating_add(offset);
            let end = start.saturating_add(length);
            let Some(bytes) = bytes.slice(start..end) else {
                let length = bytes.len();
                bail!("the file is cut short: tensor {name:?} ends at byte {end} of {length}");
            };
            file.insert(name.to_owned(), Stored { storage, shape, bytes })?;
        }
        Ok(file)
    }

    /// The value of a key, or null.
    pub fn get(&self, key: &str) -> &Value {
        self.metadata.get(key).unwrap_or(&Value::Null)
    }

    fn insert(&mut self, name: String, tensor: Stored) -> Result<()> {
        ensure!(!self.tensors.contains_key(&name), "the tensor {name:?} appears twice");
        self.tensors.insert(name, tensor);
        Ok(())
    }
}

struct Reader<'a> {
    bytes: &'a [u8],
    position: usize,
}

impl<'a> Reader<'a> {
    fn take(&mut self, count: usize) -> Result<&'a [u8]> {
        let Some(taken) = self.bytes[self.position..].get(..count) else {
            bail!("the file is cut short: its header goes on past byte {}", self.bytes.len());
        };
        self.position += count;
        Ok(taken)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.take(N)?.try_into().map_err(Error::new)
    }

    fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn size(&mut self) -> Result<usize> {
        Ok(usize::try_from(u64::from_le_bytes(self.array()?)).unwrap_or(usize::MAX))
    }

    fn text(&mut self) -> Result<&'a str> {
        let (length, start) = (self.size()?, self.position);
        str::from_utf8(self.take(length)?)
            .map_err(|_| Error::new(format!("the text at byte {start} is not UTF-8")))
    }

    fn value(&mut self, kind: u32, nesting: usize) -> Result<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.array()?).into(),
            1 => i8::from_le_bytes(self.array()?).into(),
            2 => u16::from_le_bytes(self.array()?).into(),
            3 => i16::from_le_bytes(self.array()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.array()?).into(),
            6 => f32::from_le_bytes(self.array()?).into(),
            7 => (self.array()? != [0]).into(),
            8 => self.text()?.into(),
            9 => {
                ensure!(nesting < MAX_NESTING, "arrays are nested more than {MAX_NESTING} deep");
                let (kind, count) = (self.u32()?, self.size()?);
                (0..count).map(|_| self.value(kind, nesting + 1)).collect::<Result<_>>()?
            }
            10 => u64::from_le_bytes(self.array()?).into(),
            11 => i64::from_le_bytes(self.array()?).into(),
            12 => f64::from_le_bytes(self.array()?).into(),
            _ => bail!("{kind} is not a type of value"),
        })
    }

    /// A tensor's shape, type and offset.
    fn entry(&mut self) -> Result<(Vec<usize>, Storage, usize)> {
        let axes = self.u32()?;
        ensure!(axes <= MAX_AXES, "it has {axes} axes, and the limit is {MAX_AXES}");
        let mut shape = (0..axes).map(|_| self.size()).collect::<Result<Vec<_>>>()?;
        shape.reverse();
        Ok((shape, storage(self.u32()?)?, self.size()?))
    }
}

/// The supported types of tensor, by their numbers in a file.
pub fn types() -> impl Iterator<Item = (u32, Storage)> {
    let plain = [(0, DType::F32), (1, DType::F16), (30, DType::BF16)];
    let blocks =
        Encoding::GGUF.iter().filter_map(|&it| Some((it.gguf_type()?.0, Storage::Blocks(it))));
    plain.into_iter().map(|(number, dtype)| (number, Storage::Plain(dtype))).chain(blocks)
}

fn storage(number: u32) -> Result<Storage> {
    if let Some((_, storage)) = types().find(|(known, _)| *known == number) {
        return Ok(storage);
    }
    let name = match number {
        9 => "q8_1",
        15..=29 => [
            "q8_k", "iq2_xxs", "iq2_xs", "iq3_xxs", "iq1_s", "iq4_nl", "iq3_s", "iq2_s", "iq4_xs",
            "i8", "i16", "i32", "i64", "f64", "iq1_m",
        ][number as usize - 15],
        34 => "tq1_0",
        35 => "tq2_0",
        39 => "mxfp4",
        _ => &format!("number {number}"),
    };
    let supported = Vec::from_iter(types().map(|(_, storage)| storage.to_string())).join(", ");
    bail!(Unsupported, "the weight type {name} is not supported: {supported} are")
}
