//! Each pass alone, on a small input. The files in `snapshots/` show what it makes of that.
//!
//! After a change that is meant, `INSTA_UPDATE=always cargo test --workspace --test passes` rewrites them.

mod graph;
mod kernels;
mod walkthrough;

use tensorkiln_compiler::Layout;
use tensorkiln_ir::{Array, DType, Graph, Isa, Result, Scalar, TensorType, Value};
use tensorkiln_ops::Builder;

const AVX2: Layout = Layout::for_isa(Isa::Avx2);

/// The graph whose one output `body` builds.
fn graph(body: impl FnOnce(&mut Builder) -> Result<Value>) -> Graph {
    let mut b = Builder::new();
    b.set_origin("test");
    let output = body(&mut b).unwrap();
    b.output("y", output);
    b.finish()
}

fn input(b: &mut Builder, dtype: DType, shape: &[usize]) -> Result<Value> {
    b.input(&format!("x{}", b.graph().inputs.len()), TensorType::new(dtype, shape.iter().copied()))
}

/// Whole numbers from -5 to 5, wrapped if the type is unsigned.
fn numbers(dtype: DType, shape: &[usize]) -> Array {
    Array::from_fn(dtype, shape.to_vec(), |at| Scalar::from_i64(dtype, (at * 7 % 11) as i64 - 5))
}

fn weights(b: &mut Builder, dtype: DType, shape: &[usize]) -> Result<Value> {
    b.constant(numbers(dtype, shape))
}

fn convolution(shape: [usize; 4], filter: [usize; 4], groups: usize) -> Graph {
    graph(|b| {
        let (x, filter) = (input(b, DType::F32, &shape)?, weights(b, DType::F32, &filter)?);
        let y = b.conv(x, filter, &[Default::default(), Default::default()], groups)?;
        b.relu(y)
    })
}

/// `relu(x w)`.
fn dense(b: &mut Builder, x: Value, columns: usize) -> Result<Value> {
    let depth = b.shape(x)[1].as_usize().unwrap();
    let w = weights(b, DType::F32, &[depth, columns])?;
    let y = b.matmul(x, w)?;
    b.relu(y)
}

/// A product with eight rows of q8_0 weights.
fn block_product() -> Graph {
    use tensorkiln_ir::{Encoding, Op};
    graph(|b| {
        let x = input(b, DType::F32, &[3, 32])?;
        // Each block starts with its scale, here 1.
        let bytes = (0..272).map(|at| [0, 0x3c].get(at % 34).copied().unwrap_or(at as u8));
        let w = b.constant(Array::from_vec(bytes.collect(), &[8, 34])?)?;
        let (x, w) = (b.push(Op::Quantize, &[x])?, b.push(Op::Dequantize(Encoding::Q8_0), &[w])?);
        let w = b.transpose(w, 0, 1)?;
        b.matmul(x, w)
    })
}
