//! A GGUF file, as far as the hyperparameters that it states.

#![no_main]

use tensorkiln_import::decoder::Hyperparameters;
use tensorkiln_import::decoder::gguf::Gguf;
use tensorkiln_ir::Bytes;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if let Ok(file) = Gguf::parse(&Bytes::from_vec(data.to_vec())) {
        let _ = Hyperparameters::from_gguf(&file);
    }
});
