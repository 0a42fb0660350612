//! A recurrence's step as scalar expressions: what one lane does, with its state in registers.

use cranelift_entity::{EntitySet, PrimaryMap, SecondaryMap, entity_impl};
use rustc_hash::FxHashMap;
use tensorkiln_ir::graph::{Binary, apply};
use tensorkiln_ir::{Array, DType, Dim, Index, Op, Origin, Scalar};

use crate::emit::arithmetic::{is_math, is_scalar_only};

/// About the instructions of a math function.
const MATH: usize = 20;

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Id(u32);
entity_impl!(Id, "s");

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Literal(Scalar),
    /// Index arithmetic on the lane, as an `i64`.
    Index(Dim),
    /// What a step begins with.
    State(usize),
    /// An element of one of the kernel's operands. It follows the positions that its index has.
    Load(usize, Vec<Dim>),
    /// Checks a position, counts it from the start, and gives the variable that value.
    Position(Index, Origin),
    /// An elementwise primitive.
    Apply(Op),
    /// Of (a, b, sum): adds one term of a matrix product, which need not be rounded first.
    Term,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Expr {
    pub kind: Kind,
    pub operands: Vec<Id>,
    pub dtype: DType,
}

/// Expressions, each after its operands. Equal ones are merged, and known results are folded.
#[derive(Default)]
pub struct Exprs {
    pub all: PrimaryMap<Id, Expr>,
    known: FxHashMap<Expr, Id>,
}

impl Exprs {
    pub fn push(&mut self, kind: Kind, operands: &[Id], dtype: DType) -> Id {
        let expr = Expr { kind, operands: operands.to_vec(), dtype };
        *self.known.entry(expr).or_insert_with_key(|expr| self.all.push(expr.clone()))
    }

    pub fn literal(&mut self, scalar: Scalar) -> Id {
        self.push(Kind::Literal(scalar), &[], scalar.dtype())
    }

    pub fn as_literal(&self, id: Id) -> Option<Scalar> {
        if let Kind::Literal(scalar) = self.all[id].kind { Some(scalar) } else { None }
    }

    /// `op` of `operands`, which is a `dtype`. Folding changes no bit.
    pub fn apply(&mut self, op: &Op, operands: &[Id], dtype: DType) -> Id {
        let literals: Option<Vec<Array>> =
            operands.iter().map(|&id| self.as_literal(id).map(Array::scalar)).collect();
        if let Some(Ok(known)) = literals.map(|all| apply(op, &Vec::from_iter(&all))) {
            return self.literal(known.get(0));
        }
        let is = |id, number| self.as_literal(id) == Some(Scalar::from_f64(dtype, number));
        let is_bool = dtype == DType::Bool;
        match (op, operands) {
            (Op::Cast(_), &[x]) if self.all[x].dtype == dtype => return x,
            (Op::Select, &[_, a, b]) if a == b => return a,
            (Op::Select, &[which, a, b]) if let Some(known) = self.as_literal(which) => {
                return if known.bits() != 0 { a } else { b };
            }
            (Op::Binary(function), &[a, b]) => {
                for (x, other) in [(a, b), (b, a)] {
                    match function {
                        Binary::Add if is(other, -0.0) => return x,
                        Binary::Mul if is(other, 1.0) => return x,
                        Binary::And if is_bool && is(other, 1.0) => return x,
                        Binary::Or if is_bool && is(other, 0.0) => return x,
                        Binary::And if is_bool && is(other, 0.0) => return other,
                        Binary::Or if is_bool && is(other, 1.0) => return other,
                        _ => {}
                    }
                }
            }
            _ => {}
        }
        self.push(Kind::Apply(op.clone()), operands, dtype)
    }

    pub fn binary(&mut self, function: Binary, a: Id, b: Id) -> Id {
        self.apply(&Op::Binary(function), &[a, b], self.all[a].dtype)
    }

    /// `sum + a * b`.
    pub fn term(&mut self, a: Id, b: Id, sum: Id) -> Id {
        let (product, dtype) = (self.binary(Binary::Mul, a, b), self.all[sum].dtype);
        let is_folded = [a, b].contains(&product) || self.as_literal(product).is_some();
        match is_folded || !dtype.is_float() {
            true => self.binary(Binary::Add, sum, product),
            false => self.push(Kind::Term, &[a, b, sum], dtype),
        }
    }
}

/// One number of the state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct State {
    /// Its [`Kind::State`].
    pub current: Id,
    /// A load or a literal.
    pub initial: Id,
    pub next: Id,
    /// Whether it differs between lanes.
    pub varies: bool,
}

/// The elements of a result, which has the lanes as its last axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Output {
    pub elements: Vec<Id>,
    /// Whether every step stores them, at its place along the first axis. Otherwise they are the
    /// state after the last.
    pub is_stacked: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Program {
    pub exprs: PrimaryMap<Id, Expr>,
    pub states: Vec<State>,
    pub outputs: Vec<Output>,
    pub lane: Index,
    pub step: Index,
    pub reverse: bool,
}

impl Program {
    /// The program with only what its outputs follow from.
    pub fn pruned(mut self) -> Self {
        let mut live = EntitySet::new();
        let mut pending: Vec<Id> = self.outputs.iter().flat_map(|it| it.elements.clone()).collect();
        while let Some(id) = pending.pop() {
            if live.insert(id) {
                pending.extend(&self.exprs[id].operands);
                if let Kind::State(at) = self.exprs[id].kind {
                    pending.extend([self.states[at].initial, self.states[at].next]);
                }
            }
        }
        let (mut exprs, mut states) = (PrimaryMap::new(), Vec::new());
        let mut renamed: SecondaryMap<Id, Id> = SecondaryMap::with_default(Id(0));
        for (id, mut expr) in self.exprs.into_iter().filter(|(id, _)| live.contains(*id)) {
            expr.operands.iter_mut().for_each(|operand| *operand = renamed[*operand]);
            if let Kind::State(at) = &mut expr.kind {
                states.push(self.states[std::mem::replace(at, states.len())]);
            }
            renamed[id] = exprs.push(expr);
        }
        let of_states =
            states.iter_mut().flat_map(|it| [&mut it.current, &mut it.initial, &mut it.next]);
        let stored = self.outputs.iter_mut().flat_map(|output| &mut output.elements);
        of_states.chain(stored).for_each(|id| *id = renamed[*id]);
        Self { exprs, states, ..self }
    }

    /// About the arithmetic instructions of one step.
    pub fn size(&self) -> usize {
        let cost = |expr: &Expr| match &expr.kind {
            Kind::Apply(op) if is_math(op, expr.dtype) || is_scalar_only(op, expr.dtype) => MATH,
            Kind::Apply(_) | Kind::Term | Kind::Position(..) => 1,
            _ => 0,
        };
        self.exprs.values().map(cost).sum()
    }

    /// The place of element `at` of `output` in its result.
    pub fn offset(&self, output: &Output, at: usize) -> Dim {
        let step = if output.is_stacked { Dim::from(&self.step) } else { Dim::ZERO };
        (step * output.elements.len() + at) * &self.lane.extent + Dim::from(&self.lane)
    }
}
