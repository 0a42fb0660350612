//! The price of an Asian call and its slopes, from 100,000 random paths of 100 steps: random numbers
//! by key, and forward mode through a `scan`.

mod timing;

use rand::{Rng, SeedableRng};
use tensorkiln::{CompiledFunction, DType, Options, Result, Tensor, jacobian, jit_with, scan};

const PATHS: usize = 100_000;
const STEPS: usize = 100;
const STRIKE: f64 = 100.0;
/// In years.
const TIME_STEP: f64 = 1.0 / STEPS as f64;

/// The price of the stock, the rate of interest and the volatility.
pub const MARKET: [f64; 3] = [100.0, 0.05, 0.2];

fn price(market: &Tensor, key: &Tensor) -> Tensor {
    let [stock, rate, volatility] = [0, 1, 2].map(|at| market.at(0, at));
    let drift = (&rate - volatility.square() / 2) * TIME_STEP;
    let start = (stock.log().broadcast_to([PATHS]), Tensor::zeros([PATHS], DType::F64));
    let ((_, sum), ()) = scan(&start, &key.split_key(STEPS), |(level, sum), key| {
        let shock = Tensor::random_normal([PATHS], DType::F64, key) * TIME_STEP.sqrt();
        let level = level + &drift + &volatility * shock;
        ((level.clone(), sum + level.exp()), ())
    });
    (sum / STEPS - STRIKE).relu().mean_all() * (-rate).exp()
}

/// From the market and a key: the price, and its slope along each number of the market.
pub fn compiled() -> CompiledFunction<(Tensor, Tensor), Tensor> {
    let both = |(market, key): &(Tensor, Tensor)| {
        let (price, slopes) = jacobian(market, |market| price(market, key));
        Tensor::concat([&price.unsqueeze(0), &slopes], 0)
    };
    jit_with(both, Options::new().threads(1))
}

/// The same in plain Rust, with the slopes worked out by hand and `rand`'s quickest generator.
pub fn plain([stock, rate, volatility]: [f64; 3], seed: u64) -> [f64; 4] {
    let (mut random, mut totals) = (rand::rngs::SmallRng::seed_from_u64(seed), [0.0; 4]);
    let drift = (rate - volatility * volatility / 2.0) * TIME_STEP;
    for _ in 0..PATHS {
        let (mut level, mut by_volatility, mut sums) = (stock.ln(), 0.0, [0.0; 3]);
        for step in 1..=STEPS {
            let shock = random.sample::<f64, _>(rand_distr::StandardNormal) * TIME_STEP.sqrt();
            level += drift + volatility * shock;
            by_volatility += shock - volatility * TIME_STEP;
            let value = level.exp();
            sums = [
                sums[0] + value,
                sums[1] + value * step as f64 * TIME_STEP,
                sums[2] + value * by_volatility,
            ];
        }
        let [mean, by_rate, by_volatility] = sums.map(|sum| sum / STEPS as f64);
        if mean > STRIKE {
            let own = [mean - STRIKE, mean / stock, by_rate - (mean - STRIKE), by_volatility];
            totals = std::array::from_fn(|at| totals[at] + own[at]);
        }
    }
    totals.map(|total| total / PATHS as f64 * (-rate).exp())
}

fn main() -> Result<()> {
    let (compiled, inputs) = (compiled(), (Tensor::from(MARKET), Tensor::scalar(1u64)));
    timing::report("compiled", || compiled.call(&inputs)?.to_vec())?;
    timing::report("plain Rust", || Ok(plain(std::hint::black_box(MARKET), 1).to_vec()))
}
