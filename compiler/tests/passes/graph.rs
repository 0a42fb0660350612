//! The passes from graph to graph. The interpreter must find that each keeps the result.

use std::borrow::Cow;

use tensorkiln_compiler::Layout;
use tensorkiln_compiler::optimize::*;
use tensorkiln_ir::graph::{Reduction, interpret};
use tensorkiln_ir::{DType, Graph, Isa, Op, Result, Value};
use tensorkiln_ops::{Builder, Sliding, Steps};

use crate::{AVX2, block_product, convolution, dense, graph, input, numbers, weights};

/// The nodes that the output needs, one a line.
fn text(graph: &Graph) -> String {
    let mut live = vec![graph.outputs[0].value];
    let lines = graph.values().rev().filter_map(|value| {
        let node = live.contains(&value).then(|| &graph[value])?;
        live.extend(&node.operands);
        let operands: String = node.operands.iter().map(|operand| format!(" {operand}")).collect();
        Some(format!("  {value}: {} = {}{operands}\n", node.ty, node.op))
    });
    lines.collect::<Vec<_>>().into_iter().rev().collect()
}

fn assert_same_result(before: &Graph, after: &Graph) {
    after.verify().unwrap();
    let inputs = before.inputs.iter().map(|input| &before[input.value].ty);
    let inputs: Vec<_> = inputs.map(|ty| numbers(ty.dtype, &ty.fixed_shape().unwrap())).collect();
    let [want, got] = [before, after].map(|graph| interpret(graph, &inputs).unwrap().remove(0));
    assert_eq!(got.ty(), want.ty());
    let largest = want.iter().fold(1.0, |largest, x| x.to_f64().abs().max(largest));
    for (x, y) in got.iter().zip(want.iter()) {
        assert!((x.to_f64() - y.to_f64()).abs() <= 1e-5 * largest, "{x} is not {y}\n{after}");
    }
}

fn check(name: &str, before: Graph, pass: impl FnOnce(&Graph) -> Result<Graph>) {
    let after = pass(&before).unwrap();
    assert_same_result(&before, &after);
    insta::with_settings!({ omit_expression => true, prepend_module_to_snapshot => false }, {
        insta::assert_snapshot!(name, format!("before\n{}after\n{}", text(&before), text(&after)));
    });
}

#[test]
fn expand_blocks_gives_a_product_to_the_block_tile() {
    check("expand_blocks", block_product(), |it| expand_blocks(it, &AVX2).map(Cow::into_owned));
}

/// `(q - zero) * scale`, with parameters of `shape`.
fn dequantized(b: &mut Builder, q: Value, shape: &[usize]) -> Result<Value> {
    let (zero, scale) = (weights(b, b.dtype(q), shape)?, weights(b, DType::F32, shape)?);
    let (q, zero) = (b.cast(q, DType::F32)?, b.cast(zero, DType::F32)?);
    let steps = b.sub(q, zero)?;
    b.mul(steps, scale)
}

fn quantized_product(left: &[usize], right: &[usize]) -> Graph {
    graph(|b| {
        let (x, w) = (input(b, DType::U8, &[2, 40])?, weights(b, DType::I8, &[40, 4])?);
        let (x, w) = (dequantized(b, x, left)?, dequantized(b, w, right)?);
        b.matmul(x, w)
    })
}

#[test]
fn multiply_in_integers_finds_the_bytes_behind_a_product() {
    let pass = |it: &Graph| multiply_in_integers(it, false).map(Cow::into_owned);
    check("multiply_in_integers", quantized_product(&[], &[4]), pass);
}

#[test]
fn multiply_in_integers_takes_only_parameters_that_are_the_same_for_each_term() {
    let convolution = |each_output: &[usize]| {
        graph(|b| {
            let (x, w) =
                (input(b, DType::I8, &[2, 8, 5, 6])?, weights(b, DType::U8, &[6, 4, 3, 3])?);
            let (x, w) = (dequantized(b, x, &[])?, dequantized(b, w, each_output)?);
            let axis = Sliding { stride: 2, dilation: 1, padding: (1.into(), 2.into()) };
            b.conv(x, w, &[axis.clone(), axis], 2)
        })
    };
    for (before, strict, in_integers) in [
        (quantized_product(&[2, 1], &[4]), false, true),
        (quantized_product(&[], &[]), true, false),
        (quantized_product(&[40], &[]), false, false),
        (quantized_product(&[], &[40, 1]), false, false),
        (convolution(&[6, 1, 1, 1]), false, true),
        (convolution(&[4, 1, 1]), false, false),
    ] {
        let after = multiply_in_integers(&before, strict).unwrap();
        assert_same_result(&before, &after);
        let product =
            after.nodes().iter().find(|it| matches!(it.op, Op::MatMul { .. } | Op::Conv(_)));
        assert_eq!(product.unwrap().ty.dtype == DType::I32, in_integers, "{after}");
    }
}

#[test]
fn widen_halves_rounds_only_the_output() {
    let before = graph(|b| {
        let x = input(b, DType::F16, &[4])?;
        let square = b.mul(x, x)?;
        b.add(square, x)
    });
    check("widen_halves", before.clone(), |it| widen_halves(it, false).map(Cow::into_owned));
    check("widen_halves_strict", before, |it| widen_halves(it, true).map(Cow::into_owned));
}

#[test]
fn simplify_cancels_views_and_multiplies_by_an_exact_reciprocal() {
    let before = graph(|b| {
        let x = input(b, DType::F32, &[2, 3])?;
        let there = b.transpose(x, 0, 1)?;
        let back = b.transpose(there, 0, 1)?;
        b.div(back, 4.0)
    });
    check("simplify", before, simplify);
}

#[test]
fn choose_layouts_gives_each_convolution_a_method() {
    for (name, before) in [
        ("choose_layouts_product", convolution([1, 3, 4, 4], [8, 3, 2, 2], 1)),
        ("choose_layouts_depthwise", convolution([1, 8, 4, 4], [8, 1, 3, 3], 8)),
        ("choose_layouts_winograd", convolution([1, 32, 14, 14], [36, 32, 3, 3], 1)),
        ("choose_layouts_few_outputs", convolution([1, 8, 1, 6], [1, 8, 1, 2], 1)),
    ] {
        check(name, before, |it| choose_layouts(it, &AVX2, false).map(Cow::into_owned));
    }
}

#[test]
fn pack_weights_makes_panels_for_the_layout() {
    let floats = graph(|b| input(b, DType::F32, &[2, 100]).and_then(|x| dense(b, x, 30)));
    check("pack_weights", floats, |it| pack_weights(it, &AVX2).map(Cow::into_owned));
    let bytes = graph(|b| {
        let (x, w) = (input(b, DType::U8, &[2, 101])?, weights(b, DType::I8, &[101, 30])?);
        b.matmul_as(x, w, DType::I32)
    });
    check("pack_weights_vnni", bytes, |it| {
        pack_weights(it, &Layout::for_isa(Isa::Avx512Vnni)).map(Cow::into_owned)
    });
}

#[test]
fn split_long_nodes_sums_in_blocks() {
    let before = graph(|b| {
        let x = input(b, DType::F32, &[1 << 16])?;
        b.reduce(Reduction::Sum, x, &[0], false)
    });
    check("split_long_nodes", before, |it| split_long_nodes(it).map(Cow::into_owned));
}

#[test]
fn isolate_copies_a_constant_output() {
    check("isolate_constant", graph(|b| weights(b, DType::F32, &[3])), isolate);
}

#[test]
fn prepare_ordered_cuts_a_sort_short_and_scans_in_place() {
    let ordered = graph(|b| {
        let sums = input(b, DType::F32, &[2, 50, 3]).and_then(|x| b.cumsum(x, 1))?;
        Ok(b.top_k(sums, 1, &4.into(), true)?.1)
    });
    check("prepare_ordered", ordered, |graph| Ok(prepare_ordered(graph)?.into_owned()));
}

/// The stack of `state = state * x + table[position]`, backwards, for a state of `shape`.
fn scan(shape: &[usize]) -> Graph {
    graph(|b| {
        let (first, xs) =
            (input(b, DType::F32, shape)?, input(b, DType::F32, &[&[3], shape].concat())?);
        let (table, places) = (weights(b, DType::F32, &[6])?, input(b, DType::I64, &[3])?);
        let steps = Steps { count: 3.into(), reverse: true };
        let results = b.recur(&steps, &[first, first], &[xs, places], |b, taken| {
            let (product, term) = (b.mul(taken[0], taken[2])?, b.take(table, taken[3], 0)?);
            let next = b.add(product, term)?;
            Ok(vec![next, b.exp(taken[1])?, next])
        })?;
        Ok(results[2])
    })
}

#[test]
fn lower_recurrences_makes_a_kernel_or_a_loop_of_what_is_read() {
    let pass = |it: &Graph| lower_recurrences(it, false).map(Cow::into_owned);
    check("lower_recurrences_kernel", scan(&[20, 2]), pass);
    check("lower_recurrences_loop", scan(&[30, 30]), pass);
}
