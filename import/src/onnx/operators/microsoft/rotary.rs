//! ONNX Runtime's rotary embedding.

use tensorkiln_ir::graph::Condition;
use tensorkiln_ir::{Dim, Result, Value, ensure};
use tensorkiln_ops::{Builder, known};

use crate::onnx::convert::node::{Node, shape_of};
use crate::onnx::convert::operator::{Operator, one};
use crate::onnx::operators::as_float;
use crate::onnx::operators::attention::{join_heads, rotate, rows_at, split_heads, stating_heads};

pub const OPERATORS: &[Operator] = &[
    // ONNX Runtime applies no scale, and packed batching only lets a sequence outgrow the tables.
    one("RotaryEmbedding", |b, n| as_float(b, n, |b, x| rotary(b, n, x)))
        .ignoring(&["scale", "is_packed_batching"])
        .note("`scale` has no effect, as in ONNX Runtime"),
];

/// The cosines and sines at `places`, from the input at `table` and the next. Those are read as
/// rows of `pairs`, however wide they are, as ONNX Runtime reads them.
pub(super) fn angles(
    b: &mut Builder,
    node: &Node,
    table: usize,
    pairs: &Dim,
    places: Value,
) -> Result<[Value; 2]> {
    let mut rows = |table: Value| {
        let [rows, width] = shape_of(b, table)?;
        b.require(Condition::AtMost(pairs.clone(), width.clone()), "the tables are too narrow")?;
        let flat = b.reshape(table, &[&rows * width])?;
        let flat = b.narrow(flat, 0, 0, &rows * pairs)?;
        b.reshape(flat, &[rows, pairs.clone()]).and_then(|table| rows_at(b, table, places))
    };
    Ok([rows(node.input(table)?)?, rows(node.input(table + 1)?)?])
}

fn rotary(b: &mut Builder, node: &Node, x: Value) -> Result<Value> {
    let (mut places, [_, width]) = (b.as_indices(node.input(1)?)?, shape_of(b, node.input(2)?)?);
    let heads = if b.rank(x) == 4 {
        stating_heads(node, "num_heads", x)
    } else if node.int("num_heads", 0)? == 0 {
        let count = known::fixed(b, "the number of heads", &b.size(x, 2)?.floor_div(&width * 2))?;
        split_heads(b, x, count)?
    } else {
        split_heads(b, x, node.count("num_heads", None)?)?
    };
    let pairs = match node.int("rotary_embedding_dim", 0)? {
        0 => width,
        stated => {
            ensure!(stated > 0 && stated % 2 == 0, "rotary_embedding_dim cannot be {stated}");
            (stated / 2).into()
        }
    };
    if b.rank(places) < 2 {
        let steps = b.iota_along(&[Dim::ONE, b.size(heads, 2)?], 1)?;
        places = b.reshape(places, &[]).and_then(|start| b.add(steps, start))?;
    }
    let angles = angles(b, node, 2, &pairs, places)?;
    let turned = rotate(b, heads, angles, node.flag("interleaved", false)?)?;
    if b.rank(x) == 3 { join_heads(b, turned) } else { Ok(turned) }
}
