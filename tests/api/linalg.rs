//! Factorizations and solves, held against the products that undo them.

use tensorkiln::*;

use crate::failure;
use crate::random::values::Dice;
use crate::transforms::{assert_near, numbers, sample};

/// What must be 0, for matrices `a` and right sides `b`.
fn residuals((a, b): &(Tensor, Tensor)) -> Vec<Tensor> {
    let (identity, positions) = (Tensor::eye(a.dim(-1), DType::F64), Tensor::arange(a.dim(-1)));
    let (is_lower, positive) =
        (positions.unsqueeze(1).ge(&positions), a.matmul(&a.t()) + &identity);
    let (factor, dominant) = (positive.cholesky(), a + &identity * a.dim(-1));
    let diagonal = (&factor * &identity).sum(-1);
    vec![
        a.matmul(&a.solve(b)) - b,
        a.matmul(&a.inverse()) - &identity,
        factor.matmul(&factor.t()) - &positive,
        is_lower.select(0, &factor),
        is_lower.select(&dominant, 0).matmul(&dominant.solve_lower(b)) - b,
        is_lower.t().select(&dominant, 0).matmul(&dominant.solve_upper(b)) - b,
        positive.logdet() - diagonal.log().sum(-1) * 2,
        a.det() / (a.slogdet().0 * a.slogdet().1.exp()) - 1,
        a.det().sum_all().grad(a).matmul(&a.t()) / a.det().unsqueeze(-1).unsqueeze(-1) - &identity,
    ]
}

fn check(f: &CompiledFunction<(Tensor, Tensor), Vec<Tensor>>, batch: &[usize], size: usize) {
    let dice = &mut Dice(size as u64);
    let inputs = (
        sample(&[batch, &[size, size]].concat(), dice),
        sample(&[batch, &[size, 2]].concat(), dice),
    );
    for (at, residual) in f.call(&inputs).unwrap().iter().enumerate() {
        assert!(
            numbers(residual).iter().all(|x| x.abs() < 1e-8),
            "{batch:?} {size}: {at} is {residual}"
        );
    }
}

#[test]
fn every_size_and_batch_is_solved() {
    let f = jit(residuals);
    let cases: [(&[usize], usize); 8] =
        [(&[], 0), (&[], 1), (&[37], 2), (&[2, 5], 3), (&[], 6), (&[0], 3), (&[9], 11), (&[], 40)];
    cases.into_iter().for_each(|(batch, size)| check(&f, batch, size));
    let names = [
        ("0", 0, "batch"),
        ("1", 0, "batch"),
        ("0", 1, "size"),
        ("0", 2, "size"),
        ("1", 1, "size"),
    ];
    let f = jit_with(
        residuals,
        names
            .into_iter()
            .fold(Options::new(), |it, (path, axis, name)| it.symbolic(path, axis, name)),
    );
    [(1, 1), (3, 4), (2, 12)].into_iter().for_each(|(batch, size)| check(&f, &[batch], size));
    assert_eq!(f.recapture_count(), 0);
}

#[test]
fn known_answers() {
    let swap = Tensor::from([[0.0f64, 2.0], [4.0, 0.0]]);
    assert_near(&swap.det(), &[-8.0], 0.0);
    assert!(numbers(&swap.logdet())[0].is_nan());
    assert_near(&swap.solve(&Tensor::from([2.0f64, 8.0])), &[2.0, 1.0], 0.0);
    assert_near(
        &swap.solve(&Tensor::from([[2.0f64, 8.0], [4.0, 4.0]]).unsqueeze(2)),
        &[2.0, 1.0, 1.0, 2.0],
        0.0,
    );
    assert_near(&swap.cast(DType::F16).inverse().cast(DType::F64), &[0.0, 0.25, 0.5, 0.0], 0.0);
    assert_near(&(Tensor::eye(300, DType::F64) * 100).logdet(), &[300.0 * 100f64.ln()], 1e-12);
    assert_near(&Tensor::einsum("ii,...j->j", [&(&swap + 1), &swap.at(0, 0)]), &[0.0, 4.0], 0.0);
}

#[test]
fn a_singular_matrix_gives_no_finite_solution() {
    for size in [2, 12] {
        let ones = Tensor::ones([size, size], DType::F64);
        for result in [ones.inverse(), ones.cholesky(), ones.logdet(), (&ones * f64::NAN).det()] {
            assert!(numbers(&result).iter().any(|x| !x.is_finite()), "{result}");
        }
        assert_near(&ones.det(), &[0.0], 0.0);
    }
    let slopes = jit(|a: &Tensor| a.det().grad(a)).call(&Tensor::from([[1.0f64, 2.0], [2.0, 4.0]]));
    assert_near(&slopes.unwrap(), &[4.0, -2.0, -2.0, 1.0], 0.0);
}

#[test]
fn wrong_operands_are_named() {
    let (square, wide) = (Tensor::eye(2, DType::F32), Tensor::zeros([2, 3], DType::F32));
    let cases = [
        (wide.det(), "square matrices are needed, not f32[2, 3]"),
        (square.at(0, 0).cholesky(), "square matrices are needed, not f32[2]"),
        (square.cast(DType::I32).inverse(), "a float tensor is needed"),
        (square.solve(&wide.t()), "f32[3, 2] cannot be the right side for f32[2, 2]"),
        (square.solve(&Tensor::scalar(1.0f32)), "cannot be the right side"),
        (square.solve(&square.cast(DType::F64)), "cannot be the right side"),
        (Tensor::einsum("ij,jk", [&square]), "does not have 1 terms"),
        (Tensor::einsum("ij,kj", [&square, &wide]), "do not broadcast"),
    ];
    for (tensor, cause) in cases {
        let message = failure(tensor.to_vec::<f32>());
        assert!(message.contains(cause) && message.matches("linalg.rs").count() == 1, "{message}");
    }
}
