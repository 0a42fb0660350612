//! Derivatives in forward mode.

use super::capture::{apply_closure, capture, rebuild, structure, traced, types};
use crate::tensor::origin;
use crate::{Error, Tensor, Tree, flatten};

/// The result of `function` at `point`, and its derivative along `direction`.
///
/// Nothing is stored, so this is the way to a few slopes of a long computation. It also passes
/// through [`while_loop`](crate::while_loop). Tensors that are not floats have a derivative of 0.
///
/// ```
/// use tensorkiln::{Tensor, jvp};
/// let (point, direction) = (Tensor::from([1.0f64, 2.0]), Tensor::from([0.0f64, 1.0]));
/// let (y, slope) = jvp(&point, &direction, |x| x.square().sum_all());
/// assert_eq!((y.item::<f64>()?, slope.item::<f64>()?), (5.0, 4.0));
/// # Ok::<(), tensorkiln::Error>(())
/// ```
#[track_caller]
pub fn jvp<X: Tree + Clone, Y: Tree + Clone>(
    point: &X,
    direction: &X,
    function: impl FnOnce(&X) -> Y,
) -> (Y, Y) {
    let origin = origin("jvp");
    traced(|| {
        let (result, mut body) = capture(&origin, point, types(point), function);
        if structure(point) != structure(direction) {
            body = Err(Error::new(format!(
                "{origin}: the point and the direction are different trees"
            )));
        }
        let operands = [flatten(point), flatten(direction)].concat();
        let tensors = apply_closure(origin, body, &operands, |b, function, values| {
            let (primals, tangents) = values.split_at(values.len() / 2);
            b.jvp(&function, primals, tangents)
        });
        rebuild((result.clone(), result), tensors)
    })
}

/// The result of `function` at `point`, and the derivative of each of its elements with respect to
/// each of the point's. The point's axes come last.
///
/// This is [`jvp`] along each element of the point at once, which suits a point with few. For a
/// result with few, use [`Tensor::jacobian`].
///
/// ```
/// use tensorkiln::{Tensor, jacobian};
/// let (_, slopes) = jacobian(&Tensor::from([2.0f64, 3.0]), |x| x * x.at(0, 0));
/// assert_eq!(slopes.to_vec::<f64>()?, [4.0, 0.0, 3.0, 2.0]);
/// # Ok::<(), tensorkiln::Error>(())
/// ```
#[track_caller]
pub fn jacobian<Y: Tree + Clone>(point: &Tensor, function: impl FnOnce(&Tensor) -> Y) -> (Y, Y) {
    let origin = origin("jacobian");
    traced(|| {
        let (result, body) = capture(&origin, point, types(point), function);
        let tensors =
            apply_closure(origin, body, &[point], |b, f, x| b.forward_jacobians(&f, x[0]));
        rebuild((result.clone(), result), tensors)
    })
}
