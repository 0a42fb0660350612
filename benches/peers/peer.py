"""Time one peer for compare.py: peer.py ENGINE MODEL INPUTS THREADS SECONDS.

Python adds some microseconds to each call, so this is unfair to a peer on the smallest models.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx

Call = Callable[[], object]


def with_onnxruntime(model: str, inputs: list[np.ndarray], threads: int) -> Call:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    runner = onnxruntime.InferenceSession(model, options)
    feeds = dict(zip((port.name for port in runner.get_inputs()), inputs, strict=True))
    return lambda: runner.run(None, feeds)


def with_openvino(model: str, inputs: list[np.ndarray], threads: int) -> Call:
    # Its usage reporting is a module of its own, which this keeps from loading.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    core = openvino.Core()
    network = core.read_model(model)
    network.reshape({position: list(array.shape) for position, array in enumerate(inputs)})
    # Its default is bf16 where the processor has it, which would not be the same work.
    config = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(network, "CPU", config).create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)


def main() -> None:
    engine, model, folder, threads, seconds = sys.argv[1:]
    count = len(list(Path(folder).glob("input_*.pb")))
    tensors = [onnx.load_tensor(f"{folder}/input_{position}.pb") for position in range(count)]
    inputs = [onnx.numpy_helper.to_array(tensor).copy() for tensor in tensors]
    prepare = with_onnxruntime if engine == "onnxruntime" else with_openvino
    call = prepare(model, inputs, int(threads))
    call()
    times: list[float] = []
    deadline = time.perf_counter() + float(seconds)
    while len(times) < 3 or time.perf_counter() < deadline:
        before = time.perf_counter()
        call()
        times.append(time.perf_counter() - before)
    print(json.dumps({"median_us": 1e6 * statistics.median(times)}))


if __name__ == "__main__":
    main()
