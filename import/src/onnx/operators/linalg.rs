//! Linear algebra beyond the matrix product.

use crate::onnx::convert::node::missing;
use crate::onnx::convert::operator::{Operator, one};

pub(super) const OPERATORS: &[Operator] = &[
    one("Det", |b, n| super::as_float(b, n, |b, x| b.determinant(x))),
    one("Einsum", |b, n| {
        b.einsum(n.text("equation")?.ok_or_else(|| missing("equation"))?, &n.inputs()?)
    }),
];
