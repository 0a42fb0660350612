//! A tensor with known contents: a constant, or an interpreter's value.

use std::hash::{Hash, Hasher};

use half::{bf16, f16};

use crate::{Bytes, DType, Dim, Result, Scalar, TensorType, ensure};

/// Arrays up to this size are compared by contents, larger ones by identity.
const COMPARED_BYTES: usize = 1024;

/// A Rust type that is a tensor's element.
pub trait Element: bytemuck::NoUninit + Send + Sync {
    /// The matching element type.
    const DTYPE: DType;

    /// Reads one element from its bytes.
    fn read(bytes: &[u8]) -> Self;
}

macro_rules! elements {
    ($($rust:ty: $dtype:ident),*) => {$(
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;

            fn read(bytes: &[u8]) -> Self {
                bytemuck::pod_read_unaligned(bytes)
            }
        }
    )*};
}

elements!(i8: I8, i16: I16, i32: I32, i64: I64, u8: U8, u16: U16, u32: U32, u64: U64);
elements!(f16: F16, bf16: BF16, f32: F32, f64: F64);

impl Element for bool {
    const DTYPE: DType = DType::Bool;

    fn read(bytes: &[u8]) -> Self {
        bytes[0] != 0
    }
}

/// Row-major, little-endian elements with a shape. The bytes may have any alignment.
#[derive(Clone, Debug)]
pub struct Array {
    dtype: DType,
    shape: Vec<usize>,
    bytes: Bytes,
}

impl Array {
    /// Wraps `bytes`, which must be exactly as long as the shape needs.
    pub fn new(dtype: DType, shape: Vec<usize>, bytes: Bytes) -> Result<Self> {
        let fits = shape.iter().all(|&size| i64::try_from(size).is_ok());
        let needed = shape.iter().fold(dtype.size(), |bytes, &size| bytes.saturating_mul(size));
        ensure!(fits && needed < usize::MAX, "{dtype}{shape:?} is too large");
        ensure!(
            needed == bytes.len(),
            "{dtype}{shape:?} needs {needed} bytes, not {}",
            bytes.len()
        );
        Ok(Self { dtype, shape, bytes })
    }

    /// Takes `elements` without a copy.
    pub fn from_vec<T: Element>(elements: Vec<T>, shape: &[usize]) -> Result<Self> {
        Self::new(T::DTYPE, shape.to_vec(), Bytes::from_vec(elements))
    }

    /// An array of one axis.
    pub fn vector<T: Element>(elements: Vec<T>) -> Self {
        Self { dtype: T::DTYPE, shape: vec![elements.len()], bytes: Bytes::from_vec(elements) }
    }

    /// An array of no axes.
    pub fn scalar(value: Scalar) -> Self {
        Self::from_fn(value.dtype(), Vec::new(), |_| value)
    }

    /// The array whose element at each row-major position is `element(position)`.
    pub fn from_fn(dtype: DType, shape: Vec<usize>, element: impl FnMut(usize) -> Scalar) -> Self {
        let count = shape.iter().fold(1, |count: usize, &size| count.saturating_mul(size));
        let bits = (0..count).map(element).map(Scalar::bits);
        let bytes = match dtype.size() {
            1 => Bytes::from_vec(bits.map(|bits| bits as u8).collect()),
            2 => Bytes::from_vec(bits.map(|bits| bits as u16).collect()),
            4 => Bytes::from_vec(bits.map(|bits| bits as u32).collect()),
            _ => Bytes::from_vec(bits.collect()),
        };
        Self { dtype, shape, bytes }
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements' bytes.
    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// The type and shape together.
    pub fn ty(&self) -> TensorType {
        TensorType::new(self.dtype, self.shape.iter().map(|&size| Dim::from(size)))
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.bytes.len() / self.dtype.size()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// The element at a row-major position.
    pub fn get(&self, position: usize) -> Scalar {
        let (size, mut bits) = (self.dtype.size(), [0; 8]);
        bits[..size].copy_from_slice(&self.bytes[position * size..][..size]);
        Scalar::from_bits(self.dtype, u64::from_le_bytes(bits))
    }

    /// The elements in row-major order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Scalar> + '_ {
        (0..self.len()).map(|position| self.get(position))
    }

    /// A copy of the elements, which must be of type `T`.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        ensure!(self.dtype == T::DTYPE, "the tensor holds {}, not {}", self.dtype, T::DTYPE);
        Ok(self.bytes.chunks_exact(self.dtype.size()).map(T::read).collect())
    }

    /// The same bytes under another shape.
    pub fn reshape(&self, shape: Vec<usize>) -> Result<Self> {
        Self::new(self.dtype, shape, self.bytes.clone())
    }

    fn key(&self) -> impl Eq + Hash + '_ {
        let small = self.bytes.len() <= COMPARED_BYTES;
        (self.dtype, &self.shape, if small { Ok(&*self.bytes) } else { Err(self.bytes.identity()) })
    }
}

/// Large arrays are equal only if they are the same memory, so that comparing reads no weights.
impl PartialEq for Array {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for Array {}

impl Hash for Array {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key().hash(state);
    }
}
