//! Makes a kernel's only stage the epilogue of a contraction, and finds where the operands lie.

use tensorkiln_ir::graph::Tiled;
use tensorkiln_ir::{Dim, Index, Op, Value};

use super::expr::{Element, Expr, Memory, Stage};
use super::index::{
    broadcast, complexity, digits, flatten, may_overflow, runs, separate, through_view,
};
use super::kernel::{Body, Product, Role, Stencil};
use super::{Fuser, Use};
use crate::microkernel::blocks::Format;
use crate::microkernel::tile::Kind;
use crate::passes::panel_width;
use crate::weights::before_reshapes;

impl Fuser<'_> {
    /// The whole of `value`, in a buffer that `kernel` reads.
    pub(super) fn buffer(&mut self, kernel: usize, value: Value) -> Memory {
        self.need(value, self.drafts[kernel].root.position());
        self.drafts[kernel].slot(before_reshapes(self.graph, value), Role::Read)
    }

    /// The element at `index` of `operand`, read through as many of its views as `accepts` allows.
    fn in_place(
        &mut self,
        kernel: usize,
        operand: Value,
        index: Vec<Dim>,
        accepts: impl Fn(&Dim) -> bool,
    ) -> Element {
        let mut best = (operand, flatten(&index, self.graph.shape(operand)));
        let (mut value, mut index) = (operand, index);
        while self.graph[value].op.is_view() && complexity(&index) <= self.max_index_atoms {
            (value, index) =
                (self.graph[value].operands[0], through_view(self.graph, value, &index));
            if may_overflow(&index, self.graph.shape(value)) {
                break;
            }
            let offset = flatten(&index, self.graph.shape(value));
            if accepts(&offset) {
                best = (value, offset);
            }
        }
        Element { memory: self.buffer(kernel, best.0), offset: best.1 }
    }

    pub(super) fn contract(&mut self, value: Value, at: &Use) -> Expr {
        let (node, kernel) = (&self.graph[value], at.site.kernel);
        let shape = &node.ty.shape;
        let indices: Vec<Index> =
            shape.iter().map(|size| self.drafts[kernel].fresh(size)).collect();
        let index: Vec<Dim> = indices.iter().map(Dim::from).collect();
        let flat = flatten(&index, shape);
        let (old, ..) = digits(&flatten(&at.index, shape)).unwrap_or_default();
        let outermost = old.len().saturating_sub(1);
        let variables = old.into_iter().enumerate().map(|(place, (variable, stride))| {
            let above = if place == outermost {
                Dim::ZERO
            } else {
                flat.floor_div(&stride * &variable.extent)
            };
            let digit = flat.floor_div(stride) - above * &variable.extent;
            (variable, digit)
        });
        let variables = variables.collect();
        let epilogue = Stage { indices, exprs: Vec::new() };
        let body = match &node.op {
            Op::Tiled(tiled @ (Tiled::Depthwise(conv) | Tiled::Winograd { conv, .. })) => {
                let [input, weights] = [0, 1].map(|k| self.buffer(kernel, node.operands[k]));
                let input_shape =
                    [1, 2, 3].map(|axis| self.graph.shape(node.operands[0])[axis].clone());
                let winograd = match tiled {
                    Tiled::Winograd { tile, .. } => Some((*tile, panel_width(self.cpu, &shape[3]))),
                    _ => None,
                };
                let members = self.graph.shape(node.operands[1])[2].as_usize();
                Body::Stencil(Stencil {
                    conv: conv.clone(),
                    winograd,
                    input,
                    input_shape,
                    weights,
                    members: members.expect("a tiled filter has a fixed shape"),
                    epilogue,
                })
            }
            &Op::Tiled(Tiled::Blocks { encoding, .. }) => {
                let [a, b] = [0, 1].map(|k| Element {
                    memory: self.buffer(kernel, node.operands[k]),
                    offset: Dim::ZERO,
                });
                let k = self.drafts[kernel].fresh(&self.graph.shape(node.operands[0])[0]);
                let (kind, width) =
                    (Kind::Blocks(Format::new(encoding, self.cpu.isa)), self.cpu.isa.lanes());
                Body::Product(Product { kind, width, k, a, b, packed: true, epilogue })
            }
            _ => Body::Product(self.product(value, kernel, &index, epilogue)),
        };
        self.drafts[kernel].special = Some((body, variables));
        Expr::Load(Element { memory: Memory::Block, offset: Dim::ZERO })
    }

    fn product(&mut self, value: Value, kernel: usize, index: &[Dim], epilogue: Stage) -> Product {
        let graph = self.graph;
        let node = &graph[value];
        let (a, b, batch) = (node.operands[0], node.operands[1], index.len() - 2);
        let kind = Kind::of(graph.dtype(a), graph.dtype(b), self.cpu.isa).unwrap_or(Kind::Float);
        let depth = kind.depth();
        let k = self.drafts[kernel].fresh(&graph.shape(a)[batch + 1].floor_div(depth));
        let part = self.drafts[kernel].fresh(&depth.into());

        // A word's parts must be neighbours. Taps are worth it only where each is a plain run.
        let readable = |offset: &Dim| {
            let Some((word, step)) = offset.linear_in(&part) else { return false };
            let found = separate(&word, &k).and_then(|(_, along)| runs(&along, &k));
            (depth == 1 || step == 1)
                && found.is_some_and(|(run, stride)| run == k.extent || stride == depth as i64)
        };
        let a_index = [&index[..=batch], &[Dim::from(&k) * depth + &part]].concat();
        let mut a = self.in_place(kernel, a, a_index, readable);
        a.offset = a.offset.with(&part, &Dim::ZERO);

        let packed = matches!(node.op, Op::Tiled(_));
        let b = if packed {
            let shape = graph.shape(b);
            let first =
                (0..batch).map(|axis| broadcast(&index[axis], &shape[axis], &node.ty.shape[axis]));
            let offset = flatten(&first.collect::<Vec<_>>(), shape) * Dim::product(&shape[batch..]);
            Element { memory: self.buffer(kernel, b), offset }
        } else {
            let b_index = [&index[..batch], &[Dim::from(&k), index[batch + 1].clone()]].concat();
            self.in_place(kernel, b, b_index, |_| true)
        };
        let width = panel_width(self.cpu, &node.ty.shape[batch + 1]);
        Product { kind, width, k, a, b, packed, epilogue }
    }
}
