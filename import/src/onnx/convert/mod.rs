//! Walking a model's graphs: the values that names stand for, and the node that an operator sees.

pub mod arm;
pub mod carry;
mod converter;
mod foreign;
mod fork;
pub mod node;
pub mod operator;
pub mod question;
pub mod sequence;
pub mod stored;
pub mod text;
mod tracked;

pub use converter::{Converter, Definition};
