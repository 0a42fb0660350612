//! A native compiler for tensor graphs on CPUs.
//!
//! Write a function on [`Tensor`]s and wrap it in [`jit`], or load an ONNX model as a [`Graph`].
//! Either way you get a [`CompiledFunction`]: fused, vectorized machine code for this processor.
//!
//! ```
//! use tensorkiln::{Tensor, jit};
//!
//! let weights = Tensor::from([[1.0f32, -1.0], [2.0, 0.5]]);
//! let layer = jit(move |x: &Tensor| (x.matmul(&weights) + 0.5).relu());
//! let y = layer.call(&Tensor::from([[1.0f32, 1.0]]))?;
//! assert_eq!(y.to_vec::<f32>()?, [3.5, 0.0]);
//! # Ok::<(), tensorkiln::Error>(())
//! ```
//!
//! | Cargo feature | What it adds |
//! |---|---|
//! | `cli` (default) | The `tensorkiln` program, and `cli::main`, which runs it |
//! | `language` | The module `language`: language models, with their tokenizers and chat templates |
//! | `hub` | `language::Hub`, which downloads them |
//! | `json-schema` | `language::Sampling::json_schema`. `cli` turns on all three |
//! | `llvm` | [`Backend::Llvm`] and [`Backend::Tiered`], which need LLVM 22 |
//! | `ndarray` | Conversions to and from that crate's arrays |

mod aot;
mod cancel;
#[cfg(feature = "cli")]
pub mod cli;
mod dtype;
mod env_func;
mod error;
mod exclusive;
mod function;
mod graph;
#[doc(hidden)]
pub mod internal;
#[cfg(feature = "language")]
pub mod language;
mod options;
mod recent;
mod tensor;
mod transform;
mod tree;
mod view;

pub use aot::{Build, BuildReport, BuiltModel};
pub use cancel::CancelToken;
pub use dtype::{DType, Element, Number};
pub use env_func::{Any, EnvFunc, EnvFuncBuilder};
pub use error::{Error, ErrorKind, Result};
pub use function::{
    Action, CompiledFunction, KernelCall, KernelFn, Runner, Sequence, State, jit, jit_with,
    try_jit, try_jit_with,
};
pub use graph::{Graph, Label, LoadOptions, Port};
pub use half::{bf16, f16};
pub use options::{Backend, Options};
pub use tensor::shape::{Axes, Dim, IntoShape, TensorType};
pub use tensor::{Operand, Tensor, Variable, Window};
pub use tensorkiln_derive::Tree;
pub use transform::{
    ScanOptions, cond, custom_gradient, jacobian, jvp, scan, scan_with, vmap, while_loop,
};
pub use tree::{
    Arguments, Flattener, Parser, Tree, flatten, load_tree, map_tensors, save_tree, zip_tensors,
};
pub use view::{OutputBuffer, TensorView};
