//! ONNX models as graphs.
//!
//! [`Model::open`] decodes a file and lists its inputs; [`Model::import`] converts its nodes, each
//! by the row of [`operators`] that has its name.

mod arm;
mod convert;
mod external;
mod foreign;
mod fork;
mod formula;
mod import;
mod known;
mod model;
mod node;
mod operators;
mod options;
mod order;
pub mod proto;
mod question;
pub(crate) mod tensor;
mod tracked;

pub use model::{Input, Model};
pub use operators::{NEWEST_OPSET, operator_table};
pub use options::{Attribute, ForeignNode, Options, Resolver};
