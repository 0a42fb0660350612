//! A model as its file holds it, before any node is converted.

mod external;
pub mod legend;
mod lists;
mod model;
pub mod names;
mod options;
pub mod order;
pub mod proto;
pub mod tensor;

pub use model::{Input, Model};
pub use options::{Attribute, ForeignNode, Options, Resolver};
