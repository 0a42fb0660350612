//! Joins a product, row-wise work on its result, and a second product into one kernel.
//!
//! A few rows go through all three while they are in cache, so what lies between is never stored
//! whole. Attention has this structure, whatever its mask and however it was spelled.

use rustc_hash::FxHashMap;
use tensorkiln_ir::{Dim, Graph, Index, Value};

use super::expr::{Element, Memory, Stage};
use super::index::flatten;
use super::kernel::{Body, Kernel, Product, Role};
use crate::weights::before_reshapes;

pub fn merge(graph: &Graph, kernels: Vec<Kernel>) -> Vec<Kernel> {
    let mut readers: FxHashMap<Value, usize> = FxHashMap::default();
    let reads = kernels.iter().flat_map(|kernel| &kernel.slots).filter(|slot| slot.1 == Role::Read);
    let steps = graph.values().flat_map(|value| crate::schedule::buffer_operands(graph, value));
    let outputs = graph.outputs.iter().map(|output| before_reshapes(graph, output.value));
    for value in reads.map(|slot| slot.0).chain(steps).chain(outputs) {
        *readers.entry(value).or_default() += 1;
    }
    // The values that one kernel writes, as its only result, and one other reads.
    let private: FxHashMap<Value, usize> = (kernels.iter().enumerate())
        .filter(|(_, kernel)| kernel.slots.iter().filter(|slot| slot.1 == Role::Write).count() == 1)
        .filter(|(_, kernel)| readers.get(&kernel.root) == Some(&1) && kernel.faults.is_empty())
        .filter(|(_, kernel)| crate::schedule::buffer_operands(graph, kernel.root).is_empty())
        .map(|(position, kernel)| (kernel.root, position))
        .collect();
    let mut kernels: Vec<Option<Kernel>> = kernels.into_iter().map(Some).collect();
    for last in 0..kernels.len() {
        let producers = |of: usize| -> Vec<usize> {
            let slots = kernels[of].iter().flat_map(|kernel| &kernel.slots[1..]);
            slots.filter_map(|(value, _)| private.get(value).copied()).collect()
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

fn join(graph: &Graph, first: &Kernel, middle: &Kernel, last: &Kernel) -> Option<Kernel> {
    let (Body::Product(scores), Body::Loops(loops), Body::Product(sums)) =
        (&first.body, &middle.body, &last.body)
    else {
        return None;
    };
    let rows_of = |product: &Product| {
        let (batch, m, _) = product.axes();
        flat_row(&[batch, std::slice::from_ref(m)].concat())
    };
    let ((scores_row, count), (sums_row, sums_count)) = (rows_of(scores), rows_of(sums));
    let (loops_row, loops_count) = flat_row(&loops.rows);
    let same_rows = count == sums_count
        && count == loops_count
        && scores.axes().1.extent == sums.axes().1.extent;
    // Constant weights would be streamed again for each few rows.
    if !same_rows || scores.packed || sums.packed || loops.ordered || loops.stages.len() < 2 {
        return None;
    }
    let stays_in_row = |kernel: &Kernel, element: &Element, row: &Dim| {
        let Memory::Slot(slot) = element.memory else { return true };
        let length = match kernel.slots[slot].0 {
            value if value == first.root => &scores.axes().2.extent,
            value if value == middle.root => &sums.k.extent,
            _ => return true,
        };
        let whole = graph[kernel.slots[slot].0].ty.count() == &count * length;
        whole && (&element.offset - row * length).is_within(length)
    };
    let all_stay = |kernel: &Kernel, stage: &Stage, row: &Dim| {
        stage.elements().all(|element| stays_in_row(kernel, element, row))
    };
    let passed = Memory::Slot(last.slots.iter().position(|slot| slot.0 == middle.root)?);
    let fits = all_stay(first, &scores.epilogue, &scores_row)
        && loops.stages.iter().all(|stage| all_stay(middle, stage, &loops_row))
        && sums.a.memory == passed
        && stays_in_row(last, &sums.a, &sums_row)
        && sums.epilogue.elements().chain([&sums.b]).all(|element| element.memory != passed);
    if !fits {
        return None;
    }

    let mut slots = last.slots.clone();
    let mut adopt = |from: &Kernel, element: &mut Element| {
        if let Memory::Slot(slot) = &mut element.memory {
            let (value, role) = from.slots[*slot];
            *slot = slots.iter().position(|own| own.0 == value).unwrap_or_else(|| {
                slots.push((value, role));
                slots.len() - 1
            });
        }
    };
    let (mut scores, mut loops) = (scores.clone(), loops.clone());
    let operands = [&mut scores.a, &mut scores.b];
    scores.epilogue.elements_mut().chain(operands).for_each(|element| adopt(first, element));
    loops
        .stages
        .iter_mut()
        .flat_map(Stage::elements_mut)
        .for_each(|element| adopt(middle, element));
    for slot in slots.iter_mut().filter(|slot| [first.root, middle.root].contains(&slot.0)) {
        slot.1 = Role::Passed;
    }
    Some(Kernel {
        root: last.root,
        body: Body::RowBlock(Box::new((scores, loops, sums.clone()))),
        slots,
        faults: last.faults.clone(),
        origins: [&first.origins[..], &middle.origins, &last.origins].concat(),
    })
}
