//! Hands each function with a vector over 128 bits to the x86 encoder, and takes back its code.

use std::sync::PoisonError;

use cranelift_codegen::binemit::Reloc;
use cranelift_codegen::isa::CallConv;
use cranelift_module::{ModuleReloc, ModuleRelocTarget};
use tensorkiln_codegen_x86::{self as x86, Convention, Machine, Reference, Relocation, Symbol};
use tensorkiln_ir::Result;

use crate::unwind::Unwind;
use crate::{Compiled, Unit};

impl Unit<'_> {
    /// What the encoder compiles for, if the function at `position` is its to compile.
    pub(crate) fn encoder_for(&self, position: usize) -> Option<Machine> {
        let convention = match self.machine(position).default_call_conv() {
            CallConv::WindowsFastcall => Convention::Windows,
            _ => Convention::SystemV,
        };
        let (isa, function) = (self.isas[position], &self.module.functions[position]);
        let is_wide = self.uses_encoder && x86::is_wide(function, isa);
        is_wide.then_some(Machine { isa, convention, near_imports: self.plan.is_some() })
    }

    pub(crate) fn encode(&self, position: usize, machine: Machine) -> Result<Compiled> {
        let spare = || self.encoder_contexts.lock().unwrap_or_else(PoisonError::into_inner);
        let mut context = spare().pop().unwrap_or_default();
        let code = x86::compile(&self.module.functions[position], machine, &mut context)?;
        spare().push(context);
        let relocations = code.relocations.iter().map(|it| self.relocation(it)).collect();
        let unwind = self.plan.map(|_| Unwind::Encoder(code.frame));
        Ok(Compiled { position, bytes: code.bytes, relocations, unwind })
    }

    fn relocation(&self, Relocation { offset, reference, symbol }: &Relocation) -> ModuleReloc {
        let (kind, addend) = match (reference, symbol) {
            (Reference::Call, Symbol::Import(name)) if !self.is_near(name) => {
                (Reloc::X86CallPLTRel4, -4)
            }
            (Reference::Call, _) => (Reloc::X86CallPCRel4, -4),
            (Reference::Relative, _) => (Reloc::X86PCRel4, -4),
            (Reference::Absolute, _) => (Reloc::Abs8, 0),
        };
        // Namespace 0 holds functions and 1 data, as `cranelift-module` expects.
        let (namespace, name) = match symbol {
            Symbol::Function(name) | Symbol::Import(name) => (0, name),
            Symbol::Data(name) => (1, name),
        };
        let name = ModuleRelocTarget::user(namespace, self.numbers[&**name]);
        ModuleReloc { offset: *offset, kind, name, addend }
    }
}
