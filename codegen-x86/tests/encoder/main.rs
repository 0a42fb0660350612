//! Tests of the encoder by itself. The driver's tests also run it on every kernel file and graph.

#![cfg(all(target_arch = "x86_64", target_os = "linux"))]
#![allow(unsafe_code)]

mod conventions;
mod division;
mod generator;
mod native;
mod random;

use tensorkiln_codegen_x86::{Convention, Machine};
use tensorkiln_ir::Isa;

const ISAS: [Isa; 4] = [Isa::Avx2, Isa::Avx2Vnni, Isa::Avx512, Isa::Avx512Vnni];

fn machine(isa: Isa, convention: Convention) -> Machine {
    Machine { isa, convention, near_imports: false }
}

fn runs_here(isa: Isa) -> bool {
    use std::arch::is_x86_feature_detected as has;
    match isa {
        Isa::Avx2 => has!("avx2") && has!("fma") && has!("f16c") && has!("bmi2"),
        Isa::Avx2Vnni => has!("avxvnni"),
        Isa::Avx512 => has!("avx512bw") && has!("avx512dq") && has!("avx512vl"),
        _ => runs_here(Isa::Avx512) && has!("avx512vnni"),
    }
}
