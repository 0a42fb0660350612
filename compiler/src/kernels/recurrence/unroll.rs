//! A body's nodes as scalar expressions. Every rule gives `None` for what does not fit the kernel.

use rustc_hash::FxHashMap;
use tensorkiln_ir::graph::{Binary, Guard, Recurrence, Reduction, Unary, evaluate};
use tensorkiln_ir::{Array, DType, Dim, Graph, Index, Node, Op, Scalar, TensorType, Value};

use super::program::{Exprs, Id, Kind, State};
use crate::stage::index::unflatten;

/// The most elements of one value, multiplications of one product, and scalar operations of all.
const MAX_ELEMENTS: usize = 512;
const MAX_TERMS: usize = 512;
const MAX_WORK: usize = 1 << 17;

/// How a type is unrolled.
#[derive(Clone, PartialEq)]
pub struct Layout {
    /// The axis whose size is a multiple of the lanes. Each lane has a run of it.
    pub lane_axis: Option<usize>,
    /// What one lane has.
    pub shape: Vec<usize>,
}

impl Layout {
    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }
}

#[derive(Clone)]
pub struct Elements {
    pub layout: Layout,
    pub ids: Vec<Id>,
    /// Whether the value is the sum of these over the lanes, as a shared operand's gradient is.
    pub is_summed: bool,
}

impl Elements {
    pub fn varies(&self) -> bool {
        self.is_summed || self.layout.lane_axis.is_some()
    }
}

/// What stands for a value.
#[derive(Clone)]
pub struct Held {
    /// `None` if it is too large, and can only be gathered from.
    pub elements: Option<Elements>,
    /// The kernel's operand that has it, and the start of its index there.
    pub stored: Option<(usize, Vec<Dim>)>,
}

impl From<Elements> for Held {
    fn from(elements: Elements) -> Self {
        Self { elements: Some(elements), stored: None }
    }
}

pub struct Unrolled {
    pub exprs: Exprs,
    pub states: Vec<State>,
    /// The position, the type and one step's part of each result that is wanted.
    pub results: Vec<(usize, TensorType, Elements)>,
    /// Constants that follow the operands.
    pub tables: Vec<Array>,
    pub lane: Index,
    pub step: Index,
    /// How many nodes a step runs.
    pub nodes: usize,
}

pub(super) struct Unroller<'a> {
    pub done: Unrolled,
    operands: usize,
    /// What is checked before the kernel runs.
    guards: &'a [Guard],
    /// Whether a sum over the lanes may be taken after the steps.
    defers_sums: bool,
    /// Whether this is a side of a branch, which runs even if it is not taken.
    pub speculates: bool,
    /// The checked position of each given one along an axis of some size.
    pub positions: FxHashMap<(Id, Dim), Id>,
    work: usize,
}

/// One step of a recurrence, with `lanes` rolled up.
pub fn unroll(
    body: &Graph,
    recurrence: &Recurrence,
    wanted: &[bool],
    lanes: &Dim,
    guards: &[Guard],
    strict: bool,
) -> Option<Unrolled> {
    let (lane, step) =
        (Index { id: 0, extent: lanes.clone() }, Index { id: 1, extent: recurrence.steps.clone() });
    let (exprs, states, results, tables) = Default::default();
    let done = Unrolled { exprs, states, results, tables, lane, step, nodes: 0 };
    let (operands, positions) = (body.inputs.len(), FxHashMap::default());
    let mut it = Unroller {
        done,
        operands,
        guards,
        defers_sums: !strict,
        speculates: false,
        positions,
        work: 0,
    };
    let (mut inputs, carried) = (Vec::new(), recurrence.carried);
    for (position, port) in body.inputs.iter().enumerate() {
        let is_scanned = (carried..carried + recurrence.scanned).contains(&position);
        let start = Vec::from_iter(is_scanned.then(|| Dim::from(&it.done.step)));
        let held = it.stored(position, start, &body[port.value].ty);
        inputs.push(if position < carried { it.state(held.elements?).into() } else { held });
    }
    let totals = running_totals(body, &wanted[body.outputs.len()..]);
    let outputs = it.graph(body, &inputs, &totals)?;
    let mut yielded = Vec::new();
    let mut states = it.done.states.iter_mut();
    for (current, next) in inputs[..carried].iter().zip(&outputs) {
        let current = current.elements.clone()?;
        for (&id, state) in next.ids.iter().zip(&mut states) {
            state.next = id;
            if next.is_summed {
                let zero = Scalar::from_i64(it.done.exprs.all[id].dtype, 0);
                (state.initial, state.varies) = (it.done.exprs.literal(zero), true);
            }
        }
        yielded.push(Elements { is_summed: next.is_summed, ..current });
    }
    let is_total = |at: usize| at < carried && totals.contains(&body.outputs[at].value);
    if outputs.iter().enumerate().any(|(at, output)| output.is_summed && !is_total(at)) {
        return None;
    }
    let all = [&yielded[..], &outputs[carried..], &yielded].concat();
    let results =
        recurrence.results(body).into_iter().zip(all).enumerate().filter(|(at, _)| wanted[*at]);
    it.done.results = results.map(|(at, (ty, elements))| (at, ty, elements)).collect();
    Some(it.done)
}

/// The additions that only add to a state that nothing else reads, and has no wanted `history`.
fn running_totals(body: &Graph, history: &[bool]) -> Vec<Value> {
    let mut readers = vec![0; body.nodes().len()];
    let operands = body.nodes().iter().flat_map(|node| &node.operands);
    operands
        .chain(body.outputs.iter().map(|port| &port.value))
        .for_each(|x| readers[x.position()] += 1);
    let states = body.inputs.iter().zip(&body.outputs).zip(history).filter(|(_, stored)| !**stored);
    let pairs = states.map(|((input, output), _)| (input.value, output.value));
    let adds = |&(input, output): &(Value, Value)| {
        let is_sum =
            body[output].op == Op::Binary(Binary::Add) && body[output].operands[0] == input;
        is_sum && readers[input.position()] == 1 && readers[output.position()] == 1
    };
    pairs.filter(adds).map(|(_, output)| output).collect()
}

impl Unroller<'_> {
    /// How `shape` is unrolled. The lanes must be told from its other axes by their size alone.
    pub fn layout(&self, shape: &[Dim]) -> Option<Layout> {
        let (mut layout, lanes) =
            (Layout { lane_axis: None, shape: Vec::new() }, &self.done.lane.extent);
        for (axis, size) in shape.iter().enumerate() {
            let run = size.exact_div(lanes).filter(|run| *lanes != 1 && *run != 0);
            if run.is_some() && layout.lane_axis.replace(axis).is_some() {
                return None;
            }
            layout.shape.push(run.as_ref().unwrap_or(size).as_usize()?);
        }
        let count =
            layout.shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size.max(1)))?;
        (count <= MAX_ELEMENTS).then_some(layout)
    }

    /// The index, in the whole value, of element `at` of this lane.
    pub fn index(&self, layout: &Layout, at: usize) -> Vec<Dim> {
        let mut index =
            unflatten(&at.into(), &Vec::from_iter(layout.shape.iter().map(|&it| it.into())));
        if let Some(axis) = layout.lane_axis {
            index[axis] = Dim::from(&self.done.lane) * layout.shape[axis] + &index[axis];
        }
        index
    }

    pub fn spend(&mut self, work: usize) -> Option<()> {
        self.work += work;
        (self.work <= MAX_WORK).then_some(())
    }

    fn elements(
        &mut self,
        layout: Layout,
        mut each: impl FnMut(&mut Self, usize) -> Id,
    ) -> Elements {
        Elements {
            ids: (0..layout.count()).map(|at| each(self, at)).collect(),
            layout,
            is_summed: false,
        }
    }

    fn stored(&mut self, operand: usize, start: Vec<Dim>, ty: &TensorType) -> Held {
        let elements = self.layout(&ty.shape).map(|layout| {
            self.elements(layout.clone(), |it, at| {
                let index = [start.clone(), it.index(&layout, at)].concat();
                it.done.exprs.push(Kind::Load(operand, index), &[], ty.dtype)
            })
        });
        Held { elements, stored: Some((operand, start)) }
    }

    fn state(&mut self, initial: Elements) -> Elements {
        self.elements(initial.layout.clone(), |it, at| {
            let (Unrolled { exprs, states, .. }, first) = (&mut it.done, initial.ids[at]);
            let current = exprs.push(Kind::State(states.len()), &[], exprs.all[first].dtype);
            states.push(State { current, initial: first, next: current, varies: initial.varies() });
            current
        })
    }

    /// The outputs of `graph`. Its nodes `totals` may add sums over the lanes to the state.
    fn graph(&mut self, graph: &Graph, inputs: &[Held], totals: &[Value]) -> Option<Vec<Elements>> {
        let is_checked =
            |guard: &Guard| self.guards.iter().any(|it| it.condition == guard.condition);
        graph.guards.iter().all(is_checked).then_some(())?;
        let mut held: Vec<Vec<Held>> = Vec::new();
        for (value, node) in graph.values().zip(graph.nodes()) {
            self.spend(1)?;
            self.done.nodes += usize::from(!node.operands.is_empty());
            let operands = || node.operands.iter().map(|x| held[x.position()][0].clone());
            held.push(match &node.op {
                Op::Input(position, _) => vec![inputs[*position].clone()],
                Op::Result(position) => vec![held[node.operands[0].position()][*position].clone()],
                Op::Constant(array) => vec![self.constant(array)],
                op if op.has_results() => self
                    .control(op, &operands().collect::<Vec<_>>())?
                    .into_iter()
                    .map(Held::from)
                    .collect(),
                _ => {
                    let mut operands: Vec<Held> = operands().collect();
                    if totals.contains(&value) && operands[1].elements.as_ref()?.is_summed {
                        operands[0].elements.as_mut()?.is_summed = true;
                    }
                    vec![self.node(graph, node, &operands)?.into()]
                }
            });
        }
        graph.outputs.iter().map(|port| held[port.value.position()][0].elements.clone()).collect()
    }

    fn constant(&mut self, array: &Array) -> Held {
        let operand = self.operands + self.done.tables.len();
        let mut held = Held { elements: None, stored: None };
        if array.len() > 1 {
            self.done.tables.push(array.clone());
            held = self.stored(operand, Vec::new(), &array.ty());
        }
        if let Some(layout) = self.layout(&array.ty().shape).filter(|it| it.lane_axis.is_none()) {
            held.elements =
                Some(self.elements(layout, |it, at| it.done.exprs.literal(array.get(at))));
        }
        held
    }

    /// Both sides of a branch, or every step of a short recurrence.
    fn control(&mut self, op: &Op, operands: &[Held]) -> Option<Vec<Elements>> {
        let types = op.results()?;
        let layouts: Vec<Layout> =
            types.iter().map(|ty| self.layout(&ty.shape)).collect::<Option<_>>()?;
        match op {
            Op::If { bodies, .. } => {
                let before = std::mem::replace(&mut self.speculates, true);
                let [a, b] = bodies.each_ref().map(|body| self.graph(body, &operands[1..], &[]));
                self.speculates = before;
                let (condition, mut results) = (operands[0].elements.as_ref()?.ids[0], Vec::new());
                for ((a, b), ty) in a?.into_iter().zip(b?).zip(types) {
                    let which = Elements {
                        ids: vec![condition; a.ids.len()],
                        is_summed: false,
                        ..a.clone()
                    };
                    results.push(self.elementwise(&Op::Select, &[&which, &a, &b], ty.dtype)?);
                }
                Some(results)
            }
            Op::Recur(body, recurrence) => self.steps(body, recurrence, operands, layouts),
            _ => None,
        }
    }

    fn steps(
        &mut self,
        body: &Graph,
        recurrence: &Recurrence,
        operands: &[Held],
        layouts: Vec<Layout>,
    ) -> Option<Vec<Elements>> {
        let (initial, scanned, fixed) = recurrence.split(operands);
        let plain = |held: &Held| held.elements.clone().filter(|it| !it.is_summed);
        let mut state: Vec<Elements> = initial.iter().map(plain).collect::<Option<_>>()?;
        let scanned: Vec<Elements> = scanned.iter().map(plain).collect::<Option<_>>()?;
        let stacks = &layouts[recurrence.carried..];
        let mut along_steps = scanned.iter().map(|it| &it.layout).chain(stacks);
        along_steps.all(|layout| layout.lane_axis != Some(0)).then_some(())?;
        let (steps, mut passes) = (recurrence.steps.as_usize()?, Vec::new());
        for pass in 0..steps {
            self.spend(1)?;
            let step = if recurrence.reverse { steps - 1 - pass } else { pass };
            let elements = scanned.iter().map(|Elements { layout, ids, .. }| {
                let lane_axis = layout.lane_axis.map(|axis| axis - 1);
                let layout = Layout { lane_axis, shape: layout.shape[1..].to_vec() };
                let ids = ids[step * layout.count()..][..layout.count()].to_vec();
                Elements { layout, ids, is_summed: false }
            });
            let varying = state.iter().cloned().chain(elements).map(Held::from);
            let mut next = self.graph(body, &Vec::from_iter(varying.chain(fixed.to_vec())), &[])?;
            next.iter().all(|it| !it.is_summed).then_some(())?;
            let stacked = next.split_off(recurrence.carried);
            passes.push([stacked, std::mem::replace(&mut state, next)].concat());
        }
        if recurrence.reverse {
            passes.reverse();
        }
        state.extend(stacks.iter().enumerate().map(|(at, layout)| {
            let ids = passes.iter().flat_map(|pass| &pass[at].ids).copied().collect();
            Elements { layout: layout.clone(), ids, is_summed: false }
        }));
        Some(state)
    }

    fn node(&mut self, graph: &Graph, node: &Node, operands: &[Held]) -> Option<Elements> {
        let (layout, dtype) = (self.layout(&node.ty.shape)?, node.ty.dtype);
        self.spend(layout.count())?;
        if let Op::Gather | Op::Scatter(_) = node.op {
            return self.indexed(graph, node, operands, layout);
        }
        let operands: Vec<&Elements> =
            operands.iter().map(|it| it.elements.as_ref()).collect::<Option<_>>()?;
        match &node.op {
            Op::Iota(_) => {
                Some(self.elements(layout.clone(), |it, at| it.number(&it.index(&layout, at)[0])))
            }
            Op::Sizes(sizes) if layout.lane_axis.is_none() => {
                Some(self.elements(layout, |it, at| it.number(&sizes[at])))
            }
            op if op.is_elementwise() => self.elementwise(op, &operands, dtype),
            Op::Reduce(reduction, axes) => {
                self.reduce(*reduction, axes, operands[0], layout, dtype)
            }
            Op::Scan(reduction) => {
                let (x, last) = (operands[0], layout.shape.len() - 1);
                let mut ids = Vec::new();
                for row in x.ids.chunks(layout.shape[last].max(1)) {
                    let mut total = self.done.exprs.literal(reduction.identity(dtype));
                    for &id in row {
                        total = self.done.exprs.binary(reduction.binary(), total, id);
                        ids.push(total);
                    }
                }
                (layout.lane_axis != Some(last) && !x.is_summed).then_some(Elements {
                    ids,
                    layout,
                    is_summed: false,
                })
            }
            Op::MatMul { .. } => self.matmul(operands[0], operands[1], layout, dtype),
            op => self.moved(op, &operands, layout),
        }
    }

    pub fn number(&mut self, dim: &Dim) -> Id {
        match dim.as_const() {
            Some(number) => self.done.exprs.literal(Scalar::from_i64(DType::I64, number)),
            None => self.done.exprs.push(Kind::Index(dim.clone()), &[], DType::I64),
        }
    }

    /// Whether a function that is linear in `terms` together has a summed result. `None` if it would
    /// add a sum over the lanes to something else.
    fn adds_sums(&self, terms: &[&Elements]) -> Option<bool> {
        let is_zero =
            |&id: &Id| self.done.exprs.as_literal(id).is_some_and(|it| it.to_f64() == 0.0);
        let any = terms.iter().any(|it| it.is_summed);
        (!any || terms.iter().all(|it| it.is_summed || it.ids.iter().all(is_zero))).then_some(any)
    }

    fn elementwise(&mut self, op: &Op, operands: &[&Elements], dtype: DType) -> Option<Elements> {
        let summed = operands.iter().filter(|it| it.is_summed).count();
        let is_linear = match op {
            Op::Binary(Binary::Add | Binary::Sub) | Op::Unary(Unary::Neg) => {
                self.adds_sums(operands)?
            }
            Op::Select => self.adds_sums(&operands[1..])?,
            Op::Binary(Binary::Mul) => summed == 1,
            Op::Binary(Binary::Div) => !operands[1].is_summed,
            _ => false,
        };
        let elements = self.elements(operands[0].layout.clone(), |it, at| {
            it.done.exprs.apply(op, &Vec::from_iter(operands.iter().map(|x| x.ids[at])), dtype)
        });
        (summed == 0 || is_linear).then_some(Elements { is_summed: summed > 0, ..elements })
    }

    fn reduce(
        &mut self,
        reduction: Reduction,
        axes: &[usize],
        x: &Elements,
        layout: Layout,
        dtype: DType,
    ) -> Option<Elements> {
        let is_summed = x.is_summed || x.layout.lane_axis.is_some_and(|axis| axes.contains(&axis));
        (!is_summed || self.defers_sums && reduction == Reduction::Sum && dtype.is_float())
            .then_some(())?;
        let kept = (0..x.layout.shape.len()).filter(|axis| !axes.contains(axis));
        let order: Vec<usize> = kept.chain(axes.iter().copied()).collect();
        let shape: Vec<usize> = order.iter().map(|&axis| x.layout.shape[axis]).collect();
        let length: usize = shape[layout.shape.len()..].iter().product();
        let rows = rearranged(&Op::Permute(order), &[x], &shape)?;
        self.spend(rows.len())?;
        let elements = self.elements(layout, |it, at| {
            let (exprs, row) = (&mut it.done.exprs, &rows[at * length..][..length]);
            // Only a sum is changed by its identity, which makes -0 positive.
            let starts = usize::from(reduction != Reduction::Sum && length > 0);
            let first = if starts == 1 { row[0] } else { exprs.literal(reduction.identity(dtype)) };
            row[starts..]
                .iter()
                .fold(first, |total, &id| exprs.binary(reduction.binary(), total, id))
        });
        Some(Elements { is_summed, ..elements })
    }

    fn matmul(
        &mut self,
        a: &Elements,
        b: &Elements,
        layout: Layout,
        dtype: DType,
    ) -> Option<Elements> {
        let last = layout.shape.len() - 1;
        let (rows, depth, columns) =
            (layout.shape[last - 1], a.layout.shape[last], layout.shape[last]);
        let sums_lanes = a.layout.lane_axis == Some(last);
        let fits = match (a.is_summed, b.is_summed) {
            (false, false) => !sums_lanes || self.defers_sums && dtype.is_float(),
            _ => a.varies() != b.varies(),
        };
        (fits && layout.count() * depth <= MAX_TERMS).then_some(())?;
        self.spend(layout.count() * depth)?;
        let elements = self.elements(layout, |it, at| {
            let (exprs, row, column) = (&mut it.done.exprs, at / columns, at % columns);
            let zero = exprs.literal(Scalar::from_i64(dtype, 0));
            (0..depth).fold(zero, |sum, k| {
                let factors =
                    [a.ids[row * depth + k], b.ids[(row / rows * depth + k) * columns + column]];
                let [x, y] = factors.map(|id| exprs.apply(&Op::Cast(dtype), &[id], dtype));
                exprs.term(x, y, sum)
            })
        });
        Some(Elements { is_summed: sums_lanes || a.is_summed || b.is_summed, ..elements })
    }

    /// An operation that only moves elements, and none from one lane to another.
    fn moved(&mut self, op: &Op, operands: &[&Elements], layout: Layout) -> Option<Elements> {
        let (source, is_summed) = (&operands.first()?.layout, self.adds_sums(operands)?);
        let run = |it: &Layout| it.lane_axis.map(|axis| (axis, it.shape[axis]));
        let before =
            |it: &Layout| it.lane_axis.map(|axis| it.shape[..axis].iter().product::<usize>());
        let shape = || layout.shape.iter().map(|&size| size.into()).collect();
        let (op, keeps_lanes) = match op {
            Op::Reshape(_) => (Op::Reshape(shape()), before(source) == before(&layout)),
            Op::Permute(_) => (op.clone(), true),
            Op::Broadcast(_) => {
                let starts_lanes = |axis: usize| !operands[0].varies() && source.shape[axis] == 1;
                let fits =
                    run(source) == run(&layout) || layout.lane_axis.is_some_and(starts_lanes);
                (Op::Broadcast(shape()), fits)
            }
            Op::Slice { axis, .. } | Op::Pad { axis, .. } | Op::Concat(axis) => {
                let parts = if let Op::Concat(_) = op { operands } else { &operands[..1] };
                let fits = parts.iter().all(|part| run(&part.layout) == run(&layout));
                (op.clone(), fits && layout.lane_axis != Some(*axis))
            }
            Op::UpdateSlice(_) => (op.clone(), run(&operands[1].layout) == run(&layout)),
            _ => return None,
        };
        let ids = keeps_lanes.then(|| rearranged(&op, operands, &layout.shape))??;
        Some(Elements { layout, ids, is_summed })
    }
}

/// The elements that `op` gives, found by running it on their ids.
fn rearranged(op: &Op, operands: &[&Elements], shape: &[usize]) -> Option<Vec<Id>> {
    let array = |x: &&Elements| {
        Array::from_vec(x.ids.iter().map(|id| id.as_u32()).collect(), &x.layout.shape).ok()
    };
    let arrays: Vec<Array> = operands.iter().map(array).collect::<Option<_>>()?;
    let ty = TensorType::new(DType::U32, shape.iter().copied());
    let moved = evaluate(op, &Vec::from_iter(&arrays), &ty).ok()?;
    Some(moved.iter().map(|id| Id::from_u32(id.bits() as u32)).collect())
}
