//! How many kernels a graph becomes, and how many functions those need.

use tensorkiln_driver::lower;
use tensorkiln_ir::{DType, Program, Result, Value};
use tensorkiln_ops::Sliding;

use super::{Case, build, check, on};

/// The program with known sizes, having checked that symbolic ones make as many kernels.
fn program(body: impl Fn(&mut Case) -> Result<Vec<Value>>) -> Program {
    let [fixed, symbolic] = [false, true].map(|open| lower(&build(open, &body).0, &on(1)).unwrap());
    assert_eq!(fixed.calls().len(), symbolic.calls().len(), "{symbolic}");
    fixed
}

fn dense(c: &mut Case, x: Value, size: usize) -> Result<Value> {
    let (weights, bias) = (c.weights(DType::F32, &[size, size])?, c.weights(DType::F32, &[size])?);
    let product = c.b.matmul(x, weights)?;
    let sum = c.b.add(product, bias)?;
    c.b.gelu(sum)
}

#[test]
fn softmax_is_one_kernel() {
    let program = program(|c| c.floats(&[12, 40, 40]).and_then(|x| Ok(vec![c.b.softmax(x, 2)?])));
    assert_eq!(program.calls().len(), 1);
    assert_eq!(program.temporary_bytes, 0);
}

#[test]
fn a_norm_with_its_residual_is_one_kernel() {
    let program = program(|c| {
        let (x, skip) = (c.floats(&[40, 96])?, c.floats(&[40, 96])?);
        let sum = c.b.add(x, skip)?;
        Ok(vec![c.b.layer_norm(sum, &[1], 1e-5)?, sum])
    });
    assert_eq!(program.calls().len(), 1);
}

#[test]
fn a_total_is_computed_once_for_all_elements() {
    let program = program(|c| {
        let x = c.floats(&[20, 30])?;
        let total = c.b.sum(x, &[0, 1], false)?;
        Ok(vec![c.b.div(x, total)?])
    });
    assert!(
        program.calls().iter().all(|call| call.operations.is_at_most(4 * 20 * 30)),
        "{program}"
    );
}

#[test]
fn loading_leaves_endless_work_on_constants_to_the_call() {
    let sum_of = |count: usize| {
        program(|c| {
            let (x, seed) = (c.floats(&[4])?, c.weights(DType::F32, &[1])?);
            let many = c.b.broadcast_to(seed, &[count.into()])?;
            let total = c.b.sum(many, &[0], false)?;
            Ok(vec![c.b.add(x, total)?])
        })
    };
    assert_eq!(sum_of(1 << 14).blobs.len(), 1);
    assert_eq!(sum_of(1 << 40).blobs.len(), 0);
}

#[test]
fn a_product_with_bias_and_gelu_is_one_kernel() {
    let program =
        program(|c| c.input(DType::F32, &[2, 20, 96], 2).and_then(|x| Ok(vec![dense(c, x, 96)?])));
    assert_eq!(program.calls().len(), 1);
}

#[test]
fn equal_layers_share_a_function_and_differ_in_their_records() {
    let program = program(|c| {
        let x = c.input(DType::F32, &[20, 96], 1)?;
        Ok(vec![(0..4).try_fold(x, |x, _| dense(c, x, 96))?])
    });
    let calls = program.calls();
    assert_eq!(calls.len(), 4);
    assert!(calls.windows(2).all(|pair| pair[0].func_name == pair[1].func_name), "{program}");
    assert!(calls.is_sorted_by(|a, b| a.param_start_offset < b.param_start_offset));
    assert_eq!(program.temporary_bytes, 2 * 20 * 96 * 4);
}

#[test]
fn a_tiny_network_is_one_kernel() {
    let body = |c: &mut Case| {
        let (x, first) = (c.floats(&[1, 20])?, c.weights(DType::F32, &[24, 20])?);
        let first = c.b.transpose(first, 0, 1)?;
        let hidden = c.b.matmul(x, first)?;
        Ok(vec![dense(c, hidden, 24)?])
    };
    assert_eq!(lower(&build(false, &body).0, &on(1)).unwrap().calls().len(), 1);
    check(body);
}

#[test]
fn attention_is_one_kernel_and_stores_no_scores() {
    let program = program(|c| {
        let mut part = || c.input(DType::F32, &[3, 50, 16], 2);
        let (queries, keys, values) = (part()?, part()?, part()?);
        let keys = c.b.transpose(keys, 1, 2)?;
        let scores = c.b.matmul(queries, keys)?;
        let weights = c.b.softmax(scores, 2)?;
        Ok(vec![c.b.matmul(weights, values)?])
    });
    assert_eq!(program.calls().len(), 1);
    assert_eq!(program.temporary_bytes, 0);
}

#[test]
fn a_chain_of_convolutions_changes_layout_only_on_the_way_in() {
    let program = program(|c| {
        let mut x = c.input(DType::F32, &[2, 16, 10, 10], 1)?;
        for _ in 0..3 {
            let filter = c.weights(DType::F32, &[16, 16, 1, 1])?;
            let mixed = c.b.conv(x, filter, &[Sliding::default(), Sliding::default()], 1)?;
            x = c.b.relu(mixed)?;
        }
        Ok(vec![x])
    });
    assert_eq!(program.calls().len(), 4);
}
