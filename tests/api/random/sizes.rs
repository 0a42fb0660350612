//! The algebra of `Dim` against plain integers.

use proptest::prelude::*;
use tensorkiln_ir::{Atom, Dim, Index};

use super::values::Dice;

/// Random expressions, each beside its value at one point.
struct Point {
    dice: Dice,
    leaves: Vec<(Dim, i64)>,
}

impl Point {
    fn new(seed: u64) -> Self {
        let mut dice = Dice(seed);
        let mut leaves: Vec<_> =
            ["a", "b", "c"].map(|name| (Dim::named(name), dice.size() as i64 % 40)).into();
        for id in 0..3 {
            let (fixed, (named, size)) = (dice.pick(&[2, 3, 4, 6, 8]), dice.pick(&leaves[..3]));
            let (extent, size) = dice.pick(&[
                (fixed.into(), fixed),
                (named.clone(), size),
                (named * fixed, size * fixed),
            ]);
            // A loop of no passes has no variable.
            if size > 0 {
                leaves.push(((&Index { id, extent }).into(), dice.below(size as usize) as i64));
            }
        }
        Self { dice, leaves }
    }

    fn value(&self, size: &Dim) -> Option<i64> {
        size.evaluate(&mut |atom| {
            self.leaves
                .iter()
                .find(|(leaf, _)| leaf.as_atom() == Some(atom))
                .map(|&(_, value)| value)
        })
    }

    fn expression(&mut self, depth: usize) -> (Dim, i64) {
        if depth == 0 {
            let number = self.dice.pick(&[-3, -1, 0, 1, 2, 3, 4, 6, 8, 12]);
            return if self.dice.one_in(3) {
                (number.into(), number)
            } else {
                self.dice.pick(&self.leaves)
            };
        }
        let shallower = self.dice.below(depth);
        let ((a, x), (b, y)) = (self.expression(depth - 1), self.expression(shallower));
        // A divisor is a size, and a common factor of 0 is allowed to cancel.
        let divides = y > 0 && b.is_non_negative() && b.indices().is_empty();
        match self.dice.below(10) {
            0 | 1 => (a + b, x + y),
            2 => (a - b, x - y),
            3 | 4 if x.abs().max(y.abs()) < 10_000 => (a * b, x * y),
            5 if divides => (a.floor_div(b), x.div_euclid(y)),
            6 if divides => (a.modulo(b), x.rem_euclid(y)),
            7 if divides => (a.ceil_div(b), -(-x).div_euclid(y)),
            8 => (a.minimum(b), x.min(y)),
            9 => (a.maximum(b), x.max(y)),
            _ if a.is_non_negative() && b.is_non_negative() && (x == y || x == 1 || y == 1) => {
                (a.broadcast(&b), if x == 1 { y } else { x })
            }
            _ => (a + b, x + y),
        }
    }
}

#[test]
fn overflow_is_never_forgotten() {
    let huge = Dim::named("n") * (1_i64 << 40) * (1_i64 << 40);
    let derived =
        [&huge - &huge, &huge * Dim::ZERO, huge.floor_div(&huge), huge.minimum(3), huge.modulo(7)];
    for size in derived.iter().chain([&huge, &(Dim::from(i64::MAX) + 1 - 1)]) {
        assert!(
            size.has_overflowed() && !size.is_non_negative() && size.eval(&|_| Some(1)).is_none()
        );
    }
}

proptest! {
    #![proptest_config(super::config(3000))]

    #[test]
    fn symbolic_sizes_agree_with_integers(seed in any::<u64>().no_shrink(), depth in 1usize..5) {
        let mut point = Point::new(seed);
        let ((a, x), (b, y)) = (point.expression(depth), point.expression(depth / 2));
        let context = format!("{a} and {b} at {:?}", point.leaves);
        prop_assert_eq!(point.value(&a), Some(x), "{}", context);
        prop_assert!(!a.is_at_most(&b) || x <= y, "a false bound: {}", context);
        prop_assert!(!a.differs_from(&b) || x != y, "a false difference: {}", context);
        prop_assert!(!a.is_non_negative() || x >= 0, "a false sign: {}", context);
        prop_assert!(a.upper_bound().is_none_or(|bound| point.value(&bound) >= Some(x)), "a false upper bound: {}", context);
        if let Some(quotient) = a.exact_div(&b) {
            prop_assert_eq!(point.value(&quotient).map(|quotient| quotient * y), Some(x), "{}", context);
        }
        let (leaf, value) = point.dice.pick(&point.leaves);
        let bound = a.substitute(&mut |atom| (leaf.as_atom() == Some(atom)).then(|| value.into()));
        let by_identity = bound.evaluate(&mut |atom| {
            let is_same = |own: &Dim| match (own.as_atom(), atom) {
                (Some(Atom::Index(own)), Atom::Index(index)) => own.id == index.id,
                (own, _) => own == Some(atom),
            };
            point.leaves.iter().find(|(own, _)| is_same(own)).map(|&(_, value)| value)
        });
        prop_assert_eq!(by_identity, Some(x), "after binding {}: {}", leaf, context);
    }
}
