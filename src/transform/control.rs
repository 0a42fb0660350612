//! Branches and loops that stay in the compiled code.

use tensorkiln_ir::{self as ir, ensure};

use super::capture::{capture_body, rebuild, structure, types, with_error};
use crate::tensor::origin;
use crate::tensor::trace::{is_active, with};
use crate::{Result, Tensor, Tree, flatten};

/// Runs one of two closures, by a bool tensor of one element.
///
/// Inside [`jit`](crate::jit), both are captured and the code chooses. They must give trees of one
/// structure, whose tensors agree in element type and rank. Sizes may differ.
///
/// ```
/// use tensorkiln::{Tensor, cond, jit};
/// let f = jit(|x: &Tensor| cond(&x.sum_all().gt(0), || x * 2, || x.slice(0, ..1)));
/// assert_eq!(f.call(&Tensor::from([1i32, 2]))?.to_vec::<i32>()?, [2, 4]);
/// assert_eq!(f.call(&Tensor::from([1i32, -2]))?.to_vec::<i32>()?, [1]);
/// # Ok::<(), tensorkiln::Error>(())
/// ```
#[track_caller]
pub fn cond<T: Tree>(
    condition: &Tensor,
    if_true: impl FnOnce() -> T,
    if_false: impl FnOnce() -> T,
) -> T {
    let origin = origin("cond");
    if !is_active() {
        return match truth(condition, &origin) {
            Ok(true) => if_true(),
            Ok(false) => if_false(),
            Err(error) => with_error(if_true(), error),
        };
    }
    let (template, first) = capture_body(&origin, &[], |_| (if_true(), None));
    let (other, second) = capture_body(&origin, &[], |_| (if_false(), None));
    let results = with(|trace| {
        let bodies = [Ok(first?), Ok(second?)];
        ensure!(
            structure(&template) == structure(&other),
            "{origin}: the branches give different trees"
        );
        trace.apply(origin, &[condition], |b, values| b.branch(values[0], bodies))
    });
    rebuild(template, results)
}

/// Replaces the state, at first `initial`, by `step` of it while `condition` of it holds.
///
/// Inside [`jit`](crate::jit) this is a native loop, whose closures run only to be captured. The
/// state keeps its structure, element types and ranks. Its sizes may change.
///
/// ```
/// use tensorkiln::{Tensor, jit, while_loop};
/// let halvings = jit(|x: &Tensor| {
///     let start = (x.clone(), Tensor::scalar(0i32));
///     while_loop(&start, |(x, _)| x.gt(1), |(x, count)| (x / 2, count + 1)).1
/// });
/// assert_eq!(halvings.call(&Tensor::scalar(1024i64))?.item::<i32>()?, 10);
/// # Ok::<(), tensorkiln::Error>(())
/// ```
#[track_caller]
pub fn while_loop<T: Tree + Clone>(
    initial: &T,
    condition: impl Fn(&T) -> Tensor,
    step: impl Fn(&T) -> T,
) -> T {
    let (origin, mut state) = (origin("while_loop"), initial.clone());
    if is_active() {
        return rebuild(state, capture_loop(&origin, initial, &condition, &step));
    }
    loop {
        match truth(&condition(&state), &origin) {
            Ok(true) => state = step(&state),
            Ok(false) => return state,
            Err(error) => return with_error(state, error),
        }
    }
}

fn capture_loop<T: Tree + Clone>(
    origin: &ir::Origin,
    initial: &T,
    condition: &dyn Fn(&T) -> Tensor,
    step: &dyn Fn(&T) -> T,
) -> Result<Vec<Tensor>> {
    let (first, carried) = (condition(initial), flatten(initial));
    let mut types = types(initial)?;
    loop {
        let (next, body) = capture_body(origin, &types, |current| {
            let next = step(&rebuild(initial.clone(), current));
            let again = condition(&next);
            (next, Some(again))
        });
        let body = body?;
        ensure!(
            structure(initial) == structure(&next),
            "{origin}: a step changes the state's tree"
        );
        let mut is_settled = false;
        let results = with(|trace| {
            trace.apply(origin.clone(), &[&[&first], &carried[..]].concat(), |b, values| {
                let results = b.repeat(values[0], &values[1..], &mut types, body)?;
                is_settled = results.is_some();
                Ok(results.unwrap_or_default())
            })
        })?;
        if is_settled {
            return Ok(results);
        }
    }
}

fn truth(condition: &Tensor, origin: &ir::Origin) -> Result<bool> {
    let ty = condition.ir_type()?;
    ensure!(
        ty.dtype == ir::DType::Bool && ty.count() == 1,
        "{origin}: a condition must be one bool, not {ty}"
    );
    condition.item()
}
