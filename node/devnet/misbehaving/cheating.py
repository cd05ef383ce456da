"""The cheats as real peers: the honest miner, with its steps, its sends or its trace changed."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from node.app.roles import build_inner_loop
from node.devnet.demo.peers import SIBLING_SUFFIX, TWIN
from node.devnet.misbehaving.cheats import CHEATS, Cheat, Seen
from node.miner.contributor import Contributor
from node.miner.inner_loop import Claims, InnerLoop
from node.miner.local_weights import LocalWeights, Measurement
from node.miner.loop import Miner
from node.miner.training_thread import TrainingThread
from node.system.settings import NodeSettings
from protocol.base.files import write_atomically
from protocol.messages import Manifest, Signed
from protocol.messages.parts import Contribution
from protocol.messages.trace import Refresh, Steps, Trace
from protocol.peer import Peer
from protocol.run import Round
from protocol.state.shard_cache import ShardCache
from protocol.sync.log import Entry
from protocol.sync.sync import Progress, Reduced, Sync
from protocol.training.data.pages import PageStream
from protocol.training.linear_step import STEP_RMS
from protocol.training.steps import InnerTrainer
from protocol.training.trainer import Trainer
from protocol.update.layout import Span


class Shirker(InnerLoop):
    """Claims steps that it never takes, and rests for as long as they would have lasted."""

    def __init__(self, trainer: InnerTrainer, pages: PageStream) -> None:
        super().__init__(trainer, pages)
        self.cheat = Cheat()
        self.compute = 0.0
        """What it has really done, in honest steps."""
        self._now = asyncio.get_running_loop().time
        self._step_seconds, self._rests_until = 0.1, 0.0

    def step(self) -> bool:
        if (began := self._now()) < self._rests_until:
            return False
        has_stepped, before = False, self.compute
        for _ in range(self.cheat.boast):
            has_stepped |= super().step()
        if self.compute > before:
            self._step_seconds = self._now() - began
        else:
            self._rests_until = began + self._step_seconds
        return has_stepped

    def take_claims(self) -> Claims:
        claims = super().take_claims()
        return {block: pages * (1 + self.cheat.unsent) for block, pages in claims.items()}

    def take_trace(self, claims: Claims, tip: str) -> Trace:
        whole = super().take_trace(claims, tip)
        if not self.cheat.cuts_trace:
            return whole
        events = list(enumerate(whole.events))
        first = next(n for n, e in events if isinstance(e, Steps) and e.block in claims)
        fresh = (n for n, e in events[:first] if isinstance(e, Refresh) and e.fresh)
        return Trace(tip=tip, events=whole.events[max(fresh, default=0) :])

    def _train(self, page: Tensor, rate_factor: float) -> None:
        assert isinstance(self.trainer, Trainer)
        if self.cheat.takes(self.steps):
            self.compute += self.cheat.step_cost
            self.cheat.step(self.trainer, page, rate_factor, self.steps + 1)


class Forger(LocalWeights):
    """Sends what it has forged, and keeps its own weights as if it had sent the truth."""

    def __init__(self, *args: Any, peer: Peer, shirker: Shirker, handover: Path | None) -> None:
        super().__init__(*args)
        self.gives = False
        """Of two twins, it is the one that trains, and leaves its cuts where the other looks."""
        self._peer, self._shirker, self._handover = peer, shirker, handover
        self._generator = torch.Generator().manual_seed(int(peer.signer.secret("cheat")[:15], 16))
        self._true: dict[int, Progress] = {}
        self._results: dict[int, Tensor] = {}
        self._asked = Counter[int]()

    async def progress(self, fragment: int) -> Progress:
        cheat = self._shirker.cheat
        self._asked[fragment] += 1
        if self._asked[fragment] % cheat.sends_every:
            return Progress(None, 0, 0)
        self._true[fragment] = true = await super().progress(fragment)
        if true.values is None:
            return true
        rate = self._peer.run.spec.inner.learning_rate
        norm = STEP_RMS * rate * true.steps**0.75 * math.sqrt(len(true.values))
        stolen = self._swap(fragment, true.values)
        seen = Seen(true.values, norm, self._generator, self._results.get(fragment), stolen)
        return Progress(cheat.sent(seen), true.steps * cheat.header_steps, true.at)

    def give_rows(self, measurement: Measurement, block: int, rows: Tensor) -> None:
        count = math.ceil(len(rows) * self._shirker.cheat.measures)
        super().give_rows(measurement, block, rows[:count])

    def on_entry(
        self, entry: Entry, sent: Progress | None, merged: list[Span], move: Callable[[], None]
    ) -> None:
        span, true = self._layout.fragments[entry.fragment], self._true.get(entry.fragment)
        before = self._log.weights.public(span)
        super().on_entry(
            entry, true if sent and true and sent.at == true.at else None, merged, move
        )
        if (moved := before - self._log.weights.public(span)).any():
            self._results[entry.fragment] = moved

    def _swap(self, fragment: int, values: Tensor) -> Tensor | None:
        if self._handover and self.gives:
            write_atomically(
                self._handover / str(fragment), values.numpy().tobytes(), durable=False
            )
        elif self._handover:
            with suppress(FileNotFoundError):
                blob = (self._handover / str(fragment)).read_bytes()
                return torch.frombuffer(bytearray(blob), dtype=torch.float32)
        return None


class _Shunning(Sync):
    def merge(self, index: int, merged: dict[str, Contribution]) -> Reduced:
        return super().merge(index, {key: e for key, e in merged.items() if key == self._me})


class Cheater(Contributor):
    def __init__(
        self,
        peer: Peer,
        inner_loop: Shirker,
        thread: TrainingThread,
        cheat: Cheat,
        handover: Path | None = None,
    ) -> None:
        weights = partial(Forger, peer=peer, shirker=inner_loop, handover=handover)
        super().__init__(peer, inner_loop, thread, weights)
        self._shirker, self._cheat = inner_loop, cheat
        if cheat.shuns:
            peer.follower.make_sync = _Shunning

    async def begin(self, number: int) -> None:
        self._shirker.cheat = self._cheat.in_round(number)
        await super().begin(number)

    async def contribute(self, round: Round) -> Signed[Manifest] | None:
        manifest = await super().contribute(round)
        if manifest and manifest.message.trace and self._shirker.cheat.hides_trace:
            self._peer.store.remove(manifest.message.trace.digest)
        self._shirker.cheat = self._cheat.in_round(round.number + 1)
        return manifest


def cheater_for(
    kind: str, name: str, home: Path, peer: Peer, inner_loop: Shirker, thread: TrainingThread
) -> Cheater:
    if kind != TWIN:
        return Cheater(peer, inner_loop, thread, CHEATS[kind])
    handover = home / "twins" / peer.run.id[:12] / name.removesuffix(SIBLING_SUFFIX)
    handover.mkdir(parents=True, exist_ok=True)
    gives = name.endswith(SIBLING_SUFFIX)
    twin = Cheater(peer, inner_loop, thread, Cheat() if gives else CHEATS[kind], handover)
    assert isinstance(twin.weights, Forger)
    twin.weights.gives = gives
    return twin


async def build_cheater(kind: str, peer: Peer, shards: ShardCache, settings: NodeSettings) -> Miner:
    honest, thread = await build_inner_loop(peer, shards, settings)
    inner_loop, name = Shirker(honest.trainer, honest.pages), str(settings.wallet.hotkey)
    return Miner(peer, cheater_for(kind, name, settings.home, peer, inner_loop, thread), shards)
