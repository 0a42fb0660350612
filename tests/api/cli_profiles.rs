//! `bench --profile`, its trace, the drawing of kernels, and the log.

use std::fs;

use serde_json::Value;
use tensorkiln::{Result, Tensor, jit_with, while_loop};

use crate::cli::{command, said};

/// A product, then a size that depends on data, then three iterations of a loop.
fn folder() -> Result<tempfile::TempDir> {
    let weights = Tensor::from_vec(vec![0.5f32; 64 * 32], &[64, 32])?;
    let model = move |x: &Tensor| {
        let hidden = x.matmul(&weights).relu();
        let five = x.sum_all().cast(tensorkiln::DType::I64).clamp(5, 5);
        let kept = hidden.compress(0, &Tensor::arange(x.dim(0)).lt(five));
        let start = (Tensor::scalar(0i32), kept);
        while_loop(&start, |(count, _)| count.lt(3), |(count, x)| (count + 1, x.tanh())).1
    };
    let f = jit_with(model, tensorkiln::Options::new().symbolic("input", 0, "rows"));
    f.call(&Tensor::from_vec(vec![1.0f32; 8 * 64], &[8, 64])?)?;
    let folder = tempfile::tempdir()?;
    f.take_graph()?.save(folder.path().join("model.tkg"))?;
    Ok(folder)
}

#[test]
fn a_profile_has_shapes_rates_totals_and_a_timeline() -> Result<()> {
    let folder = folder()?;
    let line = "bench model.tkg --dim rows=8 --seconds 0 --profile";
    let output = command(folder.path(), &format!("{line} --json --trace t.json")).output()?;
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let rows = report["profile"].as_array().unwrap();
    let of = |operator: &str| rows.iter().find(|row| row["operator"] == operator).unwrap();
    let amount = |row: &Value, rate: &str| {
        (row[rate].as_f64().unwrap() * row["us"].as_f64().unwrap() * 1e3).round()
    };
    assert_eq!(
        (&of("matmul")["inputs"][0], &of("matmul")["outputs"][0]),
        (&"f32[8, 64]".into(), &"f32[8, 32]".into())
    );
    assert_eq!(amount(of("matmul"), "gbps"), (4 * (8 * 64 + 64 * 32 + 8 * 32)) as f64);
    assert!(amount(of("matmul"), "gflops") >= (2 * 8 * 64 * 32) as f64);
    assert_eq!(of("tanh")["outputs"][0], "f32[5, 32]");
    assert_eq!(amount(of("tanh"), "gbps"), (3 * 2 * 4 * 5 * 32) as f64);
    for totals in ["by_kernel", "by_operator"].map(|key| report[key].as_array().unwrap()) {
        assert!(totals.is_sorted_by(|a, b| a["us"].as_f64() >= b["us"].as_f64()));
        assert_eq!(
            totals.iter().filter_map(|it| it["calls"].as_u64()).sum::<u64>(),
            rows.len() as u64
        );
    }

    let trace: Value = serde_json::from_slice(&fs::read(folder.path().join("t.json"))?).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    assert_eq!(events.iter().filter(|event| event["cat"] == "tanh").count(), 3);
    assert!(events.is_sorted_by(|a, b| a["ts"].as_f64() <= b["ts"].as_f64()));
    assert!(said(folder.path(), &format!("{line} --trace model.tkg"), 1).contains("own inputs"));
    assert!(said(folder.path(), line, 0).contains("f32[8, 64] -> f32[8, 32]  matmul at"));
    Ok(())
}

#[test]
fn the_drawing_has_a_box_for_each_call() -> Result<()> {
    let folder = folder()?;
    let inspect =
        |flags: &str| said(folder.path(), &format!("inspect model.tkg --emit {flags}"), 0);
    let (plain, shaded) = (inspect("dot"), inspect("dot --profile --dim rows=8"));
    let calls = inspect("sequence").matches("param_start_offset").count();
    let is_box = |line: &&str| line.starts_with("  call") && !line.contains(" -> ");
    assert_eq!(plain.lines().filter(is_box).count(), calls);
    assert!(
        plain.contains("in0 -> call")
            && plain.contains("-> out0")
            && plain.contains("label=\"loop\"")
    );
    assert!(!plain.contains("fillcolor") && shaded.contains("fillcolor=\"0 0.800 1\""));
    assert!(said(folder.path(), "inspect model.tkg --profile", 1).contains("--emit dot"));
    Ok(())
}

#[test]
fn the_log_times_each_step() -> Result<()> {
    let folder = folder()?;
    let log = |filter: &str| {
        let output = command(folder.path(), "run model.tkg").env("TENSORKILN_LOG", filter).output();
        output.map(|output| String::from_utf8_lossy(&output.stderr).into_owned())
    };
    let steps = log("info")?;
    for step in ["import", "fuse", "link", "compile"] {
        assert!(steps.contains(&format!("{step}: close time.busy=")), "{step}: {steps}");
    }
    assert!(!steps.contains("function{") && log("debug")?.contains("function{name=\"entry"));
    assert!(log("loud")?.contains("error: TENSORKILN_LOG is \"loud\""));
    Ok(())
}
