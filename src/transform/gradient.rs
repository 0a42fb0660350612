//! Gradients of traced tensors.

use tensorkiln_ops::Builder;

use super::control::rebuild;
use crate::tensor::{apply, apply_many, origin, trace};
use crate::{Error, Tensor, Tree, flatten};

impl Tensor {
    /// The gradient of this tensor, one float, with respect to each tensor of a tree.
    ///
    /// It is part of the graph, so it is fused and compiled with the rest, and it has a gradient of
    /// its own. It can be taken only inside [`jit`](crate::jit), since outside a tensor forgets
    /// how it was made. `while_loop`, `bitcast` and `EnvFunc`s have none.
    ///
    /// ```
    /// use tensorkiln::{Tensor, jit};
    /// let slope = jit(|x: &Tensor| (x * x * x).sum_all().grad(x));
    /// assert_eq!(slope.call(&Tensor::from([1.0f32, 2.0]))?.to_vec::<f32>()?, [3.0, 12.0]);
    /// # Ok::<(), tensorkiln::Error>(())
    /// ```
    #[track_caller]
    pub fn grad<T: Tree + Clone>(&self, sources: &T) -> T {
        let (origin, operands) = (origin("grad"), [vec![self], flatten(sources)].concat());
        let gradients = match trace::is_active() {
            true => trace::with(|trace| Ok(trace.given().clone())).and_then(|given| {
                apply_many(origin, &operands, |b, all| b.gradients_given(all[0], &all[1..], &given))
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
