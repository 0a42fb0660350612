//! An ONNX file, through import and on to a verified program.

#![no_main]

use tensorkiln_import::onnx::{Model, Options};
use tensorkiln_ir::{Bytes, Cpu, Isa, Target};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let model = Model::from_bytes(Bytes::from_vec(data.to_vec()));
    let Ok(graph) = model.and_then(|model| model.import(&Options::default())) else { return };
    graph.verify().unwrap();
    let target = Target::full(Cpu::typical(Isa::Avx2));
    if let Ok(program) = tensorkiln_compiler::compile(&graph, &target, &Default::default()) {
        program.verify().unwrap();
    }
});
