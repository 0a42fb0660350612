//! Branches, loops, and sizes that depend on data.

use tensorkiln_ir::graph::Compare;
use tensorkiln_ir::{Array, DType, Dim, Scalar};

use super::check;

#[test]
fn a_branch_may_change_a_size() {
    for taken in [false, true] {
        check(|c| {
            let (x, condition) = (
                c.floats(&[9])?,
                c.given(Array::scalar(Scalar::from_i64(DType::Bool, taken.into())), 0)?,
            );
            let results = c.b.cond(
                condition,
                |b| Ok(vec![b.concat(&[x, x], 0)?, x]),
                |b| Ok(vec![x, b.relu(x)?]),
            )?;
            Ok(vec![c.b.softmax(results[0], 0)?, results[1]])
        });
    }
}

#[test]
fn a_loop_swaps_grows_and_updates_what_it_carries() {
    for passes in [0, 1, 4] {
        check(|c| {
            let (x, y, table) = (c.floats(&[5])?, c.floats(&[5])?, c.floats(&[4, 5])?);
            let (limit, zero) = (
                c.given(Array::scalar(Scalar::from_i64(DType::I64, passes)), 0)?,
                c.b.scalar(DType::I64, 0.0)?,
            );
            let first = c.b.compare(Compare::Lt, zero, limit)?;
            c.b.while_loop(first, &[zero, x, y, x, table], |b, carried| {
                let &[count, x, y, history, table] = carried else { unreachable!() };
                let (row, position) = (b.unsqueeze(y, 0)?, b.define_size(count, None)?);
                let (table, next) =
                    (b.update_slice(table, row, &[position, Dim::ZERO])?, b.add(count, 1.0)?);
                Ok((
                    b.compare(Compare::Lt, next, limit)?,
                    vec![next, y, x, b.concat(&[history, y], 0)?, table],
                ))
            })
        });
    }
}

#[test]
fn selected_rows_go_on_through_a_product() {
    check(|c| {
        let (x, mask) = (c.input(DType::F32, &[30, 8], 1)?, c.input(DType::Bool, &[30], 1)?);
        let (rows, weights) = (c.b.compress(x, mask, 0)?, c.weights(DType::F32, &[8, 20])?);
        Ok(vec![c.b.matmul(rows, weights)?, c.b.nonzero(mask)?])
    });
}
