//! Internal to tensorkiln, with no stable interface: kernel IR to machine code through LLVM.
//!
//! Functions are translated to the text of LLVM's IR, which LLVM parses in a small part of the
//! time that it then takes to select instructions. So only `machine` links to LLVM, behind the
//! feature `llvm`. Kernels arrive vectorized and unrolled, and no pass here does either again.

mod arithmetic;
mod dot;
#[cfg(feature = "llvm")]
mod machine;
mod memory;
mod translate;

use std::collections::BTreeSet;
use std::fmt::Write;
use std::hash::Hash;

use target_lexicon::{BinaryFormat, Triple};
use tensorkiln_ir::kernel::{Module, Type};
use tensorkiln_ir::{Error, ErrorKind, Isa, Result, abi};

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

    pub(crate) fn emit(_: &Unit, _: &str, _: Option<Exported>, _: Output) -> Result<Vec<u8>> {
        Err(unavailable())
    }
}

/// Says which names other objects may see.
type Exported<'a> = &'a dyn Fn(&str) -> bool;

#[derive(Clone, Copy)]
enum Output {
    Text,
    Assembly,
    Object,
}

/// A valid module, and the machine that it is compiled for.
pub struct Unit<'a> {
    module: &'a Module,
    isa: Isa,
    triple: String,
    /// The processor whose timings order the instructions.
    tune: String,
    mach_o: bool,
    in_process: bool,
}

impl<'a> Unit<'a> {
    /// For code that the runtime's loader maps into this process. It reads ELF on every system.
    pub fn for_host(module: &'a Module, isa: Isa) -> Result<Self> {
        check_available()?;
        let triple =
            format!("{}-unknown-linux-gnu", if isa.is_arm() { "aarch64" } else { "x86_64" });
        Ok(Self {
            module,
            isa,
            triple,
            tune: machine::host_name(),
            mach_o: false,
            in_process: true,
        })
    }

    /// For a position-independent object file.
    pub fn for_object(module: &'a Module, isa: Isa, triple: &Triple) -> Result<Self> {
        check_available()?;
        let (mach_o, triple) = (triple.binary_format == BinaryFormat::Macho, triple.to_string());
        Ok(Self { module, isa, triple, tune: "generic".to_owned(), mach_o, in_process: false })
    }

    /// All that decides the code, beside the module and the instruction set.
    pub fn fingerprint(&self) -> impl Hash + '_ {
        let sources = [
            include_str!("arithmetic.rs"),
            include_str!("dot.rs"),
            include_str!("lib.rs"),
            include_str!("machine.rs"),
            include_str!("memory.rs"),
            include_str!("translate.rs"),
        ];
        (env!("CARGO_PKG_VERSION"), sources, machine::version(), &self.triple, &self.tune)
    }

    /// An object with the functions at these positions, and with the module's data if `data`.
    /// It refers to the module's other parts by name.
    pub fn part(&self, positions: &[usize], data: bool) -> Result<Vec<u8>> {
        let text = self.text(positions, &|_| true);
        machine::emit(self, &text, data.then_some(&|_| true), Output::Object)
    }

    /// An object file with every function of the module, and with `stubs`: exported functions
    /// given as machine code. Other names are local unless `exported` accepts them.
    pub fn object(&self, stubs: &[(String, Vec<u8>)], exported: Exported) -> Result<Vec<u8>> {
        let mut text = String::new();
        for (name, bytes) in stubs {
            let name = if self.mach_o { format!("_{name}") } else { name.clone() };
            let bytes = bytes.iter().map(u8::to_string).collect::<Vec<_>>().join(",");
            let mut lines = format!(".text\n.p2align 4\n.globl {name}\n{name}:\n.byte {bytes}");
            if !self.mach_o {
                let _ = write!(lines, "\n.type {name},@function\n.size {name},.-{name}");
            }
            text.extend(lines.lines().map(|line| format!("module asm \"{line}\"\n")));
        }
        text += &self.text(&self.all(), exported);
        machine::emit(self, &text, Some(exported), Output::Object)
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
        let bytes =
            machine::emit(self, &self.text(&self.all(), &|_| true), Some(&|_| true), output)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    fn all(&self) -> Vec<usize> {
        (0..self.module.functions.len()).collect()
    }

    /// Data is only declared here: as text it would be several times its size.
    fn text(&self, positions: &[usize], exported: Exported) -> String {
        let (mut text, mut declarations) = (String::new(), BTreeSet::new());
        let returned = |result: Option<Type>| result.map_or("void".to_owned(), type_name);
        let mut declare = |visibility, name: &str, parameters: Vec<Type>, result| {
            let parameters = parameters.into_iter().map(type_name).collect::<Vec<_>>().join(", ");
            let _ = writeln!(
                text,
                "declare {visibility} {} @\"{name}\"({parameters}) #1",
                returned(result)
            );
        };
        for import in self.module.imports() {
            declare("", import.name, import.parameters, import.result);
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
            let _ = writeln!(
                text,
                "@\"{name}\" = external dso_local constant [{length} x i8], align {alignment}"
            );
        }
        for function in positions.iter().map(|&position| &self.module.functions[position]) {
            let linkage = if exported(&function.name) { "dso_local" } else { "internal" };
            let _ = write!(
                text,
                "\ndefine {linkage} {} @\"{}\"",
                returned(function.result()),
                function.name
            );
            translate::function(function, self.isa, &mut text, &mut declarations);
        }
        text.extend(declarations.into_iter().map(|declaration| declaration + "\n"));
        let (bits, probes) = (
            32 * self.isa.lanes(),
            if self.mach_o { "" } else { "\"probe-stack\"=\"inline-asm\"" },
        );
        let _ = writeln!(
            text,
            "attributes #0 = {{ nounwind {probes} \"target-cpu\"=\"{}\" \"tune-cpu\"=\"{}\" \
             \"target-features\"=\"{}\" \"prefer-vector-width\"=\"{bits}\" \
             \"min-legal-vector-width\"=\"{bits}\" \"no-builtins\" }}\n\
             attributes #1 = {{ nounwind nobuiltin }}\n\
             !0 = !{{!\"branch_weights\", i32 1, i32 2000}}\n\
             !1 = !{{!\"branch_weights\", i32 2000, i32 1}}",
            self.cpu(),
            self.tune,
            self.features(),
        );
        text
    }

    fn cpu(&self) -> &'static str {
        match self.isa {
            Isa::Sse2 => "x86-64",
            Isa::Sse42 => "x86-64-v2",
            Isa::Avx2 | Isa::Avx2Vnni => "x86-64-v3",
            Isa::Avx512 | Isa::Avx512Vnni => "x86-64-v4",
            Isa::Neon | Isa::NeonDot => "generic",
        }
    }

    fn features(&self) -> String {
        let extension = match self.isa {
            Isa::Avx2Vnni => "+avxvnni",
            Isa::Avx512Vnni => "+avx512vnni",
            Isa::Neon => "+neon",
            Isa::NeonDot => "+neon,+dotprod",
            _ => "",
        };
        // macOS keeps this register for itself, which an ELF triple does not tell LLVM.
        let reserved = self.in_process && self.isa.is_arm() && !cfg!(target_os = "linux");
        format!("{extension}{}", if reserved { ",+reserve-x18" } else { "" })
    }
}
