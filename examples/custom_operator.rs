//! A custom operator: Rust code that a compiled graph calls by name.
//!
//! The same registration answers an ONNX node `Quantile` of the domain `com.example`, whose
//! attributes arrive as the last argument.

use std::collections::BTreeMap;

use tensorkiln::{
    Any, CompiledFunction, DType, EnvFunc, Error, Graph, Result, Tensor, TensorType, jit,
};

/// The element of each row that the fraction `q` of the row is below.
fn quantile(args: &[Any]) -> Result<Any> {
    let [rows, attributes] = args else { return Err(Error::new("expected rows and attributes")) };
    let (rows, q) = (Tensor::try_from(rows)?, attributes.get("q").map_or(Ok(0.5), f64::try_from)?);
    let &[_, width @ 1..=usize::MAX] = rows.shape()? else {
        return Err(Error::new("expected a matrix with columns"));
    };
    let rank = (q.clamp(0.0, 1.0) * (width - 1) as f64).round() as usize;
    let pick = |row: &mut [f32]| *row.select_nth_unstable_by(rank, f32::total_cmp).1;
    Ok(Tensor::from(Vec::from_iter(rows.to_vec()?.chunks_mut(width).map(pick))).into())
}

fn one_for_each_row(args: &[Any]) -> Result<Vec<TensorType>> {
    let rows = TensorType::try_from(&args[0])?;
    Ok(vec![TensorType::new(DType::F32, &rows.shape()[..1])])
}

fn main() -> Result<()> {
    let quantile = EnvFunc::define("com.example.Quantile", quantile)
        .results(one_for_each_row)
        .pure()
        .register()?;
    let centre = jit(move |x: &Tensor| {
        let attributes = BTreeMap::from([("q".to_owned(), Any::from(0.5))]);
        x - quantile.apply(&[x.into(), attributes.into()]).unsqueeze(1)
    });
    let x = Tensor::from([[1.0f32, 9.0, 2.0], [40.0, 10.0, 20.0]]);
    println!("less each row's median:\n{}", centre.call(&x)?);

    // A saved graph holds only the name, and is bound to the function again when it is loaded.
    let loaded =
        CompiledFunction::from_graph(Graph::from_bytes(centre.take_graph()?.to_bytes()?)?)?;
    println!("and after saving and loading:\n{}", loaded.call(&[x])?[0]);
    Ok(())
}
