//! What the kinds that join finished kernels have in common.

use rustc_hash::FxHashMap;
use tensorkiln_ir::{Graph, Value};

use super::{FusedKernel, Usage};
use crate::stage::{Storage, Subscript, TensorId};

/// The values that one kernel writes, as its only result, and one other reads. Gives that first kernel.
pub fn sole_producers(graph: &Graph, kernels: &[FusedKernel]) -> FxHashMap<Value, usize> {
    let mut readers: FxHashMap<Value, usize> = FxHashMap::default();
    let reads = kernels.iter().flat_map(|kernel| kernel.with_usage(Usage::Input));
    let steps = graph.values().flat_map(|value| graph.buffer_operands(value));
    let outputs = graph.outputs.iter().map(|output| graph.before_reshapes(output.value));
    reads.chain(steps).chain(outputs).for_each(|value| *readers.entry(value).or_default() += 1);
    (kernels.iter().enumerate())
        .filter(|(_, kernel)| kernel.with_usage(Usage::Output).count() == 1)
        .filter(|(_, kernel)| readers.get(&kernel.root) == Some(&1) && kernel.faults.is_empty())
        .filter(|(_, kernel)| graph.buffer_operands(kernel.root).next().is_none())
        .map(|(position, kernel)| (kernel.root, position))
        .collect()
}

impl FusedKernel {
    /// Its id for `tensor`, which is added if it is new.
    pub fn adopt(&mut self, tensor: (Value, Usage)) -> TensorId {
        let known = self.tensors.iter().find(|(_, own)| own.0 == tensor.0).map(|(id, _)| id);
        known.unwrap_or_else(|| self.tensors.push(tensor))
    }

    /// Takes in the tensors of an `earlier` kernel, whose root becomes internal, and renumbers the
    /// subscripts that come with them.
    pub fn absorb<'a>(
        &mut self,
        earlier: &Self,
        subscripts: impl Iterator<Item = &'a mut Subscript>,
    ) {
        for at in subscripts {
            let Storage::Tensor(id) = &mut at.storage else { continue };
            let tensor = earlier.tensors[*id];
            *id = self.adopt(tensor);
            if tensor.0 == earlier.root {
                self.tensors[*id].1 = Usage::Internal;
            }
        }
    }
}
