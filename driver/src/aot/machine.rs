//! The machine that an object is built for, from the names that users give it.

use target_lexicon::{Aarch64Architecture, Architecture, BinaryFormat, PointerWidth, Triple};
use tensorkiln_ir::{Cpu, Error, Isa, Result, ensure};
use tensorkiln_runtime::host_cpu;

/// The names that compilers give to processors. An instruction set's own name is accepted too.
const PROCESSORS: [(Isa, &[&str]); 8] = [
    (Isa::Sse2, &["x86-64"]),
    (Isa::Sse42, &["x86-64-v2", "nehalem", "westmere", "sandybridge", "ivybridge"]),
    (Isa::Avx2, &["x86-64-v3", "haswell", "broadwell", "skylake", "znver1", "znver2", "znver3"]),
    (Isa::Avx2Vnni, &["alderlake", "raptorlake"]),
    (Isa::Avx512, &["x86-64-v4", "skylake-avx512"]),
    (Isa::Avx512Vnni, &["cascadelake", "icelake-server", "sapphirerapids", "znver4", "znver5"]),
    (Isa::Neon, &["armv8-a", "cortex-a53", "cortex-a72"]),
    (Isa::NeonDot, &["cortex-a76", "neoverse-n1", "neoverse-v1", "neoverse-v2", "apple-m1"]),
];

/// A system and a processor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Machine {
    /// x86-64 or aarch64, with ELF or Mach-O.
    pub triple: Triple,
    /// Of that architecture.
    pub cpu: Cpu,
}

impl Machine {
    /// With neither name, this machine; with only a target, that target's baseline. The processor
    /// `native` is this one. No instruction set above `max_isa` is chosen.
    pub fn named(target: Option<&str>, cpu: Option<&str>, max_isa: Option<Isa>) -> Result<Self> {
        let triple = target.map_or(Ok(Triple::host()), parse_triple)?;
        let arm = triple.architecture == Architecture::Aarch64(Aarch64Architecture::Aarch64);
        ensure!(
            (arm || triple.architecture == Architecture::X86_64)
                && matches!(triple.binary_format, BinaryFormat::Elf | BinaryFormat::Macho)
                && triple.pointer_width() == Ok(PointerWidth::U64),
            "cannot build for {triple}: targets are x86_64 and aarch64, with ELF or Mach-O, such as \
             aarch64-unknown-linux-gnu or x86_64-apple-darwin"
        );
        let mut cpu = match (target, cpu) {
            (None, None) | (_, Some("native")) => host_cpu(max_isa)?,
            (Some(_), None) => Cpu::typical(if arm { Isa::Neon } else { Isa::Sse2 }),
            (_, Some(name)) => Cpu::typical(processor(name, arm)?),
        };
        for isa in max_isa.into_iter().chain([cpu.isa]) {
            ensure!(isa.is_arm() == arm, "{isa} is not an instruction set of {triple}");
        }
        if let Some(cap) = max_isa.filter(|&cap| (cap as usize) < cpu.isa as usize) {
            // AVX-512 does not bring AVX-VNNI with it.
            cpu = Cpu::typical(if cap == Isa::Avx2Vnni { Isa::Avx2 } else { cap });
        }
        Ok(Self { triple, cpu })
    }

    /// The best instruction set among Rust's target features, separated by commas.
    pub fn isa_of_features(features: &str) -> Option<Isa> {
        let has =
            |wanted: &[&str]| wanted.iter().all(|name| features.split(',').any(|f| f == *name));
        let avx2 = has(&["avx2", "fma", "f16c", "bmi1", "bmi2", "lzcnt", "movbe"]);
        let avx512 = avx2 && has(&["avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"]);
        Isa::ALL.into_iter().rfind(|isa| match isa {
            Isa::Sse2 => has(&["sse2"]),
            Isa::Sse42 => has(&["sse4.2", "popcnt"]),
            Isa::Avx2 => avx2,
            Isa::Avx2Vnni => avx2 && has(&["avxvnni"]),
            Isa::Avx512 => avx512,
            Isa::Avx512Vnni => avx512 && has(&["avx512vnni"]),
            Isa::Neon => has(&["neon"]),
            Isa::NeonDot => has(&["dotprod"]),
        })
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
    let all = PROCESSORS.iter().flat_map(|&(isa, names)| {
        [isa.name()].into_iter().chain(names.iter().copied()).map(move |name| (isa, name))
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
