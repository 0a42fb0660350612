//! Plans the arena: temporaries whose lives do not overlap share memory.
//!
//! Those of known size are packed at the front. Those of symbolic size share slots behind them,
//! each as large as its largest tenant, so that every offset follows from the sizes at entry.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;
use tensorkiln_ir::abi::ALIGNMENT;
use tensorkiln_ir::program::{Action, Buffer, Place};
use tensorkiln_ir::{Dim, Program};

use crate::stage::index::estimate;

/// A best-fit allocator of offsets.
#[derive(Default)]
struct Packer {
    end: usize,
    free: BTreeMap<usize, usize>,
    by_size: BTreeSet<(usize, usize)>,
}

impl Packer {
    fn take(&mut self, offset: usize) -> usize {
        let size = self.free.remove(&offset).unwrap_or(0);
        self.by_size.remove(&(size, offset));
        size
    }

    /// The start of the free range that ends at `offset`, or `offset`.
    fn reach_back(&self, offset: usize) -> usize {
        let before = self.free.range(..offset).next_back();
        before.filter(|&(start, size)| start + size == offset).map_or(offset, |(&start, _)| start)
    }

    fn allocate(&mut self, bytes: usize) -> usize {
        let fitting = self.by_size.range((bytes, 0)..).next();
        let offset = fitting.map_or_else(|| self.reach_back(self.end), |&(_, offset)| offset);
        let (size, end) = (self.take(offset), offset.saturating_add(bytes));
        self.release(end, size.saturating_sub(bytes));
        self.end = self.end.max(end);
        offset
    }

    fn release(&mut self, offset: usize, bytes: usize) {
        if bytes > 0 {
            let start = self.reach_back(offset);
            let before = if start < offset { self.take(start) } else { 0 };
            let size = before + bytes + self.take(offset + bytes);
            self.free.insert(start, size);
            self.by_size.insert((size, start));
        }
    }
}

/// The greatest of `dims`, and 0.
fn greatest(dims: impl IntoIterator<Item = Dim>) -> Dim {
    let mut dims: Vec<Dim> = dims.into_iter().collect::<BTreeSet<_>>().into_iter().collect();
    while dims.len() > 1 {
        dims = dims.chunks(2).map(|pair| pair[0].maximum(&pair[pair.len() - 1])).collect();
    }
    dims.pop().unwrap_or_default().maximum(0)
}

pub fn plan_arena(mut program: Program) -> Program {
    let mut packer = Packer::default();
    let (mut slots, mut vacant): (Vec<Vec<Dim>>, BTreeSet<(u64, usize)>) = Default::default();
    // Each temporary's offset if its size is known, and else its slot.
    let mut places: FxHashMap<Buffer, (usize, bool)> = FxHashMap::default();
    for action in program.actions() {
        let (Action::CreateTmp(buffer) | Action::DestroyTmp(buffer)) = *action else { continue };
        let data = &program.buffers[buffer];
        let (Place::Arena(_), Some(bytes)) = (&data.place, data.ty.bytes().upper_bound()) else {
            continue;
        };
        let bytes = bytes.round_up(ALIGNMENT);
        match (action, bytes.as_usize()) {
            (Action::CreateTmp(_), Some(bytes)) => {
                places.insert(buffer, (packer.allocate(bytes), true));
            }
            (_, Some(bytes)) => packer.release(places[&buffer].0, bytes),
            (Action::CreateTmp(_), None) => {
                let usual = estimate(&bytes) as u64;
                let near = vacant.range((usual, 0)..).next().or(vacant.last()).copied();
                let slot =
                    near.filter(|near| vacant.remove(near)).map_or(slots.len(), |(_, slot)| slot);
                slots.resize(slots.len().max(slot + 1), Vec::new());
                if !slots[slot].contains(&bytes) {
                    slots[slot].push(bytes);
                }
                places.insert(buffer, (slot, false));
            }
            (_, None) => {
                let slot = places[&buffer].0;
                vacant.insert((slots[slot].iter().map(estimate).fold(0.0, f64::max) as u64, slot));
            }
        }
    }
    let mut starts = vec![Dim::from(packer.end)];
    for tenants in slots {
        starts.push(&starts[starts.len() - 1] + greatest(tenants));
    }
    for (buffer, (position, known)) in places {
        program.buffers[buffer].place =
            Place::Arena(if known { position.into() } else { starts[position].clone() });
    }
    program.temporary_bytes = starts.pop().unwrap_or_default();
    program.worker_bytes =
        greatest(program.calls().iter().filter_map(|call| call.scratch_bytes.upper_bound()));
    program
}
