//! [`Op::Recur`](crate::Op::Recur), one step after another.

use super::node::size;
use crate::graph::{Recurrence, TensorType};
use crate::{Array, Result};

/// The results, of `types`, of a recurrence whose sizes are numbers.
pub(super) fn recur(
    recurrence: &Recurrence,
    operands: &[&Array],
    types: &[TensorType],
    body: &mut dyn FnMut(&[Array]) -> Result<Vec<Array>>,
) -> Result<Vec<Array>> {
    let (initial, scanned, fixed) = recurrence.split(operands);
    let (steps, mut passes) = (size(&recurrence.steps), Vec::new());
    let mut state: Vec<Array> = initial.iter().copied().cloned().collect();
    for pass in 0..steps {
        let step = if recurrence.reverse { steps - 1 - pass } else { pass };
        let elements = scanned.iter().map(|x| {
            let first = step * (x.len() / steps);
            Array::from_fn(x.dtype(), x.shape()[1..].to_vec(), |at| x.get(first + at))
        });
        let inputs = state.iter().cloned().chain(elements).chain(fixed.iter().copied().cloned());
        let mut next = body(&inputs.collect::<Vec<_>>())?;
        let stacked = next.split_off(recurrence.carried);
        passes.push([stacked, std::mem::replace(&mut state, next)].concat());
    }
    if recurrence.reverse {
        passes.reverse();
    }
    for (position, ty) in types[recurrence.carried..].iter().enumerate() {
        let shape: Vec<usize> = ty.shape.iter().map(size).collect();
        let each: usize = shape[1..].iter().product();
        state
            .push(Array::from_fn(ty.dtype, shape, |at| passes[at / each][position].get(at % each)));
    }
    Ok(state)
}
