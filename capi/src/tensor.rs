//! `tk_tensor` and `tk_tensor_list`.

use std::ffi::c_void;

use tensorkiln::{DType, Error, Result, Tensor, TensorView};

use crate::boundary::{Foreign, Out, Release, Status, answer, array, free, give, required};
use crate::types::{dtype_code, fixed_size, read_dtype};

/// `tk_tensor_data`.
#[repr(C)]
pub struct TensorData {
    dtype: i32,
    rank: usize,
    shape: *const i64,
    data: *const u8,
    bytes: usize,
}

impl TensorData {
    /// # Safety
    /// It must point at its sizes, and at bytes that last for `'a`.
    unsafe fn read<'a>(&self) -> Result<(DType, Vec<usize>, &'a [u8])> {
        // SAFETY: the caller says so.
        let (shape, bytes) =
            unsafe { (read_shape(self.shape, self.rank)?, array(self.data, self.bytes, "data")?) };
        Ok((read_dtype(self.dtype)?, shape, bytes))
    }
}

/// # Safety
/// `sizes` must be null, or point at `rank` values.
pub unsafe fn read_shape(sizes: *const i64, rank: usize) -> Result<Vec<usize>> {
    ensure!(rank <= Tensor::MAX_RANK, "a tensor cannot have {rank} axes");
    // SAFETY: the caller says so.
    unsafe { array(sizes, rank, "shape") }?.iter().copied().map(fixed_size).collect()
}

/// A tensor over bytes that last as long as `foreign`.
pub fn borrow(
    dtype: DType,
    shape: Vec<usize>,
    bytes: &'static [u8],
    foreign: Foreign,
) -> Result<Tensor> {
    struct Borrowed {
        bytes: &'static [u8],
        _foreign: Foreign,
    }
    impl AsRef<[u8]> for Borrowed {
        fn as_ref(&self) -> &[u8] {
            self.bytes
        }
    }
    Tensor::from_owned_bytes(dtype, Borrowed { bytes, _foreign: foreign }, &shape)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tk_tensor_borrow(
    data: Option<&TensorData>,
    release: Release,
    context: *mut c_void,
    out: Out<Option<Box<Tensor>>>,
) -> Status {
    let foreign = Foreign { context, release };
    give(out, || {
        // SAFETY: the header asks for memory that lasts until it is released.
        let (dtype, shape, bytes) = unsafe { required(data, "data")?.read() }?;
        borrow(dtype, shape, bytes, foreign)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tk_tensor_copy(
    data: Option<&TensorData>,
    out: Out<Option<Box<Tensor>>>,
) -> Status {
    give(out, || {
        // SAFETY: arguments are borrowed for the call.
        let (dtype, shape, bytes) = unsafe { required(data, "data")?.read() }?;
        Tensor::from_view(TensorView::from_bytes(dtype, bytes, &shape))
    })
}

#[unsafe(no_mangle)]
extern "C" fn tk_tensor_share(tensor: Option<&Tensor>, out: Out<Option<Box<Tensor>>>) -> Status {
    give(out, || required(tensor, "tensor").cloned())
}

#[unsafe(no_mangle)]
extern "C" fn tk_tensor_get(tensor: Option<&Tensor>, out: Out<TensorData>) -> Status {
    answer(out, || {
        let view = required(tensor, "tensor")?.view()?;
        Ok(TensorData {
            dtype: dtype_code(view.dtype()),
            rank: view.shape().len(),
            // No size is above `i64::MAX`, and every host has 64 bits.
            shape: view.shape().as_ptr().cast(),
            data: view.bytes().as_ptr(),
            bytes: view.bytes().len(),
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn tk_tensor_free(tensor: Option<Box<Tensor>>) {
    free(tensor);
}

/// `tk_tensor_list`.
pub struct TensorList(pub Vec<Tensor>);

#[unsafe(no_mangle)]
extern "C" fn tk_tensor_list_count(list: Option<&TensorList>) -> usize {
    list.map_or(0, |list| list.0.len())
}

#[unsafe(no_mangle)]
extern "C" fn tk_tensor_list_get<'a>(
    list: Option<&'a TensorList>,
    index: usize,
    mut out: Out<Option<&'a Tensor>>,
) -> Status {
    out.as_mut().map(|out| out.write(None));
    answer(out, || {
        let tensors = &required(list, "list")?.0;
        let missing =
            || Error::new(format!("the list has {} tensors, so none at {index}", tensors.len()));
        tensors.get(index).map(Some).ok_or_else(missing)
    })
}

#[unsafe(no_mangle)]
extern "C" fn tk_tensor_list_free(list: Option<Box<TensorList>>) {
    free(list);
}
