"""The size of a contribution, and the cost of encode, reduce and outer step at real shapes.

The baseline for time is one in-place pass over a float32 vector as long as the model. Each case
runs in a process of its own, whose peak memory is then the case's. The largest needs 14 GB.
"""

import json
import multiprocessing
import resource
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from benchmarks import report
from protocol.training.model.causal_lm import parse_config, shapes
from protocol.update.config import PRESETS, UpdateConfig
from protocol.update.feedback import ErrorFeedback
from protocol.update.layout import Layout
from protocol.update.rule import UpdateRule, WeightedPayload

SAMPLE = Path(__file__).parents[1] / "tests" / "samples" / "llama-1b.config.json"
SMALLER = {
    "25M": {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 10},
    "110M": {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 9},
    "370M": {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 27},
}
CODECS = ("dense", "sparse")
MEMBERS = 4
PHASES = ("encode", "reduce", "step")
PROTOCOL_BYTES = 1024
PROTOCOL_BYTES_A_PART = 190
"""An allowance for the part's header and its line in the manifest."""


@dataclass(frozen=True)
class Case:
    model: str
    update: UpdateConfig
    repeats: int


def model_layout(name: str) -> Layout:
    config = json.loads(SAMPLE.read_text())
    if name in SMALLER:
        config |= SMALLER[name] | {"num_attention_heads": 16, "num_key_value_heads": 4}
        config["head_dim"] = config["hidden_size"] // 16
    return Layout(shapes(parse_config(config)))


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.process_time()
        yield
        self.seconds[phase] += time.process_time() - start


def measure(case: Case, layout: Layout) -> dict[str, Any]:
    torch.set_num_threads(1)
    rule = UpdateRule(case.update, layout)
    feedback = ErrorFeedback(rule)
    local = torch.zeros(layout.size)
    noise = torch.randn(2 * layout.length(0) + 2**16, generator=torch.Generator().manual_seed(0))
    state_bytes = psutil.Process().memory_info().rss
    rounds = [_round(feedback, local, noise / 100, number) for number in range(case.repeats)]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak_bytes = peak if sys.platform == "darwin" else peak * 1024
    return {"rounds": rounds, "extra_bytes": peak_bytes - state_bytes}


def _round(feedback: ErrorFeedback, local: Tensor, noise: Tensor, number: int) -> dict[str, float]:
    rule, layout, timed = feedback.rule, feedback.rule.layout, Stopwatch()
    for index in range(layout.parts):
        local[layout.span(index)] += noise[index + 4097 * number :][: layout.length(index)]
    with timed("pass"):
        local.mul_(1.0001)
    with timed("encode"):
        payloads = feedback.contribute(local)
    caps = [0.03] * len(layout.names)
    others: dict[int, list[bytes]] = {}
    for index, payload in enumerate(payloads):
        size = layout.length(index)
        if size not in others:
            others[size] = [rule.encode(index, noise[999 * n :][:size]) for n in range(1, MEMBERS)]
        shares = [WeightedPayload(data, 3.0, 0.9) for data in (payload, *others[size])]
        piece = rule.first_piece(index, local[layout.span(index)])
        with timed("reduce"):
            result = rule.reduce(index, shares, caps)
        with timed("step"):
            rule.step(index, piece, result)
    overhead = PROTOCOL_BYTES + PROTOCOL_BYTES_A_PART * layout.parts
    return timed.seconds | {"bytes": sum(map(len, payloads)) + overhead}


def _measure_apart(case: Case) -> dict[str, Any]:
    layout = model_layout(case.model)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(measure, case, layout).result() | {"parameters": layout.size}


def _rows(case: Case, found: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    def samples(name: str) -> list[float]:
        return [round[name] for round in found["rounds"]]

    size = found["parameters"]
    names = {"parameters": f"{size / 1e6:.0f}M", "codec": case.update.codec}
    sent = {
        "MB": report.Spread.of(samples("bytes")).median / 1e6,
        "times smaller than fp32": report.ratio([4 * size] * case.repeats, samples("bytes")),
    }
    cost: dict[str, Any] = {"encode, s": report.Spread.of(samples("encode"))}
    for phase in PHASES:
        cost[f"{phase}, ns a value"] = report.Spread.of(samples(phase)).median / size * 1e9
        cost[f"{phase}, passes"] = report.ratio(samples(phase), samples("pass"))
    return names | sent, names | cost | {"extra MB": found["extra_bytes"] / 1e6}


def main() -> None:
    flags = report.parser(__doc__)
    flags.add_argument("--models", nargs="+", choices=[*SMALLER, "1.1B"])
    flags.add_argument("--codecs", nargs="+", choices=CODECS, default=CODECS)
    args = flags.parse_args()
    cache = report.Cache("codecs", args.fresh)
    cases = [
        Case(model, PRESETS[codec], repeats=3)
        for codec in args.codecs
        for model in args.models or (["25M"] if args.quick else ["110M", "1.1B"])
    ]
    rows = [_rows(case, cache.get(case, partial(_measure_apart, case))) for case in cases]
    sent, cost = zip(*rows, strict=True)
    tables = {"A contribution": sent, f"CPU time of one thread; a roster of {MEMBERS}": cost}
    report.publish("codecs", tables, args)


if __name__ == "__main__":
    main()
