//! What a kernel has and a routine has not: tensors, scratch, a share of the tasks, and the host.

use rustc_hash::FxHashMap;
use tensorkiln_ir::abi::ALIGNMENT;
use tensorkiln_ir::kernel::{Access, CompareOp, ControlFlow, Var};
use tensorkiln_ir::{DType, Dim, Index};

use super::Emitter;
use crate::stage::index::count;
use crate::stage::{Storage, Subscript};

pub type KernelEmitter = Emitter<KernelFrame>;

pub struct KernelFrame {
    /// Where each storage starts, and what it holds.
    pub storage: FxHashMap<Storage, (Var, DType)>,
    /// The argument that points at the host table.
    pub host: Access,
    /// The worker's scratch, and how much of it has been reserved.
    pub scratch: Var,
    pub scratch_bytes: Dim,
    /// The tasks of this call.
    pub share: std::ops::Range<Var>,
}

impl KernelEmitter {
    pub fn dtype(&self, storage: Storage) -> DType {
        self.frame.storage[&storage].1
    }

    pub fn start(&self, storage: Storage) -> Var {
        self.frame.storage[&storage].0
    }

    /// What the kernel's prologue has prepared, if it has one.
    pub fn shared(&self) -> Option<Var> {
        self.frame.storage.get(&Storage::Shared).map(|&(start, _)| start)
    }

    /// Says where `storage` is from here on, and what it holds.
    pub fn place(&mut self, storage: Storage, start: Var, dtype: DType) {
        self.frame.storage.insert(storage, (start, dtype));
    }

    /// Moves `storage` so that its byte at `offset` lies at `address`.
    pub fn place_part(&mut self, storage: Storage, address: Var, offset: Dim) {
        let start = self.at(address, -offset);
        self.place(storage, start, self.dtype(storage));
    }

    pub fn address(&mut self, Subscript { storage, offset }: &Subscript) -> Var {
        self.at(self.start(*storage), offset * self.dtype(*storage).size())
    }

    /// Sets aside some of the worker's scratch for the whole kernel.
    pub fn reserve(&mut self, bytes: impl Into<Dim>) -> Var {
        let start = self.frame.scratch_bytes.clone();
        self.frame.scratch_bytes = &start + bytes.into().round_up(ALIGNMENT);
        self.at(self.frame.scratch, start)
    }

    /// The kernel's outer loop: its share of all combinations of `indices`, whose number it gives.
    ///
    /// The body is told whether the task is the share's first, or the last index starts again.
    pub fn tasks(&mut self, indices: &[Index], body: impl FnOnce(&mut Self, Var)) -> Dim {
        let (task, share) = (self.fresh(count(indices)), self.frame.share.clone());
        self.for_loop(share.clone(), 1, (), |e, number, ()| {
            e.b.barrier();
            e.sizes.bind(&task, number);
            e.bind_digits(indices, &Dim::from(&task));
            let last = e.dim(indices.last().map(Dim::from).unwrap_or_default());
            let first = e.b.compare(CompareOp::Eq, number, share.start);
            let again = e.b.compare_to(CompareOp::Eq, last, 0);
            let starts = e.b.or(first, again);
            body(e, starts);
        });
        task.extent
    }
}
