//! Reading a tensor's value while its graph is built: as numbers where it decides a rank or an axis, and as
//! sizes, late ones if need be, where it decides only how long an axis is.

use rustc_hash::{FxHashMap, FxHashSet};
use tensorkiln_ir::graph::{Port, evaluate};
use tensorkiln_ir::limits::{MAX_FOLDING_WORK, MAX_SEQUENCE, MAX_SIZE_ATOMS, MAX_SIZE_TERMS};
use tensorkiln_ir::{Array, Bytes, DType, Dim, Error, Graph, Op, Result, Value, bail, ensure};

use crate::Builder;

/// The contents of `x`, which must follow from constants. If they follow from an input of the
/// model, the error asks for that input's value.
pub fn constant(b: &Builder, x: Value) -> Result<Array> {
    let graph = b.graph();
    if let Some(array) = b.as_small_constant(x).or_else(|| graph.constant(x).cloned()) {
        return Ok(array);
    }
    if let Some(shape) = b.ty(x).fixed_shape().filter(|shape| shape.contains(&0)) {
        return Array::new(b.dtype(x), shape, Bytes::from_owner([]));
    }
    let sources = sources(graph, vec![x]);
    if let Some(port) = inputs(graph, &sources).min_by_key(|port| is_data(graph, port)) {
        return Err(Error::needs_value(&port.name));
    }
    let (mut arrays, mut work) = (FxHashMap::default(), 0usize);
    for value in sources {
        let node = &graph[value];
        let mut sizes = node.ty.shape.clone();
        node.op.map_dims(&mut |size| {
            sizes.push(size.clone());
            size.clone()
        });
        if let Some(size) = sizes.iter().find(|size| size.as_const().is_none()) {
            return Err(needs_size(b, "a value that decides a rank or an axis", size));
        }
        let varies = matches!(node.op, Op::Input(..)) || node.op.results().is_some();
        ensure!(!varies, "a rank or an axis depends on a loop, a branch or a call");
        let operands: Vec<&Array> = node.operands.iter().map(|operand| &arrays[operand]).collect();
        let is_product = matches!(node.op, Op::MatMul { .. } | Op::Conv(_));
        let each = if is_product { operands[1].len() } else { 1 };
        work = work.saturating_add((node.ty.count() * each).as_usize().unwrap_or(usize::MAX));
        let limit = "takes more work to compute than the limit of";
        ensure!(work <= MAX_FOLDING_WORK, "a rank or an axis {limit} {MAX_FOLDING_WORK} elements");
        let array = evaluate(&node.op, &operands, &node.ty)?;
        arrays.insert(value, array);
    }
    Ok(arrays[&x].clone())
}

/// `values` and all that they are computed from, in order.
fn sources(graph: &Graph, mut values: Vec<Value>) -> Vec<Value> {
    let mut found = FxHashSet::default();
    while let Some(value) = values.pop() {
        if found.insert(value) {
            values.extend(&graph[value].operands);
        }
    }
    let mut found: Vec<Value> = found.into_iter().collect();
    found.sort_unstable();
    found
}

fn inputs<'a>(graph: &'a Graph, sources: &[Value]) -> impl Iterator<Item = &'a Port> {
    graph.inputs.iter().filter(|port| sources.binary_search(&port.value).is_ok())
}

/// Whether an input looks like data, and not like a shape or a setting.
fn is_data(graph: &Graph, input: &Port) -> bool {
    graph.dtype(input.value).is_float() || graph.shape(input.value).len() > 1
}

/// The error for `what`, which cannot be known while `size` is not a number.
pub fn needs_size(b: &Builder, what: &str, size: &Dim) -> Error {
    if size.is_late() {
        let (graph, symbols) = (b.graph(), size.symbols());
        let defines =
            |&x: &Value| matches!(&graph[x].op, Op::DefineSize(own) if symbols.contains(own));
        let sources = sources(graph, graph.values().filter(defines).collect());
        return match inputs(graph, &sources).max_by_key(|port| is_data(graph, port)) {
            Some(port) if !is_data(graph, port) => Error::needs_value(&port.name),
            _ => Error::new(format!("{what} depends on a size that only the data decides")),
        };
    }
    let names: Vec<String> = size.symbols().iter().map(|s| format!("{:?}", s.name())).collect();
    Error::new(format!("{what} depends on the size {}: bind it to a number", names.join(" and ")))
}

/// A size that must be a number, and not a huge one, since `what` is made for each element.
pub fn fixed(b: &Builder, what: &str, size: &Dim) -> Result<usize> {
    let number = size.as_usize().ok_or_else(|| needs_size(b, what, size))?;
    ensure!(number <= MAX_SEQUENCE, "{what} is {number}, past the limit of {MAX_SEQUENCE}");
    Ok(number)
}

/// The [`constant`] integers of a short list.
pub fn ints(b: &Builder, x: Value) -> Result<Vec<i64>> {
    ensure!(!b.dtype(x).is_float(), "integers are needed, not {}", b.ty(x));
    fixed(b, "the length of a list", &b.ty(x).count())?;
    Ok(constant(b, x)?.iter().map(|n| n.to_i128().min(i64::MAX.into()) as i64).collect())
}

/// One [`constant`] integer.
pub fn int(b: &Builder, x: Value) -> Result<i64> {
    let [number] = ints(b, x)?[..] else { bail!("one integer is needed, not {}", b.ty(x)) };
    Ok(number)
}

/// The size that a tensor of one integer holds, if that follows from shapes.
pub fn as_size(b: &Builder, x: Value) -> Option<Dim> {
    b.as_sizes(x).filter(|sizes| sizes.len() == 1)?.pop()
}

/// Each element of a short vector as a scalar. It is taken from as far back as it can be traced,
/// so the known part of a shape stays known, and one number is one late size wherever it is used.
pub fn elements(b: &mut Builder, x: Value) -> Result<Vec<Value>> {
    let count = fixed(b, "the length of a list", &b.ty(x).count())?;
    let element = |at| {
        let steps = std::iter::successors(Some((x, at)), |&(x, at)| source(b, x, at));
        let (from, at) = steps.take(16).last().unwrap_or((x, at));
        let flat = b.reshape(from, &[b.ty(from).count()])?;
        let one = b.narrow(flat, 0, at, 1)?;
        let scalar = b.reshape(one, &[])?;
        b.cast(scalar, if b.dtype(x).is_integer() { DType::I64 } else { b.dtype(x) })
    };
    (0..count).map(element).collect()
}

/// The operand, and the position in it, that element `at` of `x` is a copy of.
fn source(b: &Builder, x: Value, mut at: usize) -> Option<(Value, usize)> {
    let node = &b.graph()[x];
    match node.op {
        Op::Reshape(_) => Some((node.operands[0], at)),
        Op::Cast(DType::I64) if b.dtype(node.operands[0]) == DType::I32 => {
            Some((node.operands[0], at))
        }
        Op::Concat(0) => {
            for &part in &node.operands {
                match at.checked_sub(b.ty(part).count().as_usize()?) {
                    Some(rest) => at = rest,
                    None => return Some((part, at)),
                }
            }
            None
        }
        _ => None,
    }
}

/// One integer as a size. A negative one is an error, or else a fault.
pub fn size(b: &mut Builder, x: Value, bound: Option<Dim>) -> Result<Dim> {
    let Some(size) = as_size(b, x) else { return b.define_size(x, bound) };
    b.require_sizes(std::slice::from_ref(&size))?;
    Ok(size)
}

/// The [`size`] of each element of a short vector.
pub fn sizes(b: &mut Builder, x: Value) -> Result<Vec<Dim>> {
    elements(b, x)?.into_iter().map(|element| size(b, element, None)).collect()
}

/// `x` with each size that has grown unwieldy given a name of its own, as a late size.
///
/// Each node of a chain may wrap a size once more, and all work on sizes walks them.
pub fn with_small_sizes(b: &mut Builder, mut x: Value) -> Result<Value> {
    let mut terms = 1usize;
    for axis in 0..b.rank(x) {
        let (size, mut atoms) = (b.size(x, axis)?, 0);
        size.for_each_atom(|_| atoms += 1);
        // The number of elements has a term for each choice of one term from every axis.
        terms =
            terms.saturating_mul((size.terms().len() + usize::from(size.constant() != 0)).max(1));
        if (atoms > MAX_SIZE_ATOMS || terms > MAX_SIZE_TERMS)
            && atoms > 0
            && size.as_symbol().is_none()
        {
            x = with_late_size(b, x, axis)?;
        }
    }
    Ok(x)
}

/// `x` with a late size for an axis, of which nothing can be proved.
pub fn with_late_size(b: &mut Builder, x: Value, axis: usize) -> Result<Value> {
    let size = b.size_value(&b.size(x, axis)?, DType::I64)?;
    let size = b.define_size(size, None)?;
    b.push(Op::Slice { axis, start: Dim::ZERO, step: 1, size }, &[x])
}

/// A bool of one element as a size: 1 if it holds, else 0.
pub fn truth(b: &mut Builder, condition: Value) -> Result<Dim> {
    if b.dtype(condition) != DType::Bool {
        return Err(b.error(format!("a condition must be one bool, not {}", b.ty(condition))));
    }
    let number = b.cast(condition, DType::I64)?;
    size(b, number, Some(Dim::ONE))
}
