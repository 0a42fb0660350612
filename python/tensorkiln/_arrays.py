"""Element types, and making a row-major array of whatever a caller passes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._errors import ArgumentMismatch, Unsupported

Array = NDArray[Any]

_NUMPY_NAMES = {"bool": "bool", "bf16": "bfloat16"}
_NUMPY_NAMES |= {f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}
_NUMPY_NAMES |= {f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)}
_NUMPY_NAMES |= {f"f{bits}": f"float{bits}" for bits in (16, 32, 64)}
_OWN_NAMES = {theirs: ours for ours, theirs in _NUMPY_NAMES.items()}


def numpy_dtype(name: str) -> np.dtype[Any]:
    """NumPy's type for one such as `f32`."""
    if name != "bf16":
        return np.dtype(_NUMPY_NAMES[name])
    try:
        import ml_dtypes
    except ImportError:
        raise Unsupported("NumPy has bfloat16 only with the package ml_dtypes") from None
    return np.dtype(ml_dtypes.bfloat16)


def own_name(dtype: np.dtype[Any]) -> str:
    """The inverse of `numpy_dtype`."""
    if dtype.name not in _OWN_NAMES:
        raise Unsupported(f"tensors of {dtype} are not supported")
    return _OWN_NAMES[dtype.name]


def as_array(value: Any) -> Array:
    """`value` as an array of the type that it has. It shares memory where it can."""
    if not isinstance(value, np.ndarray) and hasattr(value, "__dlpack__"):
        return np.from_dlpack(value)
    return np.asarray(memoryview(value) if isinstance(value, bytes) else value)


def row_major(array: Array) -> Array:
    """`array`, or a copy if native code could not read it where it is."""
    return np.require(array, array.dtype.newbyteorder("="), ["C", "A", "E"])


def cast_numbers(array: Array, dtype: np.dtype[Any], what: str) -> Array:
    """`array` as `dtype`. Floats may round, but any other change of a value is an error."""
    if array.dtype == dtype:
        return array
    if array.dtype.kind not in "biuf":
        raise ArgumentMismatch(f"{what} must hold numbers that {dtype} can hold")
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
    changed = cast != array if dtype.kind in "biu" else np.isinf(cast) & np.isfinite(array)
    if np.any(changed):
        raise ArgumentMismatch(f"{what} has {array[changed].flat[0]}, which {dtype} cannot hold")
    return cast


def convert(value: Any, dtype: np.dtype[Any], what: str) -> Array:
    """A row-major array of `dtype`.

    Lists and Python's numbers take that type; arrays must have it.
    """
    if type(value) is not np.ndarray and isinstance(value, np.ndarray) and np.ma.is_masked(value):
        raise ArgumentMismatch(f"{what} has masked values; fill them first")
    is_plain = isinstance(value, list | tuple | range | int | float)
    is_plain &= not isinstance(value, np.generic)
    try:
        array = np.asarray(value) if is_plain else as_array(value)
        if is_plain and dtype.kind in "iu" and array.dtype.kind == "f":
            # Integers beyond 2**53 lose digits on their way through floats.
            exact = np.asarray(value, dtype=object)
            if all(isinstance(number, int) for number in exact.flat):
                array = exact.astype(dtype)
    except (BufferError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentMismatch(f"{what} cannot be read as an array: {error}") from error
    if is_plain:
        array = cast_numbers(array, dtype, what)
    elif array.dtype != dtype and array.dtype.name != dtype.name:
        held = f"is a {type(value).__name__}" if array.dtype == object else f"holds {array.dtype}"
        raise ArgumentMismatch(f"{what} {held}, but must hold {dtype}")
    return row_major(array)
