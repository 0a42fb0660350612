//! Sums, products, extremes and broadcasting of [`Dim`]s.

use std::ops::{Add, Mul, Neg, Sub};

use super::{Atom, Dim, Term};

impl Dim {
    /// `work`, unless it or either operand overflows.
    pub(super) fn checked(&self, other: &Dim, work: impl FnOnce() -> Option<Dim>) -> Dim {
        let exact = !self.has_overflowed() && !other.has_overflowed();
        exact.then(work).flatten().unwrap_or_else(Dim::overflow)
    }

    fn plus(&self, other: &Dim) -> Dim {
        self.checked(other, || {
            let constant = self.constant.checked_add(other.constant)?;
            Some(match (&self.terms, &other.terms) {
                (terms, None) | (None, terms) => Dim { terms: terms.clone(), constant },
                (Some(a), Some(b)) => Dim::from_terms([&a[..], &b[..]].concat(), constant),
            })
        })
    }

    fn minus(&self, other: &Dim) -> Dim {
        self.plus(&other.scaled(-1))
    }

    fn scaled(&self, by: i64) -> Dim {
        let fits = |term: &Term| term.coefficient.checked_mul(by).is_some();
        let scale = |term: &Term| Term {
            factors: term.factors.clone(),
            coefficient: term.coefficient * by,
        };
        self.checked(self, || match by {
            0 => Some(Dim::ZERO),
            1 => Some(self.clone()),
            _ if !self.terms().iter().all(fits) => None,
            _ => Some(Dim {
                terms: self.terms.as_ref().map(|terms| terms.iter().map(scale).collect()),
                constant: self.constant.checked_mul(by)?,
            }),
        })
    }

    fn times(&self, other: &Dim) -> Dim {
        match (self.as_const(), other.as_const()) {
            (_, Some(by)) => return self.scaled(by),
            (Some(by), _) => return other.scaled(by),
            _ => {}
        }
        self.checked(other, || {
            let mut terms = Vec::new();
            for a in self.all_terms() {
                for mut b in other.all_terms() {
                    b.factors.extend_from_slice(&a.factors);
                    b.factors.sort_unstable();
                    b.coefficient = b.coefficient.checked_mul(a.coefficient)?;
                    terms.push(b);
                }
            }
            Some(Dim::from_terms(terms, 0))
        })
    }

    /// The lesser of two.
    pub fn minimum(&self, other: impl Into<Dim>) -> Dim {
        let (a, b) = sorted(self.clone(), other.into());
        match () {
            () if a.is_at_most(&b) => a,
            () if b.is_at_most(&a) => b,
            () => Atom::Min(a, b).into(),
        }
    }

    /// The greater of two.
    pub fn maximum(&self, other: impl Into<Dim>) -> Dim {
        let (a, b) = sorted(self.clone(), other.into());
        match () {
            () if a.is_at_most(&b) => b,
            () if b.is_at_most(&a) => a,
            () => Atom::Max(a, b).into(),
        }
    }

    /// The size that two axes broadcast to, given that they are equal or one of them is 1.
    pub fn broadcast(&self, other: &Dim) -> Dim {
        let (a, b) = sorted(self.clone(), other.clone());
        match () {
            () if a.has_overflowed() || b.has_overflowed() => Dim::overflow(),
            () if a == 1 || b.absorbs(&a) => b,
            () if b == 1 || a.absorbs(&b) || a.as_const().is_some() => a,
            () if b.as_const().is_some() => b,
            () => Atom::Broadcast(a, b).into(),
        }
    }

    /// Whether this already is a broadcast of `part` with something.
    fn absorbs(&self, part: &Dim) -> bool {
        match (self.as_atom(), part.as_atom()) {
            _ if self == part => true,
            (Some(Atom::Broadcast(..)), Some(Atom::Broadcast(a, b))) => {
                self.absorbs(a) && self.absorbs(b)
            }
            (Some(Atom::Broadcast(a, b)), _) => a.absorbs(part) || b.absorbs(part),
            _ => false,
        }
    }
}

fn sorted(a: Dim, b: Dim) -> (Dim, Dim) {
    if a <= b { (a, b) } else { (b, a) }
}

macro_rules! operators {
    ($($operator:ident $method:ident $inherent:ident),*) => {$(
        impl<T: Into<Dim>> $operator<T> for &Dim {
            type Output = Dim;

            fn $method(self, other: T) -> Dim {
                self.$inherent(&other.into())
            }
        }

        impl<T: Into<Dim>> $operator<T> for Dim {
            type Output = Dim;

            fn $method(self, other: T) -> Dim {
                self.$inherent(&other.into())
            }
        }
    )*};
}

operators!(Add add plus, Sub sub minus, Mul mul times);

impl Neg for &Dim {
    type Output = Dim;

    fn neg(self) -> Dim {
        self.scaled(-1)
    }
}

impl Neg for Dim {
    type Output = Dim;

    fn neg(self) -> Dim {
        self.scaled(-1)
    }
}

impl std::iter::Sum for Dim {
    fn sum<I: Iterator<Item = Dim>>(dims: I) -> Dim {
        let (mut terms, mut constant) = (Vec::new(), 0i64);
        for dim in dims {
            terms.extend_from_slice(dim.terms());
            match constant.checked_add(dim.constant) {
                Some(sum) if !dim.has_overflowed() => constant = sum,
                _ => return Dim::overflow(),
            }
        }
        Dim::from_terms(terms, constant)
    }
}
