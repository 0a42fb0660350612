"""A native compiler for tensor graphs on CPUs.

`load` compiles an ONNX model or a saved graph, `build` writes one as an object file, and
`LanguageModel` generates text. The modules `onnxruntime`, `backend`, `ray` and `torch` put the
compiler behind other projects' interfaces.
"""

from ._build import BuildReport, build
from ._cancel import CancelToken
from ._errors import (
    ArgumentMismatch,
    Cancelled,
    CheckFailed,
    Error,
    IndexOutOfRange,
    Internal,
    Invalid,
    Io,
    NeedsValue,
    NotFound,
    OutOfMemory,
    Unsupported,
)
from ._function import Function, Outputs, load
from ._language import LanguageModel, Token, Tokens
from ._native import VERSION as __version__
from ._port import Port

__all__ = [
    "ArgumentMismatch",
    "BuildReport",
    "CancelToken",
    "Cancelled",
    "CheckFailed",
    "Error",
    "Function",
    "IndexOutOfRange",
    "Internal",
    "Invalid",
    "Io",
    "LanguageModel",
    "NeedsValue",
    "NotFound",
    "OutOfMemory",
    "Outputs",
    "Port",
    "Token",
    "Tokens",
    "Unsupported",
    "__version__",
    "build",
    "load",
]
