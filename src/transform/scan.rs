//! Loops over sequences.

use tensorkiln_ops::Steps;

use super::capture::{apply_closure, capture, element_types, rebuild, structure, traced, types};
use crate::tensor::origin;
use crate::{Dim, Error, Tree, flatten};

/// How [`scan_with`] runs.
///
/// ```
/// use tensorkiln::{ScanOptions, Tensor, scan_with};
/// let options = ScanOptions::new().length(10);
/// let (power, ()) = scan_with(&Tensor::scalar(1i32), &(), |x, ()| (x * 2, ()), options);
/// assert_eq!(power.item::<i32>()?, 1024);
/// # Ok::<(), tensorkiln::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct ScanOptions {
    length: Option<Dim>,
    reverse: bool,
    block: Option<usize>,
}

impl ScanOptions {
    /// Those of [`scan`].
    pub fn new() -> Self {
        Self::default()
    }

    /// The number of steps. It is needed only if there is no tensor to go along.
    pub fn length(self, steps: impl Into<Dim>) -> Self {
        Self { length: Some(steps.into()), ..self }
    }

    /// Goes from the last element to the first. What is stacked stays in the elements' order.
    pub fn reverse(self) -> Self {
        Self { reverse: true, ..self }
    }

    /// Lets a gradient store only one state in every `steps`, and make the steps between again. It
    /// then holds `length / steps + steps` states, for the cost of one more forward pass.
    pub fn recompute(self, steps: usize) -> Self {
        Self { block: Some(steps), ..self }
    }
}

/// Runs `step` on a state and on each element along the first axis of `sequences`, in order.
///
/// `step` gives the next state and a tree to stack. The result is the last state and the stacks.
/// The state keeps its structure, types and shapes. `step` runs only to be captured.
///
/// ```
/// use tensorkiln::{Tensor, scan};
/// let values = Tensor::from([1i32, 2, 3]);
/// let (sum, before) = scan(&Tensor::scalar(0i32), &values, |sum, x| (sum + x, sum.clone()));
/// assert_eq!((sum.item::<i32>()?, before.to_vec::<i32>()?), (6, vec![0, 1, 3]));
/// # Ok::<(), tensorkiln::Error>(())
/// ```
#[track_caller]
pub fn scan<S: Tree + Clone, X: Tree + Clone, Y: Tree>(
    initial: &S,
    sequences: &X,
    step: impl FnOnce(&S, &X) -> (S, Y),
) -> (S, Y) {
    scan_with(initial, sequences, step, ScanOptions::new())
}

/// As [`scan`], with [`ScanOptions`].
#[track_caller]
pub fn scan_with<S: Tree + Clone, X: Tree + Clone, Y: Tree>(
    initial: &S,
    sequences: &X,
    step: impl FnOnce(&S, &X) -> (S, Y),
    options: ScanOptions,
) -> (S, Y) {
    let (origin, both) = (origin("scan"), (initial.clone(), sequences.clone()));
    traced(|| {
        let taken =
            types(initial).and_then(|own| Ok([own, element_types(&origin, sequences)?].concat()));
        let (result, mut body) = capture(&origin, &both, taken, |(state, x)| step(state, x));
        if structure(initial) != structure(&result.0) {
            body = body.and(Err(Error::new(format!("{origin}: a step changes the state's tree"))));
        }
        let tensors = apply_closure(origin, body, &flatten(&both), |b, step, values| {
            let (state, scanned) = values.split_at(flatten(initial).len());
            let count = match (options.length, scanned.first()) {
                (Some(length), _) => length.0?,
                (None, Some(&first)) => b.size(first, 0)?,
                (None, None) => {
                    return Err(b.error("with no tensor to go along, give `ScanOptions::length`"));
                }
            };
            let (steps, yielded) =
                (Steps { count, reverse: options.reverse }, step.graph.outputs.len());
            let mut results = match options.block {
                Some(0) => Err(b.error("`ScanOptions::recompute` needs at least 1 step")),
                Some(block) => b.recur_in_blocks(&steps, block, state, scanned, &step),
                None => b.recur_with(&steps, state, scanned, step),
            }?;
            results.truncate(yielded);
            Ok(results)
        });
        rebuild(result, tensors)
    })
}
