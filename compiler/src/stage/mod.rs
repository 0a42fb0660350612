//! The stages of fused kernels: loop nests around a DAG of scalar expressions.

mod builder;
mod expr;
pub mod index;
mod print;

use cranelift_entity::{EntitySet, PrimaryMap};
use tensorkiln_ir::{DType, Dim, Index};

pub use self::builder::{DraftExpr, StageBuilder};
pub use self::expr::{Expr, ExprId, FaultId, LocalId, Storage, Subscript, TensorId};
pub use self::print::ranges;

/// A loop nest with one expression inside, evaluated for the stores that it makes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Stage {
    /// Its own loops, outermost first.
    pub indices: Vec<Index>,
    /// Operands come before their uses, and the root is last.
    pub exprs: PrimaryMap<ExprId, (Expr, DType)>,
}

impl Stage {
    /// The stage that copies one element.
    pub fn copy(from: Subscript, to: Subscript, dtype: DType) -> Self {
        let mut stage = Self::default();
        let value = stage.exprs.push((Expr::Load(from), dtype));
        stage.exprs.push((Expr::Store(to, value), dtype));
        stage
    }

    /// Where it loads and where it stores, if that is all that it does.
    pub fn as_copy(&self) -> Option<(&Subscript, &Subscript)> {
        match self.exprs.values().as_slice() {
            [(Expr::Load(from), _), (Expr::Store(to, _), _)] => Some((from, to)),
            _ => None,
        }
    }

    pub fn root(&self) -> ExprId {
        self.exprs.keys().next_back().expect("a stage has a root")
    }

    pub fn expr(&self, id: ExprId) -> &Expr {
        &self.exprs[id].0
    }

    pub fn dtype(&self, id: ExprId) -> DType {
        self.exprs[id].1
    }

    pub fn all(&self) -> impl Iterator<Item = &Expr> {
        self.exprs.values().map(|(expr, _)| expr)
    }

    pub fn subscripts(&self) -> impl Iterator<Item = &Subscript> {
        self.all().filter_map(Expr::subscript)
    }

    pub fn subscripts_mut(&mut self) -> impl Iterator<Item = &mut Subscript> {
        self.exprs.values_mut().filter_map(|(expr, _)| expr.subscript_mut())
    }

    pub fn map_dims(&mut self, mut change: impl FnMut(&Dim) -> Dim) {
        for dim in self.exprs.values_mut().filter_map(|(expr, _)| expr.dim_mut()) {
            *dim = change(dim);
        }
    }

    /// The expressions that depend on `index`, and the variables of the gathers whose positions do.
    pub fn dependents(&self, index: &Index) -> (EntitySet<ExprId>, Vec<Index>) {
        let (mut found, mut gathered) = (EntitySet::new(), Vec::new());
        loop {
            let known = gathered.len();
            for (id, (expr, _)) in &self.exprs {
                let varies = |dim: &Dim| gathered.iter().chain([index]).any(|it| dim.mentions(it));
                if expr.dim().is_some_and(varies)
                    || expr.operands().iter().any(|&it| found.contains(it))
                {
                    found.insert(id);
                }
                if let Expr::Gather { index, operands: [position, _], .. } = expr
                    && found.contains(*position)
                    && !gathered.contains(index)
                {
                    gathered.push(index.clone());
                }
            }
            // A gather comes after its body, which has yet to be seen in this light.
            if gathered.len() == known {
                return (found, gathered);
            }
        }
    }

    /// `root` and all that it needs, operands first.
    pub fn subtree(&self, root: ExprId) -> Vec<ExprId> {
        self.subtree_within(root, |_| true)
    }

    /// As [`Stage::subtree`], without looking inside the expressions that `enters` refuses.
    pub fn subtree_within(&self, root: ExprId, enters: impl Fn(&Expr) -> bool) -> Vec<ExprId> {
        let mut needed = EntitySet::new();
        needed.insert(root);
        for (id, (expr, _)) in self.exprs.iter().rev() {
            if needed.contains(id) && enters(expr) {
                needed.extend(expr.operands().iter().copied());
            }
        }
        needed.iter().collect()
    }
}
