//! Compiled functions: made from a callable, or from a graph.

mod captures;
mod jit;
mod loaded;
mod runner;
mod sequence;

use std::fmt;

use jit::Jit;
pub use jit::{jit, jit_with, try_jit, try_jit_with};
use loaded::Loaded;
pub use runner::Runner;
pub use sequence::{Action, KernelCall, KernelFn, Sequence};

use crate::{Arguments, Error, Graph, Result, Tensor, Tree};

/// Where a [`CompiledFunction`] is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum State {
    /// Nothing has been captured yet.
    Pending,
    /// Calls run native code.
    Compiled,
    /// The callable reads the data of a traced tensor, so it runs at each call.
    Eager,
    /// The graph has been taken, and calls are refused.
    Taken,
}

/// A function from a tree of tensors to a tree of tensors, as native code.
///
/// It is made by [`jit`] from a callable, or by [`CompiledFunction::from_graph`]. Any number of
/// threads may call it at once.
///
/// ```
/// use tensorkiln::{CompiledFunction, State, Tensor, jit};
/// let double = jit(|x: &Tensor| x * 2);
/// assert_eq!(double.call(&Tensor::scalar(4i32))?.item::<i32>()?, 8);
///
/// let again = CompiledFunction::from_graph(double.take_graph()?)?;
/// assert_eq!(again.call(&[Tensor::scalar(5i32)])?[0].item::<i32>()?, 10);
/// assert_eq!((double.state(), again.state()), (State::Taken, State::Compiled));
/// # Ok::<(), tensorkiln::Error>(())
/// ```
pub struct CompiledFunction<I: ?Sized = [Tensor], O = Vec<Tensor>>(Source<I, O>);

enum Source<I: ?Sized, O> {
    Callable(Box<Jit<I, O>>),
    /// With the function that calls it, since only one pair of types can have a graph.
    Graph(Box<Loaded>, fn(&Loaded, &I) -> Result<O>),
}

#[cold]
fn taken() -> Error {
    Error::new("the function's graph has been taken")
}

impl<I: Arguments + ?Sized, O: Tree> CompiledFunction<I, O> {
    /// Calls the function, capturing it first if these arguments have a new signature.
    ///
    /// The result holds the function's own outputs, never its state. Inside another `jit`, the
    /// function becomes part of that one's graph.
    #[inline]
    #[track_caller]
    pub fn call(&self, inputs: &I) -> Result<O> {
        match &self.0 {
            Source::Callable(jit) => jit.call(inputs),
            Source::Graph(loaded, call) => call(loaded, inputs),
        }
    }

    /// The memory that a call on `inputs` would plan for its temporaries. This may capture the
    /// function, but it does not run the capture.
    pub fn arena_bytes(&self, inputs: &I) -> Result<usize> {
        match &self.0 {
            Source::Callable(jit) => jit.arena_bytes(inputs),
            Source::Graph(loaded, _) => loaded.arena_bytes(&crate::flatten(inputs)),
        }
    }
}

impl<I: ?Sized, O> CompiledFunction<I, O> {
    /// Where the function is in its life.
    pub fn state(&self) -> State {
        match &self.0 {
            Source::Callable(jit) => jit.captures().state,
            Source::Graph(loaded, _) => loaded.native().map_or(State::Taken, |_| State::Compiled),
        }
    }

    /// How many times the callable has been captured after the first.
    pub fn recapture_count(&self) -> usize {
        self.jit().map_or(0, |jit| jit.captures().count.saturating_sub(1))
    }

    /// What was new about the arguments that caused the last recapture.
    ///
    /// ```
    /// use tensorkiln::{Tensor, jit};
    /// let f = jit(|x: &Tensor| x + 1);
    /// f.call(&Tensor::from([1u8]))?;
    /// f.call(&Tensor::from([1u8, 2]))?;
    /// assert_eq!(f.recapture_reason().unwrap(), "input changed from u8[1] to u8[2]");
    /// # Ok::<(), tensorkiln::Error>(())
    /// ```
    pub fn recapture_reason(&self) -> Option<String> {
        self.jit()?.captures().recapture_reason.clone()
    }

    /// The line at which the callable read a traced tensor, if the function is Eager.
    ///
    /// ```
    /// use tensorkiln::{Tensor, try_jit};
    /// let f = try_jit(|x: &Tensor| Ok(if x.item::<i32>()? > 0 { x + 1 } else { -x }));
    /// assert_eq!(f.call(&Tensor::scalar(-2i32))?.item::<i32>()?, 2);
    /// assert!(f.eager_reason().unwrap().starts_with("a traced tensor's data was read at"));
    /// # Ok::<(), tensorkiln::Error>(())
    /// ```
    pub fn eager_reason(&self) -> Option<String> {
        self.jit()?.captures().eager_reason.clone()
    }

    /// An estimate of the memory that the kept captures take: see
    /// [`Options::max_capture_bytes`](crate::Options::max_capture_bytes).
    pub fn capture_bytes(&self) -> usize {
        self.jit().map_or(0, |jit| jit.captures().bytes())
    }

    /// A copy of the graph of the latest capture, with the current values of its state. It fails
    /// when Pending, Eager or Taken.
    ///
    /// ```
    /// use tensorkiln::{Tensor, jit};
    /// let f = jit(|x: &Tensor| x + 1);
    /// f.call(&Tensor::scalar(1u8))?;
    /// assert_eq!(f.graph()?.inputs().len(), 1);
    /// assert_eq!(f.call(&Tensor::scalar(2u8))?.item::<u8>()?, 3);
    /// # Ok::<(), tensorkiln::Error>(())
    /// ```
    pub fn graph(&self) -> Result<Graph> {
        match &self.0 {
            Source::Callable(jit) => jit.graph(),
            Source::Graph(loaded, _) => loaded.graph(),
        }
    }

    /// As [`CompiledFunction::graph`], after which the function is Taken and refuses calls.
    pub fn take_graph(&self) -> Result<Graph> {
        match &self.0 {
            Source::Callable(jit) => jit.take_graph(),
            Source::Graph(loaded, _) => loaded.take_graph(),
        }
    }

    /// With [`Backend::Tiered`](crate::Backend::Tiered), waits until the latest capture runs
    /// LLVM's code. If LLVM failed, this says why, and Cranelift's code stays.
    pub fn wait_for_final_code(&self) -> Result<()> {
        match &self.0 {
            Source::Callable(jit) => jit.wait_for_final_code(),
            Source::Graph(loaded, _) => Ok(loaded.native()?.compiled.wait()?),
        }
    }

    fn jit(&self) -> Option<&Jit<I, O>> {
        match &self.0 {
            Source::Callable(jit) => Some(jit),
            Source::Graph(..) => None,
        }
    }
}

impl<I: ?Sized, O> fmt::Debug for CompiledFunction<I, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = f.debug_struct("CompiledFunction");
        text.field("state", &self.state())
            .field("recaptures", &self.recapture_count())
            .finish_non_exhaustive()
    }
}
