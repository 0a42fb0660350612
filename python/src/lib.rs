//! `tensorkiln._native`: what the Python package needs of the public Rust API.
//!
//! It is private to the package, which gives it a Python shape. `_native.pyi` lists its items.

#![allow(unsafe_code)]

mod addresses;
mod arrays;
mod errors;
mod function;
mod graph;
mod header;
mod interrupt;
mod language;
mod trace;

use pyo3::prelude::*;

#[pymodule(gil_used = true)]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        addresses::{FixedCall, fingerprints},
        function::Function,
        graph::Graph,
        header::read_header,
        interrupt::{CancelFlag, active_flags, note_main_thread},
        language::{LanguageModel, Tokens},
        trace::{Size, Value, trace},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// Runs the `tensorkiln` program, and gives its exit status.
    #[pyfunction]
    fn command(py: Python<'_>, arguments: Vec<OsString>) -> PyResult<u8> {
        crate::errors::detached(py, || Ok(tensorkiln::cli::main(arguments)))
    }
}
