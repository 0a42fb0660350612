"""ONNX's back end interface, which its test runner drives:
`onnx.backend.test.BackendTest(backend)`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from ._errors import ArgumentMismatch, Unsupported
from .onnxruntime import InferenceSession


class BackendRep(base.BackendRep):
    """A prepared model."""

    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._inputs = [port.name for port in session.get_inputs()]
        self._outputs = base.namedtupledict(
            "Outputs", [port.name for port in session.get_outputs()]
        )

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """Takes a dict, a list in the order of the model's inputs, or one array."""
        _refuse(options)
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(given) != len(self._inputs):
                raise ArgumentMismatch(
                    f"the model has the inputs {self._inputs}, but got {len(given)}"
                )
            inputs = dict(zip(self._inputs, given))
        return self._outputs(*self._session.run(None, inputs))


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> BackendRep:
        _refuse(options)
        if not cls.supports_device(device):
            raise Unsupported(f"tensorkiln runs on the CPU, not on {device}")
        return BackendRep(InferenceSession(model))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        opset = helper.make_opsetid(
            "", options.pop("opset_version", onnx.defs.onnx_opset_version())
        )
        opsets = [opset, helper.make_opsetid(node.domain, 1)] if node.domain else [opset]
        named = (
            inputs if isinstance(inputs, Mapping) else dict(zip(filter(None, node.input), inputs))
        )
        arrays = {name: np.asarray(value) for name, value in named.items()}
        ports = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        model = helper.make_model(
            helper.make_graph([node], "node", ports, results), opset_imports=opsets
        )
        return cls.prepare(model, device, **options).run(arrays)


def _refuse(options: Mapping[str, Any]) -> None:
    # ONNX's runner passes a test's tolerances along.
    if unknown := sorted(set(options) - {"rtol", "atol"}):
        raise Unsupported(f"the back end has no option {', '.join(unknown)}")


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
