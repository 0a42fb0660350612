//! Reading and writing at positions that tensors give. A negative position counts from the end.

use tensorkiln_ir::graph::Reduction;
use tensorkiln_ir::{DType, Dim, Op, Result, Scalar, Value};

use crate::Builder;

impl Builder {
    /// Integers of any type as `i64`.
    pub fn as_indices(&mut self, x: Value) -> Result<Value> {
        let x = match self.dtype(x) {
            // Wrapping would turn a huge position into a valid negative one.
            DType::U64 => self.min(x, i64::MAX)?,
            dtype if dtype.is_integer() => x,
            _ => return Err(self.error(format!("integers are needed, not {}", self.ty(x)))),
        };
        self.cast(x, DType::I64)
    }

    /// Element `position` of an axis, without that axis.
    pub fn index_axis(&mut self, x: Value, axis: usize, position: impl Into<Dim>) -> Result<Value> {
        let one = self.narrow(x, axis, position, 1)?;
        self.squeeze(one, axis)
    }

    fn index_operands(&mut self, indices: &[Value]) -> Result<Vec<Value>> {
        let indices: Result<Vec<_>> = indices.iter().map(|&x| self.as_indices(x)).collect();
        self.broadcast_all(&indices?)
    }

    /// NumPy's `data[a, b, ..]`: one tensor of indices for each of some leading axes.
    pub fn gather(&mut self, data: Value, indices: &[Value]) -> Result<Value> {
        let operands = [vec![data], self.index_operands(indices)?].concat();
        self.push(Op::Gather, &operands)
    }

    /// `data` after NumPy's `data[a, b, ..] = updates`, or with the updates combined into it.
    pub fn scatter(
        &mut self,
        data: Value,
        indices: &[Value],
        updates: Value,
        reduction: Option<Reduction>,
    ) -> Result<Value> {
        let indices = self.index_operands(indices)?;
        let mut shape = indices.first().map(|&first| self.shape(first)).unwrap_or_default();
        shape.extend(self.shape(data).into_iter().skip(indices.len()));
        let updates = self.broadcast_to(updates, &shape)?;
        self.push(Op::Scatter(reduction), &[vec![data, updates], indices].concat())
    }

    /// NumPy's `take`: the axes of `indices` take the place of `axis`.
    pub fn take(&mut self, data: Value, indices: Value, axis: usize) -> Result<Value> {
        let leading = self.move_axis(data, axis, 0)?;
        let taken = self.gather(leading, &[indices])?;
        let (count, rank) = (self.rank(indices), self.rank(taken));
        let order = (count..count + axis).chain(0..count).chain(count + axis..rank);
        self.permute(taken, &order.collect::<Vec<_>>())
    }

    /// `data`, with `updates` written or combined where [`Builder::take`] would read.
    pub fn put(
        &mut self,
        data: Value,
        indices: Value,
        updates: Value,
        axis: usize,
        reduction: Option<Reduction>,
    ) -> Result<Value> {
        let leading = self.move_axis(data, axis, 0)?;
        let (count, mut shape) = (self.rank(indices), self.shape(data));
        shape.splice(axis..=axis, self.shape(indices));
        let updates = self.broadcast_to(updates, &shape)?;
        let order = (axis..axis + count).chain(0..axis).chain(axis + count..shape.len());
        let updates = self.permute(updates, &order.collect::<Vec<_>>())?;
        let written = self.scatter(leading, &[indices], updates, reduction)?;
        self.move_axis(written, 0, axis)
    }

    /// For each axis of `data`: `indices` along `axis`, and an element's own position elsewhere.
    fn coordinates(&mut self, data: Value, indices: Value, axis: usize) -> Result<Vec<Value>> {
        self.size(data, axis)?;
        let shape = self.shape(indices);
        if shape.len() != self.rank(data) {
            let (data, indices) = (self.ty(data), self.ty(indices));
            return Err(self.error(format!("the indices {indices} must have the rank of {data}")));
        }
        let coordinate = |at| if at == axis { Ok(indices) } else { self.iota_along(&shape, at) };
        (0..shape.len()).map(coordinate).collect()
    }

    /// PyTorch's `gather`: `result[i, j] = data[i, indices[i, j]]` for axis 1.
    pub fn gather_along(&mut self, data: Value, indices: Value, axis: usize) -> Result<Value> {
        let coordinates = self.coordinates(data, indices, axis)?;
        self.gather(data, &coordinates)
    }

    /// `data`, with `updates` written or combined where [`Builder::gather_along`] would read.
    pub fn scatter_along(
        &mut self,
        data: Value,
        indices: Value,
        updates: Value,
        axis: usize,
        reduction: Option<Reduction>,
    ) -> Result<Value> {
        let coordinates = self.coordinates(data, indices, axis)?;
        self.scatter(data, &coordinates, updates, reduction)
    }

    /// The coordinates of the elements that are not 0, as `i64[rank, count]`.
    pub fn nonzero(&mut self, x: Value) -> Result<Value> {
        let (shape, positions) = (self.shape(x), self.compact(x)?);
        if shape.is_empty() {
            let shape = [Dim::ZERO, self.size(positions, 0)?];
            return self.full(Scalar::from_i64(DType::I64, 0), &shape);
        }
        let mut rows = Vec::new();
        for (axis, size) in shape.iter().enumerate() {
            let stride = self.size_value(&Dim::product(&shape[axis + 1..]), DType::I64)?;
            let (size, steps) = (self.size_value(size, DType::I64)?, self.div(positions, stride)?);
            rows.push(if axis == 0 { steps } else { self.rem(steps, size)? });
        }
        self.stack(&rows, 0)
    }

    /// The slices of `x` along an axis at which the vector `mask` is not 0.
    pub fn compress(&mut self, x: Value, mask: Value, axis: usize) -> Result<Value> {
        let positions = self.compact(mask)?;
        self.take(x, positions, axis)
    }
}
