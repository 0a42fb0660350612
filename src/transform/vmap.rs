//! A function of one example as a function of many.

use super::capture::{apply_closure, capture, element_types, rebuild, traced};
use crate::tensor::origin;
use crate::{Tree, flatten};

/// The results of `function` for each element along the first axis of `examples`, stacked.
///
/// `function` runs only to be captured, and its operations then work on all examples at once.
/// Tensors that it closes over are shared. Its results must have one shape for all examples.
///
/// ```
/// use tensorkiln::{Tensor, vmap};
/// let rows = Tensor::from([[3.0f32, 4.0], [0.0, 2.0]]);
/// let lengths = vmap(&rows, |row| row.square().sum_all().sqrt());
/// assert_eq!(lengths.to_vec::<f32>()?, [5.0, 2.0]);
/// # Ok::<(), tensorkiln::Error>(())
/// ```
#[track_caller]
pub fn vmap<X: Tree + Clone, Y: Tree>(examples: &X, function: impl FnOnce(&X) -> Y) -> Y {
    let origin = origin("vmap");
    traced(|| {
        let (result, body) = capture(&origin, examples, element_types(&origin, examples), function);
        let tensors = apply_closure(origin, body, &flatten(examples), |b, f, all| b.vmap(&f, all));
        rebuild(result, tensors)
    })
}
