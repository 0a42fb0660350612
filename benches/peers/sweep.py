#!/usr/bin/env python3
"""Write a case for each of many operators, at a size that real models give it: sweep.py FOLDER [NAME...]

Whole models hide a slow operator until one leans on it. `compare.py FOLDER/*` times the cases, and
`tensorkiln check FOLDER` holds them to ONNX Runtime's results.
"""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Graph:
    """`g.Relu(x)` adds a node. An operand that is not a name becomes a constant."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.feeds: dict[str, np.ndarray] = {}

    def __getattr__(self, op: str) -> Callable[..., Any]:
        def add(*operands: Any, outputs: int = 1, **attributes: Any) -> Any:
            names = [f"{op}{len(self.nodes)}_{k}" for k in range(outputs)]
            self.nodes.append(helper.make_node(op, [self.name(x) for x in operands], names, **attributes))
            return names if outputs > 1 else names[0]

        return add

    def name(self, operand: Any) -> str:
        if isinstance(operand, str):
            return operand
        array = np.asarray(operand)
        if array.dtype == np.float64 and not isinstance(operand, np.ndarray | np.generic):
            array = array.astype(np.float32)
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return str(self.constants[-1].name)

    def given(self, array: np.ndarray) -> str:
        self.feeds[f"x{len(self.feeds)}"] = array
        return list(self.feeds)[-1]

    def normal(self, *shape: int, scale: float = 1) -> np.ndarray:
        return (self.rng.standard_normal(shape) * scale).astype(np.float32)

    def x(self, *shape: int, dtype: Any = np.float32) -> str:
        return self.given(self.normal(*shape).astype(dtype))

    def between(self, low: float, high: float, *shape: int, dtype: Any = np.float32) -> str:
        return self.given(self.rng.uniform(low, high, shape).astype(dtype))

    def whole(self, below: int, *shape: int, dtype: Any = np.int64) -> str:
        return self.given(self.rng.integers(0, below, shape).astype(dtype))


def suppression(g: Graph, classes: int, count: int, sharpness: int, most: int) -> Any:
    corners = g.rng.uniform(0, 600, (1, count, 2))
    boxes = np.concatenate([corners, corners + g.rng.uniform(20, 200, (1, count, 2))], 2).astype(np.float32)
    scores = (g.rng.uniform(0, 1, (1, classes, count)) ** sharpness).astype(np.float32)
    return g.NonMaxSuppression(g.given(boxes), g.given(scores), [most], [0.5], [0.05])


def regions(g: Graph, count: int) -> np.ndarray:
    corners = g.rng.uniform(0, 28, (count, 2))
    return np.concatenate([corners, corners + g.rng.uniform(3, 20, (count, 2))], 1).astype(np.float32)


def roi_pool(g: Graph) -> Any:
    rois = np.concatenate([np.zeros((100, 1), np.float32), regions(g, 100)], 1)
    return g.MaxRoiPool(g.x(1, 128, 50, 50), g.given(rois), pooled_shape=[7, 7])


def roi_align(g: Graph, **attributes: Any) -> Any:
    boxes, images = g.given(regions(g, 100)), np.zeros(100, np.int64)
    return g.RoiAlign(g.x(1, 64, 50, 50), boxes, images, output_height=7, output_width=7, **attributes)


def short_lstm(g: Graph) -> Any:
    weights = [g.normal(2, 512, 128, scale=0.1) for _ in range(2)]
    lengths = g.given(np.array([12, 20, 7, 16], np.int32))
    return g.LSTM(g.x(200, 4, 128), *weights, "", lengths, hidden_size=128, direction="bidirectional", outputs=2)


def tf_idf(g: Graph) -> Any:
    pairs = np.unique(g.rng.integers(0, 300, (5000, 2)), axis=0)
    pool = [*range(300), *pairs.ravel().tolist()]
    return g.TfIdfVectorizer(
        g.whole(300, 16, 200), mode="TF", min_gram_length=1, max_gram_length=2, max_skip_count=1,
        ngram_counts=[0, 300], ngram_indexes=list(range(300 + len(pairs))), pool_int64s=pool,
    )  # fmt: skip


def resize(g: Graph, shape: list[int], scale: float, **attributes: Any) -> Any:
    return g.Resize(g.x(*shape), "", [1, 1, *[scale] * (len(shape) - 2)], **attributes)


def warp(g: Graph, channels: int, side: int, **attributes: Any) -> Any:
    return g.GridSample(g.x(1, channels, side, side), g.between(-1.1, 1.1, 1, side, side, 2), **attributes)


def unary(op: str, low: float, high: float, dtype: Any) -> Callable[[Graph], Any]:
    return lambda g: getattr(g, op)(g.between(low, high, 200_000, dtype=dtype))


N = 300_000
RANGES = {
    "Tan": (-3, 3), "Asin": (-1, 1), "Acos": (-1, 1), "Sinh": (-5, 5), "Cosh": (-5, 5), "Asinh": (-9, 9),
    "Acosh": (1, 9), "Atanh": (-0.99, 0.99), "Softplus": (-9, 9), "Softsign": (-9, 9), "Elu": (-5, 5),
    "Selu": (-5, 5), "Celu": (-5, 5), "Log": (0.01, 9), "Sin": (-9, 9), "Erf": (-3, 3), "Round": (-9, 9),
}  # fmt: skip
CASES: dict[str, Callable[[Graph], Any]] = {
    **{op.lower(): unary(op, *span, np.float32) for op, span in RANGES.items()},
    **{f"{op.lower()}_f64": unary(op, 0.01, 5, np.float64) for op in ["Log", "Tanh", "Sigmoid", "Sin", "Sqrt"]},
    "pow_tensor": lambda g: g.Pow(g.between(0, 4, N), g.x(N)),
    "fmod": lambda g: g.Mod(g.between(-100, 100, N), 3.7, fmod=1),
    "divide_i32": lambda g: g.Div(g.whole(1 << 30, N, dtype=np.int32), g.Add(g.whole(99, N, dtype=np.int32), np.int32(1))),
    "shift": lambda g: g.BitShift(g.whole(1 << 30, N, dtype=np.uint32), g.whole(31, N, dtype=np.uint32), direction="RIGHT"),
    "softmax_f64": lambda g: g.Softmax(g.x(300, 1000, dtype=np.float64)),
    "add_f16": lambda g: g.Add(g.x(N, dtype=np.float16), g.x(N, dtype=np.float16)),
    "cast_from_f16": lambda g: g.Cast(g.x(N, dtype=np.float16), to=1),
    "cast_to_i64": lambda g: g.Cast(g.between(-99, 99, N), to=onnx.TensorProto.INT64),
    "cast_from_i64": lambda g: g.Cast(g.whole(1 << 40, N), to=1),
    "lrn": lambda g: g.LRN(g.x(1, 96, 55, 55), size=5),
    "top_1": lambda g: g.TopK(g.x(300, 1000), [1], outputs=2),
    "top_5_classes": lambda g: g.TopK(g.x(64, 1000), [5], outputs=2),
    "top_8_experts": lambda g: g.TopK(g.x(2000, 64), [8], outputs=2),
    "top_300": lambda g: g.TopK(g.x(1, 24_000), [300], outputs=2),
    "top_5000": lambda g: g.TopK(g.x(1, 100_000), [5000], outputs=2),
    "top_rising": lambda g: g.TopK(g.given(np.arange(N, dtype=np.float32).reshape(2, -1)), [40], outputs=2),
    "top_neighbours": lambda g: g.TopK(g.x(512, 512), [20], largest=0, outputs=2),
    "top_channels": lambda g: g.TopK(g.x(1, 80, 4000), [3], axis=1, outputs=2),
    "top_i64": lambda g: g.TopK(g.whole(1 << 40, 8, 30_000), [10], outputs=2),
    "sort_rows": lambda g: g.TopK(g.x(500, 100), [100], outputs=2),
    "sort_f64": lambda g: g.TopK(g.x(50_000, dtype=np.float64), [50_000], outputs=2),
    "unique_all": lambda g: g.Unique(g.whole(3000, 50_000), outputs=4),
    "unique_floats": lambda g: g.Unique(g.x(50_000), sorted=0, outputs=3),
    "non_zero_dense": lambda g: g.NonZero(g.Greater(g.x(40, 50, 100), -1.0)),
    "non_zero_sparse": lambda g: g.NonZero(g.Greater(g.x(1_000_000), 3.0)),
    "compress": lambda g: g.Compress(g.x(N), g.Greater(g.x(N), 0.0)),
    "suppress_one_class": lambda g: suppression(g, 1, 6000, 1, 1000),
    "suppress_80_classes": lambda g: suppression(g, 80, 2000, 300, 200),
    "cumsum_long": lambda g: g.CumSum(g.between(0, 1, N), np.int64(0)),
    "cumsum_rows": lambda g: g.CumSum(g.between(0, 1, 512, 512), np.int64(0)),
    "cumsum_short": lambda g: g.CumSum(g.between(0, 1, 30_000, 8), np.int64(1)),
    "cumsum_reversed": lambda g: g.CumSum(g.whole(9, 64, 4000), np.int64(1), reverse=1, exclusive=1),
    "gather_table": lambda g: g.Gather(g.normal(256), g.whole(256, N, dtype=np.int32)),
    "gather_columns": lambda g: g.Gather(g.x(500, 1000), g.whole(1000, 400), axis=1),
    "gather_points": lambda g: g.GatherND(g.x(500, 500), g.whole(500, 100_000, 2)),
    "gather_triples": lambda g: g.Gather(g.x(10_000, 3), g.whole(10_000, 100_000)),
    "scatter_elements": lambda g: g.ScatterElements(g.x(300, 1000), g.whole(1000, 300, 400), g.x(300, 400), axis=1, reduction="max"),
    "max_pool_5x5": lambda g: g.MaxPool(g.x(1, 256, 20, 20), kernel_shape=[5, 5], pads=[2] * 4),
    "max_pool_2x2": lambda g: g.MaxPool(g.x(1, 64, 112, 112), kernel_shape=[2, 2], strides=[2, 2]),
    "max_pool_peaks": lambda g: g.MaxPool(g.x(1, 1, 480, 640), kernel_shape=[9, 9], pads=[4] * 4),
    "max_pool_3d": lambda g: g.MaxPool(g.x(1, 16, 16, 40, 40), kernel_shape=[3, 3, 3], pads=[1] * 6),
    "max_pool_indices": lambda g: g.MaxPool(g.x(1, 32, 112, 112), kernel_shape=[2, 2], strides=[2, 2], outputs=2),
    "average_pool_7x7": lambda g: g.AveragePool(g.x(1, 64, 56, 56), kernel_shape=[7, 7], pads=[3] * 4),
    "average_pool_1d": lambda g: g.AveragePool(g.x(8, 32, 720), kernel_shape=[25], pads=[12, 12]),
    "shrink_nearest": lambda g: resize(g, [1, 32, 200, 200], 0.4),
    "shrink_linear": lambda g: resize(g, [1, 3, 1080, 1920], 0.2, mode="linear"),
    "shrink_features": lambda g: resize(g, [1, 64, 128, 128], 0.5, mode="linear"),
    "grow_nearest": lambda g: resize(g, [1, 64, 40, 40], 1.7),
    "grow_cubic": lambda g: resize(g, [1, 3, 128, 128], 3.0, mode="cubic"),
    "grow_trilinear": lambda g: resize(g, [1, 8, 16, 32, 32], 2.0, mode="linear"),
    "warp_image": lambda g: warp(g, 3, 256),
    "warp_nearest": lambda g: warp(g, 16, 128, mode="nearest", padding_mode="border"),
    "warp_cubic": lambda g: warp(g, 3, 128, mode="cubic", padding_mode="reflection"),
    "roi_align_adaptive": roi_align,
    "roi_pool": roi_pool,
    "lstm_short": short_lstm,
    "det_small": lambda g: g.Det(g.x(10_000, 3, 3)),
    "det_medium": lambda g: g.Det(g.given(g.normal(200, 16, 16, scale=0.4))),
    "det_large": lambda g: g.Det(g.given(g.normal(200, 200, scale=0.01) + np.eye(200, dtype=np.float32))),
    "multinomial": lambda g: g.Shape(g.NonZero(g.Less(g.Multinomial(g.x(8, 30_000), sample_size=100), np.int32(0)))),
    "tf_idf": tf_idf,
    "trilu": lambda g: g.Trilu(g.x(8, 200, 200)),
    "hardmax": lambda g: g.Hardmax(g.x(300, 1000)),
    "reverse_sequence": lambda g: g.ReverseSequence(g.x(100, 16, 128), g.whole(100, 16)),
    "col2im": lambda g: g.Col2Im(g.x(1, 16 * 9, 62 * 62), [64, 64], [3, 3]),
    "pad_edge": lambda g: g.Pad(g.x(1, 32, 100, 100), [0, 0, 2, 2] * 2, mode="edge"),
    "log_sum_exp": lambda g: g.ReduceLogSumExp(g.x(300, 1000), [1]),
    "arg_max_middle": lambda g: g.ArgMax(g.x(100, 1000, 3), axis=1),
    "reduce_middle": lambda g: g.ReduceL2(g.x(100, 60, 50), [1]),
    "reduce_outer": lambda g: g.ReduceMax(g.x(8, 64, 28, 28), [0, 2, 3]),
    "reduce_i64": lambda g: g.ReduceMax(g.whole(1 << 40, 300, 1000), [1]),
    "reduce_product": lambda g: g.ReduceProd(g.between(0.9, 1.1, 30_000, 10), [1]),
    "compare": lambda g: g.And(g.Greater(g.x(N), 0.0), g.Less(g.x(N), 1.0)),
    "logic": lambda g: g.Xor(g.whole(2, N, dtype=bool), g.Not(g.whole(2, N, dtype=bool))),
    "bytes": lambda g: g.BitwiseAnd(g.whole(256, N, dtype=np.uint8), g.whole(256, N, dtype=np.uint8)),
    "where": lambda g: g.Where(g.whole(2, N, dtype=bool), g.x(N), 0.0),
    "sign": lambda g: g.Sign(g.x(N)),
    "cast_to_u8": lambda g: g.Cast(g.between(0, 255, N), to=onnx.TensorProto.UINT8),
    "pow_f64": lambda g: g.Pow(g.between(0, 4, 100_000, dtype=np.float64), np.float64(1.7)),
    "pow_cube": lambda g: g.Pow(g.x(N), 3.0),
    "pow_root": lambda g: g.Pow(g.between(0, 4, N), 0.5),
    "pow_i64": lambda g: g.Pow(g.whole(100, 100_000), np.int64(3)),
    "quantize": lambda g: g.DynamicQuantizeLinear(g.x(N), outputs=3),
    "quantize_axis": lambda g: g.QuantizeLinear(g.x(1000, 300), np.full(300, 0.03, np.float32), np.zeros(300, np.int8)),
    "random_normal": lambda g: g.Greater(g.RandomNormalLike(g.x(N)), 99.0),
    "random_uniform": lambda g: g.Greater(g.RandomUniformLike(g.x(N)), 99.0),
    "lp_normalize": lambda g: g.LpNormalization(g.x(1, 256, 38, 38), axis=1),
    "lp_pool": lambda g: g.LpPool(g.x(1, 32, 64, 64), kernel_shape=[3, 3], strides=[2, 2]),
    "global_max_pool": lambda g: g.GlobalMaxPool(g.x(1, 2048, 7, 7)),
    "max_pool_u8": lambda g: g.MaxPool(g.whole(256, 1, 64, 112, 112, dtype=np.uint8), kernel_shape=[3, 3], strides=[2, 2]),
    "max_pool_1d": lambda g: g.MaxPool(g.x(8, 64, 1000), kernel_shape=[5], strides=[5]),
    "average_pool_blocks": lambda g: g.AveragePool(g.x(1, 64, 96, 96), kernel_shape=[8, 8], strides=[8, 8]),
    "max_unpool": lambda g: g.MaxUnpool(*g.MaxPool(g.x(1, 32, 96, 96), kernel_shape=[2, 2], strides=[2, 2], outputs=2), kernel_shape=[2, 2], strides=[2, 2]),
    "resize_u8": lambda g: g.Resize(g.whole(256, 1, 480, 640, 3, dtype=np.uint8), "", [1, 0.5, 0.5, 1]),
    "resize_pixels": lambda g: g.Resize(g.x(1, 480, 640, 3), "", [1, 0.4, 0.4, 1], mode="linear"),
    "resize_1d": lambda g: resize(g, [1, 64, 500], 8.0, mode="linear"),
    "space_to_depth": lambda g: g.SpaceToDepth(g.x(1, 3, 320, 320), blocksize=2),
    "split_narrow": lambda g: g.Split(g.x(8400, 85), [2, 2, 1, 80], axis=1, outputs=4),
    "slice_step": lambda g: g.Slice(g.x(300, 2000), [0], [2000], [1], [5]),
    "flip": lambda g: g.Slice(g.x(300, 1000), [-1], [-1001], [1], [-1]),
    "expand": lambda g: g.Expand(g.x(30_000, 1), [30_000, 7]),
    "pad_wrap": lambda g: g.Pad(g.x(1, 32, 100, 100), [0, 0, 2, 2] * 2, mode="wrap"),
    "scatter_points": lambda g: g.ScatterND(g.x(500, 500), g.whole(500, 100_000, 2), g.x(100_000), reduction="add"),
    "scatter_columns": lambda g: g.ScatterElements(g.x(1000, 64), g.whole(1000, 5000, 64), g.x(5000, 64), reduction="add"),
    "gather_channels": lambda g: g.Gather(g.x(8, 64, 28, 28), g.whole(64, 32), axis=1),
    "compress_rows": lambda g: g.Compress(g.x(8400, 85), g.Greater(g.x(8400), 1.0), axis=0),
    "unique_rows": lambda g: g.Unique(g.whole(20, 10_000, 3), axis=0),
    "cross_entropy": lambda g: g.SoftmaxCrossEntropyLoss(g.x(300, 1000), g.whole(1000, 300)),
    "affine_grid": lambda g: g.AffineGrid(g.x(4, 2, 3), [4, 3, 200, 200]),
    "deform_conv": lambda g: g.DeformConv(g.x(1, 32, 40, 40), g.normal(32, 32, 3, 3, scale=0.1), g.x(1, 18, 38, 38)),
    "rnn": lambda g: g.RNN(g.x(500, 1, 32), g.normal(1, 32, 32, scale=0.1), g.normal(1, 32, 32, scale=0.1), hidden_size=32),
    "arg_min_short": lambda g: g.ArgMin(g.x(30_000, 10), axis=1),
}  # fmt: skip


def write(folder: Path, make: Callable[[Graph], Any]) -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    g = Graph()
    results = make(g)
    outputs = [onnx.ValueInfoProto(name=name) for name in ([results] if isinstance(results, str) else results)]
    inputs = [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in g.feeds.items()]
    graph = helper.make_graph(g.nodes, folder.name, inputs, outputs, g.constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
    model = onnx.shape_inference.infer_shapes(model)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    data = folder / "test_data_set_0"
    data.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / "model.onnx")
    (folder / "data.json").write_text(json.dumps({"rtol": 1e-3, "atol": 1e-3}))
    wanted = zip([output.name for output in outputs], session.run(None, g.feeds), strict=True)
    for kind, arrays in [("input", list(g.feeds.items())), ("output", list(wanted))]:
        for at, (name, array) in enumerate(arrays):
            onnx.save_tensor(numpy_helper.from_array(array, name), data / f"{kind}_{at}.pb")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    for case in sys.argv[2:] or CASES:
        write(Path(sys.argv[1]) / case, CASES[case])
