//! The C library. `include/tensorkiln.h` is its interface and its documentation.
//!
//! Handles cross the boundary as `Option<&T>`, `Option<&mut T>` and `Option<Box<T>>`, which C sees
//! as pointers that may be null. So only arrays and text need raw pointers, and each function that
//! takes one is `unsafe` on the terms of the header.

#![allow(unsafe_code)]

/// Returns a formatted error.
macro_rules! bail {
    ($($message:tt)*) => { return Err(tensorkiln::Error::new(format!($($message)*))) };
}

/// Returns a formatted error unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            bail!($($message)*);
        }
    };
}

mod any;
mod boundary;
mod dlpack;
mod env_func;
mod function;
mod graph;
#[cfg(feature = "language")]
mod language;
mod options;
mod tensor;
mod types;

#[unsafe(no_mangle)]
extern "C" fn tk_version() -> *const std::ffi::c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
