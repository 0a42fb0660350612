//! A saved graph, through the reader and the compiler to a call.
//!
//! The input is the file's description. Its header is made here, so that changes reach the reader.

#![no_main]

mod run;

use tensorkiln::{Graph, internal};

/// What the description's constants hold.
const ELEMENT_BYTES: usize = 1 << 16;

libfuzzer_sys::fuzz_target!(|description: &[u8]| {
    let mut bytes = [&b"TKGRAPH\0\x01"[..], &[0; 23], description].concat();
    bytes.resize(bytes.len().next_multiple_of(64), 0);
    bytes.extend((0..ELEMENT_BYTES).map(|at| u8::from(at % 8 == 0)));
    let length = bytes.len() as u64;
    bytes[16..24].copy_from_slice(&length.to_le_bytes());
    bytes[24..32].copy_from_slice(&(description.len() as u64).to_le_bytes());
    let checksum = crc32fast::hash(&bytes[16..]);
    bytes[12..16].copy_from_slice(&checksum.to_le_bytes());
    let Ok(graph) = Graph::from_bytes(bytes) else { return };
    if let Ok(saved) = graph.to_bytes() {
        Graph::from_bytes(saved).unwrap();
    }
    run::compile_and_run(internal::ir_graph(&graph), description);
});
