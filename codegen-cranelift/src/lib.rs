//! Internal to tensorkiln, with no stable interface: kernel IR to machine code through Cranelift.
//!
//! A [`Unit`] compiles each function of a module on its own, so that any number of threads can
//! share the work, and then links the results in this process or writes them as an object file.
//! The IR is already optimized, and Cranelift's own optimizer only adds spills to it, so it is off.
//!
//! Cranelift's vectors stop at 128 bits. Where the processor's are wider, a function that has use
//! for them is compiled by `tensorkiln-codegen-x86` instead, unless the unit is [`Unit::narrow`].

mod arithmetic;
mod code_memory;
mod convert;
mod link;
mod memory;
mod shuffle;
mod translate;
mod wide;

use std::sync::{Mutex, PoisonError};

use cranelift_codegen::control::ControlPlane;
use cranelift_codegen::isa::{self, OwnedTargetIsa};
use cranelift_codegen::settings::{self, Configurable};
use cranelift_codegen::{CompiledCode, Context, ir};
use cranelift_module::{FuncId, ModuleReloc};
use rustc_hash::FxHashMap;
use target_lexicon::Triple;
use tensorkiln_codegen_x86::compile_with_listing;
use tensorkiln_ir::kernel::Module;
use tensorkiln_ir::{Error, ErrorKind, Isa, Result};

pub use link::Jit;

/// A valid module, and the machine that it is compiled for.
pub struct Unit<'a> {
    module: &'a Module,
    isa: Isa,
    machine: OwnedTargetIsa,
    narrow: bool,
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
}

fn failed(cause: impl std::fmt::Display) -> Error {
    Error::of(ErrorKind::Internal, format!("Cranelift failed: {cause}"))
}

impl<'a> Unit<'a> {
    /// For code that runs in this process.
    pub fn for_host(module: &'a Module, isa: Isa) -> Result<Self> {
        Self::new(module, isa, Triple::host(), false)
    }

    /// For a position-independent object file.
    pub fn for_object(module: &'a Module, isa: Isa, triple: &Triple) -> Result<Self> {
        Self::new(module, isa, triple.clone(), true)
    }

    fn new(module: &'a Module, isa: Isa, triple: Triple, object: bool) -> Result<Self> {
        let mut shared = settings::builder();
        for (name, value) in [
            ("opt_level", "none"),
            ("enable_verifier", if cfg!(debug_assertions) { "true" } else { "false" }),
            ("is_pic", if object { "true" } else { "false" }),
            ("unwind_info", "false"),
            ("enable_probestack", "true"),
            ("probestack_strategy", "inline"),
        ] {
            shared.set(name, value).map_err(failed)?;
        }
        let mut machine = isa::lookup(triple).map_err(failed)?;
        extensions(isa).iter().try_for_each(|name| machine.enable(name)).map_err(failed)?;
        let machine = machine.finish(settings::Flags::new(shared)).map_err(failed)?;
        let imports: Vec<_> = module.imports().iter().map(|import| import.name).collect();
        let functions = module.functions.iter().map(|function| &*function.name);
        let data = module.data.iter().map(|(name, _)| &**name);
        let numbers =
            functions.chain(imports.iter().copied()).zip(0..).chain(data.zip(0..)).collect();
        Ok(Self {
            module,
            isa,
            machine,
            narrow: false,
            imports,
            numbers,
            contexts: Mutex::default(),
            encoder_contexts: Mutex::default(),
        })
    }

    /// Whether Cranelift itself compiles every function, in registers of 128 bits.
    pub fn narrow(self, narrow: bool) -> Self {
        Self { narrow, ..self }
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
            Compiled { position, bytes, relocations: relocations.collect() }
        })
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
        translate::function(self, &self.module.functions[position])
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
        let outcome = context.compile(&*self.machine, &mut ControlPlane::default());
        outcome.map_err(|error| failed(format!("in {name}: {:?}", error.inner)))?;
        let result = read(context.compiled_code().ok_or_else(|| failed("no code"))?, &context.func);
        spare().push(context);
        Ok(result)
    }
}

fn extensions(isa: Isa) -> Vec<&'static str> {
    let (base, added): (_, &[_]) = match isa {
        Isa::Sse2 | Isa::Neon => return Vec::new(),
        Isa::Sse42 => {
            (Isa::Sse2, &["has_sse3", "has_ssse3", "has_sse41", "has_sse42", "has_popcnt"])
        }
        Isa::Avx2 => {
            (Isa::Sse42, &["has_avx", "has_avx2", "has_fma", "has_bmi1", "has_bmi2", "has_lzcnt"])
        }
        Isa::Avx2Vnni => (Isa::Avx2, &["has_avx_vnni"]),
        Isa::Avx512 => (Isa::Avx2, &["has_avx512f", "has_avx512vl", "has_avx512dq"]),
        Isa::Avx512Vnni => (Isa::Avx512, &["has_avx512vnni"]),
        Isa::NeonDot => (Isa::Neon, &["has_dotprod"]),
    };
    [&extensions(base), added].concat()
}
