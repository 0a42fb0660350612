"""Small models from ONNX's text syntax, written as test cases with ONNX Runtime's answers."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

onnxruntime.set_default_logger_severity(3)
RANDOM = np.random.default_rng(0)
Feeds = dict[str, np.ndarray]
# A name, a model, and for each run the arguments of `feeds`.
Case = tuple[str, onnx.ModelProto, list[dict[str, Any]]]


def model(inputs: str, outputs: str, body: str, opset: int = 21, **weights: Any) -> onnx.ModelProto:
    """`ms.Op` is in com.microsoft, `ml.Op` in ai.onnx.ml. A weight is an array, or a shape."""
    head = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "ai.onnx.ml": 4]>'
    body = re.sub(r"\bms\.", "com.microsoft.", body)
    body = re.sub(r"\bml\.", "ai.onnx.ml.", body)
    parsed = onnx.parser.parse_model(f"{head} case ({inputs}) => ({outputs}) {{ {body} }}")
    for name, value in weights.items():
        array = floats(value) if isinstance(value, tuple) else np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        parsed.graph.initializer.append(numpy_helper.from_array(array, name))
    return parsed


def floats(shape: Sequence[int]) -> np.ndarray:
    return np.asarray(RANDOM.normal(0, 0.5, shape), np.float32)


def feeds(graph: onnx.ModelProto, **given: Any) -> Feeds:
    """Random inputs. `given` holds the named sizes, and the inputs that are not random."""
    made = {}
    for value in graph.graph.input:
        dtype = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        if value.name in given:
            made[value.name] = np.asarray(given[value.name], dtype)
            continue
        axes = value.type.tensor_type.shape.dim
        shape = [given[axis.dim_param] if axis.dim_param else axis.dim_value for axis in axes]
        if np.issubdtype(dtype, np.integer):
            limits = np.iinfo(dtype)
            made[value.name] = RANDOM.integers(max(limits.min, -128), 128, shape).astype(dtype)
        else:
            made[value.name] = floats(shape).astype(dtype)
    return made


def write_tensors(folder: Path, prefix: str, tensors: Mapping[str, np.ndarray]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for position, (name, array) in enumerate(tensors.items()):
        onnx.save_tensor(numpy_helper.from_array(array, name), folder / f"{prefix}_{position}.pb")


def session(graph: onnx.ModelProto, optimized: Path | None = None) -> onnxruntime.InferenceSession:
    """Runs the nodes as they are written, unless a path is given to save them to once optimized."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    # Without this, 8-bit products saturate on processors that have AVX2 and no VNNI.
    options.add_session_config_entry("session.x64quantprecision", "1")
    levels = onnxruntime.GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_DISABLE_ALL
    if optimized:
        options.graph_optimization_level = levels.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(optimized)
    return onnxruntime.InferenceSession(graph.SerializeToString(), options)


def write(folder: Path, graph: onnx.ModelProto, data: Sequence[Feeds], atol: float = 2e-5) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(graph, folder / "model.onnx")
    # For a length that is no power of 2, ONNX Runtime's transform is the less exact one.
    is_transform = any(node.op_type == "DFT" for node in graph.graph.node)
    tolerance = {"rtol": 1e-3, "atol": 10 * atol if is_transform else atol}
    (folder / "data.json").write_text(json.dumps(tolerance))
    runner = ReferenceEvaluator(graph) if is_transform else session(graph)
    names = [value.name for value in graph.graph.output]
    for number, inputs in enumerate(data):
        outputs = dict(zip(names, runner.run(None, inputs), strict=True))
        write_tensors(folder / f"test_data_set_{number}", "input", inputs)
        write_tensors(folder / f"test_data_set_{number}", "output", outputs)
