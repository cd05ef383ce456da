"""Loss against bytes, as a small SVG that needs no plotting library."""

import math
from collections.abc import Mapping
from html import escape

from benchmarks.report import Spread

WIDTH, HEIGHT = 680, 380
LEFT, RIGHT, TOP, BOTTOM = 60, 660, 20, 330


def loss_against_bytes(
    points: Mapping[str, tuple[float, Spread]], levels: Mapping[str, float]
) -> str:
    """`points` are each codec's kilobytes and loss; `levels` are the baselines' losses."""
    losses = [*levels.values(), *(v for _, loss in points.values() for v in (loss.low, loss.high))]
    lowest, highest = math.floor(min(losses) * 10), math.floor(max(losses) * 10) + 1
    powers = [math.log2(size) for size, _ in points.values()]
    first, last = math.floor(min(powers)), math.ceil(max(powers)) + 1

    def x(power: float) -> int:
        return round(LEFT + (RIGHT - LEFT) * (power - first) / (last - first))

    def y(loss: float) -> int:
        return round(BOTTOM - (BOTTOM - TOP) * (loss * 10 - lowest) / (highest - lowest))

    marks = [
        f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>',
        f'<path d="M{LEFT} {TOP}V{BOTTOM}H{RIGHT}" fill="none" stroke="black"/>',
        _text((LEFT + RIGHT) // 2, HEIGHT - 10, "kB in a contribution", "middle"),
        f'<g transform="rotate(-90)">{_text(-175, 16, "held-out loss, nats a byte", "middle")}</g>',
        *(_text(x(p), BOTTOM + 18, f"{2.0**p:g}", "middle") for p in range(first, last + 1)),
        *(_text(LEFT - 6, y(t / 10) + 4, f"{t / 10}", "end") for t in range(lowest, highest + 1)),
    ]
    for name, level in levels.items():
        marks += [
            f'<path d="M{LEFT} {y(level)}H{RIGHT}" stroke="gray" stroke-dasharray="4"/>',
            _text(RIGHT, y(level) - 5, name, "end"),
        ]
    for power, (name, (_, loss)) in zip(powers, points.items(), strict=True):
        marks += [
            f'<path d="M{x(power)} {y(loss.low)}V{y(loss.high)}" stroke="#0b62a4"/>',
            f'<circle cx="{x(power)}" cy="{y(loss.median)}" r="4" fill="#0b62a4"/>',
            _text(x(power) + 8, y(loss.median) + 4, name, "start"),
        ]
    frame = f'viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH}" font-family="sans-serif"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *marks, "</svg>\n"])


def _text(x: int, y: int, words: str, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" font-size="12" text-anchor="{anchor}">{escape(words)}</text>'
