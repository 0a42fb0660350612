//! Index arithmetic: what must cancel, and that every simplification and proof is sound.

use super::{Atom, Dim, Index};

#[test]
fn a_split_index_joins_again() {
    let (rows, columns) = (Dim::named("rows"), Dim::named("past") + Dim::named("new"));
    let [i, j] =
        [(0, &rows), (1, &columns)].map(|(id, n)| Dim::from(&Index { id, extent: n.clone() }));
    let flat = &i * &columns + &j;
    assert_eq!((flat.floor_div(&columns), flat.modulo(&columns)), (i, j));
    assert_eq!(flat.floor_div(12) * 12 + flat.modulo(12), flat);
    assert_eq!(flat.modulo(64).floor_div(8), flat.floor_div(8).modulo(8));
}

#[test]
fn lanes_of_an_aligned_vector_share_a_quotient() {
    let [vector, lane] =
        [(0, 24), (1, 16)].map(|(id, n)| Dim::from(&Index { id, extent: n.into() }));
    assert_eq!((&vector * 16 + lane).floor_div(64), vector.floor_div(4));
}

/// Proofs about these grow at every step and fail, as for the rows of a padded image of any size.
#[test]
fn nested_remainders_by_sums_keep_their_values() {
    let (m, n) = (Dim::named("m"), Dim::named("n"));
    let position = Dim::from(&Index { id: 0, extent: (&m + 2) * (&n + 1) * 30 });
    let (mut dim, mut value) = (position, 500);
    for more in [9, 5, 1] {
        dim = dim.modulo(&m * 2 + &n + more).minimum(&m * &n);
        value = (value % (3 * 2 + 3 + more)).min(3 * 3);
        let at_point = dim.evaluate(&mut |atom| match atom {
            Atom::Index(_) => Some(500),
            _ => Some(3),
        });
        assert_eq!(at_point, Some(value), "{dim}");
    }
}

struct Random(u64);

impl Random {
    fn below(&mut self, bound: i64) -> i64 {
        self.0 =
            self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as i64 % bound
    }
}

/// A pool of expressions grows by random steps, each beside its value at one random point.
#[test]
fn expressions_over_loop_variables_keep_their_values() {
    for seed in 0..1500 {
        let random = &mut Random(seed);
        let sizes = [1 + random.below(12), 1 + random.below(40)];
        let (m, n) = (Dim::named("0"), Dim::named("1"));
        let extents =
            [(m.clone(), sizes[0]), (&n * &m * 3, sizes[0] * sizes[1] * 3), (8.into(), 8)];
        let points = extents.each_ref().map(|(_, extent)| random.below(*extent));
        let mut pool = vec![(&m + &n + 1, sizes[0] + sizes[1] + 1), (m, sizes[0]), (n, sizes[1])];
        for (id, (extent, _)) in extents.into_iter().enumerate() {
            pool.push((Dim::from(&Index { id: id as u32, extent }), points[id]));
        }
        for _ in 0..9 {
            let number = 1 + random.below(8);
            let mut pick = || pool[random.below(pool.len() as i64) as usize].clone();
            let ((a, x), other) = (pick(), pick());
            let (b, y) = if random.below(2) == 0 { other } else { (number.into(), number) };
            let (dim, value) = match random.below(8) {
                0 => (&a + &b, x + y),
                1 => (&a - &b, x - y),
                2 if x.abs() < 1000 && y.abs() < 1000 => (&a * &b, x * y),
                3 => (a.minimum(&b), x.min(y)),
                4 => (a.maximum(&b), x.max(y)),
                5 if y > 0 && b.is_non_negative() => (a.modulo(&b), x.rem_euclid(y)),
                _ if y > 0 && b.is_non_negative() => (a.floor_div(&b), x.div_euclid(y)),
                _ => continue,
            };
            let at_point = |dim: &Dim| {
                dim.evaluate(&mut |atom| match atom {
                    Atom::Index(index) => Some(points[index.id as usize]),
                    _ => Some(sizes[usize::from(*atom == Atom::Symbol(super::Symbol::new("1")))]),
                })
            };
            assert_eq!(at_point(&dim), Some(value), "{dim} from {a} and {b}, seed {seed}");
            assert!(value >= 0 || !dim.is_non_negative(), "{dim} is {value}, seed {seed}");
            let bound = dim.upper_bound().and_then(|bound| at_point(&bound));
            assert!(
                bound.is_none_or(|bound| value <= bound),
                "{dim} passes its bound, seed {seed}"
            );
            pool.push((dim, value));
        }
    }
}
