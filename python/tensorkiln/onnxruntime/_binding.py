"""Values, and binding them to a session's inputs and outputs."""

import ctypes
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .._arrays import Array, own_name
from ._declared import dtype_of, element_number, tensor_type
from ._exceptions import Refused, WrongArgument

if TYPE_CHECKING:
    from ._session import InferenceSession


def _check_device(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise Refused(f"tensorkiln runs on the CPU, not on {device_type}")


class OrtValue:
    """An array, whose memory it shares, or the maps of a `ZipMap`."""

    def __init__(self, value: Any) -> None:
        self._value = value

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> "OrtValue":
        _check_device(device_type)
        return cls(np.require(numpy_obj, requirements=["C", "E"]))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, onnx_element_type: int) -> "OrtValue":
        return cls(np.require(data, requirements=["C", "E"]).view(dtype_of(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> "OrtValue":
        _check_device(device_type)
        return cls(np.zeros(tuple(shape), dtype_of(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any) -> "OrtValue":
        return cls(np.from_dlpack(data))

    def numpy(self) -> Array:
        if not self.is_tensor():
            raise WrongArgument("this value is a sequence of maps, not a tensor")
        return self._value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.numpy().__dlpack_device__()

    def update_inplace(self, data: Any) -> None:
        _fill(self.numpy(), np.asarray(data), "the value")

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def element_type(self) -> int:
        dtype = self.numpy().dtype
        return element_number("text" if dtype.kind in "OSU" else own_name(dtype))

    def data_type(self) -> str:
        return tensor_type(self.element_type())

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return True

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray)

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return False


def _fill(room: Array, result: Array, what: str) -> None:
    if (room.dtype, room.shape) != (result.dtype, result.shape):
        raise WrongArgument(
            f"{what} has room for {room.dtype}{list(room.shape)}, "
            f"not {result.dtype}{list(result.shape)}"
        )
    np.copyto(room, result)


def _at_address(element_type: Any, shape: Sequence[int], address: int) -> OrtValue:
    """The memory at `address`, which the caller keeps alive, as ONNX Runtime asks too."""
    dtype = dtype_of(element_type)
    size = math.prod(shape) * dtype.itemsize
    if dtype.kind in "OSU" or min(shape, default=0) < 0 or (size and not address):
        raise WrongArgument(f"{dtype}{list(shape)} cannot be bound at the address {address}")
    memory: Any = (ctypes.c_char * size).from_address(address) if size else bytearray()
    return OrtValue(np.ndarray(tuple(shape), dtype, memory))


class IOBinding:
    """Inputs and outputs for `run_with_iobinding`. An output may share memory with an input."""

    def __init__(self, session: "InferenceSession") -> None:
        self._input_names = [port.name for port in session.get_inputs()]
        self._input_names += [port.name for port in session.get_overridable_initializers()]
        self._output_names = [port.name for port in session.get_outputs()]
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, OrtValue | None] = {}
        self._results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        if name not in self._input_names:
            raise WrongArgument(f'there is no input "{name}"; the inputs are {self._input_names}')
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue.numpy())

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        _check_device(device_type)
        self.bind_ortvalue_input(name, _at_address(element_type, shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue | None) -> None:
        if name not in self._output_names:
            raise WrongArgument(
                f'there is no output "{name}"; the outputs are {self._output_names}'
            )
        self._outputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _check_device(device_type)
        if buffer_ptr is None:
            self.bind_ortvalue_output(name, None)
        elif element_type is None or shape is None:
            raise WrongArgument(f'the buffer of output "{name}" needs an element_type and a shape')
        else:
            self.bind_ortvalue_output(name, _at_address(element_type, shape, buffer_ptr))

    def _deliver(self, results: list[Any]) -> None:
        self._results = []
        for (name, room), result in zip(self._outputs.items(), results):
            if room is not None:
                _fill(room.numpy(), result, f'the buffer of output "{name}"')
            self._results.append(OrtValue(result) if room is None else room)

    def get_outputs(self) -> list[OrtValue]:
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [result._value.copy() for result in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results = []

    def synchronize_inputs(self) -> None:
        """On a CPU there is nothing to wait for."""

    synchronize_outputs = synchronize_inputs
