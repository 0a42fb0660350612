//! A params file: its header, its description and its summary.

#![no_main]

use tensorkiln_driver::aot::ParamsFile;
use tensorkiln_ir::Bytes;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if let Ok(file) = ParamsFile::new(Bytes::from_vec(data.to_vec())) {
        let _ = (file.verify(), file.to_string());
    }
});
