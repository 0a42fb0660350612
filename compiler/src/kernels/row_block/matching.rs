//! Finds a product, row-wise work on its result, and a second product, and joins them.

use std::sync::Arc;

use tensorkiln_ir::{Dim, Graph, Index};

use super::RowBlock;
use crate::fused::{FusedKernel, Usage, sole_producers};
use crate::kernels::loops::Loops;
use crate::kernels::product::{Factors, Product};
use crate::stage::index::flatten;
use crate::stage::{Stage, Storage, Subscript};

/// `kernels` with each such three as one.
pub fn join_row_blocks(graph: &Graph, kernels: Vec<FusedKernel>) -> Vec<FusedKernel> {
    let private = sole_producers(graph, &kernels);
    let mut kernels: Vec<Option<FusedKernel>> = kernels.into_iter().map(Some).collect();
    for last in 0..kernels.len() {
        let producers = |of: usize| -> Vec<usize> {
            let inputs = kernels[of].iter().flat_map(|kernel| kernel.with_usage(Usage::Input));
            inputs.filter_map(|value| private.get(&value).copied()).collect()
        };
        let chains = producers(last).into_iter().flat_map(|middle| {
            producers(middle).into_iter().map(move |first| [first, middle, last])
        });
        let joined = chains.into_iter().find_map(|chain| {
            let [first, middle, last] = chain.map(|position| kernels[position].as_ref());
            Some((chain, join(graph, first?, middle?, last?)?))
        });
        if let Some(([first, middle, _], kernel)) = joined {
            (kernels[first], kernels[middle], kernels[last]) = (None, None, Some(kernel));
        }
    }
    kernels.into_iter().flatten().collect()
}

fn flat_row(rows: &[Index]) -> (Dim, Dim) {
    let extents: Vec<Dim> = rows.iter().map(|row| row.extent.clone()).collect();
    (flatten(&rows.iter().map(Dim::from).collect::<Vec<_>>(), &extents), Dim::product(&extents))
}

fn join(
    graph: &Graph,
    first: &FusedKernel,
    middle: &FusedKernel,
    last: &FusedKernel,
) -> Option<FusedKernel> {
    let (left, loops, right): (&Product, &Loops, &Product) =
        (first.kind.downcast()?, middle.kind.downcast()?, last.kind.downcast()?);
    let rows_of =
        |product: &Product| flat_row(product.epilogue.indices.split_last().map_or(&[], |it| it.1));
    let ((left_row, count), (right_row, right_count)) = (rows_of(left), rows_of(right));
    let (loops_row, loops_count) = flat_row(&loops.rows);
    let same_rows = count == right_count
        && count == loops_count
        && left.axes().1.extent == right.axes().1.extent;
    // Constant weights would be streamed again for each few rows.
    let floats = [left, right].iter().all(|product| product.tile.factors == Factors::F32);
    if !floats
        || !same_rows
        || left.packed
        || right.packed
        || loops.ordered
        || loops.stages.len() < 2
    {
        return None;
    }
    let stays_in_row = |kernel: &FusedKernel, at: &Subscript, row: &Dim| {
        let Storage::Tensor(tensor) = at.storage else { return true };
        let (value, length) = match kernel.tensors[tensor].0 {
            value if value == first.root => (value, &left.axes().2.extent),
            value if value == middle.root => (value, &right.k.extent),
            _ => return true,
        };
        graph[value].ty.count() == &count * length && (&at.offset - row * length).is_within(length)
    };
    let all_stay = |kernel: &FusedKernel, stage: &Stage, row: &Dim| {
        stage.subscripts().all(|at| stays_in_row(kernel, at, row))
    };
    let passed = Storage::Tensor(last.tensors.iter().find(|(_, it)| it.0 == middle.root)?.0);
    let fits = all_stay(first, &left.epilogue, &left_row)
        && loops.stages.iter().all(|stage| all_stay(middle, stage, &loops_row))
        && right.a.storage == passed
        && stays_in_row(last, &right.a, &right_row)
        && right.epilogue.subscripts().chain([&right.b]).all(|at| at.storage != passed);
    if !fits {
        return None;
    }

    let (mut joined, mut left, mut loops) = (last.clone(), left.clone(), loops.clone());
    let mut scores = Storage::RESULT.at(0);
    let operands = [&mut left.a, &mut left.b, &mut scores];
    joined.absorb(first, left.epilogue.subscripts_mut().chain(operands));
    joined.absorb(middle, loops.stages.iter_mut().flat_map(Stage::subscripts_mut));
    joined.kind =
        Arc::new(RowBlock { first: left, loops, second: right.clone(), scores: scores.storage });
    joined.origins = [&first.origins[..], &middle.origins, &last.origins].concat();
    Some(joined)
}
