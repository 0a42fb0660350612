//! Which nodes of a graph are needed, and an order in which they can run.
//!
//! Files do not always store nodes in order, and a nested graph reads values that its node does
//! not list, so neither the order nor the inputs of the file are taken on trust.

use rustc_hash::{FxHashMap, FxHashSet};
use tensorkiln_ir::{Result, bail, ensure};

use super::names::origin;
use super::proto::{Graph, Node};

/// The nodes that some values need, and every name that those nodes or values read.
pub struct Plan<'m> {
    pub nodes: Vec<&'m Node>,
    /// For each of `nodes`, the names that it reads.
    pub reads: Vec<Vec<&'m str>>,
    pub read: FxHashSet<&'m str>,
}

pub fn subgraphs(node: &Node) -> impl Iterator<Item = &Graph> {
    node.attributes.iter().filter_map(|attribute| attribute.graph.as_deref())
}

/// The names that a node reads from its graph. The decoder has bounded this recursion.
pub fn reads(node: &Node) -> Vec<&str> {
    let mut names: Vec<&str> = node.inputs.iter().map(String::as_str).collect();
    for graph in subgraphs(node) {
        let sparse = graph.sparse_initializers.iter().filter_map(|sparse| sparse.values.as_ref());
        let weights = graph.initializers.iter().chain(sparse).map(|tensor| &tensor.name);
        let results = graph.nodes.iter().flat_map(|node| &node.outputs);
        let inputs = graph.inputs.iter().map(|input| &input.name);
        let own: FxHashSet<&str> = weights.chain(results).chain(inputs).map(|s| &**s).collect();
        let outputs = graph.outputs.iter().map(|output| &*output.name);
        names
            .extend(graph.nodes.iter().flat_map(reads).chain(outputs).filter(|n| !own.contains(n)));
    }
    names.retain(|name| !name.is_empty());
    names
}

/// Plans the computing of `wanted`. Nodes keep the file's order wherever that is possible.
pub fn plan<'m>(nodes: &'m [Node], wanted: &[&'m str]) -> Result<Plan<'m>> {
    let mut producers = FxHashMap::default();
    for (position, node) in nodes.iter().enumerate() {
        for name in node.outputs.iter().filter(|name| !name.is_empty()) {
            ensure!(producers.insert(&**name, position).is_none(), "two nodes define {name:?}");
        }
    }
    // For each node that is needed, the nodes that it waits for.
    let mut sources: Vec<Option<Vec<usize>>> = vec![None; nodes.len()];
    let mut names_read = vec![Vec::new(); nodes.len()];
    let (mut read, mut pending) = (FxHashSet::default(), wanted.to_vec());
    while let Some(name) = pending.pop() {
        if read.insert(name)
            && let Some(&position) = producers.get(name)
            && sources[position].is_none()
        {
            let names = reads(&nodes[position]);
            sources[position] =
                Some(names.iter().filter_map(|n| producers.get(n).copied()).collect());
            pending.extend(&names);
            names_read[position] = names;
        }
    }
    let (mut ordered, mut waiting) = (Vec::new(), vec![false; nodes.len()]);
    for first in 0..nodes.len() {
        let mut stack = vec![first];
        while let Some(&position) = stack.last() {
            waiting[position] = true;
            match sources[position].as_mut().map(Vec::pop) {
                Some(Some(source)) if waiting[source] => {
                    let [a, b] = [source, position].map(|at| origin(&nodes[at]));
                    bail!("the graph has a cycle: {a} and {b} depend on each other");
                }
                Some(Some(source)) => stack.push(source),
                done => {
                    ordered.extend(done.map(|_| position));
                    (sources[position], waiting[position]) = (None, false);
                    stack.pop();
                }
            }
        }
    }
    let reads = ordered.iter().map(|&at| std::mem::take(&mut names_read[at])).collect();
    Ok(Plan { nodes: ordered.into_iter().map(|at| &nodes[at]).collect(), reads, read })
}
