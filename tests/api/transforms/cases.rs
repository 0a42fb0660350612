//! What the random functions do not reach: loops that data ends, faults, errors and kernel counts.

use std::sync::atomic::{AtomicUsize, Ordering};

use tensorkiln::*;

use super::{assert_near, numbers};
use crate::failure;

fn root(x: &Tensor) -> Tensor {
    while_loop(&(x + 1), |y| (y * y - x).abs().gt(1e-13), |y| (y + x / y) / 2)
}

fn decay(start: &Tensor, rate: &Tensor, options: ScanOptions) -> Tensor {
    scan_with(start, &(), |x, ()| ((x * rate).sin(), ()), options).0
}

/// How many kernels a call of `f` runs, unless it has a loop between them.
fn kernels<I: Tree, O: Tree>(f: &CompiledFunction<I, O>, inputs: &I) -> Option<usize> {
    f.call(inputs).unwrap();
    let f = CompiledFunction::from_graph(f.graph().unwrap()).unwrap();
    let sequence = f.sequence(&Vec::from_iter(flatten(inputs).into_iter().cloned())).ok()?;
    Some(sequence.actions.iter().filter(|it| matches!(it, Action::CallFunction(_))).count())
}

#[test]
fn a_small_body_is_one_kernel() {
    let (steps, rate) = (|| ScanOptions::new().length(50), Tensor::scalar(0.9f64));
    let one = jit(move |(x, rate): &(Tensor, Tensor)| decay(x, rate, steps()));
    assert_eq!(kernels(&one, &(Tensor::from([1.0f64, 2.0]), rate.clone())), Some(1));
    let many = jit(move |(xs, rate): &(Tensor, Tensor)| {
        vmap(xs, |x| decay(x, rate, steps())).sum_all().grad(rate)
    });
    assert!(kernels(&many, &(Tensor::ones([100, 2], DType::F64), rate)).is_some());
    let solve = jit(|a: &Tensor| a.inverse());
    assert!(kernels(&solve, &Tensor::ones([100, 6, 6], DType::F32)).is_some());
}

#[test]
fn a_large_body_is_a_loop_with_the_same_gradient() {
    let run = |is_plain: bool| {
        jit(move |(weights, inputs): &(Tensor, Tensor)| {
            let step = |state: &Tensor, x: &Tensor| (state.matmul(weights) * 0.1 + x).tanh();
            let start = Tensor::zeros([40], DType::F64);
            let last = match is_plain {
                true => (0..6).fold(start, |state, at| step(&state, &inputs.at(0, at))),
                false => scan(&start, inputs, |state, x| (step(state, x), ())).0,
            };
            last.sum_all().grad(weights)
        })
    };
    let inputs = (
        Tensor::normal(&[40, 40], 1).cast(DType::F64),
        Tensor::normal(&[6, 40], 2).cast(DType::F64),
    );
    assert_eq!(kernels(&run(false), &inputs), None);
    assert_near(
        &run(false).call(&inputs).unwrap(),
        &numbers(&run(true).call(&inputs).unwrap()),
        1e-10,
    );
}

#[test]
fn recomputing_stores_few_states() {
    let slope = |options: ScanOptions| {
        let f = jit(move |(x, rate): &(Tensor, Tensor)| {
            decay(x, rate, options.clone()).sum_all().grad(rate)
        });
        let inputs = (Tensor::ones([700], DType::F64), Tensor::scalar(1.5f64));
        (f.arena_bytes(&inputs).unwrap(), f.call(&inputs).unwrap())
    };
    let options = ScanOptions::new().length(1010);
    let ((stored, wanted), (kept, got)) = (slope(options.clone()), slope(options.recompute(32)));
    assert_near(&got, &numbers(&wanted), 1e-10);
    assert!(stored >= 1010 * 700 * 8 && kept < stored / 8, "{kept} of {stored}");
}

#[test]
fn any_length_needs_one_capture() {
    for options in [
        ScanOptions::new(),
        ScanOptions::new().recompute(3),
        ScanOptions::new().recompute(3).reverse(),
    ] {
        let reverses = format!("{options:?}").contains("reverse: true");
        let sums = move |values: &Tensor| {
            let (last, all) = scan_with(
                &Tensor::scalar(1.0f64),
                values,
                |x, by| (x * by, x + 0),
                options.clone(),
            );
            (last.grad(values), all, last)
        };
        let f = jit_with(sums, Options::new().symbolic("input", 0, "steps"));
        for steps in [0, 1, 3, 7] {
            let (slopes, all, last) =
                f.call(&Tensor::from_vec(vec![2.0f64; steps], &[steps]).unwrap()).unwrap();
            let power = |at: usize| f64::from(1 << at);
            assert_near(&last, &[power(steps)], 0.0);
            assert_near(&slopes, &vec![power(steps) / 2.0; steps], 0.0);
            assert_near(
                &all,
                &Vec::from_iter(
                    (0..steps).map(|at| power(if reverses { steps - 1 - at } else { at })),
                ),
                0.0,
            );
        }
        assert_eq!(f.recapture_count(), 0);
    }
}

#[test]
fn what_examples_share_is_computed_with_no_examples() {
    let count = |xs: &Tensor| {
        scan_with(
            &(xs.clone(), Tensor::scalar(0i32)),
            &(),
            |(x, n), ()| ((x * 2, n + 1), ()),
            ScanOptions::new().length(5),
        )
        .0
    };
    let f = jit_with(count, Options::new().symbolic("input", 0, "examples"));
    let (doubled, steps) = f.call(&Tensor::zeros([0], DType::F32)).unwrap();
    assert_eq!((doubled.shape().unwrap(), steps.item::<i32>().unwrap()), (&[0][..], 5));
}

#[test]
fn each_example_makes_its_own_passes() {
    let squares = Tensor::from([4.0f64, 1e4, 0.25]);
    assert_near(&vmap(&squares, root), &[2.0, 100.0, 0.5], 1e-12);
    let slopes = vmap(&squares, |x| jvp(x, &x.ones_like(), root).1);
    assert_near(&slopes, &[0.25, 0.005, 1.0], 1e-9);
    let with_rule = |x: &Tensor| custom_gradient(x, root, |_, y, g| g / (y * 2));
    let second = jit(move |xs: &Tensor| vmap(xs, with_rule).sum_all().grad(xs).sum_all().grad(xs));
    assert_near(&second.call(&squares).unwrap(), &[-1.0 / 32.0, -0.25e-6, -2.0], 1e-9);
    // An example that has finished would read past the end.
    let table = Tensor::from([5i64, 6, 7]);
    let sum_from = |first: &Tensor| {
        while_loop(
            &(first.clone(), first.zeros_like()),
            |(at, _)| at.lt(3),
            |(at, sum)| (at + 1, sum + table.take(0, at)),
        )
        .1
    };
    assert_eq!(vmap(&Tensor::from([0i64, 2, 3]), sum_from).to_vec::<i64>().unwrap(), [18, 7, 0]);
    let guarded = |at: &Tensor| cond(&at.lt(3), || table.take(0, at), || at * 10);
    assert_eq!(vmap(&Tensor::from([1i64, 9]), guarded).to_vec::<i64>().unwrap(), [6, 90]);
}

#[test]
fn sizes_from_data_may_differ_between_examples() {
    let rows = Tensor::from([[1.0f64, -2.0, 3.0], [-1.0, -2.0, 5.0]]);
    let positive = |row: &Tensor| row.compress(0, &row.gt(0));
    assert_near(&vmap(&rows, |row| positive(row).mean_all()), &[2.0, 5.0], 0.0);
    assert_near(&jvp(&rows.at(0, 0), &rows.at(0, 1), |row| positive(row).sum_all()).1, &[4.0], 0.0);
    assert!(failure(vmap(&rows, positive).to_vec::<f64>()).contains("whose shape depends on data"));
}

#[test]
fn an_effect_happens_once_for_each_example_and_step() {
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    let count = |_: &[Any]| Ok(Tensor::scalar(CALLS.fetch_add(1, Ordering::Relaxed) as i64).into());
    let results = |_: &[Any]| Ok(vec![TensorType::new(DType::I64, ())]);
    let next = EnvFunc::define("test.transforms.Next", count).results(results).register().unwrap();
    let f =
        jit(move |xs: &Tensor| vmap(xs, |row| scan(&(), row, |(), x| ((), x + next.apply(&[]))).1));
    assert_eq!(
        f.call(&Tensor::zeros([2, 2], DType::I64)).unwrap().to_vec::<i64>().unwrap(),
        [0, 1, 2, 3]
    );
}

#[test]
fn an_index_out_of_range_in_a_step_is_a_fault() {
    let f = jit(|(table, places): &(Tensor, Tensor)| {
        vmap(places, |own| {
            scan(&Tensor::scalar(0.0f32), own, |sum, at| {
                (sum + table.take(0, at) + (table * sum).take(0, at), ())
            })
            .0
        })
    });
    let call = |last: i32| {
        let places = Tensor::from_vec([vec![-1; 19], vec![last]].concat(), &[10, 2]).unwrap();
        f.call(&(Tensor::from([1.0f32, 2.0, 3.0]), places))
    };
    assert_eq!(call(0).unwrap().to_vec::<f32>().unwrap()[8..], [15.0, 7.0]);
    let error = call(3).unwrap_err();
    assert!(
        error.kind() == ErrorKind::IndexOutOfRange && error.to_string().contains("it is 3"),
        "{error}"
    );
}

#[test]
fn gradients_reach_constants_and_pass_twice_through_bodies() {
    let f = jit(|x: &Tensor| {
        let constant = x.ones_like();
        let y = cond(&x.gt(0), || x.pow(3) * &constant, || x * 1);
        (y.grad(x).grad(x), y.grad(&constant))
    });
    let (second, of_constant) = f.call(&Tensor::scalar(2.0f64)).unwrap();
    assert_eq!((numbers(&second), numbers(&of_constant)), (vec![12.0], vec![8.0]));
    // The state that the loss does not read has an infinite slope.
    let unread = jit(|x: &Tensor| {
        scan_with(
            &(x.clone(), x.zeros_like()),
            &(),
            |(a, b), ()| ((a * 2, b.sqrt()), ()),
            ScanOptions::new().length(3),
        )
        .0
        .0
        .grad(x)
    });
    assert_near(&unread.call(&Tensor::scalar(1.0f64)).unwrap(), &[8.0], 0.0);
    assert_near(
        &vmap(&Tensor::from([3.0f64]), |x| jvp(x, &x.ones_like(), |x| x * x.detach()).1),
        &[3.0],
        0.0,
    );
}

/// `version1_scan.tkg` is this function's graph, and must load for ever.
#[test]
fn a_scan_is_saved_with_its_graph() -> Result<()> {
    let f = jit(|xs: &Tensor| {
        scan_with(
            &Tensor::scalar(0i32),
            xs,
            |sum, x| (sum + x, sum + x),
            ScanOptions::new().reverse(),
        )
        .1
    });
    let values = Tensor::from([1i32, 2, 3]);
    f.call(&values)?;
    let sample = Graph::load(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/api/version1_scan.tkg"))?;
    for graph in [Graph::from_bytes(f.graph()?.to_bytes()?)?, sample] {
        let results = CompiledFunction::from_graph(graph)?.call(std::slice::from_ref(&values))?;
        assert_eq!(results[0].to_vec::<i32>()?, [6, 5, 3]);
    }
    assert_eq!(f.call(&values)?.to_vec::<i32>()?, [6, 5, 3]);
    Ok(())
}

#[test]
fn mistakes_are_named() {
    let (zero, three, four) =
        (Tensor::scalar(0.0f32), Tensor::zeros([3], DType::F32), Tensor::zeros([4], DType::F32));
    let captured =
        jit(|x: &Tensor| custom_gradient(&(x * 2), |y| y * x, |_, _, g| g.clone()).grad(x));
    let misshapen =
        jit(|x: &Tensor| custom_gradient(x, Tensor::sum_all, |_, _, g| g.clone()).grad(x));
    let cases = [
        (
            scan(&zero, &three, |_, _| (four.clone(), ())).0,
            "the state begins as f32[], but a step yields f32[4]",
        ),
        (
            scan(&three, &three, |_, _| (four.clone(), ())).0,
            "the state begins as f32[3], but a step yields f32[4]",
        ),
        (
            scan(&zero, &(three.clone(), four.clone()), |x, _| (x.clone(), ())).0,
            "axis 0 of f32[4] must have size 3",
        ),
        (scan(&zero, &(), |x, ()| (x.clone(), ())).0, "give `ScanOptions::length`"),
        (
            scan_with(&zero, &three, |x, _| (x.clone(), ()), ScanOptions::new().recompute(0)).0,
            "at least 1 step",
        ),
        (
            scan(&vec![zero.clone()], &three, |_, x| (vec![], x.clone())).1,
            "changes the state's tree",
        ),
        (vmap(&zero, |x| x + 1), "f32[] has no axis to go along"),
        (vmap(&(), |()| zero.clone()), "there is no tensor to map over"),
        (jvp(&three, &four, |x| x + 1).1, "must have size 3"),
        (jacobian(&Tensor::scalar(1i32), |x| x + 1).1, "only floats have derivatives"),
    ];
    for (tensor, cause) in cases {
        let message = failure(tensor.to_vec::<f32>());
        assert!(message.contains(cause) && message.contains("cases.rs"), "{message}");
    }
    assert!(failure(captured.call(&zero)).contains("make that an input"));
    assert!(failure(misshapen.call(&three)).contains("f32[] is given as the gradient of f32[3]"));
}
