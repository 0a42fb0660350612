//! The disk cache of LLVM's code, and the tiering that swaps that code in.

#![cfg(feature = "llvm")]

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tensorkiln_driver::runtime::{CallOptions, Input, Workspace};
use tensorkiln_driver::{Backend, Cache, Options, compile};
use tensorkiln_ir::Graph;

use crate::models::*;

fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
}

fn private_folder() -> tempfile::TempDir {
    tempfile::tempdir().inspect(|folder| set_mode(folder.path(), 0o700)).unwrap()
}

fn check(graph: &Graph, inputs: &[tensorkiln_ir::Array], cache: &Cache) {
    let options = Options { cache: Some(cache.clone()), ..options(Backend::Llvm, 2) };
    assert_eq!(
        contents(&compile(graph, &options).unwrap().call(inputs).unwrap()),
        expected(graph, inputs)
    );
}

#[test]
fn an_entry_serves_other_weights_and_a_damaged_one_is_a_miss() {
    let folder = private_folder();
    let (cache, inputs) = (Cache::at(folder.path()), dense_inputs(2));
    check(&dense(0), &inputs, &cache);
    let [entry] = &entries(folder.path())[..] else { panic!("not one entry") };
    // A miss replaces the file.
    let (written, whole) = (entry.metadata().unwrap().ino(), fs::read(entry).unwrap());
    check(&dense(1), &inputs, &cache);
    assert_eq!((entry.metadata().unwrap().ino(), entries(folder.path()).len()), (written, 1));
    let mut flipped = whole.clone();
    flipped[whole.len() / 4] ^= 1;
    for damaged in [&flipped[..], &whole[..whole.len() - 9], &[]] {
        fs::write(entry, damaged).unwrap();
        check(&dense(0), &inputs, &cache);
        assert_eq!(fs::read(entry).unwrap(), whole);
    }
}

#[test]
fn the_cache_stays_within_its_size_under_concurrent_use() {
    let (folder, inputs) = (private_folder(), [pattern(&[9], 0)]);
    let mut cache = Cache::at(folder.path());
    check(&scale(2.0), &inputs, &cache);
    cache.max_bytes = entries(folder.path())[0].metadata().unwrap().len() * 5 / 2;
    fs::write(folder.path().join("notes.txt"), "not ours").unwrap();
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| (3..8).for_each(|factor| check(&scale(factor.into()), &inputs, &cache)));
        }
    });
    check(&scale(11.0), &inputs, &cache);
    assert!(
        (2..=3).contains(&entries(folder.path()).len()) && folder.path().join("notes.txt").exists()
    );
    check(&scale(2.0), &inputs, &Cache::at(folder.path().join("notes.txt/cannot be made")));
}

#[test]
fn what_another_user_could_have_written_is_not_run() {
    let (parent, inputs) = (private_folder(), [pattern(&[9], 0)]);
    let cache = Cache::at(parent.path().join("cache"));
    check(&scale(2.0), &inputs, &cache);
    let entry = &entries(&cache.directory)[0];
    // A hit marks the entry as used, and a miss replaces it or leaves it alone.
    let is_hit = || {
        let file = fs::File::open(entry).unwrap();
        file.set_modified(std::time::UNIX_EPOCH).unwrap();
        check(&scale(2.0), &inputs, &cache);
        file.metadata().unwrap().mtime() != 0
    };
    assert!(is_hit());
    for (path, mode) in [
        (entry.as_path(), 0o620),
        (&cache.directory, 0o770),
        (&cache.directory, 0o1777),
        (parent.path(), 0o777),
    ] {
        set_mode(path, mode);
        assert!(!is_hit() && cache.refusal().is_some() == path.is_dir(), "{path:?} {mode:o}");
        set_mode(path, 0o700);
    }
    set_mode(parent.path(), 0o1777);
    assert!(is_hit());
    // Only root can give a file away.
    for path in [entry, &cache.directory] {
        assert!(std::os::unix::fs::chown(path, Some(54321), None).is_err() || !is_hit());
    }
}

#[test]
fn tiering_answers_at_once_and_then_from_llvm() {
    let (graph, inputs) = (dense(0), dense_inputs(7));
    let (compiled, wanted) =
        (compile(&graph, &options(Backend::Tiered, 2)).unwrap(), expected(&graph, &inputs));
    let mut workspace = Workspace::default();
    let mut call = || {
        let call = compiled.prepare_in(&mut workspace, inputs.iter().map(Input::from)).unwrap();
        contents(&call.run(CallOptions::default()).unwrap())
    };
    assert_eq!(call(), wanted);
    compiled.wait().unwrap();
    assert_eq!((compiled.backend(), call()), (Backend::Llvm, wanted));
}
