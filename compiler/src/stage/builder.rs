//! A stage that is built from its root down, so that an operand is named before it is known.

use cranelift_entity::{PrimaryMap, SecondaryMap};
use rustc_hash::FxHashMap;
use tensorkiln_ir::{DType, Index};

use super::{Expr, ExprId, Stage};

#[derive(Clone, Debug)]
pub enum DraftExpr {
    /// Yet to be filled in.
    Hole,
    Alias(ExprId),
    Filled(Expr),
}

#[derive(Debug, Default)]
pub struct StageBuilder {
    pub indices: Vec<Index>,
    pub exprs: PrimaryMap<ExprId, (DraftExpr, DType)>,
}

impl From<Stage> for StageBuilder {
    fn from(Stage { indices, exprs }: Stage) -> Self {
        let filled = exprs.into_iter().map(|(_, (expr, dtype))| (DraftExpr::Filled(expr), dtype));
        Self { indices, exprs: filled.collect() }
    }
}

impl StageBuilder {
    /// What `root` needs, operands first, with equal expressions merged.
    pub fn finish(self, root: ExprId) -> Stage {
        let mut stage = Stage { indices: self.indices, exprs: PrimaryMap::new() };
        let mut renamed: SecondaryMap<ExprId, Option<ExprId>> = SecondaryMap::new();
        let mut known: FxHashMap<(Expr, DType), ExprId> = FxHashMap::default();
        let mut pending = vec![root];
        while let Some(&id) = pending.last() {
            let (draft, dtype) = &self.exprs[id];
            let operands = match draft {
                DraftExpr::Hole => unreachable!("fusion left an operand open"),
                DraftExpr::Alias(other) => std::slice::from_ref(other),
                DraftExpr::Filled(expr) => expr.operands(),
            };
            if let Some(&operand) = operands.iter().find(|&&id| renamed[id].is_none()) {
                pending.push(operand);
                continue;
            }
            renamed[id] = if let DraftExpr::Filled(expr) = draft {
                let mut expr = expr.clone();
                expr.operands_mut().iter_mut().for_each(|id| *id = renamed[*id].unwrap_or(*id));
                let entry = known.entry((expr, *dtype));
                Some(*entry.or_insert_with_key(|entry| stage.exprs.push(entry.clone())))
            } else {
                renamed[operands[0]]
            };
            pending.pop();
        }
        stage
    }
}
