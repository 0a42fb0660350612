//! Symbolic integers: the sizes of axes, and the index arithmetic of kernels.
//!
//! A [`Dim`] is a polynomial over [`Atom`]s, kept in one canonical order, so equal expressions
//! compare equal. A remainder is written `a - b * (a / b)`, with no atom of its own: splitting an
//! index and joining it again, as a pair of reshapes does, then cancels by plain addition.

mod arithmetic;
mod bounds;
mod divide;
mod print;
mod substitute;
#[cfg(test)]
mod tests;

use std::sync::Arc;

/// A size that is not known when compiling. It is never negative.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Symbol(Arc<SymbolData>);

#[derive(Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct SymbolData {
    late: bool,
    name: Box<str>,
    bound: Option<Dim>,
}

impl Symbol {
    /// A size that the shapes of the inputs give. Equal names are the same size.
    pub fn new(name: &str) -> Self {
        Self(Arc::new(SymbolData { late: false, name: name.into(), bound: None }))
    }

    /// A size that a node defines while the program runs, at most `bound` if there is one.
    /// No other late size of the same graph, nested ones included, may have this name.
    pub fn late(name: &str, bound: Option<Dim>) -> Self {
        Self(Arc::new(SymbolData { late: true, name: name.into(), bound }))
    }

    /// The size's name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Whether a node defines it while the program runs.
    pub fn is_late(&self) -> bool {
        self.0.late
    }

    /// The greatest value it may take.
    pub fn bound(&self) -> Option<&Dim> {
        self.0.bound.as_ref()
    }
}

/// A loop variable of a kernel, in `0..extent`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Index {
    /// Tells it from the kernel's other variables.
    pub id: u32,
    /// One more than its greatest value.
    pub extent: Dim,
}

/// A factor that is not itself a sum or a product.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Atom {
    /// A loop variable.
    Index(Index),
    /// A named size.
    Symbol(Symbol),
    /// Division rounded down. The divisor is never negative, and dividing by 0 gives 0.
    Div(Dim, Dim),
    /// The lesser of two.
    Min(Dim, Dim),
    /// The greater of two.
    Max(Dim, Dim),
    /// The size that two axes broadcast to: the first, unless that is 1.
    Broadcast(Dim, Dim),
}

/// A coefficient times a product of atoms.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Term {
    /// Sorted, and never empty inside a [`Dim`].
    pub factors: Vec<Atom>,
    /// Never 0 inside a [`Dim`].
    pub coefficient: i64,
}

/// A symbolic integer.
///
/// Arithmetic whose numbers leave the range of `i64` gives a value that
/// [has overflowed](Dim::has_overflowed), as does any further arithmetic on that.
#[derive(Clone, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Dim {
    terms: Option<Arc<[Term]>>,
    constant: i64,
}

impl Dim {
    /// The number 0.
    pub const ZERO: Self = Self { terms: None, constant: 0 };
    /// The number 1.
    pub const ONE: Self = Self { terms: None, constant: 1 };

    /// The size called `name` among the inputs' shapes.
    pub fn named(name: &str) -> Self {
        Symbol::new(name).into()
    }

    /// It has an empty list of terms, as no other has, and to what only adds up terms it is huge.
    fn overflow() -> Self {
        Self { terms: Some(Arc::new([])), constant: i64::MAX }
    }

    /// Whether the true value has been lost. Nothing is proved of such a size, it has no value, and
    /// no graph and no kernel may hold one.
    pub fn has_overflowed(&self) -> bool {
        self.terms.as_ref().is_some_and(|terms| terms.is_empty())
    }

    /// The terms, without the constant one.
    pub fn terms(&self) -> &[Term] {
        self.terms.as_deref().unwrap_or_default()
    }

    /// The constant term.
    pub fn constant(&self) -> i64 {
        self.constant
    }

    /// The value, if it is a plain number.
    pub fn as_const(&self) -> Option<i64> {
        self.terms.is_none().then_some(self.constant)
    }

    /// The value, if it is a plain number that is not negative.
    pub fn as_usize(&self) -> Option<usize> {
        self.as_const()?.try_into().ok()
    }

    /// The atom, if this is nothing more.
    pub fn as_atom(&self) -> Option<&Atom> {
        match (self.terms(), self.constant) {
            ([Term { factors, coefficient: 1 }], 0) if factors.len() == 1 => factors.first(),
            _ => None,
        }
    }

    /// The named size, if this is nothing more.
    pub fn as_symbol(&self) -> Option<&Symbol> {
        match self.as_atom()? {
            Atom::Symbol(symbol) => Some(symbol),
            _ => None,
        }
    }

    /// The product of `dims`.
    pub fn product<'a>(dims: impl IntoIterator<Item = &'a Dim>) -> Self {
        dims.into_iter().fold(Self::ONE, |product, dim| product * dim)
    }

    /// Sorts and merges `terms`; those without factors join the constant.
    fn from_terms(mut terms: Vec<Term>, mut constant: i64) -> Self {
        let mut overflowed = false;
        let mut add = |sum: &mut i64, more: i64| match sum.checked_add(more) {
            Some(exact) => *sum = exact,
            None => overflowed = true,
        };
        terms.sort_unstable_by(|a, b| a.factors.cmp(&b.factors));
        terms.dedup_by(|next, kept| {
            let alike = next.factors == kept.factors;
            if alike {
                add(&mut kept.coefficient, next.coefficient);
            }
            alike
        });
        terms.retain(|term| {
            if term.factors.is_empty() {
                add(&mut constant, term.coefficient);
            }
            term.coefficient != 0 && !term.factors.is_empty()
        });
        if overflowed {
            return Self::overflow();
        }
        Self { terms: (!terms.is_empty()).then(|| terms.into()), constant }
    }

    /// Every term, the constant one first.
    fn all_terms(&self) -> impl Iterator<Item = Term> + '_ {
        let constant = Term { factors: Vec::new(), coefficient: self.constant };
        (self.constant != 0).then_some(constant).into_iter().chain(self.terms().iter().cloned())
    }
}

impl From<i64> for Dim {
    fn from(constant: i64) -> Self {
        Self { terms: None, constant }
    }
}

impl From<i32> for Dim {
    fn from(constant: i32) -> Self {
        i64::from(constant).into()
    }
}

impl From<usize> for Dim {
    fn from(constant: usize) -> Self {
        i64::try_from(constant).map_or_else(|_| Self::overflow(), Self::from)
    }
}

impl From<&Dim> for Dim {
    fn from(dim: &Dim) -> Self {
        dim.clone()
    }
}

impl From<Term> for Dim {
    fn from(term: Term) -> Self {
        Self::from_terms(vec![term], 0)
    }
}

impl From<Atom> for Dim {
    fn from(atom: Atom) -> Self {
        if atom.operands().is_some_and(|(a, b)| a.has_overflowed() || b.has_overflowed()) {
            return Self::overflow();
        }
        Term { factors: vec![atom], coefficient: 1 }.into()
    }
}

impl From<Symbol> for Dim {
    fn from(symbol: Symbol) -> Self {
        Atom::Symbol(symbol).into()
    }
}

/// A variable with one value is that value.
impl From<&Index> for Dim {
    fn from(index: &Index) -> Self {
        if index.extent == 1 { Self::ZERO } else { Atom::Index(index.clone()).into() }
    }
}

impl PartialEq<i64> for Dim {
    fn eq(&self, other: &i64) -> bool {
        self.as_const() == Some(*other)
    }
}
