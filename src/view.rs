//! The caller's memory, which a call borrows to read or to fill.

use tensorkiln_runtime::Input;

use crate::{DType, Element, Number};

/// A borrowed tensor: row-major elements and a shape. A call checks that the two agree.
///
/// ```
/// let view = tensorkiln::TensorView::new(&[1.0f32, 2.0, 3.0], &[1, 3]);
/// assert_eq!((view.shape(), view.bytes().len()), (&[1, 3][..], 12));
/// ```
#[derive(Clone, Copy, Debug)]
pub struct TensorView<'a> {
    dtype: DType,
    shape: &'a [usize],
    bytes: &'a [u8],
}

impl<'a> TensorView<'a> {
    /// Borrows `elements`.
    #[inline]
    pub fn new<T: Element>(elements: &'a [T], shape: &'a [usize]) -> Self {
        Self::from_bytes(T::DTYPE, bytemuck::cast_slice(elements), shape)
    }

    /// Borrows little-endian elements of `dtype`.
    #[inline]
    pub fn from_bytes(dtype: DType, bytes: &'a [u8], shape: &'a [usize]) -> Self {
        Self { dtype, shape, bytes }
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &'a [usize] {
        self.shape
    }

    /// The bytes of the elements.
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    #[inline]
    pub(crate) fn input(&self) -> Input<'a> {
        Input::new(self.dtype.to_ir(), self.shape, self.bytes)
    }
}

/// The caller's memory for one output. It must have exactly the output's type and length.
///
/// ```
/// let mut scores = [0.0f32; 10];
/// assert_eq!(tensorkiln::OutputBuffer::new(&mut scores).bytes().len(), 40);
/// ```
#[derive(Debug)]
pub struct OutputBuffer<'a> {
    pub(crate) dtype: DType,
    pub(crate) bytes: &'a mut [u8],
}

impl<'a> OutputBuffer<'a> {
    /// Borrows `elements`. For bools, see [`OutputBuffer::from_bytes`].
    #[inline]
    pub fn new<T: Number>(elements: &'a mut [T]) -> Self {
        Self::from_bytes(T::DTYPE, bytemuck::cast_slice_mut(elements))
    }

    /// Borrows room for little-endian elements of `dtype`. A bool is one byte, true unless 0.
    #[inline]
    pub fn from_bytes(dtype: DType, bytes: &'a mut [u8]) -> Self {
        Self { dtype, bytes }
    }

    /// What the memory holds now.
    pub fn bytes(&self) -> &[u8] {
        self.bytes
    }
}
