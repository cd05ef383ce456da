"""Miners that fail on purpose, for `node demo --add`. Each is the honest miner with one thing
changed. Run as `python -m node.devnet.misbehaving.miners KIND HOME NAME`."""

import asyncio
import os
import signal
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from node.app.roles import build_inner_loop, set_threads
from node.app.runtime import run_node
from node.devnet.access import open_devnet
from node.devnet.misbehaving.cheating import build_cheater
from node.devnet.misbehaving.cheats import CHEATS
from node.devnet.misbehaving.liars import LIARS, build_liar
from node.devnet.misbehaving.reducers import REDUCERS
from node.miner.contributor import Contributor
from node.miner.local_weights import LocalWeights
from node.miner.loop import Miner
from node.system.logs import set_up_logging
from node.system.settings import NodeSettings, RoleName, WalletChoice
from node.system.signals import run_program, run_until_stopped
from protocol.messages import Manifest, Signed
from protocol.peer import Peer, Role
from protocol.run import Round
from protocol.state.shard_cache import ShardCache
from protocol.swarm.requests import Kind, Request
from protocol.sync.sync import Progress, Source
from protocol.training.evaluator import Evaluator


async def _never(caller: str, request: Request) -> bytes:
    return await asyncio.Future[bytes]()


class _Mute:
    """Says that it has work, and never sends any."""

    def __init__(self, source: Source) -> None:
        self._source = source

    @property
    def has_work(self) -> bool:
        return self._source.has_work

    async def progress(self, fragment: int) -> Progress:
        return await asyncio.Future[Progress]()


class Stalling(Miner):
    async def start(self) -> None:
        self.peer.rpc.on(Kind.CONTRIBUTION, _never)
        self.peer.rpc.on(Kind.RESULT, _never)
        self.peer.follower.source = _Mute(self.contributor.weights)
        await super().start()


class Crashing(Stalling):
    """Dies once it has announced. A coordinator may be quicker, so it sends nothing before."""

    async def announce(self, round: Round, manifest: Signed[Manifest] | None) -> None:
        if manifest is None:
            return
        async with self.peer.clock.until(round.close - 2):
            await super().announce(round, manifest)
        os.kill(os.getpid(), signal.SIGKILL)


class Idle(Contributor):
    async def begin(self, number: int) -> None:
        """It never trains."""

    async def contribute(self, round: Round) -> None:
        return None


class _NotANumber(LocalWeights):
    async def progress(self, fragment: int) -> Progress:
        progress = await super().progress(fragment)
        if progress.values is None:
            return progress
        return progress._replace(values=progress.values * float("nan"))


KINDS: dict[str, tuple[type[Miner], Callable[..., Contributor]]] = {
    "crash": (Crashing, Contributor),
    "stall": (Stalling, Contributor),
    "idle": (Miner, Idle),
    "nan": (Miner, partial(Contributor, weights=_NotANumber)),
    **{kind: (miner, Contributor) for kind, miner in REDUCERS.items()},
}


def main(kind: str, home: str, name: str) -> None:
    async def build(peer: Peer, shards: ShardCache, settings: NodeSettings) -> Role:
        if kind in LIARS:
            set_threads(peer.rule.layout.size, settings)
            return build_liar(kind, peer, Evaluator(peer.config, settings.local), shards)
        if kind in CHEATS:
            return await build_cheater(kind, peer, shards, settings)
        miner, contributor = KINDS[kind]
        inner_loop, thread = await build_inner_loop(peer, shards, settings)
        return miner(peer, contributor(peer, inner_loop, thread), shards)

    set_up_logging()
    wallet = WalletChoice(hotkey=name)
    role = RoleName.VALIDATOR if kind in LIARS else RoleName.MINER
    settings = NodeSettings(role, Path(home), wallet=wallet, threads=1)
    run_until_stopped(run_node(settings, open_devnet, build))


if __name__ == "__main__":
    run_program(lambda: main(*sys.argv[1:]))
