//! Work is split for the threads that are asked for, and no bit depends on that.

use tensorkiln_driver::{compile, lower};
use tensorkiln_ir::program::Action;
use tensorkiln_ir::{DType, Result, Value};

use super::{Case, build, on};

/// Each kind that splits by the number of threads. The first three need a prologue.
fn kinds(c: &mut Case) -> Result<Vec<Value>> {
    let (image, filter) =
        (c.input(DType::F32, &[1, 32, 16, 16], 1)?, c.weights(DType::F32, &[256, 32, 3, 3])?);
    let winograd = c.b.conv(image, filter, &[Default::default(), Default::default()], 1)?;
    let (x, y) = (c.input(DType::F32, &[157, 130], 1)?, c.input(DType::F32, &[130, 300], 0)?);
    let [q, k, v] = [[6, 97, 8], [6, 8, 97], [6, 97, 8]].map(|shape| c.floats(&shape));
    let scores = c.b.matmul(q?, k?)?;
    let shares = c.b.softmax(scores, 2)?;
    let (w, row) = (c.weights(DType::F32, &[130, 528])?, c.input(DType::F32, &[1, 130], 1)?);
    let products =
        [(x, y), (shares, v?), (x, w), (row, w), (row, y)].map(|(a, b)| c.b.matmul(a, b));
    [Ok(winograd)].into_iter().chain(products).collect()
}

#[test]
fn results_are_the_same_for_any_split() {
    for symbolic in [false, true] {
        let (graph, inputs) = build(symbolic, &kinds);
        let bytes_on = |threads| {
            let outputs = compile(&graph, &on(threads)).unwrap().call(&inputs).unwrap();
            outputs.iter().map(|output| output.bytes().to_vec()).collect::<Vec<_>>()
        };
        let alone = bytes_on(1);
        for threads in [3, 16, 64] {
            assert!(bytes_on(threads) == alone, "on {threads} threads, symbolic: {symbolic}");
        }
    }
}

#[test]
fn each_thread_gets_a_task_and_none_repeats_the_packing() {
    let graph = build(false, &kinds).0;
    let prologues = |threads| {
        let program = lower(&graph, &on(threads)).unwrap();
        let large = program.calls().into_iter().filter(|call| !call.operations.is_at_most(1 << 20));
        large.for_each(|call| assert!(!call.tasks.is_at_most(threads * 7 / 8), "{call}"));
        let is_prologue =
            |action: &&Action| matches!(action, Action::CallFunction(call) if call.is_prologue);
        program.sequence.iter().filter(is_prologue).count()
    };
    assert_eq!([prologues(1), prologues(16)], [0, 3]);
}
