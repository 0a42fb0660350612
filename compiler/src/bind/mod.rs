//! Binds each kernel's constants to a record in params, and finds the kernels that are then equal.

mod recipe;

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};
use std::sync::Arc;

use cranelift_entity::{PrimaryMap, entity_impl};
use rustc_hash::FxHashMap;
use tensorkiln_ir::abi::{ALIGNMENT, PARAMS_HEADER_BYTES};
use tensorkiln_ir::program::Blob;
use tensorkiln_ir::{Array, DType, Dim, Graph, Origin, Result, Value, ensure};

use crate::fused::{FusedKernel, Kind, Region, Usage};
use crate::stage::TensorId;

/// A constant up to this size is copied into each record that needs it. A larger one is a blob.
const RECORD_BYTES: usize = 8192;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct BlueprintId(u32);
entity_impl!(BlueprintId, "blueprint");

/// How a kernel finds one of its tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Binding {
    /// At this position among its arguments.
    Argument(usize),
    /// At this offset in its record.
    Record(usize),
    /// In the blob whose index is at this offset in its record.
    Blob(usize),
    /// In scratch, wherever its kind puts it.
    Scratch,
}

/// All that decides a kernel's code. Kernels with equal ones share a function.
pub struct Blueprint {
    pub kind: Arc<dyn Kind>,
    pub tensors: Bindings,
}

type Bindings = PrimaryMap<TensorId, (Binding, DType)>;

/// One use of a blueprint.
pub struct BoundKernel {
    pub root: Value,
    /// `None` if all of its outputs are empty, so that nothing need run.
    pub blueprint: Option<BlueprintId>,
    pub param_start_offset: usize,
    pub inputs: Vec<Value>,
    pub outputs: Vec<Value>,
    pub constant_bytes: Dim,
    pub faults: Vec<String>,
    pub origins: Vec<Origin>,
}

pub struct Bound<'g> {
    pub region: Region<'g, BoundKernel>,
    pub blueprints: PrimaryMap<BlueprintId, Blueprint>,
    pub params: Vec<u8>,
    pub blobs: Vec<Blob>,
}

#[derive(Default)]
struct Binder {
    blueprints: PrimaryMap<BlueprintId, Blueprint>,
    known: FxHashMap<(Arc<dyn Kind>, Bindings), BlueprintId>,
    params: Vec<u8>,
    blobs: Vec<Blob>,
    /// The position of each blob, by its recipe and its sources.
    known_blobs: FxHashMap<(Option<Arc<Graph>>, Vec<Array>), usize>,
}

/// The kernels with their records, in the order in which they run.
pub fn bind(fused: Region<'_, FusedKernel>) -> Result<Bound<'_>> {
    let mut binder = Binder { params: vec![0; PARAMS_HEADER_BYTES], ..Binder::default() };
    let (region, Binder { blueprints, params, blobs, .. }) = (binder.region(fused)?, binder);
    Ok(Bound { region, blueprints, params, blobs })
}

impl Binder {
    fn region<'g>(
        &mut self,
        mut fused: Region<'g, FusedKernel>,
    ) -> Result<Region<'g, BoundKernel>> {
        let mut bound = Region { graph: fused.graph, kernels: Vec::new(), nested: BTreeMap::new() };
        let mut kernels = fused.kernels.into_iter().peekable();
        for value in fused.graph.values() {
            if let Some(kernel) = kernels.next_if(|kernel| kernel.root == value) {
                bound.kernels.push(self.kernel(fused.graph, kernel)?);
            } else if let Some(bodies) = fused.nested.remove(&value) {
                let bodies = bodies.into_iter().map(|body| self.region(body));
                bound.nested.insert(value, bodies.collect::<Result<_>>()?);
            }
        }
        Ok(bound)
    }

    fn kernel(&mut self, graph: &Graph, kernel: FusedKernel) -> Result<BoundKernel> {
        let [inputs, outputs] =
            [Usage::Input, Usage::Output].map(|it| Vec::from_iter(kernel.with_usage(it)));
        let (param_start_offset, runs) =
            (self.params.len(), outputs.iter().any(|&it| graph[it].ty.count() != 0));
        let blueprint = runs.then(|| self.blueprint(graph, &kernel, outputs.len())).transpose()?;
        let constant_bytes =
            kernel.with_usage(Usage::Constant).map(|it| graph[it].ty.bytes()).sum();
        let (root, origins, faults) =
            (kernel.root, kernel.origins, kernel.faults.into_iter().map(|it| it.1).collect());
        Ok(BoundKernel {
            root,
            blueprint,
            param_start_offset,
            inputs,
            outputs,
            constant_bytes,
            faults,
            origins,
        })
    }

    /// Writes the kernel's record. Its `outputs` come first among its arguments.
    fn blueprint(
        &mut self,
        graph: &Graph,
        kernel: &FusedKernel,
        outputs: usize,
    ) -> Result<BlueprintId> {
        let (origin, start) = (&graph[kernel.root].origin, self.params.len());
        ensure!(
            !kernel.kind.parts().has_overflowed(),
            "{origin}: an index is too large to compute"
        );
        let mut tensors = Bindings::new();
        let (mut outputs, mut inputs) = (0.., outputs..);
        for &(value, usage) in kernel.tensors.values() {
            let binding = match usage {
                Usage::Output => Binding::Argument(outputs.next().unwrap_or(0)),
                Usage::Input => Binding::Argument(inputs.next().unwrap_or(0)),
                Usage::Constant => self.constant(graph, value, start)?,
                Usage::Internal => Binding::Scratch,
            };
            tensors.push((binding, graph.dtype(value)));
        }
        self.params.resize(self.params.len().next_multiple_of(ALIGNMENT), 0);
        Ok(*self.known.entry((kernel.kind.clone(), tensors)).or_insert_with_key(
            |(kind, tensors)| {
                self.blueprints.push(Blueprint { kind: kind.clone(), tensors: tensors.clone() })
            },
        ))
    }

    /// Adds the constant `value` to the record that starts at `start`.
    fn constant(&mut self, graph: &Graph, value: Value, start: usize) -> Result<Binding> {
        let params = &mut self.params;
        let mut append = |bytes: &[u8]| {
            let offset =
                params.len().next_multiple_of(bytes.len().next_power_of_two().min(ALIGNMENT));
            params.resize(offset, 0);
            params.extend_from_slice(bytes);
            offset - start
        };
        let array = graph.constant(value);
        if let Some(small) = array.filter(|array| array.bytes().len() <= RECORD_BYTES) {
            return Ok(Binding::Record(append(small.bytes())));
        }
        let blob = recipe::blob(graph, value)?;
        let key = match &blob {
            Blob::Original(_) => (None, array.into_iter().cloned().collect()),
            Blob::Recipe { graph, sources } => (Some(graph.clone()), sources.clone()),
        };
        let index = *self.known_blobs.entry(key).or_insert_with(|| {
            self.blobs.push(blob);
            self.blobs.len() - 1
        });
        Ok(Binding::Blob(append(&(index as u64).to_le_bytes())))
    }
}

impl Display for BoundKernel {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { root, inputs, outputs, param_start_offset, .. } = self;
        let blueprint = self.blueprint.map_or("nothing".to_owned(), |id| id.to_string());
        writeln!(
            f,
            "kernel {root}: {blueprint} from {inputs:?} to {outputs:?}, record at {param_start_offset}"
        )
    }
}

impl Display for Bound<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for (id, Blueprint { kind, tensors }) in &self.blueprints {
            writeln!(f, "{id}: {}", kind.name())?;
            tensors
                .iter()
                .try_for_each(|(id, (at, dtype))| writeln!(f, "  {id}: {dtype} in {at:?}"))?;
        }
        self.region.fmt(f)
    }
}
