"""The exceptions: one for each `ErrorKind` of the Rust API."""

import re


class Error(Exception):
    """The base of tensorkiln's exceptions."""


class Invalid(Error, ValueError):
    """A model, a file, an option or an argument is malformed, or exceeds a limit."""


class Unsupported(Error, NotImplementedError):
    """It is valid, but this release, build or processor cannot do it."""


class NeedsValue(Error, ValueError):
    """Loading needs the value of `input`, which decides a rank or an axis."""

    input: str = ""


class Io(Error, OSError):
    """A file could not be read or written."""


class NotFound(Io, FileNotFoundError):
    """A file does not exist."""


class ArgumentMismatch(Error, ValueError, TypeError):
    """A call's inputs have the wrong number, names, types or shapes."""


class IndexOutOfRange(Error, IndexError):
    """During a call, an index was out of range."""


class CheckFailed(Error, ValueError):
    """During a call, a size or a value failed one of the model's checks."""


class Cancelled(Error):
    """A `CancelToken` stopped the work."""


class OutOfMemory(Error, MemoryError):
    """Memory ran out, or a call needs more than `max_arena_bytes`."""


class Internal(Error, RuntimeError):
    """A bug in tensorkiln."""


_BY_KIND = {kind.__name__: kind for kind in (*Error.__subclasses__(), NotFound)}
for _kind in (Error, *_BY_KIND.values()):
    _kind.__module__ = "tensorkiln"


def of_kind(kind: str, message: str, needed_input: str | None) -> Error:
    """The exception for a Rust error, with its help in Python's terms."""
    message = re.sub(r"\n  help: register an EnvFunc.*", "", message)
    message = re.sub(r"LoadOptions::split_dim\((.*)\)", r"split_dims=[\1]", message)
    if needed_input is None:
        return _BY_KIND.get(kind, Error)(message)
    error = NeedsValue(f"{message}\n  help: load it with constants={{{needed_input!r}: ...}}")
    error.input = needed_input
    return error
