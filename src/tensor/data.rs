//! The elements of a tensor that has been computed.

use smallvec::SmallVec;
use tensorkiln_ir::{self as ir, Array, Bytes};
use tensorkiln_runtime::{Buffer, Input};

use crate::Result;

/// Below this size, zeroing memory from the ordinary allocator is the quickest way to get some.
const SMALL_BYTES: usize = 2048;

pub(crate) type Shape = SmallVec<[usize; 4]>;

/// Row-major elements, aligned for their type. Each bool is 0 or 1.
pub(crate) struct Data {
    pub(crate) dtype: ir::DType,
    pub(crate) shape: Shape,
    storage: Storage,
}

enum Storage {
    Small { words: SmallVec<[u64; 8]>, bytes: usize },
    Large(Buffer),
    Shared(Bytes),
}

impl Data {
    /// Whether [`Data::zeroed`] is cheap for such a tensor.
    #[inline]
    pub(crate) fn is_small(dtype: ir::DType, shape: &[usize]) -> bool {
        byte_count(dtype, shape) < SMALL_BYTES
    }

    #[inline]
    pub(crate) fn zeroed(dtype: ir::DType, shape: &[usize]) -> Result<Self> {
        let storage = match byte_count(dtype, shape) {
            bytes @ ..=64 => Storage::Small { words: SmallVec::from_buf([0; 8]), bytes },
            bytes @ ..SMALL_BYTES => {
                Storage::Small { words: vec![0; bytes.div_ceil(8)].into(), bytes }
            }
            bytes => Storage::Large(Buffer::zeroed(bytes)?),
        };
        Ok(Self { dtype, shape: Shape::from_slice(shape), storage })
    }

    /// A copy of `bytes`, which the caller has checked against the shape.
    pub(crate) fn copy_of(dtype: ir::DType, shape: &[usize], bytes: &[u8]) -> Result<Self> {
        let mut data = Self::zeroed(dtype, shape)?;
        data.bytes_mut().into_iter().for_each(|own| own.copy_from_slice(bytes));
        data.normalize();
        Ok(data)
    }

    /// Shares the array's bytes, unless Rust could not read them as a slice.
    pub(crate) fn from_array(array: &Array) -> Result<Self> {
        let (dtype, bytes) = (array.dtype(), array.bytes());
        let odd_bools = dtype == ir::DType::Bool && bytes.iter().any(|&byte| byte > 1);
        if odd_bools || !bytes.as_ptr().addr().is_multiple_of(dtype.size()) {
            return Self::copy_of(dtype, array.shape(), bytes);
        }
        let storage = Storage::Shared(bytes.clone());
        Ok(Self { dtype, shape: Shape::from_slice(array.shape()), storage })
    }

    /// A program that copies bools keeps their bytes, which a caller may have given as any.
    #[inline]
    pub(crate) fn normalize(&mut self) {
        if self.dtype == ir::DType::Bool {
            self.bytes_mut().into_iter().flatten().for_each(|byte| *byte = u8::from(*byte != 0));
        }
    }

    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        match &self.storage {
            Storage::Small { words, bytes } => &bytemuck::cast_slice(words)[..*bytes],
            Storage::Large(buffer) => buffer,
            Storage::Shared(bytes) => bytes,
        }
    }

    /// `None` if the bytes are another's.
    #[inline]
    pub(crate) fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        match &mut self.storage {
            Storage::Small { words, bytes } => Some(&mut bytemuck::cast_slice_mut(words)[..*bytes]),
            Storage::Large(buffer) => Some(buffer),
            Storage::Shared(_) => None,
        }
    }

    pub(crate) fn shared_bytes(&self) -> Option<&Bytes> {
        match &self.storage {
            Storage::Shared(bytes) => Some(bytes),
            _ => None,
        }
    }

    #[inline]
    pub(crate) fn input(&self) -> Input<'_> {
        Input::new(self.dtype, &self.shape, self.bytes())
    }

    pub(crate) fn ty(&self) -> ir::TensorType {
        ir::TensorType::new(self.dtype, self.shape.iter().copied())
    }
}

#[inline]
pub(crate) fn byte_count(dtype: ir::DType, shape: &[usize]) -> usize {
    shape.iter().fold(dtype.size(), |bytes, &size| bytes.saturating_mul(size))
}
