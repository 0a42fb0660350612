//! A numeric function with no network in it: the Mandelbrot set, by a native loop.

use tensorkiln::{DType, Result, Tensor, Tree, jit, while_loop};

const SHADES: &[u8] = b" .:-=+*#%@";
const ROUNDS: i32 = 45;

#[derive(Clone, Tree)]
struct Orbit {
    real: Tensor,
    imaginary: Tensor,
    /// For each point, the rounds that it has stayed near the origin.
    stayed: Tensor,
    round: Tensor,
}

fn escape_times((x, y): &(Tensor, Tensor)) -> Tensor {
    let origin = (x + y).zeros_like();
    let (stayed, round) = (origin.cast(DType::I32), Tensor::scalar(0i32));
    let start = Orbit { real: origin.clone(), imaginary: origin, stayed, round };
    let step = |Orbit { real, imaginary, stayed, round }: &Orbit| Orbit {
        real: real.square() - imaginary.square() + x,
        imaginary: 2.0 * real * imaginary + y,
        stayed: stayed + (real.square() + imaginary.square()).le(4).cast(DType::I32),
        round: round + 1,
    };
    while_loop(&start, |orbit| orbit.round.lt(ROUNDS), step).stayed
}

fn main() -> Result<()> {
    let x = Tensor::arange(78).cast(DType::F32) / 28 - 2.1;
    let y = Tensor::arange(25).cast(DType::F32).unsqueeze(1) / 11 - 1.09;
    let shades = jit(escape_times).call(&(x, y))? * (SHADES.len() - 1) / ROUNDS;
    for row in shades.as_slice::<i32>()?.chunks(78) {
        println!("{}", String::from_iter(row.iter().map(|&shade| SHADES[shade as usize] as char)));
    }
    Ok(())
}
