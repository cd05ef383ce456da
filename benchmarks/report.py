"""What all benchmarks share: flags, ratios with their spread, the cache, and the report.

Only the standard library is imported, so that any benchmark can run with its own needs alone.
"""

import argparse
import hashlib
import json
import os
import platform
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

VERSION = 1
RESULTS = Path(__file__).parent / "results"


def parser(description: str | None) -> argparse.ArgumentParser:
    """The flags of every benchmark. Add your own before parsing."""
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument("--quick", action="store_true", help="a small run, to see that it works")
    flags.add_argument("--json", type=Path, metavar="FILE", help="write the figures here too")
    flags.add_argument("--fresh", action="store_true", help="measure again what is cached")
    return flags


@dataclass(frozen=True)
class Spread:
    """The median of some samples, and their range."""

    median: float
    low: float
    high: float
    samples: int

    @classmethod
    def of(cls, samples: Sequence[float]) -> Self:
        return cls(statistics.median(samples), min(samples), max(samples), len(samples))

    def __format__(self, spec: str) -> str:
        spec = spec or ".3g"
        return f"{self.median:{spec}} ({self.low:{spec}} to {self.high:{spec}})"

    def __str__(self) -> str:
        return format(self)


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Spread:
    """Samples are paired, so that what slows both of a pair cancels."""
    return Spread.of([a / b for a, b in zip(numerators, denominators, strict=True)])


def hardware() -> dict[str, Any]:
    return {
        "cpu": _cpu_name(),
        "cores": os.cpu_count(),
        "memory_gb": round(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 1e9),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "torch": version("torch"),
    }


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor())


class Cache:
    """Finished measurements, a file for each, so that a stopped benchmark resumes.

    A key holds the settings, not the code: after changing the product, pass `--fresh`.
    """

    def __init__(self, benchmark: str, fresh: bool = False, root: Path = RESULTS) -> None:
        self.folder = root / benchmark
        self.folder.mkdir(parents=True, exist_ok=True)
        if fresh:
            for path in self.folder.glob("*.json"):
                path.unlink()

    def get(self, key: Any, measure: Callable[[], Any]) -> Any:
        """The stored result for `key`, measured now if there is none. Both are JSON data."""
        path = self._path(key)
        if not path.exists():
            draft = path.with_suffix(f".{os.getpid()}.tmp")
            draft.write_text(json.dumps({"key": key, "result": measure()}, default=asdict))
            draft.replace(path)
        return json.loads(path.read_text())["result"]

    def __contains__(self, key: Any) -> bool:
        return self._path(key).exists()

    def _path(self, key: Any) -> Path:
        text = json.dumps([VERSION, key], sort_keys=True, default=asdict)
        return self.folder / f"{hashlib.sha256(text.encode()).hexdigest()[:20]}.json"


def table(rows: Sequence[Mapping[str, Any]]) -> str:
    """Rows with the same keys, as Markdown."""
    cells = [list(rows[0]), *([_cell(value) for value in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells)


def _cell(value: Any) -> str:
    if isinstance(value, float | Spread):
        return f"{value:.4g}"
    return "" if value is None else str(value)


def publish(
    benchmark: str, tables: Mapping[str, Sequence[Mapping[str, Any]]], args: argparse.Namespace
) -> None:
    """Print each titled table and the hardware, and write the same to `--json`."""
    machine = hardware()
    for title, rows in tables.items():
        print(f"\n{title}\n\n{table(rows)}")
    print("\n" + ", ".join(f"{name} {value}" for name, value in machine.items()))
    if args.json:
        report = {
            "version": VERSION,
            "benchmark": benchmark,
            "quick": args.quick,
            "hardware": machine,
            "tables": tables,
        }
        args.json.parent.mkdir(parents=True, exist_ok=True)
        args.json.write_text(json.dumps(report, indent=2, default=asdict) + "\n")
