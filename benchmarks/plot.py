"""Efficiency against peers and against bytes, as a small SVG that needs no plotting library."""

import math
from collections.abc import Callable, Iterator, Sequence
from html import escape
from itertools import cycle
from typing import NamedTuple

PANEL, MARGIN, TOP, BOTTOM, LEGEND = 300, 60, 20, 300, 160
COLOURS = (
    *("#0b62a4", "#d95f02", "#1b9e77", "#000000", "#7570b3"),
    *("#66c2ff", "#e6ab02", "#888888", "#e7298a"),
)


class Point(NamedTuple):
    case: str
    peers: int
    megabytes: float
    percent: float


def efficiency(points: Sequence[Point]) -> str:
    """A line joins the rosters of one case."""
    colours = dict(zip(dict.fromkeys(point.case for point in points), cycle(COLOURS)))
    second, width = 2 * MARGIN + PANEL, 2 * (MARGIN + PANEL) + LEGEND
    marks = [
        f'<rect width="{width}" height="{BOTTOM + 50}" fill="white"/>',
        f'<g transform="rotate(-90)">{_text(-160, 16, "efficiency, %", "middle")}</g>',
        *_panel(points, colours, MARGIN, "peers", lambda point: point.peers, (8, 16, 32, 64)),
        *_panel(points, colours, second, "a peer's MB in all", _megabytes, (0.1, 1, 10, 100, 300)),
    ]
    for place, (case, colour) in enumerate(colours.items()):
        x, y = width - LEGEND + 20, TOP + 20 * place
        marks += [_dot(x, y, colour), _text(x + 10, y + 4, case, "start")]
    frame = f'viewBox="0 0 {width} {BOTTOM + 50}" width="{width}" font-family="sans-serif"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *marks, "</svg>\n"])


def _megabytes(point: Point) -> float:
    return point.megabytes


def _panel(
    points: Sequence[Point],
    colours: dict[str, str],
    left: int,
    title: str,
    value: Callable[[Point], float],
    ticks: Sequence[float],
) -> Iterator[str]:
    def x(amount: float) -> int:
        along = math.log(amount / ticks[0]) / math.log(ticks[-1] / ticks[0])
        return round(left + 15 + (PANEL - 30) * along)

    def y(percent: float) -> int:
        return round(BOTTOM - (BOTTOM - TOP) * percent / 100)

    yield f'<path d="M{left} {TOP}V{BOTTOM}h{PANEL}" fill="none" stroke="black"/>'
    yield _text(left + PANEL // 2, BOTTOM + 40, title, "middle")
    yield from (_text(x(tick), BOTTOM + 18, f"{tick:g}", "middle") for tick in ticks)
    yield from (_text(left - 6, y(tick) + 4, str(tick), "end") for tick in range(0, 101, 20))
    for case, colour in colours.items():
        places = [(x(value(each)), y(each.percent)) for each in points if each.case == case]
        line = " ".join(f"{across},{down}" for across, down in places)
        yield f'<polyline points="{line}" fill="none" stroke="{colour}"/>'
        yield from (_dot(*place, colour) for place in places)


def _dot(x: int, y: int, colour: str) -> str:
    return f'<circle cx="{x}" cy="{y}" r="4" fill="{colour}"/>'


def _text(x: int, y: int, words: str, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" font-size="12" text-anchor="{anchor}">{escape(words)}</text>'
