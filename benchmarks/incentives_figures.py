"""The incentives tables, worked out from what the swarms recorded."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, product
from statistics import fmean
from typing import Any

from benchmarks.incentives_swarm import SIBLING, SPEEDS, Setup, hotkey_of
from benchmarks.report import Spread
from node.devnet.misbehaving.cheats import CHEATS
from protocol.messages import Audit, ReceiptCheck, Verdict
from protocol.spec import RunSpec
from validator.history import History
from validator.weights import shares
from validator.weights.pay import pay

HONEST = ("honest", *SPEEDS)
CAREERS = (2, 6)

Row = dict[str, Any]


@dataclass
class Outcome:
    setup: Setup
    rounds: Sequence[Mapping[str, Any]]
    loss: float

    @cached_property
    def weights(self) -> list[list[list[float]]]:
        """By validator, round and UID."""
        spec, neurons = self.setup.spec, self.setup.neurons
        found = [[shares(spec, each, neurons) for each in own] for own in self.histories]
        return [[[row.get(n.uid, 0.0) for n in neurons] for row in own] for own in found]

    @cached_property
    def histories(self) -> list[list[History]]:
        """By validator and round."""
        return [list(self._replay(validator)) for validator in range(self.setup.validators)]

    @property
    def played(self) -> Sequence[Mapping[str, Any]]:
        """The rounds in which everybody took part."""
        return self.rounds[self.setup.joins - 1 :]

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

    def per_compute(self, kind: str, length: int | None = None) -> float:
        """All that a career of so many rounds is ever paid, over its compute; 1 for honest work.

        It is paid as in a subnet whose total pay is steady, and on after it leaves. While it is
        barred it stays idle, and spends nothing.
        """
        spec, first = self.setup.spec, self.setup.joins - 1
        span = range(first, min(first + (length or self.setup.rounds), self.setup.rounds))
        earned = spent = 0.0
        for uid in self._party(kind):
            pays = [_pay(spec, self.histories[0][n], uid) for n in span]
            earned += sum(pays) + pays[-1] * (spec.incentives.memory_rounds - 1)
            rounds = (self.rounds[n] for n in span)
            spent += sum(
                e["trained"][uid] for e in rounds if e["verdicts"][uid]["code"] != "barred"
            )
        return earned / self.setup.inner.page_tokens / spent if spent else math.nan

    def lost(self, *kinds: str) -> list[float]:
        """For each of these miners, the share of its pay that it lost to any check."""
        spec, losses = self.setup.spec, []
        decay = 1 - 1 / spec.incentives.memory_rounds
        for uid in self.uids(*kinds):
            due = whole = 0.0
            for each in self.rounds:
                if each["sealed"] and uid < len(each["trained"]):
                    due = decay * due + (1 - decay) * each["trained"][uid]
                whole += due * self.setup.inner.page_tokens
            losses.append(1 - sum(_pay(spec, each, uid) for each in self.histories[0]) / whole)
        return losses

    def effort(self, kind: str) -> float:
        """One miner's compute, where an honest miner's is 1."""
        pages = fmean(each["trained"][uid] for each in self.played for uid in self._party(kind))
        return pages / self.setup.steps

    def rejections(self, *kinds: str) -> list[bool]:
        uids = self.uids(*kinds)
        return [v["rejected"] for e in self.rounds for v in e["verdicts"] if v["uid"] in uids]

    def failed_audits(self, *kinds: str) -> list[bool]:
        hotkeys = {hotkey_of(uid) for uid in self.uids(*kinds)}
        audits = (audit for each in self.rounds for found in each["audits"] for audit in found)
        return [not audit["passed"] for audit in audits if audit["hotkey"] in hotkeys]

    def receipts(self, *kinds: str) -> list[Mapping[str, Any]]:
        hotkeys = {hotkey_of(uid) for uid in self.uids(*kinds)}
        return [check for e in self.rounds for check in e["receipts"] if check["hotkey"] in hotkeys]

    def cosines(self) -> list[float]:
        """Between the weights of each two validators, in each round."""
        return [
            math.fsum(x * y for x, y in zip(a, b, strict=True)) / math.hypot(*a) / math.hypot(*b)
            for one, other in combinations(self.weights, 2)
            for a, b in zip(one, other, strict=True)
        ]

    def _replay(self, validator: int) -> Iterator[History]:
        history = History()
        for round, each in enumerate(self.rounds, 1):
            if each["sealed"]:
                verdicts = [Verdict.model_validate(verdict) for verdict in each["verdicts"]]
                audits = [Audit.model_validate(audit) for audit in each["audits"][validator]]
                checks = [ReceiptCheck.model_validate(check) for check in each["receipts"]]
                history = history.after(round, verdicts, audits, checks)
            yield history


def _pay(spec: RunSpec, history: History, uid: int) -> float:
    record = history.miners.get(hotkey_of(uid))
    return pay(spec.incentives, history, record) if record else 0.0


def tables(outcomes: Sequence[Outcome]) -> dict[str, list[Row]]:
    by_codec = defaultdict(list)
    for outcome in outcomes:
        by_codec[outcome.codec].append(outcome)
    groups = sorted(by_codec.items())
    return {
        "Cheaters' pay for their compute, where an honest miner's is 1: the best seed": list(
            _cheaters(groups)
        ),
        "Honest miners": [_honest(codec, runs) for codec, runs in groups],
        "Held-out loss, against the honest miners alone": list(_harm(groups)),
        "Cosines of validators' weights": [_agreement(*group) for group in groups],
    }


Groups = Sequence[tuple[str, Sequence[Outcome]]]


def _cheaters(groups: Groups) -> Iterator[Row]:
    for kind in CHEATS:
        for (codec, all_runs), is_young in product(groups, (False, True)):
            runs = [r for r in all_runs if kind in r.cheats and (r.setup.joins == 1) == is_young]
            if not runs:
                continue
            row = {
                "kind": kind,
                "codec": codec,
                "joins in round": runs[0].setup.joins,
                "compute": f"{fmean(r.effort(kind) for r in runs):.2f}",
            }
            for length in (*CAREERS, None):
                found = [run.per_compute(kind, length) for run in runs if run.effort(kind)]
                row[f"{length or 'all'} rounds"] = _most(found) if found else None
            yield row | {"last weight": _most(run.earned(kind, slice(-1, None)) for run in runs)}


def _honest(codec: str, runs: Sequence[Outcome]) -> Row:
    checks = [check for run in runs for check in run.receipts(*HONEST)]
    return {
        "codec": codec,
        "rejected": _count(run.rejections(*HONEST) for run in runs),
        "failed mark tests": _count(run.failed_audits(*HONEST) for run in runs),
        "receipts false": _count([[check["outcome"] == "false" for check in checks]]),
        "proven": f"{fmean(check['outcome'] == 'proven' for check in checks):.0%}",
        "pay lost to receipts": f"{fmean(1 - check['paid'] for check in checks):.2%}",
        "to all checks": f"{fmean(loss for run in runs for loss in run.lost(*HONEST)):.2%}",
        "by the fast miner": f"{fmean(loss for run in runs for loss in run.lost('fast')):.2%}",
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


def _most(values: Iterable[float]) -> str:
    return f"{max(values):.2f}"


def _count(groups: Iterable[Sequence[bool]]) -> str:
    events = [event for group in groups for event in group]
    return f"{sum(events)} of {len(events)}"
