//! The verifier of fused kernels, which debug builds run. It checks that:
//!
//! - every operand precedes its use, and every expression has the type that its operands give;
//! - only elementwise primitives are applied;
//! - every variable is bound by a loop, a reduction or a gather around its use;
//! - every tensor, local and fault exists, and only outputs and internal tensors are stored to;
//! - a local is stored before it is loaded.

use cranelift_entity::SecondaryMap;
use tensorkiln_ir::{DType, Dim, Graph, Index, Result, TensorType, bail, ensure};

use super::{FusedKernel, Parts, Usage};
use crate::stage::{Expr, ExprId, Stage, Storage};

impl FusedKernel {
    pub fn verify(&self, graph: &Graph) -> Result<()> {
        let (parts, mut stored) = (self.kind.parts(), Vec::new());
        for operand in &parts.operands {
            self.dtype(graph, &parts, operand.storage)?;
        }
        for stage in &parts.stages {
            let mut free: SecondaryMap<ExprId, Vec<Index>> = SecondaryMap::new();
            for (id, (expr, dtype)) in &stage.exprs {
                ensure!(
                    expr.operands().iter().all(|&it| it < id),
                    "an operand of {id} comes later"
                );
                ensure!(
                    result_type(stage, expr)?.is_none_or(|it| it == *dtype),
                    "{id} has the wrong type"
                );
                if let Some(storage) = expr.subscript().map(|at| at.storage) {
                    let (own, is_writable) = self.dtype(graph, &parts, storage)?;
                    ensure!(own.is_none_or(|own| own == *dtype), "{id} has not its storage's type");
                    if expr.stored().is_some() {
                        ensure!(is_writable, "{id} stores to what is only read");
                        stored.push(storage);
                    }
                    let is_local = matches!(storage, Storage::Local(_));
                    ensure!(!is_local || stored.contains(&storage), "{id} loads before any store");
                }
                if let Expr::Gather { fault, .. } = expr {
                    ensure!(self.faults.is_valid(*fault), "there is no {fault}");
                }
                let mut indices = expr.dim().map(Dim::indices).unwrap_or_default();
                indices.extend(expr.operands().iter().flat_map(|&it| free[it].clone()));
                indices.retain(|index| !expr.bound_indices().contains(index));
                indices.sort_unstable();
                indices.dedup();
                free[id] = indices;
            }
            // The variables of an empty epilogue cannot be told from its index, and it never runs.
            let runs = stage.indices.iter().all(|index| index.extent != 0);
            for index in free[stage.root()].iter().filter(|_| runs) {
                let is_bound = stage.indices.contains(index) || parts.indices.contains(&index);
                ensure!(is_bound, "no loop binds i{}", index.id);
            }
        }
        Ok(())
    }

    /// What `storage` holds, unless that is the kind's own affair, and whether it can be stored to.
    fn dtype(
        &self,
        graph: &Graph,
        parts: &Parts,
        storage: Storage,
    ) -> Result<(Option<DType>, bool)> {
        Ok(match storage {
            Storage::Tensor(id) if let Some(&(value, usage)) = self.tensors.get(id) => {
                (Some(graph.dtype(value)), matches!(usage, Usage::Output | Usage::Internal))
            }
            Storage::Local(id) if let Some(local) = parts.locals.and_then(|all| all.get(id)) => {
                (Some(local.0), true)
            }
            Storage::Accumulators => (None, false),
            _ => bail!("there is no {storage:?}"),
        })
    }
}

/// The type that `expr` has, unless it is a load.
fn result_type(stage: &Stage, expr: &Expr) -> Result<Option<DType>> {
    let types: Vec<DType> = expr.operands().iter().map(|&id| stage.dtype(id)).collect();
    Ok(Some(match (expr, &types[..]) {
        (Expr::Load(_), _) => return Ok(None),
        (Expr::Literal(scalar), _) => scalar.dtype(),
        (Expr::Index(_), _) => DType::I64,
        (Expr::Apply(op, _), _) if op.is_elementwise() => {
            let scalars = types.iter().map(|&dtype| TensorType { dtype, shape: Vec::new() });
            op.result_type(&scalars.collect::<Vec<_>>())?.dtype
        }
        (Expr::Term(_) | Expr::If { .. }, &[a, b]) if a == b => a,
        (Expr::Gather { .. }, &[DType::I64, body]) => body,
        (Expr::Store(..) | Expr::Reduce { .. }, &[body]) => body,
        _ => bail!("{expr:?} cannot take {types:?}"),
    }))
}
