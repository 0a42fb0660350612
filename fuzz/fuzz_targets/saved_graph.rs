//! A saved graph. Its length and checksum are mended first, so that changes reach the reader.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let mut bytes = data.to_vec();
    if bytes.starts_with(b"TKGRAPH\0") && bytes.len() >= 32 {
        bytes[16..24].copy_from_slice(&(data.len() as u64).to_le_bytes());
        let checksum = crc32fast::hash(&bytes[16..]);
        bytes[12..16].copy_from_slice(&checksum.to_le_bytes());
    }
    if let Ok(saved) = tensorkiln::Graph::from_bytes(bytes).and_then(|graph| graph.to_bytes()) {
        tensorkiln::Graph::from_bytes(saved).unwrap();
    }
});
