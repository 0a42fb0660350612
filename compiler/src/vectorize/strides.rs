//! How a stage's addresses and tests change along one variable.

use tensorkiln_ir::{Atom, Dim, Index};

use crate::stage::index::split;
use crate::stage::{Expr, ExprId, Stage};

/// The widest stride that is loaded whole and shuffled, as for interleaved channels.
pub const MAX_SHUFFLED_STRIDE: i64 = 4;

/// How `offset` changes from lane to lane, if evenly, in a vector of `width` values of `index`.
pub fn lane_stride(offset: &Dim, index: &Index, width: usize, aligned: bool) -> Option<Dim> {
    if let Some((_, stride)) = offset.linear_in(index) {
        return Some(stride);
    }
    // A division by a multiple of the width is the same in all lanes of an aligned vector.
    let extents = aligned.then(|| [index.extent.ceil_div(width), width.into()])?;
    let (split, [vector, lane]) = split(offset, index, extents);
    split.linear_in(&lane).map(|(_, stride)| stride).filter(|stride| !stride.mentions(&vector))
}

/// The factors of `stride` that are 0 where an operand is broadcast at run time, and otherwise 1.
fn broadcast_factors(stride: &Dim) -> Vec<Atom> {
    let factors = stride.terms().iter().flat_map(|term| &term.factors);
    let is_factor = |atom: &&Atom| match atom {
        Atom::Min(one, other) => *one == 1 && other.indices().is_empty(),
        _ => false,
    };
    factors.filter(is_factor).cloned().collect()
}

/// `dim` where each of `ones` is 1.
pub fn assuming(dim: &Dim, ones: &[Atom]) -> Dim {
    if ones.is_empty() {
        dim.clone()
    } else {
        dim.substitute(&mut |atom| ones.contains(atom).then_some(Dim::ONE))
    }
}

/// Where a test changes as a variable rises, and whether it holds from there on.
pub struct Boundary {
    pub at: Dim,
    pub test: Dim,
    pub holds_above: bool,
}

/// The boundaries of the tests under `body` that depend on `index`, in order, if they have one.
pub fn boundaries(stage: &Stage, body: ExprId, index: &Index) -> Option<Vec<Boundary>> {
    let subtree = stage.subtree(body);
    let is_inner =
        |other: &Index| subtree.iter().any(|&id| stage.expr(id).bound_indices().contains(other));
    let mut found: Vec<Boundary> = Vec::new();
    for &id in &subtree {
        let Expr::If { test, .. } = stage.expr(id) else { continue };
        if !test.mentions(index) {
            continue;
        }
        let (base, slope) =
            test.linear_in(index).filter(|(base, _)| !base.indices().iter().any(is_inner))?;
        let at = match slope.as_const()? {
            slope @ 1.. => (-base).ceil_div(slope),
            slope => base.floor_div(-slope) + 1,
        };
        let place = found.iter().position(|other| !other.at.is_at_most(&at)).unwrap_or(found.len());
        if found.get(place).is_some_and(|next| !at.is_at_most(&next.at)) {
            return None;
        }
        found.insert(
            place,
            Boundary { at, test: test.clone(), holds_above: slope.is_non_negative() },
        );
    }
    Some(found)
}

/// The broadcast factors in the strides along `index`.
pub fn factors_along(stage: &Stage, body: ExprId, index: &Index) -> Vec<Atom> {
    let dims = stage.subtree(body).into_iter().filter_map(|id| stage.expr(id).dim());
    let strides = dims.filter_map(|dim| dim.linear_in(index));
    let mut factors: Vec<Atom> =
        strides.flat_map(|(_, stride)| broadcast_factors(&stride)).collect();
    factors.sort_unstable();
    factors.dedup();
    factors
}

/// Whether some element under `body` is fetched or stored one lane at a time along `index`.
pub fn is_scattered(stage: &Stage, body: ExprId, index: &Index, ones: &[Atom]) -> bool {
    let dims = stage.subtree(body).into_iter().filter_map(|id| stage.expr(id).dim());
    let mut strides = dims.filter_map(|dim| assuming(dim, ones).linear_in(index));
    strides.any(|(_, stride)| stride.as_const().is_none_or(|it| it > MAX_SHUFFLED_STRIDE))
}
