//! The safetensors format: a JSON table of named tensors, then their bytes.

use std::collections::HashSet;
use std::io::Write;

use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use tensorkiln_ir::{Array, Bytes, DType, Error, Result, bail, ensure};

use super::Entry;

/// The format's name for each of [`DType::ALL`].
const DTYPES: [Dtype; 13] = {
    use Dtype::*;
    [BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64]
};

/// The tensors in `bytes`, in the order of their data.
pub fn read(bytes: &Bytes) -> Result<Vec<Entry>> {
    let (header_bytes, table) = SafeTensors::read_metadata(bytes).map_err(|cause| {
        match (crate::download::failed_download(bytes), cause) {
            (Some(what), _) => Error::new(what),
            (_, SafeTensorError::MetadataIncompleteBuffer) => {
                Error::new("the file is not as long as its header says: it may be truncated")
            }
            (_, cause) => Error::new(format!("this is not a safetensors file: {cause}")),
        }
    })?;
    let data = size_of::<u64>() + header_bytes;
    let mut entries: Vec<_> = table.tensors().into_iter().collect();
    entries.sort_by(|(a, first), (b, second)| {
        first.data_offsets.cmp(&second.data_offsets).then(a.cmp(b))
    });
    let tensor = |name: &str, entry: &TensorInfo| {
        let Some(position) = DTYPES.iter().position(|&dtype| dtype == entry.dtype) else {
            bail!(
                Unsupported,
                "tensor {name:?} has the type {}, which is not supported",
                entry.dtype
            );
        };
        let (start, end) = entry.data_offsets;
        let Some(contents) = bytes.slice(data + start..data + end) else {
            bail!("tensor {name:?} lies outside the file");
        };
        let array = Array::new(DType::ALL[position], entry.shape.clone(), contents);
        array.map_err(|error| error.at(format!("tensor {name:?}")))
    };
    Ok(entries.into_iter().map(|(name, entry)| (name.clone(), tensor(&name, entry))).collect())
}

/// Writes `tensors` in their order. Their names must differ.
pub fn write(tensors: &[(String, Array)], out: &mut dyn Write) -> Result<()> {
    let (mut names, mut entries, mut end) = (HashSet::new(), Vec::new(), 0);
    for (name, array) in tensors {
        ensure!(names.insert(name), "two tensors are named {name:?}");
        ensure!(name != "__metadata__", "safetensors keeps the name {name:?} for itself");
        let data_offsets = (end, end + array.bytes().len());
        let (dtype, shape) = (DTYPES[array.dtype() as usize], array.shape().to_vec());
        entries.push((name.clone(), TensorInfo { dtype, shape, data_offsets }));
        end = data_offsets.1;
    }
    let table = Metadata::new(None, entries).map_err(Error::new)?;
    let mut header = serde_json::to_vec(&table).map_err(Error::new)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    let length = (header.len() as u64).to_le_bytes();
    let contents = tensors.iter().map(|(_, array)| &array.bytes()[..]);
    let mut parts = [&length[..], &header].into_iter().chain(contents);
    parts.try_for_each(|part| out.write_all(part)).map_err(Error::new)
}
