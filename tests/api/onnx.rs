//! What an ONNX model's calls may differ in: defaults, sizes that share a name, and random numbers.

#[path = "../../import/tests/import/onnx/text.rs"]
#[allow(dead_code)]
mod text;

use prost::Message;
use tensorkiln::*;

use crate::{failure, floats, vector};

pub fn bytes(model: &str) -> Vec<u8> {
    text::model(21, model).encode_to_vec()
}

pub fn function(model: &str, options: LoadOptions) -> Result<CompiledFunction> {
    CompiledFunction::from_graph(Graph::from_bytes_with(bytes(model), options)?)
}

const WITH_DEFAULTS: &str = "input gain f32[2]
    input x f32[n]
    input total f32[2]
    input bias f32[1]
    const gain f32[2] 1 2
    const bias f32[1] 0
    scaled = Mul(x, gain)
    y = Add(scaled, bias)
    next = Add(total, y)
    output next y";

#[test]
fn a_default_may_be_overridden_in_any_call() -> Result<()> {
    let graph = Graph::from_bytes(bytes(WITH_DEFAULTS))?;
    assert_eq!(Vec::from_iter(graph.defaults().iter().map(Port::name)), ["gain", "bias"]);
    assert_eq!(graph.inputs().len(), 2);
    let graph = graph.tie_state("total", "next", &vector(&[0.0; 2]))?;
    let f = CompiledFunction::from_graph_with(graph, Options::new().dim("n", 2))?;
    let view = |values: &'static [f32]| {
        TensorView::new(values, if values.len() == 2 { &[2] } else { &[1] })
    };
    let x = ("x", view(&[1.0, 1.0]));
    for (inputs, wanted) in [
        (vec![x], [1.0, 2.0]),
        (vec![("gain", view(&[3.0, 4.0])), x], [3.0, 4.0]),
        (vec![x, ("bias", view(&[10.0])), ("gain", view(&[5.0, 6.0]))], [15.0, 16.0]),
        (vec![x, ("gain", view(&[7.0, 8.0]))], [7.0, 8.0]),
        (vec![x], [1.0, 2.0]),
    ] {
        assert_eq!(floats(&f.call_named(&inputs)?[0]), wanted);
    }
    assert_eq!(floats(&f.variable("total")?.get()), [27.0, 32.0]);
    assert!(failure(f.call_named(&[x, ("gian", x.1)])).contains("\"gain\""));
    assert!(failure(f.call_named(&[x, ("gain", view(&[1.0]))])).contains("must have shape [2]"));

    let open = function(WITH_DEFAULTS, LoadOptions::new().overridable("bias"))?;
    assert_eq!(Vec::from_iter(open.inputs().iter().map(Port::name)), ["x", "total", "bias"]);
    assert!(
        failure(function(WITH_DEFAULTS, LoadOptions::new().overridable("x"))).contains("default")
    );
    Ok(())
}

const ONE_NAME: &str = "input a f32[n,n]\ninput b f32[n]\ny = Add(a, b)\noutput y";

#[test]
fn one_name_may_be_split_into_several_sizes() -> Result<()> {
    let inputs = [Tensor::from([[1.0f32, 2.0, 3.0], [4.0, 5.0, 6.0]]), vector(&[1.0; 3])];
    let refusal = failure(function(ONE_NAME, LoadOptions::new())?.call(&inputs));
    assert!(refusal.contains("set n to 2") && refusal.contains("split_dim(\"n\")"), "{refusal}");
    let f = function(ONE_NAME, LoadOptions::new().split_dim("n"))?;
    assert_eq!(floats(&f.call(&inputs)?[0]), [2.0, 3.0, 4.0, 5.0, 6.0, 7.0]);
    assert!(failure(f.call(&[inputs[0].clone(), vector(&[1.0; 2])])).contains("Add \"y\""));
    assert!(
        failure(function(ONE_NAME, LoadOptions::new().split_dim("m"))).contains("no size \"m\"")
    );
    Ok(())
}

#[test]
fn a_size_that_passes_through_floats_is_rounded_as_they_are() -> Result<()> {
    let model = "input x u8[n]
        const up f32[] 16000
        const down f32[] 44100
        shape = Shape(x)
        length = Cast(shape) to=1
        scaled = Mul(length, up)
        ratio = Div(scaled, down)
        y = Cast(ratio) to=7
        output y";
    let f = function(model, LoadOptions::new())?;
    let rounded = |n: usize| (n as f32 * 16000.0 / 44100.0) as i64;
    let n = (100_000..).find(|&n| rounded(n) != (n * 160 / 441) as i64).unwrap();
    assert_eq!(f.call(&[Tensor::from_vec(vec![0u8; n], &[n])?])?[0].item::<i64>()?, rounded(n));
    Ok(())
}

fn series(f: &CompiledFunction) -> Vec<Vec<f32>> {
    (0..3).map(|_| floats(&f.call(&[]).unwrap()[0])).collect()
}

fn all_differ(draws: &[Vec<f32>]) -> bool {
    (0..draws.len()).all(|at| !draws[..at].contains(&draws[at]))
}

const NOISE: &str = "y = RandomNormal() shape=[4]\noutput y";

#[test]
fn random_operators_draw_anew_and_a_seed_repeats_the_series() -> Result<()> {
    let unseeded = [function(NOISE, LoadOptions::new())?, function(NOISE, LoadOptions::new())?];
    assert!(all_differ(&unseeded.iter().flat_map(series).collect::<Vec<_>>()));
    let own_seed = "y = RandomUniform() shape=[4] seed=2.0\noutput y";
    for (model, options) in [(NOISE, LoadOptions::new().seed(7)), (own_seed, LoadOptions::new())] {
        let graph = Graph::from_bytes_with(bytes(model), options)?;
        let f = CompiledFunction::from_graph(graph.clone())?;
        let first = series(&f);
        assert!(all_differ(&first));
        f.reset()?;
        assert_eq!(series(&f), first);
        let saved = Graph::from_bytes(graph.to_bytes()?)?;
        assert_eq!(
            series(&CompiledFunction::from_graph_with(saved, Options::new().threads(1))?),
            first
        );
        let (mut runner, mut drawn) = (f.runner(&[])?, [0.0f32; 4]);
        for wanted in &first {
            runner.run(&[], &mut [OutputBuffer::new(&mut drawn)])?;
            assert_eq!(drawn[..], wanted[..]);
        }
    }
    Ok(())
}

#[test]
fn a_model_draws_anew_each_time_that_another_function_calls_it() -> Result<()> {
    let noise = function(NOISE, LoadOptions::new())?;
    let outer = try_jit(move |_: &Tensor| {
        let draw = || noise.call(&[]).unwrap().remove(0);
        let start = (Tensor::scalar(0i32), draw(), draw());
        let (_, earlier, later) =
            while_loop(&start, |it| it.0.lt(2), |it| (&it.0 + 1, it.2.clone(), draw()));
        Ok([start.1, start.2, earlier, later])
    });
    let calls = [outer.call(&vector(&[]))?, outer.call(&vector(&[]))?];
    assert!(all_differ(&Vec::from_iter(calls.as_flattened().iter().map(floats))));
    Ok(())
}

#[test]
#[cfg(feature = "cli")]
fn the_command_line_overrides_splits_and_seeds() -> Result<()> {
    use tensorkiln_import::tensors::npy;

    use crate::cli::said;
    let folder = tempfile::tempdir()?;
    let folder = folder.path();
    std::fs::create_dir(folder.join("given"))?;
    for (name, model) in [("defaults", WITH_DEFAULTS), ("sizes", ONE_NAME), ("noise", NOISE)] {
        std::fs::write(folder.join(name), bytes(model))?;
    }
    let files = [
        ("given/x", "f32[2] 1"),
        ("given/total", "f32[2] 0"),
        ("given/gain", "f32[2] 3 4"),
        ("given/bais", "f32[1] 9"),
        ("a", "f32[1,2] 5"),
    ];
    for (name, array) in files {
        npy::write(
            &text::array(array),
            &mut std::fs::File::create(folder.join(format!("{name}.npy")))?,
        )?;
    }
    for mode in ["", " --dynamic"] {
        let overridden = said(folder, &format!("run defaults --inputs given{mode}"), 0);
        assert!(
            overridden.contains("y: f32[2] = [3.0, 4.0]")
                && overridden.contains("bais.npy is not used")
        );
        let split =
            said(folder, &format!("run sizes --input a=a.npy --input b=given/x.npy{mode}"), 0);
        assert!(split.contains("[6.0, 6.0]"), "{split}");
    }
    assert!(said(folder, "inspect defaults --overridable gain", 0).contains("gain: f32[2]"));
    assert_ne!(said(folder, "run noise", 0), said(folder, "run noise", 0));
    assert_eq!(said(folder, "run noise --seed 1", 0), said(folder, "run noise --seed 1", 0));
    Ok(())
}

#[test]
#[cfg(all(feature = "cli", target_os = "linux", target_arch = "x86_64"))]
fn an_object_takes_its_key_from_the_caller() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let folder = folder.path();
    std::fs::write(folder.join("noise"), bytes(NOISE))?;
    crate::cli::said(folder, "build noise --out . --name noise --embed", 0);
    let program = r#"#include "noise.h"
        static _Alignas(64) char arena[1 << 16];
        static float draw(uint64_t call, uint64_t seed) {
            float y[4];
            void *outputs[] = {y};
            tk_host host = {.size = sizeof host, .key = {call, seed}};
            return noise_run(0, outputs, 0, 0, 0, arena, &host) ? 0 : y[0];
        }
        int main(void) { return !(draw(1, 2) == draw(1, 2) && draw(1, 2) != draw(2, 2) && draw(1, 2) != draw(1, 3)); }"#;
    std::fs::write(folder.join("main.c"), program)?;
    let mut shell = std::process::Command::new("sh");
    assert!(
        shell
            .args(["-c", "cc main.c noise.o -lm && ./a.out"])
            .current_dir(folder)
            .status()?
            .success()
    );
    #[allow(unsafe_code)]
    // SAFETY: this test has just built the object.
    let built = unsafe { BuiltModel::load(folder.join("noise.o"), Options::new()) }?;
    assert_ne!(floats(&built.call(&[])?[0]), floats(&built.call(&[])?[0]));
    Ok(())
}
