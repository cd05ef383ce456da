"""One swarm in the simulation, whose validator then replays far more than it would have drawn.

The miners, the traces, the earnings and the replays are the product's. Only the draw is held back
during the run, so that nobody is barred and a cheater can be measured again and again.
"""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any
from unittest import mock

from huggingface_hub import snapshot_download
from torch import Tensor

from benchmarks import lab
from node.devnet.misbehaving.cheating import Shirker, cheater_for
from node.devnet.misbehaving.cheats import CHEATS, Cheat, poison
from node.miner.loop import Miner
from protocol.training.data.pages import PageStream
from protocol.training.model.causal_lm import fresh_weights, parse_config
from protocol.training.model.model_files import save_model
from protocol.training.trainer import Trainer
from tests.simulation.world import LOCAL, SimTrainingThread, simulate
from validator.auditing import sums
from validator.auditing.auditor import Auditor
from validator.auditing.replay import BAR, Case, InconclusiveError, Replayer

TOY = lab.MODEL | {"hidden_size": 32, "intermediate_size": 128, "num_key_value_heads": 4}
"""49,312 parameters."""
SUBTLE = {
    "skips 1% of steps": Cheat(effort=0.99),
    "skips 3% of tokens": Cheat(prefix=31 / 33, step_cost=31 / 32),
    "skips 6% of tokens": Cheat(prefix=30 / 33, step_cost=30 / 32),
    "adds 0.1": Cheat(forge=poison(0.1)),
    "adds 0.25": Cheat(forge=poison(0.25)),
    "adds 0.4": Cheat(forge=poison(0.4)),
}
"""Near the bar, for rows of 32 tokens."""
PARTS = 12
"""That one replay of an honest miner compares. A validator's compares a few."""
KINDS = CHEATS | SUBTLE
HONEST = ("bfloat16", "float32", "late", "restarted")
"""All but `float32` train in bfloat16, and the validator replays in float32."""


@dataclass(frozen=True)
class Setup:
    name: str
    miners: tuple[str, ...]
    """Kinds of honest miner and of cheater. A `#` and a number tell two of one kind apart."""
    rounds: int
    draws: int | None
    """For each miner. With none, every part that was sampled is replayed. With 0, the held-out
    loss is measured instead."""
    model: str = "toy"
    changes: dict[str, Any] = field(default_factory=dict)
    """To the toy's config."""
    lora: bool = False
    rate: float = 0.01
    length: int = 32
    step_blocks: int = 1
    steps_per_sync: int = 1
    seed: int = 0


class _InBfloat16(Trainer):
    def step(self, page: Tensor, rate_factor: float) -> None:
        with self.other_precision():
            super().step(page, rate_factor)

    def refresh_factors(self, rows: Tensor, fresh: bool = False) -> None:
        with self.other_precision():
            super().refresh_factors(rows, fresh)


def _kind(name: str) -> str:
    return name.removesuffix("-sibling").partition("#")[0]


def _build(setup: Setup, name: str, process: Any, shards: Any) -> Miner:
    peer = process.peer
    is_half = _kind(name) in {*HONEST} - {"float32"} or setup.model != "toy"
    trainer = (_InBfloat16 if is_half else Trainer)(peer.config, peer.run.spec.inner, LOCAL)
    loop = Shirker(trainer, PageStream(shards.corpus, peer.me, ahead=0))
    with mock.patch.dict(CHEATS, SUBTLE | dict.fromkeys(HONEST, Cheat())):
        thread = SimTrainingThread(process)
        cheater = cheater_for(_kind(name), name, process.world.folder, peer, loop, thread)
    return Miner(peer, cheater, shards)


def _spec(setup: Setup) -> dict[str, Any]:
    spec: dict[str, Any] = {
        "model": TOY | setup.changes,
        "seed": setup.seed,
        "inner": {"batch_size": 4, "sequence_length": setup.length, "learning_rate": setup.rate},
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
        config, folder = parse_config(spec["model"]), lab.RESULTS / "incentives-base"
        save_model(config, fresh_weights(config, 0), folder)
        spec["start_from"] = str(folder)
    return spec | ({"lora": {"r": 4}} if setup.lora else {})


async def _judge(replayer: Replayer, cases: list[Case]) -> dict[str, Any]:
    """As `Replays` does."""
    try:
        found = zip(await replayer.first(cases), cases, strict=True)
    except InconclusiveError:
        return {"parts": 0, "passed": True, "lapsed": True, "first": 1, "score": 1, "bar": BAR}
    worst, case = min(found, key=lambda each: each[0].score - each[0].bar)
    first, lapsed = worst.score, False
    try:
        worst = worst if worst.passes else await replayer.second(case, worst)
    except InconclusiveError:
        lapsed = True
    passed = (worst.passes or lapsed) and not any(each.false_header for each in cases)
    return {
        "parts": len(cases),
        "passed": passed,
        "lapsed": lapsed,
        "first": first,
        "score": worst.score,
        "bar": worst.bar,
    }


async def _trouble(world: Any, rounds: int, nodes: dict[str, Any]) -> None:
    """In each round, a late miner is cut off from the others for some syncs; and one is killed."""
    late = [node for name, node in nodes.items() if _kind(name) == "late"]
    links = [frozenset((e.name, other.name)) for e in late for other in nodes.values()]
    for number in range(rounds):
        await world.reach(world.run.boundary(number) + 12)
        world.cut.update(links)
        if number == 1 and "restarted" in nodes:
            nodes["restarted"].kill()
            nodes["restarted"].start()
        await world.reach(world.block + 10)
        world.cut.subtract(links)


def run(setup: Setup) -> dict[str, Any]:
    """By miner: the tokens that it took steps on, claimed and earned, and its replays."""
    drawn: defaultdict[str, list[list[Case]]] = defaultdict(list)

    def draw(auditor: Auditor, round: int, verdicts: object) -> None:
        for hotkey, (_, claim) in auditor._claims.items():
            if round % KINDS.get(_kind(names[hotkey]), Cheat()).period == 0:
                lots = range(setup.draws or 0)
                drawn[hotkey] += filter(None, (auditor._cases(lot, claim) for lot in lots))
            if setup.draws is None:
                alone = (mock.Mock(wraps=claim, sends=[e], path=claim.path) for e in claim.sends)
                cases = [case for each in alone for case in auditor._cases(round, each)]
                for _, run in groupby(cases, lambda e: e.path.moments[e.send.cut].floor):
                    some = list(run)
                    drawn[hotkey] += [some[n : n + PARTS] for n in range(0, len(some), PARTS)]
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
        replayer, found = world.validators[0].role.steps.auditor.replays._replayer, {}
        world._ticking.cancel()
        for node in nodes.values():
            node.kill()
        for name, node in nodes.items():
            verdicts = [e for each in reports for e in each.verdicts if e.hotkey == node.address]
            cases = drawn[node.address]
            if _kind(name) == "float32":  # it only fills the roster
                cases = []
            elif setup.draws:
                cases = cases[:: max(len(cases) // setup.draws, 1)][: setup.draws]
            found[name] = {
                "claimed": sum(each.tokens for each in verdicts),
                "earned": sum(each.earned or 0 for each in verdicts),
                "taken": node.steps * world.run.spec.inner.page_tokens,
                "replays": [await _judge(replayer, each) for each in cases],
            }
        return {"miners": found, "loss": reports[-1].held_out and reports[-1].held_out.loss}

    names: dict[str, str] = {}
    with (
        mock.patch.object(Auditor, "draw", draw),
        mock.patch.object(sums, "LEAST_SAMPLES", 10**6),
    ):
        outcome: dict[str, Any] = simulate(
            story,
            setup.seed,
            sample_tokens=8 * setup.length,
            validators=1,
            miners=0,
            spec=_spec(setup),
            step_blocks=setup.step_blocks,
            data=lambda *_: lab.text(None if setup.model == "toy" else setup.model)[0],
        )
    return outcome
