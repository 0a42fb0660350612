//! Weights in other files, and the folder that a model may not leave.

use std::fs;
use std::path::Path;

use super::*;

/// A model whose outputs are the weights `a` and `b`, each `f32[2]`, with these entries.
fn with_external(entries: [&[(&str, &str)]; 2]) -> Vec<u8> {
    let mut stored = model(13, "const a f32[2] 0\nconst b f32[2] 0\noutput a b");
    for (tensor, entries) in stored.graph.as_mut().unwrap().initializers.iter_mut().zip(entries) {
        let entry =
            |&(key, value): &(&str, &str)| proto::Entry { key: key.into(), value: value.into() };
        (tensor.external_data, tensor.data_location) = (entries.iter().map(entry).collect(), 1);
        tensor.raw_data.clear();
    }
    stored.encode_to_vec()
}

fn at(location: &str) -> Vec<u8> {
    with_external([
        &[("location", location)],
        &[("location", location), ("offset", "9"), ("length", "8")],
    ])
}

/// The second weight lies at an odd offset.
fn weights() -> Vec<u8> {
    [&array("f32[2] 1 2").bytes()[..], &[0], array("f32[2] 3 4").bytes()].concat()
}

fn assert_read(model: Model) {
    let outputs = compiled(&model.import(&Options::default()).unwrap(), &[]).unwrap();
    assert_same(&outputs, &arrays(&["f32[2] 1 2", "f32[2] 3 4"]));
}

fn refused(path: &Path, location: &str) -> String {
    fs::write(path, at(location)).unwrap();
    Model::open(path).unwrap().import(&Options::default()).unwrap_err().to_string()
}

#[test]
fn packed_and_unaligned_weights_are_found_beside_the_model() {
    let folder = tempfile::tempdir().unwrap();
    let (path, inner) = (folder.path().join("mon modèle.onnx"), folder.path().join("poids é"));
    fs::create_dir(&inner).unwrap();
    fs::write(inner.join("w.bin"), weights()).unwrap();
    for location in ["poids é/w.bin", "./poids é/w.bin", "poids é\\w.bin"] {
        fs::write(&path, at(location)).unwrap();
        assert_read(Model::open(&path).unwrap());
    }
}

#[test]
fn a_model_in_memory_reads_only_what_is_lent() {
    let mut model = Model::from_bytes(Bytes::from_vec(at("Cargo.toml"))).unwrap();
    assert_says(model.import(&Options::default()).unwrap_err(), &["Cargo.toml", "lent"]);
    model.supply("Cargo.toml", Bytes::from_vec(weights()));
    assert_read(model);
}

#[test]
fn missing_short_and_outside_files_are_named() {
    let root = tempfile::tempdir().unwrap();
    let (folder, outside) = (root.path().join("model"), root.path().join("outside.bin"));
    fs::create_dir(&folder).unwrap();
    fs::write(&outside, weights()).unwrap();
    fs::write(folder.join("short.bin"), &weights()[..12]).unwrap();
    fs::write(folder.join("pointer.bin"), "version https://git-lfs.github.com/spec/v1\n").unwrap();
    let cases = [
        ("missing.bin", "cannot read"),
        ("short.bin", "truncated"),
        ("pointer.bin", "Git LFS"),
        ("../outside.bin", "free of `..`"),
        (outside.to_str().unwrap(), "relative"),
    ];
    for (location, cause) in cases {
        assert_says(refused(&folder.join("model.onnx"), location), &[".bin", cause]);
    }
}

#[cfg(unix)]
#[test]
fn links_are_followed_only_inside_the_folder_or_beside_the_real_model() {
    use std::os::unix::fs::symlink;

    let root = tempfile::tempdir().unwrap();
    let [blobs, snapshot] = ["blobs", "snapshot"].map(|name| root.path().join(name));
    [&blobs, &snapshot].into_iter().for_each(|folder| fs::create_dir(folder).unwrap());
    fs::write(blobs.join("1a"), at("w.bin")).unwrap();
    fs::write(blobs.join("2b"), weights()).unwrap();
    symlink("../blobs/1a", snapshot.join("model.onnx")).unwrap();
    symlink("../blobs/2b", snapshot.join("w.bin")).unwrap();
    symlink("../blobs", snapshot.join("door")).unwrap();
    assert_read(Model::open(&snapshot.join("model.onnx")).unwrap());
    for location in ["w.bin", "door/2b"] {
        assert_says(
            refused(&snapshot.join("plain.onnx"), location),
            &["outside the model's folder"],
        );
    }
}

#[test]
fn a_length_of_0_is_the_tensors_own() {
    let first = [("location", "w"), ("length", "0")];
    let stored = with_external([&first, &[("location", "w"), ("offset", "9"), ("length", "0")]]);
    let mut model = Model::from_bytes(Bytes::from_vec(stored)).unwrap();
    model.supply("w", Bytes::from_vec(weights()));
    assert_read(model);
}

#[test]
fn weights_written_after_the_model_was_opened_are_not_taken_for_its_own() {
    let folder = tempfile::tempdir().unwrap();
    let [path, data] = ["model.onnx", "w.bin"].map(|name| folder.path().join(name));
    fs::write(&path, at("w.bin")).unwrap();
    fs::write(&data, weights()).unwrap();
    let [imported, opened] = [(); 2].map(|()| Model::open(&path).unwrap());
    imported.import(&Options::default()).unwrap();
    fs::write(&data, [0; 40]).unwrap();
    assert_read(imported);
    assert_says(opened.import(&Options::default()).unwrap_err(), &["w.bin changed while"]);
}

#[cfg(unix)]
#[test]
fn either_file_may_be_in_a_hub_caches_shared_store() {
    let (own, shared) = ("hub/models--a--b/blobs", "hub/blobs/0a");
    for (model_in, data_in, is_allowed) in [
        (shared, "hub/blobs/f1", true),
        (own, shared, true),
        (shared, own, true),
        (shared, "other/blobs/f1", false),
        (own, "blobs/f1", false),
        (shared, "hub/blobs/keys", false),
        (shared, "hub", false),
    ] {
        let root = tempfile::tempdir().unwrap();
        let snapshot = root.path().join("hub/models--a--b/snapshots/c0ffee/onnx");
        fs::create_dir_all(&snapshot).unwrap();
        for (name, folder, contents) in [("m.onnx", model_in, at("w")), ("w", data_in, weights())] {
            let blob = root.path().join(folder).join(name);
            fs::create_dir_all(root.path().join(folder)).unwrap();
            fs::write(&blob, contents).unwrap();
            std::os::unix::fs::symlink(blob, snapshot.join(name)).unwrap();
        }
        let model = Model::open(&snapshot.join("m.onnx")).unwrap();
        match is_allowed {
            true => assert_read(model),
            false => assert_says(model.import(&Options::default()).unwrap_err(), &["outside"]),
        }
    }
}
