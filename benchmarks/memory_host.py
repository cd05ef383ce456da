"""The peak of the host's memory, in real nodes of a private run: a validator and two miners.

A card is stood in for by shared memory, which is not counted, and by steps that only move weights.
The hosts are told that they have no memory to spare, so passing copies go to disk. Two miners is
the worst case, since each then reduces half of a fragment. Nobody is replayed.
"""

import asyncio
import mmap
import tempfile
import threading
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import torch
from torch import Tensor
from transformers import PretrainedConfig

from benchmarks.round_hosts import Place, run_together
from node.app import roles
from node.app.runtime import run_node
from node.backends import backend_for
from node.host import hosting
from node.host.members import invite
from node.host.start import open_premises
from node.owner.recipes import footprint
from node.system.home import Home
from node.system.settings import NodeSettings, RoleName, Target
from protocol.peer import Peer, Role
from protocol.spec import RunSpec
from protocol.state.shard_cache import ShardCache
from protocol.training.config import LocalConfig
from protocol.training.model.causal_lm import size_of
from protocol.training.steps import InnerTrainer, StepStats, Tally
from tests.protocol.clients.p2p.peers import free_port

ROUNDS = 2
_STEP_SECONDS = 0.25
_PATIENCE_SECONDS = 1800

Figures = dict[str, float]
Tell = Callable[[Figures], None]


class _Card(InnerTrainer):
    def __init__(self, config: PretrainedConfig, *_: object) -> None:
        room = mmap.mmap(-1, 4 * size_of(config).parameters)
        self._flat = torch.frombuffer(room, dtype=torch.float32)
        self._tally = Tally(self._flat.device)

    def step(self, page: Tensor, rate_factor: float) -> None:
        time.sleep(_STEP_SECONDS)
        self._flat[::4099] += 1e-3 * torch.randn(len(self._flat[::4099]))
        self._tally.add(page, torch.ones(()), torch.ones(()))

    def take_stats(self) -> StepStats:
        return self._tally.take()

    def read_weights(self, out: Tensor, start: int = 0) -> None:
        out.copy_(self._flat[start:][: len(out)])

    def write_weights(self, flat: Tensor, start: int = 0) -> None:
        self._flat[start:][: len(flat)] = flat

    def add_to_weights(self, flat_delta: Tensor, start: int = 0) -> None:
        self._flat[start:][: len(flat_delta)] += flat_delta

    def refresh_factors(self, rows: Tensor, fresh: bool = False) -> None:
        pass

    def reset_optimizer(self) -> None:
        pass

    def close(self) -> None:
        pass


def measure(model: Mapping[str, Any], round_seconds: float) -> dict[str, Figures]:
    """By role, bytes beyond what Python and its imports take: the `peak`, and what is `planned`."""
    with tempfile.TemporaryDirectory() as name:
        home = Home.open((folder := Path(name)) / "host")
        (text := folder / "text.txt").write_text(" ".join(map(str, range(200_000))))
        document = {
            "version": 3,
            "name": "memory",
            "model": model,
            "data": {"path": str(text)},
            "inner": {"optimizer": "kron", "batch_size": 1, "sequence_length": 16},
            "incentives": {"audits": 0, "check_rows": 0},
            "publish": {"eval_pages": 0},
        }
        settings = hosting.HostSettings(RunSpec.model_validate(document), round_seconds)
        address = ("127.0.0.1", free_port())  # type: ignore[no-untyped-call]
        with open_premises(home, address, None):
            invitations = {n: invite(home, n, RoleName.MINER, 1).encode() for n in ("ada", "bob")}
        jobs = [partial(_host, home, settings)]
        jobs += [partial(_mine, folder / name, each) for name, each in invitations.items()]
        validator, *miners = run_together([(Place(), each) for each in jobs], _PATIENCE_SECONDS)
    return {"miner": max(miners, key=lambda each: each["peak"]), "validator": validator}


def _host(home: Home, settings: hosting.HostSettings, tell: Tell) -> None:
    node = NodeSettings(RoleName.VALIDATOR, home.root, local=LocalConfig("cpu"))
    with open_premises(home, None, None) as premises:
        mock.patch.object(hosting, "build_role", _watching(tell)).start()
        asyncio.run(hosting.host(premises, settings, node))


def _mine(folder: Path, invitation: str, tell: Tell) -> None:
    node = NodeSettings(RoleName.MINER, folder, Target(join=invitation), local=LocalConfig("cpu"))
    asyncio.run(run_node(node, backend_for(node.role), _watching(tell)))


def _watching(tell: Tell) -> Callable[[Peer, ShardCache, NodeSettings], Awaitable[Role]]:
    before = _own_bytes()

    def watch(peer: Peer, role: RoleName) -> None:
        peak, rounds = 0, dict[int, float]()
        while len(rounds) < ROUNDS:
            time.sleep(0.005)
            peak = max(peak, _own_bytes() - before)
            if peer.state.recent and (head := peer.state.head.message).round:
                rounds[head.round] = head.outer_steps
        size, pace = size_of(peer.config), max(rounds.values())
        planned = footprint.swarm_bytes(peer.run.spec, size, role, pace)
        tell({"peak": peak, "planned": planned, "parameters": size.parameters, "outer steps": pace})

    async def build(peer: Peer, shards: ShardCache, settings: NodeSettings) -> Role:
        with mock.patch.multiple(roles, open_trainer=_Card, open_scorer=_Card):
            role = await roles.build_role(peer, shards, settings)
        peer.state.scratch.allowance = footprint.scratch_bytes(peer.run.spec, size_of(peer.config))
        threading.Thread(target=watch, args=(peer, settings.role), daemon=True).start()
        return role

    return build


def _own_bytes() -> int:
    """Without files' pages, which the kernel can drop."""
    memory = psutil.Process().memory_info()
    return int(memory.rss - memory.shared)
