"""The cheats as real peers: the honest miner, with its pace, pages, claims and payloads changed."""

import asyncio
import io
import math
import random
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from statistics import median_low

import torch
from torch import Tensor

from node.app.roles import build_inner_loop
from node.devnet.demo.peers import SIBLING_SUFFIX, TWIN
from node.devnet.misbehaving.cheats import CHEATS, Cheat, Seen, decode
from node.miner.contributor import Contributor
from node.miner.inner_loop import Claims, InnerLoop, within
from node.miner.loop import Miner
from node.miner.training_thread import TrainingThread
from node.system.settings import NodeSettings
from protocol.base.errors import InvalidError, UnavailableError
from protocol.base.files import write_atomically
from protocol.messages import Manifest, Signed
from protocol.messages.parts import open_part
from protocol.messages.reduction import open_manifest
from protocol.peer import Peer
from protocol.run import Round
from protocol.state.archive import CONTRIBUTIONS, round_path
from protocol.state.shard_cache import ShardCache
from protocol.training.data.pages import PageStream
from protocol.training.steps import InnerTrainer
from protocol.training.trainer import Trainer

FIRST_CLAIM = 20
"""Pages that one who never trains claims, until a seal shows what the others do."""
STEP_RMS = 0.15
"""About how far an inner step moves a weight, in learning rates."""
MOST_RECEIPTS_BYTES = 2**22
"""A claim with more could not be announced within the demo's deadline."""
_MAX_LOOT = 2**28


class Shirker(InnerLoop):
    """Rests between its steps, and claims pages that it never read."""

    def __init__(self, trainer: InnerTrainer, pages: PageStream) -> None:
        super().__init__(trainer, pages)
        self.cheat = Cheat()
        self.usual_pages = FIRST_CLAIM
        self._now = asyncio.get_running_loop().time
        self._rests_until = 0.0
        self._guess = random.Random(0).randbytes

    def step(self) -> bool:
        began, busy = self._now(), self.cheat.effort * self.cheat.boast
        if not busy or began < self._rests_until:
            return False
        stepped = super().step()
        self._rests_until = began + (self._now() - began) / busy
        return stepped

    def take_claims(self) -> tuple[Claims, bytes]:
        """For the pages that it never read, it guesses the receipts."""
        trained, true = super().take_claims()
        claims = {} if self._block is None else {self._block: self.usual_pages}
        if self.cheat.effort:
            claims = {block: round(pages / self.cheat.effort) for block, pages in trained.items()}
        if self.book is None:
            return claims, b""
        size, stream = self.book.page_bytes, io.BytesIO(true)
        claims = within(claims, MOST_RECEIPTS_BYTES // size)
        known = {block: stream.read(pages * size) for block, pages in trained.items()}
        return claims, b"".join(
            (known.get(block, b"") + self._guess(pages * size))[: pages * size]
            for block, pages in claims.items()
        )

    def return_claims(self, claims: Mapping[int, int], receipts: bytes) -> None:
        """Drops them: they are inflated already, and `take_claims` would inflate them again."""

    def _reseed(self, block: int) -> None:
        if self.cheat.wrong_pages:
            self.pages.reseed(block, self._block_hash, self.claims.get(block, 0))
        else:
            super()._reseed(block)

    def _train(self, page: Tensor) -> Tensor | None:
        assert isinstance(self.trainer, Trainer)
        return self.cheat.step(self.trainer, self.steps, page, self._rate_factor, self._salt)


class Cheater(Contributor):
    def __init__(
        self, peer: Peer, inner_loop: Shirker, thread: TrainingThread, cheat: Cheat
    ) -> None:
        parts = (peer.run, peer.signer, peer.clock, peer.view, peer.state, peer.journal)
        super().__init__(*parts, peer.settings.folder, inner_loop, thread)
        self.peer = peer
        self.stolen: Tensor | None = None
        self._shirker = inner_loop
        self._cheat = cheat
        self._generator = torch.Generator().manual_seed(int(peer.signer.secret("cheat")[:15], 16))

    async def begin(self, number: int) -> None:
        self._shirker.cheat = self._cheat.in_round(number)
        await super().begin(number)

    async def contribute(self, round: Round) -> Signed[Manifest] | None:
        if roster := self.peer.state.head.message.roster:
            tokens = median_low(member.tokens for member in roster)
            self._shirker.usual_pages = tokens // self.peer.run.spec.inner.page_tokens
        if self._cheat.forge:
            with suppress(UnavailableError, InvalidError):
                self.stolen = await self.steal(round)
        manifest = await super().contribute(round)
        self._shirker.cheat = self._cheat.in_round(round.number + 1)
        return manifest

    async def steal(self, round: Round) -> Tensor | None:
        """Another member's contribution to the last round, from the Hub."""
        peer, seal = self.peer, self.peer.state.head.message
        path = round_path(seal.round, CONTRIBUTIONS)
        file = io.BytesIO(await peer.archive.read(await peer.archive.latest(), path, _MAX_LOOT))
        for member in seal.roster:
            manifest = open_manifest(peer.rule, seal, member, file.read(member.manifest.length))
            payloads = []
            for index, ref in enumerate(manifest.parts):
                blob = file.read(ref.length)
                payloads.append(bytes(open_part(blob, seal.run, seal.round, member.hotkey, index)))
            if member.hotkey != peer.me:
                return decode(peer.rule, payloads)
        return None

    def encode(self, round: Round, local: Tensor) -> list[bytes]:
        rule, honest = self.peer.rule, super().encode(round, local)
        seen = Seen(
            decode(rule, honest), self._norm(), self._generator, self._result(), self.stolen
        )
        return self._cheat.in_round(round.number).payloads(rule, honest, seen)

    def _norm(self) -> float:
        if self.stolen is not None:
            return float(self.stolen.norm())
        step = STEP_RMS * self.peer.run.spec.inner.learning_rate
        return step * self._shirker.usual_pages * math.sqrt(self.peer.rule.layout.size)

    def _result(self) -> Tensor | None:
        peer, reduced = self.peer, self.peer.state.head.message.reduced
        if not reduced or not all(peer.store.has(ref.digest) for ref in reduced):
            return None
        parts = (peer.store.get(ref.digest) for ref in reduced)
        return torch.cat([peer.rule.decode_result(index, part) for index, part in enumerate(parts)])


class Sibling(Cheater):
    """Of two twins, the one that trains. It leaves each update where the other finds it."""

    def __init__(
        self, peer: Peer, inner_loop: Shirker, thread: TrainingThread, handover: Path
    ) -> None:
        super().__init__(peer, inner_loop, thread, Cheat())
        self._handover = handover

    def encode(self, round: Round, local: Tensor) -> list[bytes]:
        payloads = super().encode(round, local)
        update = decode(self.peer.rule, payloads).numpy().tobytes()
        write_atomically(self._handover / str(round.number), update)
        (self._handover / str(round.number - 1)).unlink(missing_ok=True)
        return payloads


class Twin(Cheater):
    def __init__(
        self, peer: Peer, inner_loop: Shirker, thread: TrainingThread, handover: Path
    ) -> None:
        super().__init__(peer, inner_loop, thread, CHEATS[TWIN])
        self._handover = handover

    async def steal(self, round: Round) -> Tensor | None:
        path = self._handover / str(round.number)
        async with self.peer.clock.until(round.close):
            while not path.exists():
                await asyncio.sleep(0.02)
            return torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.float32)
        return None


async def build_cheater(kind: str, peer: Peer, shards: ShardCache, settings: NodeSettings) -> Miner:
    honest, thread = await build_inner_loop(peer, shards, settings)
    honest.pages.close()
    inner_loop = Shirker(honest.trainer, PageStream(shards.corpus, CHEATS[kind].pages_of(peer.me)))
    name = str(settings.wallet.hotkey)
    return Miner(peer, cheater_for(kind, name, settings.home, peer, inner_loop, thread), shards)


def cheater_for(
    kind: str, name: str, home: Path, peer: Peer, inner_loop: Shirker, thread: TrainingThread
) -> Cheater:
    if kind != TWIN:
        return Cheater(peer, inner_loop, thread, CHEATS[kind])
    handover = home / "twins" / peer.run.id[:12] / name.removesuffix(SIBLING_SUFFIX)
    handover.mkdir(parents=True, exist_ok=True)
    return (Sibling if name.endswith(SIBLING_SUFFIX) else Twin)(peer, inner_loop, thread, handover)
