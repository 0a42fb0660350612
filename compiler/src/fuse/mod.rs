//! Fusion: groups a graph's nodes into kernels, by structure and cost alone.
//!
//! Nodes are visited from last to first, so each one finds all of its readers already placed, each
//! with an open operand and the index at which it reads. The node is then, in order of preference:
//!
//! 1. computed right where its first reader needs it, and kept for any later ones;
//! 2. computed by an earlier stage of that reader's kernel, one row at a time;
//! 3. the root of a new kernel.
//!
//! A kernel runs at its root's place in the graph, which is after everything fused into it and
//! before everything that reads it, so no grouping can make a cycle.

mod analysis;
mod draft;
mod expand;
mod masks;
mod normalize;
mod operator;
mod precompute;

use tensorkiln_ir::{DType, Dim, ErrorKind, Graph, Index, Op, Result, Scalar, Value};

use self::analysis::Analysis;
use self::draft::{Draft, SERIAL_WORK};
use crate::fused::{FusedKernel, Region, Usage};
use crate::kernels::join;
use crate::layout::Layout;
use crate::rewrite::Materialize;
use crate::stage::index::{complexity, digits, estimate, flatten, may_overflow};
use crate::stage::{DraftExpr, Expr, ExprId, StageBuilder, Storage, Subscript};

/// A kernel takes in no more nodes once it has this many expressions, so compiling stays linear.
const MAX_EXPRESSIONS: usize = 320;

/// A view that is read at an index with more atoms than this is stored, which starts afresh.
const MAX_INDEX_ATOMS: usize = 160;

/// A stage of a kernel under construction. Both are numbered from last to first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Site {
    kernel: usize,
    stage: usize,
}

/// An open operand, and how its reader runs through the node that will fill it.
#[derive(Clone, Debug)]
struct Use {
    site: Site,
    hole: ExprId,
    index: Vec<Dim>,
    /// Every element is read.
    covers: bool,
    /// Some element may be read more than once.
    repeats: bool,
    /// The read is inside a reduction, a gather or a choice.
    nested: bool,
}

struct Fuser<'a> {
    graph: &'a Graph,
    precomputed: &'a [bool],
    max_index_atoms: usize,
    analysis: Analysis,
    drafts: Vec<Draft>,
    uses: Vec<Vec<Use>>,
    /// For each value that must be in a buffer, the position of the first step that needs it so.
    needed_at: Vec<Option<usize>>,
}

/// Why a node did not join its first reader's kernel.
type Refusal = &'static str;

/// The kernels that compute `graph` and its bodies. With `recipes`, work on constants is left out.
pub fn fuse<'g>(
    graph: &'g Graph,
    layout: &Layout,
    recipes: bool,
) -> Result<Region<'g, FusedKernel>> {
    let precomputed = precompute::precomputed(graph, recipes);
    let mut kernels = fuse_within(graph, layout, &precomputed, MAX_INDEX_ATOMS);
    // Rewriting a kernel's loops can make an index overflow that did not when its views were chosen.
    if kernels.iter().any(|kernel| kernel.kind.parts().has_overflowed()) {
        kernels = fuse_within(graph, layout, &precomputed, 0);
    }
    if cfg!(debug_assertions) {
        kernels.iter().try_for_each(|it| {
            it.verify(graph).map_err(|error| error.at(it).with_kind(ErrorKind::Internal))
        })?;
    }
    let nested =
        graph.values().filter(|&value| !graph[value].op.bodies().is_empty()).map(|value| {
            let bodies = graph[value].op.bodies().iter().map(|body| fuse(body, layout, recipes));
            Ok((value, bodies.collect::<Result<_>>()?))
        });
    Ok(Region { graph, kernels, nested: nested.collect::<Result<_>>()? })
}

fn fuse_within(
    graph: &Graph,
    layout: &Layout,
    precomputed: &[bool],
    max_index_atoms: usize,
) -> Vec<FusedKernel> {
    let count = graph.nodes().len();
    let mut fuser = Fuser {
        graph,
        precomputed,
        max_index_atoms,
        analysis: Analysis::of(graph, layout, precomputed),
        drafts: Vec::new(),
        uses: vec![Vec::new(); count],
        needed_at: vec![None; count],
    };
    graph.outputs.iter().for_each(|output| fuser.need(output.value, count));
    for value in graph.values().rev() {
        let uses = std::mem::take(&mut fuser.uses[value.position()]);
        let uses = fuser.merge_equal(uses);
        let node = &graph[value];
        match &node.op {
            Op::If { .. } | Op::While(_) | Op::Call(_) | Op::DefineSize(_) => {
                fuser.need_buffers(value);
                fuser.load(value, &uses);
            }
            Op::Compound(..) => fuser.compute_in_kernel(value),
            Op::Input(..) | Op::Result(_) | Op::RandomKey { .. } => fuser.load(value, &uses),
            _ if precomputed[value.position()] => fuser.load(value, &uses),
            _ if uses.is_empty() && fuser.needed_at[value.position()].is_none() => {}
            _ => fuser.place(value, uses),
        }
    }
    join(graph, fuser.drafts.into_iter().rev().map(Draft::finish).collect())
}

/// A constant of one element that belongs in code: an integer, or a round number such as 0.5.
/// Others are read from the record, so that layers that differ only in a scale share their code.
fn literal(graph: &Graph, value: Value) -> Option<Scalar> {
    let scalar = graph.constant(value).filter(|array| array.len() == 1)?.get(0);
    let round = scalar.to_f64().to_bits().trailing_zeros() >= 44;
    (round || !scalar.dtype().is_float()).then_some(scalar)
}

impl Fuser<'_> {
    /// Asks that `value` be in a buffer before the step at `position`.
    fn need(&mut self, value: Value, position: usize) {
        let at = &mut self.needed_at[self.graph.before_reshapes(value).position()];
        *at = Some(at.map_or(position, |earlier| earlier.min(position)));
    }

    fn need_buffers(&mut self, value: Value) {
        self.graph.buffer_operands(value).for_each(|operand| self.need(operand, value.position()));
    }

    fn stage(&mut self, site: Site) -> &mut StageBuilder {
        &mut self.drafts[site.kernel].stages[site.stage]
    }

    fn hole(&mut self, site: Site, dtype: DType) -> ExprId {
        self.stage(site).exprs.push((DraftExpr::Hole, dtype))
    }

    fn fill(&mut self, at: &Use, expr: Expr) {
        self.stage(at.site).exprs[at.hole].0 = DraftExpr::Filled(expr);
    }

    fn alias(&mut self, at: &Use, other: ExprId) {
        self.stage(at.site).exprs[at.hole].0 = DraftExpr::Alias(other);
    }

    fn push(&mut self, site: Site, expr: Expr, dtype: DType) -> ExprId {
        self.stage(site).exprs.push((DraftExpr::Filled(expr), dtype))
    }

    /// Joins the uses that read one element in one stage, and puts the first to run first.
    fn merge_equal(&mut self, mut uses: Vec<Use>) -> Vec<Use> {
        uses.sort_by(|a, b| b.site.cmp(&a.site).then_with(|| a.index.cmp(&b.index)));
        uses.dedup_by(|other, kept| {
            let equal = (other.site, &other.index) == (kept.site, &kept.index);
            if equal {
                self.alias(other, kept.hole);
                kept.covers |= other.covers;
                kept.repeats |= other.repeats;
                kept.nested |= other.nested;
            }
            equal
        });
        uses
    }

    fn tensor(&mut self, kernel: usize, value: Value, usage: Usage) -> Storage {
        let is_constant = self.precomputed[value.position()];
        self.drafts[kernel].tensor(value, if is_constant { Usage::Constant } else { usage })
    }

    fn subscript(&mut self, kernel: usize, value: Value, usage: Usage, index: &[Dim]) -> Subscript {
        self.tensor(kernel, value, usage).at(flatten(index, self.graph.shape(value)))
    }

    /// Lets each use read `value` from where it is stored.
    fn load(&mut self, value: Value, uses: &[Use]) {
        for at in uses {
            let expr = match literal(self.graph, value) {
                Some(scalar) => Expr::Literal(scalar),
                None => Expr::Load(self.subscript(at.site.kernel, value, Usage::Input, &at.index)),
            };
            self.fill(at, expr);
        }
    }

    fn place(&mut self, value: Value, uses: Vec<Use>) {
        let node = &self.graph[value];
        let needed_at = self.needed_at[value.position()];
        let roomy = |at: &Use| self.drafts[at.site.kernel].size() < MAX_EXPRESSIONS;
        let mut plain = uses.iter().all(|at| complexity(&at.index) <= self.max_index_atoms);
        if node.op.is_view() && plain {
            let (source, shape) = (node.operands[0], self.graph.shape(node.operands[0]));
            let inner: Vec<Use> = uses.iter().map(|at| self.under_view(value, at)).collect();
            plain = !inner.iter().any(|at| may_overflow(&at.index, shape));
            if plain && needed_at.is_none() {
                return self.uses[source.position()].extend(inner);
            }
        }
        let free = match node.op {
            Op::Iota(_) | Op::Sizes(_) => true,
            _ if (self.analysis.is_mask[value.position()]
                || self.analysis.is_cheap[value.position()])
                && uses.iter().all(roomy) =>
            {
                true
            }
            // Along the last axis, its test would differ from lane to lane.
            Op::Pad { axis, .. } => axis + 1 < node.ty.rank() && uses.iter().all(roomy),
            _ => self.analysis.is_trivial[value.position()],
        };
        if free && plain && needed_at.is_none() {
            return uses.into_iter().for_each(|at| self.expand(value, at));
        }
        let stands_alone = match &self.analysis.operators[value.position()] {
            Some(operator) => !operator.has_epilogue(),
            None => matches!(
                node.op,
                Op::Scan(_) | Op::Scatter(_) | Op::UpdateSlice(_) | Op::Extension(..)
            ),
        };
        let too_late = |at: &Use| {
            needed_at.is_some_and(|step| step <= self.drafts[at.site.kernel].root.position())
        };
        let joined = match uses.first() {
            _ if stands_alone => Err("it needs a kernel of its own"),
            _ if !plain => Err("the index at which it is read has grown too long"),
            None => Err("it is needed only as a whole tensor"),
            Some(at) if !roomy(at) => Err("its reader's kernel is full"),
            Some(at) if too_late(at) => Err("it is needed whole before its reader runs"),
            Some(_) => (self.compute_in_place(value, &uses)).or_else(|reason| {
                self.compute_in_stage(value, &uses).map_err(|other| other.unwrap_or(reason))
            }),
        };
        if let Err(reason) = joined {
            tracing::debug!("{value} ({}) is not fused: {reason}", node.origin);
            self.compute_in_kernel(value);
            self.load(value, &uses);
        }
    }

    /// Whether `value` must also be stored for other kernels, given its uses.
    fn escapes(&self, value: Value, uses: &[Use]) -> bool {
        self.needed_at[value.position()].is_some()
            || uses.iter().any(|at| at.site.kernel != uses[0].site.kernel)
    }

    fn compute_in_place(&mut self, value: Value, uses: &[Use]) -> Result<(), Refusal> {
        let (first, later) = (&uses[0], &uses[1..]);
        let escapes = self.escapes(value, uses);
        let kept = escapes || !later.is_empty();
        if first.repeats || later.iter().any(|at| at.site == first.site) {
            return Err("its elements would be computed more than once");
        } else if kept && !first.covers {
            return Err("its first reader needs only a part, and others need it too");
        }
        let follows = self.drafts[first.site.kernel].can_be_epilogue(first)
            && (!self.analysis.has_epilogue(value)
                || digits(&flatten(&first.index, self.graph.shape(value))).is_some());
        if self.analysis.ends_epilogue[value.position()] && !follows {
            return Err("it ends an epilogue, which its reader cannot be part of");
        }
        if kept {
            self.keep_rows(value, first.site.kernel, &first.index, later)?;
            self.keep(value, first.clone(), later, escapes);
        } else {
            self.expand(value, first.clone());
        }
        Ok(())
    }

    /// Fails with `None` if an earlier stage is out of the question.
    fn compute_in_stage(&mut self, value: Value, uses: &[Use]) -> Result<(), Option<Refusal>> {
        let (kernel, draft) = (uses[0].site.kernel, &self.drafts[uses[0].site.kernel]);
        let worthwhile = self.analysis.work[value.position()] * 8.0 >= draft.work;
        let in_epilogue = draft.awaits_operator || self.analysis.ends_epilogue[value.position()];
        if !draft.takes_stages() || in_epilogue || !worthwhile {
            return Err(None);
        }
        // Axes that every reader indexes alike by whole rows are shared. The others get new loops.
        let inside: Vec<&Use> = uses.iter().filter(|at| at.site.kernel == kernel).collect();
        if draft.work > SERIAL_WORK
            && inside.iter().any(|at| draft.gathers_slices(at, self.graph.shape(value)))
        {
            return Err(Some("whole slices of it are gathered, and a stage would hold one column"));
        }
        let (mut indices, mut index) = (Vec::new(), Vec::new());
        for (axis, size) in self.graph.shape(value).iter().enumerate() {
            let at = &inside[0].index[axis];
            let shared = digits(at).filter(|(digits, count, base)| {
                let rows = &self.drafts[kernel].rows;
                let unused =
                    digits.iter().all(|(own, _)| rows.contains(own) && !indices.contains(own));
                unused
                    && count == size
                    && *base == 0
                    && inside.iter().all(|other| other.index[axis] == *at)
            });
            if let Some((digits, ..)) = shared {
                indices.extend(digits.into_iter().rev().map(|(own, _)| own));
                index.push(at.clone());
            } else {
                let fresh = self.drafts[kernel].fresh(size);
                index.push(Dim::from(&fresh));
                indices.push(fresh);
            }
        }
        self.keep_rows(value, kernel, &index, uses)?;
        let at = self.open_stage(kernel, indices, index, self.graph.dtype(value));
        self.keep(value, at, uses, self.escapes(value, uses));
        Ok(())
    }

    /// Leaves `kernel` only the rows that let it keep `value`, defined at `index`, for `uses`.
    fn keep_rows(
        &mut self,
        value: Value,
        kernel: usize,
        index: &[Dim],
        uses: &[Use],
    ) -> Result<(), Refusal> {
        let inside = uses.iter().filter(|at| at.site.kernel == kernel).map(|at| &at.index[..]);
        let rows = self.drafts[kernel].rows_with(self.graph.shape(value), index, inside);
        self.drafts[kernel].rows =
            rows.ok_or("the rows would be too few, or too long for the cache")?;
        Ok(())
    }

    /// Computes `value` for `at`, and stores it for `readers`.
    fn keep(&mut self, value: Value, at: Use, readers: &[Use], escapes: bool) {
        let (site, ty) = (at.site, &self.graph[value].ty);
        let inner = self.hole(site, ty.dtype);
        let local = (!escapes).then(|| self.drafts[site.kernel].local(ty, &at, readers).at(0));
        let place = |fuser: &mut Self, at: &Use| {
            let usage = if at.site.kernel == site.kernel { Usage::Output } else { Usage::Input };
            local
                .clone()
                .unwrap_or_else(|| fuser.subscript(at.site.kernel, value, usage, &at.index))
        };
        let to = place(self, &at);
        self.fill(&at, Expr::Store(to, inner));
        for reader in readers {
            let from = place(self, reader);
            self.fill(reader, Expr::Load(from));
        }
        self.expand(value, Use { hole: inner, ..at });
    }

    /// Adds a stage that runs before the kernel's others, and gives its open root.
    fn open_stage(
        &mut self,
        kernel: usize,
        indices: Vec<Index>,
        index: Vec<Dim>,
        dtype: DType,
    ) -> Use {
        let site = Site { kernel, stage: self.drafts[kernel].stages.len() };
        self.drafts[kernel].stages.push(StageBuilder { indices, ..StageBuilder::default() });
        Use {
            site,
            hole: self.hole(site, dtype),
            index,
            covers: true,
            repeats: false,
            nested: false,
        }
    }

    /// Starts a kernel whose loops run over `shape`.
    fn open_kernel(&mut self, root: Value, shape: &[Dim]) -> Use {
        // A copy's kernel is the one that computes its operand.
        let node = &self.graph[root];
        let worker = node.op.extension::<Materialize>().map_or(root, |_| node.operands[0]);
        let work = self.analysis.own_work(self.graph, worker).max(estimate(&Dim::product(shape)));
        let mut draft = Draft::new(root, work);
        let indices: Vec<_> = shape.iter().map(|size| draft.fresh(size)).collect();
        draft.rows = indices.iter().filter(|index| index.extent != 1).cloned().collect();
        self.drafts.push(draft);
        let index = indices.iter().map(Dim::from).collect();
        self.open_stage(self.drafts.len() - 1, indices, index, self.graph.dtype(root))
    }
}
