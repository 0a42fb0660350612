"""What a model's file declares, in ONNX Runtime's terms."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .._arrays import numpy_dtype
from .._port import Port
from ._exceptions import Refused

# By ONNX's number: ONNX Runtime's name for an element type, and ours.
_ELEMENTS = {
    1: ("float", "f32"),
    2: ("uint8", "u8"),
    3: ("int8", "i8"),
    4: ("uint16", "u16"),
    5: ("int16", "i16"),
    6: ("int32", "i32"),
    7: ("int64", "i64"),
    8: ("string", "text"),
    9: ("bool", "bool"),
    10: ("float16", "f16"),
    11: ("double", "f64"),
    12: ("uint32", "u32"),
    13: ("uint64", "u64"),
    16: ("bfloat16", "bf16"),
}
_NUMBERS = {ours: number for number, (_, ours) in _ELEMENTS.items()}


def element_number(element: str) -> int:
    return _NUMBERS[element]


def tensor_type(number: int) -> str:
    return f"tensor({_ELEMENTS.get(number, ('undefined',))[0]})"


def dtype_of(element: Any) -> np.dtype[Any]:
    """NumPy's type for ONNX's number, or for anything that NumPy takes as a type."""
    if not isinstance(element, int):
        return np.dtype(element)
    if element not in _ELEMENTS:
        raise Refused(f"ONNX's element type {element} is not supported")
    ours = _ELEMENTS[element][1]
    return np.dtype(object) if ours == "text" else numpy_dtype(ours)


@dataclass
class NodeArg:
    """An input or an output. A size is a number, a name, or `None`."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def _text(stored: bytes) -> str:
    return stored.decode(errors="replace")


def _type_name(kind: dict[str, Any] | None) -> str:
    if kind and kind.get("sequence"):
        return f"seq({_type_name(kind['sequence']['element'])})"
    if kind and kind.get("map"):
        key = "string" if kind["map"]["key"] == _NUMBERS["text"] else "int64"
        return f"map({key},{_type_name(kind['map']['value'])})"
    return tensor_type(kind["tensor"]["element"] if kind and kind["tensor"] else 0)


class Declared:
    """The declarations that `read_header` gives."""

    def __init__(self, model: dict[str, Any]) -> None:
        graph = model["graph"]
        weights = {weight["name"] for weight in graph["initializers"]}
        self.inputs = [self._port(port) for port in graph["inputs"] if port["name"] not in weights]
        self.defaults = [self._port(port) for port in graph["inputs"] if port["name"] in weights]
        self.outputs = [self._port(port) for port in graph["outputs"]]
        kinds = {port["name"]: (port["kind"] or {}).get("tensor") for port in graph["inputs"]}
        tensors = {name: tensor for name, tensor in kinds.items() if tensor}
        self.elements: dict[str, int] = {
            name: tensor["element"] for name, tensor in tensors.items()
        }
        # The inputs that may have any rank.
        self.shapeless = [
            name for name, it in tensors.items() if not it["shape"] and name not in weights
        ]
        entries = [entry for weight in graph["initializers"] for entry in weight["external_data"]]
        self.external_files = {
            _text(entry["value"]) for entry in entries if entry["key"] == b"location"
        }
        self.metadata = ModelMetadata(
            producer_name=_text(model["producer_name"]),
            graph_name=_text(graph["name"]),
            domain=_text(model["domain"]),
            description=_text(model["description"]),
            graph_description=_text(graph["description"]),
            version=2**63 - 1 if model["version"] is None else model["version"],
            custom_metadata_map={_text(it["key"]): _text(it["value"]) for it in model["metadata"]},
        )

    @staticmethod
    def _port(port: dict[str, Any]) -> NodeArg:
        axes = (((port["kind"] or {}).get("tensor") or {}).get("shape") or {}).get("axes", [])
        sizes = [axis["name"] or axis["size"] for axis in axes]
        shape = [None if isinstance(size, int) and size < 0 else size for size in sizes]
        return NodeArg(port["name"], _type_name(port["kind"]), shape)

    def size_names(self) -> set[str]:
        sizes = {size for port in (*self.inputs, *self.defaults) for size in port.shape}
        return {size for size in sizes if isinstance(size, str)} - {"?", "-1", "None"}

    def fix_sizes(self, sizes: dict[str, int]) -> None:
        for port in (*self.inputs, *self.defaults, *self.outputs):
            port.shape = [
                sizes.get(size, size) if isinstance(size, str) else size for size in port.shape
            ]

    def complete_outputs(self, found: tuple[Port, ...]) -> None:
        """Adds the types and sizes that the compiler has worked out, as ONNX Runtime adds
        its own."""
        names = self.size_names()
        for declared, port in zip(self.outputs, found):
            if declared.type.startswith("tensor"):
                declared.type = tensor_type(
                    _NUMBERS[port._element if port._texts is None else "text"]
                )
                sizes = (
                    declared.shape
                    if len(declared.shape) == len(port.shape)
                    else [None] * len(port.shape)
                )
                declared.shape = [
                    ours if isinstance(ours, int) or (theirs is None and ours in names) else theirs
                    for ours, theirs in zip(port.shape, sizes)
                ]
