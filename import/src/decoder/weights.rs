//! Turns weight buffers into values of the graph, and multiplies by them.
//!
//! With a checkpoint a weight is a constant in its stored type. Without one it is an input.

use tensorkiln_ir::{Array, DType, Dim, Encoding, Op, Result, TensorType, Value, bail, ensure};
use tensorkiln_ops::Builder;

use super::list::{Role, Scope};
use super::{Buffer, Checkpoint, NodeList, Storage, Stored};

/// Rows of a weight, as they are stored.
#[derive(Clone, Copy)]
pub(super) struct Rows {
    value: Value,
    encoding: Option<Encoding>,
}

pub(super) struct Weights<'a> {
    list: &'a NodeList,
    checkpoint: Option<&'a Checkpoint>,
    /// The type that the graph computes in.
    dtype: DType,
    /// Whether each weight is one plain value, so that it can have a gradient.
    trainable: bool,
    /// The plain values, by name, in order of first use.
    pub(super) parameters: Vec<(String, Value)>,
}

impl<'a> Weights<'a> {
    pub(super) fn new(
        list: &'a NodeList,
        checkpoint: Option<&'a Checkpoint>,
        dtype: DType,
        trainable: bool,
    ) -> Self {
        Self { list, checkpoint, dtype, trainable, parameters: Vec::new() }
    }

    /// Whether a bias or a position table is there.
    pub(super) fn has(&self, name: &str, layer: usize) -> Result<bool> {
        let buffer = self.source(name)?;
        Ok(self.checkpoint.is_none_or(|checkpoint| {
            let names = checkpoint.tensor_names(&buffer.name, layer);
            names.iter().any(|name| checkpoint.tensor(name).is_some())
        }))
    }

    fn source(&self, name: &str) -> Result<&'a Buffer> {
        // The format's own tool calls the head an alias without knowing whether it is one.
        let untied = name == "lm_head_weight"
            && self.list.meta.tie_word_embeddings != Some(true)
            && self.checkpoint.is_some_and(|checkpoint| !checkpoint.hyperparameters.tied);
        let buffer = if untied { self.list.buffer(name)? } else { self.list.resolve(name)? };
        ensure!(buffer.role == Role::Weight, "buffer {name:?} is not a weight");
        Ok(buffer)
    }

    /// A weight of `shape`, as parts that stack along the first axis.
    pub(super) fn rows(
        &mut self,
        b: &mut Builder,
        name: &str,
        layer: usize,
        shape: &[usize],
    ) -> Result<Vec<Rows>> {
        let buffer = self.source(name)?;
        if let Some(checkpoint) = self.checkpoint.filter(|_| !self.trainable) {
            return self.stored(b, checkpoint, &buffer.name, layer, shape);
        }
        let name = match buffer.scope {
            Scope::Global => buffer.name.clone(),
            Scope::Layer => format!("{}.{layer}", buffer.name),
        };
        let ty = TensorType::new(self.dtype, shape.iter().copied());
        if let Some(&(_, value)) = self.parameters.iter().find(|(known, _)| *known == name) {
            ensure!(*b.ty(value) == ty, "{name} is used as {} and as {ty}", b.ty(value));
            return Ok(vec![Rows { value, encoding: None }]);
        }
        let value = match self.checkpoint {
            Some(checkpoint) => {
                let parts = self.stored(b, checkpoint, &buffer.name, layer, shape)?;
                self.decode_all(b, &parts)?
            }
            None => b.input(&name, ty)?,
        };
        self.parameters.push((name, value));
        Ok(vec![Rows { value, encoding: None }])
    }

    fn stored(
        &self,
        b: &mut Builder,
        checkpoint: &Checkpoint,
        buffer: &str,
        layer: usize,
        shape: &[usize],
    ) -> Result<Vec<Rows>> {
        let (path, names) = (checkpoint.path.display(), checkpoint.tensor_names(buffer, layer));
        ensure!(!names.is_empty(), "no tensor of a checkpoint goes with the buffer {buffer:?}");
        ensure!(shape[0].is_multiple_of(names.len()), "{buffer:?} cannot have {} rows", shape[0]);
        let expected = [&[shape[0] / names.len()], &shape[1..]].concat();
        let mut parts = Vec::new();
        for name in names {
            let Some(tensor @ Stored { storage, shape, .. }) = checkpoint.tensor(&name) else {
                bail!("{path} has no tensor {name:?}");
            };
            ensure!(
                *shape == expected,
                "tensor {name:?} of {path} has the shape {shape:?}, where {expected:?} is needed"
            );
            let encoding = match *storage {
                Storage::Plain(_) => None,
                Storage::Blocks(encoding) => Some(encoding),
            };
            let mut part = Rows { value: b.constant(tensor.array()?)?, encoding };
            if shape.len() == 1 {
                part = Rows { value: self.decode(b, part)?, encoding: None };
            }
            if checkpoint.norms_less_one && name.ends_with("norm.weight") {
                part.value = b.add(part.value, 1.0)?;
            }
            if checkpoint.interleaved && matches!(buffer, "wq" | "bq" | "wk" | "bk") {
                part.value = deinterleave(b, part.value, checkpoint.hyperparameters.head_dim)?;
            }
            parts.push(part);
        }
        Ok(parts)
    }

    fn decode(&self, b: &mut Builder, Rows { value, encoding }: Rows) -> Result<Value> {
        let value = encoding.map_or(Ok(value), |it| b.push(Op::Dequantize(it), &[value]))?;
        b.cast(value, self.dtype)
    }

    fn decode_all(&self, b: &mut Builder, parts: &[Rows]) -> Result<Value> {
        let parts: Result<Vec<_>> = parts.iter().map(|&part| self.decode(b, part)).collect();
        b.concat(&parts?, 0)
    }

    /// A weight of one axis.
    pub(super) fn vector(
        &mut self,
        b: &mut Builder,
        name: &str,
        layer: usize,
        size: usize,
    ) -> Result<Value> {
        let parts = self.rows(b, name, layer, &[size])?;
        self.decode_all(b, &parts)
    }

    /// The rows of a table at `indices`. Only those are read and decoded.
    pub(super) fn look_up(
        &mut self,
        b: &mut Builder,
        name: &str,
        shape: [usize; 2],
        indices: Value,
    ) -> Result<Value> {
        let [table] = self.rows(b, name, 0, &shape)?[..] else { bail!("{name:?} is not a table") };
        let value = b.gather(table.value, &[indices])?;
        self.decode(b, Rows { value, ..table })
    }

    /// `x` times the transpose of each of `weights`.
    ///
    /// With `stacks`, neighbours of one type become one product, so that threads meet less often.
    pub(super) fn products(
        &self,
        b: &mut Builder,
        x: Value,
        weights: &[Rows],
        stacks: bool,
    ) -> Result<Vec<Value>> {
        let weights = weights
            .iter()
            .map(|&rows| if self.trainable { Ok(rows) } else { narrowed(b, rows) })
            .collect::<Result<Vec<_>>>()?;
        let kind = |rows: &Rows| (rows.encoding, b.dtype(rows.value));
        let runs: Vec<_> = weights.chunk_by(|a, b| stacks && kind(a) == kind(b)).collect();
        let mut results = Vec::new();
        for run in runs {
            let values: Vec<_> = run.iter().map(|rows| rows.value).collect();
            let (mut left, mut right) = (x, b.concat(&values, 0)?);
            if let Some(encoding) = run[0].encoding {
                left = b.push(Op::Quantize, &[left])?;
                right = b.push(Op::Dequantize(encoding), &[right])?;
            }
            let right = b.transpose(right, 0, 1)?;
            let product = b.matmul_as(left, right, self.dtype)?;
            let mut start = Dim::ZERO;
            for value in values {
                let size = b.size(value, 0)?;
                results.push(b.narrow(product, 1, &start, &size)?);
                start = start + size;
            }
        }
        Ok(results)
    }
}

/// An `f32` matrix as `bf16`, if that loses no bit, as where a file was converted from a `bf16`
/// checkpoint. Products are the same, and read half as much.
fn narrowed(b: &mut Builder, rows: Rows) -> Result<Rows> {
    let (graph, mut source) = (b.graph(), rows.value);
    while graph[source].op.is_view() {
        source = graph[source].operands[0];
    }
    let fits = |array: &Array| {
        // By chunks, so that the test is vectorized and still ends early.
        let low_bits = |floats: &[u8]| {
            floats.as_chunks().0.iter().fold(0, |all, &it| all | u32::from_le_bytes(it))
        };
        let fits = array.dtype() == DType::F32
            && array.bytes().chunks(1 << 16).all(|it| low_bits(it) as u16 == 0);
        array.bytes().release_pages();
        fits
    };
    match graph.constant(source).is_some_and(fits) {
        true => b.cast(rows.value, DType::BF16).map(|value| Rows { value, ..rows }),
        false => Ok(rows),
    }
}

/// Moves each head's even rows before its odd ones, so that rope pairs the two halves.
fn deinterleave(b: &mut Builder, x: Value, head_dim: usize) -> Result<Value> {
    let shape = b.shape(x);
    let pairs = [shape[0].floor_div(head_dim), (head_dim / 2).into(), 2.into()];
    let split = b.reshape(x, &[&pairs, &shape[1..]].concat())?;
    let halves = b.transpose(split, 1, 2)?;
    b.reshape(halves, &shape)
}
