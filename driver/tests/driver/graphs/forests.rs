//! Ensembles of trees, in each form that their tables take.

use tensorkiln_driver::compile;
use tensorkiln_ir::graph::{Forest, Reduction, TreeNode, interpret};
use tensorkiln_ir::{Array, DType, Scalar};
use tensorkiln_ops::{ForestBuilder, Question};

use super::{build, check, noise, on};

const COLUMNS: usize = 11;

#[derive(Clone, Copy)]
struct Shape {
    dtype: DType,
    trees: usize,
    depth: usize,
    /// How many leaves in eight end early, or `None` for trees that ask one question a level.
    unevenness: Option<u64>,
    targets: usize,
    votes: usize,
    reduction: Reduction,
}

const BOOSTED: Shape = Shape {
    dtype: DType::F32,
    trees: 19,
    depth: 4,
    unevenness: Some(1),
    targets: 1,
    votes: 1,
    reduction: Reduction::Sum,
};

fn random(seed: u64) -> u64 {
    let bits = seed.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (bits ^ bits >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 16
}

fn grow(forest: &mut ForestBuilder, shape: Shape, tree: u64, place: u64) -> TreeNode {
    let (own, level) = (random(tree << 32 | place), place.ilog2() as usize);
    let ends =
        shape.unevenness.map_or(level + tree as usize % 2 == shape.depth, |odds| own % 8 < odds);
    if ends || level == shape.depth {
        let vote = |at: usize| {
            (
                ((own >> 8) as usize + at) as u32 % shape.targets as u32,
                random(own + at as u64) as f64 / 2e14 - 0.7,
            )
        };
        return forest.leaf(&mut Vec::from_iter((0..shape.votes).map(vote)));
    }
    let children = [2 * place, 2 * place + 1].map(|child| grow(forest, shape, tree, child));
    let asked = random(if shape.unevenness.is_some() { own } else { tree << 32 | level as u64 });
    let question = Question::AtMost((asked >> 8 & 15) as f64 / 8.0 - 1.0);
    forest.split((asked % COLUMNS as u64) as u32, question, asked & 16 == 0, children)
}

fn forest(shape: Shape) -> Forest {
    let mut forest = ForestBuilder::new(shape.dtype, shape.targets, shape.reduction);
    let roots = (0..shape.trees as u64).map(|tree| grow(&mut forest, shape, tree, 1)).collect();
    forest.finish(roots).unwrap()
}

/// Values on and beside the thresholds, with NaN, infinities and both zeros among them.
fn rows(dtype: DType, count: usize) -> Array {
    let (special, plain) = (
        [f64::NAN, -f64::NAN, -0.0, f64::INFINITY, f64::NEG_INFINITY],
        noise(dtype, &[count, COLUMNS + 2], 1),
    );
    Array::from_fn(dtype, plain.shape().to_vec(), |at| {
        let rounded = (plain.get(at).to_f64() * 16.0).round() / 16.0;
        Scalar::from_f64(
            dtype,
            special.get(random(at as u64) as usize % 32).copied().unwrap_or(rounded),
        )
    })
}

fn agrees(shape: Shape, counts: &[usize]) {
    for &count in counts {
        check(|c| {
            let x = c.given(rows(shape.dtype, count), 1)?;
            Ok(vec![c.b.forest(forest(shape), x)?])
        });
    }
}

#[test]
fn even_and_deep_trees_are_walked() {
    agrees(BOOSTED, &[0, 1, 300]);
    agrees(Shape { depth: 14, trees: 9, unevenness: Some(3), ..BOOSTED }, &[70]);
    agrees(Shape { dtype: DType::F64, depth: 10, unevenness: Some(2), ..BOOSTED }, &[33]);
    agrees(Shape { trees: 0, ..BOOSTED }, &[3]);
}

#[test]
fn votes_may_be_dense_single_or_listed() {
    agrees(Shape { targets: 5, votes: 5, ..BOOSTED }, &[37]);
    agrees(Shape { targets: 16, votes: 12, reduction: Reduction::Max, ..BOOSTED }, &[5]);
    agrees(Shape { targets: 7, reduction: Reduction::Min, ..BOOSTED }, &[37]);
    agrees(Shape { targets: 40, votes: 3, dtype: DType::F64, ..BOOSTED }, &[37]);
}

#[test]
fn oblivious_trees_go_across_the_lanes() {
    let oblivious = Shape { unevenness: None, ..BOOSTED };
    agrees(oblivious, &[2, 67, 75]);
    agrees(Shape { targets: 3, votes: 3, dtype: DType::F64, ..oblivious }, &[45]);
    let (graph, _) = build(false, &|c| {
        c.floats(&[64, COLUMNS]).and_then(|x| Ok(vec![c.b.forest(forest(oblivious), x)?]))
    });
    let program = tensorkiln_driver::lower(&graph, &on(1)).unwrap();
    assert!(program.module.to_string().contains("gather"));
}

#[test]
fn a_row_gets_the_same_bits_whether_threads_share_rows_or_trees() {
    for unevenness in [Some(1), None] {
        let (shape, all) =
            (Shape { trees: 3000, depth: 3, unevenness, ..BOOSTED }, rows(DType::F32, 50));
        let (graph, _) = build(true, &|c| {
            c.given(all.clone(), 1).and_then(|x| Ok(vec![c.b.forest(forest(shape), x)?]))
        });
        let many =
            compile(&graph, &on(1)).unwrap().call(std::slice::from_ref(&all)).unwrap().remove(0);
        super::assert_close(
            std::slice::from_ref(&many),
            &interpret(&graph, std::slice::from_ref(&all)).unwrap(),
            "",
        );
        for (threads, count) in [(1, 1), (2, 1), (5, 9), (3, 50)] {
            let first = Array::from_fn(DType::F32, vec![count, COLUMNS + 2], |at| all.get(at));
            let few = compile(&graph, &on(threads)).unwrap().call(&[first]).unwrap().remove(0);
            assert!(few.iter().eq(many.iter().take(count)), "{count} rows on {threads} threads");
        }
    }
}
