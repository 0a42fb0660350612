"""Loading and calling."""

import array
import pickle
import tracemalloc
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import pytest
from models import CLASSIFIER, LAYER, LOOKUP, SCALED, SUM_ALONG, TOTAL, X, Y, model

import tensorkiln


class OnlyDlpack:
    def __init__(self, values: np.ndarray) -> None:
        self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__


def test_ports_and_metadata() -> None:
    f = tensorkiln.load(LAYER)
    assert [(p.name, p.dtype, p.shape) for p in f.outputs] == [
        ("y", np.float32, ("rows", 2)),
        ("total", np.float32, ("rows",)),
    ]
    assert f.metadata["clay"] == "grès"


def test_a_model_is_a_path_bytes_or_a_proto(tmp_path: Path) -> None:
    (path := tmp_path / "é.onnx").write_bytes(LAYER)
    for source in path, str(path), LAYER, bytearray(LAYER), onnx.load(path):
        assert tensorkiln.load(source)(X)["y"].tolist() == Y


def test_outputs_by_position_and_name() -> None:
    outputs = tensorkiln.load(LAYER)(x=X)
    assert outputs[1] is outputs["total"] is dict(outputs)["total"]
    assert pickle.loads(pickle.dumps(outputs))["total"].tolist() == TOTAL


@pytest.mark.parametrize(
    "given",
    [
        X.tolist(),
        np.asfortranarray(X),
        np.repeat(X, 2, 1)[:, ::2],
        X.astype(">f4"),
        np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(3, 2),
        memoryview(array.array("f", X.ravel().tolist())).cast("B").cast("f", (3, 2)),
        OnlyDlpack(X),
    ],
    ids=["list", "columns", "strided", "big-endian", "unaligned", "buffer", "dlpack"],
)
def test_kinds_of_input(given: Any) -> None:
    assert tensorkiln.load(LAYER)(given)[0].tolist() == Y


@pytest.mark.parametrize("wrap", [np.asarray, memoryview, OnlyDlpack])
def test_a_contiguous_input_is_not_copied(wrap: Any) -> None:
    f = tensorkiln.load(model("g (float[n] x) => (float y) { y = ReduceMax<keepdims = 0>(x) }"))
    given = wrap(np.arange(1 << 20, dtype=np.float32))
    tracemalloc.start()
    result, (_, peak) = f(given)[0], tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert result == (1 << 20) - 1 and peak < 1 << 20


@pytest.mark.parametrize(
    "name",
    [
        "bool",
        "int8",
        "uint8",
        "int16",
        "uint16",
        "int32",
        "uint32",
        "int64",
        "uint64",
        "float16",
        "bfloat16",
        "double",
    ],
)
def test_each_type_comes_back_as_the_callers_own(name: str) -> None:
    f = tensorkiln.load(
        model(
            f"g ({name}[n] x) => ({name}[n] y, {name}[n] z) {{ y = Identity(x) z = Identity(x) }}"
        )
    )
    x = np.array([1, 0, 1]).astype(ml_dtypes.bfloat16 if name == "bfloat16" else name)
    y, z = f(x)
    y[:] = 0
    assert z.dtype == x.dtype and z.tolist() == x.tolist() == [1, 0, 1]
    assert f(x[:0])[0].shape == (0,)


def test_a_shape_may_depend_on_data() -> None:
    f = tensorkiln.load(model("g (float[n] x) => (int64[1, m] y) { y = NonZero(x) }"))
    assert f([0, 3, 0, 4])[0].tolist() == [[1, 3]]


def test_a_list_keeps_every_digit() -> None:
    f = tensorkiln.load(model("g (uint64[n] x) => (uint64[n] y) { y = Identity(x) }"))
    assert f([2**64 - 1, 1])[0].tolist() == [2**64 - 1, 1]


def test_a_default_may_be_overridden() -> None:
    f = tensorkiln.load(SCALED)
    assert [f([1])[0].item(), f([1], scale=5)[0].item(), f([1])[0].item()] == [2, 5, 2]


def test_text_and_labels() -> None:
    f = tensorkiln.load(CLASSIFIER)
    label, scores = f(["bone", "grès", "unheard of"])
    assert label.tolist() == ["raw", "fired", "fired"]
    assert scores[:, 0].tolist() == [-3, 2, 0.5] and f.outputs[1].labels == ("fired", "raw")


def test_options_of_loading() -> None:
    f = tensorkiln.load(LAYER, outputs=["product"], dims={"rows": 3})
    assert f.inputs[0].shape == (3, 2) and f(X)["product"].tolist() == [[4, -2], [2, 4], [3, -4]]
    with pytest.raises(tensorkiln.NeedsValue, match="constants=") as needed:
        tensorkiln.load(SUM_ALONG)
    assert needed.value.input == "axes"
    assert tensorkiln.load(SUM_ALONG, constants={"axes": [1]})(np.ones((2, 3), np.float32))[
        0
    ].tolist() == [3, 3]


def test_a_seed_repeats_its_series() -> None:
    noise = model("g () => (float[4] y) { y = RandomUniform<shape = [4]>() }")
    f = tensorkiln.load(noise, seed=7)
    first, second = f()[0].tolist(), f()[0].tolist()
    f.reset()
    assert (
        first != second and f()[0].tolist() == first == tensorkiln.load(noise, seed=7)()[0].tolist()
    )


def test_pickling_keeps_text_and_fixes_defaults() -> None:
    scaled, classifier = (
        pickle.loads(pickle.dumps(tensorkiln.load(it))) for it in (SCALED, CLASSIFIER)
    )
    assert scaled([1])[0].item() == 2 and not scaled.defaults
    assert classifier(["bone"])[0].tolist() == ["raw"]


def test_state() -> None:
    """The graph adds its input, an `f32[2]`, to the variable `total`, and gives the sum."""
    f = tensorkiln.load(Path(__file__).with_name("running_total.tkg"))
    f([1, 2])
    twin = pickle.loads(pickle.dumps(f))
    assert f([1, 2])[0].tolist() == twin([1, 2])[0].tolist() == [2, 4]
    f.state = {"total": [10, 20]}
    assert f([1, 2])[0].tolist() == f.state["total"].tolist() == [11, 22]
    with pytest.raises(tensorkiln.ArgumentMismatch, match="shape"):
        f.state = {"total": [1]}
    f.reset()
    assert f.state["total"].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("args", "named", "words"),
    [
        ([], {}, '"x" is missing'),
        ([X, X], {}, "but got 2"),
        ([X], {"x": X}, "twice"),
        ([], {"z": X}, 'no input "z"'),
        ([X.astype(np.float64)], {}, "float64"),
        ([X.T], {}, "3"),
        ([None], {}, "NoneType"),
        ([[[1, 2], [3]]], {}, "cannot be read"),
        ([[["1", "2"]]], {}, "numbers"),
        ([[[1e300, 0]]], {}, "cannot hold"),
        ([np.ma.masked_equal(X, 0)], {}, "masked"),
    ],
)
def test_wrong_arguments(args: list[Any], named: dict[str, Any], words: str) -> None:
    with pytest.raises(tensorkiln.ArgumentMismatch, match=words):
        tensorkiln.load(LAYER)(*args, **named)


def test_errors_by_kind(tmp_path: Path) -> None:
    with pytest.raises(tensorkiln.IndexOutOfRange):
        tensorkiln.load(LOOKUP)([3])
    with pytest.raises(tensorkiln.ArgumentMismatch, match="1.5"):
        tensorkiln.load(LOOKUP)([1.5])
    with pytest.raises(FileNotFoundError):
        tensorkiln.load(tmp_path / "absent.onnx")
    with pytest.raises(tensorkiln.Invalid):
        tensorkiln.load(LAYER[:-9])
    with pytest.raises(tensorkiln.Unsupported, match="Wobble"):
        tensorkiln.load(model("g (float x) => (float y) { y = Wobble(x) }"))
    with pytest.raises(MemoryError):
        tensorkiln.load(model("g (int64[1] n) => (float[m] y) { y = ConstantOfShape(n) }"))([2**43])


@pytest.mark.parametrize(
    "options",
    [
        {"threads": 0},
        {"backend": "gcc"},
        {"dims": {"rows": -1}},
        {"max_isa": "z80"},
        {"outputs": ["q"]},
    ],
)
def test_wrong_options(options: dict[str, Any]) -> None:
    with pytest.raises(tensorkiln.Invalid):
        tensorkiln.load(LAYER, **options)
