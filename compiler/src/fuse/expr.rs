//! What one stage of a kernel computes for one point of its loops: a DAG of scalar expressions.

use rustc_hash::FxHashMap;
use tensorkiln_ir::graph::Reduction;
use tensorkiln_ir::{DType, Dim, Index, Op, Scalar};

/// The position of an expression in its stage.
pub type Id = usize;

/// Memory that a kernel addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Memory {
    /// A whole tensor: one of the kernel's slots.
    Slot(usize),
    /// One row's part of a tensor that exists only in scratch.
    Local(usize),
    /// The block of sums that a product hands to its epilogue.
    Block,
    /// Scratch that lowering sets aside for itself.
    Staging(usize),
}

/// One element of some memory.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Element {
    pub memory: Memory,
    /// In elements.
    pub offset: Dim,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Expr {
    Literal(Scalar),
    /// Index arithmetic as an `i64`.
    Index(Dim),
    Load(Element),
    /// An elementwise primitive.
    Apply(Op, Vec<Id>),
    /// One term of a matrix product. Unlike a multiplication of the graph's own, it need not be
    /// rounded before it is added.
    Term([Id; 2]),
    /// Evaluates the first arm only if `test` is at least 0, and else only the second.
    Choose {
        test: Dim,
        arms: [Id; 2],
    },
    /// Evaluates `body` with `index` set to `position`, or reports `fault` if that is out of range.
    Lookup {
        index: Index,
        position: Id,
        fault: usize,
        body: Id,
    },
    /// Combines `body` over `indices`. With a `trace`, in order, storing each running result.
    Reduce {
        reduction: Reduction,
        indices: Vec<Index>,
        body: Id,
        trace: Option<Element>,
    },
    /// Stores a value, and is that value.
    Keep(Element, Id),
    /// Another expression. While fusing, an open operand is one that names itself.
    Same(Id),
}

impl Expr {
    pub fn operands(&self) -> Vec<Id> {
        self.clone().operands_mut().into_iter().map(|id| *id).collect()
    }

    fn operands_mut(&mut self) -> Vec<&mut Id> {
        match self {
            Self::Literal(_) | Self::Index(_) | Self::Load(_) => Vec::new(),
            Self::Apply(_, operands) => operands.iter_mut().collect(),
            Self::Term(pair) | Self::Choose { arms: pair, .. } => pair.iter_mut().collect(),
            Self::Lookup { position, body, .. } => vec![position, body],
            Self::Reduce { body, .. } | Self::Keep(_, body) | Self::Same(body) => vec![body],
        }
    }

    /// The element that it reads or writes.
    pub fn element(&self) -> Option<&Element> {
        match self {
            Self::Load(element) | Self::Keep(element, _) => Some(element),
            Self::Reduce { trace, .. } => trace.as_ref(),
            _ => None,
        }
    }

    pub fn element_mut(&mut self) -> Option<&mut Element> {
        match self {
            Self::Load(element) | Self::Keep(element, _) => Some(element),
            Self::Reduce { trace, .. } => trace.as_mut(),
            _ => None,
        }
    }

    /// The index arithmetic that it evaluates.
    pub fn dim(&self) -> Option<&Dim> {
        match self {
            Self::Index(dim) | Self::Choose { test: dim, .. } => Some(dim),
            _ => self.element().map(|element| &element.offset),
        }
    }

    pub fn dim_mut(&mut self) -> Option<&mut Dim> {
        match self {
            Self::Index(dim) | Self::Choose { test: dim, .. } => Some(dim),
            _ => self.element_mut().map(|element| &mut element.offset),
        }
    }
}

/// A loop nest with one expression inside, evaluated for the stores that it makes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Stage {
    /// Its own loops, outermost first.
    pub indices: Vec<Index>,
    /// Once compacted, operands come first and the root is last. Before, the root is first.
    pub exprs: Vec<(Expr, DType)>,
}

impl Stage {
    pub fn push(&mut self, expr: Expr, dtype: DType) -> Id {
        self.exprs.push((expr, dtype));
        self.exprs.len() - 1
    }

    /// Adds an operand that is yet to be filled in.
    pub fn open(&mut self, dtype: DType) -> Id {
        self.push(Expr::Same(self.exprs.len()), dtype)
    }

    pub fn root(&self) -> Id {
        self.exprs.len() - 1
    }

    pub fn expr(&self, id: Id) -> &Expr {
        &self.exprs[id].0
    }

    pub fn dtype(&self, id: Id) -> DType {
        self.exprs[id].1
    }

    pub fn dims(&self) -> impl Iterator<Item = &Dim> {
        self.exprs.iter().filter_map(|(expr, _)| expr.dim())
    }

    pub fn elements(&self) -> impl Iterator<Item = &Element> {
        self.exprs.iter().filter_map(|(expr, _)| expr.element())
    }

    pub fn elements_mut(&mut self) -> impl Iterator<Item = &mut Element> {
        self.exprs.iter_mut().filter_map(|(expr, _)| expr.element_mut())
    }

    pub fn map_dims(&mut self, mut change: impl FnMut(&Dim) -> Dim) {
        for dim in self.exprs.iter_mut().filter_map(|(expr, _)| expr.dim_mut()) {
            *dim = change(dim);
        }
    }

    /// The variables that its reductions and lookups bind.
    pub fn bound_indices(&self) -> impl Iterator<Item = &Index> {
        self.exprs.iter().flat_map(|(expr, _)| match expr {
            Expr::Reduce { indices, .. } => &indices[..],
            Expr::Lookup { index, .. } => std::slice::from_ref(index),
            _ => &[],
        })
    }

    /// Keeps what `root` needs, in order, with equal expressions merged.
    pub fn compact(&mut self, root: Id) {
        let mut new: Vec<(Expr, DType)> = Vec::new();
        let mut renamed: Vec<Option<Id>> = vec![None; self.exprs.len()];
        let mut known: FxHashMap<(Expr, DType), Id> = FxHashMap::default();
        let mut pending = vec![root];
        while let Some(&id) = pending.last() {
            let (mut expr, dtype) = self.exprs[id].clone();
            if let Some(open) = expr.operands().into_iter().find(|&id| renamed[id].is_none()) {
                assert_ne!(open, id, "fusion left an operand open");
                pending.push(open);
                continue;
            }
            expr.operands_mut().into_iter().for_each(|id| *id = renamed[*id].unwrap_or(0));
            renamed[id] = Some(match expr {
                Expr::Same(other) => other,
                expr => *known.entry((expr, dtype)).or_insert_with_key(|entry| {
                    new.push(entry.clone());
                    new.len() - 1
                }),
            });
            pending.pop();
        }
        self.exprs = new;
    }

    /// For each expression, whether it depends on `index`.
    pub fn dependents(&self, index: &Index) -> Vec<bool> {
        let mut depends: Vec<bool> = Vec::with_capacity(self.exprs.len());
        for (expr, _) in &self.exprs {
            let own = expr.dim().is_some_and(|dim| dim.mentions(index));
            depends.push(own || expr.operands().into_iter().any(|id| depends[id]));
        }
        depends
    }

    /// `root` and all that it needs, operands first.
    pub fn cone(&self, root: Id) -> Vec<Id> {
        self.cone_within(root, |_| true)
    }

    /// As [`Stage::cone`], without looking inside the expressions that `enters` refuses.
    pub fn cone_within(&self, root: Id, enters: impl Fn(Id) -> bool) -> Vec<Id> {
        let mut needed = vec![false; root + 1];
        needed[root] = true;
        for id in (0..=root).rev() {
            if needed[id] && enters(id) {
                self.expr(id).operands().into_iter().for_each(|operand| needed[operand] = true);
            }
        }
        (0..=root).filter(|&id| needed[id]).collect()
    }
}
