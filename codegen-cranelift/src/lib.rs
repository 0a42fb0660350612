//! Internal to tensorkiln, with no stable interface: kernel IR to machine code through Cranelift.
//!
//! A [`Unit`] compiles each function of a module on its own, so that any number of threads can
//! share the work, and then links the results in this process or writes them as an object file.
//! The IR is already optimized, and Cranelift's own optimizer only adds spills to it, so it is off.
//!
//! Cranelift's vectors stop at 128 bits. Where the processor's are wider, a function that has use
//! for them is compiled by `tensorkiln-codegen-x86` instead, unless [`Unit::at_128_bits`] says not.

mod arithmetic;
mod convert;
mod link;
mod memory;
mod object_file;
mod shuffle;
mod translate;
mod unwind;
mod wide;

use std::collections::hash_map::Entry;
use std::sync::{Mutex, PoisonError};

use cranelift_codegen::control::ControlPlane;
use cranelift_codegen::isa::{self, OwnedTargetIsa, TargetIsa};
use cranelift_codegen::settings::{self, Configurable};
use cranelift_codegen::{CompiledCode, Context, ir};
use cranelift_module::{FuncId, ModuleReloc};
use rustc_hash::FxHashMap;
use target_lexicon::{BinaryFormat, Triple};
use tensorkiln_codegen_x86::compile_with_listing;
use tensorkiln_ir::kernel::Module;
use tensorkiln_ir::{Error, ErrorKind, Isa, ObjectPlan, Result};

use crate::unwind::Unwind;

/// A valid module, and the machine that it is compiled for.
pub struct Unit<'a> {
    module: &'a Module,
    /// `None` for code that runs in this process.
    plan: Option<&'a ObjectPlan>,
    /// Of each function.
    isas: Vec<Isa>,
    machines: FxHashMap<Isa, OwnedTargetIsa>,
    uses_encoder: bool,
    imports: Vec<&'a str>,
    /// The numbers that linking will give: functions then imports, and apart from them data.
    numbers: FxHashMap<&'a str, u32>,
    /// Each keeps the register allocator's tables from one function to the next.
    #[allow(clippy::vec_box)]
    contexts: Mutex<Vec<Box<Context>>>,
    encoder_contexts: Mutex<Vec<tensorkiln_codegen_x86::Context>>,
}

/// One function's machine code, not yet linked.
pub struct Compiled {
    position: usize,
    bytes: Vec<u8>,
    relocations: Vec<ModuleReloc>,
    /// Only for an object file.
    unwind: Option<Unwind>,
}

fn failed(cause: impl std::fmt::Display) -> Error {
    Error::of(ErrorKind::Internal, format!("Cranelift failed: {cause}"))
}

impl<'a> Unit<'a> {
    /// For code that runs in this process.
    pub fn for_host(module: &'a Module, isa: Isa) -> Result<Self> {
        Self::new(module, vec![isa; module.functions.len()], None)
    }

    /// For an object file.
    pub fn for_object(plan: &'a ObjectPlan) -> Result<Self> {
        Self::new(&plan.module, plan.isas.clone(), Some(plan))
    }

    fn new(module: &'a Module, isas: Vec<Isa>, plan: Option<&'a ObjectPlan>) -> Result<Self> {
        let mut machines = FxHashMap::default();
        for &isa in &isas {
            if let Entry::Vacant(entry) = machines.entry(isa) {
                entry.insert(machine(isa, plan)?);
            }
        }
        let imports: Vec<_> = module.imports().iter().map(|import| import.name).collect();
        let functions = module.functions.iter().map(|function| &*function.name);
        let data = module.data.iter().map(|(name, _)| &**name);
        let numbers =
            functions.chain(imports.iter().copied()).zip(0..).chain(data.zip(0..)).collect();
        Ok(Self {
            module,
            plan,
            isas,
            machines,
            uses_encoder: true,
            imports,
            numbers,
            contexts: Mutex::default(),
            encoder_contexts: Mutex::default(),
        })
    }

    /// Whether Cranelift itself compiles every function, in registers of 128 bits.
    pub fn at_128_bits(self, is_limited: bool) -> Self {
        Self { uses_encoder: !is_limited, ..self }
    }

    fn machine(&self, position: usize) -> &dyn TargetIsa {
        &*self.machines[&self.isas[position]]
    }

    /// Whether a direct call can reach the import called `name`. COFF has no table of addresses
    /// to call through: its linker adds a jump.
    fn is_near(&self, name: &str) -> bool {
        self.plan
            .is_some_and(|plan| plan.format() == BinaryFormat::Coff || plan.stub(name).is_some())
    }

    /// Compiles the function at `position` in the module.
    pub fn compile(&self, position: usize) -> Result<Compiled> {
        if let Some(machine) = self.encoder_for(position) {
            return self.encode(position, machine);
        }
        self.lower(position, false, |code, function| {
            let id = FuncId::from_u32(position as u32);
            let relocations = code.buffer.relocs().iter();
            let relocations = relocations.map(|r| ModuleReloc::from_mach_reloc(r, function, id));
            let bytes = code.code_buffer().to_vec();
            let unwind = code.create_unwind_info(self.machine(position)).map_err(failed)?;
            let unwind = unwind.filter(|_| self.plan.is_some()).map(Unwind::Cranelift);
            Ok(Compiled { position, bytes, relocations: relocations.collect(), unwind })
        })?
    }

    /// The module as Cranelift's IR.
    pub fn clif(&self) -> String {
        let texts = self.module.functions.iter().enumerate().map(|(position, function)| match self
            .encoder_for(position)
        {
            Some(_) => format!("; {} goes to the x86 encoder\n\n", function.name),
            None => format!("; {}\n{}\n", function.name, self.translate(position)),
        });
        texts.collect()
    }

    /// The module's machine instructions.
    pub fn assembly(&self) -> Result<String> {
        let listings = self.module.functions.iter().enumerate().map(|(position, function)| {
            let (maker, text) = match self.encoder_for(position) {
                Some(machine) => ("the x86 encoder", compile_with_listing(function, machine)?.1),
                None => {
                    let text = self.lower(position, true, |code, _| code.vcode.clone())?;
                    ("Cranelift", text.unwrap_or_default())
                }
            };
            Ok(format!("{}:  ; by {maker}\n{text}\n", function.name))
        });
        listings.collect()
    }

    fn translate(&self, position: usize) -> ir::Function {
        translate::function(self, position)
    }

    fn lower<T>(
        &self,
        position: usize,
        listing: bool,
        read: impl FnOnce(&CompiledCode, &ir::Function) -> T,
    ) -> Result<T> {
        let spare = || self.contexts.lock().unwrap_or_else(PoisonError::into_inner);
        let context = spare().pop();
        let mut context = context.unwrap_or_else(|| Box::new(Context::new()));
        context.clear();
        context.func = self.translate(position);
        context.set_disasm(listing);
        let name = &self.module.functions[position].name;
        let outcome = context.compile(self.machine(position), &mut ControlPlane::default());
        outcome.map_err(|error| failed(format!("in {name}: {:?}", error.inner)))?;
        let result = read(context.compiled_code().ok_or_else(|| failed("no code"))?, &context.func);
        spare().push(context);
        Ok(result)
    }
}

fn machine(isa: Isa, plan: Option<&ObjectPlan>) -> Result<OwnedTargetIsa> {
    let (mut shared, format) = (settings::builder(), plan.map(ObjectPlan::format));
    let switch = |is_on| if is_on { "true" } else { "false" };
    for (name, value) in [
        ("opt_level", "none"),
        ("enable_verifier", switch(cfg!(debug_assertions))),
        // With every symbol near, code for COFF is position-independent as it is.
        ("is_pic", switch(format.is_some_and(|format| format != BinaryFormat::Coff))),
        ("use_colocated_libcalls", switch(format == Some(BinaryFormat::Coff))),
        ("unwind_info", switch(plan.is_some())),
        ("enable_probestack", "true"),
        ("probestack_strategy", "inline"),
    ] {
        shared.set(name, value).map_err(failed)?;
    }
    let triple = plan.map_or(Triple::host(), |plan| plan.triple.clone());
    let mut machine = isa::lookup(triple).map_err(failed)?;
    let features = isa.features().map(|feature| feature.cranelift).filter(|flag| !flag.is_empty());
    let landing_pads = (isa.is_arm() && format == Some(BinaryFormat::Elf)).then_some("use_bti");
    features.chain(landing_pads).try_for_each(|flag| machine.enable(flag)).map_err(failed)?;
    machine.finish(settings::Flags::new(shared)).map_err(failed)
}
