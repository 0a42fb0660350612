//! Joins compiled functions: in this process's memory, or in an object file.

#![allow(unsafe_code)]

use std::sync::{Mutex, PoisonError};

use cranelift_codegen::ir::Signature;
use cranelift_jit::{JITBuilder, JITModule};
use cranelift_module::{
    DataDescription, FuncId, Linkage, Module, ModuleError, default_libcall_names,
};
use cranelift_object::{ObjectBuilder, ObjectModule};
use rustc_hash::FxHashMap;
use tensorkiln_ir::{Error, Result, abi};

use crate::code_memory::CodeMemory;
use crate::{Compiled, Unit, failed};

/// A cache line, so that a loop's speed does not depend on the functions before it.
const FUNCTION_ALIGNMENT: usize = 64;

/// Machine code in this process, which is freed when this is dropped.
pub struct Jit {
    /// Never locked: the mutex only makes it `Sync`.
    module: Mutex<Option<JITModule>>,
    addresses: FxHashMap<String, usize>,
    bytes: usize,
}

impl Jit {
    /// The address of the function called `name`.
    pub fn address(&self, name: &str) -> Option<*const u8> {
        self.addresses.get(name).map(|&address| address as *const u8)
    }

    /// The bytes of code and data.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for Jit {
    fn drop(&mut self) {
        if let Some(module) = self.module.get_mut().unwrap_or_else(PoisonError::into_inner).take() {
            // SAFETY: an address is valid only while the `Jit` that gave it lives.
            unsafe { module.free_memory() };
        }
    }
}

impl Unit<'_> {
    /// Links every function of the module, asking `resolve` for the address of each import.
    pub fn link(
        &self,
        compiled: &[Compiled],
        resolve: &dyn Fn(&str) -> Option<*const u8>,
    ) -> Result<Jit> {
        let mut builder = JITBuilder::with_isa(self.machine.clone(), default_libcall_names());
        for &name in &self.imports {
            let missing = || Error::new(format!("the code calls {name:?}, which is not defined"));
            builder.symbol(name, resolve(name).ok_or_else(missing)?);
        }
        // On aarch64 each call may get a veneer.
        let code = compiled.iter().map(|code| code.bytes.len() + 32 * code.relocations.len());
        let sizes = code.chain(self.module.data.iter().map(|(_, bytes)| bytes.len()));
        let bytes: usize = sizes.map(|size| size + FUNCTION_ALIGNMENT).sum();
        let memory = CodeMemory::new(bytes.max(1));
        let memory =
            memory.map_err(|cause| Error::new(format!("cannot map memory for code: {cause}")))?;
        builder.memory_provider(Box::new(memory));
        let mut module = JITModule::new(builder);
        self.define(&mut module, compiled, &|_| false).map_err(failed)?;
        module.finalize_definitions().map_err(|error| match error {
            ModuleError::Backend(cause) => Error::new(cause),
            other => failed(other),
        })?;
        let addresses = self.module.functions.iter().zip(0..).map(|(function, number)| {
            (
                function.name.clone(),
                module.get_finalized_function(FuncId::from_u32(number)) as usize,
            )
        });
        Ok(Jit { addresses: addresses.collect(), module: Mutex::new(Some(module)), bytes })
    }

    /// Writes an object file with every function of the module, and with `stubs`: exported
    /// functions given as machine code. Other names are local unless `exported` accepts them.
    pub fn object(
        &self,
        compiled: &[Compiled],
        stubs: &[(String, Vec<u8>)],
        exported: &dyn Fn(&str) -> bool,
    ) -> Result<Vec<u8>> {
        let builder =
            ObjectBuilder::new(self.machine.clone(), "tensorkiln", default_libcall_names());
        let mut module = ObjectModule::new(builder.map_err(failed)?);
        self.define(&mut module, compiled, exported).map_err(failed)?;
        for (name, bytes) in stubs {
            let id = module.declare_function(name, Linkage::Export, &self.any_signature());
            module.define_function_bytes(id.map_err(failed)?, 16, bytes, &[]).map_err(failed)?;
        }
        module.finish().emit().map_err(failed)
    }

    /// Each call was compiled with a signature of its own, so linking needs none.
    fn any_signature(&self) -> Signature {
        Signature::new(self.machine.default_call_conv())
    }

    fn define(
        &self,
        module: &mut dyn Module,
        compiled: &[Compiled],
        exported: &dyn Fn(&str) -> bool,
    ) -> Result<(), Box<ModuleError>> {
        let linkage = |name| if exported(name) { Linkage::Export } else { Linkage::Local };
        // In the order of `self.numbers`.
        for function in &self.module.functions {
            module.declare_function(
                &function.name,
                linkage(&function.name),
                &self.any_signature(),
            )?;
        }
        for name in &self.imports {
            module.declare_function(name, Linkage::Import, &self.any_signature())?;
        }
        for (name, bytes) in &self.module.data {
            let id = module.declare_data(name, linkage(name), false, false)?;
            let mut description = DataDescription::new();
            description.define(if bytes.is_empty() { [0].into() } else { bytes[..].into() });
            description.set_align(abi::ALIGNMENT as u64);
            module.define_data(id, &description)?;
        }
        for Compiled { position, bytes, relocations } in compiled {
            let id = FuncId::from_u32(*position as u32);
            module.define_function_bytes(id, FUNCTION_ALIGNMENT as u64, bytes, relocations)?;
        }
        Ok(())
    }
}
