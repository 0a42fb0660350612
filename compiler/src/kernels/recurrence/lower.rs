//! The kernel of a [`Program`].
//!
//! ```text
//! parallel for vector of lanes:
//!     state = the initial one
//!     for step in steps:
//!         load the elements, compute, store what is stacked
//!     store the state
//! ```

use std::sync::Arc;

use cranelift_entity::SecondaryMap;
use rustc_hash::FxHashMap;
use tensorkiln_ir::graph::Binary;
use tensorkiln_ir::kernel::{CompareOp, Inst, Type, Var};
use tensorkiln_ir::{Dim, Index, Target};

use super::program::{Id, Kind as ExprKind, Program};
use crate::emit::convert::literal;
use crate::emit::{ControlFlow, KernelEmitter, Range, Vector};
use crate::fused::{Kind, Operands, Operator, Parts, WithEpilogue};
use crate::stage::{FaultId, Storage, Subscript};
use crate::vectorize::cost::Work;
use crate::vectorize::{LoopVersion, checked, checked_in_lanes};

/// A step of up to this many instructions waits for its own results, unless it has more lanes.
const SHORT_STEP: usize = 160;

/// A scalar instruction takes as long as one on this many lanes.
const SCALAR_COST: usize = 8;

#[derive(Debug, PartialEq, Eq, Hash)]
struct RecurrenceKernel {
    program: Program,
    /// What each load reads, and the fault of each position.
    loads: Vec<(Id, Subscript)>,
    faults: Vec<(Id, FaultId)>,
    /// Where each output goes, if anything reads it.
    results: Vec<Option<Storage>>,
}

impl Operator for Program {
    fn has_epilogue(&self) -> bool {
        false
    }

    fn kernel(&self, operands: &mut dyn Operands, _: &[Index]) -> WithEpilogue {
        let (mut loads, mut faults) = (Vec::new(), Vec::new());
        for (id, expr) in &self.exprs {
            match &expr.kind {
                ExprKind::Load(at, index) => {
                    loads.push((id, operands.in_place(*at, index, &|_| true)))
                }
                ExprKind::Position(_, origin) => faults.push((id, operands.index_fault(origin))),
                _ => {}
            }
        }
        let results = (0..self.outputs.len()).map(|at| operands.result(at)).collect();
        let kind = RecurrenceKernel { program: self.clone(), loads, faults, results };
        Box::new(|_| Arc::new(kind))
    }
}

/// The emission of one vector's work.
struct Evaluation<'a> {
    kernel: &'a RecurrenceKernel,
    loads: FxHashMap<Id, &'a Subscript>,
    version: LoopVersion,
    values: SecondaryMap<Id, Option<Var>>,
}

impl Evaluation<'_> {
    fn value(&mut self, e: &mut KernelEmitter, id: Id) -> Var {
        let exprs = &self.kernel.program.exprs;
        let expr = &exprs[id];
        let operands: Vec<Var> = expr.operands.iter().filter_map(|&it| self.values[it]).collect();
        match &expr.kind {
            ExprKind::Literal(scalar) => literal(&mut e.b, *scalar, 1),
            ExprKind::Index(dim) => self.version.index_value(e, dim),
            ExprKind::State(_) => self.values[id].expect("the state is set first"),
            ExprKind::Load(..) => self.version.load(e, self.loads[&id], true),
            ExprKind::Position(variable, _) => self.position(e, id, variable, operands[0]),
            ExprKind::Apply(op) => {
                e.apply(op, exprs[expr.operands[operands.len() - 1]].dtype, &operands)
            }
            ExprKind::Term if e.target.cpu.isa.has_fma() => {
                let [a, b, sum] = e.widen([operands[0], operands[1], operands[2]]);
                e.b.pure(Inst::Fma(a, b, sum), e.b.ty(a))
            }
            ExprKind::Term => {
                let product = e.binary(Binary::Mul, expr.dtype, operands[0], operands[1]);
                e.binary(Binary::Add, expr.dtype, operands[2], product)
            }
        }
    }

    fn position(&mut self, e: &mut KernelEmitter, id: Id, variable: &Index, given: Var) -> Var {
        let faults = &self.kernel.faults;
        let fault = faults[faults.partition_point(|it| it.0 < id)].1;
        if let Some(vector) = self.version.vector.as_ref().filter(|_| e.b.ty(given).lanes > 1) {
            let positions = checked_in_lanes(e, vector, variable, given, fault);
            self.version.gathered.push((variable.clone(), positions));
            return positions;
        }
        let position = checked(e, variable, given, fault);
        e.sizes.bind(variable, position);
        position
    }

    /// `values` of the states, with the lanes that each state has.
    fn state(&self, e: &mut KernelEmitter, values: Vec<Var>) -> Vec<Var> {
        let lanes = self
            .kernel
            .program
            .states
            .iter()
            .map(|it| if it.varies { self.version.lanes() } else { 1 });
        values.into_iter().zip(lanes).map(|(value, lanes)| e.b.splat(value, lanes)).collect()
    }

    fn set_state(&mut self, state: Vec<Var>) {
        for (it, value) in self.kernel.program.states.iter().zip(state) {
            self.values[it.current] = Some(value);
        }
    }

    /// For each value, where it is stored: at each step, or else after the last.
    fn stores(&self, is_stacked: bool) -> SecondaryMap<Id, Vec<Subscript>> {
        let (program, mut stores) = (&self.kernel.program, SecondaryMap::<Id, Vec<_>>::new());
        for (output, storage) in program.outputs.iter().zip(&self.kernel.results) {
            for (at, &id) in output.elements.iter().enumerate() {
                let storage = storage.filter(|_| output.is_stacked == is_stacked);
                stores[id].extend(storage.map(|storage| storage.at(program.offset(output, at))));
            }
        }
        stores
    }

    fn run(mut self, e: &mut KernelEmitter) {
        let Program { exprs, states, step, reverse, .. } = &self.kernel.program;
        let initial = states.iter().map(|it| self.value(e, it.initial)).collect();
        let (initial, stacked) = (self.state(e, initial), self.stores(true));
        let (pass, steps) = (e.fresh(&step.extent), e.dim(&step.extent));
        // A load that no step changes moves out of the loop, and its tensor may be as empty.
        let is_empty = e.b.compare_to(CompareOp::Lt, steps, 1);
        let last = e.branch(is_empty, |e, is_empty| {
            if is_empty {
                return initial.clone();
            }
            e.fold(&Range::whole(&pass), 1, initial.clone(), |e, state| {
                let at = e.dim(if *reverse {
                    &step.extent - Dim::from(&pass) - 1
                } else {
                    Dim::from(&pass)
                });
                e.sizes.bind(step, at);
                self.set_state(state);
                for id in exprs.keys() {
                    let value = self.value(e, id);
                    self.values[id] = Some(value);
                    stacked[id].iter().for_each(|to| self.version.store(e, to, value));
                }
                self.state(e, states.iter().filter_map(|it| self.values[it.next]).collect())
            })
        });
        self.version.gathered.clear();
        let stores = self.stores(false);
        for (state, value) in states.iter().zip(last) {
            stores[state.current].iter().for_each(|to| self.version.store(e, to, value));
        }
    }
}

impl RecurrenceKernel {
    /// The lanes of a vector: one register of the widest type, or more if a step is short.
    fn width(&self, target: &Target) -> usize {
        let Program { exprs, lane, .. } = &self.program;
        let is_wide = exprs.values().any(|expr| expr.dtype.size() == 8);
        let register = if is_wide { target.lanes / 2 } else { target.lanes };
        let registers = if self.program.size() <= SHORT_STEP { 4 } else { 2 };
        let needed = lane.extent.as_usize().map_or(usize::MAX, usize::next_power_of_two);
        (registers * register).min(needed).clamp(4, Type::MAX_LANES)
    }
}

impl Kind for RecurrenceKernel {
    fn name(&self) -> &'static str {
        "recurrence"
    }

    fn describe(&self) -> String {
        format!("  {}\n", tensorkiln_ir::graph::Compound::describe(&self.program))
    }

    fn parts(&self) -> Parts<'_> {
        let Program { exprs, lane, step, .. } = &self.program;
        let positions = exprs.values().filter_map(|expr| match &expr.kind {
            ExprKind::Position(variable, _) => Some(variable),
            _ => None,
        });
        let sizes = exprs.values().filter_map(|expr| match &expr.kind {
            ExprKind::Index(dim) => Some(dim),
            _ => None,
        });
        let operands = self.loads.iter().map(|(_, from)| from.clone()).collect();
        let indices = positions.chain([lane, step]).collect();
        Parts { operands, indices, sizes: sizes.collect(), ..Parts::default() }
    }

    fn cost(&self) -> Work {
        let Program { lane, step, outputs, .. } = &self.program;
        let moved = self.loads.len() + outputs.iter().map(|it| it.elements.len()).sum::<usize>();
        let (size, each) = (self.program.size(), if lane.extent == 1 { SCALAR_COST } else { 2 });
        Work::new(size, (size + moved) * each).times(&lane.extent * &step.extent)
    }

    fn lower(&self, e: &mut KernelEmitter) -> Dim {
        let (lane, width) = (&self.program.lane, self.width(&e.target));
        let block = e.fresh(lane.extent.ceil_div(width));
        e.tasks(std::slice::from_ref(&block), |e, _| {
            let own = Range::block(lane, &block, width);
            let first = e.dim(&own.start);
            e.sizes.bind(lane, first);
            let count = (own.length != width as i64).then(|| e.dim(&own.length));
            let vector = Vector { index: lane.clone(), width, count, aligned: true };
            let version = LoopVersion {
                vector: (lane.extent != 1).then_some(vector),
                ..LoopVersion::default()
            };
            let loads = self.loads.iter().map(|(id, from)| (*id, from)).collect();
            Evaluation { kernel: self, loads, version, values: SecondaryMap::new() }.run(e);
        })
    }
}
