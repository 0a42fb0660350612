//! Functions made from graphs, their sequences, and saved graphs.

use std::ffi::c_void;

use tensorkiln::*;
use tensorkiln_runtime::Buffer;

use crate::{failure, floats, vector};

/// `version1.tkg` is this graph, as the first release saved it. It must load for ever.
fn sample() -> Result<Graph> {
    let scale = EnvFunc::define("sample.scale", |args| {
        Ok((Tensor::try_from(&args[0])? * f64::try_from(&args[1])?).into())
    });
    let scale =
        scale.results(|args| Ok(vec![TensorType::try_from(&args[0])?])).overriding().register()?;
    let (calls, weights) =
        (Variable::new("calls", Tensor::scalar(0i32)), Tensor::from([[1.0f32, 2.0], [3.0, 4.0]]));
    let f = move |x: &Tensor| {
        calls.set(calls.get() + 1);
        let y = scale.apply(&[x.matmul(&weights).into(), 0.5.into()]).flatten_from(0);
        let y =
            while_loop(&y, |y| y.max_all().lt(10), |y| cond(&y.at(0, 0).gt(0), || y * 2, || y + 1));
        (y.compress(0, &y.gt(8)), calls.get())
    };
    let f = jit_with(f, Options::new().symbolic("input", 0, "batch"));
    f.call(&Tensor::from([[1.0f32, 0.0]]))?;
    let mut graph = f.take_graph()?;
    graph.set_metadata("made by", "the tests, \"née\" v1");
    Ok(graph)
}

fn check_sample(graph: Graph) -> Result<()> {
    assert_eq!(graph.inputs()[0].to_string(), "input: f32[batch, 2]");
    assert_eq!(graph.metadata(), [("made by".to_owned(), "the tests, \"née\" v1".to_owned())]);
    let outputs =
        CompiledFunction::from_graph(graph)?.call(&[Tensor::from([[1.0f32, 0.0], [1.0, 1.0]])])?;
    assert_eq!((floats(&outputs[0]), outputs[1].item::<i32>()?), (vec![12.0], 2));
    Ok(())
}

#[test]
fn a_saved_graph_loads_as_it_was_and_so_does_version_1() -> Result<()> {
    let (folder, graph) = (tempfile::tempdir()?, sample()?);
    let path = folder.path().join("un modèle.tkg");
    std::fs::write(&path, "an earlier file")?;
    graph.save(&path)?;
    assert_eq!(folder.path().read_dir()?.count(), 1);
    let loaded = Graph::load(&path)?;
    // Loading adds the guards that it cannot prove to be needless.
    let text = loaded.to_string();
    let kept: Vec<_> = text.lines().filter(|line| !line.contains("the sizes do not fit")).collect();
    assert_eq!(kept, Vec::from_iter(graph.to_string().lines()));
    check_sample(loaded)?;
    assert!(failure(graph.save(folder.path().join("missing/model.tkg"))).contains("cannot write"));
    check_sample(Graph::load(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/api/version1.tkg"))?)
}

#[test]
fn a_cut_or_altered_file_is_refused() -> Result<()> {
    let bytes = sample()?.to_bytes()?;
    for at in (4..bytes.len()).filter(|at| *at < 64 || at % 7 == 0) {
        assert!(failure(Graph::from_bytes(bytes[..at].to_vec())).contains("cut short"));
        let mut altered = bytes.clone();
        altered[at] ^= 1;
        assert!(failure(Graph::from_bytes(altered)).contains("saved graph"));
    }
    Ok(())
}

/// The file with one text replaced by another of its length, and a checksum that fits.
fn edited(bytes: &[u8], old: &str, new: &str) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    let at = bytes.windows(old.len()).position(|window| window == old.as_bytes()).unwrap();
    bytes[at..at + old.len()].copy_from_slice(new.as_bytes());
    let checksum = crc32fast::hash(&bytes[16..]);
    bytes[12..16].copy_from_slice(&checksum.to_le_bytes());
    bytes
}

#[test]
fn a_file_with_a_good_checksum_is_still_checked() -> Result<()> {
    let bytes = sample()?.to_bytes()?;
    let unbound = failure(Graph::from_bytes(edited(
        &bytes,
        "[\"call\",\"sample.scale",
        "[\"call\",\"sample.scald",
    )));
    assert!(unbound.contains("no EnvFunc named \"sample.scald\""), "{unbound}");
    assert!(
        failure(Graph::from_bytes(edited(&bytes, "[\"matmul\"", "[\"matmux\""))).contains("matmux")
    );

    let f = jit_with(|x: &Tensor| x.narrow(0, 0, 3), Options::new().symbolic("input", 0, "n"));
    f.call(&vector(&[0.0; 3]))?;
    let unguarded = edited(&f.take_graph()?.to_bytes()?, "\"at_most\",3", "\"at_most\",0");
    let f = CompiledFunction::from_graph(Graph::from_bytes(unguarded)?)?;
    assert!(failure(f.call(&[vector(&[0.0; 2])])).contains("do not fit"));
    assert_eq!(floats(&f.call(&[vector(&[1.0; 4])])?[0]), [1.0; 3]);
    Ok(())
}

#[test]
fn calls_by_name_and_into_buffers_say_what_does_not_fit() -> Result<()> {
    let f = jit_with(
        |[a, b]: &[Tensor; 2]| a - b,
        Options::new().symbolic("input[0]", 0, "n").symbolic("input[1]", 0, "n"),
    );
    f.call(&[vector(&[0.0]), vector(&[0.0])])?;
    let graph = f.take_graph()?;
    let f = CompiledFunction::from_graph(graph.clone())?;
    let (a, b) = (TensorView::new(&[5.0f32, 7.0], &[2]), TensorView::new(&[1.0f32, 2.0], &[2]));
    assert_eq!(floats(&f.call_named(&[("input[1]", b), ("input[0]", a)])?[0]), [4.0, 5.0]);
    let fixed = CompiledFunction::from_graph_with(graph.clone(), Options::new().dim("n", 3))?;
    for (error, wanted) in [
        (failure(f.call_named(&[("input[0]", a)])), "\"input[1]\" is missing"),
        (failure(f.call_named(&[("a", a)])), "there is no input \"a\""),
        (failure(f.call_views(&[a])), "has 2 inputs"),
        (failure(f.call_views(&[a, TensorView::new(&[1.0f32], &[1])])), "set n to 2"),
        (failure(f.call_views(&[a, TensorView::new(&[1.0f32], &[2])])), "has 4 bytes"),
        (failure(f.call_into(&[a, b], &mut [OutputBuffer::new(&mut [0i32; 2])])), "holds i32"),
        (
            failure(f.call_into(&[a, b], &mut [OutputBuffer::new(&mut [0f32; 3])])),
            "its buffer has 12",
        ),
        (failure(fixed.call_views(&[a, b])), "must have shape [3]"),
        (
            failure(CompiledFunction::from_graph_with(graph, Options::new().dim("m", 3))),
            "no size \"m\"",
        ),
    ] {
        assert!(error.contains(wanted), "{error}");
    }
    Ok(())
}

#[test]
#[allow(unsafe_code)]
fn calling_each_kernel_of_the_sequence_gives_the_entry_functions_bits() -> Result<()> {
    let weights: Vec<_> = (0..4).map(|seed| Tensor::normal(&[48, 48], seed)).collect();
    let layers = move |x: &Tensor| {
        weights.iter().fold(x.clone(), |x, weight| x.matmul(weight).tanh().softmax(-1))
    };
    let (f, x) = (
        jit_with(layers, Options::new().symbolic("input", 0, "rows")),
        Tensor::normal(&[37, 48], 9),
    );
    f.call(&x)?;
    let graph = f.take_graph()?;
    for backend in
        [Backend::Cranelift, Backend::Llvm].into_iter().filter(|backend| backend.is_available())
    {
        let f = CompiledFunction::from_graph_with(graph.clone(), Options::new().backend(backend))?;
        let inputs = [x.clone()];
        let (wanted, sequence) = (f.call(&inputs)?.remove(0), f.sequence(&inputs)?);
        let (mut arena, mut output) =
            (Buffer::zeroed(f.arena_bytes(&inputs)?)?, Buffer::zeroed(37 * 48 * 4)?);
        let (arena, mut addresses) = (arena.as_mut_ptr(), std::collections::HashMap::new());
        addresses.extend(
            sequence.inputs[0]
                .iter()
                .map(|&buffer| (buffer, x.view().unwrap().bytes().as_ptr().cast_mut())),
        );
        addresses.extend(sequence.outputs[0].iter().map(|&buffer| (buffer, output.as_mut_ptr())));
        // A host table that offers nothing.
        let (mut host, mut names) = ([0usize; 16], Vec::new());
        for action in &sequence.actions {
            let call = match action {
                Action::CreateTmp { buffer, offset, .. } => {
                    addresses.insert(*buffer, arena.wrapping_add(*offset));
                    continue;
                }
                Action::DestroyTmp(buffer) => {
                    assert!(addresses.remove(buffer).is_some());
                    continue;
                }
                Action::CallFunction(call) | Action::TransposeTensor(call) => call,
                other => panic!("{other:?} is not expected"),
            };
            let buffers =
                call.outputs.iter().chain(&call.inputs).map(|buffer| addresses[buffer].cast());
            let mut args: Vec<*mut c_void> =
                buffers.chain(call.sizes.iter().map(|&size| size as *mut c_void)).collect();
            args.extend([
                sequence.blob_table.cast_mut().cast::<c_void>(),
                host.as_mut_ptr().cast(),
            ]);
            let (record, mut scratch) =
                (&sequence.params[call.param_start_offset..], Buffer::zeroed(call.scratch_bytes)?);
            // SAFETY: this is the kernels' signature, and each argument is as the sequence says.
            let status = unsafe {
                let kernel = std::mem::transmute::<*const c_void, KernelFn>(call.function);
                kernel(
                    args.as_ptr(),
                    record.as_ptr().cast(),
                    scratch.as_mut_ptr().cast(),
                    0,
                    call.tasks as i64,
                )
            };
            assert_eq!(status, 0);
            names.push(call.func_name);
        }
        assert!(*output == *wanted.view()?.bytes());
        assert!(
            names.iter().collect::<std::collections::HashSet<_>>().len() < names.len(),
            "{names:?}"
        );
    }
    Ok(())
}

#[test]
fn floats_of_any_alignment_are_compared_without_avx() -> Result<()> {
    let f = jit(|(a, b): &(Tensor, Tensor)| a.le(b));
    f.call(&(vector(&[0.0; 16]), vector(&[0.0; 16])))?;
    let graph = f.take_graph()?;
    let values: Vec<f32> = (0..19u8).map(f32::from).collect();
    let inputs = [1, 2].map(|start| TensorView::new(&values[start..start + 16], &[16]));
    for &isa in if cfg!(target_arch = "x86_64") { &["sse2", "sse4.2"][..] } else { &["neon"] } {
        let f = CompiledFunction::from_graph_with(graph.clone(), Options::new().max_isa(isa))?;
        assert_eq!(f.call_views(&inputs)?[0].to_vec::<bool>()?, [true; 16]);
    }
    Ok(())
}
