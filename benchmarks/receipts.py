"""Receipts: on a pretrained model, on a full roster of which half skims, and what they cost."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import partial
from itertools import product
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from benchmarks.incentives import HONEST, RULES
from benchmarks.incentives_figures import Outcome
from benchmarks.incentives_swarm import Setup, Swarm, run
from benchmarks.lab import CPU, Lab
from benchmarks.report import Cache, parser, publish, ratio
from node.owner.recipes.presets import PRESETS as RECIPES
from protocol.spec import SPARSE_AUDIT_ROWS, IncentiveSpec
from protocol.training import receipts
from protocol.training.config import InnerConfig, LocalConfig
from protocol.training.data.batch import Batch
from protocol.training.model.causal_lm import fresh_weights, parameters, parse_config
from protocol.training.steps import take_gradients
from protocol.training.trainer import Trainer
from protocol.update.config import PRESETS, TUNED
from validator.auditing.receipt_sample import SECOND_LOOK

NAME = "receipts"
PRETRAINED = "openai-community/gpt2"
"""124M parameters, and dropout."""
SEATS = 64
SEED = 40
"""Lower ones helped to set the thresholds."""
LLAMA_PARAMETERS, ROW_TOKENS, ROWS_A_ROUND = 1_100_048_384, 2048, 7500
"""An H100 at 51,000 tokens a second, for 25 blocks."""
BATCH = 32
"""Rows in a step, as `node plan` chooses for 64 miners and 100B tokens."""

Row = dict[str, Any]


class HalfPrecisionTrainer(Trainer):
    def _try_passes(self, some: Tensor, page: Tensor) -> Tensor | None:
        with torch.autocast("cpu", torch.bfloat16):
            return super()._try_passes(some, page)


class PretrainedLab(Lab):
    """Its miners compute in bfloat16, and its validator in float32."""

    def trainer(self, local: LocalConfig = CPU) -> Trainer:
        trainer = HalfPrecisionTrainer(self.model, self.inner, local)
        trainer.write_weights(self.first_weights)
        return trainer


def pretrained(name: str, rounds: int, cache: Cache) -> Iterator[Row]:
    """Two swarms of two, since a miner takes twenty times the model's memory."""
    inner = InnerConfig(optimizer="adamw", learning_rate=1e-4, batch_size=4)
    honest = Setup(
        ("honest",) * 2,
        inner,
        TUNED["dense"],
        SEED,
        rounds,
        8,
        incentives={"audits": 1, "audit_rows": 8, "check_rows": 0},
    )

    def play(setup: Setup) -> list[dict[str, Any]]:
        swarm = Swarm(setup, PretrainedLab(inner, setup.seed, name))
        return [swarm.play(round) for round in range(1, setup.rounds + 1)]

    cheating = (
        replace(honest, kinds=("honest", kind), rounds=1) for kind in ("shallow", "skimmer")
    )
    for setup in (honest, *cheating):
        outcome = Outcome(setup, cache.get([name, asdict(setup)], partial(play, setup)), math.nan)
        kind = setup.kinds[-1]
        checks = outcome.receipts(kind)
        yield {
            "kind": kind,
            "cosine": f"{fmean(each['cosine'] for each in checks):.2f}",
            "trace": f"{fmean(each['trace'] for each in checks):.3f}",
            "false rows": f"{sum(e['false'] for e in checks)} of {sum(e['rows'] for e in checks)}",
            "outcomes": ", ".join(sorted({each["outcome"] for each in checks})),
            "pay lost": f"{fmean(outcome.lost(kind)):.2%}" if kind == "honest" else None,
        }


def crowd(seats: int, cache: Cache) -> Iterator[Row]:
    """Half of the roster skims alike. They join in round 1, or in round 11."""
    kinds = (*HONEST, *["honest"] * (seats // 2 - len(HONEST)), *["skimmer"] * (seats // 2))
    for rules, joins in product(RULES["tuned"], (1, 11)):
        config = {"audits": 1, "audit_rows": 2}
        setup = Setup(kinds, *rules, SEED + joins, joins + 1, 16, joins=joins, incentives=config)
        outcome = Outcome(setup, **cache.get(asdict(setup), partial(run, setup)))
        caught = {e["hotkey"] for e in outcome.receipts("skimmer") if e["outcome"] == "false"}
        honest = outcome.receipts(*HONEST)
        blamed = sum(each["outcome"] == "false" for each in honest)
        yield {
            "codec": outcome.codec,
            "join in round": joins,
            "skimmers caught in 2 rounds": f"{len(caught)} of {seats // 2}",
            "honest checks false": f"{blamed} of {len(honest)}",
            "honest pay lost": f"{fmean(1 - each['paid'] for each in honest):.2%}",
        }


def step_cost(samples: int) -> Row:
    """The time of a step's receipts over that of its passes, from one layer of `llama-1b`."""
    model = RECIPES["llama-1b"]().model
    layers, width = model["num_hidden_layers"], model["hidden_size"]
    config = parse_config(model | {"num_hidden_layers": 1, "vocab_size": 256})
    trainer, row = Trainer(config, InnerConfig(), CPU), torch.randint(256, (1, ROW_TOKENS + 1))
    trainer.write_weights(fresh_weights(config, 0))
    gradient, receipt, passes = torch.randn(1, ROW_TOKENS, width), [], []
    for _ in range(samples + 1):
        passes.append(BATCH * layers * _seconds(lambda: trainer.network(Batch.of(row)).backward()))
        gradients = take_gradients(parameters(trainer.network.model))
        receipt.append(
            BATCH * _seconds(lambda: receipts.sketch(gradient, "salt"))
            + layers * _seconds(partial(trainer.sketcher.sketch, gradients))
        )
    return {"cost": "a miner's time", "share": f"{ratio(receipt[1:], passes[1:]):.2%}"}


def _seconds(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def arithmetic() -> Iterator[Row]:
    """In forward passes over a row, of which a training step takes 3, as does a row's check."""
    page_bytes = InnerConfig(batch_size=BATCH).receipts_bytes
    for name, update in (("planned", TUNED["sparse"]), ("k = 64", PRESETS["sparse"])):
        share = ROWS_A_ROUND / BATCH * page_bytes / update.contribution_bytes(LLAMA_PARAMETERS)
        yield {"cost": f"bytes, of a sparse contribution ({name})", "share": f"{share:.1%}"}
    config = IncentiveSpec(audit_rows=SPARSE_AUDIT_ROWS)
    others = 5 * config.audits * config.audit_rows + config.audit_rows + 2 * config.check_rows
    for name, looks in (("nobody", 1), ("everybody", SECOND_LOOK)):
        passes = others + 3 * SEATS * looks * config.receipt_rows
        share = passes / (3 * SEATS * ROWS_A_ROUND)
        yield {
            "cost": f"a validator's checks, of the swarm's compute, with {name} in doubt",
            "share": f"{share:.1%}",
        }


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--model", default=PRETRAINED, help="a pretrained model on the Hub")
    args = flags.parse_args()
    torch.set_num_threads(1)
    cache = Cache(NAME, args.fresh)
    tables = {
        "Cost at llama-1b, 64 seats and 25 blocks": [
            step_cost(1 if args.quick else 3),
            *arithmetic(),
        ],
        "Half of a roster skims": list(crowd(12 if args.quick else SEATS, cache)),
    }
    if not args.quick:
        tables[args.model] = list(pretrained(args.model, 3, cache))
    publish(NAME, tables, args)


if __name__ == "__main__":
    main()
