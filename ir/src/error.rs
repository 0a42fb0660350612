//! The one error type of the internal crates.

use std::{fmt, io};

/// What went wrong, for code that must tell errors apart. More kinds may be added, and an error
/// that is now [`ErrorKind::Invalid`] may get a more specific one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A model, a file, an option or an argument is malformed, or exceeds a limit.
    Invalid,
    /// It is valid, but this release, this build or this processor cannot do it.
    Unsupported,
    /// A model cannot be loaded without the value of an input that decides a rank or an axis.
    NeedsValue,
    /// A file does not exist.
    NotFound,
    /// Any other failure to read or write.
    Io,
    /// A call's inputs or output buffers have the wrong number, names, types or shapes.
    ArgumentMismatch,
    /// During a call, an index was out of range.
    IndexOutOfRange,
    /// During a call, a size or a value failed one of the model's checks, as when two shapes do
    /// not broadcast.
    CheckFailed,
    /// An `EnvFunc` returned an error, gave the wrong results, or panicked.
    EnvFunc,
    /// The work was cancelled.
    Cancelled,
    /// Memory ran out, or a call needs more than its limit allows.
    OutOfMemory,
    /// A bug in tensorkiln.
    Internal,
}

impl From<io::ErrorKind> for ErrorKind {
    fn from(kind: io::ErrorKind) -> Self {
        match kind {
            io::ErrorKind::NotFound => Self::NotFound,
            io::ErrorKind::OutOfMemory => Self::OutOfMemory,
            _ => Self::Io,
        }
    }
}

/// Why something could not be done: a kind for programs, and a message for the user.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(Box<ErrorData>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct ErrorData {
    kind: ErrorKind,
    place: Option<String>,
    message: String,
    /// The input that needs a value, or the size that has two.
    subject: Option<String>,
}

/// A result whose error is an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// An [`ErrorKind::Invalid`] that says `message`.
    pub fn new(message: impl fmt::Display) -> Self {
        Self::of(ErrorKind::Invalid, message)
    }

    /// An error of `kind` that says `message`.
    #[cold]
    pub fn of(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Box::new(ErrorData { kind, place: None, message: message.to_string(), subject: None }))
    }

    /// Import cannot go on without the value of this input.
    pub fn needs_value(input: &str) -> Self {
        let message = format!(
            "the value of input {input:?} decides a rank or an axis, so it must be known when the \
             model is loaded"
        );
        Self::of(ErrorKind::NeedsValue, message).about(input)
    }

    /// A call's inputs give the size called `name` two values, as `message` explains.
    pub fn conflicting_sizes(name: &str, message: impl fmt::Display) -> Self {
        Self::of(ErrorKind::ArgumentMismatch, message).about(name)
    }

    fn about(mut self, subject: &str) -> Self {
        self.0.subject = Some(subject.to_owned());
        self
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The same message, as another kind.
    pub fn with_kind(mut self, kind: ErrorKind) -> Self {
        (self.0.kind, self.0.subject) = (kind, None);
        self
    }

    /// The input of an [`Error::needs_value`].
    pub fn needed_input(&self) -> Option<&str> {
        self.0.subject.as_deref().filter(|_| self.kind() == ErrorKind::NeedsValue)
    }

    /// The size of an [`Error::conflicting_sizes`].
    pub fn conflicting_size(&self) -> Option<&str> {
        self.0.subject.as_deref().filter(|_| self.kind() == ErrorKind::ArgumentMismatch)
    }

    /// Puts `place` before the message, as in `node "add_3": ...`. A needed value belongs to the
    /// whole model, so it gets no place.
    pub fn at(mut self, place: impl fmt::Display) -> Self {
        if self.kind() != ErrorKind::NeedsValue
            && let Some(inner) = self.0.place.replace(place.to_string())
        {
            self.0.message = format!("{inner}: {}", self.0.message);
        }
        self
    }

    /// What the last [`Error::at`] was given.
    pub fn place(&self) -> Option<&str> {
        self.0.place.as_deref()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.place().into_iter().try_for_each(|place| write!(f, "{place}: "))?;
        f.write_str(&self.0.message)
    }
}

impl std::error::Error for Error {}

impl From<io::Error> for Error {
    fn from(cause: io::Error) -> Self {
        Self::of(cause.kind().into(), cause)
    }
}

/// Returns a formatted [`Error`]. The name of an [`ErrorKind`] may come first.
#[macro_export]
macro_rules! bail {
    ($kind:ident, $($message:tt)*) => {
        return Err($crate::Error::of($crate::ErrorKind::$kind, format!($($message)*)).into())
    };
    ($($message:tt)*) => { $crate::bail!(Invalid, $($message)*) };
}

/// As [`bail`], unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            $crate::bail!($($message)*);
        }
    };
}
