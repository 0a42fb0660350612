//! A kernel while nodes are still joining it.

use tensorkiln_ir::{Atom, Dim, Index, Origin, TensorType, Value};

use super::Use;
use super::expr::{Id, Memory, Stage};
use super::index::{digits, estimate, flatten};
use super::kernel::{Body, Kernel, Loops, Role};
use super::normalize::normalize;

/// The most elements of a value that one row keeps in scratch: it should stay in level 2 cache.
const ROW_ELEMENTS: f64 = 65536.0;

/// Rows that are neighbours in memory run about this many at once, one in each lane.
const SIDE_BY_SIDE: f64 = 32.0;

/// A kernel of up to this many iterations may give up all of its parallel rows.
const SERIAL_WORK: f64 = 16384.0;

/// A value that one row keeps in scratch. Its layout waits until the rows are final.
struct Local {
    ty: TensorType,
    /// The stage, the expression and the index of its store, and then of each load.
    accesses: Vec<(usize, Id, Vec<Dim>)>,
}

pub struct Draft {
    pub root: Value,
    /// The iterations of its root's loops.
    pub work: f64,
    /// The last to run is first.
    pub stages: Vec<Stage>,
    /// The variables that all stages share, along which no stage reads what another row wrote.
    pub rows: Vec<Index>,
    pub ordered: bool,
    /// Whether it has taken in the end of a contraction's epilogue, and so must stay one stage.
    pub awaits_contraction: bool,
    /// A body other than loops, which takes the only stage as its epilogue, and what each
    /// variable of that stage is in terms of the body's own.
    pub special: Option<(Body, Vec<(Index, Dim)>)>,
    pub faults: Vec<String>,
    pub origins: Vec<Origin>,
    slots: Vec<(Value, Role)>,
    locals: Vec<Local>,
    variables: u32,
}

impl Draft {
    pub fn new(root: Value, work: f64) -> Self {
        Self {
            root,
            work,
            stages: Vec::new(),
            rows: Vec::new(),
            ordered: false,
            awaits_contraction: false,
            special: None,
            faults: Vec::new(),
            origins: Vec::new(),
            slots: Vec::new(),
            locals: Vec::new(),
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

    pub fn slot(&mut self, value: Value, role: Role) -> Memory {
        Memory::Slot(self.slots.iter().position(|&slot| slot == (value, role)).unwrap_or_else(
            || {
                self.slots.push((value, role));
                self.slots.len() - 1
            },
        ))
    }

    pub fn local(&mut self, ty: &TensorType, store: &Use, loads: &[Use]) -> Memory {
        let access = |at: &Use| (at.site.stage, at.hole, at.index.clone());
        let accesses = [store].into_iter().chain(loads).map(access).collect();
        self.locals.push(Local { ty: ty.clone(), accesses });
        Memory::Local(self.locals.len() - 1)
    }

    pub fn takes_stages(&self) -> bool {
        self.special.is_none() && !self.ordered
    }

    /// Whether the stage around `at` could be the epilogue of a contraction that fills it.
    pub fn can_follow_contraction(&self, at: &Use) -> bool {
        self.takes_stages() && self.stages.len() == 1 && at.covers && !at.repeats && !at.nested
    }

    /// Whether the kernel's loops can be rewritten as those of the contraction of `shape`.
    pub fn can_follow(&self, at: &Use, shape: &[Dim]) -> bool {
        self.can_follow_contraction(at) && digits(&flatten(&at.index, shape)).is_some()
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
        let fits = |shape: &[Dim], index: &[Dim]| {
            let row = row_shape(&rows, shape, index);
            let innermost = (0..shape.len()).rfind(|&axis| shape[axis] != 1);
            let across_lanes = innermost.is_some_and(|axis| row[axis] == 1);
            estimate(&Dim::product(&row)) * if across_lanes { SIDE_BY_SIDE } else { 1.0 }
                <= ROW_ELEMENTS
        };
        let cached = self.locals.iter().all(|local| fits(&local.ty.shape, &local.accesses[0].2));
        let small = self.work.max(estimate(&Dim::product(shape))) <= SERIAL_WORK;
        let parallel = !rows.is_empty() || small;
        (!reread || (cached && fits(shape, index) && parallel)).then_some(rows)
    }

    pub fn finish(mut self) -> Kernel {
        let mut locals = Vec::new();
        for local in &self.locals {
            let shape = row_shape(&self.rows, &local.ty.shape, &local.accesses[0].2);
            for (stage, id, index) in &local.accesses {
                let within =
                    |(at, size): (&Dim, &Dim)| if *size == 1 { Dim::ZERO } else { at.clone() };
                let index: Vec<Dim> = index.iter().zip(&shape).map(within).collect();
                if let Some(element) = self.stages[*stage].exprs[*id].0.element_mut() {
                    element.offset = flatten(&index, &shape);
                }
            }
            locals.push((local.ty.dtype, Dim::product(&shape)));
        }
        self.stages.reverse();
        self.origins.reverse();
        let mut body = match self.special {
            Some((body @ (Body::Sort { .. } | Body::Records { .. }), _)) => body,
            Some((mut body, variables)) => {
                let mut stage = self.stages.swap_remove(0);
                stage.compact(0);
                stage.map_dims(|dim| {
                    dim.substitute(&mut |atom| {
                        let Atom::Index(index) = atom else { return None };
                        variables.iter().find(|(old, _)| old == index).map(|(_, new)| new.clone())
                    })
                });
                match &mut body {
                    Body::Product(product) => product.epilogue.exprs = stage.exprs,
                    Body::Stencil(stencil) => stencil.epilogue.exprs = stage.exprs,
                    _ => {}
                }
                body
            }
            None => {
                // With one stage, lowering chooses how many of the loops make a task.
                let rows = if self.stages.len() > 1 { self.rows } else { Vec::new() };
                for stage in &mut self.stages {
                    stage.compact(0);
                    stage.indices.retain(|index| index.extent != 1 && !rows.contains(index));
                }
                Body::Loops(Loops { rows, stages: self.stages, locals, ordered: self.ordered })
            }
        };
        normalize(&mut body, self.variables);
        // Slots are numbered as the body meets them, so that equal layers number them alike.
        let mut order =
            if let Body::Sort { .. } | Body::Records { .. } = body { vec![0, 1] } else { vec![0] };
        for memory in body.memories_mut() {
            if let Memory::Slot(slot) = memory {
                if !order.contains(slot) {
                    order.push(*slot);
                }
                *slot = order.iter().position(|old| old == slot).unwrap_or(0);
            }
        }
        let slots = order.into_iter().map(|old| self.slots[old]).collect();
        Kernel { root: self.root, body, slots, faults: self.faults, origins: self.origins }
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
