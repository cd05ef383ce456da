"""A transformers training log, `trainer_state.json`: what it comes to, and its loss curve."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from protocol.base.errors import OperatorError

Curve = list[tuple[float, float]]
"""Steps and values."""


def recognises(document: Mapping[str, Any]) -> bool:
    return "log_history" in document


@dataclass(frozen=True)
class TrainingLog:
    curves: Mapping[str, Curve]
    """Every logged quantity, in order of steps."""
    max_steps: int | None

    @classmethod
    def read(cls, document: Mapping[str, Any], source: str) -> "TrainingLog":
        entries, curves = document["log_history"], defaultdict[str, Curve](list)
        if not isinstance(entries, list):
            raise OperatorError(f"{source}: log_history should be a list; give the file as saved")
        for index, entry in enumerate(entries):
            step = _number(entry.get("step")) if isinstance(entry, dict) else None
            if step is None or not 0 <= step < 2**63:
                raise OperatorError(f"{source}: log_history.{index} has no step; add or remove it")
            for key, value in entry.items():
                if (number := _number(value)) is not None:
                    curves[key].append((step, number))
                elif value is not None and key in ("loss", "eval_loss"):
                    raise OperatorError(
                        f"{source}: log_history.{index}.{key} is {str(value)[:40]!r}, "
                        "but should be a number"
                    )
        planned = _number(document.get("max_steps"))
        return cls(
            {key: sorted(curve, key=lambda point: point[0]) for key, curve in curves.items()},
            int(planned) if planned and 0 < planned < math.inf else None,
        )

    def finite(self, key: str) -> Curve:
        return [point for point in self.curves.get(key, []) if math.isfinite(point[1])]

    def never_finite(self) -> list[str]:
        return sorted(key for key in self.curves if not self.finite(key))

    def summary(self) -> dict[str, Any]:
        quantities = {}
        for key in sorted(self.curves.keys() - {"step"}):
            if values := [value for _, value in self.finite(key)]:
                quantities[key] = {
                    "first": values[0],
                    "last": values[-1],
                    "min": min(values),
                    "max": max(values),
                    "not_finite": len(self.curves[key]) - len(values),
                }
        steps = int(max((step for step, _ in self.curves.get("step", [])), default=0))
        return {"steps": steps, "max_steps": self.max_steps, "quantities": quantities}

    def chart(self, width: int = 64, height: int = 16) -> list[str]:
        """Lines of plain ASCII, with the mean loss of each column. Empty without a loss."""
        marks = {"*": self.finite("loss"), "o": self.finite("eval_loss")}
        steps = [step for curve in marks.values() for step, _ in curve]
        if not steps:
            return []
        first, last = min(steps), max(steps)
        cells: dict[tuple[str, int], list[float]] = defaultdict(list)
        for mark, curve in marks.items():
            for step, loss in curve:
                cells[mark, _scaled(step, first, last, width)].append(loss)
        means = {cell: fmean(losses) for cell, losses in cells.items()}
        low, high = min(means.values()), max(means.values())
        rows = [[" "] * width for _ in range(height)]
        for (mark, column), loss in means.items():
            rows[_scaled(loss, low, high, height)][column] = mark
        lines = [
            f"{low + (high - low) * n / (height - 1):9.3f} |{''.join(row).rstrip()}"
            for n, row in enumerate(rows)
        ]
        legend = "step (* loss, o eval_loss)".center(width - 20)
        return [
            *lines[::-1],
            f"{'':9} +{'-' * width}",
            f"{'':11}{first:<10.0f}{legend}{last:10.0f}",
        ]


def _scaled(value: float, low: float, high: float, cells: int) -> int:
    return round((value - low) / (high - low) * (cells - 1)) if high > low else 0


def _number(value: object) -> float | None:
    """Some loggers write numbers as text."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        number = float(value)
    except (ValueError, OverflowError):
        return None
    return math.inf if abs(number) > 1e100 else number
