"""Small models, in ONNX's text format."""

import numpy as np
import onnx.parser


def model(graph: str, header: str = "") -> bytes:
    text = f'<ir_version: 9, opset_import: ["": 18, "ai.onnx.ml": 3] {header}> {graph}'
    return onnx.parser.parse_model(text).SerializeToString()


LAYER = model(
    """layer (float[rows, 2] x) => (float[rows, 2] y, float[rows] total)
    <float[2, 2] weight = {1, 2, 3, -4}, int64[1] last = {1}>
    {
        product = MatMul(x, weight)
        y = Relu(product)
        total = ReduceSum<keepdims = 0>(y, last)
    }""",
    ', producer_name: "potter", model_version: 3, metadata_props: ["clay": "grès"]',
)
X = np.array([[1, 1], [2, 0], [0, 1]], np.float32)
Y = [[4, 0], [2, 4], [3, 0]]
TOTAL = [4, 6, 3]

# It goes round `count` times, which can be for ever.
LOOP = model("""loop (int64 count, float x) => (float y) <bool yes = {1}>
{
    y = Loop(count, yes, x) <body = step (int64 i, bool go, float a) => (bool on, float b) {
        on = Identity(go)
        b = Cos(a)
    }>
}""")
FOR_EVER = 2**62

LOOKUP = model(
    "g (int64[n] k) => (float[n] y) <float[3] table = {5, 6, 7}> { y = Gather(table, k) }"
)
SCALED = model(
    "g (float[n] x, float scale) => (float[n] y) <float scale = {2}> { y = Mul(x, scale) }"
)
SUM_ALONG = model(
    "g (float[2, 3] x, int64[1] axes) => (float[n] y) { y = ReduceSum<keepdims = 0>(x, axes) }"
)
CLASSIFIER = model("""g (string[n] clay) => (string[n] label, seq(map(string, float)) scores)
<int64[1] last = {1}, float[1, 2] weight = {1, -1}>
{
    heat = ai.onnx.ml.LabelEncoder<keys_strings = ["grès", "bone"],
        values_floats = [2.0, -3.0], default_float = 0.5>(clay)
    column = Unsqueeze(heat, last)
    both = MatMul(column, weight)
    best = ArgMax<axis = 1, keepdims = 0>(both)
    label = ai.onnx.ml.LabelEncoder<keys_int64s = [0, 1], values_strings = ["fired", "raw"]>(best)
    scores = ai.onnx.ml.ZipMap<classlabels_strings = ["fired", "raw"]>(both)
}""")
