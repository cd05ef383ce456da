"""The size of a contribution, and the CPU time of all that a member computes in an outer step.

It encodes the whole model, checks and reduces its part of each fragment, decodes all results, steps
and makes the public weights. Only one fragment is in memory; at 1.1B that needs 6 GB.
"""

import json
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks import report
from protocol.training.model.causal_lm import parse_config, shapes
from protocol.update.config import UpdateConfig
from protocol.update.layout import Layout
from protocol.update.rule import Sent, UpdateRule
from protocol.update.sizes import BITS

SAMPLE = Path(__file__).parents[1] / "tests" / "samples" / "llama-1b.config.json"
SMALLER = {
    "25M": {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 10},
    "110M": {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 9},
    "370M": {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 27},
}
MEMBERS, REPEATS = 4, 3


def model_layout(name: str) -> Layout:
    config = json.loads(SAMPLE.read_text())
    if name in SMALLER:
        config |= SMALLER[name] | {"num_attention_heads": 16, "num_key_value_heads": 4}
        config["head_dim"] = config["hidden_size"] // 16
    return Layout(shapes(parse_config(config)), fragments=UpdateConfig().fragments)


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.process_time()
        yield
        self.seconds[phase] += time.process_time() - start


def outer_step(rule: UpdateRule, noise: Tensor) -> dict[str, float]:
    """Seconds by phase. Our own payloads stand in for the other members' and for the results."""
    timed, layout = Stopwatch(), rule.layout
    for fragment in layout.fragments:
        values, weights, momentum = noise[:, : fragment.size]
        parts = layout.cut(fragment, [1] * MEMBERS)
        for part in parts:
            inside = part.within(fragment).slice
            with timed("encode"):
                payload = rule.encode(part, values[inside])
            if part == parts[0]:
                with timed("reduce"):
                    for _ in range(MEMBERS):
                        rule.check(part, payload)
                    rule.reduce(part, [Sent(payload, 1)] * MEMBERS, max_rms=10)
            with timed("decode"):
                result = rule.decode_result(part, payload)
            with timed("step"):
                rule.step(part, weights[inside], momentum[inside], result)
        with timed("step"):
            rule.public(weights, momentum)
    return timed.seconds


def measure(rule: UpdateRule) -> list[dict[str, float]]:
    size = max(fragment.size for fragment in rule.layout.fragments)
    noise = torch.randn(3, size, generator=torch.Generator().manual_seed(0))
    return [outer_step(rule, noise) for _ in range(REPEATS)]


def _row(rule: UpdateRule, found: list[dict[str, float]]) -> dict[str, Any]:
    size, sent = rule.layout.size, rule.payload_length(rule.layout.whole)
    row: dict[str, Any] = {"parameters": f"{size / 1e6:.0f}M", "bits": rule.config.bits}
    row |= {"MB": sent / 1e6, "times smaller than fp32": 4 * size / sent}
    for phase in found[0]:
        row[f"{phase}, ns"] = report.Spread.of([each[phase] for each in found]).median / size * 1e9
    return row | {"all, s": report.Spread.of([sum(each.values()) for each in found])}


def main() -> None:
    flags = report.parser(__doc__)
    flags.add_argument("--models", nargs="+", choices=[*SMALLER, "1.1B"])
    flags.add_argument("--bits", nargs="+", type=int, choices=BITS, default=[1, 2])
    args = flags.parse_args()
    torch.set_num_threads(1)
    cache, rows = report.Cache("codecs", args.fresh), []
    for model in args.models or (["25M"] if args.quick else ["25M", "1.1B"]):
        for bits in args.bits:
            rule = UpdateRule(UpdateConfig(bits, bits), model_layout(model))
            rows.append(_row(rule, cache.get([model, rule.config], partial(measure, rule))))
    report.publish("codecs", {f"One thread, for each parameter; a roster of {MEMBERS}": rows}, args)


if __name__ == "__main__":
    main()
