"""The stand-in, held against ONNX Runtime itself: a test that takes `ort` runs on both."""

import queue
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import pytest
from models import CLASSIFIER, FOR_EVER, LAYER, LOOKUP, LOOP, SCALED, SUM_ALONG, TOTAL, X, Y, model

import tensorkiln
import tensorkiln.onnxruntime as ours


@pytest.fixture(params=[onnxruntime, ours], ids=["theirs", "ours"])
def ort(request: pytest.FixtureRequest) -> Any:
    return request.param


def described(ports: list[Any]) -> list[Any]:
    return [(port.name, port.type, port.shape) for port in ports]


@pytest.mark.parametrize("contents", [LAYER, SCALED, CLASSIFIER, LOOP], ids=range(4))
def test_descriptions_are_the_same(contents: bytes) -> None:
    def description(module: Any) -> list[Any]:
        session = module.InferenceSession(contents)
        fields = "producer_name graph_name domain description version custom_metadata_map"
        ports = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
        return [
            *map(described, ports),
            *(getattr(session.get_modelmeta(), field) for field in fields.split()),
        ]

    assert description(ours) == description(onnxruntime)


def test_run(ort: Any, tmp_path: Path) -> None:
    (path := tmp_path / "layer.onnx").write_bytes(LAYER)
    session = ort.InferenceSession(path, providers=["CPUExecutionProvider"])
    assert [y.tolist() for y in session.run(None, {"x": X})] == [Y, TOTAL]
    assert [y.tolist() for y in session.run(["total", "y"], {"x": X.tolist()})] == [TOTAL, Y]
    assert ort.InferenceSession(SCALED).run([], {"x": X[1], "scale": np.array(3, np.float32)})[
        0
    ].tolist() == [6, 0]


def test_strings_and_maps(ort: Any) -> None:
    for clays in np.array(["bone", "grès"]), np.array(["bone", "grès"], object), ["bone", "grès"]:
        label, scores = ort.InferenceSession(CLASSIFIER).run(None, {"clay": clays})
        assert label.dtype == object and label.tolist() == ["raw", "fired"]
        assert scores == [{"fired": -3, "raw": 3}, {"fired": 2, "raw": -2}]


def test_a_map_as_input(ort: Any) -> None:
    node = 'ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(x)'
    session = ort.InferenceSession(
        model(f"g (map(string, float) x) => (float[1, 2] y) {{ y = {node} }}")
    )
    assert session.run(None, {"x": {"b": 3.0, "c": 1.0}})[0].tolist() == [[0, 3]]


def test_what_is_known_only_in_a_run(ort: Any) -> None:
    x = np.ones((2, 3), np.float32)
    along = ort.InferenceSession(SUM_ALONG)
    assert [along.run(None, {"x": x, "axes": np.array([k])})[0].tolist() for k in (0, 1)] == [
        [2] * 3,
        [3] * 2,
    ]
    any_rank = ort.InferenceSession(model("g (float[] x) => (float[] y) { y = Neg(x) }"))
    assert [any_rank.run(None, {"x": it})[0].shape for it in (x, x[0], x[None])] == [
        (2, 3),
        (3,),
        (1, 2, 3),
    ]
    one_name = ort.InferenceSession(
        model("g (float[n, n] x) => (float[n, n] y) { y = Transpose(x) }")
    )
    assert one_name.run(None, {"x": x})[0].shape == (3, 2)


def test_ranks_that_depend_on_sizes(ort: Any) -> None:
    squeeze = ort.InferenceSession(model("g (float[a, b] x) => (float[] y) { y = Squeeze(x) }"))
    for shape, expected in ((2, 3), (2, 3)), ((1, 3), (3,)), ((1, 1), ()), ((4, 2), (4, 2)):
        assert squeeze.run(None, {"x": np.ones(shape, np.float32)})[0].shape == expected
    graph = "g (int64[rank] shape) => (float[] y) { y = ConstantOfShape(shape) }"
    filled = ort.InferenceSession(model(graph))
    for sizes in [2], [3, 1], [4]:
        assert list(filled.run(None, {"shape": np.array(sizes)})[0].shape) == sizes


def test_external_data(ort: Any, tmp_path: Path) -> None:
    proto = onnx.load_from_string(model("g (int64[n] k) => (float[n] y) { y = Gather(table, k) }"))
    proto.graph.initializer.append(
        onnx.numpy_helper.from_array(np.arange(999, dtype=np.float32), "table")
    )
    onnx.save(
        proto, path := tmp_path / "model.onnx", save_as_external_data=True, location="weights"
    )
    assert ort.InferenceSession(str(path)).run(None, {"k": np.array([900])})[0].tolist() == [900]


def test_a_later_variant_never_reads_other_weights(tmp_path: Path) -> None:
    def floats(count: int) -> np.ndarray:
        return np.arange(count, dtype=np.float32)

    graph = "g (float[n] a, float[n] b) => (float[m] y) { y = Concat<axis = 0>(a, b, weight) }"
    proto = onnx.load_from_string(model(graph))
    proto.graph.initializer.append(onnx.numpy_helper.from_array(floats(300), "weight"))
    onnx.save(proto, tmp_path / "whole.onnx")
    onnx.save(proto, tmp_path / "split.onnx", save_as_external_data=True, location="weights")
    whole, split = (
        ours.InferenceSession(tmp_path / "whole.onnx"),
        ours.InferenceSession(tmp_path / "split.onnx"),
    )
    (tmp_path / "whole.onnx").unlink()
    (tmp_path / "weights").write_bytes(bytes(2000))
    uneven = {"a": floats(1), "b": floats(2)}
    assert (
        whole.run(None, uneven)[0][-1]
        == split.run(None, {"a": floats(1), "b": floats(1)})[0][-1]
        == 299
    )
    with pytest.raises(tensorkiln.Invalid, match="has changed"):
        split.run(None, uneven)
    assert split.run(None, {"a": floats(1), "b": floats(1)})[0][-1] == 299


def test_values_and_binding(ort: Any) -> None:
    session, x = ort.InferenceSession(LAYER), X.copy()
    value = ort.OrtValue.ortvalue_from_numpy(x)
    assert (value.shape(), value.data_type(), value.data_ptr()) == (
        [3, 2],
        "tensor(float)",
        x.ctypes.data,
    )
    assert session.run(["y"], {"x": value})[0].tolist() == Y
    assert session.run_with_ort_values(["y"], {"x": value})[0].numpy().tolist() == Y
    binding, total = session.io_binding(), np.zeros(3, np.float32)
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("total", "cpu", 0, np.float32, total.shape, total.ctypes.data)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert [y.tolist() for y in binding.copy_outputs_to_cpu()] == [TOTAL, Y]
    x *= 2
    session.run_with_iobinding(binding)
    assert total.tolist() == [8, 12, 6]
    binding.bind_ortvalue_output(
        "total", ort.OrtValue.ortvalue_from_shape_and_type([2], np.float32)
    )
    with pytest.raises(Exception, match="total|[Ss]hape"):
        session.run_with_iobinding(binding)


def test_run_async(ort: Any) -> None:
    options, results = ort.SessionOptions(), queue.Queue[Any]()
    options.intra_op_num_threads = 2
    session = ort.InferenceSession(LAYER, options)
    session.run_async(
        ["total"], {"x": X}, lambda got, data, error: results.put((got[0].tolist(), data, error)), 7
    )
    assert results.get(timeout=60) == (TOTAL, 7, "")


def test_terminate(ort: Any) -> None:
    session, options = ort.InferenceSession(LOOP), ort.RunOptions()
    feed = {"count": np.array(FOR_EVER), "x": np.array(0, np.float32)}
    threading.Timer(0.1, setattr, (options, "terminate", True)).start()
    with pytest.raises(Exception, match="terminate|cancel"):
        session.run(None, feed, options)
    options.terminate = False
    assert session.run(None, feed | {"count": np.array(1)}, options)[0] == 1


def test_options_that_change_results_are_obeyed() -> None:
    options, tiny = ours.SessionOptions(), {"x": np.array([1e-40], np.float32)}
    assert ours.InferenceSession(SCALED, options).run(None, tiny)[0] > 0
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    assert ours.InferenceSession(SCALED, options).run(None, tiny)[0] == 0
    options.add_free_dimension_override_by_name("n", 2)
    session = ours.InferenceSession(SCALED, options)
    assert session.get_inputs()[0].shape == [2]
    with pytest.raises(tensorkiln.ArgumentMismatch):
        session.run(None, tiny)


def test_other_options_are_refused() -> None:
    options = ours.SessionOptions()
    with pytest.raises(tensorkiln.Unsupported, match="gelu"):
        options.add_session_config_entry("optimization.enable_gelu_approximation", "1")
    with pytest.raises(tensorkiln.Unsupported, match="custom_ops"):
        options.register_custom_ops_library("ops.so")
    with pytest.raises(AttributeError):
        options.intra_threads = 1
    options.optimized_model_filepath = "optimized.onnx"
    with pytest.raises(tensorkiln.Unsupported, match="optimized_model_filepath"):
        ours.InferenceSession(LAYER, options)
    with pytest.warns(UserWarning, match="CUDA"):
        assert ours.InferenceSession(
            LAYER, providers=["CUDAExecutionProvider"]
        ).get_providers() == ["CPUExecutionProvider"]


def test_errors_have_the_same_classes(tmp_path: Path) -> None:
    mistakes: list[Any] = [
        lambda ort: ort.InferenceSession(str(tmp_path / "absent.onnx")),
        lambda ort: ort.InferenceSession(b"no model at all"),
        lambda ort: ort.InferenceSession(LAYER).run(None, {}),
        lambda ort: ort.InferenceSession(LAYER).run(["q"], {"x": X}),
        lambda ort: ort.InferenceSession(LAYER).run(None, {"x": X, "q": X}),
        lambda ort: ort.InferenceSession(LAYER).run(None, {"x": X.T}),
        lambda ort: ort.InferenceSession(LAYER).run(None, {"x": X.astype(np.float64)}),
        lambda ort: ort.InferenceSession(LOOKUP).run(None, {"k": np.array([3])}),
    ]
    for mistake in mistakes:
        with pytest.raises(Exception, match=".") as theirs:
            mistake(onnxruntime)
        with pytest.raises(tensorkiln.Error) as own:
            mistake(ours)
        assert theirs.type.__name__ in [kind.__name__ for kind in own.type.__mro__]


def test_install() -> None:
    program = """
import importlib.util, tensorkiln.onnxruntime
tensorkiln.onnxruntime.install()
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import NoSuchFile
assert onnxruntime is tensorkiln.onnxruntime and importlib.util.find_spec("onnxruntime")
try:
    onnxruntime.InferenceSession("absent.onnx")
except NoSuchFile:
    print("caught")
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "caught"
    with pytest.raises(tensorkiln.Invalid, match="imported already"):
        ours.install()
