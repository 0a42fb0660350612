//! Matrix products.

use tensorkiln_ir::{DType, Dim, Result, Value, ensure};
use tensorkiln_ops::{Builder, of};

use crate::onnx::convert::node::{Node, shape_of};
use crate::onnx::convert::operator::{Operator, one};

pub(super) const OPERATORS: &[Operator] = &[
    // The bias always broadcasts.
    one("Gemm", gemm).ignoring(&["broadcast"]),
    one("GroupedMatMul", grouped).note("Copies the chosen matrix for each row"),
    one("MatMul", |b, n| product(b, n, [false; 2]).and_then(|y| b.cast(y, b.dtype(n.input(0)?)))),
];

/// `x` with its last two axes swapped, if `swap` says so and it has two.
pub(super) fn transposed(b: &mut Builder, x: Value, swap: bool) -> Result<Value> {
    match b.rank(x) {
        rank @ 2.. if swap => b.transpose(x, rank - 2, rank - 1),
        _ => Ok(x),
    }
}

/// The product of the first two inputs. That of 16-bit floats is left as `f32`.
fn product(b: &mut Builder, node: &Node, swaps: [bool; 2]) -> Result<Value> {
    let (x, y) =
        (transposed(b, node.input(0)?, swaps[0])?, transposed(b, node.input(1)?, swaps[1])?);
    let dtype = b.dtype(x);
    ensure!(dtype == b.dtype(y), "{} and {} have different element types", b.ty(x), b.ty(y));
    b.matmul_as(x, y, if dtype.is_half() { DType::F32 } else { dtype })
}

pub(super) fn gemm(b: &mut Builder, node: &Node) -> Result<Value> {
    shape_of::<2>(b, node.input(1)?)?;
    let product = product(b, node, [node.is_nonzero("transA")?, node.is_nonzero("transB")?])?;
    let (alpha, beta) = (node.float("alpha", 1.0)?, node.float("beta", 1.0)?);
    let is_whole = alpha.fract() == 0.0 && beta.fract() == 0.0;
    let wide = if b.dtype(product).is_float() || is_whole { b.dtype(product) } else { DType::F64 };
    let scaled = |x, by: f64| if by == 1.0 { of(x).cast(wide) } else { of(x).cast(wide) * by };
    let mut result = scaled(product, alpha);
    if let Some(bias) = node.optional(2)?.filter(|_| beta != 0.0) {
        let bias = scaled(bias, beta).build(b)?;
        result = result + b.broadcast_to(bias, &b.shape(product))?;
    }
    result.cast(b.dtype(node.input(0)?)).build(b)
}

fn grouped(b: &mut Builder, node: &Node) -> Result<Value> {
    let (x, groups) = (node.input(0)?, node.input(2)?);
    let ([rows, depth], [_, _]) = (shape_of(b, x)?, shape_of(b, groups)?);
    shape_of::<3>(b, node.input(1)?)?;
    let groups = b.coerce_axis(groups, 0, &rows)?;
    let weights = transposed(b, node.input(1)?, node.is_nonzero("transB")?)?;
    let (x, chosen) =
        (b.reshape(x, &[rows, Dim::ONE, Dim::ONE, depth])?, b.gather(weights, &[groups])?);
    let product = b.matmul(x, chosen).and_then(|product| b.squeeze(product, 2))?;
    match node.optional(3)? {
        Some(bias) => b.gather(bias, &[groups]).and_then(|bias| b.add(product, bias)),
        None => Ok(product),
    }
}
