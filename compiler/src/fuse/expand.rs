//! Writes one node as an expression at one index, leaving an open operand for each that it reads.

use tensorkiln_ir::graph::Reduction;
use tensorkiln_ir::{DType, Dim, Index, Op, Value};

use super::{Fuser, Site, Use};
use crate::fused::Usage;
use crate::kernels::loops::scan::AxisScan;
use crate::rewrite::Materialize;
use crate::stage::index::through_view;
use crate::stage::{Expr, ExprId, Storage};

impl Fuser<'_> {
    /// An open operand for `operand` at `index`, read as `like` reads.
    pub(super) fn read(&mut self, operand: Value, index: Vec<Dim>, like: &Use) -> ExprId {
        let hole = self.hole(like.site, self.graph.dtype(operand));
        self.uses[operand.position()].push(Use { hole, index, ..*like });
        hole
    }

    pub(super) fn note_origin(&mut self, kernel: usize, value: Value) {
        let (origins, origin) = (&mut self.drafts[kernel].origins, &self.graph[value].origin);
        if !origins.contains(origin) {
            origins.push(origin.clone());
        }
    }

    /// How `at` reads the operand of the view `value`.
    pub(super) fn under_view(&self, value: Value, at: &Use) -> Use {
        let (covers, repeats) = match &self.graph[value].op {
            Op::Reshape(_) | Op::Permute(_) => (true, false),
            Op::Slice { .. } => (false, false),
            Op::Windows { window, .. } => (false, !window.span().is_at_most(window.stride)),
            _ => (false, true),
        };
        let index = through_view(self.graph, value, &at.index);
        Use { index, covers: at.covers && covers, repeats: at.repeats || repeats, ..*at }
    }

    /// Fills the open operand `at` with the computation of `value`.
    pub(super) fn expand(&mut self, value: Value, at: Use) {
        let graph = self.graph;
        let (node, site) = (&graph[value], at.site);
        if node.op.is_view() {
            let inner = self.under_view(value, &at);
            return self.uses[node.operands[0].position()].push(inner);
        }
        self.note_origin(site.kernel, value);
        self.drafts[site.kernel].awaits_operator |= self.analysis.ends_epilogue[value.position()];
        let nested = Use { nested: true, ..at.clone() };
        let expr = match &node.op {
            _ if self.analysis.has_epilogue(value) => {
                self.claim(value, &at);
                Expr::Load(Storage::Accumulators.at(0))
            }
            Op::Iota(_) => Expr::Index(at.index[0].clone()),
            Op::Sizes(sizes) => {
                let mut part = |fuser: &mut Self, k: usize, _: Dim| {
                    fuser.push(
                        site,
                        Expr::Index(sizes.get(k).cloned().unwrap_or_default()),
                        DType::I64,
                    )
                };
                let starts: Vec<Dim> = (0..sizes.len().max(1)).map(Dim::from).collect();
                let chosen =
                    self.choose_part(site, DType::I64, &at.index[0], &starts, 0, &mut part);
                return self.alias(&at, chosen);
            }
            Op::Concat(axis) => {
                let sizes = node.operands.iter().map(|&operand| &graph.shape(operand)[*axis]);
                let starts = sizes
                    .scan(Dim::ZERO, |next, size| Some(std::mem::replace(next, &*next + size)));
                let mut part = |fuser: &mut Self, k: usize, inside: Dim| {
                    let mut index = at.index.clone();
                    index[*axis] = inside;
                    fuser.read(node.operands[k], index, &nested)
                };
                let starts: Vec<Dim> = starts.collect();
                let chosen =
                    self.choose_part(site, node.ty.dtype, &at.index[*axis], &starts, 0, &mut part);
                return self.alias(&at, chosen);
            }
            Op::Pad { axis, before, between, .. } => {
                let (size, step) = (&graph.shape(node.operands[0])[*axis], between + 1);
                let (along, mut index) = (&at.index[*axis] - before, at.index.clone());
                index[*axis] = along.floor_div(step);
                let tests = [-along.modulo(step), (size - 1) * step - &along, along];
                let fill = Use { repeats: true, covers: false, ..nested.clone() };
                let fill = self.read(node.operands[1], Vec::new(), &fill);
                let mut inner = self.read(node.operands[0], index, &nested);
                for test in tests.into_iter().filter(|test| !test.is_non_negative()) {
                    inner = self.push(site, Expr::If { test, arms: [inner, fill] }, node.ty.dtype);
                }
                return self.alias(&at, inner);
            }
            Op::Reduce(reduction, axes) => {
                let (mut index, mut indices) = (at.index.clone(), Vec::new());
                for &axis in axes {
                    let fresh =
                        self.drafts[site.kernel].fresh(&graph.shape(node.operands[0])[axis]);
                    index.insert(axis, Dim::from(&fresh));
                    indices.push(fresh);
                }
                let body = self.read(node.operands[0], index, &nested);
                Expr::Reduce { reduction: *reduction, indices, body, scan: None }
            }
            Op::MatMul { .. } => self.sum_of_products(value, &nested),
            Op::Gather => {
                let (data, indices) = (node.operands[0], &node.operands[1..]);
                let anywhere = Use { repeats: true, covers: false, ..nested };
                return self.gather(value, data, indices, &at, |fuser, index| {
                    fuser.read(data, index, &anywhere)
                });
            }
            op => {
                let operands = node.operands.iter().map(|&x| self.read(x, at.index.clone(), &at));
                Expr::Apply(op.clone(), operands.collect())
            }
        };
        self.fill(&at, expr);
    }

    /// Picks by bisection the part that holds `position`, where part `first + k` is at `starts[k]`.
    fn choose_part(
        &mut self,
        site: Site,
        dtype: DType,
        position: &Dim,
        starts: &[Dim],
        first: usize,
        part: &mut dyn FnMut(&mut Self, usize, Dim) -> ExprId,
    ) -> ExprId {
        let middle = starts.len() / 2;
        if middle == 0 {
            return part(self, first, position - &starts[0]);
        }
        let test = position - &starts[middle];
        let mut half = |fuser: &mut Self, upper: bool| match upper {
            true => {
                fuser.choose_part(site, dtype, position, &starts[middle..], first + middle, part)
            }
            false => fuser.choose_part(site, dtype, position, &starts[..middle], first, part),
        };
        if test.is_non_negative() || test.is_at_most(-1) {
            return half(self, test.is_non_negative());
        }
        let arms = [half(self, true), half(self, false)];
        self.push(site, Expr::If { test, arms }, dtype)
    }

    /// A product with too few rows or columns for a tile, or of a type that has none.
    fn sum_of_products(&mut self, value: Value, at: &Use) -> Expr {
        let node = &self.graph[value];
        let (rank, dtype) = (node.ty.rank(), node.ty.dtype);
        let k = self.drafts[at.site.kernel].fresh(&self.graph.shape(node.operands[0])[rank - 1]);
        let factors =
            [(node.operands[0], rank - 1), (node.operands[1], rank - 2)].map(|(operand, axis)| {
                let mut index = at.index.clone();
                index[axis] = Dim::from(&k);
                let once = node.ty.shape[axis] == 1;
                let like =
                    Use { repeats: at.repeats || !once, covers: at.covers && once, ..at.clone() };
                let factor = self.read(operand, index, &like);
                self.push(at.site, Expr::Apply(Op::Cast(dtype), vec![factor]), dtype)
            });
        let body = self.push(at.site, Expr::Term(factors), dtype);
        Expr::Reduce { reduction: Reduction::Sum, indices: vec![k], body, scan: None }
    }

    /// Fills `at` with what `body` makes of the element of `data` whose leading axes are at `indices`.
    fn gather(
        &mut self,
        value: Value,
        data: Value,
        indices: &[Value],
        at: &Use,
        body: impl FnOnce(&mut Self, Vec<Dim>) -> ExprId,
    ) {
        let shape = self.graph.shape(data);
        let (outer, inner) = at.index.split_at(self.graph.shape(indices[0]).len());
        let once = Dim::product(&shape[indices.len()..]) == 1;
        let like = Use {
            repeats: at.repeats || !once,
            covers: at.covers && once,
            nested: true,
            ..at.clone()
        };
        let draft = &mut self.drafts[at.site.kernel];
        let bound: Vec<Index> =
            shape[..indices.len()].iter().map(|size| draft.fresh(size)).collect();
        draft.gathered.extend(bound.iter().cloned());
        let mut body = body(self, bound.iter().map(Dim::from).chain(inner.to_vec()).collect());
        for (index, &operand) in bound.into_iter().zip(indices).rev() {
            let position = self.read(operand, outer.to_vec(), &like);
            let fault = self.drafts[at.site.kernel].index_fault(&self.graph[value].origin);
            let gather = Expr::Gather { index, fault, operands: [position, body] };
            body = self.push(at.site, gather, self.graph.dtype(data));
        }
        self.alias(at, body);
    }

    /// Starts the kernel that stores `value`.
    pub(super) fn compute_in_kernel(&mut self, value: Value) {
        let graph = self.graph;
        let (node, shape) = (&graph[value], graph.shape(value));
        let (scan, mut domain) = (AxisScan::of(node), shape.to_vec());
        if let Op::UpdateSlice(_) | Op::Scatter(_) = node.op {
            domain = graph.shape(node.operands[1]).to_vec();
        }
        scan.into_iter().for_each(|scan| _ = domain.remove(scan.axis));
        let at = self.open_kernel(value, &domain);
        let (site, dtype) = (at.site, node.ty.dtype);
        let stored = |fuser: &mut Self, index: &[Dim]| {
            fuser.subscript(site.kernel, value, Usage::Output, index)
        };
        self.note_origin(site.kernel, value);
        self.need_buffers(value);
        let root = match &node.op {
            _ if self.analysis.operators[value.position()].is_some()
                && !self.analysis.has_epilogue(value) =>
            {
                self.drafts[site.kernel].stages.clear();
                return self.claim(value, &at);
            }
            op if op.extension::<Materialize>().is_some() => Expr::Store(
                stored(self, &at.index),
                self.read(node.operands[0], at.index.clone(), &at),
            ),
            Op::UpdateSlice(starts) => {
                let index: Vec<Dim> =
                    at.index.iter().zip(starts).map(|(at, start)| at + start).collect();
                Expr::Store(
                    stored(self, &index),
                    self.read(node.operands[1], at.index.clone(), &at),
                )
            }
            Op::Scatter(reduction) => {
                self.drafts[site.kernel].ordered = true;
                let nested = Use { nested: true, ..at.clone() };
                return self.gather(value, value, &node.operands[2..], &at, |fuser, index| {
                    let element = stored(fuser, &index);
                    let mut update = fuser.read(node.operands[1], at.index.clone(), &nested);
                    if let Some(reduction) = reduction {
                        let both =
                            vec![fuser.push(site, Expr::Load(element.clone()), dtype), update];
                        update = fuser.push(
                            site,
                            Expr::Apply(Op::Binary(reduction.binary()), both),
                            dtype,
                        );
                    }
                    fuser.push(site, Expr::Store(element, update), dtype)
                });
            }
            _ if let Some(AxisScan { reduction, axis }) = scan => {
                let (along, mut index) =
                    (self.drafts[site.kernel].fresh(&shape[axis]), at.index.clone());
                index.insert(axis, Dim::from(&along));
                let scan = Some(stored(self, &index));
                let body = self.read(node.operands[0], index, &Use { nested: true, ..at.clone() });
                Expr::Reduce { reduction, indices: vec![along], body, scan }
            }
            _ => return self.keep(value, at, &[], true),
        };
        self.fill(&at, root);
    }
}
