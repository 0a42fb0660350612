"""Speed-ups as an SVG bar chart. The axis is logarithmic, so a loss is as long as an equal gain."""

import math
from html import escape

COLOURS = ["#d9822b", "#2b6cb0"]
LABELS, PLOT, BAR, TOP = 170, 460, 11, 50


def draw(speed_ups: dict[str, list[float]], series: list[str]) -> str:
    logs = [math.log2(ratio) for ratios in speed_ups.values() for ratio in ratios]
    low, high = min(-1, math.floor(min(logs))), max(1, math.ceil(max(logs)))
    row = BAR * len(series) + 7
    width, height = LABELS + PLOT + 50, TOP + row * len(speed_ups) + 25

    def place(ratio: float) -> float:
        return round(LABELS + PLOT * (math.log2(ratio) - low) / (high - low), 1)

    def text(x: float, y: float, words: str, anchor: str = "start", fill: str = "#222") -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{fill}">{escape(words)}</text>'

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"',
        'font-family="sans-serif" font-size="11"><rect width="100%" height="100%" fill="white"/>',
        text(LABELS, 18, "Speed-up over the faster of ONNX Runtime and OpenVINO"),
        *(text(LABELS + 90 * k, 36, f"■ {name}", fill=COLOURS[k]) for k, name in enumerate(series)),
    ]
    for power in range(low, high + 1):
        x, stroke = place(2.0**power), "#ddd" if power else "#222"
        parts.append(f'<path d="M{x} {TOP - 5}V{height - 22}" stroke="{stroke}"/>')
        parts.append(text(x, height - 8, f"{2.0**power:g}x", "middle"))
    for number, (name, ratios) in enumerate(speed_ups.items()):
        parts.append(text(LABELS - 8, TOP + row * number + BAR + 4, name, "end"))
        for k, ratio in enumerate(ratios):
            (left, right), y = sorted([place(1), place(ratio)]), TOP + row * number + BAR * k
            parts.append(f'<path d="M{left} {y}H{right}v{BAR - 1}H{left}z" fill="{COLOURS[k]}"/>')
            parts.append(text(right + 4, y + BAR - 2, f"{ratio:.2f}"))
    return "\n".join([*parts, "</svg>\n"])
