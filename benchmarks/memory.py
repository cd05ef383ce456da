"""The planner's memory, held to a trace of the card's and a measurement of the host's."""

import sys
from functools import partial
from typing import Any, NamedTuple

from benchmarks import memory_host, report
from benchmarks.memory_card import traced_bytes
from protocol.training.config import InnerConfig, LocalConfig
from protocol.training.memory import CONTEXT_BYTES, estimate
from protocol.training.model.causal_lm import parse_config, size_of

TOLERANCE = 0.1
LENGTH = 2048
_GIB = 2**30


def llama(vocab: int, width: int, inner: int, layers: int, heads: int, keys: int) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "vocab_size": vocab,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": keys,
    }


MODELS = {
    "25M": llama(8192, 512, 1408, 5, 8, 8),
    "50M": llama(8192, 512, 1408, 13, 8, 8),
    "100M": llama(8192, 768, 2048, 12, 12, 12),
    "gpt-neo-125m": {
        "model_type": "gpt_neo",
        "hidden_size": 768,
        "num_heads": 12,
        "num_layers": 12,
        "attention_types": [[["global", "local"], 6]],
    },
    "llama-1b": llama(32_000, 2048, 5632, 22, 32, 4),
    "8B": llama(128_256, 4096, 14_336, 32, 32, 8),
    "70B": llama(128_256, 8192, 28_672, 80, 64, 8),
}
HOSTS = {"25M": 10, "50M": 12, "100M": 16}
"""Each with the seconds of its rounds."""


class Case(NamedTuple):
    model: str
    checkpointing: bool
    gpus: int = 1
    optimizer: str = "kron"


CARDS = (
    Case("llama-1b", True),
    Case("llama-1b", False),
    Case("llama-1b", False, optimizer="muon"),
    Case("8B", True),
    Case("8B", False, 8),
    Case("70B", True, 8),
    Case("gpt-neo-125m", False),
)


def card_row(case: Case, cache: report.Cache) -> dict[str, Any]:
    """No trace shows the CUDA context, so it is added to the trace as the planner assumes it."""
    model = MODELS[case.model]
    inner = InnerConfig(case.optimizer, sequence_length=LENGTH)  # type: ignore[arg-type]
    local = LocalConfig(activation_checkpointing=case.checkpointing)
    traced = cache.get(case, partial(traced_bytes, model, inner, local, case.gpus))
    planned = estimate(size_of(parse_config(model)), inner, local, gpus=case.gpus).device
    figures = {"traced, GiB": traced / _GIB, "planned, GiB": planned / _GIB}
    return case._asdict() | figures | {"ratio": planned / (traced + CONTEXT_BYTES)}


def host_rows(name: str, cache: report.Cache) -> list[dict[str, Any]]:
    found = cache.get(name, partial(memory_host.measure, MODELS[name], HOSTS[name]))
    return [
        {"model": name, "role": role, "outer steps a round": each["outer steps"]}
        | {key: each[key] / each["parameters"] for key in ("peak", "planned")}
        | {"ratio": each["planned"] / each["peak"]}
        for role, each in found.items()
    ]


def main() -> None:
    flags = report.parser(__doc__)
    flags.add_argument("--only", choices=("card", "host"))
    args = flags.parse_args()
    cache, most, tables = report.Cache("memory", args.fresh), 1 if args.quick else None, {}
    if args.only != "card":
        rows = [row for name in list(HOSTS)[:most] for row in host_rows(name, cache)]
        tables["The host, in bytes a parameter"] = rows
    if args.only != "host":
        tables["Each card"] = [card_row(case, cache) for case in CARDS[:most]]
    report.publish("memory", tables, args)
    if any(abs(row["ratio"] - 1) > TOLERANCE for rows in tables.values() for row in rows):
        sys.exit(f"The planner is off by more than {TOLERANCE:.0%}; mend its arithmetic.")


if __name__ == "__main__":
    main()
