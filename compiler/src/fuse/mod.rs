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
mod contraction;
mod draft;
mod expand;
pub mod expr;
pub mod index;
pub mod kernel;
mod masks;
mod normalize;
mod print;
mod row_block;

use tensorkiln_ir::graph::Tiled;
use tensorkiln_ir::{Cpu, DType, Dim, Graph, Index, Op, Scalar, Value};

use self::analysis::Analysis;
use self::draft::Draft;
use self::expr::{Element, Expr, Id};
use self::index::{complexity, estimate, flatten, may_overflow};
use self::kernel::{Kernel, Role};
use crate::weights::before_reshapes;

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
    hole: Id,
    index: Vec<Dim>,
    /// Every element is read.
    covers: bool,
    /// Some element may be read more than once.
    repeats: bool,
    /// The read is inside a reduction, a lookup or a choice.
    nested: bool,
}

struct Fuser<'a> {
    graph: &'a Graph,
    cpu: &'a Cpu,
    max_index_atoms: usize,
    analysis: Analysis,
    drafts: Vec<Draft>,
    uses: Vec<Vec<Use>>,
    /// For each value that must be in a buffer, the position of the first step that needs it so.
    needed_at: Vec<Option<usize>>,
}

/// The kernels that compute `graph`, in order. Values that are `precomputed` are only read.
pub fn fuse(graph: &Graph, cpu: &Cpu, precomputed: &[bool]) -> Vec<Kernel> {
    let kernels = fuse_within(graph, cpu, precomputed, MAX_INDEX_ATOMS);
    // Rewriting a kernel's loops can make an index overflow that did not when its views were chosen.
    match kernels.iter().any(|kernel| kernel.body.has_overflowed()) {
        true => fuse_within(graph, cpu, precomputed, 0),
        false => kernels,
    }
}

fn fuse_within(
    graph: &Graph,
    cpu: &Cpu,
    precomputed: &[bool],
    max_index_atoms: usize,
) -> Vec<Kernel> {
    let count = graph.nodes().len();
    let mut fuser = Fuser {
        graph,
        cpu,
        max_index_atoms,
        analysis: Analysis::of(graph, precomputed),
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
            Op::Input(..) | Op::Result(_) | Op::RandomKey { .. } => fuser.load(value, &uses),
            _ if precomputed[value.position()] => fuser.load(value, &uses),
            _ if uses.is_empty() && fuser.needed_at[value.position()].is_none() => {}
            _ => fuser.place(value, uses),
        }
    }
    let kernels = fuser.drafts.into_iter().rev().map(Draft::finish).collect();
    row_block::merge(graph, kernels)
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
        let at = &mut self.needed_at[before_reshapes(self.graph, value).position()];
        *at = Some(at.map_or(position, |earlier| earlier.min(position)));
    }

    fn need_buffers(&mut self, value: Value) {
        let node = &self.graph[value];
        for &operand in node.op.buffer_operands(&node.operands) {
            self.need(operand, value.position());
        }
    }

    fn set(&mut self, site: Site, hole: Id, expr: Expr) {
        self.drafts[site.kernel].stages[site.stage].exprs[hole].0 = expr;
    }

    fn push(&mut self, site: Site, expr: Expr, dtype: DType) -> Id {
        self.drafts[site.kernel].stages[site.stage].push(expr, dtype)
    }

    /// Joins the uses that read one element in one stage, and puts the first to run first.
    fn merge_equal(&mut self, mut uses: Vec<Use>) -> Vec<Use> {
        uses.sort_by(|a, b| b.site.cmp(&a.site).then_with(|| a.index.cmp(&b.index)));
        uses.dedup_by(|other, kept| {
            let equal = (other.site, &other.index) == (kept.site, &kept.index);
            if equal {
                self.set(other.site, other.hole, Expr::Same(kept.hole));
                kept.covers |= other.covers;
                kept.repeats |= other.repeats;
                kept.nested |= other.nested;
            }
            equal
        });
        uses
    }

    fn element(&mut self, kernel: usize, value: Value, role: Role, index: &[Dim]) -> Element {
        let memory = self.drafts[kernel].slot(value, role);
        Element { memory, offset: flatten(index, self.graph.shape(value)) }
    }

    /// Lets each use read `value` from where it is stored.
    fn load(&mut self, value: Value, uses: &[Use]) {
        for at in uses {
            let expr = match literal(self.graph, value) {
                Some(scalar) => Expr::Literal(scalar),
                None => Expr::Load(self.element(at.site.kernel, value, Role::Read, &at.index)),
            };
            self.set(at.site, at.hole, expr);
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
            _ if self.analysis.is_mask[value.position()] && uses.iter().all(roomy) => true,
            // Along the last axis, its test would differ from lane to lane.
            Op::Pad { axis, .. } => axis + 1 < node.ty.rank() && uses.iter().all(roomy),
            _ => self.analysis.is_trivial[value.position()],
        };
        if free && plain && needed_at.is_none() {
            return uses.into_iter().for_each(|at| self.expand(value, at));
        }
        let stands_alone = matches!(
            node.op,
            Op::Contiguous
                | Op::Scan(_)
                | Op::ArgSort { .. }
                | Op::Scatter(_)
                | Op::UpdateSlice(_)
                | Op::Tiled(Tiled::Records(_))
        );
        let in_time = |at: &Use| {
            needed_at.is_none_or(|step| self.drafts[at.site.kernel].root.position() < step)
        };
        let joins =
            !stands_alone && plain && uses.first().is_some_and(|at| roomy(at) && in_time(at));
        if !(joins && (self.compute_in_place(value, &uses) || self.compute_in_stage(value, &uses)))
        {
            self.compute_in_kernel(value);
            self.load(value, &uses);
        }
    }

    /// Whether `value` must also be stored for other kernels, given its uses.
    fn escapes(&self, value: Value, uses: &[Use]) -> bool {
        self.needed_at[value.position()].is_some()
            || uses.iter().any(|at| at.site.kernel != uses[0].site.kernel)
    }

    fn compute_in_place(&mut self, value: Value, uses: &[Use]) -> bool {
        let (first, later) = (&uses[0], &uses[1..]);
        let escapes = self.escapes(value, uses);
        let kept = escapes || !later.is_empty();
        if first.repeats || later.iter().any(|at| at.site == first.site) || (kept && !first.covers)
        {
            return false;
        }
        let draft = &self.drafts[first.site.kernel];
        if self.analysis.ends_epilogue[value.position()] && !draft.can_follow_contraction(first) {
            return false;
        }
        if self.analysis.is_contraction[value.position()]
            && !draft.can_follow(first, self.graph.shape(value))
        {
            return false;
        }
        if !kept {
            self.expand(value, first.clone());
            return true;
        }
        let Some(rows) = self.rows_with(value, first.site.kernel, &first.index, later) else {
            return false;
        };
        self.drafts[first.site.kernel].rows = rows;
        self.keep(value, first.clone(), later, escapes);
        true
    }

    fn compute_in_stage(&mut self, value: Value, uses: &[Use]) -> bool {
        let kernel = uses[0].site.kernel;
        let draft = &self.drafts[kernel];
        let worthwhile = self.analysis.work[value.position()] * 8.0 >= draft.work;
        if !draft.takes_stages()
            || draft.awaits_contraction
            || !worthwhile
            || self.analysis.ends_epilogue[value.position()]
        {
            return false;
        }
        // Axes that every reader indexes alike by whole rows are shared. The others get new loops.
        let inside: Vec<&Use> = uses.iter().filter(|at| at.site.kernel == kernel).collect();
        let (mut indices, mut index) = (Vec::new(), Vec::new());
        for (axis, size) in self.graph.shape(value).iter().enumerate() {
            let at = &inside[0].index[axis];
            let shared = index::digits(at).filter(|(digits, count, base)| {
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
        let Some(rows) = self.rows_with(value, kernel, &index, uses) else { return false };
        self.drafts[kernel].rows = rows;
        let at = self.open_stage(kernel, indices, index, self.graph.dtype(value));
        self.keep(value, at, uses, self.escapes(value, uses));
        true
    }

    /// The rows that `kernel` would be left with if it kept `value`, defined at `index`, for
    /// `uses`. `None` if those are too few, or too long to stay in cache.
    fn rows_with(
        &self,
        value: Value,
        kernel: usize,
        index: &[Dim],
        uses: &[Use],
    ) -> Option<Vec<Index>> {
        let inside = uses.iter().filter(|at| at.site.kernel == kernel).map(|at| &at.index[..]);
        self.drafts[kernel].rows_with(self.graph.shape(value), index, inside)
    }

    /// Computes `value` for `at`, and stores it for `readers`.
    fn keep(&mut self, value: Value, at: Use, readers: &[Use], escapes: bool) {
        let (site, ty) = (at.site, &self.graph[value].ty);
        let inner = self.drafts[site.kernel].stages[site.stage].open(ty.dtype);
        if escapes {
            let element = self.element(site.kernel, value, Role::Write, &at.index);
            self.set(site, at.hole, Expr::Keep(element, inner));
            for reader in readers {
                let role = if reader.site.kernel == site.kernel { Role::Write } else { Role::Read };
                let element = self.element(reader.site.kernel, value, role, &reader.index);
                self.set(reader.site, reader.hole, Expr::Load(element));
            }
        } else {
            let memory = self.drafts[site.kernel].local(ty, &at, readers);
            let element = Element { memory, offset: Dim::ZERO };
            readers.iter().for_each(|r| self.set(r.site, r.hole, Expr::Load(element.clone())));
            self.set(site, at.hole, Expr::Keep(element, inner));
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
        let stages = &mut self.drafts[kernel].stages;
        let mut stage = expr::Stage { indices, exprs: Vec::new() };
        let (site, hole) = (Site { kernel, stage: stages.len() }, stage.open(dtype));
        stages.push(stage);
        Use { site, hole, index, covers: true, repeats: false, nested: false }
    }

    /// Starts a kernel whose loops run over `shape`.
    fn open_kernel(&mut self, root: Value, shape: &[Dim]) -> Use {
        // A copy's kernel is the one that computes its operand.
        let node = &self.graph[root];
        let worker = if node.op == Op::Contiguous { node.operands[0] } else { root };
        let work = self.analysis.own_work(self.graph, worker).max(estimate(&Dim::product(shape)));
        let mut draft = Draft::new(root, work);
        let indices: Vec<_> = shape.iter().map(|size| draft.fresh(size)).collect();
        draft.rows = indices.iter().filter(|index| index.extent != 1).cloned().collect();
        // Slot 0 is always the root.
        draft.slot(root, Role::Write);
        self.drafts.push(draft);
        let index = indices.iter().map(Dim::from).collect();
        self.open_stage(self.drafts.len() - 1, indices, index, self.graph.dtype(root))
    }
}
