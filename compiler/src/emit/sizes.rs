//! Evaluates [`Dim`]s in kernel IR.

use std::rc::Rc;

use rustc_hash::FxHashMap;
use tensorkiln_ir::kernel::{Access, BinaryOp, Builder, CompareOp, Conversion, Lane, Type, Var};
use tensorkiln_ir::{Atom, Dim, Index, Symbol};

/// The values that sizes and loop variables have at the point being emitted.
#[derive(Default)]
pub struct SizeVars {
    values: FxHashMap<Symbol, Var>,
    /// The memory that holds the sizes that change while the program runs, and where each is.
    frame: Option<(Var, Rc<FxHashMap<Symbol, usize>>)>,
    indices: FxHashMap<u32, Var>,
    /// Whether a size that had overflowed was emitted, which makes the code wrong.
    pub has_overflowed: bool,
}

impl SizeVars {
    pub fn define(&mut self, symbol: Symbol, value: Var) {
        self.values.insert(symbol, value);
    }

    /// Says where the late sizes are kept.
    pub fn keep_in(&mut self, frame: Var, offsets: Rc<FxHashMap<Symbol, usize>>) {
        self.frame = Some((frame, offsets));
    }

    /// The memory of a late size.
    pub fn cell(&self, b: &mut Builder, symbol: &Symbol) -> Access {
        let (frame, offsets) = self.frame.as_ref().expect("only the entry function has late sizes");
        Access::at(b.plus(*frame, offsets[symbol] as i64), 0)
    }

    pub fn bind(&mut self, index: &Index, value: Var) {
        self.indices.insert(index.id, value);
    }

    pub fn emit(&mut self, b: &mut Builder, dim: &Dim) -> Var {
        self.sum(b, Vec::new(), dim)
    }

    /// `base + dim`.
    pub fn offset(&mut self, b: &mut Builder, base: Var, dim: &Dim) -> Var {
        self.sum(b, vec![base], dim)
    }

    /// Combines the outermost values first, so that as much as can leaves the inner loops.
    fn sum(&mut self, b: &mut Builder, mut parts: Vec<Var>, dim: &Dim) -> Var {
        self.has_overflowed |= dim.has_overflowed();
        for term in dim.terms() {
            let mut factors: Vec<Var> =
                term.factors.iter().map(|atom| self.atom(b, atom)).collect();
            factors.sort_by_key(|&factor| b.depth_of(factor));
            let coefficient = b.int(term.coefficient);
            parts.push(
                factors.into_iter().fold(coefficient, |product, factor| b.mul(product, factor)),
            );
        }
        parts.sort_by_key(|&part| b.depth_of(part));
        let zero = b.int(0);
        let sum = parts.into_iter().fold(zero, |sum, part| b.add(sum, part));
        b.plus(sum, dim.constant())
    }

    fn atom(&mut self, b: &mut Builder, atom: &Atom) -> Var {
        let (left, right) = match atom {
            Atom::Index(index) => return self.indices[&index.id],
            Atom::Symbol(symbol) => {
                return self.values.get(symbol).copied().unwrap_or_else(|| {
                    let cell = self.cell(b, symbol);
                    b.load(Type::I64, cell)
                });
            }
            Atom::Div(x, y) | Atom::Min(x, y) | Atom::Max(x, y) | Atom::Broadcast(x, y) => (x, y),
        };
        let (x, y) = (self.emit(b, left), self.emit(b, right));
        match atom {
            Atom::Min(..) => b.min(x, y),
            Atom::Max(..) => b.max(x, y),
            Atom::Broadcast(..) => {
                let is_one = b.compare_to(CompareOp::Eq, x, 1);
                b.select(is_one, y, x)
            }
            _ => {
                // For a negative x, x / y rounded down is the complement of (complement of x) / y.
                let sign = if left.is_non_negative() {
                    b.int(0)
                } else {
                    b.immediate(BinaryOp::Shr, x, 63)
                };
                let magnitude = b.xor(x, sign);
                let quotient = b.div(magnitude, y);
                let quotient = b.xor(quotient, sign);
                let (undefined, zero) = (b.compare_to(CompareOp::Le, y, 0), b.int(0));
                b.select(undefined, zero, quotient)
            }
        }
    }

    /// About the value of `dim`, as an `f64` that cannot overflow.
    pub fn approximate(&mut self, b: &mut Builder, dim: &Dim) -> Var {
        let ty = Lane::F64.by(1);
        let mut sum = b.number(ty, dim.constant() as f64);
        for term in dim.terms() {
            let mut product = b.number(ty, term.coefficient as f64);
            for atom in &term.factors {
                let factor = match (atom, atom.operands()) {
                    (Atom::Div(..) | Atom::Max(..), Some((x, y))) => {
                        let (x, y, one) =
                            (self.approximate(b, x), self.approximate(b, y), b.number(ty, 1.0));
                        let divisor = b.max(y, one);
                        if let Atom::Div(..) = atom { b.div(x, divisor) } else { b.max(x, y) }
                    }
                    _ => {
                        let exact = self.atom(b, atom);
                        b.convert(Conversion::Signed, exact, Lane::F64)
                    }
                };
                product = b.mul(product, factor);
            }
            sum = b.add(sum, product);
        }
        sum
    }
}
