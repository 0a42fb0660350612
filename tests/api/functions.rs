//! The life of a compiled function: captures, Eager, control flow, limits and threads.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tensorkiln::*;

use crate::{failure, floats, vector};

#[test]
fn each_signature_is_captured_once_and_kept() -> Result<()> {
    let runs = Arc::new(AtomicUsize::new(0));
    let counter = runs.clone();
    let f = jit(move |(x, scale): &(Tensor, f32)| {
        counter.fetch_add(1, Ordering::Relaxed);
        x * *scale
    });
    assert!(failure(f.take_graph()).contains("Pending"));
    for _ in 0..2 {
        assert_eq!(floats(&f.call(&(vector(&[1.0]), 2.0))?), [2.0]);
        assert_eq!(floats(&f.call(&(vector(&[1.0, 2.0]), 2.0))?), [2.0, 4.0]);
        assert_eq!(floats(&f.call(&(vector(&[1.0, 2.0]), 3.0))?), [3.0, 6.0]);
    }
    assert_eq!((runs.load(Ordering::Relaxed), f.recapture_count()), (3, 2));
    assert_eq!(f.recapture_reason().unwrap(), "1 changed from 2.0 to 3.0");
    assert_eq!(f.take_graph()?.inputs()[0].to_string(), "0: f32[2]");
    assert!(failure(f.call(&(vector(&[1.0]), 2.0))).contains("taken"));
    assert!(failure(f.take_graph()).contains("taken"));
    Ok(())
}

#[test]
fn an_argument_is_not_confused_with_an_equal_constant() -> Result<()> {
    let one = vector(&[1.0]);
    let constant = one.clone();
    let f = jit(move |(a, b): &(Tensor, Tensor)| a * 100 + b * 10 + &constant);
    assert_eq!(floats(&f.call(&(one.clone(), one))?), [111.0]);
    assert_eq!(floats(&f.call(&(vector(&[2.0]), vector(&[3.0])))?), [231.0]);
    Ok(())
}

#[test]
fn a_symbolic_axis_recaptures_only_if_it_is_read() -> Result<()> {
    let options = Options::new().symbolic("input", 0, "n");
    let mean = jit_with(|x: &Tensor| x.sum(0) / x.dim(0), options.clone());
    let read = try_jit_with(|x: &Tensor| Ok(x.sum(0) / x.shape()?[0]), options);
    for values in [&[2.0][..], &[1.0, 3.0], &[1.0, 2.0, 3.0], &[0.0, 4.0]] {
        assert_eq!(floats(&mean.call(&vector(values))?), [2.0]);
        assert_eq!(floats(&read.call(&vector(values))?), [2.0]);
    }
    assert_eq!(
        (mean.recapture_count(), read.recapture_count(), read.state()),
        (0, 2, State::Compiled)
    );
    assert_eq!(mean.take_graph()?.inputs()[0].shape()[0].name(), Some("n"));
    let wrong = jit_with(|x: &Tensor| x.exp(), Options::new().symbolic("x", 0, "n"));
    assert!(failure(wrong.call(&vector(&[1.0]))).contains("[\"input\"]"));
    Ok(())
}

#[test]
fn reading_data_gives_the_true_value_and_makes_the_function_eager() -> Result<()> {
    let steps = Variable::new("steps", Tensor::scalar(0i32));
    let counted = steps.clone();
    let f = try_jit(move |start: &Tensor| {
        let mut x = start.clone();
        while x.item::<f32>()? > 1.0 {
            x /= 2;
            counted.set(counted.get() + 1);
        }
        Ok((x.grad(start), x))
    });
    for (start, slope, end) in [(8.0f32, 0.125, 1.0), (3.0, 0.25, 0.75)] {
        let (gradient, x) = f.call(&Tensor::scalar(start))?;
        assert_eq!((gradient.item::<f32>()?, x.item::<f32>()?), (slope, end));
    }
    assert_eq!((f.state(), steps.get().item::<i32>()?), (State::Eager, 5));
    assert!(f.eager_reason().unwrap().contains("functions.rs:"));
    assert!(failure(f.take_graph()).contains("Eager"));
    Ok(())
}

#[test]
fn only_what_depends_on_a_call_makes_a_function_eager() -> Result<()> {
    let constant = try_jit(|x: &Tensor| Ok(x * Tensor::arange(4).sum_all().item::<i64>()?));
    assert_eq!(
        (floats(&constant.call(&vector(&[1.0]))?), constant.state()),
        (vec![6.0], State::Compiled)
    );
    let late = try_jit(|x: &Tensor| {
        let kept = x.compress(0, &x.gt(0));
        Ok(&kept * kept.shape()?[0])
    });
    assert_eq!(floats(&late.call(&vector(&[1.0, -1.0, 2.0]))?), [2.0, 4.0]);
    assert_eq!(
        (floats(&late.call(&vector(&[5.0, -1.0, -2.0]))?), late.state()),
        (vec![5.0], State::Eager)
    );
    Ok(())
}

#[test]
fn branches_and_loops_agree_inside_and_outside_jit() -> Result<()> {
    let (weights, gain) = (vector(&[10.0]), Variable::new("gain", vector(&[2.0])));
    let grow = move |x: &Tensor| {
        let step = |all: &Tensor| {
            let last = all.slice(0, -1..);
            let next = cond(&last.lt(5), || &last * gain.get(), || &last + &weights);
            Tensor::concat([all, &next], 0)
        };
        while_loop(x, |all| all.max_all().lt(20), step)
    };
    let f = jit(grow.clone());
    for (start, wanted) in [(2.0, &[2.0, 4.0, 8.0, 18.0, 28.0][..]), (30.0, &[30.0])] {
        assert_eq!(floats(&grow(&vector(&[start]))), wanted);
        assert_eq!(floats(&f.call(&vector(&[start]))?), wanted);
    }
    assert_eq!(f.state(), State::Compiled);
    Ok(())
}

#[test]
fn misused_bodies_are_errors() {
    let x = vector(&[1.0]);
    let ranks = jit(|x: &Tensor| cond(&x.gt(0), || x.clone(), || x.sum_all()));
    assert!(failure(ranks.call(&x)).contains("one branch yields f32[1], and the other f32[]"));
    let escape = jit(|x: &Tensor| {
        let mut leaked = x.clone();
        cond(&x.gt(0), || leaked = x + 1, || ());
        leaked
    });
    assert!(failure(escape.call(&x)).contains("outside"));
    let total = Variable::new("total", x.clone());
    let sets = jit(move |x: &Tensor| cond(&x.gt(0), || total.set(x + 1), || ()));
    assert!(failure(sets.call(&x)).contains("cannot be set inside"));
}

#[test]
fn nested_functions_are_inlined() -> Result<()> {
    let (inner, source) = (jit(|x: &Tensor| x + 1), jit(|x: &Tensor| x * 3));
    source.call(&vector(&[0.0]))?;
    let loaded = CompiledFunction::from_graph(source.take_graph()?)?;
    let outer = try_jit(move |x: &Tensor| loaded.call(&[inner.call(x)?]));
    assert_eq!(
        (floats(&outer.call(&vector(&[1.0]))?[0]), outer.state()),
        (vec![6.0], State::Compiled)
    );
    Ok(())
}

#[test]
fn a_panic_in_the_callable_leaves_the_thread_and_the_function_usable() -> Result<()> {
    let f = jit(|(x, fails): &(Tensor, bool)| if *fails { panic!("on purpose") } else { x + 1 });
    let call = std::panic::AssertUnwindSafe(|| f.call(&(vector(&[1.0]), true)));
    assert!(std::panic::catch_unwind(call).is_err());
    assert_eq!(floats(&f.call(&(vector(&[1.0]) * 2, false))?), [3.0]);
    Ok(())
}

#[test]
fn captures_stay_within_their_limit_and_the_least_used_go() -> Result<()> {
    let probe = jit(|x: &Tensor| x + 1);
    probe.call(&vector(&[0.0]))?;
    let limit = probe.capture_bytes() * 7 / 2;
    let f = jit_with(|x: &Tensor| x + 1, Options::new().max_capture_bytes(limit));
    for size in 2..12 {
        f.call(&vector(&[0.0]))?;
        f.call(&vector(&vec![0.0; size]))?;
        assert!(f.capture_bytes() <= limit);
    }
    assert_eq!(f.recapture_count(), 10);
    f.call(&vector(&[0.0; 2]))?;
    assert_eq!(f.recapture_count(), 11);
    Ok(())
}

#[test]
fn a_call_above_the_arena_limit_is_refused_and_can_be_foreseen() -> Result<()> {
    let options = Options::new().symbolic("input", 0, "n").threads(1).max_arena_bytes(1 << 20);
    let f = jit_with(|x: &Tensor| x.cumsum(0).sort(0).sum_all(), options);
    let (small, large) = (vector(&[1.0; 4]), vector(&vec![1.0; 1 << 20]));
    assert!(f.arena_bytes(&small)? < 1 << 20 && f.arena_bytes(&large)? > 1 << 20);
    assert!(failure(f.call(&large)).contains("the limit is 1048576"));
    assert_eq!(floats(&f.call(&small)?), [10.0]);
    Ok(())
}

#[test]
fn eight_threads_get_the_bits_of_one() -> Result<()> {
    let weights = Tensor::normal(&[96, 80], 1);
    let network = move |x: &Tensor| x.matmul(&weights).gelu().layer_norm(-1, 1e-5).softmax(0);
    let inputs: Vec<_> = (0..8).map(|seed| Tensor::normal(&[70, 96], seed)).collect();
    let (alone, shared) = (jit_with(network.clone(), Options::new().threads(1)), jit(network));
    std::thread::scope(|scope| {
        for (x, shared) in inputs.iter().zip([&shared; 8]) {
            let wanted = alone.call(x).unwrap();
            scope.spawn(move || {
                for _ in 0..20 {
                    assert!(
                        shared.call(x).unwrap().view().unwrap().bytes()
                            == wanted.view().unwrap().bytes()
                    );
                }
            });
        }
    });
    assert_eq!(shared.recapture_count(), 0);
    Ok(())
}

#[test]
fn denormals_are_flushed_only_when_asked() -> Result<()> {
    let (halve, tiny) = (|x: &Tensor| x * 0.5, vector(&[f32::MIN_POSITIVE]));
    assert_eq!(floats(&jit_with(halve, Options::new().flush_denormals(true)).call(&tiny)?), [0.0]);
    assert_eq!(floats(&jit(halve).call(&tiny)?), [f32::MIN_POSITIVE / 2.0]);
    Ok(())
}

#[test]
fn tiering_and_the_cache_keep_the_answer() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let options = Options::new().backend(Backend::Tiered).cache(folder.path(), 1 << 20);
    let f = jit_with(|x: &Tensor| x * x, options);
    if !Backend::Tiered.is_available() {
        assert!(failure(f.call(&vector(&[3.0]))).contains("llvm"));
        return Ok(());
    }
    assert_eq!(floats(&f.call(&vector(&[3.0]))?), [9.0]);
    f.wait_for_final_code()?;
    assert_eq!(floats(&f.call(&vector(&[4.0]))?), [16.0]);
    assert!(folder.path().read_dir()?.count() > 0);
    Ok(())
}

#[test]
fn a_long_chain_outside_jit_is_computed_in_pieces() -> Result<()> {
    let mut x = Tensor::scalar(0i64);
    for step in 0..20_000i64 {
        x += step;
    }
    assert_eq!(x.item::<i64>()?, 19_999 * 20_000 / 2);
    assert!(failure(x.cast(DType::F32).grad(&x).item::<f32>()).contains("inside `jit`"));
    Ok(())
}

#[test]
fn mistakes_name_their_operation_and_cause() {
    let (x, whole) = (vector(&[1.0, 2.0]), Tensor::from([1u8, 2]));
    for (mistaken, wanted) in [
        (&x + vector(&[1.0; 3]), "the shapes [2] and [3] do not broadcast"),
        (&x + &whole, "f32[2] and u8[2] have different element types"),
        (&whole * 0.5, "0.5 is no value of u8"),
        (&whole + -1, "-1 is no value of u8"),
        (x.sum(1), "f32[2] has no axis 1"),
        (x.reshape([x.dim(3)]), "f32[2] has no axis 3"),
        (x.reshape([-2, -1]), "negative"),
        (x.narrow(0, 1, 2), "leave axis 0"),
        (x.take(0, &whole), "take at"),
        (x.chunks::<3>(0)[0].clone(), "must have size"),
        (Tensor::concat([], 0), "no tensors"),
        (Tensor::arange(Dim::named("n")), "symbolic"),
        (Tensor::zeros([1 << 30, 1 << 30], DType::F32), "too large"),
    ] {
        let error = failure(mistaken.view());
        assert!(error.contains(wanted) && error.contains("functions.rs:"), "{error}");
    }
}

#[test]
fn statistics_of_integers_are_those_of_numpy() {
    assert_eq!(Tensor::from([1i32, 2]).mean_all().item::<f64>().unwrap(), 1.5);
    assert_eq!(Tensor::from([true, false]).var_all().item::<f64>().unwrap(), 0.25);
    assert_eq!(Tensor::from([true; 3]).sum_all().item::<i64>().unwrap(), 3);
    assert_eq!(Tensor::from([200u8, 100]).cumsum(0).to_vec::<u64>().unwrap(), [200, 300]);
    assert_eq!(Tensor::from([-100i8, 100]).prod_all().item::<i64>().unwrap(), -10_000);
}

#[test]
#[cfg_attr(not(feature = "cli"), ignore = "starts a program, which an emulator cannot")]
fn a_float_that_keeps_changing_is_reported_once() {
    const CHILD: &str = "TENSORKILN_TEST_FLOATS";
    if std::env::var_os(CHILD).is_some() {
        let f = jit(|(x, rate, count): &(Tensor, f64, usize)| x * *rate * *count);
        (0..6).for_each(|count| _ = f.call(&(vector(&[1.0]), 0.5, count)).unwrap());
        eprintln!("floats");
        return (1..12)
            .for_each(|step| _ = f.call(&(vector(&[1.0]), 0.1 / f64::from(step), 1)).unwrap());
    }
    let mut command = std::process::Command::new(std::env::current_exe().unwrap());
    let output = command
        .args(["a_float_that_keeps_changing", "--nocapture"])
        .env(CHILD, "1")
        .output()
        .unwrap();
    let wanted = "floats\nwarning: a `jit` function is compiled again for each new value of its argument `1`\n  \
                  help: pass it as a tensor, with `Tensor::scalar`, to compile once\n";
    assert_eq!(String::from_utf8_lossy(&output.stderr), wanted);
}
