//! ONNX models as graphs.
//!
//! [`Model::open`] decodes a file and lists its inputs; [`Model::import`] converts its nodes.

mod external;
mod model;
mod options;
pub(crate) mod proto;
pub(crate) mod tensor;

pub use model::{Input, Model};
pub use options::{Attribute, ForeignNode, Options, Resolver};
use tensorkiln_ir::{Graph, Result, bail};

impl Model {
    /// The model as a graph.
    pub fn import(&self, _options: &Options) -> Result<Graph> {
        bail!("{} operators are not supported", self.graph.nodes.len())
    }
}
