//! `scan`, `vmap` and derivatives on random functions, each against a plainer way to the same numbers.

mod cases;
mod programs;

use proptest::prelude::*;
use tensorkiln::*;

use self::programs::{Program, SHAPES};
use crate::random::config;
use crate::random::values::Dice;

type Pair = (Tensor, Tensor);

#[track_caller]
pub fn assert_near(got: &Tensor, wanted: &[f64], tolerance: f64) {
    let got: Vec<f64> = got.to_vec().unwrap();
    let is_near = |(a, b): (&f64, &f64)| a == b || (a - b).abs() <= tolerance * (1.0 + b.abs());
    assert!(
        got.len() == wanted.len() && got.iter().zip(wanted).all(is_near),
        "{got:?} is not {wanted:?}"
    );
}

pub fn numbers(x: &Tensor) -> Vec<f64> {
    x.to_vec().unwrap()
}

/// Numbers between -1 and 1.
pub fn sample(shape: &[usize], dice: &mut Dice) -> Tensor {
    let each =
        (0..shape.iter().product()).map(|_| (dice.bits() >> 11) as f64 / (1u64 << 52) as f64 - 1.0);
    Tensor::from_vec(each.collect(), shape).unwrap()
}

fn arguments(dice: &mut Dice) -> Pair {
    (sample(SHAPES[0], dice), sample(SHAPES[1], dice))
}

fn options(dice: &mut Dice) -> Options {
    let backend =
        if cfg!(feature = "llvm") && dice.one_in(12) { Backend::Llvm } else { Backend::Cranelift };
    Options::new().backend(backend).threads(1 + dice.below(2))
}

fn joined<'a>(parts: impl IntoIterator<Item = &'a Tensor>) -> Tensor {
    Tensor::concat(&Vec::from_iter(parts.into_iter().map(|x| x.unsqueeze(0).flatten_from(0))), 0)
}

/// The result, and the gradients of its first element.
fn with_gradients(program: &Program, inputs: &Pair) -> Tensor {
    let y = program.run(inputs);
    let gradients = y.at(0, 0).grad(inputs);
    joined([&y, &gradients.0, &gradients.1])
}

fn seeds() -> impl Strategy<Value = Vec<u64>> {
    prop::collection::vec(any::<u64>().no_shrink(), 1..4)
}

proptest! {
    #![proptest_config(config(24))]

    #[test]
    fn transforms_equal_plain_loops(setup in any::<u64>().no_shrink(), seeds in seeds()) {
        let dice = &mut Dice(setup);
        let inputs = arguments(dice);
        let [got, wanted] = [false, true].map(|is_plain| {
            let program = Program { seeds: seeds.clone(), is_plain };
            jit_with(move |inputs: &Pair| with_gradients(&program, inputs), options(dice)).call(&inputs).unwrap()
        });
        assert_near(&got, &numbers(&wanted), 1e-9);
    }

    #[test]
    fn both_modes_equal_differences(setup in any::<u64>().no_shrink(), seeds in seeds()) {
        let (dice, program) = (&mut Dice(setup), Program { seeds, is_plain: false });
        let (point, direction) = (arguments(dice), arguments(dice));
        let slopes = move |(point, direction): &(Pair, Pair)| {
            let (y, forward) = jvp(point, direction, |inputs| program.run(inputs));
            let (of_x, of_y) = program.run(point).jacobian(point);
            let (_, columns) = jacobian(&point.1, |y| program.run(&(point.0.clone(), y.clone())));
            [y, forward, (of_x * &direction.0).sum([1, 2]) + of_y.matmul(&direction.1), of_y, columns]
        };
        let f = jit_with(slopes, options(dice));
        let [_, forward, reverse, rows, columns] = f.call(&(point.clone(), direction.clone())).unwrap();
        assert_near(&forward, &numbers(&reverse), 1e-9);
        assert_near(&columns, &numbers(&rows), 1e-9);
        // A step may cross a jump, as of an index. Two such steps are most unlikely.
        let error = |step: f64| {
            let [above, below] = [step, -step].map(|step| {
                let moved = zip_tensors(&point, &direction, |x, along| x + along * step).unwrap();
                numbers(&f.call(&(moved, direction.clone())).unwrap()[0])
            });
            let errors = numbers(&forward).into_iter().enumerate();
            errors.map(|(at, slope)| ((above[at] - below[at]) / (2.0 * step) - slope).abs() / (1.0 + slope.abs())).sum::<f64>()
        };
        prop_assert!(error(1e-7) < 1e-4 || error(1e-9) < 1e-4, "{} and {}", error(1e-7), error(1e-9));
    }

    #[test]
    fn vmap_equals_a_loop(setup in any::<u64>().no_shrink(), seeds in seeds()) {
        let (dice, program) = (&mut Dice(setup), Program { seeds, is_plain: false });
        let (count, shares, own) = (dice.pick(&[1, 3, 7, 16, 37]), dice.one_in(2), program.clone());
        let (mut options, mut examples) = (options(dice), Vec::from_iter((0..count).map(|_| arguments(dice))));
        let shared = examples[0].1.clone();
        examples.iter_mut().filter(|_| shares).for_each(|example| example.1 = shared.clone());
        if dice.one_in(2) {
            options = options.symbolic("0", 0, "examples").symbolic("1", 0, "examples");
        }
        let one = jit(move |inputs: &Pair| with_gradients(&own, inputs));
        let wanted: Vec<Vec<f64>> = examples.iter().map(|it| numbers(&one.call(it).unwrap())).collect();
        let all = move |(xs, ys, shared): &(Tensor, Tensor, Tensor)| {
            let pair = |(x, y): &Pair| (x.clone(), if shares { shared.clone() } else { y.clone() });
            let both = (xs.clone(), ys.clone());
            let outside = vmap(&both, |it| program.run(&pair(it))).at(1, 0).sum_all().grad(&(xs.clone(), shared.clone()));
            (vmap(&both, |it| with_gradients(&program, &pair(it))), outside)
        };
        let (xs, ys): (Vec<Tensor>, Vec<Tensor>) = examples.into_iter().unzip();
        let inputs = (Tensor::stack(&xs, 0), Tensor::stack(&ys, 0), shared);
        let (each, (of_xs, of_shared)) = jit_with(all, options).call(&inputs).unwrap();
        assert_near(&each, &wanted.concat(), 1e-9);
        assert_near(&of_xs, &Vec::from_iter(wanted.iter().flat_map(|it| it[2..8].to_vec())), 1e-9);
        let total = |at: usize| if shares { wanted.iter().map(|it| it[at]).sum() } else { 0.0 };
        assert_near(&of_shared, &[total(8), total(9)], 1e-9);
    }
}
