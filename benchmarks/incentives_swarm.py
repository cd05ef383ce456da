"""One swarm in the simulation, whose validator then replays far more than it would have drawn.

The miners, the traces, the earnings and the replays are the product's. Only the draw is held back
during the run, so that nobody is barred and a cheater can be measured again and again.
"""

import asyncio
import json
import logging
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from huggingface_hub import snapshot_download
from torch import Tensor

from benchmarks import lab
from benchmarks.report import RESULTS
from node.devnet.misbehaving.cheating import Shirker, cheater_for
from node.devnet.misbehaving.cheats import CHEATS, Cheat, poison
from node.miner.loop import Miner
from protocol.messages import Audit
from protocol.training.data.pages import PageStream
from protocol.training.model.causal_lm import fresh_weights, parse_config
from protocol.training.model.model_files import save_model
from protocol.training.trainer import Trainer
from tests.simulation.world import LOCAL, SimTrainingThread, simulate
from validator.auditing import sums
from validator.auditing.auditor import Auditor
from validator.auditing.claims import Claim
from validator.auditing.replay import Case
from validator.auditing.replays import Drawn, Replays
from validator.auditing.sums import Sample
from validator.history.accounts import earnings

TOY = lab.MODEL | {"hidden_size": 32, "intermediate_size": 128, "num_key_value_heads": 4}
"""49,312 parameters."""
SUBTLE = {
    "skips 2% of steps": Cheat(effort=0.98),
    "skips 0.8% of tokens": Cheat(prefix=0.96, rows=1, step_cost=127 / 128),
    "skips 1.6% of tokens": Cheat(prefix=0.96, rows=2, step_cost=63 / 64),
    "skips 3% of tokens": Cheat(prefix=0.96, step_cost=31 / 32),
    "skips 6% of tokens": Cheat(prefix=0.93, step_cost=30 / 32),
    "adds 0.05": Cheat(forge=poison(0.05)),
    "adds 0.12": Cheat(forge=poison(0.12)),
    "adds 0.2": Cheat(forge=poison(0.2)),
}
"""Near the bar, for pages of four rows of 32 tokens."""
PARTS = 4
"""That one replay compares, as a validator of `llama-1b` does. Here every sync is sampled."""
MORE = 3
KINDS = CHEATS | SUBTLE
HONEST = ("bfloat16", "float32", "late", "slow", "stopped", "killed")
"""All but `float32` train in bfloat16, and the validator replays in float32. A swarm's first miner
is honest, since nobody fails before somebody has passed."""


@dataclass(frozen=True)
class Setup:
    name: str
    miners: tuple[str, ...]
    """Kinds of honest miner and of cheater. A `#` and a number tell two of one kind apart."""
    rounds: int
    draws: int | None
    """For each miner, and `MORE` times as many for a cheater that passes any. With none, a replay
    begins for every part that was sampled. With 0, the held-out loss is measured instead."""
    model: str = "toy"
    changes: dict[str, Any] = field(default_factory=dict)
    """To the toy's config."""
    lora: bool = False
    rate: float = 0.01
    rows: int = 4
    length: int = 32
    step_blocks: int = 1
    steps_per_sync: int = 1
    seed: int = 0


class _InBfloat16(Trainer):
    """As on a card: with its gradients and momentum in bfloat16 too, if the model bears it."""

    def __init__(self, *args: Any) -> None:
        with mock.patch("protocol.training.trainer.is_lean", return_value=True):
            super().__init__(*args)
        self._bears: bool | None = None

    def step(self, page: Tensor, rate_factor: float) -> None:
        with self._precision(page):
            super().step(page, rate_factor)

    def refresh_factors(self, rows: Tensor, fresh: bool = False) -> None:
        with self._precision(rows):
            super().refresh_factors(rows, fresh)

    def _precision(self, rows: Tensor) -> AbstractContextManager[None]:
        if self._bears is None:
            self._bears = not self.network.has_one_precision and self.bears_bfloat16(rows)
        return self.other_precision() if self._bears else nullcontext()


class _Slow(Shirker):
    """It has a tenth of the others' speed."""

    _turns = 0

    def step(self) -> bool:
        self._turns += 1
        return self._turns % 10 == 0 and super().step()


def _kind(name: str) -> str:
    return name.removesuffix("-sibling").partition("#")[0]


def _build(setup: Setup, name: str, process: Any, shards: Any) -> Miner:
    peer = process.peer
    is_half = _kind(name) in {*HONEST} - {"float32"}
    trainer = (_InBfloat16 if is_half else Trainer)(peer.config, peer.run.spec.inner, LOCAL)
    pages = PageStream(shards.corpus, peer.me, ahead=0)
    loop = (_Slow if name == "slow" else Shirker)(trainer, pages)
    with mock.patch.dict(CHEATS, SUBTLE | dict.fromkeys(HONEST, Cheat())):
        thread = SimTrainingThread(process)
        cheater = cheater_for(_kind(name), name, process.world.folder, peer, loop, thread)
    return Miner(peer, cheater, shards)


def _spec(setup: Setup) -> dict[str, Any]:
    spec: dict[str, Any] = {
        "model": TOY | setup.changes,
        "seed": setup.seed,
        "inner": {
            "batch_size": setup.rows,
            "sequence_length": setup.length,
            "learning_rate": setup.rate,
        },
        "update": {"fragments": 4, "steps_per_sync": setup.steps_per_sync},
        "publish": {"eval_pages": 64 if setup.draws == 0 else 0, "checkpoint_every": 16},
    }
    if setup.model != "toy":
        folder = Path(snapshot_download(setup.model, allow_patterns=["*.json", "*.safetensors"]))
        spec |= {
            "model": json.loads((folder / "config.json").read_text()),
            "start_from": str(folder),
        }
    elif setup.lora:
        config, folder = parse_config(spec["model"]), RESULTS / "incentives-base"
        save_model(config, fresh_weights(config, 0), folder)
        spec["start_from"] = str(folder)
    return spec | ({"lora": {"r": 4}} if setup.lora else {})


async def _judge(replays: Replays, drawn: Drawn) -> dict[str, Any]:
    audits: list[Audit] = []
    replays.on_audit = audits.append
    replays.add(drawn)
    await replays.idle(wholly=True)
    found = audits[0].model_dump(include={"passed", "lapsed", "score", "credit"})
    return found | {"missed": bool(drawn.passes_before), "parts": len(drawn.found)}


async def _judge_some(
    replays: Replays, drawn: list[Drawn], setup: Setup, kind: str
) -> list[dict[str, Any]]:
    if setup.draws is None:
        return [await _judge(replays, each) for each in drawn]
    order, first = (
        random.Random(0).sample(drawn, len(drawn)),
        1 if kind == "float32" else setup.draws,
    )
    found = [await _judge(replays, each) for each in order[:first]]
    if kind in KINDS and setup.model == "toy" and any(each["credit"] for each in found):
        found += [await _judge(replays, each) for each in order[first : first * MORE]]
    return found


def _lots(auditor: Auditor, claim: Claim, setup: Setup) -> Iterator[list[Sequence[Case]]]:
    """For each replay its lot, and the spare one for faint parts."""
    if setup.draws is not None:
        for n in range(setup.draws * MORE):
            yield [auditor._cases(claim, n, spare)[:PARTS] for spare in range(2)]
        return
    alone = (mock.Mock(wraps=claim, sends=[e], path=claim.path) for e in claim.sends)
    cases = [case for each in alone for case in auditor._cases(each)]
    for n, case in enumerate(cases):
        floor = claim.path.moments[case.send.cut].floor
        yield [[e for e in cases[n : n + PARTS] if claim.path.moments[e.send.cut].floor == floor]]


def _unsent(claim: Claim) -> float:
    """The steps that its trace ends with, as far as they are not merged yet."""
    path = claim.path
    behind = (span.size * (path._now.at - at) for each in path._merged for span, at in each)
    return sum(behind) / claim.terms.layout.size


async def _trouble(world: Any, rounds: int, nodes: dict[str, Any]) -> None:
    """In each round, a late miner is cut off from the others for some syncs. In the second, one
    is stopped and one is killed, and both start again."""
    late = [node for name, node in nodes.items() if _kind(name) == "late"]
    links = [frozenset((e.name, other.name)) for e in late for other in nodes.values()]
    for number in range(rounds):
        await world.reach(world.run.boundary(number) + 12)
        world.cut.update(links)
        if number == 1 and "stopped" in nodes:
            await nodes["stopped"].role.hand_over()
            await nodes["stopped"].role.close()
            for name in ("stopped", "killed"):
                nodes[name].kill()
                nodes[name].start()
        await world.reach(world.block + 10)
        world.cut.subtract(links)


def run(setup: Setup) -> dict[str, Any]:
    """By miner: the steps that it claimed, that were merged and that were paid, and its replays."""
    drawn: defaultdict[str, list[Drawn]] = defaultdict(list)
    merged, keep = defaultdict[str, float](float), Auditor.keep
    unsent: dict[str, float] = {}

    def count(auditor: Auditor, sample: Sample) -> None:
        layout = auditor._peer.rule.layout
        share = layout.fragments[sample.sync.plan.sync % len(layout.fragments)].size / layout.size
        for hotkey, sent in sample.inputs.items():
            merged[hotkey] += sent.steps * share
        keep(auditor, sample)

    def draw(auditor: Auditor, round: int, verdicts: object) -> None:
        for hotkey, (manifest, claim) in auditor._claims.items():
            unsent[hotkey] = _unsent(claim)
            if round % KINDS.get(_kind(names[hotkey]), Cheat()).period == 0:
                found = (lots for lots in _lots(auditor, claim, setup) if lots[0])
                drawn[hotkey] += [Drawn(setup.rounds, manifest, lots, covers=1) for lots in found]
        auditor._last_boundary = auditor._boundary

    async def story(world: Any) -> dict[str, Any]:
        nodes = {
            name: world.add(f"m{n}", partial(_build, setup, name))
            for n, name in enumerate(setup.miners)
        }
        names.update({node.address: name for name, node in nodes.items()})
        await world.reach(world.ledger.head)
        world.start_all()
        await _trouble(world, setup.rounds, nodes)
        await world.reach(world.run.boundary(setup.rounds) - 12)
        for node in nodes.values():  # so that all of the last claim is sent
            node.role.contributor.inner_loop.max_steps = 0
        await world.finish_round(setup.rounds)
        reports = [each.message for each in world.validators[0].role.records.reports]
        replays, found = world.validators[0].role.steps.auditor.replays, {}
        page = world.run.spec.inner.page_tokens
        world._ticking.cancel()
        for node in world.nodes.values():
            node.kill()
        await asyncio.sleep(1)
        asyncio.create_task(replays.run())  # noqa: RUF006  (the world ends it)
        for name, node in nodes.items():
            period = KINDS.get(_kind(name), Cheat()).period
            played = (each for each in reports if each.round % period == 0)
            verdicts = [e for each in played for e in each.verdicts if e.hotkey == node.address]
            found[name] = {
                "claimed": sum(each.tokens for each in verdicts) / page,
                "earned": sum(each.earned or 0 for each in verdicts) / page,
                "paid": sum(earnings(world.run.spec, each) for each in verdicts) / page,
                "merged": merged[node.address],
                "unsent": unsent.get(node.address, 0.0),
                "replays": await _judge_some(replays, drawn[node.address], setup, _kind(name)),
            }
        return {"miners": found, "loss": reports[-1].held_out and reports[-1].held_out.loss}

    names: dict[str, str] = {}
    with (
        mock.patch.object(Auditor, "draw", draw),
        mock.patch.object(Auditor, "keep", count),
        mock.patch.object(Replays, "_keep_evidence", mock.AsyncMock(return_value=None)),
        mock.patch.object(logging.getLogger(Replays.__module__), "disabled", True),
        mock.patch.object(sums, "LEAST_SAMPLES", 10**6),
    ):
        outcome: dict[str, Any] = simulate(
            story,
            setup.seed,
            sample_tokens=2 * setup.rows * setup.length,
            validators=1,
            miners=0,
            spec=_spec(setup),
            step_blocks=setup.step_blocks,
            data=lambda *_: lab.text(None if setup.model == "toy" else setup.model)[0],
        )
    return outcome
