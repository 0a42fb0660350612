//! What a build is asked for.

use super::machine::Machine;
use crate::backend::Backend;

/// What to build.
#[derive(Clone, Debug)]
pub struct Request<'a> {
    /// The prefix of each exported name.
    pub name: &'a str,
    /// Where the code will run.
    pub machine: &'a Machine,
    /// `Tiered` is taken as `Llvm`.
    pub backend: Backend,
    /// Round after each node, and make no rewrite that could change a bit across nodes.
    pub strict: bool,
    /// Put params inside the object.
    pub embed: bool,
}
