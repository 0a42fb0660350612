//! What each node computes. Dataflow follows the bindings, so an edited list is an edited model.
//!
//! Every activation is `[tokens, width]`, whatever order its buffer declares for heads and tokens.

use std::collections::BTreeMap;

use tensorkiln_ir::graph::State;
use tensorkiln_ir::{DType, Dim, Result, Value, bail, ensure};
use tensorkiln_ops::Builder;

use super::list::{Role, Scope};
use super::rope::Rotation;
use super::weights::Weights;
use super::{Checkpoint, Hyperparameters, Mode, Node, NodeList, rope};

/// Where the tokens of a call go in the key-value cache.
pub(super) struct Cache {
    pub(super) position: Dim,
    pub(super) capacity: usize,
}

/// A forward pass under construction.
pub(super) struct Forward<'a> {
    pub(super) b: Builder,
    pub(super) weights: Weights<'a>,
    /// Without one, attention sees only the tokens of the call.
    pub(super) cache: Option<Cache>,
    /// Each cache's input, and its value after the call.
    pub(super) caches: Vec<(usize, Value)>,
    list: &'a NodeList,
    checkpoint: Option<&'a Checkpoint>,
    pub(super) model: Hyperparameters,
    mode: Mode,
    pub(super) dtype: DType,
    values: BTreeMap<&'a str, Value>,
}

impl<'a> Forward<'a> {
    pub(super) fn new(
        list: &'a NodeList,
        checkpoint: Option<&'a Checkpoint>,
        mode: Mode,
        dtype: DType,
    ) -> Result<Self> {
        Ok(Self {
            b: Builder::new(),
            weights: Weights::new(list, checkpoint, dtype, mode == Mode::Backward),
            cache: None,
            caches: Vec::new(),
            list,
            checkpoint,
            model: list.hyperparameters()?,
            mode,
            dtype,
            values: BTreeMap::new(),
        })
    }

    /// The logits that follow each of `tokens`, or only the last.
    pub(super) fn logits(&mut self, tokens: Value, last_only: bool) -> Result<Value> {
        self.embed(tokens).map_err(|error| error.at("the embedding"))?;
        let nodes = self.list.enabled_nodes(self.mode)?;
        let last_attention = nodes.iter().rfind(|(_, node)| node.op == "attention");
        for layer in nodes.chunk_by(|(_, a), (_, b)| a.layer == b.layer) {
            for &(position, node) in layer {
                self.b.set_origin(format!("{} of layer {}", node.op, node.layer));
                self.node(node).map_err(|error| error.at(node.describe(position)))?;
                // From here on no token's row depends on another's.
                if last_only && last_attention.is_some_and(|&(last, _)| last == position) {
                    self.keep_last_token()?;
                }
            }
            self.next_layer().map_err(|error| error.at(format!("layer {}", layer[0].1.layer)))?;
        }
        if last_only {
            self.keep_last_token()?;
        }
        self.head().map_err(|error| error.at("the head"))
    }

    /// Makes each cache an output that may share its input's memory.
    pub(super) fn output_caches(&mut self) {
        for &(input, value) in &self.caches {
            let name = format!("new_{}", self.b.graph().inputs[input].name);
            let output = self.b.graph().outputs.len();
            self.b.output(&name, value);
            self.b.state(State { input, output, append_only: true });
        }
    }

    fn embed(&mut self, tokens: Value) -> Result<()> {
        let Hyperparameters { vocabulary, hidden, context, .. } = self.model;
        self.b.set_origin("embedding");
        let mut x = self.weights.look_up(&mut self.b, "token_emb", [vocabulary, hidden], tokens)?;
        if let Some(scale) = self.model.additions.embedding_scale {
            x = self.b.mul(x, scale)?;
        }
        let positions = self.positions(&self.b.size(tokens, 0)?)?;
        if self.is_present("pos_emb", 0)? {
            let table =
                self.weights.look_up(&mut self.b, "pos_emb", [context, hidden], positions)?;
            x = self.b.add(x, table)?;
        }
        self.write("input", x)?;
        self.provide("embedded_input", x)?;
        if self.model.rope_theta > 0.0 {
            self.b.set_origin("rope tables");
            let model = self.model.clone();
            let context = self.cache.as_ref().map_or(self.list.default_context(), |it| it.capacity);
            let local =
                model.additions.local_rope.iter().map(|it| ("local_", it.theta, &it.scaling));
            for (kind, theta, scaling) in local.chain([("", model.rope_theta, &model.rope_scaling)])
            {
                let rotation = Rotation {
                    size: model.rotary_dim(),
                    theta,
                    scaling: scaling.as_ref(),
                    context,
                };
                let [cos, sin] =
                    rope::tables(&mut self.b, &rotation, self.checkpoint, positions, self.dtype)?;
                self.provide(&format!("{kind}rope_cos_cache"), cos)?;
                self.provide(&format!("{kind}rope_sin_cache"), sin)?;
            }
        }
        Ok(())
    }

    fn head(&mut self) -> Result<Value> {
        let Hyperparameters { vocabulary, hidden, .. } = self.model;
        self.b.set_origin("final norm");
        let x = self.norm(self.read("input")?, "final_ln_weight", 0, hidden)?;
        let x = self.add_bias(x, Some("final_ln_bias"), 0)?;
        self.b.set_origin("head");
        let weight = self.weights.rows(&mut self.b, "lm_head_weight", 0, &[vocabulary, hidden])?;
        let parts = self.weights.products(&mut self.b, x, &weight, true)?;
        let logits = self.b.concat(&parts, 1)?;
        let Some(cap) = self.model.additions.logit_softcap else { return Ok(logits) };
        let squashed = self.b.div(logits, cap).and_then(|ratio| self.b.tanh(ratio))?;
        self.b.mul(squashed, cap)
    }

    fn positions(&mut self, tokens: &Dim) -> Result<Value> {
        let offsets = self.b.iota(tokens)?;
        let Some(cache) = &self.cache else { return Ok(offsets) };
        let start = self.b.size_value(&cache.position, DType::I64)?;
        self.b.add(offsets, start)
    }

    fn keep_last_token(&mut self) -> Result<()> {
        for value in self.values.values_mut() {
            *value = self.b.narrow(*value, 0, self.b.size(*value, 0)? - 1, 1)?;
        }
        Ok(())
    }

    fn next_layer(&mut self) -> Result<()> {
        let (output, list) = (self.read("output")?, self.list);
        self.values.retain(|name, _| list.buffer(name).is_ok_and(|it| it.scope == Scope::Global));
        self.write("input", output)
    }

    fn read(&self, name: &str) -> Result<Value> {
        match self.values.get(&*self.list.resolve(name)?.name) {
            Some(&value) => Ok(value),
            None => bail!("buffer {name:?} is read before any node has written it"),
        }
    }

    pub(super) fn write(&mut self, name: &str, value: Value) -> Result<()> {
        let buffer = self.list.resolve(name)?;
        ensure!(buffer.role != Role::Weight, "buffer {name:?} is a weight, and cannot be written");
        let (room, width) = (self.list.width(buffer)?, self.width(value));
        ensure!(room == width, "buffer {name:?} holds {room} values for each token, not {width}");
        self.values.insert(&buffer.name, value);
        Ok(())
    }

    /// Fills a global buffer, if the list has it.
    fn provide(&mut self, name: &str, value: Value) -> Result<()> {
        if self.list.buffer(name).is_ok() { self.write(name, value) } else { Ok(()) }
    }

    fn argument(&self, node: &Node, arg: &str) -> Result<Value> {
        self.read(node.required(arg)?)
    }

    pub(super) fn width(&self, x: Value) -> usize {
        self.b.ty(x).shape[1].as_usize().unwrap_or(0)
    }

    fn is_present(&self, weight: &str, layer: usize) -> Result<bool> {
        let Ok(buffer) = self.list.buffer(weight) else { return Ok(false) };
        Ok(self.list.is_enabled(buffer, self.mode)? && self.weights.has(weight, layer)?)
    }

    fn node(&mut self, node: &Node) -> Result<()> {
        let (layer, head_dim) = (usize::from(node.layer), self.model.head_dim);
        match &*node.op {
            "rmsnorm" => {
                let x = self.argument(node, "input")?;
                let normal = self.norm(x, node.required("gamma")?, layer, self.width(x))?;
                self.write(node.required("out")?, normal)
            }
            "qk_norm" => {
                [("q", "q_gamma"), ("k", "k_gamma")].iter().try_for_each(|(arg, gamma)| {
                    let normal =
                        self.norm(self.heads(node, arg)?, node.required(gamma)?, layer, head_dim)?;
                    self.write(node.required(arg)?, normal)
                })
            }
            "rope" => ["q", "k"].iter().try_for_each(|arg| {
                let tables = [self.argument(node, "cos_cache")?, self.argument(node, "sin_cache")?];
                let pairs = self.model.rotary_dim() / 2;
                let fits = tables.iter().all(|&table| self.width(table) == pairs);
                ensure!(fits, "its tables must hold {pairs} values for each token");
                let x = self.heads(node, arg)?;
                let turned = rope::rotate(&mut self.b, x, head_dim, tables)?;
                self.write(node.required(arg)?, turned)
            }),
            "qkv_project" => self.linear(
                node,
                "input",
                &[["wq", "bq", "q"], ["wk", "bk", "k"], ["wv", "bv", "v"]],
            ),
            "attn_proj" => self.linear(node, "attn_out", &[["wo", "bo", "proj_tmp"]]),
            "mlp_up" => self.linear(node, "input", &[["w1", "b1", "fc1_out"]]),
            "mlp_down" => self.linear(node, "swiglu_out", &[["w2", "b2", "mlp_out"]]),
            "attention" => self.attention(node),
            "residual_add" => {
                let (a, b) = (self.argument(node, "a")?, self.argument(node, "b")?);
                let sum = self.b.add(a, b)?;
                self.write(node.required("out")?, sum)
            }
            op @ ("swiglu" | "geglu") => {
                let both = self.argument(node, "fc1_out")?;
                let half = self.width(both) / 2;
                let (gate, up) =
                    (self.b.narrow(both, 1, 0, half)?, self.b.narrow(both, 1, half, half)?);
                let gate = if op == "geglu" { self.b.gelu_tanh(gate) } else { self.b.silu(gate) }?;
                let gated = self.b.mul(gate, up)?;
                self.write(node.required("swiglu_out")?, gated)
            }
            op => bail!(
                "{op:?} is no op: the ops are rmsnorm, qkv_project, qk_norm, rope, attention, \
                 attn_proj, residual_add, mlp_up, swiglu, geglu and mlp_down"
            ),
        }
    }

    /// An argument that is made of whole heads.
    pub(super) fn heads(&self, node: &Node, arg: &str) -> Result<Value> {
        let (x, head_dim) = (self.argument(node, arg)?, self.model.head_dim);
        let width = self.width(x);
        let whole = width > 0 && width.is_multiple_of(head_dim);
        ensure!(
            whole,
            "its argument {arg:?} has {width} values, which are not heads of {head_dim}"
        );
        Ok(x)
    }

    /// Normalizes and scales each run of `size` values.
    fn norm(&mut self, x: Value, gamma: &str, layer: usize, size: usize) -> Result<Value> {
        let gamma = self.weights.vector(&mut self.b, gamma, layer, size)?;
        let shape = self.b.shape(x);
        let runs = match shape[1].floor_div(size) {
            count if count == 1 => x,
            count => self.b.reshape(x, &[shape[0].clone(), count, size.into()])?,
        };
        let normal = self.b.rms_norm(runs, &[self.b.rank(runs) - 1], self.model.epsilon)?;
        let scaled = self.b.mul(normal, gamma)?;
        self.b.reshape(scaled, &shape)
    }

    fn add_bias(&mut self, x: Value, bias: Option<&str>, layer: usize) -> Result<Value> {
        match bias {
            Some(bias) if self.is_present(bias, layer)? => {
                let width = self.width(x);
                let bias = self.weights.vector(&mut self.b, bias, layer, width)?;
                self.b.add(x, bias)
            }
            _ => Ok(x),
        }
    }

    /// Multiplies one input by several weights; each entry names a weight, a bias and an output.
    fn linear(&mut self, node: &Node, input: &str, entries: &[[&str; 3]]) -> Result<()> {
        let (x, layer) = (self.argument(node, input)?, usize::from(node.layer));
        let mut weights = Vec::new();
        for [weight, _, output] in entries {
            let shape =
                [self.list.width(self.list.resolve(node.required(output)?)?)?, self.width(x)];
            weights.push(self.weights.rows(&mut self.b, node.required(weight)?, layer, &shape)?);
        }
        // The gate and the up projection stay apart, so that their product is the latter's epilogue.
        let stacks = entries.len() > 1;
        let mut products =
            self.weights.products(&mut self.b, x, &weights.concat(), stacks)?.into_iter();
        for ([_, bias, output], parts) in entries.iter().zip(&weights) {
            let parts: Vec<_> = products.by_ref().take(parts.len()).collect();
            let product = self.b.concat(&parts, 1)?;
            let biased = self.add_bias(product, node.bound(bias), layer)?;
            self.write(node.required(output)?, biased)?;
        }
        Ok(())
    }
}
