//! Internal to tensorkiln, with no stable interface: kernel IR to machine code through LLVM.
//!
//! Functions are translated to the text of LLVM's IR, which LLVM parses in a small part of the
//! time that it then takes to select instructions. So only `machine` links to LLVM, behind the
//! feature `llvm`. Kernels arrive vectorized and unrolled, and no pass here does either again.

mod arithmetic;
mod by_lane;
mod dot;
#[cfg(feature = "llvm")]
mod machine;
mod memory;
mod translate;

use std::collections::BTreeSet;
use std::fmt::Write;
use std::hash::Hash;

use target_lexicon::{BinaryFormat, Environment, OperatingSystem, Triple};
use tensorkiln_ir::kernel::{Module, Type};
use tensorkiln_ir::{Error, ErrorKind, Isa, ObjectPlan, Result, abi};

use translate::type_name;

/// Fails, saying what to do, if this build has no LLVM.
pub fn check_available() -> Result<()> {
    if cfg!(feature = "llvm") { Ok(()) } else { Err(unavailable()) }
}

fn unavailable() -> Error {
    Error::of(
        ErrorKind::Unsupported,
        "this build has no LLVM back end\n  help: install LLVM 22 (on Debian, llvm-22-dev), and \
         build with `--features llvm`",
    )
}

#[cfg(not(feature = "llvm"))]
mod machine {
    use super::*;

    pub(crate) fn host_name() -> String {
        String::new()
    }

    pub(crate) fn version() -> (u32, u32, u32) {
        (0, 0, 0)
    }

    pub(crate) fn emit(_: &Unit, _: &str, _: bool, _: Output) -> Result<Vec<u8>> {
        Err(unavailable())
    }
}

#[derive(Clone, Copy)]
enum Output {
    Text,
    Assembly,
    Object,
}

/// A valid module, and the machine that it is compiled for.
pub struct Unit<'a> {
    module: &'a Module,
    /// `None` for code that runs in this process.
    plan: Option<&'a ObjectPlan>,
    /// Of each function.
    isas: Vec<Isa>,
    /// What every function may use.
    common_isa: Isa,
    triple: String,
    /// The processor whose timings order the instructions.
    tune: String,
}

impl<'a> Unit<'a> {
    /// For code that the runtime's loader maps into this process.
    pub fn for_host(module: &'a Module, isa: Isa) -> Result<Self> {
        Self::for_loader(module, isa, cfg!(windows))
    }

    /// For the loader on Windows or on any other system. It is ELF on all, and differs only in its
    /// calling convention.
    pub fn for_loader(module: &'a Module, isa: Isa, is_windows: bool) -> Result<Self> {
        check_available()?;
        let triple = match (isa.is_arm(), is_windows) {
            (true, _) => "aarch64-unknown-linux-gnu",
            (false, true) => "x86_64-pc-windows-elf",
            (false, false) => "x86_64-unknown-linux-gnu",
        };
        let (isas, tune) = (vec![isa; module.functions.len()], machine::host_name());
        Ok(Self { module, plan: None, isas, common_isa: isa, triple: triple.to_owned(), tune })
    }

    /// For an object file.
    pub fn for_object(plan: &'a ObjectPlan) -> Result<Self> {
        check_available()?;
        let is_common = |isa: &Isa| plan.isas.iter().all(|own| own.includes(*isa));
        let common_isa = Isa::ALL.into_iter().rfind(is_common);
        Ok(Self {
            module: &plan.module,
            plan: Some(plan),
            isas: plan.isas.clone(),
            common_isa: common_isa.ok_or_else(|| Error::new("an object has one architecture"))?,
            triple: with_system_version(&plan.triple),
            tune: "generic".to_owned(),
        })
    }

    /// All that decides the code, apart from the module and the instruction set.
    pub fn fingerprint(&self) -> impl Hash + '_ {
        let sources = (env!("CARGO_PKG_VERSION"), env!("TENSORKILN_SOURCE_HASH"));
        (sources, machine::version(), &self.triple, &self.tune)
    }

    /// An object with the functions at these positions, and with the module's data if `data`.
    /// It refers to the module's other parts by name.
    pub fn part(&self, positions: &[usize], data: bool) -> Result<Vec<u8>> {
        machine::emit(self, &self.text(positions), data, Output::Object)
    }

    /// An object with all of the module.
    pub fn object(&self) -> Result<Vec<u8>> {
        self.part(&self.all(), true)
    }

    /// The module as LLVM's IR, after the passes.
    pub fn optimized_text(&self) -> Result<String> {
        self.listing(Output::Text)
    }

    /// The module's machine instructions.
    pub fn assembly(&self) -> Result<String> {
        self.listing(Output::Assembly)
    }

    fn listing(&self, output: Output) -> Result<String> {
        let bytes = machine::emit(self, &self.text(&self.all()), true, output)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    fn all(&self) -> Vec<usize> {
        (0..self.module.functions.len()).collect()
    }

    fn is_exported(&self, name: &str) -> bool {
        self.plan.is_none_or(|plan| plan.is_exported(name))
    }

    fn format(&self) -> BinaryFormat {
        self.plan.map_or(BinaryFormat::Elf, ObjectPlan::format)
    }

    /// The plan's stubs, as assembly at the top of the module.
    fn stubs(&self) -> String {
        let prefix = if self.format() == BinaryFormat::Macho { "_" } else { "" };
        let stubs = self.plan.iter().flat_map(|plan| &plan.stubs).flat_map(|(name, bytes)| {
            let bytes = Vec::from_iter(bytes.iter().map(u8::to_string)).join(",");
            [".text".to_owned(), format!("{prefix}{name}:"), format!(".byte {bytes}")]
        });
        stubs.map(|line| format!("module asm \"{line}\"\n")).collect()
    }

    /// Data is only declared here: as text it would be several times its size.
    fn text(&self, positions: &[usize]) -> String {
        let (mut text, mut declarations) = (self.stubs(), BTreeSet::new());
        let returned = |result: Option<Type>| result.map_or("void".to_owned(), type_name);
        let mut declare = |visibility, name: &str, parameters: Vec<Type>, result| {
            let parameters = parameters.into_iter().map(type_name).collect::<Vec<_>>().join(", ");
            let _ = writeln!(
                text,
                "declare {visibility} {} @\"{name}\"({parameters}) nounwind nobuiltin",
                returned(result)
            );
        };
        for import in self.module.imports() {
            let is_stub = self.plan.is_some_and(|plan| plan.stub(import.name).is_some());
            declare(
                if is_stub { "dso_local" } else { "" },
                import.name,
                import.parameters,
                import.result,
            );
        }
        let here: BTreeSet<_> = positions.iter().collect();
        for (position, function) in self.module.functions.iter().enumerate() {
            if !here.contains(&position) {
                let parameters = function.parameters.iter().map(|&var| function.types[var]);
                declare("hidden", &function.name, parameters.collect(), function.result());
            }
        }
        for (name, bytes) in &self.module.data {
            let (length, alignment) = (bytes.len(), abi::ALIGNMENT);
            let is_variable = self.plan.is_some_and(|plan| plan.is_variable(name));
            let kind = if is_variable { "global" } else { "constant" };
            let _ = writeln!(
                text,
                "@\"{name}\" = external dso_local {kind} [{length} x i8], align {alignment}"
            );
        }
        for &position in positions {
            let function = &self.module.functions[position];
            let linkage = if self.is_exported(&function.name) { "dso_local" } else { "internal" };
            let _ = write!(
                text,
                "\ndefine {linkage} {} @\"{}\"",
                returned(function.result()),
                function.name
            );
            translate::function(function, self.isas[position], &mut text, &mut declarations);
        }
        text.extend(declarations.into_iter().map(|declaration| declaration + "\n"));
        for isa in Isa::ALL.into_iter().filter(|isa| self.isas.contains(isa)) {
            let _ = writeln!(text, "attributes #{} = {{ {} }}", isa as usize, self.attributes(isa));
        }
        text += "!0 = !{!\"branch_weights\", i32 1, i32 2000}\n";
        text += "!1 = !{!\"branch_weights\", i32 2000, i32 1}\n";
        if self.has_landing_pads() {
            // This writes the note without which a linker turns branch target identification off.
            text += "!llvm.module.flags = !{!2}\n";
            text += "!2 = !{i32 8, !\"branch-target-enforcement\", i32 1}\n";
        }
        text
    }

    fn has_landing_pads(&self) -> bool {
        self.plan.is_some() && self.common_isa.is_arm() && self.format() == BinaryFormat::Elf
    }

    /// Those of each function for `isa`.
    fn attributes(&self, isa: Isa) -> String {
        // The other systems have a function of their own that probes the stack.
        let probes_inline = self.format() == BinaryFormat::Elf && !self.triple.contains("windows");
        let optional = [
            (self.plan.is_some(), "uwtable"),
            (probes_inline, r#""probe-stack"="inline-asm""#),
            (self.has_landing_pads(), r#""branch-target-enforcement""#),
            // Apple's tools walk the stack by frame pointers.
            (self.format() == BinaryFormat::Macho && isa.is_arm(), r#""frame-pointer"="non-leaf""#),
        ];
        let optional = Vec::from_iter(optional.iter().filter(|it| it.0).map(|it| it.1)).join(" ");
        let (bits, tune, cpu, features) =
            (32 * isa.lanes(), &self.tune, cpu(isa), self.features(isa));
        format!(
            "nounwind {optional} \"target-cpu\"=\"{cpu}\" \"tune-cpu\"=\"{tune}\" \
             \"target-features\"=\"{features}\" \"prefer-vector-width\"=\"{bits}\" \
             \"min-legal-vector-width\"=\"{bits}\" \"no-builtins\""
        )
    }

    fn features(&self, isa: Isa) -> String {
        // Most systems but Linux keep this register for themselves, and the loader takes ELF there too.
        let is_linux_process = self.plan.is_none() && cfg!(target_os = "linux");
        let reserved = (isa.is_arm() && !is_linux_process).then_some("reserve-x18");
        let names = isa.features().map(|feature| feature.llvm).chain(reserved);
        Vec::from_iter(names.map(|name| format!("+{name}"))).join(",")
    }
}

/// LLVM's name for a processor with no features beyond its architecture's.
fn cpu(isa: Isa) -> &'static str {
    if isa.is_arm() { "generic" } else { "x86-64" }
}

/// LLVM writes `LC_BUILD_VERSION`, which Apple's linker asks for, only for a triple with a version.
fn with_system_version(triple: &Triple) -> String {
    let system = match triple.operating_system {
        OperatingSystem::Darwin(None) | OperatingSystem::MacOSX(None) => "macosx10.14",
        OperatingSystem::IOS(None) => "ios12.0",
        OperatingSystem::TvOS(None) => "tvos12.0",
        _ => return triple.to_string(),
    };
    let environment = match triple.environment {
        Environment::Sim => "-simulator",
        Environment::Macabi => "-macabi",
        _ => "",
    };
    format!("{}-apple-{system}{environment}", triple.architecture)
}
