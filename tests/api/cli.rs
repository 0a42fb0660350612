//! The `tensorkiln` program, on a saved graph that the tests make.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Output, Stdio};

use tensorkiln::*;
use tensorkiln_import::tensors::{npy, pb};
use tensorkiln_ir::Array;

use crate::floats;

#[derive(Tree)]
struct Pair {
    left: Tensor,
    right: Tensor,
}

pub fn write_pb(path: &Path, values: &[f32]) {
    pb::write("", &Array::vector(values.to_vec()), &mut File::create(path).unwrap()).unwrap();
}

/// A case whose model gives the sum and the difference of two vectors, under awkward names.
pub fn case() -> Result<tempfile::TempDir> {
    let folder = tempfile::Builder::new().prefix("un café ").tempdir()?;
    let both = |Pair { left, right }: &Pair| {
        std::collections::BTreeMap::from([("../a", left + right), ("b", left - right)])
    };
    let f = jit_with(both, Options::new().symbolic("left", 0, "n").symbolic("right", 0, "n"));
    f.call(&Pair { left: [0.0f32].into(), right: [0.0f32].into() })?;
    f.take_graph()?.save(folder.path().join("model.tkg"))?;
    for (set, size) in [(0, 2), (1, 3)] {
        let set = folder.path().join(format!("test_data_set_{set}"));
        fs::create_dir(&set)?;
        for (name, value) in
            [("input_0", 5.0), ("input_1", 2.0), ("output_0", 7.0), ("output_1", 3.0)]
        {
            write_pb(&set.join(format!("{name}.pb")), &vec![value; size]);
        }
    }
    for (name, value) in [("ones.npy", 1.0f32), ("tiny.npy", 1e-40)] {
        npy::write(&Array::vector(vec![value; 2]), &mut File::create(folder.path().join(name))?)?;
    }
    Ok(folder)
}

pub fn command(folder: &Path, line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tensorkiln"));
    command
        .current_dir(folder)
        .args(line.split(' '))
        .env("TENSORKILN_CACHE_DIR", folder.join("cache"));
    command
}

/// Checks the exit status, and gives stdout followed by stderr.
pub fn said(folder: &Path, line: &str, status: i32) -> String {
    let Output { status: own, stdout, stderr } = command(folder, line).output().unwrap();
    let text = String::from_utf8([stdout, stderr].concat()).unwrap();
    let text = if cfg!(windows) { text.replace('\\', "/") } else { text };
    assert_eq!(own.code(), Some(status), "{line}: {text}");
    text
}

#[test]
fn commands_say_what_they_found_or_what_is_wrong() -> Result<()> {
    let folder = case()?;
    for (line, status, wanted) in [
        ("run model.tkg --inputs test_data_set_0", 0, "f32[2] = [7.0, 7.0]"),
        (
            "run model.tkg --inputs test_data_set_0 --input right=ones.npy --dynamic",
            0,
            "[6.0, 6.0]",
        ),
        ("run model.tkg --input left=ones.npy --const right=ones.npy", 0, "[2.0, 2.0]"),
        ("run model.tkg --dim n=4", 0, "seeded ones are used: \"left\" f32[4]"),
        ("check .", 0, "2 data sets"),
        ("bench model.tkg --seconds 0 --profile", 0, "GFLOP/s"),
        ("bench model.tkg --seconds 0 --profile --json", 0, "\"tasks\":1"),
        ("run model.tkg --input left=tiny.npy --input right=tiny.npy", 0, "e-40"),
        (
            "run model.tkg --input left=tiny.npy --input right=tiny.npy --flush-denormals",
            0,
            "[0.0, 0.0]",
        ),
        ("build model.tkg --name m --out . --flush-denormals", 1, "its caller's mode"),
        ("inspect model.tkg", 0, "left: f32[n]"),
        ("inspect model.tkg --emit sequence --dim n=8", 0, "cli.rs:"),
        ("inspect model.tkg --emit dot", 0, "digraph"),
        ("completions bash", 0, "--backend"),
        ("--version", 0, "back ends: cranelift"),
        ("run model.tkg --input left=ones.npy", 1, "missing: right: f32[2]"),
        ("run model.tkg --input middle=ones.npy", 1, "there is no input \"middle\""),
        ("run model.tkg --inputs test_data_set_1 --input right=ones.npy", 1, "\"left\" set n to 3"),
        ("run model.tkg --inputs test_data_set_1 --dim n=2", 1, "--dim set n to 2"),
        ("run model.tkg --dim m=2", 1, "no size \"m\""),
        ("run ones.npy", 1, "NumPy"),
        ("run absent.onnx", 1, "cannot read absent.onnx"),
        ("check test_data_set_0", 1, "no model.onnx"),
        ("run model.tkg --threads 0", 2, "--threads"),
        ("bench model.tkg --seconds nan", 2, "seconds"),
    ] {
        let text = said(folder.path(), line, status);
        assert!(text.contains(wanted), "{line}: {text}");
    }
    let report =
        said(folder.path(), "bench model.tkg --inputs test_data_set_0 --seconds 0 --json", 0);
    let report: serde_json::Value = serde_json::from_str(&report).unwrap();
    for key in ["first_result_ms", "compile_ms", "median_us", "kernels", "arena_bytes"] {
        assert!(report[key].is_number(), "{report}");
    }
    write_pb(&folder.path().join("test_data_set_1/output_1.pb"), &[3.0, 3.1, 3.0]);
    assert!(said(folder.path(), "check .", 1).contains("at 1 is 3.0, not 3.1"));
    fs::write(folder.path().join("data.json"), "\u{feff}{\"atol\": 0.2,\r\n\"note\": 1}")?;
    said(folder.path(), "check .", 0);
    Ok(())
}

#[test]
fn outputs_stay_in_their_folder_and_are_whole_or_absent() -> Result<()> {
    let folder = case()?;
    let line = |format: &str| {
        format!("run model.tkg --inputs test_data_set_0 --outputs {format} --format {format}")
    };
    for format in ["npy", "pb", "safetensors"] {
        said(folder.path(), &line(format), 0);
        let mut files: Vec<_> =
            folder.path().join(format).read_dir()?.map(|entry| entry.unwrap().path()).collect();
        files.sort();
        let tensors = files.iter().flat_map(|file| Tensor::load_all(file).unwrap());
        assert_eq!(
            tensors.flat_map(|(_, tensor)| floats(&tensor)).collect::<Vec<_>>(),
            [7.0, 7.0, 3.0, 3.0]
        );
    }
    fs::remove_dir_all(folder.path().join("pb"))?;
    fs::create_dir_all(folder.path().join("pb/output_1.pb"))?;
    assert!(said(folder.path(), &line("pb"), 1).contains("cannot write pb/output_1.pb"));
    assert_eq!(folder.path().join("pb").read_dir()?.count(), 1);
    Ok(())
}

#[cfg(unix)]
#[test]
fn a_full_disk_leaves_no_file() -> Result<()> {
    let folder = case()?;
    for line in
        ["run model.tkg --inputs test_data_set_0 --outputs out", "build model.tkg --out out"]
    {
        let output = crate::on_a_full_disk(&command(folder.path(), line));
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(1) && message.contains("cannot write out"),
            "{message}"
        );
        assert_eq!(folder.path().join("out").read_dir()?.count(), 0);
    }
    Ok(())
}

#[test]
fn a_closed_pipe_is_no_error() -> Result<()> {
    let (folder, (reader, writer)) = (case()?, std::io::pipe()?);
    drop(reader);
    let output = command(folder.path(), "inspect model.tkg --emit graph")
        .stdout(writer)
        .stderr(Stdio::piped())
        .output()?;
    assert_eq!((output.status.code(), output.stderr), (Some(0), Vec::new()));
    Ok(())
}
