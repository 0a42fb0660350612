//! Division of [`Dim`]s, simplified by what is known of their ranges.

use super::{Atom, Dim, Term};

impl Dim {
    /// Division rounded down, by a divisor that is not negative.
    ///
    /// Dividing by 0 gives 0, except that a common factor cancels: `n * m / m` is `n`.
    pub fn floor_div(&self, divisor: impl Into<Dim>) -> Dim {
        let divisor = divisor.into();
        match (self.as_const(), divisor.as_const()) {
            (_, Some(..=0)) => return Dim::ZERO,
            (_, Some(1)) => return self.clone(),
            (Some(a), Some(b)) => return a.div_euclid(b).into(),
            _ => {}
        }
        self.checked(&divisor, || {
            let (quotient, rest) = self.split_multiples(&divisor);
            Some(quotient + rest.divide_rest(divisor.clone()))
        })
    }

    /// Division rounded up.
    pub fn ceil_div(&self, divisor: impl Into<Dim>) -> Dim {
        let divisor = divisor.into();
        (self + &divisor - 1).floor_div(divisor)
    }

    /// The remainder of [`Dim::floor_div`].
    pub fn modulo(&self, divisor: impl Into<Dim>) -> Dim {
        let divisor = divisor.into();
        self - self.floor_div(&divisor) * divisor
    }

    /// The least multiple of `step` that is at least this.
    pub fn round_up(&self, step: usize) -> Dim {
        self.ceil_div(step) * step
    }

    /// The quotient, if `divisor` is seen to divide this whatever the sizes.
    pub fn exact_div(&self, divisor: &Dim) -> Option<Dim> {
        let (quotient, rest) = self.split_multiples(divisor);
        (rest == 0 && *divisor != 0).then_some(quotient)
    }

    /// `(q, r)` such that this is `q * divisor + r`, with the terms that are multiples in `q`.
    fn split_multiples(&self, divisor: &Dim) -> (Dim, Dim) {
        let exact = !self.has_overflowed() && !divisor.has_overflowed();
        let Some(lead) =
            divisor.all_terms().max_by_key(|term| term.factors.len()).filter(|_| exact)
        else {
            return (Dim::ZERO, self.clone());
        };
        if let Some(by @ 1..) = divisor.as_const() {
            let (whole, rest) = self.terms().iter().cloned().partition(|t| t.coefficient % by == 0);
            let mut whole: Vec<Term> = whole;
            whole.iter_mut().for_each(|term| term.coefficient /= by);
            let quotient = Dim::from_terms(whole, self.constant.div_euclid(by));
            return (quotient, Dim::from_terms(rest, self.constant.rem_euclid(by)));
        }
        let (mut quotient, mut rest) = (Dim::ZERO, self.clone());
        let mut candidates: Vec<Term> = self.all_terms().collect();
        candidates.sort_by_key(|term| std::cmp::Reverse(term.factors.len()));
        for candidate in candidates {
            let current = rest.all_terms().find(|term| term.factors == candidate.factors);
            let Some(part) = current.and_then(|term| divide_term(term, &lead)) else { continue };
            let smaller = &rest - &part * divisor;
            if smaller.terms().len() < rest.terms().len() && !smaller.has_overflowed() {
                (quotient, rest) = (quotient + part, smaller);
            }
        }
        (quotient, rest)
    }

    /// Divides what [`Dim::split_multiples`] left over.
    fn divide_rest(&self, divisor: Dim) -> Dim {
        if *self == 0 || self.is_within(&divisor) {
            return Dim::ZERO;
        }
        // (a / b + c) / d is (a + b * c) / (b * d).
        for term in self.terms() {
            if let ([Atom::Div(a, b)], 1) = (&term.factors[..], term.coefficient) {
                let others = self - Dim::from(term.clone());
                if others == 0 || b.as_const().is_some() {
                    let merged = (a + others * b).floor_div(b * &divisor);
                    if !merged.has_overflowed() {
                        return merged;
                    }
                }
            }
        }
        // (g * a + b) / (g * d) is a / d, when b is in 0..g.
        if let [] | [_] = &divisor.all_terms().collect::<Vec<_>>()[..] {
            let whole = divisor.all_terms().next().map(Dim::from).unwrap_or_default();
            let mut common: Vec<Dim> = self.terms().iter().map(|t| gcd(t, &whole)).collect();
            common.sort_unstable_by(|a, b| b.cmp(a));
            common.dedup();
            for factor in common.iter().filter(|&factor| *factor != 1) {
                let (high, low) = self.split_multiples(factor);
                if let Some(smaller) = divisor.exact_div(factor)
                    && (low == 0 || low.is_within(factor))
                {
                    return high.floor_div(smaller);
                }
            }
        }
        Atom::Div(self.clone(), divisor).into()
    }
}

fn divide_term(mut term: Term, by: &Term) -> Option<Dim> {
    if term.coefficient.checked_rem(by.coefficient)? != 0 {
        return None;
    }
    for factor in &by.factors {
        term.factors.remove(term.factors.iter().position(|own| own == factor)?);
    }
    term.coefficient /= by.coefficient;
    Some(term.into())
}

/// The greatest common factor of a term and a `Dim` of one term.
fn gcd(term: &Term, monomial: &Dim) -> Dim {
    let Some(mut other) = monomial.all_terms().next() else { return Dim::ONE };
    let (mut a, mut b) = (term.coefficient.unsigned_abs(), other.coefficient.unsigned_abs());
    while b != 0 {
        (a, b) = (b, a % b);
    }
    let mut factors = term.factors.clone();
    factors.retain(|factor| {
        let position = other.factors.iter().position(|own| own == factor);
        factor.is_non_negative() && position.map(|at| other.factors.remove(at)).is_some()
    });
    Term { factors, coefficient: i64::try_from(a).unwrap_or(1) }.into()
}
