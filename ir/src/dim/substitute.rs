//! Looking inside a [`Dim`]: searching, evaluating and replacing its variables.

use super::{Atom, Dim, Index, Symbol, Term};

impl Atom {
    /// The two operands of a compound atom.
    pub fn operands(&self) -> Option<(&Dim, &Dim)> {
        match self {
            Atom::Index(_) | Atom::Symbol(_) => None,
            Atom::Div(a, b) | Atom::Min(a, b) | Atom::Max(a, b) | Atom::Broadcast(a, b) => {
                Some((a, b))
            }
        }
    }

    /// Whether `test` holds of this atom or of one inside it.
    pub fn any(&self, test: &mut dyn FnMut(&Atom) -> bool) -> bool {
        test(self) || self.operands().is_some_and(|(a, b)| a.any_atom(test) || b.any_atom(test))
    }

    /// Whether `index` occurs in this atom.
    pub fn mentions(&self, index: &Index) -> bool {
        self.any(&mut |atom| matches!(atom, Atom::Index(own) if own.id == index.id))
    }
}

impl Dim {
    /// Whether `test` holds of any atom, at any depth. Extents and bounds are not searched.
    pub fn any_atom(&self, test: &mut dyn FnMut(&Atom) -> bool) -> bool {
        self.terms().iter().flat_map(|term| &term.factors).any(|atom| atom.any(test))
    }

    /// Calls `visit` on every atom, at any depth.
    pub fn for_each_atom(&self, mut visit: impl FnMut(&Atom)) {
        self.any_atom(&mut |atom| {
            visit(atom);
            false
        });
    }

    /// The named sizes that occur, each once.
    pub fn symbols(&self) -> Vec<Symbol> {
        let mut found = Vec::new();
        self.for_each_atom(|atom| match atom {
            Atom::Symbol(symbol) if !found.contains(symbol) => found.push(symbol.clone()),
            _ => {}
        });
        found
    }

    /// The loop variables that occur, each once.
    pub fn indices(&self) -> Vec<Index> {
        let mut found = Vec::new();
        self.for_each_atom(|atom| match atom {
            Atom::Index(index) if !found.contains(index) => found.push(index.clone()),
            _ => {}
        });
        found
    }

    /// Whether this depends on a size that is defined while the program runs.
    pub fn is_late(&self) -> bool {
        self.any_atom(&mut |atom| matches!(atom, Atom::Symbol(symbol) if symbol.is_late()))
    }

    /// Whether `index` occurs.
    pub fn mentions(&self, index: &Index) -> bool {
        self.terms().iter().flat_map(|term| &term.factors).any(|atom| atom.mentions(index))
    }

    /// `(base, stride)` such that this is `base + stride * index`, with `index` in neither.
    pub fn linear_in(&self, index: &Index) -> Option<(Dim, Dim)> {
        if self.has_overflowed() {
            return None;
        }
        let (mut base, mut stride) = (Vec::new(), Vec::new());
        for term in self.terms() {
            let (own, factors): (Vec<_>, _) =
                term.factors.iter().cloned().partition(|atom| atom.mentions(index));
            match own[..] {
                [] => base.push(term.clone()),
                [Atom::Index(_)] => stride.push(Term { factors, coefficient: term.coefficient }),
                _ => return None,
            }
        }
        Some((Dim::from_terms(base, self.constant), Dim::from_terms(stride, 0)))
    }

    /// The value, given those of the named sizes. `None` if one is missing, or on overflow.
    pub fn eval(&self, size: &impl Fn(&Symbol) -> Option<i64>) -> Option<i64> {
        self.evaluate(&mut |atom| match atom {
            Atom::Symbol(symbol) => size(symbol),
            _ => None,
        })
    }

    /// The value, given those of the named sizes and the loop variables.
    pub fn evaluate(&self, leaf: &mut dyn FnMut(&Atom) -> Option<i64>) -> Option<i64> {
        let mut sum = (!self.has_overflowed()).then_some(self.constant)?;
        for term in self.terms() {
            let mut product = term.coefficient;
            for atom in &term.factors {
                let value = match atom.operands() {
                    None => leaf(atom)?,
                    Some((a, b)) => match (atom, a.evaluate(leaf)?, b.evaluate(leaf)?) {
                        (Atom::Div(..), _, ..=0) => 0,
                        (Atom::Div(..), a, b) => a.div_euclid(b),
                        (Atom::Min(..), a, b) => a.min(b),
                        (Atom::Max(..), a, b) => a.max(b),
                        (_, 1, b) => b,
                        (_, a, _) => a,
                    },
                };
                product = product.checked_mul(value)?;
            }
            sum = sum.checked_add(product)?;
        }
        Some(sum)
    }

    /// About the largest magnitude that evaluating this meets, with the named sizes at these values
    /// and each loop variable at its end. Code evaluates in wrapping arithmetic, which needs 2^63.
    pub fn reach(&self, size: &dyn Fn(&Symbol) -> f64) -> f64 {
        let mut steps = 0.0;
        self.magnitude(size, &mut steps).max(steps)
    }

    fn magnitude(&self, size: &dyn Fn(&Symbol) -> f64, steps: &mut f64) -> f64 {
        let mut sum =
            if self.has_overflowed() { f64::INFINITY } else { (self.constant as f64).abs() };
        for term in self.terms() {
            let factors = term.factors.iter().map(|atom| match atom {
                Atom::Index(index) => index.extent.magnitude(size, steps),
                Atom::Symbol(symbol) => size(symbol),
                Atom::Div(a, b) | Atom::Min(a, b) | Atom::Max(a, b) | Atom::Broadcast(a, b) => {
                    let (left, right) = (a.magnitude(size, steps), b.magnitude(size, steps));
                    *steps = steps.max(left).max(right);
                    match atom {
                        Atom::Div(..) => (left / right.max(1.0)).ceil(),
                        Atom::Min(..) if a.is_plainly_positive() && b.is_plainly_positive() => {
                            left.min(right)
                        }
                        _ => left.max(right),
                    }
                }
            });
            sum += factors.product::<f64>() * (term.coefficient as f64).abs();
        }
        sum
    }

    fn is_plainly_positive(&self) -> bool {
        self.constant >= 0 && self.terms().iter().all(|term| term.coefficient > 0)
    }

    /// Replaces each atom for which `replace` has an answer, and simplifies.
    pub fn substitute(&self, replace: &mut dyn FnMut(&Atom) -> Option<Dim>) -> Dim {
        self.rewritten(replace).unwrap_or_else(|| self.clone())
    }

    /// Replaces one loop variable.
    pub fn with(&self, index: &Index, value: &Dim) -> Dim {
        self.substitute(&mut |atom| match atom {
            Atom::Index(own) if own.id == index.id => Some(value.clone()),
            _ => None,
        })
    }

    /// `None` if nothing changed.
    fn rewritten(&self, replace: &mut dyn FnMut(&Atom) -> Option<Dim>) -> Option<Dim> {
        let atoms = self.terms().iter().flat_map(|term| &term.factors);
        let changes: Vec<Option<Dim>> = atoms.map(|atom| rewrite_atom(atom, replace)).collect();
        if changes.iter().all(Option::is_none) {
            return None;
        }
        let mut changes = changes.into_iter();
        let terms = self.terms().iter().map(|term| {
            let (mut kept, mut product) = (Vec::new(), Dim::ONE);
            for (atom, change) in term.factors.iter().zip(&mut changes) {
                match change {
                    Some(new) => product = product * new,
                    None => kept.push(atom.clone()),
                }
            }
            product * Term { factors: kept, coefficient: term.coefficient }
        });
        Some(terms.sum::<Dim>() + self.constant)
    }
}

fn rewrite_atom(atom: &Atom, replace: &mut dyn FnMut(&Atom) -> Option<Dim>) -> Option<Dim> {
    if let Some(new) = replace(atom) {
        return Some(new);
    }
    let (a, b) = match atom {
        Atom::Index(index) => {
            return Some(
                (&Index { id: index.id, extent: index.extent.rewritten(replace)? }).into(),
            );
        }
        Atom::Symbol(symbol) => {
            let bound = symbol.bound()?.rewritten(replace)?;
            return Some(Symbol::late(symbol.name(), Some(bound)).into());
        }
        _ => atom.operands()?,
    };
    let (a, b) = match (a.rewritten(replace), b.rewritten(replace)) {
        (None, None) => return None,
        (new_a, new_b) => (new_a.unwrap_or_else(|| a.clone()), new_b.unwrap_or_else(|| b.clone())),
    };
    Some(match atom {
        Atom::Div(..) => a.floor_div(b),
        Atom::Min(..) => a.minimum(b),
        Atom::Max(..) => a.maximum(b),
        _ => a.broadcast(&b),
    })
}
