"""Cases for the operators of ai.onnx.ml, where ONNX Runtime follows the specification."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from cases import RANDOM, Case, floats, model

ROWS: list[dict[str, Any]] = [{"n": 1}, {"n": 37}]
CLASSIFIED = "int64[] label, float[] y"


def numbers(count: int) -> str:
    return f"[{', '.join(f'{number:.4f}' for number in floats([count]))}]"


def preparations() -> Iterator[Case]:
    body = f"""
        scaled = ml.Scaler <offset = {numbers(4)}, scale = {numbers(4)}> (x)
        l1 = ml.Normalizer <norm = "L1"> (x)
        l2 = ml.Normalizer <norm = "L2"> (x)
        binary = ml.Binarizer <threshold = 0.2> (x)
        picked = ml.ArrayFeatureExtractor (x, columns)
        joined = ml.FeatureVectorizer <inputdimensions = [3, 6]> (x, l1)
        filled = ml.Imputer <imputed_value_floats = {numbers(4)}, replaced_value_float = 1.0> (binary)
        whole = ml.Imputer <imputed_value_int64s = [9], replaced_value_int64 = 3> (k)
        hot = ml.OneHotEncoder <cats_int64s = [3, -1, 8]> (k)
        dense = ml.LabelEncoder <keys_int64s = [1, 2, 3, 5, 8], values_floats = {numbers(5)}> (k)
        sparse = ml.LabelEncoder <keys_int64s = [-900, 2, 3, 5, 800], values_int64s = [1, 2, 3, 4, 5]> (k)
    """
    outputs = ["scaled", "l1", "l2", "binary", "picked", "joined", "filled", "hot", "dense"]
    typed = ", ".join([f"float[] {name}" for name in outputs] + ["int64[] whole, int64[] sparse"])
    graph = model("float[n, 4] x, int64[n, 2] k", typed, body, columns=[3, 0, 3])
    yield "features", graph, [own | {"k": RANDOM.integers(-2, 10, (own["n"], 2))} for own in ROWS]

    body = """
        code = ml.CategoryMapper <cats_strings = ["a", "b"], cats_int64s = [7, 4], default_int64 = 0> (s)
        back = ml.CategoryMapper <cats_strings = ["x", "y"], cats_int64s = [7, 4]> (code)
        turned = Transpose (s)
        other = ml.LabelEncoder <keys_strings = ["b", ""], values_strings = ["c", "a"]> (turned)
        hot = ml.OneHotEncoder <cats_strings = ["a", "c", "_Unused"]> (other)
    """
    typed = "int64[] code, string[] back, string[] other, float[] hot"
    yield "texts", model("string[n, 2] s", typed, body), [{"s": [["a", "b"], ["", "né"]]}]
    body = 'y = ml.LabelEncoder <classes_strings = ["b", "a"]> (s)'
    graph = model("string[n] s", "int64[] y", body)
    next(it for it in graph.opset_import if it.domain == "ai.onnx.ml").version = 1
    yield "first_labels", graph, [{"s": ["a", "c", "b"]}]


def linear_models() -> Iterator[Case]:
    for transform in "NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO":
        shared = f"""coefficients = {numbers(12)}, intercepts = {numbers(3)},
            post_transform = "{transform}" """
        body = f"label, y = ml.LinearClassifier <{shared}, classlabels_ints = [5, 1, 3]> (x)"
        yield "linear_classes", model("float[n, 4] x", CLASSIFIED, body), ROWS
        body = f"y = ml.LinearRegressor <{shared}, targets = 3> (x)"
        yield "linear", model("float[n, 4] x", "float[] y", body), ROWS
    body = """y = ml.LinearRegressor <coefficients = [1.0], intercepts = [0.0],
        post_transform = "PROBIT"> (x)"""
    yield "probit", model("float[n, 1] x", "float[] y", body), [{"x": [[0.01], [0.3], [0.9]]}]


def machines() -> Iterator[Case]:
    for kernel in "LINEAR", "POLY", "RBF", "SIGMOID":
        shared = f"""kernel_type = "{kernel}", kernel_params = [0.4, 0.5, 3.0],
            support_vectors = {numbers(36)}"""
        own = f"n_supports = 9, coefficients = {numbers(9)}, rho = [0.1]"
        body = f"y = ml.SVMRegressor <{shared}, {own}, one_class = {int(kernel == 'POLY')}> (x)"
        yield "svm", model("float[n, 4] x", "float[] y", body), ROWS
        for sizes in [4, 5], [2, 3, 1, 3]:
            pairs = len(sizes) * (len(sizes) - 1) // 2
            own = f"""vectors_per_class = {sizes}, coefficients = {numbers(9 * (len(sizes) - 1))},
                rho = {numbers(pairs)}, classlabels_ints = {[7, 3, 9, 1][: len(sizes)]}"""
            if kernel in ("POLY", "RBF"):
                own += f", prob_a = {numbers(pairs)}, prob_b = {numbers(pairs)}"
            body = f"label, y = ml.SVMClassifier <{shared}, {own}> (x)"
            yield "svm_classes", model("float[n, 4] x", CLASSIFIED, body), ROWS
    own = f"coefficients = {numbers(4)}, rho = [0.1], kernel_params = [0.0, 0.0, 0.0]"
    body = f"y = ml.SVMRegressor <{own}> (x)"
    yield "svm_without_vectors", model("float[n, 4] x", "float[] y", body), ROWS


def trees() -> Iterator[Case]:
    """Twelve trees of depth 3, whose leaves each vote for one of three targets."""
    ids = np.tile(np.arange(15), 12)
    tree, leaves = np.arange(180) // 15, ids >= 7
    modes = np.where(leaves, "LEAF", RANDOM.choice(["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GT"], 180))
    nodes = f"""nodes_treeids = {tree.tolist()}, nodes_nodeids = {ids.tolist()},
        nodes_featureids = {RANDOM.integers(0, 4, 180).tolist()}, nodes_values = {numbers(180)},
        nodes_modes = {str(modes.tolist()).replace("'", '"')}, base_values = {numbers(3)},
        nodes_truenodeids = {np.where(leaves, 0, 2 * ids + 1).tolist()},
        nodes_falsenodeids = {np.where(leaves, 0, 2 * ids + 2).tolist()}"""
    votes = f"""@_treeids = {tree[leaves].tolist()}, @_nodeids = {ids[leaves].tolist()},
        @_ids = {(tree[leaves] % 3).tolist()}, @_weights = {numbers(96)}"""
    for aggregate in "SUM", "AVERAGE", "MIN", "MAX":
        own = f'{votes.replace("@", "target")}, n_targets = 3, aggregate_function = "{aggregate}"'
        body = f"y = ml.TreeEnsembleRegressor <{nodes}, {own}> (x)"
        yield "trees", model("float[n, 4] x", "float[] y", body), ROWS
    own = f'{votes.replace("@", "class")}, classlabels_strings = ["x", "y", "z"]'
    body = f'label, y = ml.TreeEnsembleClassifier <{nodes}, {own}, post_transform = "SOFTMAX"> (x)'
    for dtype in "float", "double":
        yield "tree_classes", model(f"{dtype}[n, 4] x", "string[] label, float[] y", body), ROWS
