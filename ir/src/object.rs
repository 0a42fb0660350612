//! The contents of an object file, before a back end has compiled them.

use target_lexicon::{BinaryFormat, Triple};

use crate::Isa;
use crate::kernel::Module;

/// What a back end is asked to write as one position-independent object file.
#[derive(Clone, Debug)]
pub struct ObjectPlan {
    /// The system that it is for.
    pub triple: Triple,
    /// Its functions and data.
    pub module: Module,
    /// The instruction set of each of the module's functions. All are of one architecture.
    pub isas: Vec<Isa>,
    /// Local functions that are given as machine code, and that the module calls as it calls
    /// imports. None touches the stack.
    pub stubs: Vec<(String, Vec<u8>)>,
    /// The names of the module's data that its code writes.
    pub variables: Vec<String>,
    /// The names that other objects may see. All others are local.
    pub exports: Vec<String>,
}

impl ObjectPlan {
    /// `module` for one instruction set, with all of its functions exported.
    pub fn of(module: Module, isa: Isa, triple: Triple) -> Self {
        let exports = Vec::from_iter(module.functions.iter().map(|function| function.name.clone()));
        let isas = vec![isa; exports.len()];
        Self { triple, module, isas, stubs: Vec::new(), variables: Vec::new(), exports }
    }

    /// The file's format.
    pub fn format(&self) -> BinaryFormat {
        self.triple.binary_format
    }

    /// Whether other objects may see `name`.
    pub fn is_exported(&self, name: &str) -> bool {
        self.exports.iter().any(|export| export == name)
    }

    /// Whether the data called `name` is writable.
    pub fn is_variable(&self, name: &str) -> bool {
        self.variables.iter().any(|variable| variable == name)
    }

    /// The machine code of the stub called `name`.
    pub fn stub(&self, name: &str) -> Option<&[u8]> {
        self.stubs.iter().find(|(own, _)| own == name).map(|(_, bytes)| &**bytes)
    }
}
