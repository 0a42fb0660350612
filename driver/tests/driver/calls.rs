//! Calling an executable: its checks, its options, and what it lends to the program.

use std::hint::black_box;
use std::sync::atomic::{AtomicUsize, Ordering};

use tensorkiln_driver::runtime::{CallOptions, FixedCall, HostFunction, Input, Timing, pool};
use tensorkiln_driver::{Backend, Options, compile};
use tensorkiln_ir::{Array, DType, Error};

use crate::models::*;
use crate::{backends, fences};

#[test]
fn inputs_that_do_not_fit_are_named() {
    let compiled = compile(&dense(0), &Options::default()).unwrap();
    let [x, ids] = dense_inputs(3);
    let error = |inputs: &[&Array]| {
        compiled.call(&inputs.iter().copied().cloned().collect::<Vec<_>>()).unwrap_err().to_string()
    };
    assert!(error(&[&x]).ends_with("but got 1"));
    assert!(error(&[&x, &ids, &x, &x]).ends_with("but got 4"));
    assert_eq!(error(&[&ids, &ids]), "input \"x\" holds i64, but must hold f32");
    assert_eq!(
        error(&[&pattern(&[3, 5], 0), &ids]),
        "input \"x\" has shape [3, 5], but must have shape [batch, 192]"
    );
    assert!(error(&[&x, &dense_inputs(2)[1]]).ends_with("has shape [2], but \"x\" set batch to 3"));
    assert!(error(&[&x, &Array::vector(vec![0_i64, 10, 0])]).contains("Gather \"lookup\""));
    let short = Input::new(DType::F32, x.shape(), &x.bytes()[4..]);
    assert!(
        compiled
            .prepare([short, (&ids).into()])
            .err()
            .unwrap()
            .to_string()
            .contains("do not make f32[3, 192]")
    );
    let call = compiled.prepare([(&x).into(), (&ids).into()]).unwrap();
    let error = call.run_into([&mut [0; 8][..], &mut [0; 48]], CallOptions::default()).unwrap_err();
    assert_eq!(
        error.to_string(),
        "output \"y\" is f32[3, 192], of 2304 bytes, but its buffer has 8"
    );
    // None of them has spoiled the next call.
    let inputs = [x, ids];
    assert_eq!(contents(&compiled.call(&inputs).unwrap()), expected(&dense(0), &inputs));
}

#[test]
fn many_threads_call_at_once_with_changing_sizes() {
    let graph = dense(0);
    let cases = [0, 1, 5, 70].map(dense_inputs).map(|inputs| (expected(&graph, &inputs), inputs));
    for backend in backends() {
        let compiled = compile(&graph, &options(backend, 3)).unwrap();
        std::thread::scope(|scope| {
            for thread in 0..8 {
                let (compiled, cases) = (&compiled, &cases);
                scope.spawn(move || {
                    for (wanted, inputs) in cases.iter().cycle().skip(thread).take(20) {
                        assert_eq!(&contents(&compiled.call(inputs).unwrap()), wanted);
                    }
                });
            }
        });
    }
}

#[test]
fn env_funcs_state_and_sizes_from_data() {
    let twice: &HostFunction = &|_, inputs, outputs| {
        let values = inputs[0]
            .bytes
            .unwrap()
            .chunks(4)
            .map(|x| 2.0 * f32::from_le_bytes(x.try_into().unwrap()));
        outputs[0].bytes.copy_from_slice(&values.flat_map(f32::to_le_bytes).collect::<Vec<_>>());
        Ok(())
    };
    let x = Array::vector(vec![1.0_f32, -2.0, 3.0, -4.0]);
    for (backend, fenced) in
        backends().into_iter().flat_map(|backend| [(backend, false), (backend, fences())])
    {
        let mut options = options(backend, 1);
        options.settings.fenced = fenced;
        let (compiled, mut total) = (compile(&hosted(), &options).unwrap(), [0; 16]);
        let mut run = |host: Option<&HostFunction>| {
            let call = compiled.prepare([(&x).into(), Input::in_place(DType::F32, &[4])])?;
            call.run_with(
                [None, Some(&mut total[..])],
                CallOptions { host, ..CallOptions::default() },
            )
        };
        assert_eq!(contents(&run(Some(twice)).unwrap()), [(vec![2], vec![2.0, 6.0])]);
        assert!(
            run(Some(&|_, _, _| Err(Error::new("no luck"))))
                .unwrap_err()
                .to_string()
                .ends_with("no luck")
        );
        assert!(
            run(Some(&|_, _, _| panic!("boom")))
                .unwrap_err()
                .to_string()
                .ends_with("it panicked: boom")
        );
        assert!(run(None).unwrap_err().to_string().contains("twice"));
        run(Some(twice)).unwrap();
        assert_eq!(total, [4.0_f32, -8.0, 12.0, -16.0].map(f32::to_le_bytes).as_flattened());
    }
}

#[test]
fn denormals_are_flushed_only_when_asked_and_on_every_worker() {
    let tiny = Array::vector(vec![1e-40_f32; 1 << 20]);
    for flush in [true, false] {
        let mut options = options(Backend::Cranelift, 2);
        options.settings.flush_denormals = flush;
        let result =
            compile(&scale(2.0), &options).unwrap().call(std::slice::from_ref(&tiny)).unwrap();
        assert!(result[0].to_vec::<f32>().unwrap().iter().all(|&y| (y.to_bits() == 0) == flush));
        assert_ne!((black_box(1e-40_f32) * 2.0).to_bits(), 0);
    }
}

#[test]
fn arenas_are_capped_and_not_kept_past_their_limit() {
    let graph = graph(|b| {
        let x = b.input(
            "x",
            tensorkiln_ir::TensorType::new(DType::F32, [tensorkiln_ir::Dim::named("n")]),
        )?;
        let sorted = b.sort(x, 0, false)?;
        b.output("sorted", sorted);
        Ok(())
    });
    let mut options = options(Backend::Cranelift, 1);
    (options.settings.max_arena_bytes, options.settings.keep_arena_bytes) = (1 << 20, 1 << 14);
    let compiled = compile(&graph, &options).unwrap();
    let call =
        |length| compiled.call(&[pattern(&[length], 0)]).map(|_| compiled.kept_arena_bytes());
    assert_eq!(call(100), compiled.arena_bytes(&[100], 1));
    assert_eq!(call(10_000), Ok(0));
    assert!(call(1 << 18).unwrap_err().to_string().ends_with("but the limit is 1048576"));
    assert!(
        compiled.arena_bytes(&[i64::MAX], 1).unwrap_err().to_string().contains("too large: n =")
    );
    assert!(FixedCall::new(&compiled, &[1 << 30]).is_err());
}

#[test]
fn a_profile_times_each_call_and_counts_its_tasks() {
    for threads in [1, 4] {
        let options = Options { profile: true, ..options(Backend::Cranelift, threads) };
        let (compiled, inputs) = (compile(&dense(0), &options).unwrap(), dense_inputs(500));
        let mut times = vec![Timing::default(); compiled.metadata().calls().len()];
        let options = CallOptions { times: Some(&mut times), ..CallOptions::default() };
        compiled.prepare(inputs.iter().map(Input::from)).unwrap().run(options).unwrap();
        assert!(times.len() >= 2 && times.iter().all(|it| !it.time.is_zero()), "{times:?}");
        assert_eq!(times.iter().any(|it| it.tasks > 1), threads > 1, "{times:?}");
    }
}

#[test]
fn results_have_equal_bits_on_1_to_64_threads_and_beside_other_callers() {
    let (graph, inputs) = (dense(0), dense_inputs(700));
    let on = |threads| compile(&graph, &options(Backend::Cranelift, threads)).unwrap();
    let wanted = contents(&on(1).call(&inputs).unwrap());
    for threads in [2, 3, 5, 8, 13, 16, 31, 64] {
        let compiled = on(threads);
        let agrees = || assert!(contents(&compiled.call(&inputs).unwrap()) == wanted, "{threads}");
        agrees();
        std::thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(agrees)));
    }
}

#[test]
fn programs_of_one_model_share_their_packed_weights() {
    let (model, other) = (dense(0), dense(1));
    let weights = |graph, backend| {
        let compiled = compile(graph, &options(backend, 2)).unwrap();
        compiled.blobs().iter().max_by_key(|blob| blob.len()).unwrap().clone()
    };
    let first = weights(&model, Backend::Cranelift);
    for backend in backends() {
        assert_eq!(weights(&model, backend).identity(), first.identity());
    }
    assert_ne!(*weights(&other, Backend::Cranelift), *first);
    let weak = first.downgrade();
    drop(first);
    assert!(weak.upgrade().is_none());
}

#[test]
fn the_pool_does_each_item_once_and_passes_on_a_panic() {
    for (threads, count) in [(0, 3), (1, 5), (2, 0), (2, 1), (5, 1000)] {
        let done = AtomicUsize::new(0);
        let squares = pool::map(threads, (0..count).collect(), |item: usize| {
            done.fetch_add(1, Ordering::Relaxed);
            pool::map(2, vec![item, item], |factor| factor).iter().product::<usize>()
        });
        assert_eq!(
            (done.into_inner(), squares),
            (count, (0..count).map(|item| item * item).collect())
        );
    }
    assert!(
        std::panic::catch_unwind(|| pool::map(2, vec![1, 0], |item| assert_eq!(item, 1))).is_err()
    );
}

#[test]
fn llvm_is_there_or_the_error_says_how_to_get_it() {
    match compile(&scale(2.0), &options(Backend::Llvm, 1)) {
        Ok(compiled) => assert_eq!(compiled.backend(), Backend::Llvm),
        Err(error) => assert!(error.to_string().contains("--features llvm")),
    }
}
