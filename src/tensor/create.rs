//! Making tensors.

use std::marker::PhantomData;
use std::path::Path;

use tensorkiln_ir::{self as ir, Array, Bytes, Scalar, ensure};

use super::{Data, Tensor, apply, byte_count};
use crate::dtype::to_scalar;
use crate::tensor::shape;
use crate::{DType, Dim, Element, Error, IntoShape, Result, TensorView};

impl Tensor {
    /// Takes row-major `elements`, without a copy.
    ///
    /// ```
    /// assert_eq!(tensorkiln::Tensor::from_vec(vec![0u8; 6], &[2, 3])?.shape()?, [2, 3]);
    /// # Ok::<(), tensorkiln::Error>(())
    /// ```
    pub fn from_vec<T: Element>(elements: Vec<T>, shape: &[usize]) -> Result<Self> {
        Self::from_owner(elements, shape)
    }

    /// Shares the row-major elements that `owner` holds, such as an `Arc<[T]>` or a static slice.
    ///
    /// ```
    /// let shared: std::sync::Arc<[i32]> = [1, 2].into();
    /// let x = tensorkiln::Tensor::from_owner(shared.clone(), &[2])?;
    /// assert_eq!(x.as_slice::<i32>()?.as_ptr(), shared.as_ptr());
    /// # Ok::<(), tensorkiln::Error>(())
    /// ```
    pub fn from_owner<T: Element>(
        owner: impl AsRef<[T]> + Send + Sync + 'static,
        shape: &[usize],
    ) -> Result<Self> {
        struct Elements<O, T>(O, PhantomData<T>);
        impl<O: AsRef<[T]>, T: Element> AsRef<[u8]> for Elements<O, T> {
            fn as_ref(&self) -> &[u8] {
                bytemuck::cast_slice(self.0.as_ref())
            }
        }
        let (needed, given) = (byte_count(ir::DType::U8, shape), owner.as_ref().len());
        ensure!(needed == given, "the shape {shape:?} needs {needed} elements, not {given}");
        let bytes = Bytes::from_owner(Elements(owner, PhantomData));
        Self::from_array(&Array::new(T::DTYPE.to_ir(), shape.to_vec(), bytes)?)
    }

    /// As [`Tensor::from_owner`], for little-endian elements whose type is known only at run time.
    /// They are copied if they are not aligned to their size, or are bools other than 0 and 1.
    ///
    /// ```
    /// use tensorkiln::{DType, Tensor};
    /// let x = Tensor::from_owned_bytes(DType::U16, vec![1, 0, 2, 0], &[2])?;
    /// assert_eq!(x.to_vec::<u16>()?, [1, 2]);
    /// # Ok::<(), tensorkiln::Error>(())
    /// ```
    pub fn from_owned_bytes(
        dtype: DType,
        owner: impl AsRef<[u8]> + Send + Sync + 'static,
        shape: &[usize],
    ) -> Result<Self> {
        Self::from_array(&Array::new(dtype.to_ir(), shape.to_vec(), Bytes::from_owner(owner))?)
    }

    /// A copy of borrowed elements.
    ///
    /// ```
    /// use tensorkiln::{Tensor, TensorView};
    /// assert_eq!(Tensor::from_view(TensorView::new(&[7u8], &[1]))?.item::<u8>()?, 7);
    /// # Ok::<(), tensorkiln::Error>(())
    /// ```
    pub fn from_view(view: TensorView<'_>) -> Result<Self> {
        let (dtype, shape, given) = (view.dtype().to_ir(), view.shape(), view.bytes().len());
        let needed = byte_count(dtype, shape);
        ensure!(needed == given, "{dtype}{shape:?} needs {needed} bytes, not {given}");
        Data::copy_of(dtype, shape, view.bytes()).map(Self::from_data)
    }

    /// The tensors of an `.npy`, `.npz`, `.pb` or `.safetensors` file, each with the name stored
    /// for it. They do not depend on the file afterwards.
    ///
    /// If an archive's entry is no tensor, such as an array of text, using that one is an error.
    ///
    /// ```
    /// assert!(tensorkiln::Tensor::load_all("no such.npy").is_err());
    /// ```
    pub fn load_all(path: impl AsRef<Path>) -> Result<Vec<(String, Self)>> {
        let entries = tensorkiln_import::tensors::read(path.as_ref(), ir::FileAccess::Snapshot)?;
        let tensor = |array: ir::Result<Array>| match array {
            Ok(array) => Self::from_array(&array),
            Err(error) => Ok(Self::deferred_error(error.into())),
        };
        entries.into_iter().map(|(name, array)| Ok((name, tensor(array)?))).collect()
    }

    /// A tensor of no axes.
    #[doc = example!("x * Tensor::scalar(2.0f32)" => [2, 2], [2.0, -4.0, 6.0, 8.0])]
    pub fn scalar<T: Element>(value: T) -> Self {
        Self::from_scalar(to_scalar(value))
    }

    pub(super) fn from_scalar(value: Scalar) -> Self {
        let bytes = &value.bits().to_le_bytes()[..value.dtype().size()];
        Data::copy_of(value.dtype(), &[], bytes).map_or_else(Self::deferred_error, Self::from_data)
    }

    #[track_caller]
    fn filled(operation: &str, shape: impl IntoShape, value: Scalar) -> Self {
        Self::from_scalar(value).derive(operation, |b, x| b.broadcast_to(x, &shape::to_ir(shape)?))
    }

    /// `value` in every element.
    #[doc = example!("Tensor::full([x.dim(0)], 7u8)" => [2], [7.0, 7.0])]
    #[track_caller]
    pub fn full<T: Element>(shape: impl IntoShape, value: T) -> Self {
        Self::filled("full", shape, to_scalar(value))
    }

    /// 0 in every element.
    #[doc = example!("Tensor::zeros([x.dim(0)], DType::I32)" => [2], [0.0, 0.0])]
    #[track_caller]
    pub fn zeros(shape: impl IntoShape, dtype: DType) -> Self {
        Self::filled("zeros", shape, Scalar::from_i64(dtype.to_ir(), 0))
    }

    /// 1 in every element.
    #[doc = example!("Tensor::ones([x.dim(0)], DType::I32)" => [2], [1.0, 1.0])]
    #[track_caller]
    pub fn ones(shape: impl IntoShape, dtype: DType) -> Self {
        Self::filled("ones", shape, Scalar::from_i64(dtype.to_ir(), 1))
    }

    /// Zeros of this tensor's type and shape.
    #[doc = example!("x.zeros_like()" => [2, 2], [0.0; 4])]
    #[track_caller]
    pub fn zeros_like(&self) -> Self {
        self.derive("zeros_like", |b, x| b.full_like(x, 0.0))
    }

    /// Ones of this tensor's type and shape.
    #[doc = example!("x.ones_like()" => [2, 2], [1.0; 4])]
    #[track_caller]
    pub fn ones_like(&self) -> Self {
        self.derive("ones_like", |b, x| b.full_like(x, 1.0))
    }

    /// The `i64` vector `0..size`.
    #[doc = example!("Tensor::arange(x.dim(0) + 1)" => [3], [0.0, 1.0, 2.0])]
    #[track_caller]
    pub fn arange(size: impl Into<Dim>) -> Self {
        apply("arange", &[], |b, _| b.iota(&size.into().0?))
    }

    /// The identity matrix.
    #[doc = example!("Tensor::eye(x.dim(0), DType::F32)" => [2, 2], [1.0, 0.0, 0.0, 1.0])]
    #[track_caller]
    pub fn eye(size: impl Into<Dim>, dtype: DType) -> Self {
        let positions = Self::arange(size);
        positions.unsqueeze(1).eq(&positions).cast(dtype)
    }

    /// Seeded `f32` values, uniform in `0.0..1.0`. They are not fit for cryptography.
    #[doc = example!("Tensor::uniform(x.shape()?, 7).floor()" => [2, 2], [0.0; 4])]
    pub fn uniform(shape: &[usize], seed: u64) -> Self {
        Self::random(shape, seed, |bits| (bits >> 40) as f32 / (1 << 24) as f32)
    }

    /// Seeded `f32` values from the standard normal distribution.
    #[doc = example!("Tensor::normal(&[10_000], 7).var(..).round().unsqueeze(0) * x.dim(0)" => [1], [2.0])]
    pub fn normal(shape: &[usize], seed: u64) -> Self {
        Self::random(shape, seed, |bits| {
            let [radius, angle] =
                [bits >> 32, bits & 0xffff_ffff].map(|half| (half as f64 + 0.5) / 2f64.powi(32));
            ((-2.0 * radius.ln()).sqrt() * (std::f64::consts::TAU * angle).cos()) as f32
        })
    }

    fn random(shape: &[usize], seed: u64, draw: fn(u64) -> f32) -> Self {
        // SplitMix64, whose state for each element is known without stepping to it.
        let mix = |state: u64| {
            let state = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            let state = (state ^ state >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
            state ^ state >> 31
        };
        let fill = |mut data: Data| {
            for (step, element) in
                (1u64..).zip(data.bytes_mut().unwrap_or_default().chunks_exact_mut(4))
            {
                let bits = mix(mix(seed).wrapping_add(step.wrapping_mul(0x9e37_79b9_7f4a_7c15)));
                element.copy_from_slice(&draw(bits).to_le_bytes());
            }
            Self::from_data(data)
        };
        Data::zeroed(ir::DType::F32, shape).map_or_else(Self::deferred_error, fill)
    }
}

/// A vector.
impl<T: Element> From<Vec<T>> for Tensor {
    fn from(elements: Vec<T>) -> Self {
        let shape = [elements.len()];
        Self::from_vec(elements, &shape).into()
    }
}

/// A vector.
impl<T: Element> From<&[T]> for Tensor {
    fn from(elements: &[T]) -> Self {
        elements.to_vec().into()
    }
}

/// A vector.
impl<T: Element, const N: usize> From<[T; N]> for Tensor {
    fn from(elements: [T; N]) -> Self {
        elements.to_vec().into()
    }
}

/// A matrix, from its rows.
impl<T: Element, const M: usize, const N: usize> From<[[T; N]; M]> for Tensor {
    fn from(rows: [[T; N]; M]) -> Self {
        Self::from_vec(rows.concat(), &[M, N]).into()
    }
}

/// An error becomes an error that travels with the value.
impl From<Result<Tensor, Error>> for Tensor {
    fn from(result: Result<Tensor>) -> Self {
        result.unwrap_or_else(Self::deferred_error)
    }
}
