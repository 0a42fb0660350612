//! The C library. `include/tensorkiln.h` is its interface and its documentation.
//!
//! Handles cross the boundary as `Option<&T>`, `Option<&mut T>` and `Option<Box<T>>`, which C sees
//! as pointers that may be null. So only arrays and text need raw pointers, and each function that
//! takes one is `unsafe` on the terms of the header.

#![allow(unsafe_code)]

mod any;
mod boundary;
mod dlpack;
mod env_func;
mod function;
mod graph;
mod options;
mod tensor;
mod types;

#[unsafe(no_mangle)]
extern "C" fn tk_version() -> *const std::ffi::c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
