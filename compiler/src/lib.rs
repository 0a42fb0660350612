//! Internal to tensorkiln, with no stable interface: the passes from a graph to a program.

use tensorkiln_ir::{Graph, Program, Result, Target, bail};

/// Choices that change the program.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Options {
    /// Round after each node, and make no rewrite that could change a bit across nodes.
    pub strict: bool,
    /// Tell the host's `mark` when each call starts and ends.
    pub profile: bool,
    /// Ask the host for each temporary, so that a test can fence it.
    pub fenced: bool,
    /// Add the functions that give the outputs' shapes and bytes, as an object file needs.
    pub output_queries: bool,
}

/// Compiles `graph` for `target`.
pub fn compile(_graph: &Graph, _target: &Target, _options: &Options) -> Result<Program> {
    bail!("the compiler has no passes yet")
}

/// The graph after the passes that rewrite it, and the text of the kernels that it is fused into.
pub fn explain(_graph: &Graph, _target: &Target, _options: &Options) -> Result<(Graph, String)> {
    bail!("the compiler has no passes yet")
}
