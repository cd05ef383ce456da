"""The incentives tables, worked out from what the swarms recorded."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from statistics import fmean
from typing import Any

from benchmarks.incentives_swarm import SIBLING, SPEEDS, Setup
from benchmarks.report import Spread
from node.devnet.misbehaving.cheats import CHEATS
from protocol.messages import Audit, Verdict
from validator.history import History
from validator.weights import shares

HONEST = ("honest", *SPEEDS)
EARLY_ROUNDS = 5

Row = dict[str, Any]


@dataclass
class Outcome:
    setup: Setup
    rounds: Sequence[Mapping[str, Any]]
    loss: float

    @cached_property
    def weights(self) -> list[list[list[float]]]:
        """By validator, round and UID."""
        return [list(self._replay(validator)) for validator in range(self.setup.validators)]

    @property
    def codec(self) -> str:
        return self.setup.update.codec

    @property
    def cheats(self) -> tuple[str, ...]:
        return tuple(kind for kind in self.setup.kinds if kind in CHEATS)

    def uids(self, *kinds: str) -> list[int]:
        return [uid for uid, kind in enumerate(self.setup.kinds) if kind in kinds]

    def _party(self, kind: str) -> list[int]:
        return self.uids(kind, SIBLING) if kind == "twin" else self.uids(kind)

    def earned(self, kind: str, rounds: slice = slice(None)) -> float:
        """One miner's weights over those rounds, where an honest miner's are 1."""
        weights = self.weights[0][rounds]

        def mean(uids: list[int]) -> float:
            return fmean(sum(row[uid] for row in weights) for uid in uids)

        return mean(self._party(kind)) / mean(self.uids("honest"))

    def unluckiest(self) -> float:
        """Among the honest miners of equal work, the lowest pay as a share of the highest."""
        pays = [sum(row[uid] for row in self.weights[0]) for uid in self.uids("honest")]
        return min(pays) / max(pays)

    def effort(self, kind: str) -> float:
        """One miner's real training, where an honest miner's is 1."""
        pages = fmean(each["trained"][uid] for each in self.rounds for uid in self._party(kind))
        return pages / self.setup.steps

    def rejections(self, *kinds: str, rounds: slice = slice(None)) -> list[bool]:
        return [
            each["verdicts"][uid]["rejected"]
            for each in self.rounds[rounds]
            for uid in self.uids(*kinds)
        ]

    def failed_audits(self, *kinds: str) -> list[bool]:
        hotkeys = {self.setup.neurons[uid].hotkey for uid in self.uids(*kinds)}
        audits = (audit for each in self.rounds for found in each["audits"] for audit in found)
        return [not audit["passed"] for audit in audits if audit["hotkey"] in hotkeys]

    def cosines(self) -> list[float]:
        """Between the weights of each two validators, in each round."""
        return [
            math.fsum(x * y for x, y in zip(a, b, strict=True)) / math.hypot(*a) / math.hypot(*b)
            for one, other in combinations(self.weights, 2)
            for a, b in zip(one, other, strict=True)
        ]

    def _replay(self, validator: int) -> Iterator[list[float]]:
        history, spec, neurons = History(), self.setup.spec, self.setup.neurons
        for round, each in enumerate(self.rounds, 1):
            if each["sealed"]:
                verdicts = [Verdict.model_validate(verdict) for verdict in each["verdicts"]]
                audits = [Audit.model_validate(audit) for audit in each["audits"][validator]]
                history = history.after(round, verdicts, audits)
            weights = shares(spec, history, neurons)
            yield [weights.get(neuron.uid, 0.0) for neuron in neurons]


def tables(outcomes: Sequence[Outcome]) -> dict[str, list[Row]]:
    by_codec = defaultdict(list)
    for outcome in outcomes:
        by_codec[outcome.codec].append(outcome)
    groups = sorted(by_codec.items())
    return {
        "Cheaters, where an honest miner is 1": list(_cheaters(groups)),
        "Honest miners": [_honest(codec, runs) for codec, runs in groups],
        "Held-out loss, against the honest miners alone": list(_harm(groups)),
        "Cosines of validators' weights": [_agreement(*group) for group in groups],
        "A validator's cost in a round": [_cost(*group) for group in groups],
    }


Groups = Sequence[tuple[str, Sequence[Outcome]]]


def _cheaters(groups: Groups) -> Iterator[Row]:
    for kind in CHEATS:
        for codec, all_runs in groups:
            if not (runs := [run for run in all_runs if kind in run.cheats]):
                continue
            per_token = [run.earned(kind) / run.effort(kind) for run in runs if run.effort(kind)]
            early = slice(EARLY_ROUNDS - 1, EARLY_ROUNDS)
            yield {
                "kind": kind,
                "codec": codec,
                "seeds": len(runs),
                "training": f"{fmean(run.effort(kind) for run in runs):.2f}",
                "pay per token": f"{Spread.of(per_token):.2f}" if per_token else None,
                f"weight in round {EARLY_ROUNDS}": _most(run.earned(kind, early) for run in runs),
                "last weight": _most(run.earned(kind, slice(-1, None)) for run in runs),
                "rejected": f"{fmean(fmean(run.rejections(kind)) for run in runs):.0%}",
            }


def _honest(codec: str, runs: Sequence[Outcome]) -> Row:
    half = runs[0].setup.rounds // 2
    return {
        "codec": codec,
        "rejected, first half": _count(r.rejections(*HONEST, rounds=slice(half)) for r in runs),
        "second half": _count(r.rejections(*HONEST, rounds=slice(half, None)) for r in runs),
        "4 times slower": _count(run.rejections("slow") for run in runs),
        "failed audits": _count(run.failed_audits(*HONEST) for run in runs),
        "pay for twice the work": f"{Spread.of([run.earned('fast') for run in runs]):.2f}",
        "for a quarter": f"{Spread.of([run.earned('slow') for run in runs]):.2f}",
        "unluckiest of four": f"{min(run.unluckiest() for run in runs):.2f}",
    }


def _harm(groups: Groups) -> Iterator[Row]:
    for codec, runs in groups:
        alone = {run.setup.seed: run.loss for run in runs if not run.cheats}
        changes = defaultdict(list)
        for run in runs:
            if run.cheats:
                changes[run.cheats].append(run.loss / alone[run.setup.seed] - 1)
        for cheats, found in changes.items():
            yield {
                "attackers": ", ".join(cheats),
                "codec": codec,
                "seeds": len(found),
                "loss alone": f"{fmean(alone.values()):.3f}",
                "change": f"{Spread.of(found):+.1%}",
            }


def _agreement(codec: str, runs: Sequence[Outcome]) -> Row:
    cosines = [cosine for run in runs for cosine in run.cosines()]
    return {
        "codec": codec,
        "mean": f"{fmean(cosines):.3f}" if cosines else None,
        "lowest": f"{min(cosines):.3f}" if cosines else None,
        "under 0.95": _count([[cosine < 0.95 for cosine in cosines]]),
    }


def _cost(codec: str, runs: Sequence[Outcome]) -> Row:
    """A forward pass is over one page. Training on a page costs about three."""
    attacked = [run for run in runs if run.setup.validators > 1]
    rounds, batch = (
        [each for run in attacked for each in run.rounds],
        runs[0].setup.inner.batch_size,
    )
    screening = [each["screening_rows"] / batch for each in rounds]
    audited = [len(e["audits"][0]) * max(e["bytes"]) + e["result_bytes"] for e in rounds]
    return {
        "codec": codec,
        "forward passes, screening": f"{fmean(screening):.0f} (at most {max(screening):.0f})",
        "audits": f"{fmean(each['audit_rows'] for each in rounds) / batch:.0f}",
        "kB fetched, coordinator": f"{fmean(sum(each['bytes']) for each in rounds) / 1e3:.0f}",
        "other validators": f"{fmean(audited) / 1e3:.0f}",
    }


def _most(values: Iterable[float]) -> str:
    return f"{max(values):.3f}"


def _count(groups: Iterable[Sequence[bool]]) -> str:
    events = [event for group in groups for event in group]
    return f"{sum(events)} of {len(events)}"
