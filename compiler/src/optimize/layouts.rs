//! Gives each convolution and product to the kind of kernel that suits it, which lays out its
//! operands. Convolutions work channels last, and the permutations back are sunk until they cancel.

use std::borrow::Cow;

use tensorkiln_ir::{Graph, Op, Result};

use crate::kernels::convolution::Convolution;
use crate::kernels::{convolve, forest, product};
use crate::layout::Layout;
use crate::rewrite::{if_any_node, rewrite};

/// `graph` without convolutions. With `strict`, Winograd's method is not used.
pub fn choose_layouts<'a>(
    graph: &'a Graph,
    layout: &Layout,
    strict: bool,
) -> Result<Cow<'a, Graph>> {
    if_any_node(
        graph,
        |_, node| matches!(node.op, Op::Conv(_) | Op::Permute(_)),
        |graph| lay_out(graph, layout, strict),
    )
}

fn lay_out(graph: &Graph, layout: &Layout, strict: bool) -> Result<Graph> {
    rewrite(graph, &|body| lay_out(body, layout, strict), &mut |new, old, operands| {
        new.sinks_permutations = true;
        let (Op::Conv(conv), &[x, mut filter]) = (&graph[old].op, operands) else {
            return Ok(None);
        };
        new.sinks_permutations = false;
        let spatial = conv.windows.len();
        let mut x = new.permute(x, [0].into_iter().chain(2..2 + spatial).chain([1]))?;
        if conv.accumulator.is_float() {
            (x, filter) = (new.cast(x, conv.accumulator)?, new.cast(filter, conv.accumulator)?);
        }
        let mut shape = graph.shape(old).to_vec();
        shape[1..].rotate_left(1);
        let result = convolve(new, Convolution { conv, x, filter, shape: &shape, layout, strict })?;
        let result = new.reshape(result, shape)?;
        new.convolved.insert(result);
        new.sinks_permutations = true;
        new.permute(result, [0, spatial + 1].into_iter().chain(1..=spatial)).map(Some)
    })
}

/// `graph` with the weights of its products in panels, and its trees in tables.
pub fn pack_weights<'a>(graph: &'a Graph, layout: &Layout) -> Result<Cow<'a, Graph>> {
    if_any_node(
        graph,
        |_, node| matches!(node.op, Op::MatMul { .. } | Op::Forest(_)),
        |graph| pack(graph, layout),
    )
}

fn pack(graph: &Graph, layout: &Layout) -> Result<Graph> {
    rewrite(graph, &|body| pack(body, layout), &mut |new, old, operands| match (
        &graph[old].op,
        operands,
    ) {
        (Op::MatMul { .. }, &[a, b]) => product::pack(new, layout, [a, b], &graph[old].ty),
        (Op::Forest(trees), &[x]) => forest::pack(new, trees, x).map(Some),
        _ => Ok(None),
    })
}
