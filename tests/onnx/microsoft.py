"""Cases for the corners of ONNX Runtime's own attention operators."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from cases import Case, model

RESULT = "float[] y"
CACHED = f"{RESULT}, float[] keys, float[] values"
TABLES: dict[str, Any] = {"cos": (32, 8), "sin": (32, 8)}


def grouped_queries() -> Iterator[Case]:
    inputs = """float[n, w, 64] q, float[n, new, 32] k, float[n, new, 32] v, float[n, 2, p, 16] pk,
        float[n, 2, p, 16] pv, int32[n] last, int32 total, int64[n, w] at, float[n, 1, w, t] bias"""
    # Queries, new keys, the cache's length, and each entry's length.
    steps = [
        (4, 4, 0, [4, 4]),
        (4, 4, 6, [4, 1]),
        (1, 1, 6, [5, 2]),
        (1, 1, 3, [4, 2]),
        (2, 2, 3, [5]),
        (1, 0, 6, [6, 4]),
        (3, 0, 6, [5]),
    ]
    sizes = [
        {"n": len(own), "w": w, "new": new, "p": p, "t": max(own), "total": max(own)}
        | {"last": np.array(own) - 1, "at": np.arange(len(own) * w).reshape(-1, w) * 5 % 11 + 2}
        for w, new, p, own in steps
    ]
    settings = [
        ("do_rotary = 1", ", cos, sin, at"),
        ("do_rotary = 1, rotary_interleaved = 1, softcap = -1.0", ", cos, sin"),
        ("local_window_size = 2, scale = 0.5", ", cos, sin, at, bias"),
        ("causal = 0", ""),
    ]
    for setting, rest in settings:
        body = f"""y, keys, values = ms.GroupQueryAttention <num_heads = 4, kv_num_heads = 2, {setting}>
            (q, k, v, pk, pv, last, total{rest})"""
        yield "grouped_query", model(inputs, CACHED, body, **TABLES), sizes


def cross_attentions() -> Iterator[Case]:
    inputs = "float[2, h, 8] q, float[2, w, 8] k, float[2, w, 8] v"
    sizes = [{"h": h, "w": w, "p": 2} for h, w in [(1, 4), (2, 4), (4, 2), (3, 3)]]
    causal = "ms.MultiHeadAttention <num_heads = 2, unidirectional = 1>"
    yield "cross", model(inputs, RESULT, f"y = {causal} (q, k, v)"), sizes
    cache = f"{inputs}, float[2, 2, p, 4] pk, float[2, 2, p, 4] pv"
    yield (
        "cross",
        model(cache, CACHED, f"y, keys, values = {causal} (q, k, v, , , , pk, pv)"),
        sizes,
    )
    for lengths in [[2, 1], [2, 1, 0, 1, 2, 0, 2, 3]]:
        body = "y = ms.MultiHeadAttention <num_heads = 2> (q, k, v, , mask)"
        yield "cross", model(inputs, RESULT, body, mask=np.array(lengths, np.int32)), sizes


def partial_rotations() -> Iterator[Case]:
    for shape in ["[2, w, 32]", "[2, 2, w, 16]"]:
        for setting in [
            "rotary_embedding_dim = 8",
            "rotary_embedding_dim = 4, interleaved = 1",
            "scale = 2.0",
        ]:
            body = f"y = ms.RotaryEmbedding <num_heads = 2, {setting}> (x, at, cos, sin)"
            graph = model(f"float{shape} x, int64[2, w] at", RESULT, body, **TABLES)
            yield "partial_rotary", graph, [{"w": 3, "at": [[4, 0, 31], [1, 2, 3]]}]
