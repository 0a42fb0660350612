//! Tensors in and out through DLPack 1.x.

use std::ffi::c_void;

use tensorkiln::{DType, Error, Result, Tensor};

use crate::boundary::{Foreign, Out, Status, array, free, give, required};
use crate::tensor::{borrow, read_shape};

const CPU: i32 = 1;
const READ_ONLY: u64 = 1;

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Managed {
    version: [u32; 2],
    manager: *mut c_void,
    deleter: Option<unsafe extern "C" fn(managed: *mut c_void)>,
    flags: u64,
    tensor: Layout,
}

/// `DLTensor`.
#[repr(C)]
struct Layout {
    data: *const u8,
    device: [i32; 2],
    rank: i32,
    dtype: DataType,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLDataType`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
struct DataType {
    code: u8,
    bits: u8,
    lanes: u16,
}

fn data_type(dtype: DType) -> DataType {
    let code = match dtype {
        DType::Bool => 6,
        DType::BF16 => 4,
        _ if dtype.is_float() => 2,
        _ => u8::from(!dtype.is_signed_integer()),
    };
    DataType { code, bits: 8 * dtype.size() as u8, lanes: 1 }
}

fn dense_strides(shape: &[usize]) -> Vec<i64> {
    let after = |axis: usize| {
        shape[axis + 1..].iter().fold(1_i64, |all, &size| all.saturating_mul(size as i64))
    };
    (0..shape.len()).map(after).collect()
}

/// # Safety
/// `layout` must describe memory that lasts as long as `foreign`.
unsafe fn import(layout: &Layout, foreign: Foreign) -> Result<Tensor> {
    ensure!(
        layout.device[0] == CPU,
        "the tensor is on a device of type {}, not the CPU",
        layout.device[0]
    );
    let dtype = DType::ALL.iter().copied().find(|&dtype| data_type(dtype) == layout.dtype);
    let dtype = dtype
        .ok_or_else(|| Error::new(format!("there is no element type for {:?}", layout.dtype)))?;
    // SAFETY: the caller says so.
    let shape = unsafe { read_shape(layout.shape, layout.rank as usize) }?;
    let bytes = shape.iter().fold(dtype.size(), |bytes, &size| bytes.saturating_mul(size));
    ensure!(bytes <= Tensor::MAX_BYTES, "{dtype}{shape:?} is too large");
    ensure!(bytes == 0 || !layout.data.is_null(), "data is NULL");
    let (first, dense) =
        (layout.data.wrapping_add(layout.byte_offset as usize), dense_strides(&shape));
    // SAFETY: the caller says so.
    let strides = unsafe { array(layout.strides, shape.len(), "strides") }.unwrap_or(&dense);
    if bytes == 0 || (0..shape.len()).all(|axis| shape[axis] == 1 || strides[axis] == dense[axis]) {
        // SAFETY: the elements are dense, and the caller says that they last.
        return borrow(dtype, shape, unsafe { array(first, bytes, "data") }?, foreign);
    }
    let mut copy = Vec::<u8>::new();
    copy.try_reserve_exact(bytes).map_err(Error::new)?;
    for position in 0..(bytes / dtype.size()) as i64 {
        let steps = (0..shape.len())
            .map(|axis| position / dense[axis] % shape[axis] as i64 * strides[axis]);
        let element = first.wrapping_offset(steps.sum::<i64>() as isize * dtype.size() as isize);
        // SAFETY: the caller says that each element is where the strides put it.
        copy.extend(unsafe { array(element, dtype.size(), "data") }?);
    }
    Tensor::from_owned_bytes(dtype, copy, &shape)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tk_tensor_from_dlpack(
    managed: *mut Managed,
    out: Out<Option<Box<Tensor>>>,
) -> Status {
    // SAFETY: every version starts with the fields up to the deleter.
    let head = (!managed.is_null()).then(|| unsafe { ((*managed).version, (*managed).deleter) });
    let foreign =
        Foreign { context: managed.cast(), release: head.and_then(|(_, deleter)| deleter) };
    give(out, || {
        let ([major, minor], _) = required(head, "managed")?;
        ensure!(major == 1, "the tensor is of DLPack {major}.{minor}, not 1.x");
        // SAFETY: it is of the version that `Managed` describes, and lasts until it is deleted.
        unsafe { import(&std::ptr::read(&raw const (*managed).tensor), foreign) }
    })
}

/// What an exported tensor points to, after the struct that C sees.
#[repr(C)]
struct Exported {
    managed: Managed,
    tensor: Tensor,
    strides: Vec<i64>,
}

unsafe extern "C" fn delete(managed: *mut c_void) {
    // SAFETY: it is the box that `tk_tensor_to_dlpack` gave.
    free((!managed.is_null()).then(|| unsafe { Box::from_raw(managed.cast::<Exported>()) }));
}

#[unsafe(no_mangle)]
extern "C" fn tk_tensor_to_dlpack(
    tensor: Option<&Tensor>,
    out: Out<Option<Box<Exported>>>,
) -> Status {
    give(out, || {
        let tensor = required(tensor, "tensor")?.clone();
        let view = tensor.view()?;
        let strides = dense_strides(view.shape());
        let layout = Layout {
            // DLPack asks for null where there are no elements.
            data: if view.bytes().is_empty() { std::ptr::null() } else { view.bytes().as_ptr() },
            device: [CPU, 0],
            rank: view.shape().len() as i32,
            dtype: data_type(view.dtype()),
            shape: view.shape().as_ptr().cast(),
            strides: strides.as_ptr(),
            byte_offset: 0,
        };
        let manager = std::ptr::null_mut();
        let managed = Managed {
            version: [1, 0],
            manager,
            deleter: Some(delete),
            flags: READ_ONLY,
            tensor: layout,
        };
        Ok(Exported { managed, tensor, strides })
    })
}
