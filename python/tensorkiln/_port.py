"""A model's inputs and outputs, and the text and maps that their numbers may stand for."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ._arrays import Array, convert, numpy_dtype
from ._errors import ArgumentMismatch, Unsupported


class Port:
    """An input or an output.

    Each size of `shape` is a number or a name. Text has the `dtype` object. If the port stands for
    maps, as the result of `ZipMap` does, `labels` has the key of each position along its last axis.
    """

    def __init__(
        self,
        name: str,
        dtype: str,
        shape: Sequence[int | str],
        texts: Sequence[str] | None,
        labels: Sequence[int | str] | None,
    ) -> None:
        self.name = name
        self.shape = tuple(shape)
        self.labels = None if labels is None else tuple(labels)
        self._element = dtype
        self._texts = None if texts is None else np.array(texts, dtype=object)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self._element) if self._texts is None else np.dtype(object)

    def __repr__(self) -> str:
        element = self._element if self._texts is None else "text"
        return f"<Port {self.name}: {element}[{', '.join(map(str, self.shape))}]>"

    @cached_property
    def _codes(self) -> dict[str, int]:
        return {text: code for code, text in enumerate(() if self._texts is None else self._texts)}

    def _encode(self, value: Any) -> Array:
        """The array that native code takes for `value`."""
        what = f'input "{self.name}"'
        rows = [value] if isinstance(value, Mapping) else value
        if isinstance(rows, list | tuple) and rows and isinstance(rows[0], Mapping):
            value = self._rows_of_maps(rows, what)
        if self._texts is None:
            return convert(value, self.dtype, what)
        texts, codes = np.asarray(value, dtype=object), []
        for text in texts.flat:
            if isinstance(text, bytes):
                text = text.decode(errors="surrogateescape")
            if not isinstance(text, str):
                raise ArgumentMismatch(f"{what} must hold text, but has {text!r}")
            codes.append(self._codes.get(text, -1))
        return np.array(codes, np.int64).reshape(texts.shape)

    def _rows_of_maps(self, maps: Sequence[Mapping[Any, Any]], what: str) -> list[list[Any]]:
        if self.labels is None:
            raise ArgumentMismatch(f"{what} takes an array, not a dict")
        kind = str if self.labels and isinstance(self.labels[0], str) else int | np.integer
        for key in (key for row in maps for key in row if not isinstance(key, kind)):
            raise ArgumentMismatch(
                f"{what} has the key {key!r}, but its keys are like {self.labels[:1]}"
            )
        missing = 0 if self._texts is None else ""
        return [[row.get(label, missing) for label in self.labels] for row in maps]

    def _decode(self, array: Array) -> Array:
        """What native code's `array` stands for."""
        if self._texts is None:
            return array
        if array.size and array.min() < 0:
            raise Unsupported(f'output "{self.name}" passes on text that the model does not know')
        return self._texts[array.ravel()].reshape(array.shape)
