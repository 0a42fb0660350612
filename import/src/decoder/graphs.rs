//! The graph of each mode. Without a checkpoint, weights are further inputs, named after their
//! buffers and layers, as in `wq.0`.

use tensorkiln_ir::graph::Condition;
use tensorkiln_ir::{DType, Dim, Graph, Result, TensorType, ensure};

use super::forward::{Cache, Forward};
use super::{Checkpoint, Mode, NodeList, RopeScaling};

/// The longest context that a model gets unless more is asked for. It bounds the cache and the scratch.
const DEFAULT_CONTEXT: usize = 8192;

impl NodeList {
    /// The context that the model gets unless another is asked for.
    pub fn default_context(&self) -> usize {
        let usual = match self.config.rope_scaling {
            // A longer context would change the rotation of short texts too.
            Some(RopeScaling::Longrope { original_max_position_embeddings: short, .. }) => short,
            _ => DEFAULT_CONTEXT,
        };
        self.config.context_window.min(usual.clamp(1, DEFAULT_CONTEXT))
    }
}

/// Which graph for inference is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Inference {
    /// Prefill takes any number of tokens from 1 up, and decode takes one.
    pub mode: Mode,
    /// The positions that the key-value cache holds.
    pub context: usize,
    /// Whether there is a row of logits for each token, or for the last alone.
    pub all_logits: bool,
}

/// From `tokens`, the `position` of the first, and the caches, to `logits` and the caches.
pub fn inference_graph(
    list: &NodeList,
    checkpoint: Option<&Checkpoint>,
    Inference { mode, context, all_logits }: Inference,
) -> Result<Graph> {
    ensure!(mode != Mode::Backward, "backward mode is not inference");
    let limit = list.config.context_window;
    ensure!(
        (1..=limit).contains(&context),
        "the context must be 1 to {limit} tokens, not {context}"
    );
    let list = list.for_mode(mode)?;
    let mut pass = Forward::new(&list, checkpoint, mode, DType::F32)?;
    let b = &mut pass.b;
    let count = if mode == Mode::Decode { Dim::ONE } else { Dim::named("tokens") };
    let tokens = b.input("tokens", TensorType::new(DType::I64, [&count]))?;
    let position = b.input("position", TensorType { dtype: DType::I64, shape: Vec::new() })?;
    b.set_origin("the context");
    let position = b.define_size(position, Some((context - 1).into()))?;
    b.require(Condition::AtMost(Dim::ONE, count.clone()), "there are no tokens")?;
    let fits = Condition::AtMost(&position + &count, context.into());
    b.require(fits, format_args!("it holds only {context} tokens"))?;
    pass.cache = Some(Cache { position, capacity: context });
    let logits = pass.logits(tokens, !all_logits)?;
    pass.b.output("logits", logits);
    pass.output_caches();
    Ok(pass.b.finish())
}

/// From `tokens` and the `targets` that follow them, to the mean cross-entropy `loss` and its
/// gradient for each weight, as in `d_wq.0`. A matrix is `[outputs, inputs]`.
pub fn training_graph(
    list: &NodeList,
    checkpoint: Option<&Checkpoint>,
    dtype: DType,
) -> Result<Graph> {
    let list = list.for_mode(Mode::Backward)?;
    let mut pass = Forward::new(&list, checkpoint, Mode::Backward, dtype)?;
    let ids = TensorType::new(DType::I64, [Dim::named("tokens")]);
    let (tokens, targets) = (pass.b.input("tokens", ids.clone())?, pass.b.input("targets", ids)?);
    let logits = pass.logits(tokens, false)?;
    let b = &mut pass.b;
    b.set_origin("loss");
    let (likelihoods, rows) = (b.log_softmax(logits, 1)?, b.iota(&Dim::named("tokens"))?);
    let chosen = b.gather(likelihoods, &[rows, targets])?;
    let mean = b.mean(chosen, &[0], false)?;
    let loss = b.neg(mean)?;
    b.output("loss", loss);
    let (names, weights): (Vec<_>, Vec<_>) = pass.weights.parameters.iter().cloned().unzip();
    for (name, gradient) in names.iter().zip(b.gradients(loss, &weights)?) {
        b.output(&format!("d_{name}"), gradient);
    }
    Ok(pass.b.finish())
}
