//! Random smooth functions of two `f64` tensors, written with the public API.

use tensorkiln::*;

use crate::random::values::Dice;

/// The shapes of a function's arguments.
pub const SHAPES: [&[usize]; 2] = [&[3, 2], &[2]];

/// A function, as a seed for each of its steps.
#[derive(Clone, Debug)]
pub struct Program {
    pub seeds: Vec<u64>,
    /// Whether its scans are Rust loops, its `vmap`s too, and its gradients are all derived.
    pub is_plain: bool,
}

impl Program {
    /// A vector that depends on every value that the function makes.
    pub fn run(&self, (x, y): &(Tensor, Tensor)) -> Tensor {
        let mut pool = vec![x.clone(), y.clone()];
        for &seed in &self.seeds {
            pool.push(self.step(&mut Dice(seed), &pool, 0));
        }
        pool[2..].iter().fold(Tensor::zeros([2], DType::F64), |sum, x| sum + fit(x, &[2]))
    }

    /// A few steps from `own`, and the last value as a tensor of `shape`.
    fn body(
        &self,
        seed: u64,
        outer: &[Tensor],
        own: &[&Tensor],
        shape: &[usize],
        depth: usize,
    ) -> Tensor {
        let (dice, mut pool) = (&mut Dice(seed), outer.to_vec());
        pool.extend(own.iter().copied().cloned());
        for _ in 0..1 + dice.below(2) {
            pool.push(self.step(dice, &pool, depth + 1));
        }
        own.iter().fold(fit(&pool[pool.len() - 1], shape), |sum, x| sum + fit(x, shape) * 0.5).sin()
    }

    fn step(&self, dice: &mut Dice, pool: &[Tensor], depth: usize) -> Tensor {
        let mut any = || &pool[pool.len() - 1 - dice.below(pool.len()).min(dice.below(pool.len()))];
        let (x, other) = (any(), any());
        let (matrix, like) = (fit(x, &[3, 2]), fit(other, x.shape().unwrap()));
        let places = (fit(other, &[2]) * 1000).cast(DType::I32) % 3;
        let (size, seed) = (dice.pick(&[1, 2, 3, 5]), dice.bits());
        let square =
            fit(x, &[size, size]) + Tensor::eye(size, DType::F64).flip(dice.below(2) as isize) * 4;
        match dice.below(if depth < 2 { 30 } else { 19 }) {
            0 => x.tanh() * &like,
            1 => x / (like.square() + 1),
            2 => x.maximum(&like * 0.7 + 0.01) - like.exp(),
            3 => x.lt(0.3).select(x.square(), like),
            4 => matrix.matmul(&fit(other, &[2, 4])),
            5 => fit(other, &[2, 2, 3]).matmul(&matrix.unsqueeze(0).tile([2, 1, 1])),
            6 => Tensor::concat([&matrix.flip(0).slice(0, 1..), &fit(other, &[1, 2])], 0).t(),
            7 => matrix.pad(1, 1, 2, other.sum_all()).update_slice([1, 1], &fit(other, &[2, 2])),
            8 => matrix.prod(0) + matrix.max(0) + matrix.sum(1).mean_all(),
            9 => matrix.cumsum(0) * matrix.cumprod(1),
            10 => matrix.take(0, &places) + matrix.take(0, &Tensor::from([2i32, -3])),
            11 => {
                matrix.put_add(0, &places, fit(other, &[2, 2])).put(1, &Tensor::from([1i32]), 0.5)
            }
            12 => matrix.sort(0).softmax(1),
            13 => fit(x, &[1, 2, 4])
                .conv(&fit(other, &[2, 2, 2]), &Window::new())
                .avg_pool(&[2], &Window::new()),
            14 => square.solve(&fit(other, &[size, 2])),
            15 => (square.matmul(&square.t()) + Tensor::eye(size, DType::F64)).cholesky(),
            16 => (square.det() * 0.01).atan() + square.slogdet().1,
            17 => (fit(x, &[size, size]) + Tensor::eye(size, DType::F64) * 3)
                .solve_upper(&fit(other, &[size])),
            18 => x * Tensor::random_normal(x.shape().unwrap(), DType::F64, &places.at(0, 0)),
            19 | 20 => {
                let side = |seed| move || self.body(seed, pool, &[x], &[2], depth);
                cond(&other.sum_all().sin().gt(0.2), side(seed), side(seed + 1))
            }
            // The side that is not taken has no slope there.
            21 => {
                let sum = other.sum_all().sin();
                cond(&sum.gt(0), || (&sum + 0.01).sqrt(), || (0.01 - &sum).log())
            }
            22..=25 => self.scan(dice, pool, (x, other), depth),
            26 | 27 => {
                let each = |row: &Tensor| self.body(seed, pool, &[row], &[2], depth);
                let rows = fit(x, &[dice.pick(&[2, 5, 9]), 2]);
                if self.is_plain {
                    Tensor::stack(&Vec::from_iter(elements(&rows).iter().map(each)), 0)
                } else {
                    vmap(&rows, each)
                }
            }
            28 => {
                let inner = x * 1;
                self.body(seed, pool, &[&inner], &[2], depth).sum_all().grad(&inner).tanh()
            }
            _ if self.is_plain => x.sin() * like,
            _ => custom_gradient(
                &(x.clone(), like),
                |(a, b)| a.sin() * b,
                |(a, b), _, g| (g * b * a.cos(), g * a.sin()),
            ),
        }
    }

    fn scan(
        &self,
        dice: &mut Dice,
        pool: &[Tensor],
        (x, other): (&Tensor, &Tensor),
        depth: usize,
    ) -> Tensor {
        let (steps, reverse, seed) = (dice.pick(&[1, 2, 3]), dice.one_in(2), dice.bits());
        let (mut options, block) = (ScanOptions::new(), dice.below(5));
        options = if reverse { options.reverse() } else { options };
        options = if (1..3).contains(&block) { options.recompute(block) } else { options };
        let (initial, sequence) = ((fit(x, &[2]), Tensor::scalar(0.5f64)), fit(other, &[steps, 3]));
        let step = |(state, time): &(Tensor, Tensor), element: &Tensor| {
            let next = self.body(seed, pool, &[state, element], &[2], depth) * time;
            ((next, time + 0.25), state.sum_all() * element)
        };
        let ((last, _), stack) = if self.is_plain {
            let (mut state, mut parts) = (initial, elements(&sequence));
            for at in (0..steps).map(|pass| if reverse { steps - 1 - pass } else { pass }) {
                (state, parts[at]) = step(&state, &parts[at]);
            }
            (state, Tensor::stack(&parts, 0))
        } else {
            scan_with(&initial, &sequence, step, options)
        };
        if seed % 3 == 0 { last } else { last + fit(&stack, &[2]) }
    }
}

fn elements(x: &Tensor) -> Vec<Tensor> {
    (0..x.shape().unwrap()[0]).map(|at| x.at(0, at as isize)).collect()
}

/// A tensor of `shape`, of numbers that stay small, to which every element of `x` adds.
fn fit(x: &Tensor, shape: &[usize]) -> Tensor {
    if x.shape().unwrap() == shape {
        return x.sin();
    }
    let (count, own) =
        (shape.iter().product::<usize>(), x.shape().unwrap().iter().product::<usize>());
    let rows = own.div_ceil(count);
    let long = x.reshape([own]).tile([(rows * count).div_ceil(own)]).narrow(0, 0, rows * count);
    let offsets = Tensor::arange(count).cast(DType::F64) * 0.37;
    (long.reshape([rows, count]).sum(0) + offsets).sin().reshape(shape)
}
