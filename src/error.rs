//! The one error type.

use std::fmt;
use std::sync::Arc;

use tensorkiln_ir as ir;
pub use tensorkiln_ir::ErrorKind;

/// A result whose error is an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why something could not be done. Its text names the cause, and the node or the line at fault.
///
/// ```
/// let error = tensorkiln::Tensor::from_vec(vec![1.0f32], &[2]).unwrap_err();
/// assert_eq!(error.to_string(), "the shape [2] needs 2 elements, not 1");
/// assert_eq!(error.kind(), tensorkiln::ErrorKind::Invalid);
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct Error(Arc<Details>);

#[derive(Clone, PartialEq, Eq)]
struct Details {
    cause: ir::Error,
    /// Where in a tree it happened, as in `.layers[2].bias`.
    path: String,
}

impl Error {
    /// An [`ErrorKind::Invalid`] that says `message`, such as an [`EnvFunc`](crate::EnvFunc) returns.
    #[cold]
    pub fn new(message: impl fmt::Display) -> Self {
        ir::Error::new(message).into()
    }

    /// An error of `kind` that says `message`.
    #[cold]
    pub fn of(kind: ErrorKind, message: impl fmt::Display) -> Self {
        ir::Error::of(kind, message).into()
    }

    /// What went wrong, for code that handles some errors differently from others.
    pub fn kind(&self) -> ErrorKind {
        self.0.cause.kind()
    }

    /// The input whose value decides a rank or an axis, if loading stopped for lack of it.
    /// [`LoadOptions::constant`](crate::LoadOptions::constant) gives such a value.
    pub fn needed_input(&self) -> Option<&str> {
        self.0.cause.needed_input()
    }

    /// Puts `place` before the message.
    #[cold]
    pub(crate) fn at(self, place: impl fmt::Display) -> Self {
        ir::Error::from(self).at(place).into()
    }

    /// Puts one step before the path.
    #[cold]
    pub(crate) fn inside(mut self, step: impl fmt::Display) -> Self {
        Arc::make_mut(&mut self.0).path.insert_str(0, &step.to_string());
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { cause, path } = &*self.0;
        match path.strip_prefix('.').unwrap_or(path) {
            "" => cause.fmt(f),
            path => write!(f, "{path}: {cause}"),
        }
    }
}

/// As [`fmt::Display`], since this is what `unwrap` and a failing `main` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        ir::Error::from(error).into()
    }
}

#[doc(hidden)]
impl From<ir::Error> for Error {
    #[cold]
    fn from(cause: ir::Error) -> Self {
        Self(Arc::new(Details { cause, path: String::new() }))
    }
}

#[doc(hidden)]
impl From<Error> for ir::Error {
    fn from(error: Error) -> Self {
        if error.0.path.is_empty() { error.0.cause.clone() } else { Self::of(error.kind(), error) }
    }
}
