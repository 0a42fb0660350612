//! Answers for nodes that need not be added as they are: small constants, and shape arithmetic.
//!
//! A small tensor of sizes is always `Sizes`, perhaps reshaped, perhaps cast. Work on such tensors
//! is done here over [`Dim`]s and gives that form again, so none of it runs as a kernel.
//! `Broadcast` and `Iota` are looked through but never written out, since the compiler makes more
//! of them than of their elements. Large constants are left to the compiler too.

use tensorkiln_ir::graph::{Binary, Compare, Unary, evaluate};
use tensorkiln_ir::limits::{MAX_FOLDED_ELEMENTS, MAX_SIZE_ATOMS, MAX_TENSOR_BYTES};
use tensorkiln_ir::{Array, DType, Dim, Op, Result, Scalar, TensorType, Value};

use crate::Builder;

pub(crate) fn is_small(ty: &TensorType) -> bool {
    ty.has_at_most(MAX_FOLDED_ELEMENTS)
}

fn holds_sizes(dtype: DType) -> bool {
    matches!(dtype, DType::I64 | DType::I32 | DType::Bool)
}

impl Builder {
    /// The contents of `x`, if it is small and known.
    pub fn as_small_constant(&self, x: Value) -> Option<Array> {
        self.graph.small_constant(x, MAX_FOLDED_ELEMENTS)
    }

    /// The one value of all elements of `x`, if it is a view of a constant with one element.
    pub fn as_uniform(&self, x: Value) -> Option<Scalar> {
        let source = |&x: &Value| self.graph[x].op.is_view().then(|| self.graph[x].operands[0]);
        // Exporters stack a few views at most, and the bound keeps building linear.
        let source = std::iter::successors(Some(x), source).take(8).last()?;
        let array = self.graph.constant(source).filter(|a| a.len() <= MAX_FOLDED_ELEMENTS)?;
        array.iter().next().filter(|&first| array.iter().all(|other| other == first))
    }

    /// The elements of a small tensor of integers or bools, if they follow from sizes alone.
    pub fn as_sizes(&self, x: Value) -> Option<Vec<Dim>> {
        let node = &self.graph[x];
        if node.ty.dtype.is_float() || !is_small(&node.ty) {
            return None;
        }
        if let Some(array) = self.as_small_constant(x) {
            return array.iter().map(|n| i64::try_from(n.to_i128()).ok().map(Dim::from)).collect();
        }
        match node.op {
            Op::Broadcast(_) => self.moved_sizes(&node.op, &node.operands, &node.ty),
            Op::Cast(DType::I32) => self.plain_sizes(node.operands[0]).map(<[Dim]>::to_vec),
            Op::Cast(DType::Bool) => {
                Some(self.plain_sizes(node.operands[0])?.iter().map(is_not_zero).collect())
            }
            _ => self.plain_sizes(x).map(<[Dim]>::to_vec),
        }
    }

    /// The sizes of a `Sizes` node, or of a reshape of one.
    fn plain_sizes(&self, x: Value) -> Option<&[Dim]> {
        let node = &self.graph[x];
        let source = if let Op::Reshape(_) = node.op { node.operands[0] } else { x };
        if let Op::Sizes(sizes) = &self.graph[source].op { Some(sizes) } else { None }
    }

    /// A simpler value that equals `op` of `operands`, which is well typed and has the type `ty`.
    pub(crate) fn fold(
        &mut self,
        op: &Op,
        operands: &[Value],
        ty: &TensorType,
    ) -> Result<Option<Value>> {
        match (op, operands) {
            (Op::Reshape(_), &[x]) if matches!(self.graph[x].op, Op::Reshape(_)) => {
                let source = self.graph[x].operands[0];
                return self.push(op.clone(), &[source]).map(Some);
            }
            (Op::Select, &[condition, a, b]) if let Some(known) = self.as_uniform(condition) => {
                return Ok(Some(if known.bits() != 0 { a } else { b }));
            }
            (Op::Select, &[_, a, b]) if a == b => return Ok(Some(a)),
            (Op::Constant(_) | Op::Iota(_) | Op::Broadcast(_) | Op::Input(..), _) => {
                return Ok(None);
            }
            _ if !is_small(ty) || op.has_results() => return Ok(None),
            _ => {}
        }
        if let Some(array) = self.graph.fold(op, operands, ty, MAX_FOLDED_ELEMENTS) {
            return self.constant(array).map(Some);
        }
        let is_final = matches!(op, Op::Sizes(_))
            || matches!(op, Op::Reshape(_) | Op::Cast(_))
                && self.plain_sizes(operands[0]).is_some();
        if is_final || !holds_sizes(ty.dtype) {
            return Ok(None);
        }
        let sizes = match (op, operands) {
            (Op::Cast(DType::I64 | DType::I32), &[x]) if self.dtype(x).is_float() => {
                self.truncated_sizes(x)?
            }
            _ => self.folded_sizes(op, operands, ty),
        };
        match sizes.filter(|sizes| sizes.iter().all(is_simple)) {
            Some(sizes) => {
                let vector = self.sizes(&sizes)?;
                let shaped = self.push(Op::Reshape(ty.shape.clone()), &[vector])?;
                self.cast(shaped, ty.dtype).map(Some)
            }
            None => Ok(None),
        }
    }

    fn folded_sizes(&self, op: &Op, operands: &[Value], ty: &TensorType) -> Option<Vec<Dim>> {
        if !op.is_elementwise() && !matches!(op, Op::Reduce(..)) {
            return self.moved_sizes(op, operands, ty);
        }
        let sizes = operands.iter().map(|&x| self.as_sizes(x)).collect::<Option<Vec<_>>>()?;
        let exact = |function, a: &Dim, b: &Dim| binary(function, a, b, ty.dtype).filter(is_simple);
        match (op, &sizes[..]) {
            (Op::Reduce(reduction, _), [x]) if ty.count() == 1 => {
                let (first, rest) = x.split_first()?;
                let join = |total: Dim, next| exact(reduction.binary(), &total, next);
                Some(vec![rest.iter().try_fold(first.clone(), join)?])
            }
            (Op::Cast(DType::Bool), [x]) => Some(x.iter().map(is_not_zero).collect()),
            (Op::Cast(_), [x]) => x.iter().map(|size| cast(size, ty.dtype)).collect(),
            (&Op::Unary(function), [x]) => x.iter().map(|x| unary(function, x, ty.dtype)).collect(),
            (&Op::Binary(f), [a, b]) => a.iter().zip(b).map(|(a, b)| exact(f, a, b)).collect(),
            (&Op::Compare(test), [a, b]) => {
                a.iter().zip(b).map(|(a, b)| compare(test, a, b)).collect()
            }
            (Op::Select, [which, a, b]) => {
                which.iter().zip(a).zip(b).map(|((which, a), b)| select(which, a, b)).collect()
            }
            _ => None,
        }
    }

    /// Folds an operation that only moves elements, by running it on their positions.
    fn moved_sizes(&self, op: &Op, operands: &[Value], ty: &TensorType) -> Option<Vec<Dim>> {
        let moved = match op {
            Op::Gather => 1,
            Op::Scatter(None) => 2,
            Op::Concat(_) | Op::Pad { .. } | Op::UpdateSlice(_) => operands.len(),
            _ if op.is_view() => 1,
            _ => return None,
        };
        let (mut pool, mut arrays) = (Vec::new(), Vec::new());
        for &x in &operands[..moved] {
            let start = pool.len() as i64;
            pool.extend(self.as_sizes(x)?);
            let positions = (start..pool.len() as i64).collect();
            arrays.push(Array::from_vec(positions, &self.ty(x).fixed_shape()?).ok()?);
        }
        for &indices in &operands[moved..] {
            arrays.push(self.as_small_constant(indices)?);
        }
        let ty = TensorType::new(DType::I64, &ty.shape);
        let positions = evaluate(op, &arrays.iter().collect::<Vec<_>>(), &ty).ok()?;
        Some(positions.iter().map(|at| pool[at.bits() as usize].clone()).collect())
    }
}

/// Whether `size` is small enough to keep; arithmetic could otherwise double it at every node.
pub(crate) fn is_simple(size: &Dim) -> bool {
    let mut atoms = 0;
    !size.any_atom(&mut |_| {
        atoms += 1;
        atoms > MAX_SIZE_ATOMS
    })
}

/// Whether every number in `size` is below `limit`, so that arithmetic on it does not overflow.
pub(crate) fn is_below(size: &Dim, limit: u64) -> bool {
    let coefficients = size.terms().iter().map(|term| term.coefficient);
    coefficients.chain([size.constant()]).all(|number| number.unsigned_abs() < limit)
}

fn is_not_zero(size: &Dim) -> Dim {
    size.maximum(-size).minimum(1)
}

fn cast(size: &Dim, dtype: DType) -> Option<Dim> {
    match size.as_const() {
        Some(number) => Some((Scalar::from_i64(dtype, number).to_i128() as i64).into()),
        None => (dtype == DType::I64 || is_below(size, 1 << 24)).then(|| size.clone()),
    }
}

fn unary(function: Unary, x: &Dim, dtype: DType) -> Option<Dim> {
    match function {
        _ if !is_below(x, 1 << 31) => None,
        Unary::Neg => Some(-x),
        Unary::Abs => Some(x.maximum(-x)),
        Unary::Not if dtype == DType::Bool => Some(Dim::ONE - x),
        _ => None,
    }
}

pub(crate) fn binary(function: Binary, a: &Dim, b: &Dim, dtype: DType) -> Option<Dim> {
    if let (Some(a), Some(b)) = (a.as_const(), b.as_const()) {
        let result = function.apply(Scalar::from_i64(dtype, a), Scalar::from_i64(dtype, b));
        return Some((result.to_i128() as i64).into());
    }
    let is_endless = |size: &Dim| size.as_const().is_some_and(|size| size >= MAX_TENSOR_BYTES);
    let quotient =
        || b.is_non_negative().then(|| a.maximum(0).floor_div(b) - (-a).maximum(0).floor_div(b));
    let result = match function {
        Binary::Min if is_endless(a) => b.clone(),
        Binary::Min if is_endless(b) => a.clone(),
        _ if !is_below(a, 1 << 31) || !is_below(b, 1 << 31) => return None,
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul => a * b,
        Binary::Div => quotient()?,
        Binary::Rem => (a - quotient()? * b) * b.minimum(1),
        Binary::Min => a.minimum(b),
        Binary::Max => a.maximum(b),
        Binary::And if dtype == DType::Bool => a.minimum(b),
        Binary::Or if dtype == DType::Bool => a.maximum(b),
        Binary::Xor if dtype == DType::Bool => is_not_zero(&(a - b)),
        _ => return None,
    };
    cast(&result, dtype)
}

fn compare(test: Compare, a: &Dim, b: &Dim) -> Option<Dim> {
    if let (Some(a), Some(b)) = (a.as_const(), b.as_const()) {
        let holds = test.holds(Scalar::from_i64(DType::I64, a), Scalar::from_i64(DType::I64, b));
        return Some(i64::from(holds).into());
    }
    let differ = || if a.differs_from(b) { Dim::ONE } else { is_not_zero(&(a - b)) };
    (is_below(a, 1 << 60) && is_below(b, 1 << 60)).then(|| match test {
        Compare::Ne => differ(),
        Compare::Eq => Dim::ONE - differ(),
        Compare::Lt => (b - a).maximum(0).minimum(1),
        Compare::Le => (b - a + 1).maximum(0).minimum(1),
    })
}

fn select(which: &Dim, a: &Dim, b: &Dim) -> Option<Dim> {
    match which.as_const() {
        Some(which) => Some(if which != 0 { a } else { b }.clone()),
        None => (is_below(a, 1 << 31) && is_below(b, 1 << 31)).then(|| b + which * (a - b)),
    }
}
