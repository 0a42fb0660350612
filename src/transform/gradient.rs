//! Gradients of traced tensors.

use tensorkiln_ir::{self as ir, Value};
use tensorkiln_ops::Builder;

use super::capture::{apply_closure, capture, rebuild, structure, types};
use crate::tensor::{apply, apply_many, origin, trace};
use crate::{Error, Tensor, Tree, flatten};

impl Tensor {
    /// The gradient of this tensor, one float, with respect to each tensor of a tree.
    ///
    /// It is part of the graph, so it is fused and compiled with the rest, and it has a gradient of
    /// its own. It can be taken only inside [`jit`](crate::jit), since outside a tensor forgets
    /// how it was made. `while_loop`, `bitcast` and `EnvFunc`s have none, unless
    /// [`custom_gradient`] gives them one.
    ///
    /// ```
    /// use tensorkiln::{Tensor, jit};
    /// let slope = jit(|x: &Tensor| (x * x * x).sum_all().grad(x));
    /// assert_eq!(slope.call(&Tensor::from([1.0f32, 2.0]))?.to_vec::<f32>()?, [3.0, 12.0]);
    /// # Ok::<(), tensorkiln::Error>(())
    /// ```
    #[track_caller]
    pub fn grad<T: Tree + Clone>(&self, sources: &T) -> T {
        self.differentiate(origin("grad"), sources, Builder::gradients_given)
    }

    /// As [`Tensor::grad`], of each element of this tensor. Its axes come first in each result.
    ///
    /// The cost grows with this tensor's elements. If the source has fewer, use
    /// [`jacobian`](crate::jacobian).
    ///
    /// ```
    /// use tensorkiln::{Tensor, jit};
    /// let slopes = jit(|x: &Tensor| (x * x.at(0, 0)).jacobian(x));
    /// assert_eq!(slopes.call(&Tensor::from([2.0f32, 3.0]))?.to_vec::<f32>()?, [4.0, 0.0, 3.0, 2.0]);
    /// # Ok::<(), tensorkiln::Error>(())
    /// ```
    #[track_caller]
    pub fn jacobian<T: Tree + Clone>(&self, sources: &T) -> T {
        self.differentiate(origin("jacobian"), sources, Builder::jacobians)
    }

    fn differentiate<T: Tree + Clone>(
        &self,
        origin: ir::Origin,
        sources: &T,
        build: impl FnOnce(&mut Builder, Value, &[Value], &[Value]) -> ir::Result<Vec<Value>>,
    ) -> T {
        let operands = [vec![self], flatten(sources)].concat();
        let gradients = match trace::is_active() {
            true => trace::with(|trace| Ok(trace.given().clone())).and_then(|given| {
                apply_many(origin, &operands, |b, all| build(b, all[0], &all[1..], &given))
            }),
            false => {
                Err(Error::new(format!("{origin}: a gradient can be taken only inside `jit`")))
            }
        };
        rebuild(sources.clone(), gradients)
    }

    /// This tensor, with no gradient through it.
    ///
    /// ```
    /// use tensorkiln::{Tensor, jit};
    /// let slope = jit(|x: &Tensor| (x * x.detach()).grad(x));
    /// assert_eq!(slope.call(&Tensor::scalar(3.0f32))?.item::<f32>()?, 3.0);
    /// # Ok::<(), tensorkiln::Error>(())
    /// ```
    #[track_caller]
    pub fn detach(&self) -> Tensor {
        apply("detach", &[self], |b: &mut Builder, values| b.detach(values[0]))
    }
}

/// `function` of `inputs`, with a gradient of your own.
///
/// `gradient` maps the inputs, the results and the results' gradients to the inputs' gradients. It
/// must be linear in the last, and forward mode is derived from it. Every tensor that needs a gradient
/// must be among `inputs`, and not captured by `function`.
///
/// ```
/// use tensorkiln::{Tensor, custom_gradient, jit, while_loop};
/// let slope = jit(|x: &Tensor| {
///     let newton = |x: &Tensor| {
///         while_loop(x, |y| (y * y - x).abs().gt(1e-12), |y| (y + x / y) / 2)
///     };
///     custom_gradient(x, newton, |_, root, g| g / (root * 2)).grad(x)
/// });
/// assert!((slope.call(&Tensor::scalar(4.0f64))?.item::<f64>()? - 0.25).abs() < 1e-9);
/// # Ok::<(), tensorkiln::Error>(())
/// ```
#[track_caller]
pub fn custom_gradient<X: Tree + Clone, Y: Tree + Clone>(
    inputs: &X,
    function: impl FnOnce(&X) -> Y,
    gradient: impl FnOnce(&X, &Y, &Y) -> X,
) -> Y {
    if !trace::is_active() {
        return function(inputs);
    }
    let origin = origin("custom_gradient");
    let detach = |b: &mut Builder, all: &[Value]| all.iter().map(|&x| b.detach(x)).collect();
    let results =
        function(&rebuild(inputs.clone(), apply_many(origin.clone(), &flatten(inputs), detach)));
    let all = (inputs.clone(), results.clone(), results.clone());
    let (gradients, mut body) = capture(&origin, &all, types(&all), |(x, y, g)| gradient(x, y, g));
    if structure(inputs) != structure(&gradients) {
        body = body
            .and(Err(Error::new(format!("{origin}: the gradient is not a tree like the inputs"))));
    }
    let (count, operands) =
        (flatten(&results).len(), [flatten(&results), flatten(inputs)].concat());
    let tensors = apply_closure(origin, body, &operands, |b, backward, values| {
        b.with_gradient(&values[..count], &values[count..], backward)
    });
    rebuild(results, tensors)
}
