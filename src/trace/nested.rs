//! Calling a `jit` function while another is being captured.
//!
//! Its callable runs in the caller's trace, but must mean what it does alone. There each argument is
//! an input of its own, so a gradient that it takes knows nothing of how the caller made them.

use super::{Source, Trace, with};
use crate::tensor::{Kind, origin};
use crate::{Arguments, Parser, Result, Tensor, flatten};

/// Runs `callable` on `arguments` as part of this thread's trace.
#[track_caller]
pub(crate) fn call_nested<I: Arguments + ?Sized, O>(
    arguments: &I,
    callable: &dyn Fn(&I) -> Result<O>,
) -> Result<O> {
    let (passed, origin) = (flatten(arguments), origin("a nested call"));
    let (outer, own) = with(|trace| Ok((trace.given.len(), trace.enter_call(origin, &passed)?)))?;
    let mut parser = Parser::new(own, &passed);
    let result = arguments.unflatten_arguments(&mut parser).and_then(|own| callable(&own));
    with(|trace| {
        trace.given.truncate(outer);
        Ok(())
    })?;
    result
}

impl Trace {
    /// Gives a new tensor for each float of `passed`, and makes gradients stop at those and at the
    /// variables' present values.
    fn enter_call(
        &mut self,
        origin: tensorkiln_ir::Origin,
        passed: &[&Tensor],
    ) -> Result<Vec<Tensor>> {
        let mut own = Vec::new();
        for &tensor in passed {
            if !tensor.ir_type()?.dtype.is_float() {
                own.push(tensor.clone());
                continue;
            }
            let copy =
                self.apply(origin.clone(), &[tensor], |_, same| Ok(same.to_vec()))?.remove(0);
            if let Kind::Traced(traced) = &*copy.0 {
                traced.passed.get_or_init(|| tensor.clone());
                self.given.push(traced.value);
            }
            own.push(copy);
        }
        for leaf in &self.leaves {
            if let Source::Variable(_, Some(current)) = &leaf.source
                && let Kind::Traced(traced) = &*current.0
            {
                self.given.push(traced.value);
            }
        }
        Ok(own)
    }
}
