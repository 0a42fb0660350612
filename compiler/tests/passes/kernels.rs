//! The passes from fusion on, and each kind of kernel.

use std::cell::RefCell;
use std::fmt::Display;

use tensorkiln_compiler::{Hooks, Options, compile};
use tensorkiln_ir::graph::Reduction;
use tensorkiln_ir::{Cpu, DType, Dim, Graph, Isa, Op, Target, TensorType};

use crate::{AVX2, block_product, convolution, dense, graph, input, weights};

/// What the pass that starts `name` yields for `graph`.
pub fn after(name: &str, graph: &Graph) -> String {
    let text = RefCell::new(String::new());
    let observe = |pass: &str, result: &dyn Display| {
        if name.split('_').next() == Some(pass) {
            text.replace(result.to_string());
        }
    };
    let (target, hooks) =
        (Target::full(Cpu::typical(Isa::Avx2)), Hooks { observe: &observe, ..Hooks::default() });
    compile(graph, &AVX2, &[target], &Options::default(), hooks).unwrap();
    text.take()
}

fn check(name: &str, graph: &Graph) {
    insta::with_settings!({ omit_expression => true, prepend_module_to_snapshot => false }, {
        insta::assert_snapshot!(name, after(name, graph));
    });
}

#[test]
fn fuse_makes_one_kernel_of_each_kind() {
    let softmax = graph(|b| input(b, DType::F32, &[4, 100]).and_then(|x| b.softmax(x, 1)));
    let attention = graph(|b| {
        let [q, k, v] =
            [[2, 16, 8], [2, 8, 16], [2, 16, 8]].map(|shape| input(b, DType::F32, &shape));
        let scores = b.matmul(q?, k?)?;
        let shares = b.softmax(scores, 2)?;
        b.matmul(shares, v?)
    });
    let sort = graph(|b| {
        input(b, DType::I64, &[2, 5]).and_then(|x| b.push(Op::ArgSort { descending: false }, &[x]))
    });
    for (name, graph) in [
        ("fuse_loops", softmax),
        ("fuse_product", graph(|b| input(b, DType::F32, &[2, 8]).and_then(|x| dense(b, x, 16)))),
        ("fuse_depthwise", convolution([1, 8, 4, 4], [8, 1, 3, 3], 8)),
        ("fuse_winograd", convolution([1, 32, 14, 14], [36, 32, 3, 3], 1)),
        ("fuse_blocks", block_product()),
        ("fuse_row_block", attention),
        ("fuse_sort", sort),
    ] {
        check(name, &graph);
    }
}

/// Two layers of one shape, and a third.
fn layers() -> Graph {
    graph(|b| {
        let x = b.input("x", TensorType::new(DType::F32, [Dim::named("n"), 64.into()]))?;
        let x = dense(b, x, 64)?;
        let x = dense(b, x, 64)?;
        dense(b, x, 8)
    })
}

#[test]
fn bind_finds_equal_layers_and_puts_large_weights_in_blobs() {
    check("bind", &layers());
}

#[test]
fn lower_goes_across_the_lanes_and_counts_the_tail() {
    let scaled = graph(|b| {
        let (x, w) = (input(b, DType::F32, &[35])?, weights(b, DType::F32, &[35])?);
        b.mul(x, w)
    });
    check("lower_map", &scaled);
    let peak = graph(|b| {
        input(b, DType::I32, &[64]).and_then(|x| b.reduce(Reduction::Max, x, &[0], false))
    });
    check("lower_reduction", &peak);
}

#[test]
fn lower_rounds_a_stored_half_once() {
    let halved = graph(|b| input(b, DType::F32, &[8]).and_then(|x| b.cast(x, DType::F16)));
    check("lower_half", &halved);
}

#[test]
fn schedule_gives_temporaries_their_lives_and_places() {
    check("schedule", &layers());
}

#[test]
fn entry_calls_the_kernels() {
    let negated = graph(|b| input(b, DType::F32, &[4]).and_then(|x| b.neg(x)));
    check("entry", &negated);
}
