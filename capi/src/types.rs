//! Element types and symbolic shapes as C sees them.

use std::any::Any;
use std::ffi::c_char;
use std::ptr;

use tensorkiln::{DType, Dim, Error, Result, TensorType};

use crate::boundary::{array, c_text};

pub fn read_dtype(code: i32) -> Result<DType> {
    let found = DType::ALL.get(code as usize).copied();
    found.ok_or_else(|| Error::new(format!("{code} is not a tk_dtype")))
}

pub fn dtype_code(dtype: DType) -> i32 {
    DType::ALL.iter().take_while(|&&own| own != dtype).count() as i32
}

pub fn fixed_size(size: i64) -> Result<usize> {
    size.try_into().map_err(|_| Error::new(format!("a size cannot be {size}")))
}

/// `tk_size`.
#[repr(C)]
pub struct CSize {
    value: i64,
    name: *const c_char,
    symbolic: *const Dim,
}

/// `tk_type`.
#[repr(C)]
pub struct CType {
    dtype: i32,
    rank: usize,
    shape: *const CSize,
}

impl CType {
    pub const NONE: Self = Self { dtype: 0, rank: 0, shape: ptr::null() };

    pub fn new(dtype: DType, shape: &[Dim], storage: &mut Storage) -> Self {
        let sizes = shape.iter().map(|size| match size.fixed() {
            Some(value) => CSize { value: value as i64, name: ptr::null(), symbolic: ptr::null() },
            None => CSize {
                value: -1,
                name: storage.text(&size.name().map_or_else(|| size.to_string(), str::to_owned)),
                symbolic: storage.array(vec![size.clone()]),
            },
        });
        let sizes = sizes.collect();
        Self { dtype: dtype_code(dtype), rank: shape.len(), shape: storage.array(sizes) }
    }

    /// # Safety
    /// It must have `rank` sizes, and each symbolic one must come from a handle that still lives.
    pub unsafe fn read(&self) -> Result<TensorType> {
        // SAFETY: the caller says so.
        let shape = unsafe { array(self.shape, self.rank, "shape") }?.iter().map(|size| {
            // SAFETY: the caller says so.
            unsafe { size.symbolic.as_ref() }
                .cloned()
                .map_or_else(|| fixed_size(size.value).map(Dim::from), Ok)
        });
        Ok(TensorType::new(read_dtype(self.dtype)?, shape.collect::<Result<Vec<_>>>()?))
    }
}

/// Owns what the structs that C is shown point to.
#[derive(Default)]
pub struct Storage(Vec<Box<dyn Any>>);

impl Storage {
    pub fn array<T: 'static>(&mut self, values: Vec<T>) -> *const T {
        let start = values.as_ptr();
        self.0.push(Box::new(values));
        start
    }

    pub fn text(&mut self, text: &str) -> *const c_char {
        self.array(c_text(text).into_bytes_with_nul()).cast()
    }
}
