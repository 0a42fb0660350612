"""A stand-in for ONNX Runtime's Python interface.

Import it under that name, or call `install` so that other packages get it too. An option that would
change results is obeyed or refused. One that only tunes ONNX Runtime's own machinery has no effect.
"""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from .._errors import Invalid
from . import _exceptions
from ._binding import IOBinding, OrtValue
from ._declared import ModelMetadata, NodeArg
from ._session import PROVIDER, InferenceSession, set_seed
from ._settings import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)

# The release whose interface this follows. Packages compare it with the oldest that they accept.
__version__ = "1.32.0"

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]


def get_available_providers() -> list[str]:
    return [PROVIDER]


def get_all_providers() -> list[str]:
    return [PROVIDER]


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return __version__


def _no_effect(*arguments: object, **options: object) -> None:
    """tensorkiln has no log to quieten and no GPU libraries to load, and it reports nothing
    to anyone."""


disable_telemetry_events = enable_telemetry_events = preload_dlls = _no_effect
set_default_logger_severity = set_default_logger_verbosity = _no_effect


def install() -> None:
    """Makes `import onnxruntime` give this module, in this process and the children that it
    forks."""
    this = sys.modules[__name__]
    if sys.modules.get("onnxruntime", this) is not this:
        raise Invalid(
            "onnxruntime has been imported already; call install() before what imports it"
        )
    if "onnxruntime" in sys.modules:
        return
    sys.modules["onnxruntime"] = this
    # Programs import the exceptions and some classes from the modules that define them.
    items = {name: getattr(this, name) for name in __all__} | _exceptions.BY_NAME
    capi = _submodule(this, "onnxruntime.capi", {"__path__": []})
    for name in "_pybind_state", "onnxruntime_pybind11_state", "onnxruntime_inference_collection":
        _submodule(capi, f"onnxruntime.capi.{name}", items)


def _submodule(parent: ModuleType, name: str, items: dict[str, object]) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(items, __spec__=ModuleSpec(name, None))
    setattr(parent, name.rpartition(".")[2], module)
    return module
