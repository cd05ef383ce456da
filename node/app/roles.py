"""Building a miner or a validator on top of a peer."""

import asyncio
from collections.abc import Awaitable, Callable

import torch

from node.miner.contributor import Contributor
from node.miner.inner_loop import InnerLoop
from node.miner.loop import Miner
from node.miner.training_thread import BackgroundTrainingThread
from node.owner.recipes import footprint
from node.system import quotas
from node.system.settings import NodeSettings, RoleName
from protocol.base.platform.linux import usable_cores
from protocol.peer import Peer, Role
from protocol.state.shard_cache import ShardCache
from protocol.training.data.pages import PageStream
from protocol.training.devices import choose_device
from protocol.training.model.causal_lm import size_of
from protocol.training.parallel import open_scorer, open_trainer
from validator.loop import Validator

BuildRole = Callable[[Peer, ShardCache, NodeSettings], Awaitable[Role]]

ONE_THREAD_PARAMETERS = 10_000_000
"""Below this a second thread gains little, and loses much when nodes share a machine."""


async def build_role(peer: Peer, shards: ShardCache, settings: NodeSettings) -> Role:
    await asyncio.to_thread(make_room, peer, settings)
    if settings.role is RoleName.VALIDATOR:
        set_threads(size_of(peer.config).total, settings)
        inner = peer.run.spec.inner
        scorer = await asyncio.to_thread(open_scorer, peer.config, inner, settings.local)
        return Validator(peer, scorer, shards)
    inner_loop, thread = await build_inner_loop(peer, shards, settings)
    contributor = Contributor(peer, inner_loop, thread)
    return Miner(peer, contributor, shards, publish_weights=settings.publish_weights)


async def build_inner_loop(
    peer: Peer, shards: ShardCache, settings: NodeSettings
) -> tuple[InnerLoop, BackgroundTrainingThread]:
    set_threads(size_of(peer.config).total, settings)
    trainer = await asyncio.to_thread(
        open_trainer, peer.config, peer.run.spec.inner, settings.local
    )
    pages = PageStream(shards.corpus, peer.me)
    return InnerLoop(trainer, pages), BackgroundTrainingThread()


def make_room(peer: Peer, settings: NodeSettings) -> None:
    """Give the syncs' arithmetic the card, and passing copies half of the host's spare memory."""
    spec, size, device = peer.run.spec, size_of(peer.config), choose_device(settings.local.device)
    if device.type == "cuda":  # Of the other kinds of device, some round subnormal values to zero.
        peer.rule.card = device
    gpus = 0 if device.type == "cpu" else settings.gpus
    spare = quotas.memory_bytes() - footprint.host_bytes(spec, size, settings.role, gpus=gpus)
    peer.state.scratch.allowance = footprint.scratch_bytes(spec, size) + max(spare, 0) / 2


def set_threads(parameters: int, settings: NodeSettings) -> None:
    small = parameters < ONE_THREAD_PARAMETERS
    if threads := settings.threads or int(small):
        torch.set_num_threads(threads)
    elif settings.gpus > 1 and settings.local.device != "cpu":
        # torchrun leaves each rank one thread, and ours takes the outer step for them all.
        cores = int(min(usable_cores(), quotas.cpu_quota()))
        torch.set_num_threads(max(cores - settings.gpus, 1))
