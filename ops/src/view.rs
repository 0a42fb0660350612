//! Views and data movement, each with the guards that keep it inside its operand.

use tensorkiln_ir::graph::{Condition, Window};
use tensorkiln_ir::{Atom, Dim, Op, Result, Value};

use crate::{Builder, Operand};

impl Builder {
    /// The same elements under `shape`.
    pub fn reshape(&mut self, x: Value, shape: &[Dim]) -> Result<Value> {
        let ty = self.ty(x).clone();
        self.require_sizes(shape)?;
        let fits = Condition::Equal(ty.count(), Dim::product(shape));
        self.require(fits, format_args!("{ty} cannot be reshaped to {shape:?}"))?;
        self.push(Op::Reshape(shape.to_vec()), &[x])
    }

    /// As [`Builder::reshape`], where one size may be `None` and takes what is left.
    pub fn reshape_inferring(&mut self, x: Value, shape: &[Option<Dim>]) -> Result<Value> {
        if shape.iter().filter(|size| size.is_none()).count() > 1 {
            return Err(self.error("only one size of a new shape can be left to infer"));
        }
        // An empty axis on each side cancels, as it does when its size is symbolic.
        let (mut own, mut given) = (self.shape(x), Vec::from_iter(shape.iter().flatten()));
        while let Some((a, b)) =
            own.iter().position(|size| *size == 0).zip(given.iter().position(|size| **size == 0))
        {
            own.remove(a);
            given.remove(b);
        }
        let rest = Dim::product(&own).floor_div(Dim::product(given));
        let shape: Vec<Dim> =
            shape.iter().map(|size| size.as_ref().unwrap_or(&rest).into()).collect();
        self.reshape(x, &shape)
    }

    /// Adds an axis of size 1, which becomes `axis`.
    pub fn unsqueeze(&mut self, x: Value, axis: usize) -> Result<Value> {
        let mut shape = self.shape(x);
        if axis > shape.len() {
            return Err(self.error(format!("axis {axis} cannot be added to {}", self.ty(x))));
        }
        shape.insert(axis, Dim::ONE);
        self.reshape(x, &shape)
    }

    /// Removes an axis, which must have size 1.
    pub fn squeeze(&mut self, x: Value, axis: usize) -> Result<Value> {
        let x = self.coerce_axis(x, axis, &Dim::ONE)?;
        let mut shape = self.shape(x);
        shape.remove(axis);
        self.reshape(x, &shape)
    }

    /// `x` with leading axes of size 1, so that it has at least `rank` axes.
    pub fn with_rank(&mut self, x: Value, rank: usize) -> Result<Value> {
        let mut shape = vec![Dim::ONE; rank.saturating_sub(self.rank(x))];
        shape.extend(self.shape(x));
        self.reshape(x, &shape)
    }

    /// All elements of `x` along `axis` of `rank` axes, so that it broadcasts along the others.
    pub fn along_axis(&mut self, x: Value, axis: usize, rank: usize) -> Result<Value> {
        let count = self.ty(x).count();
        let size = |at| if at == axis { count.clone() } else { Dim::ONE };
        self.reshape(x, &(0..rank).map(size).collect::<Vec<_>>())
    }

    /// `x` split into `parts`, put in `order`, and joined into `shape`.
    pub fn rearrange(
        &mut self,
        x: Value,
        parts: &[Dim],
        order: &[usize],
        shape: &[Dim],
    ) -> Result<Value> {
        let split = self.reshape(x, parts)?;
        let moved = self.permute(split, order)?;
        self.reshape(moved, shape)
    }

    /// Axis `k` of the result is axis `order[k]` of `x`.
    pub fn permute(&mut self, x: Value, order: &[usize]) -> Result<Value> {
        self.push(Op::Permute(order.to_vec()), &[x])
    }

    /// Swaps two axes.
    pub fn transpose(&mut self, x: Value, a: usize, b: usize) -> Result<Value> {
        self.size(x, a.max(b))?;
        let mut order: Vec<usize> = (0..self.rank(x)).collect();
        order.swap(a, b);
        self.permute(x, &order)
    }

    /// Moves axis `from` so that it becomes axis `to`; the others keep their order.
    pub fn move_axis(&mut self, x: Value, from: usize, to: usize) -> Result<Value> {
        self.size(x, from.max(to))?;
        let mut order: Vec<usize> = (0..self.rank(x)).filter(|&axis| axis != from).collect();
        order.insert(to, from);
        self.permute(x, &order)
    }

    /// Repeats `x` to `shape`, as NumPy's `broadcast_to`.
    pub fn broadcast_to(&mut self, x: Value, shape: &[Dim]) -> Result<Value> {
        let ty = self.ty(x).clone();
        if ty.shape == shape {
            return Ok(x);
        }
        let message = format_args!("{ty} cannot be broadcast to {shape:?}");
        if ty.rank() > shape.len() {
            return Err(self.error(message));
        }
        self.require_sizes(shape)?;
        for (size, target) in ty.shape.iter().rev().zip(shape.iter().rev()) {
            self.require(Condition::BroadcastsTo(size.clone(), target.clone()), message)?;
        }
        let mut x = self.with_rank(x, shape.len())?;
        for (axis, target) in shape.iter().enumerate() {
            if is_capped(&self.size(x, axis)?, target) {
                x = self.coerce_axis(x, axis, target)?;
            }
        }
        self.push(Op::Broadcast(shape.to_vec()), &[x])
    }

    /// The shape that `a` and `b` broadcast to, as in NumPy.
    pub fn broadcast_shapes(&mut self, a: &[Dim], b: &[Dim]) -> Result<Vec<Dim>> {
        let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
        let mut shape = long.to_vec();
        for (size, other) in shape.iter_mut().rev().zip(short.iter().rev()) {
            let both = match () {
                () if is_capped(other, size) => size.clone(),
                () if is_capped(size, other) => other.clone(),
                () => size.broadcast(other),
            };
            for part in [&*size, other] {
                let fits = Condition::BroadcastsTo(part.clone(), both.clone());
                self.require(fits, format_args!("the shapes {a:?} and {b:?} do not broadcast"))?;
            }
            *size = both;
        }
        Ok(shape)
    }

    /// Broadcasts all of `values` to one shape.
    pub fn broadcast_all(&mut self, values: &[Value]) -> Result<Vec<Value>> {
        let mut shape = Vec::new();
        for &x in values {
            shape = self.broadcast_shapes(&shape, &self.shape(x))?;
        }
        values.iter().map(|&x| self.broadcast_to(x, &shape)).collect()
    }

    /// Requires that an axis has `size`, and gives `x` with exactly that [`Dim`] there.
    pub fn coerce_axis(&mut self, x: Value, axis: usize, size: &Dim) -> Result<Value> {
        let (own, ty) = (self.size(x, axis)?, self.ty(x).clone());
        let message = format_args!("axis {axis} of {ty} must have size {size}");
        self.require(Condition::Equal(own, size.clone()), message)?;
        // Unlike a reshape, a slice leaves the index arithmetic as it is.
        self.push(Op::Slice { axis, start: Dim::ZERO, step: 1, size: size.clone() }, &[x])
    }

    /// Requires that `x` has `shape`, and gives it with exactly those [`Dim`]s.
    pub fn coerce(&mut self, x: Value, shape: &[Dim]) -> Result<Value> {
        if self.rank(x) != shape.len() {
            return Err(self.error(format!("{} must have the shape {shape:?}", self.ty(x))));
        }
        shape.iter().enumerate().try_fold(x, |x, (axis, size)| self.coerce_axis(x, axis, size))
    }

    /// Elements `start + step * i` of an axis, for `i` in `0..size`. All must lie inside it.
    pub fn slice(
        &mut self,
        x: Value,
        axis: usize,
        start: &Dim,
        step: i64,
        size: &Dim,
    ) -> Result<Value> {
        let (extent, ty) = (self.size(x, axis)?, self.ty(x).clone());
        self.require_sizes(std::slice::from_ref(size))?;
        if *size != 0 {
            let last = start + (size - 1) * step;
            let (low, high) = if step < 0 { (last, start.clone()) } else { (start.clone(), last) };
            let message = format_args!("{size} elements from {start} leave axis {axis} of {ty}");
            self.require(Condition::AtMost(Dim::ZERO, low), message)?;
            self.require(Condition::AtMost(high + 1, extent), message)?;
        }
        self.push(Op::Slice { axis, start: start.clone(), step, size: size.clone() }, &[x])
    }

    /// `size` neighbouring elements of an axis, from `start` on.
    pub fn narrow(
        &mut self,
        x: Value,
        axis: usize,
        start: impl Into<Dim>,
        size: impl Into<Dim>,
    ) -> Result<Value> {
        self.slice(x, axis, &start.into(), 1, &size.into())
    }

    /// Python's `x[start:end:step]` along an axis: a negative position counts from the end, and
    /// one outside the axis is moved to its edge.
    pub fn slice_range(
        &mut self,
        x: Value,
        axis: usize,
        start: Option<&Dim>,
        end: Option<&Dim>,
        step: i64,
    ) -> Result<Value> {
        if step == 0 {
            return Err(self.error("a slice's step cannot be 0"));
        }
        // No axis is this long, and clamping to it keeps the arithmetic below exact.
        let far = tensorkiln_ir::limits::MAX_TENSOR_BYTES;
        let (extent, step) = (self.size(x, axis)?, step.clamp(-far, far));
        let (low, high) =
            if step > 0 { (Dim::ZERO, extent.clone()) } else { (-Dim::ONE, &extent - 1) };
        let place = |at: &Dim| match at.as_const() {
            Some(at) if at >= far => high.clone(),
            Some(at) if at <= -far => low.clone(),
            _ => (at + &extent * (-at).maximum(0).minimum(1)).maximum(&low).minimum(&high),
        };
        let (first, last) = if step > 0 { (&low, &high) } else { (&high, &low) };
        let start = start.map_or_else(|| first.clone(), place);
        let end = end.map_or_else(|| last.clone(), place);
        let size = ((end - &start) * step.signum()).maximum(0).ceil_div(step.abs());
        self.push(Op::Slice { axis, start, step, size }, &[x])
    }

    /// Reverses an axis.
    pub fn flip(&mut self, x: Value, axis: usize) -> Result<Value> {
        let size = self.size(x, axis)?;
        self.push(Op::Slice { axis, start: &size - 1, step: -1, size }, &[x])
    }

    /// Adds copies of the scalar `fill` at the ends of an axis. A negative count removes elements.
    pub fn pad(
        &mut self,
        x: Value,
        axis: usize,
        before: &Dim,
        after: &Dim,
        fill: impl Into<Operand>,
    ) -> Result<Value> {
        let size = self.size(x, axis)? + before + after;
        let fill = self.operand(fill.into(), self.dtype(x))?;
        let fill = self.reshape(fill, &[])?;
        let pad = Op::Pad { axis, before: before.maximum(0), after: after.maximum(0), between: 0 };
        let padded = self.push(pad, &[x, fill])?;
        if before.is_non_negative() && after.is_non_negative() {
            return Ok(padded);
        }
        self.require_sizes(std::slice::from_ref(&size))?;
        self.push(Op::Slice { axis, start: (-before).maximum(0), step: 1, size }, &[padded])
    }

    /// Puts `between` zeros between the elements of an axis.
    pub fn dilate(&mut self, x: Value, axis: usize, between: usize) -> Result<Value> {
        let zero = self.scalar(self.dtype(x), 0.0)?;
        self.push(Op::Pad { axis, before: Dim::ZERO, after: Dim::ZERO, between }, &[x, zero])
    }

    /// Splits an axis into (position, tap) of a sliding window.
    pub fn windows(&mut self, x: Value, axis: usize, window: Window) -> Result<Value> {
        self.require_window(&window, &self.size(x, axis)?)?;
        self.push(Op::Windows { axis, window }, &[x])
    }

    pub(crate) fn require_window(&mut self, window: &Window, size: &Dim) -> Result<()> {
        let moves = "a window's size, stride and dilation must be at least 1";
        if window.stride == 0 || window.dilation == 0 {
            return Err(self.error(moves));
        }
        self.require(Condition::AtMost(Dim::ONE, window.taps.clone()), moves)?;
        let span = window.span();
        let fits = Condition::AtMost(span.clone(), size + window.stride);
        self.require(fits, format_args!("a window of {span} does not fit an axis of {size}"))
    }

    /// Joins tensors along an axis. Their other sizes must be equal.
    pub fn concat(&mut self, parts: &[Value], axis: usize) -> Result<Value> {
        let Some(&first) = parts.first() else {
            return Err(self.error("there are no tensors to join"));
        };
        let mut shape = self.shape(first);
        for &part in parts {
            let (whole, own) = (self.ty(first), self.ty(part));
            let mut sizes = whole.shape.iter().zip(&own.shape).enumerate();
            if own.rank() != whole.rank()
                || sizes.any(|(at, (a, b))| at != axis && a.differs_from(b))
            {
                let message = format!("{whole} and {own} cannot be joined along axis {axis}");
                return Err(self.error(message));
            }
            for (size, other) in shape.iter_mut().zip(&own.shape) {
                *size = simpler(size, other).clone();
            }
        }
        let mut coerced = Vec::new();
        for &part in parts {
            let size = self.size(part, axis)?;
            shape[axis] = size;
            coerced.push(self.coerce(part, &shape)?);
        }
        self.push(Op::Concat(axis), &coerced)
    }

    /// Joins tensors of one shape along a new axis.
    pub fn stack(&mut self, parts: &[Value], axis: usize) -> Result<Value> {
        let parts: Result<Vec<_>> = parts.iter().map(|&x| self.unsqueeze(x, axis)).collect();
        self.concat(&parts?, axis)
    }

    /// Repeats the whole of `x` along each axis, as NumPy's `tile` with one count for each axis.
    pub fn tile(&mut self, x: Value, counts: &[Dim]) -> Result<Value> {
        if counts.len() != self.rank(x) {
            return Err(self.error(format!("{} cannot be tiled by {counts:?}", self.ty(x))));
        }
        counts.iter().enumerate().filter(|(_, count)| **count != 1).try_fold(
            x,
            |x, (axis, count)| {
                let mut shape = self.shape(x);
                let x = self.unsqueeze(x, axis)?;
                shape.insert(axis, count.clone());
                let x = self.broadcast_to(x, &shape)?;
                shape.remove(axis);
                shape[axis] = &shape[axis] * count;
                self.reshape(x, &shape)
            },
        )
    }

    /// `target`, with `update` in its place from `starts` on.
    pub fn update_slice(&mut self, target: Value, update: Value, starts: &[Dim]) -> Result<Value> {
        let (whole, part) = (self.ty(target).clone(), self.ty(update).clone());
        let message = format_args!("{part} does not fit {whole} at {starts:?}");
        for ((start, size), extent) in starts.iter().zip(&part.shape).zip(&whole.shape) {
            self.require(Condition::AtMost(Dim::ZERO, start.clone()), message)?;
            self.require(Condition::AtMost(start + size, extent.clone()), message)?;
        }
        self.push(Op::UpdateSlice(starts.to_vec()), &[target, update])
    }
}

/// Whether `size` is `min(whole, cap)` with a cap above 1, as a slice of a table of positions is.
/// It is then 1 only if `whole` is, so the two broadcast only if they are equal.
fn is_capped(size: &Dim, whole: &Dim) -> bool {
    let Some(Atom::Min(a, b)) = size.as_atom() else { return false };
    [(a, b), (b, a)].iter().any(|(own, cap)| *own == whole && Dim::from(2).is_at_most(*cap))
}

/// Of two sizes that a guard makes equal, the one that tells the compiler more.
pub(crate) fn simpler<'a>(a: &'a Dim, b: &'a Dim) -> &'a Dim {
    let vagueness = |size: &Dim| (size.as_const().is_none(), size.is_late());
    if vagueness(b) < vagueness(a) { b } else { a }
}
