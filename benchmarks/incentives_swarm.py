"""One swarm of the incentives benchmark: real training, cheaters, and the product's validator."""

import asyncio
import hashlib
import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from statistics import median
from typing import Any

import torch
from torch import Tensor

from benchmarks.lab import CPU, MODEL, GlobalState, Lab, Miner
from node.devnet.misbehaving.cheats import CHEATS, Cheat, Seen, decode
from protocol.base.interfaces import Neuron
from protocol.messages import Audit, ReceiptCheck, Status, Verdict
from protocol.spec import IncentiveSpec, RunSpec
from protocol.training.config import InnerConfig, RateSchedule
from protocol.training.data.pages import Place
from protocol.training.evaluator import Evaluator
from protocol.training.receipts import salt_of
from protocol.update.config import UpdateConfig
from protocol.update.rule import UpdateRule
from validator.auditing.mark_test import Auditor
from validator.auditing.receipt_scores import Question, load_midpoint, questions
from validator.auditing.round_receipts import ReceiptRound
from validator.history import History
from validator.history.standing import grade_audits
from validator.measuring.inputs import Base, Claim, Contribution
from validator.screening.screener import Screener, Screening

SPEEDS = {"slow": 0.25, "fast": 2.0}
OVERLAP = 0.4
"""The share of a round that passes before the last one is applied, as in a planned run."""
SHORT_OF_TIME_EVERY = 5
"""In one round of so many, the second validator has the time for only half of its audits."""
FOUNDERS = 5
SIBLING = "sibling"
"""The UID of a pair of twins that does the training."""


@dataclass(frozen=True)
class Setup:
    kinds: tuple[str, ...]
    """By UID: honest, slow, fast, sibling, or a cheat."""
    inner: InnerConfig
    update: UpdateConfig
    seed: int
    rounds: int
    steps: int
    """Of an honest miner in a round."""
    validators: int = 1
    schedule: RateSchedule = field(default_factory=RateSchedule)
    joins: int = 1
    """The round in which all but the first `FOUNDERS` UIDs join."""
    incentives: Mapping[str, int] = field(default_factory=dict)

    @property
    def spec(self) -> RunSpec:
        config = IncentiveSpec.model_validate(self.incentives)
        rules = {"inner": self.inner, "update": self.update, "incentives": config}
        return RunSpec.model_validate({"version": 2, "name": "bench", "model": MODEL} | rules)

    @property
    def neurons(self) -> list[Neuron]:
        return [Neuron(uid, hotkey_of(uid), 0, 0.0, False) for uid in range(len(self.kinds))]


def hotkey_of(uid: int) -> str:
    return "".join("abcdefgh"[int(digit, 8)] for digit in f"{uid:03o}").ljust(47, "z")


class Player:
    """A miner, and what it does in place of honest work."""

    def __init__(self, setup: Setup, lab: Lab, rule: UpdateRule, uid: int) -> None:
        self.kind = setup.kinds[uid]
        self._trainer = lab.trainer() if setup.spec.has_receipts else None
        self.miner = Miner(lab, rule, hotkey_of(uid), self._trainer)
        self.cheat = CHEATS.get(self.kind, Cheat())
        self.pages = round(setup.steps * SPEEDS.get(self.kind, 1) * self.cheat.boast)
        self.generator = torch.Generator().manual_seed(setup.seed * 256 + uid)
        self.receipts = bytearray()
        self._guess = random.Random(setup.seed * 256 + uid).randbytes
        self._steps = 0

    def train(self, round: int, weights: Tensor, rate_factor: float) -> float:
        """Returns its compute, in honest steps."""
        cheat, miner, trained = self.cheat.in_round(round), self.miner, 0
        salt = salt_of(miner.hotkey, "lab")
        size = miner.lab.inner.receipts_bytes
        self.receipts = bytearray(self._guess(self.pages * size))
        for page in range(self.pages):
            if page == math.floor(OVERLAP * self.pages):
                miner.apply(weights)
            if cheat.trains_on(round * self.pages + page):
                rows = miner.lab.corpus.page(cheat.pages_of(miner.hotkey), round, "lab", page)
                if self._trainer is None:  # the lab's faster one, which makes no receipts
                    miner.trainer.step(rows, rate_factor)
                elif (
                    made := cheat.step(self._trainer, self._steps, rows, rate_factor, salt)
                ) is not None:
                    self.receipts[page * size : (page + 1) * size] = made.numpy().tobytes()
                trained, self._steps = trained + 1, self._steps + 1
        return trained * cheat.step_cost


class Swarm:
    def __init__(self, setup: Setup, lab: Lab | None = None) -> None:
        self.setup = setup
        self.lab = lab or Lab(setup.inner, setup.seed)
        self.state = GlobalState(self.lab, setup.update)
        self.rule = self.state.rule
        self.players: list[Player] = []
        self.evaluator = Evaluator(self.lab.model, CPU)
        parts = (setup.spec, self.rule, self.evaluator, self.lab.corpus)
        self.screener, self.auditor = Screener(*parts, secret=str(setup.seed)), Auditor(*parts)
        self.histories = [History() for _ in range(setup.validators)]
        self.base = Base(0, self.state.pieces.__getitem__, None)
        self.last_honest: Tensor | None = None

    def play(self, round: int) -> dict[str, Any]:
        """What happened, as JSON data from which every figure is worked out later."""
        weights, share = self.state.weights(), self.setup.schedule.share(round)
        present = self.setup.kinds[: None if round >= self.setup.joins else FOUNDERS]
        for uid in range(len(self.players), len(present)):
            self.players.append(Player(self.setup, self.lab, self.rule, uid))
            self.players[-1].miner.apply(weights)
        trained = [player.train(round, weights, share) for player in self.players]
        payloads = self._contribute(round)
        tokens = self.setup.inner.page_tokens
        contributions = [
            Contribution(player.miner.hotkey, player.pages * tokens, parts.__getitem__)
            for player, parts in zip(self.players, payloads, strict=True)
        ]
        screening = self.screener.screen(
            round, self.base, contributions, self._entropy(round), self.histories[0]
        )
        verdicts = [_verdict(uid, each, screening) for uid, each in enumerate(contributions)]
        merged = [contributions[verdict.uid] for verdict in verdicts if verdict.merged]
        audits = self._audits(round, merged)
        before = list(self.state.pieces)
        self._apply(round, screening, payloads)
        checks = asyncio.run(self._check_receipts(round, merged, before))
        if merged:
            pairs = zip(self.histories, audits, strict=True)
            self.histories = [
                history.after(round, verdicts, found, checks) for history, found in pairs
            ]
        return {
            "sealed": bool(merged),
            "trained": trained,
            "verdicts": [verdict.model_dump(mode="json") for verdict in verdicts],
            "audits": [[audit.model_dump() for audit in found] for found in audits],
            "receipts": [each.model_dump(mode="json") for each in checks],
        }

    def _contribute(self, round: int) -> list[list[bytes]]:
        """Cheaters are granted more than they could know: this round's usual norm."""
        honest = [player.miner.contribute() for player in self.players]
        updates = [decode(self.rule, parts) for parts in honest]
        by_kind = list(zip(self.setup.kinds, updates, strict=False))
        usual = [update for kind, update in by_kind if kind == "honest"]
        norm, result, sent = median(float(each.norm()) for each in usual), self._result(), []
        for player, parts, update in zip(self.players, honest, updates, strict=True):
            stolen = dict(by_kind)[SIBLING] if player.kind == "twin" else self.last_honest
            seen = Seen(update, norm, player.generator, result, stolen)
            sent.append(player.cheat.in_round(round).payloads(self.rule, parts, seen))
        self.last_honest = usual[round % len(usual)]
        return sent

    def _result(self) -> Tensor | None:
        if (part := self.base.result) is None:
            return None
        parts = range(self.rule.layout.parts)
        return torch.cat([self.rule.decode_result(index, part(index)) for index in parts])

    def _audits(self, round: int, merged: Sequence[Contribution]) -> list[list[Audit]]:
        """Each validator's mark tests.

        An audit is a pure function of the round, so one that several draw is computed once.
        """
        entropy, by_hotkey = self._entropy(round, 1), {each.hotkey: each for each in merged}
        claims = {each.hotkey: each.tokens for each in merged}

        @cache
        def measure(hotkey: str) -> Audit:
            pages = [Claim(round, "lab", claims[hotkey] // self.setup.inner.page_tokens)]
            return self.auditor.measure(round, self.base, by_hotkey[hotkey], pages, entropy)

        audits = []
        for validator, history in enumerate(self.histories):
            drawn = self.auditor.draw(round, list(by_hotkey), history, entropy)
            if validator and (round + self.setup.seed) % SHORT_OF_TIME_EVERY == 0:
                drawn = drawn[: len(drawn) // 2]
            audits.append(grade_audits(history, [measure(hotkey) for hotkey in drawn], claims))
        return audits

    async def _check_receipts(
        self, round: int, merged: Sequence[Contribution], before: Sequence[bytes]
    ) -> list[ReceiptCheck]:
        spec, corpus = self.setup.spec, self.lab.corpus
        players = {player.miner.hotkey: player for player in self.players}

        async def ask(hotkey: str, count: int) -> list[Question]:
            claims, committed = (
                [Claim(round, "lab", players[hotkey].pages)],
                players[hotkey].receipts,
            )
            return questions(
                corpus, hotkey, claims, bytes(committed), self._entropy(round, 1), count
            )

        async def read(places: Sequence[Place]) -> Tensor:
            return corpus.read(places)

        async def on_model(work: Callable[[Evaluator], None]) -> None:
            for index, piece in enumerate(before):
                load_midpoint(self.rule, self.evaluator, index, piece, self.base.piece(index))
            work(self.evaluator)

        claims = {each.hotkey: each.tokens for each in merged if spec.has_receipts}
        receipts = ReceiptRound(
            spec.incentives, claims, ask, read, on_model, is_first_round=round == 1
        )
        await receipts.run(claims)
        return receipts.checks()

    def _apply(self, round: int, screening: Screening, payloads: Sequence[list[bytes]]) -> None:
        for player, parts in zip(self.players, payloads, strict=True):
            if player.miner.hotkey in screening.rejections:
                player.miner.feedback.clear()
            elif not screening.accepted:
                for index, payload in enumerate(parts):
                    player.miner.feedback.give_back(index, payload)
        if screening.accepted:
            self.state.step(screening.reduced)
            self.base = Base(round, self.state.pieces.__getitem__, screening.reduced.__getitem__)

    def _entropy(self, *key: int) -> str:
        return hashlib.sha256(repr((self.setup.seed, key)).encode()).hexdigest()


def _verdict(uid: int, contribution: Contribution, screening: Screening) -> Verdict:
    merged = any(member.hotkey == contribution.hotkey for member in screening.accepted)
    return Verdict(
        uid=uid,
        hotkey=contribution.hotkey,
        registered_at=0,
        status=Status.SUCCESS if merged else Status.FAIL,
        reason=screening.rejections.get(contribution.hotkey, ""),
        merged=merged,
        rejected=contribution.hotkey in screening.rejections,
        tokens=contribution.tokens if merged else 0,
    )


def run(setup: Setup) -> dict[str, Any]:
    torch.set_num_threads(1)
    swarm = Swarm(setup)
    rounds = [swarm.play(round) for round in range(1, setup.rounds + 1)]
    return {"rounds": rounds, "loss": swarm.lab.held_out_loss(swarm.state.weights())}
