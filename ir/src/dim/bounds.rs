//! Proving inequalities between [`Dim`]s.
//!
//! The search replaces one atom at a time by a bound on it, until every term is plainly not
//! negative. It is sound and incomplete: `false` means only that no proof was found.

use std::collections::BTreeMap;

use super::{Atom, Dim, Term};

/// Steps that one proof may take, which keeps the cost of a failed search bounded.
const FUEL: u32 = 48;

/// Factors that a claim may gain during its proof. A step can multiply it by a sum, so fuel alone
/// does not keep it small.
const GROWTH: usize = 64;

impl Atom {
    pub(super) fn is_non_negative(&self) -> bool {
        Lemmas::default().atom_holds(self)
    }
}

impl Dim {
    /// Whether this is proved to be at least 0.
    pub fn is_non_negative(&self) -> bool {
        Search::run(self, &mut Lemmas::default())
    }

    /// Whether this is proved to be at most `other`.
    pub fn is_at_most(&self, other: impl Into<Dim>) -> bool {
        let other = other.into();
        match (self.as_const(), other.as_const()) {
            (Some(a), Some(b)) => a <= b,
            _ => (other - self).is_non_negative(),
        }
    }

    /// Whether this is proved to lie in `0..extent`.
    pub fn is_within(&self, extent: &Dim) -> bool {
        (self + 1).is_at_most(extent) && self.is_non_negative()
    }

    /// Whether this is proved to differ from `other`.
    pub fn differs_from(&self, other: &Dim) -> bool {
        match (self.as_const(), other.as_const()) {
            (Some(a), Some(b)) => a != b,
            _ => (self + 1).is_at_most(other) || (other + 1).is_at_most(self),
        }
    }

    /// An upper bound that mentions no late size and no loop variable, if one is known.
    pub fn upper_bound(&self) -> Option<Dim> {
        self.extreme(true)
    }

    fn extreme(&self, upper: bool) -> Option<Dim> {
        let mut sum = if self.has_overflowed() { self.clone() } else { self.constant.into() };
        for term in self.terms() {
            let upper = upper == (term.coefficient > 0);
            let mut product = Dim::from(term.coefficient);
            for atom in &term.factors {
                if term.factors.len() > 1 && !atom.is_non_negative() {
                    return None;
                }
                let bound = extreme_of(atom, upper)?;
                product = product * if term.factors.len() > 1 { bound.maximum(0) } else { bound };
            }
            sum = sum + product;
        }
        Some(sum)
    }

    fn factor_count(&self) -> usize {
        self.terms().iter().map(|term| term.factors.len()).sum()
    }

    fn varies(&self) -> bool {
        self.is_late() || self.any_atom(&mut |atom| matches!(atom, Atom::Index(_)))
    }
}

fn extreme_of(atom: &Atom, upper: bool) -> Option<Dim> {
    let whole = Dim::from(atom.clone());
    if !whole.varies() {
        return Some(whole);
    }
    let both = |a: &Dim, b: &Dim| (a.extreme(upper), b.extreme(upper));
    match atom {
        Atom::Index(_) | Atom::Symbol(_) | Atom::Broadcast(..) if !upper => Some(Dim::ZERO),
        Atom::Index(index) => Some(index.extent.extreme(true)? - 1),
        Atom::Symbol(symbol) => symbol.bound()?.extreme(true),
        Atom::Div(a, b) if !b.varies() => Some(a.extreme(upper)?.floor_div(b)),
        Atom::Div(a, _) if upper => Some(a.extreme(true)?.maximum(0)),
        Atom::Div(a, _) => Some(a.extreme(false)?.minimum(0)),
        Atom::Min(a, b) => match both(a, b) {
            (Some(a), Some(b)) => Some(a.minimum(b)),
            (a, b) => a.or(b).filter(|_| upper),
        },
        Atom::Max(a, b) | Atom::Broadcast(a, b) => match both(a, b) {
            (Some(a), Some(b)) => Some(a.maximum(b)),
            (a, b) => a.or(b).filter(|_| !upper),
        },
    }
}

/// Which operands of a claim's atoms are proved not negative. Every step asks again, so without
/// this record the cost is exponential in how deeply the atoms nest.
#[derive(Default)]
struct Lemmas(BTreeMap<Dim, bool>);

impl Lemmas {
    fn holds(&mut self, dim: &Dim) -> bool {
        if let Some(&known) = self.0.get(dim) {
            return known;
        }
        let proved = Search::run(dim, self);
        self.0.insert(dim.clone(), proved);
        proved
    }

    fn atom_holds(&mut self, atom: &Atom) -> bool {
        match atom {
            Atom::Index(_) | Atom::Symbol(_) | Atom::Broadcast(..) => true,
            Atom::Div(a, _) => self.holds(a),
            Atom::Min(a, b) => self.holds(a) && self.holds(b),
            Atom::Max(a, b) => self.holds(a) || self.holds(b),
        }
    }
}

/// The search for a proof that one claim is not negative.
struct Search<'a> {
    fuel: u32,
    most_factors: usize,
    lemmas: &'a mut Lemmas,
}

impl Search<'_> {
    fn run(dim: &Dim, lemmas: &mut Lemmas) -> bool {
        Search { fuel: FUEL, most_factors: dim.factor_count() + GROWTH, lemmas }.prove(dim)
    }

    fn prove(&mut self, dim: &Dim) -> bool {
        if let Some(value) = dim.as_const() {
            return value >= 0;
        }
        if dim.has_overflowed() {
            return false;
        }
        let plain = |term: &Term| {
            term.coefficient > 0 && term.factors.iter().all(|atom| self.lemmas.atom_holds(atom))
        };
        if dim.constant >= 0 && dim.terms().iter().all(plain) {
            return true;
        }
        if self.fuel == 0 || dim.factor_count() > self.most_factors || has_counterexample(dim) {
            return false;
        }
        self.fuel -= 1;
        // Compound atoms go first: their bounds bring in variables that may cancel.
        let rank = |atom: &Atom| match atom {
            Atom::Symbol(_) => 0,
            Atom::Index(_) => 1,
            _ => 2,
        };
        let mut places: Vec<(&Term, usize)> =
            dim.terms().iter().flat_map(|t| (0..t.factors.len()).map(move |at| (t, at))).collect();
        places.sort_by_key(|&(term, at)| std::cmp::Reverse(rank(&term.factors[at])));
        places.into_iter().any(|(term, at)| self.fuel > 0 && self.eliminate(dim, term, at))
    }

    /// Tries to prove `dim` with a bound in the place of factor `at` of `term`.
    fn eliminate(&mut self, dim: &Dim, term: &Term, at: usize) -> bool {
        let mut weight = term.clone();
        let atom = weight.factors.remove(at);
        let positive = term.coefficient > 0;
        if positive && matches!(atom, Atom::Index(_) | Atom::Symbol(_)) {
            return false;
        }
        if !weight.factors.iter().all(|atom| self.lemmas.atom_holds(atom)) {
            return false;
        }
        let (rest, weight) = (dim - Dim::from(term.clone()), Dim::from(weight));
        let with = |bound: &Dim| &rest + &weight * bound;
        match &atom {
            Atom::Index(index) => self.prove(&with(&(&index.extent - 1))),
            Atom::Symbol(symbol) => symbol.bound().is_some_and(|bound| self.prove(&with(bound))),
            Atom::Min(a, b) | Atom::Max(a, b) if positive == matches!(atom, Atom::Max(..)) => {
                self.prove(&with(a)) || self.prove(&with(b))
            }
            Atom::Min(a, b) | Atom::Max(a, b) | Atom::Broadcast(a, b) => {
                self.prove(&with(a)) && self.prove(&with(b))
            }
            Atom::Div(a, b) => {
                // Under a loop variable the divisor is an extent of something, so it is not 0.
                let indexed = a.any_atom(&mut |atom| matches!(atom, Atom::Index(_)));
                let nearest = if positive { a - b + 1 } else { a.clone() };
                let relaxed = (indexed || self.lemmas.holds(&(b - 1)))
                    && match weight.exact_div(b) {
                        Some(multiple) => self.prove(&(&rest + multiple * nearest)),
                        None => self.prove(&(&rest * b + &weight * nearest + b - 1)),
                    };
                relaxed
                    || (self.lemmas.holds(a)
                        && self.prove(&with(if positive { &Dim::ZERO } else { a })))
            }
        }
    }
}

/// Evaluates at a few points: most claims that are false are seen to be so at once.
fn has_counterexample(dim: &Dim) -> bool {
    fn sample(dim: &Dim, size: i64, last: bool) -> Option<i64> {
        dim.evaluate(&mut |atom| match atom {
            Atom::Index(index) => {
                let extent = sample(&index.extent, size, last).filter(|&extent| extent > 0)?;
                Some(if last { extent - 1 } else { 0 })
            }
            Atom::Symbol(symbol) => match symbol.bound() {
                Some(bound) => Some(sample(bound, size, last)?.clamp(0, size)),
                None => Some(size),
            },
            _ => None,
        })
    }
    [(1, false), (1021, false), (1021, true), (0, false)]
        .into_iter()
        .any(|(size, last)| sample(dim, size, last).is_some_and(|value| value < 0))
}
