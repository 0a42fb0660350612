//! Tensor files, as this project writes them and as other programs do.

use std::io::{Cursor, Write};

use prost::Message;
use tensorkiln_import::onnx::proto;
use tensorkiln_import::tensors::Contents::{Numbers, Texts};
use tensorkiln_import::tensors::{self, npy, pb, safetensors};
use tensorkiln_ir::{Array, Bytes, DType, FileAccess, Result, Scalar};

use crate::onnx::array;

fn written(write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Bytes {
    let mut bytes = Vec::new();
    write(&mut bytes).unwrap();
    Bytes::from_vec(bytes)
}

fn whole(entries: Result<Vec<tensors::Entry>>) -> Vec<(String, Array)> {
    entries.unwrap().into_iter().map(|(name, array)| (name, array.unwrap())).collect()
}

fn npy_file(header: &str, data: &[u8]) -> Bytes {
    let length = (header.len() as u32).to_le_bytes();
    Bytes::from_vec([b"\x93NUMPY\x02\x00", &length[..], header.as_bytes(), data].concat())
}

#[test]
fn every_type_and_shape_survives_each_format() {
    for dtype in DType::ALL {
        for shape in [vec![], vec![3], vec![2, 0], vec![2, 1, 3]] {
            let array = Array::from_fn(dtype, shape, |at| Scalar::from_i64(dtype, at as i64 - 1));
            let named =
                vec![("a \"b\"/é".to_owned(), array.clone()), (String::new(), array.clone())];
            assert_eq!(
                pb::read(&written(|out| pb::write(&named[0].0, &array, out))).unwrap(),
                (named[0].0.clone(), Numbers(array.clone()))
            );
            let mut read =
                whole(safetensors::read(&written(|out| safetensors::write(&named, out))));
            read.sort_by(|a, b| b.0.cmp(&a.0));
            assert_eq!(read, named);
            if dtype == DType::BF16 {
                assert!(
                    npy::write(&array, &mut Vec::new()).unwrap_err().to_string().contains("bf16")
                );
            } else {
                assert_eq!(
                    npy::read(&written(|out| npy::write(&array, out))).unwrap(),
                    Numbers(array)
                );
            }
        }
    }
}

#[test]
fn npy_may_be_column_major_and_big_endian() {
    let header = "{'descr': '>i2', 'fortran_order': True, 'shape': (2L, 3L), }\n";
    let file = npy_file(header, &[0, 1, 0, 4, 0, 2, 0, 5, 0, 3, 1, 0]);
    assert_eq!(npy::read(&file).unwrap(), Numbers(array("i16[2,3] 1 2 3 4 5 256")));
}

#[test]
fn npy_of_anything_but_numbers_is_refused() {
    let cases = [
        ("{'descr': '|O', 'fortran_order': False, 'shape': (1,)}", "\"|O\""),
        ("{'descr': [('a', '<f4')], 'fortran_order': False, 'shape': (1,)}", "records"),
        ("{'descr': '<f4', 'fortran_order': False, 'shape': (-1,)}", "malformed"),
        ("{'descr': '<f4', 'fortran_order': False, 'shape': (3,)}", "12 bytes, not 4"),
        ("{'descr': '<f4', 'fortran_order': True, 'shape': (4294967296, 4294967296)}", "too large"),
    ];
    for (header, cause) in cases {
        let message = npy::read(&npy_file(header, &[0; 4])).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn npz_may_be_compressed() {
    let named = [("x".to_owned(), array("f32[2] 1 2")), ("ids/é".to_owned(), array("i64[9] 7"))];
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for ((name, array), method) in
        named.iter().zip([zip::CompressionMethod::Stored, zip::CompressionMethod::Deflated])
    {
        let options = zip::write::SimpleFileOptions::default().compression_method(method);
        archive.start_file(format!("{name}.npy"), options).unwrap();
        npy::write(array, &mut archive).unwrap();
    }
    let folder = tempfile::tempdir().unwrap();
    let (path, bytes) =
        (folder.path().join("my inputs.NPZ"), archive.finish().unwrap().into_inner());
    std::fs::write(&path, &bytes).unwrap();
    assert_eq!(whole(tensors::read(&path, FileAccess::Snapshot)), named);
    assert!(npy::read_archive(&Bytes::from_vec(bytes[..100].to_vec())).is_err());
}

#[test]
fn pb_may_hold_typed_fields_in_place_of_raw_bytes() {
    let pair = |data_type| proto::Tensor { dims: vec![2], data_type, ..Default::default() };
    let cases = [
        (proto::Tensor { float_data: vec![1.5, -2.0], ..pair(1) }, "f32[2] 1.5 -2"),
        (proto::Tensor { int32_data: vec![-3, 4], ..pair(3) }, "i8[2] -3 4"),
        (proto::Tensor { int32_data: vec![0x3C00, 0xC000], ..pair(10) }, "f16[2] 1 -2"),
        (proto::Tensor { uint64_data: vec![7, 4_000_000_000], ..pair(12) }, "u32[2] 7 4000000000"),
    ];
    for (stored, want) in cases {
        assert_eq!(
            pb::read(&Bytes::from_vec(stored.encode_to_vec())).unwrap().1,
            Numbers(array(want))
        );
    }
}

#[test]
fn no_prefix_of_a_file_is_read_as_a_tensor() {
    let x = array("f32[3] 1 2 3");
    let prefixes = |file: Bytes| (0..file.len()).map(move |length| file.slice(0..length).unwrap());
    assert!(prefixes(written(|out| npy::write(&x, out))).all(|cut| npy::read(&cut).is_err()));
    assert!(prefixes(written(|out| pb::write("x", &x, out))).all(|cut| pb::read(&cut).is_err()));
    let table = written(|out| safetensors::write(&[("x".into(), x.clone())], out));
    assert!(prefixes(table).all(|cut| safetensors::read(&cut).is_err()));
}

#[test]
fn an_entry_that_is_no_tensor_spoils_no_other() {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    let text = npy_file("{'descr': '|S4', 'fortran_order': False, 'shape': ()}", b"a\0\0\0");
    let x = written(|out| npy::write(&array("f32[1] 2"), out));
    for (name, contents) in [("label.npy", &text[..]), ("x.npy", &x), ("README", b"hello")] {
        archive.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
        archive.write_all(contents).unwrap();
    }
    let read = npy::read_archive(&Bytes::from_vec(archive.finish().unwrap().into_inner())).unwrap();
    assert!(read[0].1.as_ref().unwrap_err().to_string().contains("\"|S4\" is not supported"));
    assert_eq!((&read[1].1, read[2].1.is_err()), (&Ok(Numbers(array("f32[1] 2"))), true));

    let header = r#"{"a":{"dtype":"F8_E4M3","shape":[1],"data_offsets":[0,1]},
                     "b":{"dtype":"U8","shape":[1],"data_offsets":[1,2]}}"#;
    let file = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[0, 7]].concat();
    let read = safetensors::read(&Bytes::from_vec(file)).unwrap();
    assert_eq!((read[0].1.is_err(), &read[1].1), (true, &Ok(array("u8[1] 7"))));
}

#[test]
fn text_survives_npy_and_pb() {
    let texts = ["red", "", "grün 数", "a"];
    let wanted = Texts { shape: vec![2, 2], texts: texts.map(String::from).into() };
    assert_eq!(npy::read(&written(|out| npy::write_texts(&[2, 2], &texts, out))).unwrap(), wanted);
    assert_eq!(
        pb::read(&written(|out| pb::write_texts("x", &[2, 2], &texts, out))).unwrap().1,
        wanted
    );
}
