//! ONNX models as graphs.
//!
//! [`Model::open`] decodes a file and lists its inputs; [`Model::import`] converts its nodes, each
//! by the row of [`operators`] that has its name.

mod convert;
pub(crate) mod file;
mod import;
mod operators;

pub use convert::operator::NEWEST_OPSET;
pub use file::{Attribute, ForeignNode, Input, Model, Options, Resolver, proto};
pub use operators::operator_table;
