//! State that functions read and update.

use std::fmt;
use std::sync::Arc;

use crate::exclusive::{Exclusive, Held};
use crate::tensor::origin;
use crate::tensor::trace;
use crate::{Error, Result, Tensor};

/// A named tensor that lasts from one call to the next. Clones are the same variable.
///
/// A function that uses one updates it in place. A call that fails leaves it unchanged, and calls
/// that share a variable take turns. Its element type and shape never change.
///
/// ```
/// use tensorkiln::{Tensor, Variable, jit};
/// let count = Variable::new("count", Tensor::scalar(0i64));
/// let shared = count.clone();
/// let add = jit(move |step: &Tensor| shared.set(shared.get() + step));
/// add.call(&Tensor::scalar(2i64))?;
/// add.call(&Tensor::scalar(3i64))?;
/// assert_eq!(count.get().item::<i64>()?, 5);
/// # Ok::<(), tensorkiln::Error>(())
/// ```
#[derive(Clone)]
pub struct Variable(Arc<Shared>);

struct Shared {
    name: String,
    /// Plain data, or an error.
    value: Exclusive<Tensor>,
}

impl Variable {
    /// A variable that starts as `initial`. Make it outside the function that uses it.
    #[track_caller]
    pub fn new(name: &str, initial: Tensor) -> Self {
        let value = Exclusive::new(initial.computed().cloned().into());
        Self(Arc::new(Shared { name: name.to_owned(), value }))
    }

    /// The name by which a [`Graph`](crate::Graph) lists it.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The current value. Later updates do not change the tensor that this returns.
    pub fn get(&self) -> Tensor {
        match trace::is_active() {
            true => trace::with(|trace| trace.get(self)).into(),
            false => self.snapshot().into(),
        }
    }

    /// Replaces the value. Inside [`jit`](crate::jit), an error in it is the call's error.
    /// Outside, the error is what [`Variable::get`] then gives: see [`Variable::try_set`].
    #[track_caller]
    pub fn set(&self, value: Tensor) {
        let Err(error) = self.try_set(value) else { return };
        if trace::is_active() {
            trace::fail(error);
        } else if let Ok(mut held) = self.hold() {
            *held = Tensor::deferred_error(error);
        }
    }

    /// Replaces the value, or else says why not and leaves it as it is.
    #[track_caller]
    pub fn try_set(&self, value: Tensor) -> Result<()> {
        let origin = origin(&format!("setting {:?}", self.name()));
        if trace::is_active() {
            return trace::with(|trace| trace.set(self, &value, origin));
        }
        let (value, mut held) = (value.computed()?, self.hold()?);
        match (held.ir_type(), value.ir_type()?) {
            (Ok(own), new) if own != new => {
                Err(Error::new(format!("{origin}: it is {own}, not {new}")))
            }
            _ => {
                *held = value.clone();
                Ok(())
            }
        }
    }

    pub(crate) fn snapshot(&self) -> Result<Tensor> {
        self.hold()?.computed().cloned()
    }

    pub(crate) fn identity(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    fn hold(&self) -> Result<Held<'_, Tensor>> {
        let in_use =
            || Error::new(format!("variable {:?} is in use by the running call", self.name()));
        self.0.value.hold().ok_or_else(in_use)
    }

    /// Locks them all. Every thread takes them in one order, so none waits for another for ever.
    pub(crate) fn hold_all(variables: &[Variable]) -> Result<Vec<Held<'_, Tensor>>> {
        let mut order: Vec<usize> = (0..variables.len()).collect();
        order.sort_unstable_by_key(|&position| variables[position].identity());
        let held = order.into_iter().map(|position| Ok((position, variables[position].hold()?)));
        let mut held: Vec<_> = held.collect::<Result<_>>()?;
        held.sort_unstable_by_key(|&(position, _)| position);
        Ok(held.into_iter().map(|(_, value)| value).collect())
    }
}

impl fmt::Debug for Variable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Variable").field(&self.name()).field(&Tensor::from(self.snapshot())).finish()
    }
}
