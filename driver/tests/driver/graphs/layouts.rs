//! What follows a convolution keeps its channels last, and nothing else is drawn into that layout.

use tensorkiln_compiler::{Hooks, Layout, optimize};
use tensorkiln_driver::{Options, lower};
use tensorkiln_ir::{Array, DType, Dim, Op, Result, Value};
use tensorkiln_ops::Sliding;

use super::{Case, build, check, on};

const CHANNELS: usize = 12;

fn mix(c: &mut Case, x: Value) -> Result<Value> {
    let filter = c.weights(DType::F32, &[CHANNELS, CHANNELS, 1, 1])?;
    c.b.conv(x, filter, &[Sliding::default(), Sliding::default()], 1)
}

/// Checks `between` with a convolution on each side, and that all its arithmetic is channels last.
fn check_between_convolutions(between: impl Fn(&mut Case, Value) -> Result<Value>) {
    let body = |c: &mut Case| {
        let x = c.input(DType::F32, &[2, CHANNELS, 5, 7], 1)?;
        let x = mix(c, x)?;
        let x = between(c, x)?;
        Ok(vec![mix(c, x)?])
    };
    check(body);
    let layout = Layout::for_isa(Options::default().target().unwrap().cpu.isa);
    let graph = optimize(&build(false, &body).0, &layout, false, Hooks::default()).unwrap();
    let pictures = graph.nodes().iter().filter(|node| {
        let large = node.ty.count().as_usize().is_some_and(|count| count >= 2 * CHANNELS * 5 * 7);
        large && matches!(node.op, Op::Binary(_) | Op::Gather)
    });
    let last_axes: Vec<_> = pictures.filter_map(|node| node.ty.shape.last()?.as_usize()).collect();
    assert!(!last_axes.is_empty(), "{graph}");
    assert!(last_axes.iter().all(|&size| CHANNELS.is_multiple_of(size)), "{graph}");
}

#[test]
fn a_group_norm_leaves_the_channels_last() {
    for groups in [1, 3, CHANNELS] {
        check_between_convolutions(|c, x| {
            let shape = c.b.shape(x);
            let grouped = [shape[0].clone(), groups.into(), Dim::from(CHANNELS / groups * 5 * 7)];
            let grouped = c.b.reshape(x, &grouped)?;
            let normal = c.b.layer_norm(grouped, &[2], 1e-5)?;
            let scales = c.weights(DType::F32, &[groups, 1])?;
            let scaled = c.b.mul(normal, scales)?;
            c.b.reshape(scaled, &shape)
        });
    }
}

#[test]
fn interpolating_leaves_the_channels_last() {
    check_between_convolutions(|c, mut x| {
        for axis in [3, 2] {
            let mut taken = |positions: [i64; 8]| {
                let positions = c.b.constant(Array::vector(positions.to_vec()))?;
                c.b.take(x, positions, axis)
            };
            let (low, high) = (taken([0, 0, 1, 1, 2, 2, 3, 3])?, taken([0, 1, 1, 2, 2, 3, 3, -1])?);
            x = c.b.add(low, high)?;
        }
        Ok(x)
    });
}

#[test]
fn attention_with_a_bias_whose_heads_are_last_is_one_kernel() {
    let body = |c: &mut Case| {
        let mut part = || c.input(DType::F32, &[1, 3, 20, 8], 0);
        let (queries, keys, values) = (part()?, part()?, part()?);
        let (keys, bias) = (c.b.transpose(keys, 2, 3)?, c.input(DType::F32, &[1, 20, 20, 3], 0)?);
        let (scores, bias) = (c.b.matmul(queries, keys)?, c.b.permute(bias, &[0, 3, 1, 2])?);
        let scores = c.b.add(scores, bias)?;
        let weights = c.b.softmax(scores, 3)?;
        Ok(vec![c.b.matmul(weights, values)?])
    };
    check(body);
    assert_eq!(lower(&build(false, &body).0, &on(1)).unwrap().calls().len(), 1);
}
