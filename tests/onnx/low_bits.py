"""Cases for ONNX Runtime's operators on weights of few bits."""

import itertools
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
from cases import RANDOM, Case, model

RESULT = "float[] y"
ROWS: list[dict[str, Any]] = [{"n": 1, "w": 1}, {"n": 2, "w": 5}]


def codes(*shape: int) -> np.ndarray:
    return RANDOM.integers(0, 256, shape).astype(np.uint8)


def scales(*shape: int) -> np.ndarray:
    return RANDOM.uniform(0.002, 0.01, shape)


def bit_products() -> Iterator[Case]:
    for bits, block, depth, zeros in [
        (4, 16, 40, "packed"),
        (4, 32, 96, "none"),
        (4, 128, 200, "float"),
        (8, 64, 64, "packed"),
        (8, 16, 48, "none"),
        (2, 32, 160, "packed"),
    ]:
        count = -(-depth // block)
        weights = {"b": codes(19, count, block * bits // 8), "s": scales(19, count) / bits}
        if zeros != "none":
            packed = codes(19, -(-count * bits // 8))
            weights["z"] = packed if zeros == "packed" else scales(19, count) * 1000
        body = f"""y = ms.MatMulNBits <K = {depth}, N = 19, bits = {bits}, block_size = {block}>
            (x, b, s, {"z" if "z" in weights else ""}, , c)"""
        inputs = f"float[n, w, {depth}] x"
        yield "matmul_bits", model(inputs, RESULT, body, c=(19,), **weights), ROWS
    for kind in (0, 1):
        body = f"y = ms.MatMulBnb4 <K = 21, N = 7, block_size = 16, quant_type = {kind}> (x, b, s)"
        graph = model("float[n, w, 21] x", RESULT, body, b=codes(74), s=scales(10) * 100)
        yield "matmul_bnb4", graph, ROWS


def block_gathers() -> Iterator[Case]:
    sizes = [{"at": [[2, -1], [17, 0]]}]
    for bits, has_zeros in itertools.product((2, 4, 8), (False, True)):
        weights: dict[str, Any] = {"d": codes(20, 6 * bits), "s": scales(20, 3)}
        weights |= {"z": codes(20, -(-3 * bits // 8))} if has_zeros else {}
        body = f"""y = ms.GatherBlockQuantized <bits = {bits}, block_size = 16>
            (d, at, s{", z" * has_zeros})"""
        yield "gather_bytes", model("int64[2, 2] at", RESULT, body, **weights), sizes
    kinds = [(ml_dtypes.int4, True), (ml_dtypes.uint4, False)]
    layouts = [(0, 1, 35), (0, 1, 36), (1, 0, 35), (1, 1, 35)]
    for (along, blocked, width), (dtype, has_zeros) in itertools.product(layouts, kinds):
        shape = (2, width) if blocked == 0 else (19, 3)
        weights = {"d": (codes(19, width) % 16).astype(dtype), "s": scales(*shape)}
        weights |= {"z": (codes(*shape) % 16).astype(dtype)} if has_zeros else {}
        axes = f"gather_axis = {along}, quantize_axis = {blocked}"
        body = f"y = ms.GatherBlockQuantized <block_size = 16, {axes}> (d, at, s{', z' * has_zeros})"
        yield "gather_nibbles", model("int32[2, 2] at", RESULT, body, **weights), sizes


def quantized_encoders() -> Iterator[Case]:
    inputs = "uint8[2, w, 8] x, int32[2] mask"
    for setting, each, past in [("", (), ""), (", unidirectional = 1", (24,), ", past")]:
        weights: dict[str, Any] = {"b": codes(8, 24), "c": (24,), "xs": 0.01, "bs": scales(*each)}
        weights |= {"xz": np.uint8(120), "bz": codes(*each)}
        body = f"""y{past and ", present"} = ms.QAttention <num_heads = 2{setting}>
            (x, b, c, xs, bs, mask, xz, bz{past})"""
        more = (past and ", float[2, 2, 2, 3, 4] past", past and ", float[] present")
        graph = model(inputs + more[0], RESULT + more[1], body, **weights)
        yield "quantized_attention", graph, [{"w": 4, "mask": [4, 2]}]
    tables = {"words": (9, 8), "places": (6, 8), "kinds": (2, 8), "gain": (8,), "shift": (8,)}
    weights = {name: codes(*shape) for name, shape in tables.items()}
    weights |= {f"{name}_s": scales() for name in tables} | {f"{name}_z": codes() for name in tables}
    rest = ", ".join(f"{name}_{part}" for part in "sz" for name in tables)
    body = f"y, lengths = ms.QEmbedLayerNormalization (ids, kind, {', '.join(tables)}, mask, {rest})"
    inputs = "int32[1, w] ids, int32[1, w] kind, int32[1, w] mask"
    graph = model(inputs, f"{RESULT}, int32[] lengths", body, **weights)
    sizes = [{"ids": [[8, 0, 3]], "kind": [[0, 1, 1]], "mask": [[1, 1, 0]]}]
    yield "quantized_embedding", graph, sizes
