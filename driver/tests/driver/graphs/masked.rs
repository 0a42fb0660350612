//! Attention that skips what its mask hides.

use tensorkiln_driver::{Listing, Options, compile, listing};
use tensorkiln_ir::graph::interpret;
use tensorkiln_ir::{Array, DType, Result, Scalar, Value};

use super::{Case, assert_close, build, noise};

const SHAPE: [usize; 3] = [1, 211, 4];

/// Causal attention in which a row also sees three later columns. `poison` is put in the last row of
/// one of the queries, the keys and the values.
fn attention(c: &mut Case, adds: bool, poison: (usize, f64)) -> Result<Vec<Value>> {
    let [q, k, v] = [0, 1, 2].map(|which| {
        let clean = noise(DType::F32, &SHAPE, which as u64);
        let at_end = |at: usize| which == poison.0 && at == clean.len() - 1;
        let value =
            |at| if at_end(at) { Scalar::from_f64(DType::F32, poison.1) } else { clean.get(at) };
        c.given(Array::from_fn(DType::F32, SHAPE.to_vec(), value), 2)
    });
    let k = c.b.transpose(k?, 1, 2)?;
    let scores = c.b.matmul(q?, k)?;
    let (scores, shape) = (c.b.mul(scores, 0.3)?, c.b.shape(scores));
    let (rows, columns) = (c.b.iota_along(&shape, 1)?, c.b.iota_along(&shape, 2)?);
    let reach = c.b.add(rows, 3.0)?;
    let scores = if adds {
        let (visible, zero) = (c.b.le(columns, reach)?, c.b.scalar(DType::F32, 0.0)?);
        let bias = c.b.select(visible, zero, f64::NEG_INFINITY)?;
        c.b.add(scores, bias)?
    } else {
        let hidden = c.b.lt(reach, columns)?;
        c.b.select(hidden, f64::NEG_INFINITY, scores)?
    };
    let shares = c.b.softmax(scores, 2)?;
    Ok(vec![c.b.matmul(shares, v?)?])
}

#[test]
fn hidden_columns_are_skipped_unless_they_could_reach_the_result() {
    for adds in [false, true] {
        let graph = build(true, &|c| attention(c, adds, (0, 0.0))).0;
        let text = listing(&graph, &Options::default(), Listing::After("lower")).unwrap();
        assert_eq!(text.matches("call largest_bits").count(), 4, "{text}");
        let compiled = compile(&graph, &Options::default()).unwrap();
        for poison in [(0, 0.0), (1, f64::NAN), (2, f64::INFINITY)] {
            let inputs = build(true, &|c| attention(c, adds, poison)).1;
            let want = interpret(&graph, &inputs).unwrap();
            assert_close(&compiled.call(&inputs).unwrap(), &want, &format!("{adds} {poison:?}"));
        }
    }
}
