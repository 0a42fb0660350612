//! Trains a small decoder on one sentence, with Adam.
//!
//! The forward pass, the gradients and the optimizer are one compiled step, whose weights and
//! moments are variables that it updates in place.

use tensorkiln::{DType, Error, Result, Tensor, Variable, jit};

const TEXT: &str = "the kiln turns soft graphs into hard code, one kernel at a time. ";
const VOCABULARY: usize = 128;
const WIDTH: usize = 32;
const HEADS: usize = 2;
const LAYERS: usize = 2;
const STEPS: usize = 150;

/// The embeddings of tokens and positions, and then four matrices for each layer.
fn initial_weights() -> Vec<Tensor> {
    let layer = [[WIDTH, 3 * WIDTH], [WIDTH, WIDTH], [WIDTH, 4 * WIDTH], [2 * WIDTH, WIDTH]];
    let shapes = [[VOCABULARY, WIDTH], [TEXT.len(), WIDTH]].into_iter().chain(layer.repeat(LAYERS));
    shapes.zip(0..).map(|(shape, seed)| Tensor::normal(&shape, seed) * 0.05).collect()
}

/// For each token, the scores of the next.
fn logits(weights: &[Tensor], tokens: &Tensor) -> Tensor {
    let (length, positions) = (tokens.dim(0), Tensor::arange(tokens.dim(0)));
    let is_visible = positions.le(positions.unsqueeze(1));
    let mut x = weights[0].take(0, tokens) + weights[1].narrow(0, 0, &length);
    for layer in weights[2..].chunks(4) {
        let [query, key, value] = (x.rms_norm(-1, 1e-5).matmul(&layer[0]).chunks(-1))
            .map(|part| part.reshape((&length, HEADS, -1)).transpose(0, 1));
        let scores = query.matmul(&key.t()) / ((WIDTH / HEADS) as f32).sqrt();
        let mixed = is_visible.select(scores, f32::NEG_INFINITY).softmax(-1).matmul(&value);
        x += mixed.transpose(0, 1).flatten_from(1).matmul(&layer[1]);
        let [gate, up] = x.rms_norm(-1, 1e-5).matmul(&layer[2]).chunks(-1);
        x += (gate.silu() * up).matmul(&layer[3]);
    }
    x.rms_norm(-1, 1e-5).matmul(&weights[0].t())
}

fn main() -> Result<()> {
    let variables = |kind: &str, first: fn(&Tensor) -> Tensor| -> Vec<Variable> {
        let numbered = initial_weights().into_iter().enumerate();
        numbered
            .map(|(at, weight)| Variable::new(&format!("{kind} {at}"), first(&weight)))
            .collect()
    };
    let weights = variables("weight", Tensor::clone);
    let (means, squares) =
        (variables("mean", Tensor::zeros_like), variables("square", Tensor::zeros_like));
    let (trained, time) = (weights.clone(), Variable::new("time", Tensor::scalar(0.0f32)));

    let step = jit(move |text: &Tensor| {
        let current: Vec<Tensor> = weights.iter().map(Variable::get).collect();
        let likelihoods = logits(&current, &text.slice(0, ..-1)).log_softmax(-1);
        let loss = -likelihoods.gather(1, &text.slice(0, 1..).unsqueeze(1)).mean_all();
        time.set(time.get() + 1);
        let average = |moment: &Variable, new: Tensor, decay: f32| {
            moment.set(moment.get() * decay + new * (1.0 - decay));
            moment.get() / (1.0 - Tensor::scalar(decay).pow(time.get()))
        };
        for (at, gradient) in loss.grad(&current).into_iter().enumerate() {
            let square = average(&squares[at], gradient.square(), 0.99);
            weights[at].set(
                &current[at] - 0.01 * average(&means[at], gradient, 0.9) / (square.sqrt() + 1e-8),
            );
        }
        loss
    });
    let (text, mut losses) = (Tensor::from(TEXT.as_bytes()), Vec::new());
    for round in 0..=STEPS {
        losses.push(step.call(&text)?.item::<f32>()?);
        if round % 25 == 0 {
            println!("step {round:3}: loss {:.4}", losses[round]);
        }
    }

    let predict = jit(|(weights, text): &(Vec<Tensor>, Tensor)| {
        logits(weights, text).argmax(-1).cast(DType::U8)
    });
    let guesses =
        predict.call(&(trained.iter().map(Variable::get).collect(), text.slice(0, ..-1)))?;
    println!("it now expects: {}{}", &TEXT[..1], String::from_utf8_lossy(guesses.as_slice()?));
    if losses[STEPS] < losses[0] / 10.0 { Ok(()) } else { Err(Error::new("the loss did not fall")) }
}
