"""ONNX's back end interface. Its node tests all run through the command line, in tests/onnx."""

import unittest
import warnings

import onnx
import onnx.backend.test
import pytest
from models import LAYER, TOTAL, X

import tensorkiln
from tensorkiln import backend


def test_the_runner_of_onnx() -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        runner = onnx.backend.test.BackendTest(backend, __name__)  # type: ignore[arg-type]
    runner.include(
        r"^test_(add|gemm|reduce_sum_keepdims|reshape|top_k|if_cpu|ai_onnx_ml_binarizer)"
    )
    result = runner.test_suite.run(unittest.TestResult())
    assert result.wasSuccessful(), (result.errors + result.failures)[0]
    assert result.testsRun - len(result.skipped) > 30


def test_models_and_nodes() -> None:
    proto = onnx.load_from_string(LAYER)
    assert backend.prepare(proto).run(X)[1].tolist() == TOTAL
    assert (
        backend.run_node(onnx.helper.make_node("Neg", ["x"], ["y"]), [X])[0].tolist()
        == (-X).tolist()
    )
    with pytest.raises(tensorkiln.Unsupported, match="CUDA"):
        backend.prepare(proto, "CUDA")
