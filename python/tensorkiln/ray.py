"""Batch prediction on Ray Data."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import ray
from ray.data.extensions import ArrowTensorArray

from ._arrays import Array, cast_numbers
from ._errors import ArgumentMismatch, Invalid, Unsupported
from ._function import Function
from ._options import CompileOptions, Model, check_count, load_graph
from ._port import Port


def predict(
    dataset: "ray.data.Dataset",
    model: Model,
    *,
    inputs: Mapping[str, str] | None = None,
    outputs: Mapping[str, str] | None = None,
    batch_size: int = 1024,
    concurrency: int | tuple[int, int] | None = None,
    num_cpus: float = 1,
    strict: bool = False,
    **loading: Any,
) -> "ray.data.Dataset":
    """`dataset`, with a new column for each output of `model`, whose first axes must be the rows.

    An input is read from the column of its name, or from the one that `inputs` gives for it. With
    `outputs`, only those are computed, into the columns that it gives. There are `concurrency`
    workers, or by default as many as Ray finds useful, and each has `num_cpus` cores. `loading`
    takes the options of `load` that say how a model is read.
    """
    check_count("batch_size", batch_size, 1)
    if not num_cpus > 0:
        raise Invalid(f"num_cpus must be above 0, not {num_cpus}")
    graph = load_graph(model, outputs=outputs, strict=strict, **loading)
    if graph.state_names():
        raise Unsupported("a model with state cannot score rows, which reach workers in any order")
    ports = [Port(*port) for port in graph.inputs()]
    columns = {port.name: port.name for port in ports}
    for name in set(inputs or {}) - set(columns):
        raise ArgumentMismatch(f'there is no input "{name}"; the inputs are {list(columns)}')
    for port in (*ports, *(Port(*port) for port in graph.outputs())):
        if not port.shape:
            raise Unsupported(
                f'"{port.name}" has no axis for the rows; a constant goes in `constants`'
            )
    if outputs and len(set(outputs.values())) < len(outputs):
        raise Invalid(f"two outputs go to one column: {dict(outputs)}")
    options = CompileOptions(threads=max(1, math.floor(num_cpus)), strict=bool(strict))
    # In a list, the reference travels to the workers as it is, and each node fetches the model
    # once.
    stored = [ray.put(graph.to_bytes())]
    least, most = concurrency if isinstance(concurrency, tuple) else (concurrency or 1, concurrency)
    return dataset.map_batches(
        Predictor,
        fn_constructor_args=(stored, options, columns | dict(inputs or {}), dict(outputs or {})),
        batch_size=batch_size,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(min_size=least, max_size=most),
        num_cpus=num_cpus,
    )


class Predictor:
    """One worker's compiled model.

    It takes Arrow's tables, so that other columns pass untouched.
    """

    def __init__(
        self,
        stored: list[Any],
        options: CompileOptions,
        inputs: dict[str, str],
        outputs: dict[str, str],
    ) -> None:
        self._function = Function(load_graph(ray.get(stored[0])), options)
        self._inputs, self._outputs = inputs, outputs

    def __call__(self, table: pa.Table) -> pa.Table:
        if not table.num_rows:
            return table
        arrays = [_read(table, self._inputs[port.name], port) for port in self._function.inputs]
        for port, array in zip(self._function.outputs, self._score(arrays, table.num_rows)):
            name = self._outputs.get(port.name, port.name)
            if name in table.column_names:
                raise Invalid(f'there is a column "{name}" already; name another in `outputs`')
            column = pa.array(array) if array.ndim == 1 else _tensor_column(array)
            table = table.append_column(name, column)
        return table

    def _score(self, arrays: list[Array], rows: int) -> list[Array]:
        """A model for a fixed number of rows gets that many at a time, with the last
        repeated to fill up."""
        sizes = [port.shape[0] for port in self._function.inputs]
        step = next((size for size in sizes if isinstance(size, int) and size), rows)
        parts = []
        for start in range(0, rows, step):
            chosen = (
                slice(None) if step == rows else np.arange(start, start + step).clip(max=rows - 1)
            )
            parts.append(self._function(*(array[chosen] for array in arrays)))
            for port, result in zip(self._function.outputs, parts[-1]):
                if len(result) != step:
                    raise ArgumentMismatch(
                        f'output "{port.name}" has {len(result)} rows for {step}'
                    )
        return [(np.concatenate(each) if len(each) > 1 else each[0])[:rows] for each in zip(*parts)]


def _tensor_column(array: Array) -> pa.Array:
    return pa.array(array.tolist()) if array.dtype == object else ArrowTensorArray.from_numpy(array)


def _read(table: pa.Table, name: str, port: Port) -> Array:
    """A column of numbers, text, lists or tensors, as the array that `port` takes."""
    what = f'column "{name}"'
    if name not in table.column_names:
        raise ArgumentMismatch(f'input "{port.name}" needs {what}; there are {table.column_names}')
    array = _to_numpy(table[name].combine_chunks(), what)
    if port.dtype != object:
        array = cast_numbers(array, port.dtype, what)
    row = [size for size in port.shape[1:] if isinstance(size, int)]
    is_flat = array.ndim <= 2 and array.ndim < len(port.shape) and len(row) == len(port.shape) - 1
    return array.reshape(-1, *row) if is_flat and array[:1].size == math.prod(row) else array


def _to_numpy(column: pa.Array, what: str) -> Array:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    # A missing float is NaN, which is also how pandas holds it.
    if column.null_count and not pa.types.is_floating(column.type):
        raise ArgumentMismatch(f"{what} has missing values")
    uneven = f"the rows of {what} differ in shape; pad them, or use batch_size=1"
    if isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        lengths = column.value_lengths().to_numpy()
        if np.any(lengths != lengths[:1]):
            raise ArgumentMismatch(uneven)
        values = _to_numpy(column.flatten(), what)
        return values.reshape(len(column), lengths[0] if len(column) else 0, *values.shape[1:])
    if isinstance(column, pa.FixedShapeTensorArray):
        return column.to_numpy_ndarray()
    array = column.to_numpy(zero_copy_only=False)
    if array.dtype == object and len(array) and isinstance(array[0], np.ndarray):
        if any(row.shape != array[0].shape for row in array):
            raise ArgumentMismatch(uneven)
        return np.stack(list(array))
    return array
