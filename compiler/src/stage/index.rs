//! Index arithmetic: where a view reads its operand, and what an index says of its variables.

use tensorkiln_ir::limits::MAX_TENSOR_BYTES;
use tensorkiln_ir::{Atom, Dim, Graph, Index, Op, Symbol, Value};

/// The size that cost models assume for a symbolic one.
const USUAL_SIZE: i64 = 64;

/// A number to stand for `dim` in a cost model.
pub fn estimate(dim: &Dim) -> f64 {
    let value =
        dim.evaluate(&mut |atom| Some(if let Atom::Index(_) = atom { 0 } else { USUAL_SIZE }));
    value.map_or(1e18, |value| value.max(0) as f64)
}

/// The least that `dim` is likely to be: its value if each symbolic size is 1.
pub fn fewest(dim: &Dim) -> f64 {
    dim.evaluate(&mut |_| Some(1)).map_or(0.0, |value| value.max(0) as f64)
}

/// The number of combinations of `indices`.
pub fn count(indices: &[Index]) -> Dim {
    Dim::product(indices.iter().map(|index| &index.extent))
}

/// The row-major position of `index` in `shape`.
pub fn flatten(index: &[Dim], shape: &[Dim]) -> Dim {
    index.iter().zip(shape).fold(Dim::ZERO, |flat, (at, size)| flat * size + at)
}

/// The index at the row-major position `flat` of `shape`.
pub fn unflatten(flat: &Dim, shape: &[Dim]) -> Vec<Dim> {
    let first = shape.iter().position(|size| *size != 1).unwrap_or(0);
    let digit = |axis: usize| {
        let quotient = flat.floor_div(Dim::product(&shape[axis + 1..]));
        match () {
            () if shape[axis] == 1 => Dim::ZERO,
            () if axis == first => quotient,
            () => &quotient - flat.floor_div(Dim::product(&shape[axis..])) * &shape[axis],
        }
    };
    (0..shape.len()).map(digit).collect()
}

/// Converts an index between two shapes of one tensor, keeping apart the axes that can stay so.
fn reshaped(index: &[Dim], shape: &[Dim], to: &[Dim]) -> Vec<Dim> {
    let (mut result, mut from) = (Vec::new(), 0);
    for end in 1..=shape.len() {
        let (count, done) = (Dim::product(&shape[from..end]), result.len());
        let found = (done..=to.len()).find(|&last| Dim::product(&to[done..last]) == count);
        if let Some(last) = found.filter(|_| count != 0 && end < shape.len()) {
            result
                .extend(unflatten(&flatten(&index[from..end], &shape[from..end]), &to[done..last]));
            from = end;
        }
    }
    result.extend(unflatten(&flatten(&index[from..], &shape[from..]), &to[result.len()..]));
    result
}

/// Where an axis of `size` is read when it is broadcast to `full` and that is read `at`.
pub fn broadcast(at: &Dim, size: &Dim, full: &Dim) -> Dim {
    // The factor is 0 for a size of 1 and else 1, chosen when the program runs.
    if size == full { at.clone() } else { at * size.floor_div(2).minimum(1) }
}

/// The element of its operand that the view `value` has at `index`.
pub fn through_view(graph: &Graph, value: Value, index: &[Dim]) -> Vec<Dim> {
    let node = &graph[value];
    let source = graph.shape(node.operands[0]);
    let mut inner = index.to_vec();
    match &node.op {
        Op::Reshape(shape) => inner = reshaped(index, shape, source),
        Op::Permute(order) => {
            order.iter().zip(index).for_each(|(&axis, at)| inner[axis] = at.clone())
        }
        Op::Broadcast(shape) => {
            inner = (0..shape.len()).map(|a| broadcast(&index[a], &source[a], &shape[a])).collect();
        }
        // No axis is long enough for a second element.
        Op::Slice { axis, start, step, .. } if step.unsigned_abs() >= MAX_TENSOR_BYTES as u64 => {
            inner[*axis] = start.clone();
        }
        Op::Slice { axis, start, step, .. } => inner[*axis] = start + &index[*axis] * *step,
        Op::Windows { axis, window } => {
            let tap = inner.remove(axis + 1);
            inner[*axis] = &index[*axis] * window.stride + tap * window.dilation;
        }
        _ => {}
    }
    inner
}

/// The number of atoms in an index, which chains of reshapes can make grow without end.
pub fn complexity(index: &[Dim]) -> usize {
    let mut atoms = 0;
    index.iter().for_each(|dim| dim.for_each_atom(|_| atoms += 1));
    atoms
}

/// Whether code could overflow while it finds the element at `index` of `shape`. In a chain of views,
/// each division can multiply the numbers in an index, though its value stays small.
pub fn may_overflow(index: &[Dim], shape: &[Dim]) -> bool {
    /// How far above a tensor's size its arithmetic may go. With the limit on sizes, that is 2^62.
    const HEADROOM: f64 = 65536.0;
    let divides = |dim: &Dim| dim.any_atom(&mut |atom| matches!(atom, Atom::Div(..)));
    if !index.iter().any(divides) {
        return index.iter().any(Dim::has_overflowed);
    }
    let (offset, count) = (flatten(index, shape), Dim::product(shape));
    let extents: Vec<Dim> = offset.indices().into_iter().map(|index| index.extent).collect();
    let mut symbols = offset.symbols();
    symbols.extend(extents.iter().flat_map(Dim::symbols));
    symbols.sort_unstable();
    symbols.dedup();
    // A polynomial outgrows a tensor's size, if ever, where one named size is as large as can be.
    symbols.iter().map(Some).chain([None]).any(|large| {
        let size = |symbol: &Symbol| if Some(symbol) == large { 1e12 } else { 2.0 };
        let points: f64 = extents.iter().map(|extent| extent.reach(&size)).product();
        offset.reach(&size) > HEADROOM * count.reach(&size).max(points).max(1e6)
    })
}

/// A variable and its stride.
type Digit = (Index, Dim);

/// The variables of `dim` with their strides, if it numbers their combinations one after another.
/// Also the number of combinations, and the first number.
pub fn digits(dim: &Dim) -> Option<(Vec<Digit>, Dim, Dim)> {
    let (mut open, mut base) = (Vec::new(), dim.clone());
    for index in dim.indices() {
        let (rest, stride) = base.linear_in(&index)?;
        open.push((index, stride));
        base = rest;
    }
    let (mut digits, mut count) = (Vec::new(), Dim::ONE);
    while !open.is_empty() {
        let (index, stride) =
            open.swap_remove(open.iter().position(|(_, stride)| *stride == count)?);
        count = count * &index.extent;
        digits.push((index, stride));
    }
    Some((digits, count, base))
}

/// Splits `offset` in the part without `k` and the part with nothing but `k`.
pub fn separate(offset: &Dim, k: &Index) -> Option<(Dim, Dim)> {
    let terms = offset.terms().iter().map(|term| Dim::from(term.clone()));
    let along: Dim = terms.filter(|term| term.mentions(k)).sum();
    along.indices().iter().all(|index| index == k).then(|| (offset - &along, along))
}

/// The divisors that `index` alone is divided by in `dim`.
pub fn divisors(dim: &Dim, index: &Index) -> Vec<Dim> {
    let (mut found, alone) = (Vec::new(), Dim::from(index));
    dim.for_each_atom(|atom| match atom {
        Atom::Div(a, b) if *a == alone && !found.contains(b) => found.push(b.clone()),
        _ => {}
    });
    found
}

/// Whether `dim` is seen to be a multiple of `step`.
pub fn is_multiple(dim: &Dim, step: usize) -> bool {
    let whole = |atom: &Atom| match atom {
        Atom::Min(a, b) | Atom::Max(a, b) => is_multiple(a, step) && is_multiple(b, step),
        _ => false,
    };
    let divides = |number: i64| number % step as i64 == 0;
    divides(dim.constant())
        && dim
            .terms()
            .iter()
            .all(|term| divides(term.coefficient) || term.factors.iter().any(whole))
}

/// `dim` with `index` replaced by an outer and an inner variable of these extents, and those two.
pub fn split(dim: &Dim, index: &Index, [outer, inner]: [Dim; 2]) -> (Dim, [Index; 2]) {
    let unused = dim.indices().iter().fold(index.id, |id, other| id.max(other.id)) + 1;
    let (outer, inner) =
        (Index { id: unused + 1, extent: outer }, Index { id: unused, extent: inner });
    (dim.with(index, &(Dim::from(&outer) * &inner.extent + &inner)), [outer, inner])
}

/// Cuts `k` into runs of one length along which `offset` is linear. Gives the length and stride.
pub fn runs(offset: &Dim, k: &Index) -> Option<(Dim, Dim)> {
    if k.extent == 0 {
        return Some((Dim::ZERO, Dim::ZERO));
    }
    let mut lengths = divisors(offset, k);
    lengths.insert(0, k.extent.clone());
    lengths.into_iter().find_map(|length| {
        let (split, [_, word]) = split(offset, k, [k.extent.exact_div(&length)?, length.clone()]);
        let (_, stride) = split.linear_in(&word)?;
        stride.indices().is_empty().then_some((length, stride))
    })
}
