//! The one error type of the internal crates.

use std::fmt;

/// Why something could not be done, in words for the user.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Error {
    /// Bad input, or a limit reached.
    Message(String),
    /// Import cannot go on without the value of the named input, which decides a rank or an axis.
    NeedsValue(String),
    /// A call's inputs give one named size two values.
    TwoSizes {
        /// The size's name.
        name: String,
        /// Which inputs do.
        message: String,
    },
}

/// A result whose error is an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// An error that says `message`.
    pub fn new(message: impl fmt::Display) -> Self {
        Self::Message(message.to_string())
    }

    /// Puts `place` before the message, as in `node "add_3": ...`.
    pub fn at(self, place: impl fmt::Display) -> Self {
        match self {
            Self::Message(message) => Self::Message(format!("{place}: {message}")),
            Self::TwoSizes { name, message } => {
                Self::TwoSizes { name, message: format!("{place}: {message}") }
            }
            needs_value => needs_value,
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Message(message) | Self::TwoSizes { message, .. } => f.write_str(message),
            Self::NeedsValue(name) => write!(
                f,
                "the value of input {name:?} decides a rank or an axis, so it must be known when \
                 the model is loaded"
            ),
        }
    }
}

impl std::error::Error for Error {}

/// Returns a formatted [`Error`].
#[macro_export]
macro_rules! bail {
    ($($message:tt)*) => { return Err($crate::Error::Message(format!($($message)*)).into()) };
}

/// Returns a formatted [`Error`] unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            $crate::bail!($($message)*);
        }
    };
}
