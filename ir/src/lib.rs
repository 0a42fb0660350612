//! Internal to tensorkiln, with no stable interface: the three IRs as data.
//!
//! A [`Graph`] is typed dataflow over tensors. The compiler turns it into a [`Program`]: a
//! sequence of actions, and a [`kernel::Module`] of SSA functions that the back ends translate.

pub mod abi;
mod array;
mod bytes;
mod dim;
mod dtype;
pub mod encoding;
mod error;
mod file;
pub mod graph;
pub mod kernel;
mod legend;
pub mod limits;
mod object;
pub mod params;
pub mod program;
mod structural;
pub mod target;

pub use array::{Array, Element};
pub use bytes::{Bytes, WeakBytes};
pub use dim::{Atom, Dim, Index, Symbol, Term};
pub use dtype::{DType, Scalar};
pub use encoding::Encoding;
pub use error::{Error, ErrorKind, Result};
pub use file::{FileAccess, FileVersion};
pub use graph::{Graph, Node, Op, Origin, TensorType, Value};
pub use legend::{Label, Legend, Meaning, Vocabulary};
pub use object::ObjectPlan;
pub use program::Program;
pub use structural::Structural;
pub use target::{Cpu, Isa, Target};
