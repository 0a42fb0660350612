//! ONNX's element types, and the several ways in which it stores a tensor's elements.

use tensorkiln_ir::{Array, Bytes, DType, Error, Result, Scalar, bail, ensure};

use super::proto;

/// ONNX's number for each of [`DType::ALL`].
const CODES: [i32; 13] = [9, 3, 5, 6, 7, 2, 4, 12, 13, 10, 16, 1, 11];

/// ONNX's number for strings.
pub const TEXT: i32 = 8;

pub fn code(dtype: DType) -> i32 {
    CODES[dtype as usize]
}

pub fn dtype(code: i64) -> Result<DType> {
    if let Some(position) = CODES.iter().position(|&own| i64::from(own) == code) {
        return Ok(DType::ALL[position]);
    }
    let name = match code {
        0 => bail!("the element type is missing"),
        8 => "strings",
        14 | 15 => "complex numbers",
        17..=20 | 24 => "8-bit floats",
        21 | 22 => "4-bit integers",
        23 => "4-bit floats",
        25 | 26 => "2-bit integers",
        _ => bail!(Unsupported, "the element type number {code} is not supported"),
    };
    bail!(Unsupported, "tensors of {name} are not supported")
}

pub fn shape(dims: &[i64]) -> Result<Vec<usize>> {
    let sizes = dims.iter().map(|&size| usize::try_from(size).ok()).collect::<Option<_>>();
    sizes.ok_or_else(|| Error::new(format!("the shape {dims:?} has a negative size")))
}

/// A tensor whose elements are in the message itself, which was decoded from `file`.
pub fn inline(stored: &proto::Tensor, file: &Bytes) -> Result<Array> {
    let (dtype, shape) = (dtype(stored.data_type.into())?, shape(&stored.dims)?);
    if !stored.raw_data.is_empty() {
        return Array::new(dtype, shape, raw(stored, file));
    }
    let from_bits = |count, bits: &dyn Fn(usize) -> u64| {
        Array::from_fn(dtype, vec![count], |at| Scalar::from_bits(dtype, bits(at)))
    };
    let elements = match dtype {
        DType::F32 => Array::vector(stored.float_data.clone()),
        DType::F64 => Array::vector(stored.double_data.clone()),
        DType::I64 => Array::vector(stored.int64_data.clone()),
        DType::U32 | DType::U64 => from_bits(stored.uint64_data.len(), &|i| stored.uint64_data[i]),
        _ => from_bits(stored.int32_data.len(), &|at| stored.int32_data[at] as u64),
    };
    elements.reshape(shape)
}

/// The elements of a tensor of strings.
pub fn texts(stored: &proto::Tensor) -> Result<Vec<&str>> {
    let count = shape(&stored.dims)?.into_iter().fold(1, usize::saturating_mul);
    let given = stored.string_data.len();
    ensure!(count == given, "the shape {:?} needs {count} strings, not {given}", stored.dims);
    let texts = stored.string_data.iter().map(|bytes| str::from_utf8(bytes));
    texts.collect::<Result<_, _>>().map_err(|_| Error::new("a string is not UTF-8"))
}

/// `raw_data` as a range of the file's own bytes, which know whether they are mapped.
pub fn raw(stored: &proto::Tensor, file: &Bytes) -> Bytes {
    let start = (stored.raw_data.as_ptr() as usize).wrapping_sub(file.as_ptr() as usize);
    let range = file.slice(start..start.wrapping_add(stored.raw_data.len()));
    range.unwrap_or_else(|| Bytes::from_owner(stored.raw_data.clone()))
}

/// The dense form of a sparse tensor. `indices` are flat positions, or one row for each value.
pub fn dense(dims: &[i64], values: &Array, indices: &Array) -> Result<Array> {
    let (shape, width) = (shape(dims)?, values.dtype().size());
    let length = shape.iter().fold(width, |bytes, &size| bytes.saturating_mul(size));
    let limit = tensorkiln_ir::limits::MAX_SPARSE_BYTES;
    ensure!(length <= limit, "a sparse tensor is past the limit of {limit} bytes when dense");
    let sizes = if indices.shape().len() == 1 { &[length / width][..] } else { &shape };
    let indices: Vec<i64> = indices.to_vec()?;
    ensure!(indices.len() == values.len() * sizes.len(), "a sparse tensor has the wrong indices");
    let mut bytes = vec![0u8; length];
    for (at, value) in values.bytes().chunks_exact(width).enumerate() {
        let mut position = 0;
        for (&index, &size) in indices[at * sizes.len()..].iter().zip(sizes) {
            ensure!((0..size as i64).contains(&index), "the sparse index {index} is out of range");
            position = position * size + index as usize;
        }
        bytes[position * width..][..width].copy_from_slice(value);
    }
    Array::new(values.dtype(), shape, Bytes::from_vec(bytes))
}
