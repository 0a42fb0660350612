//! Files that change while they are in use, and files that must not be replaced.

use std::fs::{self, File};
use std::path::Path;

use tensorkiln::*;
use tensorkiln_driver::Staging;
use tensorkiln_import::tensors::npy;
use tensorkiln_ir::{Array, Bytes, FileAccess};

use crate::{failure, floats};

/// One size is read into memory, and the other gets a snapshot.
const SIZES: [usize; 2] = [8, 640];

/// A product with a square matrix of ones.
pub fn sums(size: usize) -> Result<Graph> {
    let weights = Tensor::from_vec(vec![1.0f32; size * size], &[size, size])?;
    let f = jit(move |x: &Tensor| x.matmul(&weights));
    f.call(&Tensor::from_vec(vec![0.0f32; size], &[1, size])?)?;
    f.take_graph()
}

/// Calls `check` after the file is overwritten in place, and again after it is cut.
fn spoiling(path: &Path, check: impl Fn() -> Result<()>) -> Result<()> {
    fs::write(path, vec![0x7f; path.metadata()?.len() as usize])?;
    check()?;
    File::create(path)?;
    check()
}

#[test]
fn a_graph_and_a_tensor_outlive_their_files() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [model, tensor] = ["model.tkg", "x.npy"].map(|name| folder.path().join(name));
    for size in SIZES {
        sums(size)?.save(&model)?;
        let (graph, x) = (Graph::load(&model)?, [Tensor::from_vec(vec![1f32; size], &[1, size])?]);
        // Each compilation packs the weights anew, after the one before gave their pages back.
        spoiling(&model, || {
            let y = CompiledFunction::from_graph(graph.clone())?.call(&x)?;
            assert_eq!(floats(&y[0]), vec![size as f32; size]);
            Ok(())
        })?;

        let values = vec![2.0f32; size * size];
        npy::write(&Array::vector(values.clone()), &mut File::create(&tensor)?)?;
        let loaded = Tensor::load_all(&tensor)?.remove(0).1;
        spoiling(&tensor, || {
            assert!(floats(&loaded) == values);
            Ok(())
        })?;
    }
    assert_eq!(folder.path().read_dir()?.count(), 2);
    Ok(())
}

#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
#[test]
#[allow(unsafe_code)]
fn a_built_model_outlives_its_files() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let report = Build::new("net").write(&sums(8)?, &folder)?;
    // SAFETY: the files are this test's own.
    let model = unsafe { BuiltModel::load(&report.files()[0], Options::new()) }?;
    report.files().iter().try_for_each(|file| {
        spoiling(file, || {
            assert_eq!(floats(&model.call(&[TensorView::new(&[1f32; 8], &[1, 8])])?[0]), [8.0; 8]);
            Ok(())
        })
    })
}

#[cfg(target_os = "linux")]
#[test]
#[allow(unsafe_code)]
fn a_file_is_mapped_only_on_request() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("mapped on request.tkg");
    sums(SIZES[1])?.save(&path)?;
    let is_mapped = || fs::read_to_string("/proc/self/maps").unwrap().contains("on request.tkg");
    let _copied = Graph::load(&path)?;
    assert!(!is_mapped());
    // SAFETY: nothing writes the file.
    let _mapped = Graph::load_with(&path, unsafe { LoadOptions::new().mmap() })?;
    assert!(is_mapped());
    Ok(())
}

#[test]
fn a_file_that_is_being_exported_is_loaded_whole_or_refused() -> Result<()> {
    const LENGTH: usize = 3 << 20;
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("weights");
    std::thread::scope(|scope| {
        let writer =
            scope.spawn(|| (1..20).for_each(|byte| fs::write(&path, vec![byte; LENGTH]).unwrap()));
        while !writer.is_finished() {
            for access in [FileAccess::Snapshot, FileAccess::Read] {
                // A short file is left to the reader of its format.
                if let Some(bytes) = Bytes::load(&path, access).ok().filter(|it| it.len() == LENGTH)
                {
                    assert!(bytes[1..] == bytes[..LENGTH - 1]);
                }
            }
        }
    });
    Ok(())
}

#[test]
fn a_read_only_file_is_not_replaced() -> Result<()> {
    let (folder, graph) = (tempfile::tempdir()?, sums(2)?);
    let path = folder.path().join("net.h");
    fs::write(&path, "mine")?;
    let mut permissions = path.metadata()?.permissions();
    permissions.set_readonly(true);
    fs::set_permissions(&path, permissions)?;
    let build = Build::new("net").target("x86_64-unknown-linux-gnu");
    assert!(failure(graph.save(&path)).contains("net.h: it is read-only"));
    assert!(failure(build.write(&graph, &folder)).contains("net.h: it is read-only"));
    assert_eq!((fs::read(&path)?, folder.path().read_dir()?.count()), (b"mine".to_vec(), 1));
    Ok(())
}

#[test]
fn a_writer_removes_what_a_killed_one_left_and_spares_a_living_one() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let mut living = Staging::default();
    living.add(&folder.path().join("slow"), |_| Ok(()))?;
    let left = folder.path().join(".tensorkiln-partial-killed");
    fs::create_dir(&left)?;
    ["lock", "0"].iter().try_for_each(|name| fs::write(left.join(name), "half"))?;
    sums(2)?.save(folder.path().join("model.tkg"))?;
    living.commit()?;
    assert!(!left.exists() && folder.path().read_dir()?.count() == 2);
    Ok(())
}

#[test]
#[allow(unsafe_code)]
fn a_built_model_loads_only_with_this_systems_calling_convention() -> tensorkiln::Result<()> {
    use tensorkiln::{Build, BuiltModel, ErrorKind, Options, TensorView};
    let weights = Tensor::from_vec(vec![0.5f32; 64 * 64], &[64, 64])?;
    let f = tensorkiln::jit(move |x: &Tensor| x.matmul(&weights).tan());
    let x = Tensor::from_vec(vec![0.03125f32; 64], &[1, 64])?;
    let wanted = f.call(&x)?.to_vec::<f32>()?;
    let (graph, folder) = (f.take_graph()?, tempfile::tempdir()?);
    let load = |system: &str, embed| {
        let build = Build::new("net").target(&format!("{}-{system}", std::env::consts::ARCH));
        let report = build.cpu("native").embed(embed).write(&graph, &folder)?;
        // SAFETY: the files are this test's own.
        unsafe { BuiltModel::load(&report.files()[0], Options::new()) }
    };
    let mut systems = ["unknown-linux-gnu", "pc-windows-msvc"];
    systems.rotate_left(cfg!(windows).into());
    for embed in [false, true] {
        let outputs =
            load(systems[0], embed)?.call(&[TensorView::new(x.as_slice::<f32>()?, &[1, 64])])?;
        assert_eq!(outputs[0].to_vec::<f32>()?, wanted);
        assert_eq!(load(systems[1], embed).unwrap_err().kind(), ErrorKind::Unsupported);
    }
    Ok(())
}

#[test]
#[allow(unsafe_code)]
fn a_graph_is_saved_over_the_file_that_it_came_from() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.tkg");
    sums(600)?.save(&path)?;
    // SAFETY: saving renames another file over it, and does not write it.
    let mapped = unsafe { LoadOptions::new().mmap() };
    for (options, mark) in [(LoadOptions::new(), "copied"), (mapped, "mapped")] {
        let mut graph = Graph::load_with(&path, options)?;
        graph.set_metadata("was", mark);
        graph.save(&path)?;
        assert!(Graph::load(&path)?.to_bytes()? == graph.to_bytes()?);
    }
    Ok(())
}
