"""Cases for what ONNX's own node tests leave out: symbolic sizes, constant settings, and
combinations of attributes. Usage: operators.py FOLDER
"""

import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tabular
from cases import RANDOM, Case, feeds, model, write
from control import long_transforms, ranks, sequences, slices, small_pools
from low_bits import bit_products, block_gathers, quantized_encoders
from microsoft import cross_attentions, grouped_queries, partial_rotations

IMAGE, RESULT = "float[n, 4, h, w] x", "float[] y"
IMAGES = [{"n": 2, "h": 7, "w": 10}, {"n": 1, "h": 8, "w": 5}]


def convolutions() -> Iterator[Case]:
    settings = [
        "strides = [2, 3], pads = [1, 0, 0, 2]",
        "strides = [2, 2], output_padding = [1, 0], group = 2",
        "strides = [3, 1], dilations = [2, 2], pads = [4, 1, 2, 0], group = 4",
        "strides = [4, 4]",
        'strides = [2, 2], auto_pad = "SAME_UPPER"',
        'strides = [2, 2], auto_pad = "SAME_LOWER"',
    ]
    for setting in settings:
        body = f"y = ConvTranspose <{setting}> (x, f)"
        yield "conv_transpose", model(IMAGE, RESULT, body, f=(4, 3, 3, 2)), IMAGES
    body = "y = ConvTranspose <strides = [8], pads = [4, 4]> (x, f, c)"
    yield "conv_transpose", model("float[1, 4, w] x", RESULT, body, f=(4, 2, 16), c=(2,)), IMAGES
    for mode in ["SAME_UPPER", "SAME_LOWER", "VALID"]:
        body = f'y = Conv <strides = [2, 3], group = 2, auto_pad = "{mode}"> (x, f, c)'
        yield "conv", model(IMAGE, RESULT, body, f=(6, 2, 4, 3), c=(6,)), IMAGES
    body = "y = Conv <pads = [1, 0, 1, 1, 0, 1], dilations = [1, 2, 1]> (x, f)"
    yield "conv", model("float[n, 2, 4, h, w] x", RESULT, body, f=(3, 2, 2, 3, 3)), IMAGES


def pools() -> Iterator[Case]:
    window = "kernel_shape = [3, 2], strides = [2, 3], pads = [1, 1, 1, 0]"
    for ceil in [0, 1]:
        for operator in ["MaxPool <", "AveragePool <", "LpPool <p = 3, "]:
            body = f"y = {operator}{window}, ceil_mode = {ceil}> (x)"
            yield "pool", model(IMAGE, RESULT, body), IMAGES
        body = f"y = AveragePool <{window}, ceil_mode = {ceil}, count_include_pad = 1> (x)"
        yield "pool", model(IMAGE, RESULT, body), IMAGES
        body = f"y, at = MaxPool <{window}, storage_order = {ceil}> (x)"
        yield "pool", model(IMAGE, f"{RESULT}, int64[] at", body), IMAGES
    for operator in ["MaxPool <", "AveragePool <", "AveragePool <count_include_pad = 1, "]:
        large = "kernel_shape = [5, 7], strides = [2, 1], pads = [2, 3, 1, 3], ceil_mode = 1"
        yield "pool", model(IMAGE, RESULT, f"y = {operator}{large}> (x)"), IMAGES
    for stride, dilation, blocks in [([1, 1], 1, 7 * 8), ([3, 2], 1, 3 * 4), ([4, 5], 1, 2 * 2), ([1, 1], 2, 5 * 6)]:
        body = f"y = Col2Im <strides = {stride}, dilations = {[dilation] * 2}, pads = [1, 0, 1, 0]> (x, image, block)"
        yield "col2im", model(f"float[n, 18, {blocks}] x", RESULT, body, image=[7, 10], block=[3, 3]), IMAGES
    body = "y = MaxRoiPool <pooled_shape = [2, 3], spatial_scale = 0.5> (x, rois)"
    rois = [[0.0, 1, 2, 9, 11], [0, 4, 4, 4, 4], [0, 6, 0, 30, 30], [0, -9, -9, -5, 3]]
    yield "roi_pool", model(IMAGE, RESULT, body, rois=rois), IMAGES
    for ratio in [0, 2]:
        setting = f"output_height = 2, output_width = 3, sampling_ratio = {ratio}"
        body = f"y = RoiAlign <{setting}> (x, rois, images)"
        boxes = [[1.2, 0.4, 4.9, 6.1], [-3.0, 2, 20, 3]]
        yield "roi_align", model(IMAGE, RESULT, body, rois=boxes, images=[0, 0]), IMAGES


def resizes() -> Iterator[Case]:
    transforms = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    modes = ['"nearest"', '"nearest", nearest_mode = "floor"', '"linear"', '"cubic"']
    for transform, mode in itertools.product(transforms, modes):
        setting = f'mode = {mode}, coordinate_transformation_mode = "{transform}"'
        body = f"y = Resize <{setting}> (x, , up) z = Resize <{setting}> (x, , , sizes)"
        graph = model(
            IMAGE, f"{RESULT}, float[] z", body, up=[1.0, 1, 3, 0.75], sizes=[1, 4, 3, 13]
        )
        yield "resize", graph, [{**sizes, "n": 1} for sizes in IMAGES]
    body = 'y = Resize <mode = "linear", antialias = 1> (x, , down)'
    yield "resize", model(IMAGE, RESULT, body, down=[1.0, 1, 0.4, 0.6]), IMAGES
    for opset, name, mode in itertools.product([9], ["Upsample"], ["nearest", "linear"]):
        body = f'y = {name} <mode = "{mode}"> (x, up)'
        yield "upsample", model(IMAGE, RESULT, body, opset, up=[1.0, 1, 2, 1.5]), IMAGES
    yield "resize", model(IMAGE, RESULT, "y = Resize (x, by)", 10, by=[1.0, 1, 0.6, 2]), IMAGES
    # As old exporters computed the sizes: through floats.
    body = """shape = Shape (x) real = Cast <to = 1> (shape) scaled = Mul (real, by)
        whole = Floor (scaled) sizes = Cast <to = 7> (whole) y = Resize (x, , , sizes)"""
    yield "resize", model(IMAGE, RESULT, body, by=[1.0, 1, 2, 0.5]), IMAGES
    paddings = ["zeros", "border", "reflection"]
    for mode, padding, align in itertools.product(["linear", "cubic"], paddings, [0, 1]):
        setting = f'mode = "{mode}", padding_mode = "{padding}", align_corners = {align}'
        body = f"wide = Mul (grid, by) y = GridSample <{setting}> (x, wide)"
        graph = model(f"{IMAGE}, float[n, 3, 4, 2] grid", RESULT, body, by=3.0)
        yield "grid_sample", graph, IMAGES[:1]


def movements() -> Iterator[Case]:
    for mode in ["constant", "reflect", "edge", "wrap"]:
        body = f'y = Pad <mode = "{mode}"> (x, pads)'
        for image in [IMAGE, "float[n, 4, 5, 6] x"]:
            yield "pad", model(image, RESULT, body, pads=[0, 1, 3, 2, 0, 0, 1, 4]), IMAGES
    graph = model(f"{IMAGE}, int64[8] pads", RESULT, "y = Pad (x, pads)")
    yield "pad", graph, [{**IMAGES[0], "pads": [0, -1, 3, 2, 1, 0, -2, 0]}]
    inputs = f"{IMAGE}, int64[2] starts, int64[2] ends"
    bounds = [([1, -2], [-1, -100]), ([9, 100], [2, 1]), ([-100, 0], [2**63 - 1, 4])]
    graph = model(inputs, RESULT, "y = Slice (x, starts, ends, axes, by)", axes=[2, 3], by=[2, -3])
    yield "slice", graph, [{**IMAGES[0], "starts": start, "ends": end} for start, end in bounds]
    graph = model(f"{IMAGE}, int64[3] to", RESULT, "y = Reshape (x, to)")
    yield "reshape", graph, [{**IMAGES[0], "to": to} for to in ([0, -1, 5], [7, 0, 20], [-1, 1, 1])]
    body = """parts = SplitToSequence <axis = 1, keepdims = 0> (x) last = SequenceAt (parts, back)
        fewer = SequenceErase (parts, one) more = SequenceInsert (fewer, last, one)
        y = ConcatFromSequence <axis = -1, new_axis = 1> (more)"""
    yield "sequence", model(IMAGE, RESULT, body, back=-1, one=1), IMAGES
    body = "whole = Round (x) y, first, inverse, counts = Unique <sorted = 0> (whole)"
    outputs = f"{RESULT}, int64[] first, int64[] inverse, int64[] counts"
    yield "unique", model(IMAGE, outputs, body), IMAGES
    equations = [("nchw,nchw->nh", "x"), ("...hw,...gw->...hg", "x"), ("nchw,cd->dnw", "f")]
    for equation, other in equations:
        body = f'y = Einsum <equation = "{equation}"> (x, {other})'
        yield "einsum", model(IMAGE, RESULT, body, f=(4, 3)), IMAGES
    yield "det", model("float[n, w, w] x", RESULT, "y = Det (x)"), IMAGES
    for shape in ["1, 1", "n, 2, 2", "9, 3, 3", "n, 3, 11, 11", "2, 7, 7"]:
        yield "det", model(f"float[{shape}] x", RESULT, "y = Det (x)"), IMAGES
    body = "y = NonMaxSuppression (boxes, scores, most, overlap, least)"
    inputs = "float[n, 40, 4] boxes, float[n, 3, 40] scores"
    yield "suppress", model(inputs, "int64[] y", body, most=[9], overlap=[0.2], least=[0.1]), IMAGES


def n_grams() -> Iterator[Case]:
    pool = [4, -2, 9, *[1, 1, 4, 1, 1, 0, 0, 4], *[1, 0, 4, 2, 2, 2, 4, 1, 1]]
    places = [3, 0, 9, 1, 2, 4, 5, 8, 7, 6]
    for least, most, skips in [(1, 3, 0), (2, 3, 2), (3, 3, 40), (1, 1, 1)]:
        setting = f"min_gram_length = {least}, max_gram_length = {most}, max_skip_count = {skips}"
        setting += f", ngram_counts = [0, 3, 11], ngram_indexes = {places}, pool_int64s = {pool}"
        body = f'y = TfIdfVectorizer <mode = "TF", {setting}> (x)'
        rows = [{"x": RANDOM.integers(-2, 5, shape)} for shape in [(3, 60), (2, 1), (1, 3)]]
        yield "tf_idf", model("int64[n, w] x", RESULT, body), rows
    # Only the classes that have a chance are drawn, and each of those is.
    body = """drawn = Multinomial <sample_size = 500> (x) one = Cast <to = 1> (drawn)
        low = ReduceMin (one, along) high = ReduceMax (one, along) y = Concat <axis = 1> (low, high)"""
    for width, axis in [(1, "w"), (7, "7"), (8, "8"), (37, "w")]:
        logits = np.where(abs(np.arange(width) - np.arange(width)[:, None]) < 2, 0, -1e9)
        yield "multinomial", model(f"float[n, {axis}] x", RESULT, body, along=[1]), [{"x": logits}]


def signals() -> Iterator[Case]:
    for length, parts, setting in [(1200, 1, "onesided = 1"), (1024, 2, "inverse = 1")]:
        body = f"spectrum = DFT <{setting}> (x) y = Div (spectrum, by)"
        yield "dft", model(f"float[n, {length}, {parts}] x", RESULT, body, by=100.0), IMAGES
    graph = model("float[n, w, 1] x", RESULT, "y = STFT (x, step, f)", step=3, f=(4,))
    yield "stft", graph, IMAGES


def recurrences() -> Iterator[Case]:
    kinds = [("RNN", 1, ""), ("GRU", 3, ""), ("GRU", 3, ", linear_before_reset = 1")]
    kinds += [("LSTM", 4, ", clip = 0.7"), ("LSTM", 4, ", input_forget = 1")]
    kinds += [("GRU", 3, ', activations = ["HardSigmoid", "Softsign", "Sigmoid", "LeakyRelu"]')]
    for (name, gates, extra), lengths in itertools.product(kinds, ["lengths", ""]):
        if "activations" in extra:
            extra += ", activation_alpha = [0.3, 0.1], activation_beta = [0.4]"
        setting = f'hidden_size = 5, direction = "bidirectional"{extra}'
        body = f"y, last = {name} <{setting}> (x, f, r, c, {lengths}, first)"
        inputs = "float[w, n, 3] x, int32[n] lengths, float[2, n, 5] first"
        shapes = {"f": (2, gates * 5, 3), "r": (2, gates * 5, 5), "c": (2, gates * 10)}
        sizes = [{"w": 6, "n": 3, "lengths": [6, 1, 4]}, {"w": 1, "n": 1, "lengths": [1]}]
        sizes += [{"w": 7, "n": 2, "lengths": [2, 4]}]
        yield name.lower(), model(inputs, f"{RESULT}, float[] last", body, 21, **shapes), sizes


def loops() -> Iterator[Case]:
    head = (
        "body = pass (int64 i, bool going, float[] v) => (bool again, float[] next, float[] kept)"
    )
    body = f"""y, all = Loop (count, yes, x) <{head} {{
        next = Add (v, step) peak = ReduceMax <keepdims = 0> (next) again = Less (peak, limit)
        kept = Neg (next) }}>"""
    inputs, outputs = "float[w] x, int64 count, float limit", f"{RESULT}, float[] all"
    ends = [(3, 100.0), (1000, 30.0), (2**63 - 1, 2.0)]
    sizes = [{"w": 3, "count": count, "limit": limit} for count, limit in ends]
    yield "loop_until", model(inputs, outputs, body, yes=True, step=1.0), sizes
    body = f"""y, all = Loop (count, yes, x) <{head} {{
        next = Concat <axis = 0> (v, x) again = Identity (going) kept = ReduceSum (next) }}>"""
    yield "loop_growing", model(inputs, outputs, body, yes=True), sizes[:1]
    body = f"""shape = Shape (x) count = Gather (shape, zero) y, all = Loop (count, yes, x) <{head} {{
        own = Gather (x, i) is_low = Less (own, none) again = Identity (going) kept = Exp (own)
        next = If (is_low) <then_branch = a () => (float[] p) {{ p = Mul (v, own) }},
                            else_branch = b () => (float[] q) {{ q = Add (v, own) }}> }}>"""
    yield "loop_branch", model("float[w] x", outputs, body, yes=True, zero=0, none=0.0), IMAGES
    body = """empty = SequenceEmpty () list = Loop (count, yes, empty) <body = pass
        (int64 i, bool going, seq(float[]) so_far) => (bool again, seq(float[]) next) {
            own = Gather <axis = 1> (x, i) next = SequenceInsert (so_far, own)
            again = Identity (going) }>
        y = ConcatFromSequence <axis = 0> (list)"""
    yield "loop_sequence", model(IMAGE, RESULT, body, yes=True, count=3), IMAGES
    setting = "scan_input_axes = [2], scan_input_directions = [1], scan_output_axes = [-1]"
    body = f"""first = ReduceSum <keepdims = 0> (x, two) y, all = Scan (first, x)
        <num_scan_inputs = 1, {setting}, body = pass (float[] v, float[] e) =>
        (float[] next, float[] kept) {{ next = Add (v, e) kept = Mul (next, e) }}>"""
    yield "scan", model(IMAGE, outputs, body, two=[2]), IMAGES


def integers() -> Iterator[Case]:
    def codes(*shape: int) -> np.ndarray:
        return RANDOM.integers(0, 256, shape).astype(np.uint8)

    body = "y = ConvInteger <pads = [1, 2, 0, 1], strides = [2, 1], group = 2> (x, f, zx, zf)"
    graph = model(
        "uint8[n, 4, h, w] x", "int32[] y", body, f=codes(6, 2, 3, 3), zx=codes(), zf=codes()
    )
    yield "conv_integer", graph, IMAGES
    body = "y = MatMulInteger (x, f, zx, zf)"
    graph = model("uint8[n, h, 37] x", "int32[] y", body, f=codes(37, 19), zx=codes(), zf=codes(19))
    yield "matmul_integer", graph, [*IMAGES, {"x": np.full((1, 2, 37), 255)}]
    products = [
        ("Conv <pads = [1, 1, 1, 1]>", "[n, 4, h, w]", (5, 4, 3, 3), 0),
        ("MatMul", "[n, h, 9]", (9, 5), 1),
        ("Gemm <transB = 1>", "[h, 9]", (5, 9), 0),
    ]
    for operator, shape, filters, axis in products:
        body = f"""a = DequantizeLinear (x, sx, zx) b = DequantizeLinear <axis = {axis}> (f, sf, zf)
            y = {operator} (a, b)"""
        scales = RANDOM.uniform(0.001, 0.01, 5)
        weights = {"f": codes(*filters), "sf": scales, "zf": codes(5), "sx": 0.01, "zx": codes()}
        yield "dequantized", model(f"uint8{shape} x", RESULT, body, 21, **weights), IMAGES
    graph = model(
        "float[n, 7] x",
        RESULT,
        "f = DequantizeLinear <block_size = 2, axis = 0> (q, s) y = MatMul (x, f)",
        s=(4, 3),
    )
    nibbles = RANDOM.integers(-8, 8, 21).tolist()
    graph.graph.initializer.append(
        onnx.helper.make_tensor("q", onnx.TensorProto.INT4, [7, 3], nibbles)
    )
    yield "nibbles", graph, IMAGES


def attentions() -> Iterator[Case]:
    lengths, flags = [5, 2], [[1, 1, 1, 1, 1], [0, 1, 1, 0, 0]]
    for mask, value in [("[n]", lengths), ("[n, w]", flags), ("[4]", [5, 4, 0, 2])]:
        body = "y = ms.Attention <num_heads = 2, qkv_hidden_sizes = [8, 8, 4]> (x, f, c, mask)"
        graph = model(f"float[n, w, 8] x, int32{mask} mask", RESULT, body, f=(8, 20), c=(20,))
        yield "ms_attention", graph, [{"n": 2, "w": 5, "mask": value}]
    body = "y, present = ms.Attention <num_heads = 2, unidirectional = 1> (x, f, c, , past)"
    inputs = "float[n, w, 8] x, float[2, n, 2, h, 4] past"
    yield (
        "ms_attention",
        model(inputs, f"{RESULT}, float[] present", body, f=(8, 24), c=(24,)),
        IMAGES,
    )
    inputs = "float[n, h, 8] q, float[n, w, 8] k, float[n, w, 8] v"
    body = "y = ms.MultiHeadAttention <num_heads = 2, scale = 0.3> (q, k, v, c, mask, bias)"
    graph = model(f"{inputs}, int32[n, w] mask, float[1, 2, h, w] bias", RESULT, body, c=(24,))
    yield "multi_head", graph, [{"n": 2, "h": 3, "w": 5, "mask": flags}]
    cached = f"{RESULT}, float[] keys, float[] values"
    body = "y, keys, values = ms.MultiHeadAttention <num_heads = 2, unidirectional = 1> (q, k, v, , , , pk, pv)"
    graph = model(f"{inputs}, float[n, 2, p, 4] pk, float[n, 2, p, 4] pv", cached, body)
    yield "multi_head", graph, [{"n": 2, "h": h, "w": h, "p": p} for h, p in [(1, 4), (3, 2)]]
    tables: dict[str, Any] = {"cos": (16, 8), "sin": (16, 8)}
    for interleaved, (shape, places) in enumerate([("[1]", [3]), ("[1, w]", [[4, 0, 9]])]):
        body = f"y = ms.RotaryEmbedding <interleaved = {interleaved}> (x, at, cos, sin)"
        graph = model(f"float[1, w, 32] x, int64{shape} at", RESULT, body, **tables)
        yield "ms_rotary", graph, [{"w": 3, "at": places}]
    inputs = """float[n, w, 64] q, float[n, w, 32] k, float[n, w, 32] v, float[n, 2, p, 16] pk,
        float[n, 2, p, 16] pv, int32[n] last, int32 total"""
    for extra in ["do_rotary = 1", "local_window_size = 3, softcap = 2.0"]:
        body = f"""y, keys, values = ms.GroupQueryAttention <num_heads = 4, kv_num_heads = 2, {extra}>
            (q, k, v, pk, pv, last, total, cos, sin)"""
        steps = [(2, 5, 0), (2, 1, 6), (1, 3, 4)]
        sizes = [
            {"n": n, "w": w, "p": p, "last": [w + p - 1] * n, "total": w + p} for n, w, p in steps
        ]
        yield "group_query", model(inputs, cached, body, **tables), sizes
    body = """y, , , sum = ms.SkipSimplifiedLayerNormalization <epsilon = 1e-5> (x, skip, g, c)"""
    graph = model(
        "float[n, w, 8] x, float[n, w, 8] skip", f"{RESULT}, float[] sum", body, g=(8,), c=(8,)
    )
    yield "skip_norm", graph, IMAGES


if __name__ == "__main__":
    families = [convolutions, pools, resizes, movements, signals, recurrences, loops, integers]
    families += [n_grams, attentions, grouped_queries, cross_attentions, partial_rotations]
    families += [bit_products, block_gathers, quantized_encoders]
    families += [tabular.preparations, tabular.linear_models, tabular.machines, tabular.trees]
    for family in [*families, sequences, slices, ranks, small_pools, long_transforms]:
        for number, (name, graph, sizes) in enumerate(family()):
            write(
                Path(sys.argv[1], f"{name}_{number}"), graph, [feeds(graph, **own) for own in sizes]
            )
