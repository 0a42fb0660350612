//! A kernel while nodes are still joining it.

use std::sync::Arc;

use cranelift_entity::{EntityRef, PrimaryMap};
use tensorkiln_ir::{Atom, Dim, Index, Origin, TensorType, Value};

use super::Use;
use super::normalize::{normalize_loops, normalize_stage};
use crate::fused::{FusedKernel, Kind, Usage, WithEpilogue};
use crate::kernels::loops::Loops;
use crate::stage::index::{digits, estimate, flatten};
use crate::stage::{DraftExpr, ExprId, FaultId, LocalId, Stage, StageBuilder, Storage, TensorId};

/// The most elements of a value that one row keeps in scratch: it should stay in level 2 cache.
const ROW_ELEMENTS: f64 = 65536.0;
const LONG_ROW_ELEMENTS: f64 = 4.0 * ROW_ELEMENTS;

/// Rows that are neighbours in memory run about this many at once, one in each lane.
const SIDE_BY_SIDE: f64 = 32.0;

/// A kernel of up to this many iterations may give up all of its parallel rows.
pub const SERIAL_WORK: f64 = 16384.0;

/// A value that one row keeps in scratch. Its layout waits until the rows are final.
struct Local {
    ty: TensorType,
    /// Its store, and then each load.
    accesses: Vec<Use>,
}

/// An operator's kind, which takes the only stage, if any, as its epilogue.
pub struct Claim {
    pub kind: WithEpilogue,
    /// The variables of the operator's result.
    pub loops: Vec<Index>,
    /// What each variable of the stage is in terms of those.
    pub variables: Vec<(Index, Dim)>,
}

pub struct Draft {
    pub root: Value,
    /// The iterations of its root's loops.
    pub work: f64,
    /// The last to run is first.
    pub stages: Vec<StageBuilder>,
    /// The variables that all stages share, along which no stage reads what another row wrote.
    pub rows: Vec<Index>,
    /// The variables that its gathers set.
    pub gathered: Vec<Index>,
    pub ordered: bool,
    /// Whether it has taken in the end of an operator's epilogue, and so must stay one stage.
    pub awaits_operator: bool,
    pub claim: Option<Claim>,
    pub faults: PrimaryMap<FaultId, String>,
    pub origins: Vec<Origin>,
    tensors: PrimaryMap<TensorId, (Value, Usage)>,
    /// The finished kernel's tensors, numbered as it meets them, so that equal layers are alike.
    numbered: PrimaryMap<TensorId, (Value, Usage)>,
    locals: PrimaryMap<LocalId, Local>,
    variables: u32,
}

fn id_of(tensors: &mut PrimaryMap<TensorId, (Value, Usage)>, tensor: (Value, Usage)) -> Storage {
    let known = tensors.iter().find(|&(_, &own)| own == tensor).map(|(id, _)| id);
    Storage::Tensor(known.unwrap_or_else(|| tensors.push(tensor)))
}

impl Draft {
    pub fn new(root: Value, work: f64) -> Self {
        Self {
            root,
            work,
            stages: Vec::new(),
            rows: Vec::new(),
            gathered: Vec::new(),
            ordered: false,
            awaits_operator: false,
            claim: None,
            faults: PrimaryMap::new(),
            origins: Vec::new(),
            tensors: PrimaryMap::new(),
            numbered: PrimaryMap::from_iter([(root, Usage::Output)]),
            locals: PrimaryMap::new(),
            variables: 0,
        }
    }

    /// The number of its expressions.
    pub fn size(&self) -> usize {
        self.stages.iter().map(|stage| stage.exprs.len()).sum()
    }

    pub fn fresh(&mut self, extent: &Dim) -> Index {
        self.variables += 1;
        Index { id: self.variables - 1, extent: extent.clone() }
    }

    pub fn tensor(&mut self, value: Value, usage: Usage) -> Storage {
        id_of(&mut self.tensors, (value, usage))
    }

    /// What the finished kernel calls `storage`.
    pub fn numbered(&mut self, storage: Storage) -> Storage {
        let Storage::Tensor(id) = storage else { return storage };
        id_of(&mut self.numbered, self.tensors[id])
    }

    pub fn index_fault(&mut self, origin: &Origin) -> FaultId {
        self.faults.push(format!("{origin}: an index is out of range"))
    }

    pub fn local(&mut self, ty: &TensorType, store: &Use, loads: &[Use]) -> Storage {
        let accesses = [store].into_iter().chain(loads).cloned().collect();
        Storage::Local(self.locals.push(Local { ty: ty.clone(), accesses }))
    }

    pub fn takes_stages(&self) -> bool {
        self.claim.is_none() && !self.ordered
    }

    /// Whether the stage around `at` could be the epilogue of an operator that fills it.
    pub fn can_be_epilogue(&self, at: &Use) -> bool {
        self.takes_stages() && self.stages.len() == 1 && at.covers && !at.repeats && !at.nested
    }

    /// Whether `at` gathers along an outer axis of a value of `shape`, and takes the innermost as it is.
    pub fn gathers_slices(&self, at: &Use, shape: &[Dim]) -> bool {
        let is_gathered = |at: &Dim| self.gathered.iter().any(|index| at.mentions(index));
        let innermost = shape.iter().rposition(|size| *size != 1);
        innermost
            .is_some_and(|axis| !is_gathered(&at.index[axis]) && at.index.iter().any(is_gathered))
    }

    /// The rows that remain if a value of `shape` is stored at `index` and loaded at `loads`.
    pub fn rows_with<'a>(
        &self,
        shape: &[Dim],
        index: &[Dim],
        loads: impl Iterator<Item = &'a [Dim]>,
    ) -> Option<Vec<Index>> {
        let mut rows = self.rows.clone();
        let mut reread = false;
        for load in loads {
            let alike = index.iter().zip(load).filter(|(stored, loaded)| stored == loaded);
            let pinned =
                alike.filter_map(|(stored, _)| digits(stored)).flat_map(|(digits, ..)| digits);
            let pinned: Vec<Index> = pinned.map(|(index, _)| index).collect();
            rows.retain(|row| pinned.contains(row));
            reread = true;
        }
        // Where no row is lost by it, even a row that spills from that cache beats a whole tensor.
        let keeps_rows = self.stages.len() > 1 && rows.len() == self.rows.len();
        let most = if keeps_rows { LONG_ROW_ELEMENTS } else { ROW_ELEMENTS };
        let fits = |shape: &[Dim], index: &[Dim]| {
            let row = row_shape(&rows, shape, index);
            let innermost = (0..shape.len()).rfind(|&axis| shape[axis] != 1);
            let across_lanes = innermost.is_some_and(|axis| row[axis] == 1);
            estimate(&Dim::product(&row)) * if across_lanes { SIDE_BY_SIDE } else { 1.0 } <= most
        };
        let cached =
            self.locals.values().all(|local| fits(&local.ty.shape, &local.accesses[0].index));
        let small = self.work.max(estimate(&Dim::product(shape))) <= SERIAL_WORK;
        let parallel = !rows.is_empty() || small;
        (!reread || (cached && fits(shape, index) && parallel)).then_some(rows)
    }

    pub fn finish(mut self) -> FusedKernel {
        let mut locals = PrimaryMap::new();
        for Local { ty, accesses } in self.locals.values() {
            let shape = row_shape(&self.rows, &ty.shape, &accesses[0].index);
            for Use { site, hole, index, .. } in accesses {
                let within =
                    |(at, size): (&Dim, &Dim)| if *size == 1 { Dim::ZERO } else { at.clone() };
                let index: Vec<Dim> = index.iter().zip(&shape).map(within).collect();
                if let DraftExpr::Filled(expr) = &mut self.stages[site.stage].exprs[*hole].0 {
                    expr.dim_mut().into_iter().for_each(|offset| *offset = flatten(&index, &shape));
                }
            }
            locals.push((ty.dtype, Dim::product(&shape)));
        }
        // Each stage began with its root.
        let mut stages: Vec<Stage> =
            self.stages.drain(..).rev().map(|it| it.finish(ExprId::new(0))).collect();
        let kind: Arc<dyn Kind> = if let Some(Claim { kind, loops, variables }) = self.claim.take()
        {
            let mut epilogue = Stage { indices: loops, ..stages.pop().unwrap_or_default() };
            epilogue.map_dims(|dim| {
                dim.substitute(&mut |atom| {
                    let Atom::Index(index) = atom else { return None };
                    variables.iter().find(|(old, _)| old == index).map(|(_, new)| new.clone())
                })
            });
            self.finish_stage(&mut epilogue);
            kind(epilogue)
        } else {
            // With one stage, lowering chooses how many of the loops make a task.
            let mut rows = if stages.len() > 1 { self.rows.clone() } else { Vec::new() };
            for stage in &mut stages {
                stage.indices.retain(|index| index.extent != 1 && !rows.contains(index));
                self.finish_stage(stage);
            }
            normalize_loops(&mut rows, &mut stages, &mut self.variables);
            Arc::new(Loops { rows, stages, locals, ordered: self.ordered })
        };
        self.origins.reverse();
        let Self { root, numbered: tensors, faults, origins, .. } = self;
        FusedKernel { root, kind, tensors, faults, origins }
    }

    fn finish_stage(&mut self, stage: &mut Stage) {
        normalize_stage(stage, &mut self.variables);
        stage.subscripts_mut().for_each(|at| at.storage = self.numbered(at.storage));
    }
}

/// `shape`, with 1 for each axis along which one row stores a single element.
fn row_shape(rows: &[Index], shape: &[Dim], index: &[Dim]) -> Vec<Dim> {
    let fixed = |at: &Dim| at.indices().iter().all(|index| rows.contains(index));
    shape
        .iter()
        .zip(index)
        .map(|(size, at)| if fixed(at) { Dim::ONE } else { size.clone() })
        .collect()
}
