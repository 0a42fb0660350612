"""The options of loading and compiling, in the form that the extension module reads."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from . import _native
from ._arrays import Array, as_array, own_name, row_major
from ._errors import Invalid

# A path, the contents of a file, or an `onnx.ModelProto`.
Model = Any


def check_count(name: str, value: Any, least: int = 0) -> None:
    """Refuses all but `None` and the integers from `least` that fit 64 bits."""
    if value is not None and not (hasattr(value, "__index__") and least <= value < 2**64):
        raise Invalid(f"{name} must be an integer of at least {least}, not {value!r}")


@dataclass(frozen=True)
class CompileOptions:
    threads: int | None = None
    backend: str = "cranelift"
    strict: bool = False
    max_isa: str | None = None
    flush_denormals: bool = False
    max_arena_bytes: int | None = None

    def __post_init__(self) -> None:
        check_count("threads", self.threads, 1)
        check_count("max_arena_bytes", self.max_arena_bytes)


def _names(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


class LoadOptions:
    def __init__(
        self,
        *,
        outputs: Iterable[str] | None = None,
        dims: Mapping[str, int] | None = None,
        shapes: Mapping[str, Sequence[int | str]] | None = None,
        constants: Mapping[str, Any] | None = None,
        split_dims: Iterable[str] = (),
        external_data: Mapping[str, bytes] | None = None,
        seed: int | None = None,
        strict: bool = False,
    ) -> None:
        self.outputs = None if outputs is None else _names(outputs)
        self.dims = dict(dims or {})
        self.shapes = {name: list(shape) for name, shape in (shapes or {}).items()}
        self.constants: dict[str, tuple[Array, str]] = {}
        for name, value in (constants or {}).items():
            array = row_major(as_array(value))
            self.constants[name] = array, own_name(array.dtype)
        self.split_dims = _names(split_dims)
        self.external_data = {name: bytes(data) for name, data in (external_data or {}).items()}
        self.seed, self.strict = seed, bool(strict)
        check_count("seed", seed)
        for name, size in self.dims.items():
            check_count(f"the size {name}", size)
        for name, shape in self.shapes.items():
            for axis in shape:
                check_count(f"a size of {name}", None if isinstance(axis, str) else axis)


def source_of(model: Model) -> str | bytes:
    """A path as `str`, or contents as `bytes`."""
    if isinstance(model, str | os.PathLike):
        return os.fsdecode(model)
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    if hasattr(model, "SerializeToString"):
        return bytes(model.SerializeToString())
    raise Invalid(f"a model is a path, bytes or an onnx.ModelProto, not a {type(model).__name__}")


def load_graph(model: Model, **options: Any) -> _native.Graph:
    return _native.Graph(source_of(model), LoadOptions(**options))
