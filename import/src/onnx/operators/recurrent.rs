//! `RNN`, `GRU` and `LSTM`. The input's share of every step is one large product before the loop.

use tensorkiln_ir::graph::{Condition, Reduction};
use tensorkiln_ir::{Dim, Result, Value, bail, ensure};
use tensorkiln_ops::iterate::Pass;
use tensorkiln_ops::{Builder, Formula, iterate, known, of};

use super::activation::{softsign, thresholded_relu};
use super::indexing::reverse_prefixes;
use super::quantize::{Quantized, dynamic_matmul};
use super::slicing::equal_pieces;
use super::widen;
use crate::onnx::convert::node::{Node, shape_of};
use crate::onnx::convert::operator::{Operator, many};

pub(super) const OPERATORS: &[Operator] = &[
    many("GRU", |b, n| layer(b, n, Kind::Gru)),
    many("LSTM", lstm),
    many("RNN", |b, n| layer(b, n, Kind::Plain)),
];

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Plain,
    Gru,
    Lstm,
}

/// An activation function by name, with its two parameters.
#[derive(Clone)]
pub(super) struct Activation {
    name: String,
    alpha: f64,
    beta: f64,
}

impl Activation {
    /// `next` gives an alpha (0) or a beta (1), and is asked only for those that the function has.
    pub(super) fn new(name: &str, mut next: impl FnMut(usize) -> Option<f64>) -> Self {
        let name = name.to_lowercase();
        let defaults: &[f64] = match &*name {
            "leakyrelu" => &[0.01],
            "elu" | "thresholdedrelu" => &[1.0],
            "affine" => &[1.0, 0.0],
            "scaledtanh" => &[1.0, 1.0],
            "hardsigmoid" => &[0.2, 0.5],
            "clip" => &[f64::NEG_INFINITY, f64::INFINITY],
            _ => &[],
        };
        let [alpha, beta] =
            [0, 1].map(|at| defaults.get(at).map_or(0.0, |&own| next(at).unwrap_or(own)));
        Self { name, alpha, beta }
    }

    pub(super) fn apply(&self, b: &mut Builder, x: Value) -> Result<Value> {
        match &*self.name {
            "sigmoid" => b.sigmoid(x),
            "tanh" => b.tanh(x),
            "relu" => b.relu(x),
            "affine" => (of(x) * self.alpha + self.beta).build(b),
            "clip" => b.clamp(x, self.alpha, self.beta),
            "elu" => b.elu(x, self.alpha),
            "hardsigmoid" => b.hard_sigmoid(x, self.alpha, self.beta),
            "hardswish" => b.hard_swish(x),
            "leakyrelu" => b.leaky_relu(x, self.alpha),
            "scaledtanh" => ((of(x) * self.beta).tanh() * self.alpha).build(b),
            "softplus" => b.softplus(x),
            "softsign" => softsign(b, x),
            "thresholdedrelu" => thresholded_relu(b, x, self.alpha),
            other => bail!(Unsupported, "the activation {other:?} is not supported"),
        }
    }
}

/// One direction's weights, as `[features, gates * hidden]`.
struct Weights {
    values: Value,
    /// Set in ONNX Runtime's quantized LSTM, which quantizes each operand by its own range.
    quantized: Option<Quantized>,
}

impl Weights {
    /// From the input at `position`, given the shape of all directions together.
    fn new(
        b: &mut Builder,
        node: &Node,
        position: usize,
        direction: usize,
        shape: &[Dim; 3],
    ) -> Result<Self> {
        let all = node.input(position)?;
        if b.dtype(all).is_float() {
            let all = b.transpose(all, 1, 2).and_then(|all| b.coerce(all, shape))?;
            let values = b.index_axis(all, 0, direction).and_then(|own| widen(b, own))?;
            return Ok(Self { values, quantized: None });
        }
        let all = b.coerce(all, shape)?;
        let mut own = |all| b.index_axis(all, 0, direction);
        let (values, scale) = (own(all)?, own(node.input(6 + 2 * position)?)?);
        let zero = Some(own(node.input(7 + 2 * position)?)?)
            .filter(|&zero| b.as_uniform(zero).is_none_or(|zero| zero.bits() != 0));
        Ok(Self { values, quantized: Some(Quantized { values, scale, zero }) })
    }

    fn times(&self, b: &mut Builder, x: Value) -> Result<Value> {
        match &self.quantized {
            Some(weights) => dynamic_matmul(b, x, weights),
            None => b.matmul(x, self.values),
        }
    }
}

/// One direction of a layer.
struct Cell<'a> {
    node: &'a Node<'a>,
    kind: Kind,
    activations: &'a [Activation],
    recurrence: Weights,
    /// A GRU's recurrent bias for its candidate, which the reset gate may scale.
    candidate_bias: Formula,
    peepholes: Option<[Value; 3]>,
}

impl Cell<'_> {
    fn gate(&self, b: &mut Builder, function: usize, x: Formula) -> Result<Formula> {
        let clip = self.node.optional_float("clip")?.filter(|&clip| clip >= 0.0);
        let x = clip.map_or(x.clone(), |clip| x.clamp(-clip, clip)).build(b)?;
        self.activations[function].apply(b, x).map(of)
    }

    /// The next state, from the input's share of the gates.
    fn step(&self, b: &mut Builder, input: Value, state: &[Value]) -> Result<Vec<Formula>> {
        let hidden = state[0];
        if self.kind == Kind::Gru {
            return Ok(vec![self.gru(b, input, hidden)?]);
        }
        let sums = self.recurrence.times(b, hidden).and_then(|own| b.add(input, own))?;
        if self.kind == Kind::Plain {
            return Ok(vec![self.gate(b, 0, of(sums))?]);
        }
        let [input, output, forget, candidate] = equal_pieces(b, sums, 1)?.map(of);
        let peep = |sum: Formula, which: usize, cell: Formula| match self.peepholes {
            Some(weights) => sum + cell * weights[which],
            None => sum,
        };
        let input = self.gate(b, 0, peep(input, 0, of(state[1])))?;
        let forget = match self.node.flag("input_forget", false)? {
            true => of(1.0) - &input,
            false => self.gate(b, 0, peep(forget, 2, of(state[1])))?,
        };
        let cell = (forget * state[1] + input * self.gate(b, 1, candidate)?).build(b)?;
        let output = self.gate(b, 0, peep(output, 1, of(cell)))?;
        Ok(vec![output * self.activations[2].apply(b, cell)?, of(cell)])
    }

    fn gru(&self, b: &mut Builder, input: Value, hidden: Value) -> Result<Formula> {
        let (size, linear_first) =
            (b.size(hidden, 1)?, self.node.is_nonzero("linear_before_reset")?);
        let early =
            b.narrow(self.recurrence.values, 1, 0, &size * if linear_first { 3 } else { 2 })?;
        let (own, [update, reset, candidate]) =
            (b.matmul(hidden, early)?, equal_pieces(b, input, 1)?.map(of));
        let (own_update, own_reset) =
            (b.narrow(own, 1, 0, &size)?, b.narrow(own, 1, &size, &size)?);
        let (update, reset) =
            (self.gate(b, 0, update + own_update)?, self.gate(b, 0, reset + own_reset)?);
        let recalled = if linear_first {
            reset * (of(b.narrow(own, 1, &size * 2, &size)?) + &self.candidate_bias)
        } else {
            let (kept, late) = (
                (reset * hidden).build(b)?,
                b.narrow(self.recurrence.values, 1, &size * 2, &size)?,
            );
            of(b.matmul(kept, late)?) + &self.candidate_bias
        };
        Ok((of(1.0) - &update) * self.gate(b, 1, candidate + recalled)? + update * hidden)
    }

    /// The last state, then every hidden state. A sequence past its length stands still.
    fn run(
        &self,
        b: &mut Builder,
        inputs: Value,
        initial: &[Value],
        lengths: Option<Value>,
    ) -> Result<Vec<Value>> {
        let stacks = usize::from(self.node.wants(0));
        iterate::counted(b, &b.size(inputs, 0)?, initial, &mut |b, at, state| {
            let input = iterate::element(b, inputs, 0, at)?;
            let next = self.step(b, input, state)?;
            let running =
                lengths.map(|lengths| b.unsqueeze(lengths, 1)).transpose()?.map(|n| of(n).gt(at));
            let mut or = |new: &Formula, old: Formula| {
                running.as_ref().map_or(new.clone(), |r| r.select(new, old)).build(b)
            };
            let carried = next
                .iter()
                .zip(state)
                .map(|(new, &old)| or(new, of(old)))
                .collect::<Result<_>>()?;
            let stacked =
                next[..stacks].iter().map(|new| or(new, of(0.0))).collect::<Result<_>>()?;
            Ok(Pass { again: None, carried, stacked })
        })
    }
}

fn activations(node: &Node, defaults: &[&str], directions: usize) -> Result<Vec<Activation>> {
    let (mut names, needed) = (node.texts("activations")?, defaults.len() * directions);
    if names.is_empty() {
        names = defaults.repeat(directions);
    }
    ensure!(names.len() >= needed, "{needed} activations are needed, not {}", names.len());
    let parameters = [node.floats("activation_alpha")?, node.floats("activation_beta")?];
    let mut parameters =
        parameters.map(|list| list.unwrap_or_default().iter().map(|&x| f64::from(x)));
    Ok(names
        .into_iter()
        .map(|name| Activation::new(name, |which| parameters[which].next()))
        .collect())
}

pub(super) fn lstm(b: &mut Builder, node: &Node) -> Result<Vec<Value>> {
    layer(b, node, Kind::Lstm)
}

fn layer(b: &mut Builder, node: &Node, kind: Kind) -> Result<Vec<Value>> {
    let (gates, defaults): (usize, &[&str]) = match kind {
        Kind::Plain => (1, &["Tanh"]),
        Kind::Gru => (3, &["Sigmoid", "Tanh"]),
        Kind::Lstm => (4, &["Sigmoid", "Tanh", "Tanh"]),
    };
    let directions: &[bool] =
        match node.choice("direction", &["forward", "reverse", "bidirectional"])? {
            "forward" => &[false],
            "reverse" => &[true],
            _ => &[false, true],
        };
    let activations = activations(node, defaults, directions.len())?;
    // The batch comes first in layout 1, and second otherwise.
    let (dtype, time) = (b.dtype(node.input(0)?), usize::from(node.flag("layout", false)?));
    let x = widen(b, node.input(0)?).and_then(|x| b.transpose(x, 0, time))?;
    // Quantized weights are stored transposed.
    let across = if b.dtype(node.input(1)?).is_float() { 2 } else { 1 };
    let ([_, batch, _], features) = (shape_of(b, x)?, b.size(node.input(1)?, across)?);
    let size = b.size(node.input(2)?, across)?;
    if let Some(stated) = node.optional_int("hidden_size")? {
        let message = format!("hidden_size is {stated}, but the weights have {size}");
        b.require(Condition::Equal(stated.into(), size.clone()), message)?;
    }
    // It only said whether the first output may be left out.
    node.ignore(&["output_sequence"]);
    let width = &size * gates;
    let lengths = node
        .optional(4)?
        .map(|lengths| b.coerce(lengths, std::slice::from_ref(&batch)))
        .transpose()?;
    // No step is made past the end of the longest sequence.
    let (mut x, time_steps) = (x, b.size(x, 0)?);
    if let Some(lengths) = lengths.filter(|_| !time_steps.is_at_most(1)) {
        let longest =
            b.as_indices(lengths).and_then(|all| b.reduce(Reduction::Max, all, &[0], false))?;
        let steps = of(longest).clamp(0, &time_steps).build(b)?;
        let steps = known::size(b, steps, Some(time_steps.clone()))?;
        x = b.narrow(x, 0, 0, steps)?;
    }
    let mut results = Vec::new();
    for (direction, &backwards) in directions.iter().enumerate() {
        let own = |b: &mut Builder, all: Value, shape: &[Dim]| {
            let all = b.coerce(all, &[&[directions.len().into()], shape].concat())?;
            b.index_axis(all, 0, direction).and_then(|own| widen(b, own))
        };
        let reversed = |b: &mut Builder, x| match lengths {
            _ if !backwards => Ok(x),
            Some(lengths) => reverse_prefixes(b, x, lengths),
            None => b.flip(x, 0),
        };
        let shape = |rows: &Dim| [directions.len().into(), rows.clone(), width.clone()];
        let weights = Weights::new(b, node, 1, direction, &shape(&features))?;
        let recurrence = Weights::new(b, node, 2, direction, &shape(&size))?;
        let (mut inputs, mut candidate_bias) = (weights.times(b, x)?, of(0.0));
        if let Some(biases) = node.optional(3)? {
            let [early, mut late] =
                own(b, biases, &[&width * 2]).and_then(|both| equal_pieces(b, both, 0))?;
            if kind == Kind::Gru {
                candidate_bias = of(b.narrow(late, 0, &size * 2, &size)?);
                late = b
                    .narrow(late, 0, 0, &size * 2)
                    .and_then(|x| b.pad(x, 0, &Dim::ZERO, &size, 0.0))?;
            }
            inputs = (of(inputs) + (of(early) + late)).build(b)?;
        }
        let peepholes = node
            .optional(7)?
            .map(|all| own(b, all, &[&size * 3]).and_then(|p| equal_pieces(b, p, 0)));
        let (peepholes, mut initial) = (peepholes.transpose()?, Vec::new());
        for at in if kind == Kind::Lstm { 5..7 } else { 5..6 } {
            let shape = [batch.clone(), size.clone()];
            initial.push(match node.optional(at)? {
                Some(all) => b.transpose(all, 0, time).and_then(|all| own(b, all, &shape))?,
                None => b.zeros(b.dtype(x), &shape)?,
            });
        }
        let activations = &activations[direction * defaults.len()..];
        let (cell, inputs) = (
            Cell { node, kind, activations, recurrence, candidate_bias, peepholes },
            reversed(b, inputs)?,
        );
        let mut own = cell.run(b, inputs, &initial, lengths)?;
        // In ONNX Runtime a sequence of no steps ends in zeros, whatever its first state.
        if let Some(lengths) = lengths {
            let is_empty = of(b.unsqueeze(lengths, 1)?).eq(0);
            for state in &mut own[..initial.len()] {
                *state = is_empty.select(0.0, *state).build(b)?;
            }
        }
        if let Some(hidden) = own.get_mut(initial.len()) {
            let (made, missing) = (reversed(b, *hidden)?, &time_steps - b.size(x, 0)?);
            *hidden = b.pad(made, 0, &Dim::ZERO, &missing, 0.0)?;
        }
        results.push(own);
    }
    let mut outputs = Vec::new();
    for at in 0..results[0].len() {
        let parts: Vec<Value> = results.iter().map(|own| own[at]).collect();
        let direction = b.rank(parts[0]) - 2;
        let joined = b.stack(&parts, direction).and_then(|all| b.cast(all, dtype))?;
        outputs.push(if time == 1 { b.move_axis(joined, direction + 1, 0)? } else { joined });
    }
    // The hidden states come first among the outputs; if they are not wanted, any value will do.
    let hidden = if node.wants(0) { outputs.pop() } else { outputs.first().copied() };
    Ok(hidden.into_iter().chain(outputs).collect())
}
