//! Sorts, selections, suppression, scans and gathers: the kernels whose data decides their path.

use tensorkiln_driver::compile;
use tensorkiln_ir::graph::Reduction;
use tensorkiln_ir::{Array, DType, Dim, Op, Result, Scalar, Value};

use super::{Case, build, check, check_for_other_processors, configurations, noise};

fn everywhere(body: impl Fn(&mut Case) -> Result<Vec<Value>>) {
    check(&body);
    check_for_other_processors(&body);
}

/// Five rows: any bits, three values, a rising one, a falling one, and the type's extremes and specials.
fn awkward_rows(dtype: DType, length: usize) -> Array {
    let specials = [f64::NAN, -0.0, 0.0, f64::INFINITY, f64::NEG_INFINITY, -f64::NAN];
    Array::from_fn(dtype, vec![5, length], |at| {
        let bits = (at as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let bits = (bits ^ bits >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9).rotate_left(32);
        match at / length {
            0 if dtype != DType::Bool => Scalar::from_bits(dtype, bits),
            0 | 1 => Scalar::from_i64(dtype, (bits % 3) as i64 - 1),
            2 => Scalar::from_i64(dtype, (at % length) as i64),
            3 => Scalar::from_i64(dtype, -((at % length / 3) as i64)),
            _ => Scalar::from_f64(dtype, specials[bits as usize % 6]),
        }
    })
}

#[test]
fn the_first_positions_of_every_type_are_those_of_a_stable_sort() {
    for (dtype, descending) in DType::ALL.into_iter().zip([false, true].into_iter().cycle()) {
        check(|c| {
            let cases = [(9, 3), (70, 70), (700, 5)].into_iter().map(|(length, count)| {
                let x = c.given(awkward_rows(dtype, length), 2)?;
                Ok(c.b.top_k(x, 1, &count.into(), descending)?.1)
            });
            cases.collect()
        });
    }
}

#[test]
fn each_method_of_selection_holds_at_its_edges() {
    let sizes =
        [(1, 1), (8, 8), (63, 9), (64, 9), (65, 16), (257, 257), (1500, 200), (1100, 1100), (5, 0)];
    for (dtype, descending) in [(DType::F32, true), (DType::F32, false), (DType::I64, true)] {
        everywhere(|c| {
            let cases = sizes.into_iter().map(|(length, count)| {
                let x = c.given(awkward_rows(dtype, length), 2)?;
                Ok(c.b.top_k(x, 1, &count.into(), descending)?.1)
            });
            cases.collect()
        });
    }
}

#[test]
fn a_count_may_come_from_data_and_an_axis_may_be_any() {
    for count in [0_i64, 1, 40, 300] {
        check(|c| {
            let (x, given) = (
                c.floats(&[2, 300, 3])?,
                c.given(Array::scalar(Scalar::from_i64(DType::I64, count)), 0)?,
            );
            let count = c.b.define_size(given, None)?;
            let (values, order) = (c.b.top_k(x, 1, &count, true)?.0, c.b.argsort(x, 1, false)?);
            Ok(vec![values, c.b.narrow(order, 1, 7, 20)?])
        });
    }
}

#[test]
fn suppression_keeps_what_the_interpreter_does() {
    let mut edges: Vec<f32> = noise(DType::F32, &[400, 4], 3).to_vec().unwrap();
    edges.chunks_mut(2).for_each(|side| side[1] = side[0] + side[1].abs() * 0.7);
    (edges[9], edges[22], edges[43], edges[61]) =
        (f32::NAN, f32::NEG_INFINITY, f32::INFINITY, edges[60]);
    for (count, threshold, most) in
        [(400, 0.3, 1000), (400, 0.0, 9), (33, -1.0, 4), (9, 0.5, 0), (0, 0.5, 1)]
    {
        everywhere(|c| {
            let groups =
                (0..count as i64).map(|at| [7, 0, 0, 0, -2, 7][at as usize / 70] + at / 399);
            let operands = [
                c.given(Array::from_vec(edges[..4 * count].to_vec(), &[count, 4])?, 1)?,
                c.given(Array::vector(groups.collect()), 1)?,
                c.b.scalar(DType::F32, threshold)?,
                c.given(Array::scalar(Scalar::from_i64(DType::I64, most)), 0)?,
            ];
            Ok(vec![c.b.push(Op::Suppress, &operands)?])
        });
    }
}

#[test]
fn scans_go_along_any_axis() {
    everywhere(|c| {
        let (x, whole) = (c.floats(&[3, 300, 37])?, c.input(DType::I64, &[9, 5, 2], 3)?);
        let peaks = c.b.scan(Reduction::Max, x, 0, true, true)?;
        Ok(vec![c.b.cumsum(x, 1)?, peaks, c.b.cumsum(whole, 0)?])
    });
}

fn positions(count: usize, size: i64) -> Array {
    Array::vector((0..count as i64).map(|at| (at * 37 + 11) % size - at % 29 / 28 * size).collect())
}

#[test]
fn each_lane_gathers_its_own_element() {
    for dtype in [DType::F32, DType::F64, DType::I8, DType::F16, DType::Bool] {
        everywhere(|c| {
            let x = c.input(dtype, &[6, 50], 2)?;
            let (rows, columns) = (c.given(positions(75, 6), 1)?, c.given(positions(75, 50), 1)?);
            let (flipped, turned) = (c.b.flip(x, 1)?, c.b.transpose(x, 0, 1)?);
            let flat = c.b.reshape(turned, &[c.b.ty(x).count()])?;
            let padded = c.b.pad(x, 0, &Dim::ONE, &Dim::ONE, 0.0)?;
            let (each, twice) = (c.b.narrow(rows, 0, 0, 50)?, c.b.gather(columns, &[columns])?);
            let each = c.b.unsqueeze(each, 0)?;
            Ok(vec![
                c.b.take(flipped, columns, 1)?,
                c.b.gather(x, &[rows, twice])?,
                c.b.gather(flat, &[columns])?,
                c.b.gather(padded, &[rows, columns])?,
                c.b.gather_along(x, each, 0)?,
            ])
        });
    }
}

#[test]
fn a_position_out_of_range_is_reported_from_any_lane() {
    for (at, wrong) in [(0, 50_i64), (13, -51), (36, 1 << 32), (36, i64::MIN)] {
        let mut all = vec![-1_i64; 37];
        all[at] = wrong;
        let (graph, inputs) = build(true, &|c| {
            let (x, all) = (c.floats(&[50])?, c.given(Array::vector(all.clone()), 1)?);
            let picked = c.b.gather(x, &[all])?;
            Ok(vec![c.b.exp(picked)?])
        });
        for options in configurations() {
            let error = compile(&graph, &options).unwrap().call(&inputs).unwrap_err().to_string();
            assert!(
                error.contains(&format!(" {wrong}")) && error.contains("out of range"),
                "{error}"
            );
        }
    }
}

/// Each step's position is used twice, so evaluating it anew under each gather would never end.
#[test]
fn a_long_chain_of_gathers_is_evaluated_once() {
    check(|c| {
        let (x, mut at) =
            (c.given(noise(DType::U8, &[3, 256], 0), 1)?, c.input(DType::U8, &[3, 20], 1)?);
        for _ in 0..30 {
            let rows = c.b.rem(at, 3)?;
            let found = c.b.gather(x, &[rows, at])?;
            at = c.b.add(at, found)?;
        }
        Ok(vec![at])
    });
}

#[test]
fn bisection_counts_what_is_no_greater() {
    for length in [1, 2, 7, 8, 100] {
        for symbolic in [false, true] {
            let (graph, inputs) = build(symbolic, &|c| {
                let evens = Array::from_vec(
                    (0..length as i64).map(|at| at / 2 * 2).collect(),
                    &[1, length],
                )?;
                let queries = Array::from_vec((-1..102_i64).collect(), &[1, 103])?;
                let (sorted, queries) = (c.given(evens, 2)?, c.given(queries, 2)?);
                Ok(vec![c.b.search_sorted(sorted, queries)?])
            });
            let got = compile(&graph, &Default::default()).unwrap().call(&inputs).unwrap();
            let wanted =
                (-1..102_i64).map(|query| (query.div_euclid(2) * 2 + 2).min(length as i64));
            assert_eq!(got[0].to_vec::<i64>().unwrap(), Vec::from_iter(wanted));
        }
    }
}

#[test]
fn division_and_shifts_hold_at_the_extremes() {
    use tensorkiln_ir::graph::Binary::{Div, Rem, Shl, Shr};
    for dtype in DType::ALL.into_iter().filter(|dtype| dtype.is_integer()) {
        let (low, high) = (Scalar::lowest(dtype).bits(), Scalar::highest(dtype).bits());
        let values =
            [low, low + 1, high, high - 1, high / 3, !0, !6, 0, 1, 2, 7, 8, 15, 31, 32, 63, 64];
        check(|c| {
            let pairs = |step: usize| {
                Array::from_fn(dtype, vec![17 * 17], |at| {
                    Scalar::from_bits(dtype, values[at / step % 17])
                })
            };
            let (x, y) = (c.given(pairs(1), 1)?, c.given(pairs(17), 1)?);
            let results = [Div, Rem, Shl, Shr].map(|function| c.b.binary(function, x, y));
            results.into_iter().chain([c.b.modulo(x, 7)]).collect()
        });
    }
}
