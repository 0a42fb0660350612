//! Object files.

use target_lexicon::Triple;
use tensorkiln_codegen_cranelift as cranelift;
use tensorkiln_codegen_llvm as llvm;
use tensorkiln_ir::kernel::Module;
use tensorkiln_ir::{Isa, Result};
use tensorkiln_runtime::pool;

use crate::Backend;
use crate::jit::compile_functions;

/// Compiles a valid module to an object file, with `stubs`: exported functions given as machine
/// code. Other names are local unless `exported` accepts them.
pub fn object(
    module: &Module,
    isa: Isa,
    triple: &Triple,
    backend: Backend,
    stubs: &[(String, Vec<u8>)],
    exported: &dyn Fn(&str) -> bool,
) -> Result<Vec<u8>> {
    if backend != Backend::Cranelift {
        return llvm::Unit::for_object(module, isa, triple)?.object(stubs, exported);
    }
    let unit = cranelift::Unit::for_object(module, isa, triple)?;
    let compiled = compile_functions(&unit, module, Vec::new(), pool::default_threads())?;
    unit.object(&compiled, stubs, exported)
}
