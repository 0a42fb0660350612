//! Writes compiled functions as an ELF, Mach-O or COFF object file.

use cranelift_codegen::ir::Signature;
use cranelift_module::{
    DataDescription, FuncId, Linkage, Module, ModuleError, default_libcall_names,
};
use cranelift_object::{ObjectBuilder, ObjectModule};
use object::elf::{GNU_PROPERTY_AARCH64_FEATURE_1_AND, GNU_PROPERTY_AARCH64_FEATURE_1_BTI};
use target_lexicon::BinaryFormat;
use tensorkiln_ir::{ObjectPlan, Result, abi};

use crate::link::FUNCTION_ALIGNMENT;
use crate::unwind::{self, Frame};
use crate::{Compiled, Unit, failed};

impl Unit<'_> {
    /// The object file of a unit that is [for one](Unit::for_object), from all of its functions.
    pub fn object(&self, compiled: &[Compiled]) -> Result<Vec<u8>> {
        let (Some(plan), Some(isa)) = (self.plan, self.isas.first()) else {
            return Err(failed("there is no object to write"));
        };
        let machine = &self.machines[isa];
        let builder = ObjectBuilder::new(machine.clone(), "tensorkiln", default_libcall_names());
        let mut module = ObjectModule::new(builder.map_err(failed)?);
        self.define(&mut module, plan, compiled).map_err(failed)?;
        let mut product = module.finish();
        if isa.is_arm() && plan.format() == BinaryFormat::Elf {
            // A linker turns branch target identification off unless every object has this note.
            let (property, bti) =
                (GNU_PROPERTY_AARCH64_FEATURE_1_AND, GNU_PROPERTY_AARCH64_FEATURE_1_BTI);
            product.object.add_elf_gnu_property_u32(property, bti);
        }
        let frames = compiled.iter().filter_map(|code| {
            let symbol = product.function_symbol(FuncId::from_u32(code.position as u32));
            Some(Frame { symbol, bytes: code.bytes.len() as u32, unwind: code.unwind.as_ref()? })
        });
        let frames = Vec::from_iter(frames);
        unwind::write_with_tables(product.object, &**machine, &frames)
    }

    fn define(
        &self,
        module: &mut ObjectModule,
        plan: &ObjectPlan,
        compiled: &[Compiled],
    ) -> Result<(), Box<ModuleError>> {
        let linkage = |name| if plan.is_exported(name) { Linkage::Export } else { Linkage::Local };
        // Each call was compiled with a signature of its own, so linking needs none.
        let signature = Signature::new(module.isa().default_call_conv());
        // In the order of `self.numbers`.
        for function in &self.module.functions {
            module.declare_function(&function.name, linkage(&function.name), &signature)?;
        }
        for name in &self.imports {
            let linkage = plan.stub(name).map_or(Linkage::Import, |_| Linkage::Local);
            let id = module.declare_function(name, linkage, &signature)?;
            if let Some(bytes) = plan.stub(name) {
                module.define_function_bytes(id, 16, bytes, &[])?;
            }
        }
        for (name, bytes) in &self.module.data {
            let id = module.declare_data(name, linkage(name), plan.is_variable(name), false)?;
            let mut description = DataDescription::new();
            description.define(if bytes.is_empty() { [0].into() } else { bytes[..].into() });
            description.set_align(abi::ALIGNMENT as u64);
            module.define_data(id, &description)?;
        }
        for Compiled { position, bytes, relocations, .. } in compiled {
            let id = FuncId::from_u32(*position as u32);
            module.define_function_bytes(id, FUNCTION_ALIGNMENT as u64, bytes, relocations)?;
        }
        Ok(())
    }
}
