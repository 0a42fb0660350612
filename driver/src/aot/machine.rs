//! The machine that an object is built for, from the names that users give it.

use target_lexicon::{
    Aarch64Architecture, Architecture, BinaryFormat, OperatingSystem, PointerWidth, Triple,
};
use tensorkiln_ir::{Cpu, Error, Isa, Result, ensure};
use tensorkiln_runtime::host_cpu;

/// What an x86-64 object has code for if no processor is named, best first.
const PORTABLE: [Isa; 5] = [Isa::Avx512Vnni, Isa::Avx512, Isa::Avx2Vnni, Isa::Avx2, Isa::Sse2];

/// A system, and the processors to generate code for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Machine {
    /// x86-64 with ELF, Mach-O or COFF, or aarch64 with ELF or Mach-O.
    pub triple: Triple,
    /// Of that architecture, best first. An object runs the first that the processor can.
    pub cpus: Vec<Cpu>,
}

impl Machine {
    /// With neither name, this machine; with only a target, every processor of it. The processor
    /// `native` is this one. No instruction set above `max_isa` is chosen.
    pub fn named(target: Option<&str>, cpu: Option<&str>, max_isa: Option<Isa>) -> Result<Self> {
        let triple = target.map_or(Ok(Triple::host()), parse_triple)?;
        let arm = triple.architecture == Architecture::Aarch64(Aarch64Architecture::Aarch64);
        let is_known = match triple.binary_format {
            BinaryFormat::Elf | BinaryFormat::Macho => {
                arm || triple.architecture == Architecture::X86_64
            }
            BinaryFormat::Coff => {
                triple.architecture == Architecture::X86_64
                    && triple.operating_system == OperatingSystem::Windows
            }
            _ => false,
        };
        ensure!(
            is_known && triple.pointer_width() == Ok(PointerWidth::U64),
            Unsupported,
            "cannot build for {triple}: targets are x86_64 and aarch64 with ELF or Mach-O, and x86_64 \
             Windows, such as aarch64-unknown-linux-gnu or x86_64-pc-windows-msvc"
        );
        let is_portable = target.is_some() && cpu.is_none() && !arm;
        let mut cpu = match (target, cpu) {
            (None, None) | (_, Some("native")) => host_cpu(max_isa)?,
            (Some(_), None) => Cpu::typical(if arm { Isa::Neon } else { Isa::Sse2 }),
            (_, Some(name)) => Cpu::typical(processor(name, arm)?),
        };
        for isa in max_isa.into_iter().chain([cpu.isa]) {
            ensure!(isa.is_arm() == arm, "{isa} is not an instruction set of {triple}");
        }
        if is_portable {
            let isas = PORTABLE
                .into_iter()
                .filter(|&isa| max_isa.is_none_or(|cap| isa as usize <= cap as usize));
            return Ok(Self { triple, cpus: isas.map(Cpu::typical).collect() });
        }
        let capped = max_isa.and_then(|cap| cap.best_up_to(|isa| cpu.isa.includes(isa)));
        if let Some(isa) = capped.filter(|&isa| isa != cpu.isa) {
            cpu = Cpu::typical(isa);
        }
        Ok(Self { triple, cpus: vec![cpu] })
    }

    /// The instruction set that a crate with these target features, separated by commas, is built for.
    /// `None` for x86-64 below AVX2, which is Rust's default and so no choice of a processor.
    pub fn isa_of_features(features: &str) -> Option<Isa> {
        let has = |name: &str| features.split(',').any(|feature| feature == name);
        let best =
            Isa::ALL.into_iter().rfind(|isa| isa.features().all(|feature| has(feature.name)));
        best.filter(|isa| isa.is_arm() || isa.includes(Isa::Avx2))
    }

    /// Whether objects are Mach-O.
    pub fn is_apple(&self) -> bool {
        self.triple.binary_format == BinaryFormat::Macho
    }
}

fn parse_triple(name: &str) -> Result<Triple> {
    name.parse().map_err(|cause| {
        Error::new(format!("{name:?} is not a target such as aarch64-unknown-linux-gnu: {cause}"))
    })
}

fn processor(name: &str, arm: bool) -> Result<Isa> {
    let all = Isa::ALL.into_iter().flat_map(|isa| {
        [isa.name()]
            .into_iter()
            .chain(isa.processors().iter().copied())
            .map(move |name| (isa, name))
    });
    all.clone().find(|(_, known)| known.eq_ignore_ascii_case(name)).map(|(isa, _)| isa).ok_or_else(
        || {
            let known: Vec<_> =
                all.filter(|(isa, _)| isa.is_arm() == arm).map(|(_, name)| name).collect();
            Error::new(format!(
                "unknown processor {name:?}\n  help: use one of native, {}",
                known.join(", ")
            ))
        },
    )
}
