//! The kernels of a graph and of the bodies nested in it.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use tensorkiln_ir::{Graph, Value};

/// One graph, outermost or nested, with the kernels that compute it.
pub struct Region<'g, Kernel> {
    pub graph: &'g Graph,
    /// In the order in which they run.
    pub kernels: Vec<Kernel>,
    /// The bodies of each branch and loop.
    pub nested: BTreeMap<Value, Vec<Self>>,
}

impl<Kernel: Display> Display for Region<'_, Kernel> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.kernels.iter().try_for_each(|kernel| kernel.fmt(f))?;
        for (value, bodies) in &self.nested {
            bodies.iter().try_for_each(|body| writeln!(f, "body of {value} {{\n{body}}}"))?;
        }
        Ok(())
    }
}
