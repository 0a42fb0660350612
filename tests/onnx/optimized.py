"""Cases whose models ONNX Runtime's own optimizer and quantizers wrote, each checked to hold the
fused operators that it is here for. Usage: optimized.py FOLDER
"""

import logging
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from cases import RANDOM, Feeds, feeds, model, session, write
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.fusion_options import FusionOptions
from onnxruntime.transformers.optimizer import optimize_by_fusion

WIDTH = 32


def encoder() -> tuple[onnx.ModelProto, list[Feeds]]:
    """Two blocks of a BERT, spelled as exporters spell it."""
    weights: dict[str, Any] = {"words": (50, WIDTH), "places": (16, WIDTH), "kinds": (2, WIDTH)}
    weights |= {"zero": 0, "unit": 1, "first": [0], "second": [1], "third": [2]}
    weights |= {"heads": [0, 0, 4, WIDTH // 4], "joined": [0, 0, WIDTH], "one": 1.0, "half": 0.5}
    weights |= {"low": -10000.0, "root": (WIDTH / 4) ** 0.5, "root2": 2**0.5, "two": 2.0}
    weights |= {"cubic": 0.044715, "slope": 0.7978845834732056, "three": 3.0, "tiny": 1e-6}

    def dense(y: str, x: str) -> str:
        weights.update({f"{y}_w": RANDOM.normal(0, 0.2, (WIDTH, WIDTH)), f"{y}_b": (WIDTH,)})
        return f"{y}_p = MatMul ({x}, {y}_w) {y} = Add ({y}_p, {y}_b)\n"

    def norm(y: str, x: str, skip: str) -> str:
        weights.update({f"{y}_g": (WIDTH,), f"{y}_b": (WIDTH,)})
        return f"{y}_s = Add ({x}, {skip}) {y} = LayerNormalization <axis = -1> ({y}_s, {y}_g, {y}_b)\n"

    body = """shape = Shape (ids) length = Gather (shape, unit) whole = Cast <to = 7> (length)
        steps = Range (zero, whole, unit) row = Unsqueeze (steps, first) again = Shape (ids)
        all = Expand (row, again) a = Gather (words, ids) b = Gather (places, all)
        c = Gather (kinds, kind) ab = Add (a, b)
        m1 = Unsqueeze (mask, second) m2 = Unsqueeze (m1, third) m3 = Cast <to = 1> (m2)
        m4 = Sub (one, m3) bias = Mul (m4, low)\n""" + norm("x", "ab", "c")
    for name, order in [("q", "0, 2, 1, 3"), ("k", "0, 2, 3, 1"), ("v", "0, 2, 1, 3")]:
        body += dense(name, "x") + f"{name}_h = Reshape ({name}, heads)\n"
        body += f"{name}_t = Transpose <perm = [{order}]> ({name}_h)\n"
    body += """qk = MatMul (q_t, k_t) scaled = Div (qk, root) masked = Add (scaled, bias)
        chances = Softmax <axis = 3> (masked) mixed = MatMul (chances, v_t)
        back = Transpose <perm = [0, 2, 1, 3]> (mixed) flat = Reshape (back, joined)\n"""
    body += dense("o", "flat") + norm("h", "o", "x") + dense("u", "h")
    body += (
        "u1 = Div (u, root2) u2 = Erf (u1) u3 = Add (u2, one) u4 = Mul (u, u3) g = Mul (u4, half)\n"
    )
    body += dense("d", "g") + norm("e", "d", "h") + dense("t", "e")
    body += """t1 = Pow (t, three) t2 = Mul (t1, cubic) t3 = Add (t, t2) t4 = Mul (t3, slope)
        t5 = Tanh (t4) t6 = Add (t5, one) t7 = Mul (t, half) f = Mul (t7, t6)
        f1 = Pow (f, two) f2 = ReduceMean <axes = [-1]> (f1) f3 = Add (f2, tiny) f4 = Sqrt (f3)
        f5 = Div (f, f4) r = Mul (f5, x_g) gate = Sigmoid (r) s = Mul (r, gate)
        st = Transpose <perm = [0, 2, 1]> (s) gram = MatMul (s, st) y = Mul (gram, half)"""
    inputs = "int64[n, w] ids, int64[n, w] kind, int64[n, w] mask"
    graph = model(inputs, "float[n, w, w] y", body, 17, **weights)
    data = []
    for lengths in [[7, 3], [1]]:
        mask = np.arange(lengths[0]) < np.array(lengths)[:, None]
        ids, kind = RANDOM.integers(0, 50, mask.shape), RANDOM.integers(0, 2, mask.shape)
        data.append(feeds(graph, ids=ids, kind=kind, mask=mask))
    return graph, data


def classifier() -> tuple[onnx.ModelProto, list[Feeds]]:
    body = """a = Conv <pads = [1, 1, 1, 1]> (x, f1, c1) b = LeakyRelu <alpha = 0.1> (a)
        c = Conv (b, f2) d = Sigmoid (c) e = Mul (b, d) f = Add (e, b) g = Concat <axis = 1> (f, d)
        h = AveragePool <kernel_shape = [2, 2]> (g) i = GlobalAveragePool (h) j = Flatten (i)
        k = Gemm <transB = 1> (j, f3, c3) l = Relu (k) m = MatMul (l, f4) y = Softmax (m)"""
    shapes = {"f1": (8, 3, 3, 3), "c1": (8,), "f2": (8, 8, 1, 1), "f3": (12, 16), "c3": (12,)}
    graph = model("float[n, 3, 9, 9] x", "float[n, 5] y", body, 17, f4=(12, 5), **shapes)
    return graph, [feeds(graph, n=n) for n in [4, 1]]


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, data: list[Feeds]) -> None:
        self.rest = iter(data)

    def get_next(self) -> Any:
        return next(self.rest, None)


def main(folder: Path, scratch: Path) -> None:
    def keep(name: str, graph: onnx.ModelProto, data: list[Feeds], holds: str, atol: float) -> None:
        present = {node.op_type for node in graph.graph.node}
        assert present >= set(holds.split()), f"{name} has only {sorted(present)}"
        write(folder / name, graph, data, atol)

    def optimized(graph: onnx.ModelProto) -> onnx.ModelProto:
        session(graph, scratch)
        return onnx.load(scratch)

    graph, data = encoder()
    holds = "BiasGelu FastGelu QuickGelu SimplifiedLayerNormalization FusedMatMul"
    keep("encoder", optimized(graph), data, holds, 1e-4)
    for attention in ["Attention", "MultiHeadAttention"]:
        options = FusionOptions("bert")
        options.enable_gelu = False
        options.use_multi_head_attention = attention == "MultiHeadAttention"
        copy = onnx.load_from_string(graph.SerializeToString())
        fused = optimize_by_fusion(copy, "bert", 4, WIDTH, options)
        fused.topological_sort()
        holds = f"{attention} EmbedLayerNormalization SkipLayerNormalization"
        keep(f"encoder_{attention}", fused.model, data, holds, 1e-4)
    for bits, symmetric in [(4, True), (4, False), (8, False)]:
        copy = onnx.load_from_string(graph.SerializeToString())
        quantizer = MatMulNBitsQuantizer(copy, bits=bits, block_size=16, is_symmetric=symmetric)
        quantizer.process()
        keep(f"encoder_{bits}_bits_{symmetric}", quantizer.model.model, data, "MatMulNBits", 1e-3)

    graph, data = classifier()
    keep("classifier", optimized(graph), data, "FusedConv FusedGemm", 1e-5)
    unsigned = {"activation_type": quantization.QuantType.QUInt8}
    unsigned["weight_type"] = quantization.QuantType.QUInt8
    # A value at the edge between two steps may round either way, and the result then moves a step.
    step = 0.02
    for form, holds in [
        ("QOperator", "QLinearConv QLinearAdd QLinearMul QLinearSigmoid QLinearConcat QGemm"),
        ("QDQ", "QuantizeLinear DequantizeLinear Conv"),
    ]:
        copy = onnx.load_from_string(graph.SerializeToString())
        kind = quantization.QuantFormat[form]
        quantization.quantize_static(copy, scratch, Calibration(data), kind, **unsigned)
        keep(f"classifier_{form}", onnx.load(scratch), data, holds, step)
    quantization.quantize_dynamic(graph, scratch, weight_type=quantization.QuantType.QUInt8)
    keep("classifier_dynamic", optimized(onnx.load(scratch)), data, "DynamicQuantizeMatMul", step)

    body = 'y = LSTM <hidden_size = 6, direction = "bidirectional"> (x, f, r, c)'
    graph = model(
        "float[w, 2, 5] x", "float[w, 2, 2, 6] y", body, f=(2, 24, 5), r=(2, 24, 6), c=(2, 48)
    )
    for per_channel in [False, True]:
        copy = onnx.load_from_string(graph.SerializeToString())
        # With 7-bit weights, ONNX Runtime's own products do not saturate.
        quantization.quantize_dynamic(copy, scratch, per_channel=per_channel, reduce_range=True)
        keep(
            f"lstm_{per_channel}",
            onnx.load(scratch),
            [feeds(graph, w=4)],
            "DynamicQuantizeLSTM",
            step,
        )


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]), Path(temporary, "model.onnx"))
