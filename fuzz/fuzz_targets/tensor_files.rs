//! Each format of tensor files. What is read must survive being written.

#![no_main]

use tensorkiln_import::tensors::{npy, pb, safetensors};
use tensorkiln_ir::Bytes;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let bytes = Bytes::from_vec(data.to_vec());
    let named = [npy::read_archive(&bytes), safetensors::read(&bytes)].into_iter().flatten();
    let arrays = named.flatten().flat_map(|(_, array)| array);
    let arrays = arrays.chain(pb::read(&bytes).map(|(_, array)| array));
    for array in arrays.chain(npy::read(&bytes)) {
        let mut written = Vec::new();
        pb::write("", &array, &mut written).unwrap();
        let (_, read) = pb::read(&Bytes::from_vec(written)).unwrap();
        assert!(read.ty() == array.ty() && read.bytes()[..] == array.bytes()[..]);
    }
});
