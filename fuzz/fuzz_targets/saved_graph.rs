//! A saved graph, through the reader and the compiler to a call.
//!
//! The input is the file's description. Its header is made here, so that changes reach the reader.

#![no_main]

mod run;

use serde_json::Value as Json;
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

/// Numbers at which sizes, positions and their products go wrong.
const NUMBERS: [i64; 12] = [0, 1, 2, 3, -1, -2, 7, 1 << 20, 1 << 32, 1 << 62, i64::MAX, i64::MIN];

/// The pointer of each part of `json`.
fn parts(json: &Json, pointer: String, all: &mut Vec<String>) {
    match json {
        Json::Array(items) => {
            items.iter().zip(0..).for_each(|(it, at)| parts(it, format!("{pointer}/{at}"), all))
        }
        Json::Object(fields) => {
            fields.iter().for_each(|(key, it)| parts(it, format!("{pointer}/{key}"), all))
        }
        _ => {}
    }
    all.push(pointer);
}

// Few changes to the bytes leave JSON, so most changes are made to its tree.
libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, most: usize, seed: u32| {
    let parsed = serde_json::from_slice::<Json>(&data[..size]).ok().filter(|_| seed % 8 > 0);
    let Some(mut json) = parsed else { return libfuzzer_sys::fuzzer_mutate(data, size, most) };
    let (mut below, mut all) = (run::dice(seed), Vec::new());
    parts(&json, String::new(), &mut all);
    let other = json.pointer(&all[below(all.len())]).cloned().unwrap_or_default();
    if let Some(part) = json.pointer_mut(&all[below(all.len())]) {
        match (&mut *part, below(3)) {
            (Json::Number(number), 0) => {
                *part = number.as_i64().unwrap_or(0).wrapping_add(below(3) as i64 - 1).into()
            }
            (Json::Number(_), 1) => *part = NUMBERS[below(NUMBERS.len())].into(),
            (Json::Array(items), 0) if !items.is_empty() => _ = items.remove(below(items.len())),
            _ => *part = other,
        }
    }
    let text = json.to_string();
    if text.len() > most {
        return size;
    }
    data[..text.len()].copy_from_slice(text.as_bytes());
    text.len()
});
