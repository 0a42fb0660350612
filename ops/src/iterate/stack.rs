//! The tensors that a loop's passes yield, stacked in place.
//!
//! Where the stack's shape is not known before the first pass, its elements go into a flat buffer
//! that doubles when it is full, so the work stays linear.

use tensorkiln_ir::graph::Condition;
use tensorkiln_ir::{DType, Dim, Result, TensorType, Value};

use crate::{Builder, Scope, known, of};

pub struct Stack {
    /// An element's sizes; `None` for one that only the body knows.
    sizes: Vec<Option<Dim>>,
    /// What the loop carries: the stack itself, or else the flat buffer and the unknown sizes.
    types: Vec<TensorType>,
}

impl Stack {
    /// A stack for the `element` of a body that began at `scope`, and makes any `count` of passes.
    pub fn new(
        b: &mut Builder,
        scope: Scope,
        element: Value,
        count: Option<&Dim>,
        always_runs: bool,
    ) -> Self {
        // Only a pass checks that its sizes are not negative.
        let outer = |size: Dim| if always_runs { size } else { size.maximum(0) };
        let sizes = b.shape(element).into_iter();
        let sizes: Vec<_> = sizes.map(|size| (!scope.owns(&size)).then(|| outer(size))).collect();
        let (dtype, unknown) = (b.dtype(element), sizes.iter().filter(|s| s.is_none()).count());
        let types = match count {
            Some(count) if unknown == 0 => {
                vec![TensorType::new(dtype, [count].into_iter().chain(sizes.iter().flatten()))]
            }
            _ => vec![
                TensorType::new(dtype, [b.late_symbol(None)]),
                TensorType::new(DType::I64, [unknown]),
            ],
        };
        Self { sizes, types }
    }

    pub fn types(&self) -> &[TensorType] {
        &self.types
    }

    /// What is carried into the first pass. If there is none, a size that only the body knows is
    /// the `stated` one, or else 0.
    pub fn initial(&self, b: &mut Builder, stated: Option<&[Dim]>) -> Result<Vec<Value>> {
        if let [whole] = &self.types[..] {
            return Ok(vec![b.zeros(whole.dtype, &whole.shape)?]);
        }
        let stated = stated.filter(|axes| axes.len() == self.sizes.len());
        let unknown = (0..self.sizes.len()).filter(|&axis| self.sizes[axis].is_none());
        let sizes: Vec<Dim> =
            unknown.map(|axis| stated.map_or(Dim::ZERO, |axes| axes[axis].clone())).collect();
        Ok(vec![b.zeros(self.types[0].dtype, &[Dim::ZERO])?, b.sizes(&sizes)?])
    }

    /// `stores` with the `element` of pass `at` in them.
    pub fn push(
        &self,
        b: &mut Builder,
        stores: &[Value],
        at: &Dim,
        element: Value,
    ) -> Result<Vec<Value>> {
        let shape = b.shape(element);
        if let [stack] = *stores {
            let element = b.coerce(element, &b.shape(stack)[1..])?;
            let element = b.unsqueeze(element, 0)?;
            return Ok(vec![write(b, stack, element, 0, at)?]);
        }
        let unknown = shape.iter().zip(&self.sizes).filter(|(_, known)| known.is_none());
        let unknown: Vec<Dim> = unknown.map(|(size, _)| size.clone()).collect();
        for (before, size) in known::sizes(b, stores[1])?.into_iter().zip(&unknown) {
            require_same(b, [&before, size], at)?;
        }
        Ok(vec![append(b, stores[0], &(Dim::product(&shape) * at), element)?, b.sizes(&unknown)?])
    }

    /// The stack that `count` passes have left in `stores`.
    pub fn finish(&self, b: &mut Builder, stores: &[Value], count: &Dim) -> Result<Value> {
        let [flat, unknown] = *stores else { return Ok(stores[0]) };
        let mut unknown = known::sizes(b, unknown)?.into_iter();
        let sizes = self.sizes.iter().filter_map(|size| size.clone().or_else(|| unknown.next()));
        let shape: Vec<Dim> = [count.clone()].into_iter().chain(sizes).collect();
        let used = b.narrow(flat, 0, 0, Dim::product(&shape))?;
        b.reshape(used, &shape)
    }
}

/// Requires that a size of one pass equals that of `count` others, if there are any.
fn require_same(b: &mut Builder, [own, others]: [&Dim; 2], count: &Dim) -> Result<()> {
    let same = Condition::Equal(own * count, others * count);
    b.require(same, "a scan output must have the same shape in every pass")
}

/// The `stack` of the later passes, with the element of the `first` before them.
pub fn prepend(b: &mut Builder, first: Value, stack: Value) -> Result<Value> {
    let (first, count) = (b.unsqueeze(first, 0)?, b.size(stack, 0)?);
    let mut shape = b.shape(first);
    for (axis, own) in shape.iter().enumerate().skip(1) {
        require_same(b, [own, &b.size(stack, axis)?], &count)?;
    }
    shape[0] = count;
    let rest = b.reshape(stack, &shape)?;
    b.concat(&[first, rest], 0)
}

/// `whole` with `part` in it from `start` on along `axis`.
pub fn write(
    b: &mut Builder,
    whole: Value,
    part: Value,
    axis: usize,
    start: &Dim,
) -> Result<Value> {
    let mut starts = vec![Dim::ZERO; b.rank(whole)];
    starts[axis] = start.clone();
    b.update_slice(whole, part, &starts)
}

/// `buffer`, or what `grow` makes of it if its first axis is shorter than `needed`.
pub fn reserve(
    b: &mut Builder,
    buffer: Value,
    needed: &Dim,
    grow: impl FnOnce(&mut Builder) -> Result<Value>,
) -> Result<Value> {
    let room = b.size(buffer, 0)?;
    if needed.is_at_most(&room) {
        return Ok(buffer);
    }
    // With a bound on its size, the arena would be planned for a buffer that grows at every step.
    let grown = |b: &mut Builder| Ok(vec![grow(b).and_then(|x| known::with_late_size(b, x, 0))?]);
    let is_short = of(room).lt(needed).build(b)?;
    Ok(b.cond(is_short, grown, |_| Ok(vec![buffer]))?[0])
}

/// The vector `buffer` with the elements of `x` after the first `used`.
pub fn append(b: &mut Builder, buffer: Value, used: &Dim, x: Value) -> Result<Value> {
    let count = b.ty(x).count();
    let (flat, needed) = (b.reshape(x, std::slice::from_ref(&count))?, used + count);
    let roomy = reserve(b, buffer, &needed, |b| b.pad(buffer, 0, &Dim::ZERO, &needed, 0))?;
    write(b, roomy, flat, 0, used)
}
