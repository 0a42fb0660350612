//! Results that default settings must give to the last bit.

use tensorkiln_driver::compile;
use tensorkiln_ir::graph::{Reduction, interpret};
use tensorkiln_ir::{Array, DType, Dim, Result, Scalar, Value};
use tensorkiln_ops::Sliding;

use super::{Case, build, configurations, noise};

/// The outputs as numbers, from each way to run the graph, with its sizes known and symbolic.
pub fn results(body: &dyn Fn(&mut Case) -> Result<Vec<Value>>) -> Vec<Vec<Vec<f64>>> {
    let runs = [false, true].into_iter().flat_map(|symbolic| {
        let (graph, inputs) = build(symbolic, body);
        configurations()
            .into_iter()
            .map(move |options| compile(&graph, &options).unwrap().call(&inputs).unwrap())
    });
    runs.map(|outputs| outputs.iter().map(numbers).collect()).collect()
}

pub fn numbers(array: &Array) -> Vec<f64> {
    array.iter().map(Scalar::to_f64).collect()
}

fn check_exactly(body: impl Fn(&mut Case) -> Result<Vec<Value>>) {
    let (graph, inputs) = build(false, &body);
    let wanted: Vec<_> = interpret(&graph, &inputs).unwrap().iter().map(numbers).collect();
    results(&body).iter().for_each(|got| assert_eq!(*got, wanted, "{graph}"));
}

#[test]
fn each_division_divides() {
    check_exactly(|c| {
        let pixels = c.given(Array::vector(Vec::from_iter(0..=255u8)), 1)?;
        let (x, row) = (c.b.cast(pixels, DType::F32)?, c.floats(&[1])?);
        let row = c.b.abs(row).and_then(|row| c.b.sqrt(row))?;
        Ok(vec![c.b.div(x, 255.0)?, c.b.div(x, row)?, c.b.div(x, 0.125)?])
    });
}

#[test]
fn a_product_is_rounded_before_it_is_added() {
    for dtype in [DType::F32, DType::F64] {
        let squares = |c: &mut Case| {
            let x = Array::from_fn(dtype, vec![67], |at| {
                Scalar::from_f64(dtype, 1.0 / (3.0 + at as f64))
            });
            let (a, b) = (c.given(x.clone(), 1)?, c.given(x, 1)?);
            let (first, second, minus) = (c.b.square(a)?, c.b.square(b)?, c.b.neg(b)?);
            let (left, right) = (c.b.stack(&[a, b], 1)?, c.b.stack(&[a, minus], 1)?);
            let terms = c.b.mul(left, right)?;
            Ok(vec![c.b.sub(first, second)?, c.b.sum(terms, &[1], false)?])
        };
        results(&squares).iter().for_each(|got| assert_eq!(*got, [[0.0; 67]; 2]));
    }
}

#[test]
fn a_half_equals_itself_for_every_reader() {
    for (dtype, is_output) in [(DType::F16, false), (DType::F16, true), (DType::BF16, false)] {
        let peaks = |c: &mut Case| {
            // Every third element is a peak.
            let height = |at: usize| Scalar::from_f64(dtype, (at % 3) as f64 + at as f64 / 64.0);
            let x = c.given(Array::from_fn(dtype, vec![30], height), 1)?;
            let around = Sliding { padding: (Dim::ONE, Dim::ONE), ..Sliding::default() };
            let heat = c.b.sigmoid(x)?;
            let best = c.b.pool(Reduction::Max, heat, &[3.into()], &[around])?;
            Ok([c.b.eq(heat, best)?].into_iter().chain(is_output.then_some(best)).collect())
        };
        results(&peaks).iter().for_each(|got| assert_eq!(got[0], [0.0, 0.0, 1.0].repeat(10)));
    }
}

#[test]
fn halves_overflow_only_where_they_are_asked_for() {
    let roots = |c: &mut Case| {
        let x = Array::from_fn(DType::F16, vec![16], |_| Scalar::from_f64(DType::F16, 300.0));
        let [x, y] = [c.given(x.clone(), 1)?, c.given(x, 1)?];
        let (squares, length) = (c.b.square(x)?, c.b.matmul(x, x)?);
        let twice = c.b.concat(&[squares, squares], 0)?;
        let mean = c.b.mean(twice, &[0], false)?;
        let wide = c.b.convert(y, DType::F32).and_then(|wide| c.b.square(wide))?;
        let cast = c.b.convert(wide, DType::F16)?;
        [mean, length, cast].into_iter().map(|square| c.b.sqrt(square)).collect()
    };
    for got in results(&roots) {
        assert_eq!([got[0][0], got[1][0], got[2][0]], [300.0, 1200.0, f64::INFINITY]);
    }
}

#[test]
fn a_long_running_sum_neither_sticks_nor_falls() {
    // The first term puts the total where adding 1 would do nothing.
    let terms = |at: usize| if at == 0 { 16_777_216.0f32 } else { 1.0 };
    let sums = |c: &mut Case| {
        let x = c.given(Array::vector((0..70_000).map(terms).collect()), 1)?;
        Ok(vec![c.b.cumsum(x, 0)?])
    };
    for got in results(&sums) {
        assert!(
            got[0].is_sorted() && got[0][69_999] > 16_777_216.0 + 69_000.0,
            "{}",
            got[0][69_999]
        );
    }
    super::check(|c| c.floats(&[3, 33_000]).and_then(|x| c.b.cumsum(x, 1)).map(|sums| vec![sums]));
}

#[test]
fn a_long_chain_of_views_reads_the_right_elements() {
    check_exactly(|c| {
        let mut x = c.input(DType::F32, &[11, 2520], 1)?;
        let rows = c.b.size(x, 0)?;
        for [a, b] in [[7, 8], [9, 5], [14, 3], [5, 12], [6, 35], [8, 9]].repeat(4) {
            x = c.b.reshape(x, &[a.into(), &rows * (2520 / a / b), b.into()])?;
            x = c.b.permute(x, &[2, 0, 1])?;
            x = c.b.transpose(x, 1, 2)?;
        }
        Ok(vec![x])
    });
}

#[test]
fn a_long_mask_is_compacted_in_blocks() {
    for size in [4097, 128 * 40] {
        check_exactly(|c| {
            let sparse = Array::from_fn(DType::Bool, vec![size], |at| {
                Scalar::from_i64(DType::Bool, (at % 1024 == 0).into())
            });
            let full =
                Array::from_fn(DType::Bool, vec![size], |_| Scalar::from_i64(DType::Bool, 1));
            let masks = [sparse, full, noise(DType::Bool, &[size], 0)];
            masks
                .into_iter()
                .map(|mask| c.given(mask, 1).and_then(|mask| c.b.nonzero(mask)))
                .collect()
        });
    }
    let (graph, _) = build(false, &|c| {
        let mask = c.b.input("mask", tensorkiln_ir::TensorType::new(DType::Bool, [1 << 24]))?;
        Ok(vec![c.b.nonzero(mask)?])
    });
    let program = tensorkiln_driver::lower(&graph, &Default::default()).unwrap();
    let fixed = program.buffers.values().filter_map(|buffer| buffer.ty.bytes().as_usize());
    assert!(fixed.sum::<usize>() < 3 << 24, "{program}");
}
