"""Compiling a model for whatever inputs ONNX Runtime would take.

Most models are one function. But ONNX Runtime works out shapes anew in each run, so it also takes
an input of undeclared rank, an input whose value is an axis, and one name for sizes that differ.
Such a model is compiled again for each case that its inputs bring.
"""

import os
import re
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .. import _native
from .._arrays import Array, convert
from .._errors import ArgumentMismatch, CheckFailed, Invalid, Io, NeedsValue, NotFound
from .._function import Function
from .._options import CompileOptions, Model, load_graph, source_of
from ._declared import Declared, dtype_of

_MOST_VARIANTS = 32
# How the importer says that a rank or an axis depends on a symbolic size.
_NEEDS_SIZES = re.compile("bind it to a number|must be fixed when loading")


class Variants:
    def __init__(self, model: Model, options: CompileOptions, **loading: Any) -> None:
        self._source, self._options, self._loading = source_of(model), options, loading
        contents = self._source if isinstance(self._source, bytes) else _read(self._source)
        try:
            header = _native.read_header(contents)
        except Invalid:
            header = None
        if not header or not header["graph"]:
            # The importer tells better what kind of file it is.
            load_graph(self._source)
            raise Invalid("this is not an ONNX model")
        self.declared = Declared(header)
        # Later variants come from these contents, or from files that have not changed since.
        self._files: list[Path] = []
        if isinstance(self._source, str) and self.declared.external_files:
            path = Path(self._source).absolute()
            self._source = str(path)
            self._files = [path, *(path.parent / name for name in self.declared.external_files)]
        else:
            self._source = contents
        self._stamps = list(map(_stamp, self._files))
        names = self.declared.size_names()
        loading["dims"] = {name: size for name, size in loading["dims"].items() if name in names}
        self.declared.fix_sizes(loading["dims"])

        self._constants: list[str] = []
        self._split_dims: set[str] = set()
        self._fixes_shapes = False
        self._functions: dict[Any, Function] = {}
        self._lock = threading.Lock()
        # The function for all inputs, if there is one.
        self.general: Function | None = None
        if not self.declared.shapeless:
            self.general = self._compile({}, {})
        if self.general:
            self.declared.complete_outputs(self.general.outputs)

    def run(self, feed: Mapping[str, Any]) -> tuple[Function, list[Any]]:
        """All the outputs, and the function that gave them."""
        general = self.general
        while True:
            function, given = (general, feed) if general else self._variant(feed)
            try:
                return function, function._run(given)
            except (ArgumentMismatch, CheckFailed, Invalid) as error:
                conflicts, needs_sizes = self._conflicts(feed), _NEEDS_SIZES.search(str(error))
                with self._lock:
                    if not conflicts <= self._split_dims:
                        self._split_dims |= conflicts
                        self._functions.clear()
                    elif needs_sizes and not self._fixes_shapes:
                        self._fixes_shapes = True
                    elif not (general and (conflicts or needs_sizes)):
                        raise
                # The session keeps its function until another has been compiled.
                general = None

    def _conflicts(self, feed: Mapping[str, Any]) -> set[str]:
        """The names to which `feed` gives more than one size."""
        seen: dict[Any, set[int]] = {}
        for port in (*self.declared.inputs, *self.declared.defaults):
            shape = _shape(feed.get(port.name))
            for name, size in zip(port.shape, shape if len(shape) == len(port.shape) else ()):
                seen.setdefault(name, set()).add(size)
        return {name for name in self.declared.size_names() if len(seen.get(name, ())) > 1}

    def _variant(self, feed: Mapping[str, Any]) -> tuple[Function, Mapping[str, Any]]:
        """The function for `feed`, and the inputs that it takes."""
        for port in self.declared.inputs:
            if port.name not in feed:
                raise ArgumentMismatch(f'input "{port.name}" is missing')
        with self._lock:
            while True:
                shapes = self._shapes(feed)
                constants = {
                    name: convert(
                        feed[name], dtype_of(self.declared.elements[name]), f'input "{name}"'
                    )
                    for name in self._constants
                }
                key = (*shapes.items(), *((x.shape, x.tobytes()) for x in constants.values()))
                function = self._functions.pop(key, None) or self._compile(shapes, constants)
                if function:
                    break
            self._functions[key] = function
            if len(self._functions) > _MOST_VARIANTS:
                del self._functions[next(iter(self._functions))]
            if not key:
                self.general = function
        return function, {name: value for name, value in feed.items() if name not in constants}

    def _shapes(self, feed: Mapping[str, Any]) -> dict[str, tuple[int | str, ...]]:
        """The shapes that replace the declared ones."""
        shapes: dict[str, tuple[int | str, ...]] = {}
        for port in self.declared.inputs:
            if port.name in self._constants or port.name not in self.declared.elements:
                continue
            given = _shape(feed[port.name])
            if port.name in self.declared.shapeless:
                named = tuple(f"{port.name}.{axis}" for axis in range(len(given)))
                shapes[port.name] = given if self._fixes_shapes else named
            elif self._fixes_shapes and len(given) == len(port.shape):
                pairs = zip(port.shape, given)
                shapes[port.name] = tuple(
                    own if isinstance(own, int) else size for own, size in pairs
                )
        return shapes

    def _compile(
        self, shapes: Mapping[str, Any], constants: Mapping[str, Array]
    ) -> Function | None:
        """`None` if it has learned that more must be known of the inputs."""
        for path, stamp in zip(self._files, self._stamps):
            if _stamp(path) != stamp:
                raise Invalid(
                    f"these inputs need the model to be loaded again, but {path} has changed"
                )
        loading = self._loading | {"split_dims": sorted(self._split_dims)}
        try:
            graph = load_graph(self._source, shapes=shapes, constants=constants, **loading)
        except NeedsValue as error:
            if error.input in self._constants:
                raise
            self._constants.append(error.input)
            return None
        except Invalid as error:
            if self._fixes_shapes or not _NEEDS_SIZES.search(str(error)):
                raise
            self._fixes_shapes = True
            return None
        return Function(graph, self._options)


def _shape(value: Any) -> tuple[int, ...]:
    is_list = isinstance(value, list | tuple)
    return np.shape(np.asarray(value, dtype=object) if is_list else value)


def _read(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        kind = NotFound if isinstance(error, FileNotFoundError) else Io
        raise kind(f"cannot read {path}: {error.strerror}") from None


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
