//! What fusion must know of a node's operands, which it has not yet visited.

use std::collections::BTreeSet;

use tensorkiln_ir::graph::Binary;
use tensorkiln_ir::{DType, Dim, Graph, Op, Value};

use crate::fused::Operator;
use crate::kernels::operator;
use crate::layout::Layout;
use crate::rewrite::Materialize;
use crate::stage::index::estimate;

/// The most nodes that are searched for the end of an epilogue.
const EPILOGUE_NODES: usize = 96;

/// The most operations of a scalar that is computed anew wherever it is read.
const TRIVIAL_STEPS: usize = 4;

/// A row of up to this many elements is stored and read again in cache, at little cost.
const CACHED_ROW: usize = 16384;

pub struct Analysis {
    /// What computes each node that is no expression.
    pub operators: Vec<Option<Box<dyn Operator>>>,
    /// For each operator with an epilogue, the last elementwise node through which all of its uses pass.
    pub ends_epilogue: Vec<bool>,
    /// Scalars and positions that follow from sizes in a few steps, such as the count that a mean divides by.
    pub is_trivial: Vec<bool>,
    /// Large masks, which take a few steps for each element.
    pub is_mask: Vec<bool>,
    /// Long rows that are one cheap step from a stored tensor, and so quicker to compute again than to store.
    pub is_cheap: Vec<bool>,
    /// The iterations of the largest loop that could be fused into each node.
    pub work: Vec<f64>,
}

impl Analysis {
    pub fn of(graph: &Graph, layout: &Layout, precomputed: &[bool]) -> Self {
        let count = graph.nodes().len();
        let mut analysis = Self {
            operators: graph.values().map(|value| operator(graph, value, layout)).collect(),
            ends_epilogue: vec![false; count],
            is_trivial: trivial(graph),
            is_mask: super::masks::masks(graph),
            is_cheap: Vec::new(),
            work: Vec::new(),
        };
        let mut readers: Vec<Vec<Value>> = vec![Vec::new(); count];
        for value in graph.values() {
            let node = &graph[value];
            node.operands.iter().for_each(|operand| readers[operand.position()].push(value));
            let under = node.operands.iter().map(|operand| analysis.work[operand.position()]);
            let stored = precomputed[value.position()] || analysis.has_epilogue(value);
            let work = under.fold(analysis.own_work(graph, value), f64::max);
            let apart = stored
                || matches!(node.op, Op::Broadcast(_))
                || node.op.extension::<Materialize>().is_some();
            analysis.work.push(if apart { 0.0 } else { work });
        }
        analysis.is_cheap = cheap(graph, &readers);
        for value in graph.values() {
            if analysis.has_epilogue(value) {
                analysis.ends_epilogue[value.position()] = true;
                analysis.ends_epilogue[end_of_epilogue(graph, &readers, value).position()] = true;
            }
        }
        analysis
    }

    pub fn has_epilogue(&self, value: Value) -> bool {
        self.operators[value.position()].as_ref().is_some_and(|it| it.has_epilogue())
    }

    /// The iterations of the node's own loops.
    pub fn own_work(&self, graph: &Graph, value: Value) -> f64 {
        let node = &graph[value];
        match node.op {
            Op::Reduce(..) => estimate(&graph[node.operands[0]].ty.count()),
            Op::MatMul { .. } if !self.has_epilogue(value) => {
                estimate(&(node.ty.count() * &graph.shape(node.operands[0])[node.ty.rank() - 1]))
            }
            _ if node.op.is_view() || node.operands.is_empty() => 0.0,
            _ => estimate(&node.ty.count()),
        }
    }
}

fn trivial(graph: &Graph) -> Vec<bool> {
    let mut steps: Vec<usize> = Vec::with_capacity(graph.nodes().len());
    for node in graph.nodes() {
        let under = node.operands.iter().fold(0, |sum, x| steps[x.position()].saturating_add(sum));
        steps.push(match &node.op {
            Op::Sizes(_) | Op::Iota(_) => 0,
            // Positions stay index arithmetic, which tells lowering what a mask hides.
            Op::Binary(Binary::Add | Binary::Sub) if node.ty.dtype == DType::I64 => {
                under.saturating_add(1)
            }
            op if op.is_view() && node.ty.dtype == DType::I64 => under,
            _ if !node.ty.shape.iter().all(|size| *size == 1) => usize::MAX,
            Op::Constant(_) => 0,
            op if op.is_view() => under,
            op if op.is_elementwise() => under.saturating_add(1),
            _ => usize::MAX,
        });
    }
    steps.into_iter().map(|steps| steps <= TRIVIAL_STEPS).collect()
}

fn cheap(graph: &Graph, readers: &[Vec<Value>]) -> Vec<bool> {
    // How many such steps each node is away from what is stored.
    let mut steps: Vec<usize> = Vec::with_capacity(readers.len());
    for (node, own) in graph.nodes().iter().zip(readers) {
        let is_step =
            matches!(node.op, Op::Binary(Binary::Add | Binary::Sub | Binary::Mul) | Op::Compare(_));
        let is_long =
            node.ty.shape.last().and_then(Dim::as_usize).is_some_and(|it| it > CACHED_ROW);
        let whole: Vec<Value> =
            node.operands.iter().copied().filter(|&x| graph.before_broadcast(x) == x).collect();
        steps.push(match whole[..] {
            [x] if is_step && is_long && own.len() > 1 && readers[x.position()].len() > 1 => {
                steps[x.position()] + 1
            }
            _ => 0,
        });
    }
    steps.into_iter().map(|steps| (1..=2).contains(&steps)).collect()
}

fn end_of_epilogue(graph: &Graph, readers: &[Vec<Value>], operator: Value) -> Value {
    let mut frontier: BTreeSet<Value> = BTreeSet::from([operator]);
    let mut end = operator;
    for _ in 0..EPILOGUE_NODES {
        let Some(value) = frontier.pop_first() else { break };
        let op = &graph[value].op;
        if op.is_elementwise() && frontier.is_empty() {
            end = value;
        }
        let passes = op.is_elementwise() || matches!(op, Op::Reshape(_) | Op::Permute(_));
        if !(passes || value == operator) || readers[value.position()].len() > EPILOGUE_NODES {
            break;
        }
        frontier.extend(readers[value.position()].iter());
    }
    end
}
