//! Calling a `jit` function while another is being captured.
//!
//! Its callable runs in the caller's trace, but must mean what it does alone. There each argument is
//! an input of its own, so a gradient that it takes knows nothing of how the caller made them.

use crate::tensor::origin;
use crate::tensor::trace::with;
use crate::{Arguments, Parser, Result, flatten};

/// Runs `callable` on `arguments` as part of this thread's trace.
#[track_caller]
pub(crate) fn call_nested<I: Arguments + ?Sized, O>(
    arguments: &I,
    callable: &dyn Fn(&I) -> Result<O>,
) -> Result<O> {
    let (passed, origin) = (flatten(arguments), origin("a nested call"));
    let (outer, own) = with(|trace| Ok((trace.given().len(), trace.enter_call(origin, &passed)?)))?;
    let mut parser = Parser::new(own, &passed);
    let result = arguments.unflatten_arguments(&mut parser).and_then(|own| callable(&own));
    with(|trace| {
        trace.given().truncate(outer);
        Ok(())
    })?;
    result
}
