//! Operations outside `jit`. Each leaves a small graph; reading a result joins those that it
//! depends on into one program, which is cached by its structure.

use std::sync::{Arc, LazyLock, Mutex, OnceLock};

use rustc_hash::FxHashMap;
use tensorkiln_ir::{self as ir, Value, ensure};
use tensorkiln_ops::Builder;

use super::{Kind, Shape, Tensor};
use crate::exclusive::lock;
use crate::tensor::native::Programs;
use crate::{Error, Options, Result};

/// A chain is computed before it grows past this. That bounds the programs, and the recursion of
/// joining and of dropping.
const MAX_DEPTH: usize = 48;

static PROGRAMS: LazyLock<Arc<Programs>> = LazyLock::new(|| Programs::new(Options::new()).into());

/// The programs of all that runs outside `jit`.
pub(crate) fn programs() -> Arc<Programs> {
    PROGRAMS.clone()
}

/// One result of an operation that may not have run yet.
pub(crate) struct Pending {
    pub(super) dtype: ir::DType,
    pub(super) shape: Shape,
    /// The operation and the position among its outputs; dropped once the result is known.
    source: Mutex<Option<(Arc<Operation>, usize)>>,
    result: OnceLock<Tensor>,
}

struct Operation {
    graph: ir::Graph,
    operands: Vec<Tensor>,
    depth: usize,
}

fn source(tensor: &Tensor) -> Option<(Arc<Operation>, usize)> {
    match &*tensor.0 {
        Kind::Pending(pending) => lock(&pending.source).clone(),
        _ => None,
    }
}

pub(super) fn apply(
    origin: ir::Origin,
    operands: &[&Tensor],
    build: impl FnOnce(&mut Builder, &[Value]) -> ir::Result<Vec<Value>>,
) -> Result<Vec<Tensor>> {
    let (mut builder, mut values, mut depth) = (Builder::new(), Vec::new(), 0);
    for &operand in operands {
        match source(operand).map(|(operation, _)| operation.depth) {
            Some(own) if own < MAX_DEPTH => depth = depth.max(own),
            _ => {
                _ = operand.computed().map_err(|error| match &*operand.0 {
                    Kind::Traced(_) => error.at(&origin),
                    _ => error,
                })?
            }
        }
        values.push(builder.input(
            "",
            ir::TensorType::new(operand.ir_type()?.dtype, operand.shape()?.iter().copied()),
        )?);
    }
    builder.set_origin(origin.clone());
    let outputs = build(&mut builder, &values)?;
    outputs.iter().for_each(|&value| builder.output("", value));
    let graph = builder.finish();
    let types: Vec<_> = outputs.iter().map(|&value| graph[value].ty.clone()).collect();
    let Some(shapes) = types.iter().map(ir::TensorType::fixed_shape).collect::<Option<Vec<_>>>()
    else {
        // The shape depends on data, and outside `jit` every shape is known.
        ensure!(graph.verify().is_ok(), "{origin}: a symbolic size is used outside its `jit`");
        return PROGRAMS.run(graph, operands, &[]);
    };
    let operands = operands.iter().copied().cloned().collect();
    let operation = Arc::new(Operation { graph, operands, depth: depth + 1 });
    let results = types.iter().zip(shapes).enumerate().map(|(position, (ty, shape))| {
        let source = Mutex::new(Some((operation.clone(), position)));
        let pending =
            Pending { dtype: ty.dtype, shape: shape.into(), source, result: OnceLock::new() };
        Tensor(Arc::new(Kind::Pending(Box::new(pending))))
    });
    Ok(results.collect())
}

/// The program that computes a pending tensor.
#[derive(Default)]
struct Joined {
    builder: Builder,
    inputs: Vec<Tensor>,
    /// Each tensor met, its value, and how many operations read it.
    met: Vec<(Tensor, Value, usize)>,
    places: FxHashMap<usize, usize>,
    /// Held, so that no other comes to have the address of one.
    operations: FxHashMap<usize, (Arc<Operation>, Vec<Value>)>,
}

impl Joined {
    fn add(&mut self, tensor: &Tensor) -> Result<Value> {
        if let Some(&place) = self.places.get(&tensor.identity()) {
            self.met[place].2 += 1;
            return Ok(self.met[place].1);
        }
        let value = match source(tensor) {
            Some((operation, position)) => {
                let address = Arc::as_ptr(&operation).addr();
                if !self.operations.contains_key(&address) {
                    let operands: Result<Vec<_>> =
                        operation.operands.iter().map(|x| self.add(x)).collect();
                    let outputs = self.builder.inline(&operation.graph, &operands?)?;
                    self.operations.insert(address, (operation, outputs));
                }
                self.operations[&address].1[position]
            }
            None => {
                self.inputs.push(tensor.clone());
                self.builder.input("", tensor.data()?.ty())?
            }
        };
        self.places.insert(tensor.identity(), self.met.len());
        self.met.push((tensor.clone(), value, 1));
        Ok(value)
    }
}

impl Pending {
    /// The result, as plain data. `own` is the tensor that holds `self`.
    pub(super) fn compute(&self, own: &Tensor) -> Result<&Tensor> {
        if self.result.get().is_none() {
            let mut joined = Joined::default();
            joined.add(own)?;
            let Joined { mut builder, inputs, mut met, .. } = joined;
            // A tensor that something else holds is likely to be used again, so it is kept too.
            met.retain(|(tensor, _, readers)| {
                let is_held = Arc::strong_count(&tensor.0) > readers + 1;
                source(tensor).is_some() && (is_held || tensor.identity() == own.identity())
            });
            met.iter().for_each(|&(_, value, _)| builder.output("", value));
            let results = PROGRAMS.run(builder.finish(), &Vec::from_iter(&inputs), &[])?;
            for ((tensor, ..), result) in met.iter().zip(results) {
                if let Kind::Pending(pending) = &*tensor.0 {
                    pending.result.get_or_init(|| result);
                    lock(&pending.source).take();
                }
            }
        }
        self.result.get().ok_or_else(|| Error::new("the tensor was not computed"))
    }
}
