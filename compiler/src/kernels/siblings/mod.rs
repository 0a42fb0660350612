//! Equal products of one left side, such as a query, a key and a value, as one kernel. Threads then
//! meet once and not three times, have more tasks to share evenly, and find each block of rows in cache.
//!
//! ```text
//! parallel for (batch, rows, sibling, columns): the product, with that sibling's tensors
//! ```

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tensorkiln_ir::kernel::CompareOp;
use tensorkiln_ir::{Dim, Graph, Value};

use crate::emit::KernelEmitter;
use crate::fused::{FusedKernel, Kind, Parts, Usage};
use crate::kernels::product::{Product, lower_several};
use crate::stage::Storage;
use crate::vectorize::cost::Work;

/// Each sibling adds to what every task does to find its tensors.
const MOST_SIBLINGS: usize = 4;

/// `kernels` with each such family as one, which runs where its last did.
pub fn join_siblings(graph: &Graph, kernels: Vec<FusedKernel>) -> Vec<FusedKernel> {
    let by_kernels =
        kernels.iter().flat_map(|it| it.with_usage(Usage::Input).map(|value| (value, it.root)));
    let by_nodes =
        graph.values().flat_map(|user| graph.buffer_operands(user).map(move |value| (value, user)));
    let mut first_use: FxHashMap<Value, Value> = FxHashMap::default();
    for (value, user) in by_kernels.chain(by_nodes) {
        first_use.entry(value).and_modify(|first| *first = user.min(*first)).or_insert(user);
    }
    let (mut families, mut open): (Vec<Vec<FusedKernel>>, FxHashMap<Value, usize>) =
        Default::default();
    for kernel in kernels {
        let product =
            kernel.kind.downcast::<Product>().filter(|it| it.packed && kernel.faults.is_empty());
        let left = product.and_then(|it| {
            if let Storage::Tensor(id) = it.a.storage { Some(kernel.tensors[id].0) } else { None }
        });
        let types = |of: &FusedKernel| {
            Vec::from_iter(of.tensors.values().map(|&(value, usage)| (graph.dtype(value), usage)))
        };
        let can_wait = |sibling: &FusedKernel| {
            let mut uses =
                sibling.with_usage(Usage::Output).filter_map(|value| first_use.get(&value));
            *sibling.kind == *kernel.kind
                && types(sibling) == types(&kernel)
                && uses.all(|&user| user > kernel.root)
        };
        let earlier = left.and_then(|left| open.insert(left, families.len()));
        let earlier = earlier
            .filter(|&at| families[at].len() < MOST_SIBLINGS && families[at].iter().all(can_wait));
        let mut family = earlier.map_or(Vec::new(), |at| std::mem::take(&mut families[at]));
        family.push(kernel);
        families.push(family);
    }
    families.into_iter().filter_map(join).collect()
}

fn join(mut family: Vec<FusedKernel>) -> Option<FusedKernel> {
    let mut joined = family.pop()?;
    let Some(product) = joined.kind.downcast::<Product>().filter(|_| !family.is_empty()).cloned()
    else {
        return Some(joined);
    };
    let own = joined.tensors.keys().map(Storage::Tensor).collect();
    let mut tensors_of = |sibling: &FusedKernel| {
        sibling.tensors.values().map(|&it| Storage::Tensor(joined.adopt(it))).collect()
    };
    let others = family.iter().map(&mut tensors_of).collect();
    joined.origins.splice(..0, family.into_iter().flat_map(|sibling| sibling.origins));
    Some(FusedKernel { kind: Arc::new(Siblings { product, own, others }), ..joined })
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Siblings {
    product: Product,
    /// The tensors that it names, which are the last sibling's.
    own: Vec<Storage>,
    /// What takes the place of those for each of the others.
    others: Vec<Vec<Storage>>,
}

impl Kind for Siblings {
    fn name(&self) -> &'static str {
        "products"
    }

    fn describe(&self) -> String {
        let names =
            |all: &[Storage]| all.iter().map(Storage::to_string).collect::<Vec<_>>().join(", ");
        let others = self
            .others
            .iter()
            .map(|other| format!("  and with {} for {}\n", names(other), names(&self.own)));
        [self.product.describe()].into_iter().chain(others).collect()
    }

    fn parts(&self) -> Parts<'_> {
        let operands = self.others.iter().flatten().map(|storage| storage.at(0)).collect();
        self.product.parts().then(Parts { operands, ..Parts::default() })
    }

    fn cost(&self) -> Work {
        self.product.cost().times((1 + self.others.len()).into())
    }

    fn lower(&self, e: &mut KernelEmitter) -> Dim {
        let (sibling, starts) = (e.fresh(1 + self.others.len()), e.frame.storage.clone());
        lower_several(e, &self.product, &sibling, &|e| {
            for (position, own) in self.own.iter().enumerate() {
                let (number, (mut start, dtype)) = (e.dim(&sibling), starts[own]);
                for (which, other) in self.others.iter().enumerate() {
                    let is_it = e.b.compare_to(CompareOp::Eq, number, which as i64);
                    start = if other[position] == *own {
                        start
                    } else {
                        e.b.select(is_it, starts[&other[position]].0, start)
                    };
                }
                e.place(*own, start, dtype);
            }
        })
    }
}
