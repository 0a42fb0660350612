//! What fusion must know of a node's operands, which it has not yet visited.

use std::collections::BTreeSet;

use tensorkiln_ir::graph::Tiled;
use tensorkiln_ir::{DType, Dim, Graph, Op, Value};

use super::index::estimate;

/// A product whose right side must be packed at each call needs this many rows to repay that.
const ROWS_TO_REPAY_PACKING: usize = 6;

/// The most nodes that are searched for the end of an epilogue.
const EPILOGUE_NODES: usize = 96;

/// The most operations of a scalar that is computed anew wherever it is read.
const TRIVIAL_STEPS: usize = 4;

pub struct Analysis {
    /// Nodes that are computed by tiles.
    pub is_contraction: Vec<bool>,
    /// For each contraction, the last elementwise node through which all of its uses pass.
    pub ends_epilogue: Vec<bool>,
    /// Scalars that follow from sizes in a few steps, such as the count that a mean divides by.
    pub is_trivial: Vec<bool>,
    /// Large masks, which take a few steps for each element.
    pub is_mask: Vec<bool>,
    /// The iterations of the largest loop that could be fused into each node.
    pub work: Vec<f64>,
}

impl Analysis {
    pub fn of(graph: &Graph, precomputed: &[bool]) -> Self {
        let count = graph.nodes().len();
        let is_contraction = graph.values().map(|value| is_contraction(graph, value)).collect();
        let mut analysis = Self {
            is_contraction,
            ends_epilogue: vec![false; count],
            is_trivial: trivial(graph),
            is_mask: super::masks::masks(graph),
            work: Vec::new(),
        };
        let mut readers: Vec<Vec<Value>> = vec![Vec::new(); count];
        for value in graph.values() {
            let node = &graph[value];
            node.operands.iter().for_each(|operand| readers[operand.position()].push(value));
            let under = node.operands.iter().map(|operand| analysis.work[operand.position()]);
            let stored = precomputed[value.position()] || analysis.is_contraction[value.position()];
            let work = under.fold(analysis.own_work(graph, value), f64::max);
            let apart = stored || matches!(node.op, Op::Broadcast(_) | Op::Contiguous);
            analysis.work.push(if apart { 0.0 } else { work });
        }
        for value in graph.values().filter(|value| analysis.is_contraction[value.position()]) {
            analysis.ends_epilogue[value.position()] = true;
            analysis.ends_epilogue[end_of_epilogue(graph, &readers, value).position()] = true;
        }
        analysis
    }

    /// The iterations of the node's own loops.
    pub fn own_work(&self, graph: &Graph, value: Value) -> f64 {
        let node = &graph[value];
        match node.op {
            Op::Reduce(..) => estimate(&graph[node.operands[0]].ty.count()),
            Op::MatMul { .. } if !self.is_contraction[value.position()] => {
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
            Op::Sizes(_) => 0,
            _ if !node.ty.shape.iter().all(|size| *size == 1) => usize::MAX,
            Op::Constant(_) => 0,
            op if op.is_view() => under,
            op if op.is_elementwise() => under.saturating_add(1),
            _ => usize::MAX,
        });
    }
    steps.into_iter().map(|steps| steps <= TRIVIAL_STEPS).collect()
}

fn is_contraction(graph: &Graph, value: Value) -> bool {
    let node = &graph[value];
    let at_least = |size: &Dim, least: usize| size.as_usize().is_none_or(|size| size >= least);
    match (&node.op, &node.ty.shape[..]) {
        (Op::Tiled(tiled), _) => !matches!(tiled, Tiled::Records(_)),
        (Op::MatMul { accumulator: DType::F32 }, [.., rows, columns]) => {
            let floats = node.operands.iter().all(|&operand| graph.dtype(operand) == DType::F32);
            floats && at_least(rows, ROWS_TO_REPAY_PACKING) && at_least(columns, 4)
        }
        _ => false,
    }
}

fn end_of_epilogue(graph: &Graph, readers: &[Vec<Value>], contraction: Value) -> Value {
    let mut frontier: BTreeSet<Value> = BTreeSet::from([contraction]);
    let mut end = contraction;
    for _ in 0..EPILOGUE_NODES {
        let Some(value) = frontier.pop_first() else { break };
        let op = &graph[value].op;
        if op.is_elementwise() && frontier.is_empty() {
            end = value;
        }
        let passes = op.is_elementwise() || matches!(op, Op::Reshape(_) | Op::Permute(_));
        if !(passes || value == contraction) || readers[value.position()].len() > EPILOGUE_NODES {
            break;
        }
        frontier.extend(readers[value.position()].iter());
    }
    end
}
