//! Which files the `tensorkiln` program reads for what, and which it refuses to write.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::Path;

use tensorkiln::*;
use tensorkiln_import::tensors::{npy, pb, safetensors};
use tensorkiln_ir::{self as ir, Array};

use crate::cli::{case, said, write_pb};
use crate::failure;

/// Saves a model whose output, `y`, is the first input less the second.
fn save_difference(folder: &Path, names: [&str; 2]) -> Result<()> {
    let f = jit(|(a, b): &(Tensor, Tensor)| BTreeMap::from([("y", a - b)]));
    f.call(&([0.0f32].into(), [0.0f32].into()))?;
    let mut graph: ir::Graph = internal::ir_graph(&f.take_graph()?).clone();
    graph.inputs.iter_mut().zip(names).for_each(|(input, name)| input.name = name.into());
    graph.outputs[0].name = "y".into();
    internal::graph_from_ir(graph)?.save(folder.join("model.tkg"))
}

/// Writes `FILE`, or `FILE:NAME` with that name stored in it.
fn write(folder: &Path, file: &str, value: f32) -> Result<()> {
    let (file, name) = file.split_once(':').unwrap_or((file, ""));
    let (array, out) = (Array::vector(vec![value]), &mut File::create(folder.join(file))?);
    Ok(match file.rsplit('.').next() {
        Some("pb") => pb::write(name, &array, out),
        Some("safetensors") => safetensors::write(&[(name.to_owned(), array)], out),
        _ => npy::write(&array, out),
    }?)
}

#[test]
fn a_file_feeds_one_input_and_an_input_has_one_file() -> Result<()> {
    let (keras, plain) = (["input_1", "input_2"], ["a", "b"]);
    for (names, files, status, wanted) in [
        (keras, "input_0.npy input_1.npy", 0, "[-1.0]"),
        (keras, "input_1.npy input_2.npy", 0, "[-1.0]"),
        (keras, "input_1.npy", 1, "missing: input_2"),
        (["input_1", "b"], "b.npy input_1.npy", 0, "[1.0]"),
        (["input_1", "input_0"], "input_0.pb input_1.pb", 0, "[-1.0]"),
        (plain, "a.npy input_1.NPY", 0, "[-1.0]"),
        (plain, "a.npy inputs.safetensors:b", 0, "[-1.0]"),
        (plain, "a.npy b.npy bb.npy", 0, "bb.npy is not used"),
        (plain, "a.npy b.npy inputs.safetensors:c", 0, "\"c\" in ./inputs.safetensors is not used"),
        (plain, "a.npy b.npy input_0.npy", 1, "\"a\" is given by both"),
        (plain, "a.npy a.pb b.npy", 1, "\"a\" is given by both"),
        (plain, "input_0.pb:b input_1.pb:a", 1, "stands for \"a\", but"),
    ] {
        let folder = tempfile::tempdir()?;
        save_difference(folder.path(), names)?;
        for (file, value) in files.split(' ').zip([1.0, 2.0, 4.0]) {
            write(folder.path(), file, value)?;
        }
        let text = said(folder.path(), "run model.tkg --inputs .", status);
        assert!(text.contains(wanted), "{files}: {text}");
    }
    Ok(())
}

#[test]
fn a_name_may_hold_an_equals_sign_and_flags_must_agree() -> Result<()> {
    let folder = tempfile::tempdir()?;
    save_difference(folder.path(), ["k", "k=1"])?;
    write(folder.path(), "one.npy", 1.0)?;
    write(folder.path(), "n=4.npy", 4.0)?;
    for (flags, status, wanted) in [
        ("--input k=n=4.npy --input k=1=one.npy", 0, "[3.0]"),
        ("--input k=one.npy --const k=1=n=4.npy --mmap", 0, "[-3.0]"),
        ("--input j=1=one.npy", 1, "no input \"j=1\""),
        ("--input k=one.npy --input k=n=4.npy", 1, "--input gives \"k\" both"),
        ("--const k=one.npy --const k=n=4.npy", 1, "--const gives \"k\" both"),
        ("--input k=one.npy --const k=one.npy", 1, "both --input and --const"),
        ("--dim n=1 --dim n=2", 1, "both 1 and 2"),
    ] {
        let text = said(folder.path(), &format!("run model.tkg {flags}"), status);
        assert!(text.contains(wanted), "{flags}: {text}");
    }
    Ok(())
}

#[test]
fn no_command_replaces_its_own_inputs() -> Result<()> {
    let folder = tempfile::tempdir()?;
    save_difference(folder.path(), ["a", "y"])?;
    ["a.npy", "y.npy"].iter().try_for_each(|file| write(folder.path(), file, 3.0))?;
    for copy in ["output_0.pb", "net.params"] {
        fs::copy(folder.path().join("model.tkg"), folder.path().join(copy))?;
    }
    for line in [
        "run model.tkg --inputs . --outputs .",
        "run model.tkg --input a=y.npy --input y=a.npy --outputs new/..",
        "run model.tkg --const y=y.npy --outputs .",
        "run output_0.pb --outputs . --format pb",
        "build net.params --out .",
    ] {
        assert!(said(folder.path(), line, 1).contains("own inputs"), "{line}");
    }
    assert_eq!(fs::read(folder.path().join("y.npy"))?, fs::read(folder.path().join("a.npy"))?);
    Ok(())
}

#[cfg(unix)]
#[test]
fn a_large_model_loads_where_no_file_can_be_written() -> Result<()> {
    let folder = tempfile::tempdir()?;
    crate::files::sums(640)?.save(folder.path().join("model.tkg"))?;
    let output = crate::on_a_full_disk(&crate::cli::command(folder.path(), "run model.tkg"));
    assert!(output.status.success(), "{output:?}");
    Ok(())
}

#[test]
fn masked_values_excuse_no_error_in_the_others() -> Result<()> {
    let folder = case()?;
    let set = folder.path().join("test_data_set_0");
    for (mask, settings) in
        [(f32::MIN, "{}"), (-1e4, "{}"), (-1e9, r#"{"cosine": 0.999}"#), (f32::NEG_INFINITY, "{}")]
    {
        fs::write(folder.path().join("data.json"), settings)?;
        write_pb(&set.join("input_1.pb"), &[0.0; 5]);
        for file in ["input_0.pb", "output_0.pb", "output_1.pb"] {
            write_pb(&set.join(file), &[1.0, 2.0, mask, mask, mask]);
        }
        said(folder.path(), "check .", 0);
        write_pb(&set.join("output_1.pb"), &[1.5, 2.0, mask, mask, mask]);
        said(folder.path(), "check .", 1);
    }
    Ok(())
}

#[test]
fn check_names_each_folder_that_it_cannot_run() -> Result<()> {
    let (cases, good) = (tempfile::tempdir()?, case()?);
    fs::rename(good.path(), cases.path().join("good"))?;
    fs::create_dir(cases.path().join("notes"))?;
    assert!(said(cases.path(), "check .", 0).contains("skip  ./notes"));
    fs::create_dir_all(cases.path().join("lost/test_data_set_0"))?;
    assert!(said(cases.path(), "check .", 1).contains("FAIL  ./lost: there is no model.onnx"));
    write_pb(&cases.path().join("good/test_data_set_1/output_7.pb"), &[0.0]);
    assert!(said(cases.path(), "check good", 1).contains("more outputs are recorded"));
    Ok(())
}

#[test]
fn help_offers_only_what_the_command_can_do() -> Result<()> {
    let folder = case()?;
    fs::remove_file(folder.path().join("test_data_set_0/input_1.pb"))?;
    let missing = said(folder.path(), "check .", 1);
    assert!(missing.contains("an input is missing") && !missing.contains("help:"), "{missing}");

    // A graph whose one node, of an unknown operator, gives its output.
    let field = |number: u8, bytes: &[u8]| [&[number << 3 | 2, bytes.len() as u8], bytes].concat();
    let node = [field(2, b"y"), field(4, b"Wobble")].concat();
    let graph = [field(1, &node), field(12, &field(1, b"y"))].concat();
    fs::write(folder.path().join("a.onnx"), [field(7, &graph), field(8, &[16, 13])].concat())?;
    let unknown = said(folder.path(), "run a.onnx", 1);
    assert!(unknown.contains("Wobble") && !unknown.contains("help:"), "{unknown}");
    assert!(failure(Graph::load(folder.path().join("a.onnx"))).contains("help: register"));
    Ok(())
}
