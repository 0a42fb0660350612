//! An ONNX file, through import and the compiler to a call.

#![no_main]

mod run;

use tensorkiln_import::onnx::{Model, Options};
use tensorkiln_ir::Bytes;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let model = Model::from_bytes(Bytes::from_vec(data.to_vec()));
    let Ok(graph) = model.and_then(|model| model.import(&Options::default())) else { return };
    graph.verify().unwrap();
    run::compile_and_run(&graph, data);
});
