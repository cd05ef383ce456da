"""Building a miner or a validator on top of a peer."""

import asyncio
from collections.abc import Awaitable, Callable

import torch

from node.miner.contributor import Contributor
from node.miner.inner_loop import InnerLoop
from node.miner.loop import Miner
from node.miner.training_thread import BackgroundTrainingThread
from node.system.settings import NodeSettings, RoleName
from protocol.peer import Peer, Role
from protocol.state.shard_cache import ShardCache
from protocol.training.data.pages import PageStream
from protocol.training.evaluator import Evaluator
from protocol.training.model.causal_lm import size_of
from protocol.training.parallel import open_trainer
from validator.loop import Validator

BuildRole = Callable[[Peer, ShardCache, NodeSettings], Awaitable[Role]]

ONE_THREAD_PARAMETERS = 10_000_000
"""Below this a second thread gains little, and loses much when nodes share a machine."""


async def build_role(peer: Peer, shards: ShardCache, settings: NodeSettings) -> Role:
    if settings.role is RoleName.VALIDATOR:
        set_threads(size_of(peer.config).total, settings)
        evaluator = await asyncio.to_thread(Evaluator, peer.config, settings.local)
        return Validator(peer, evaluator, shards)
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


def set_threads(parameters: int, settings: NodeSettings) -> None:
    small = parameters < ONE_THREAD_PARAMETERS
    if threads := settings.threads or int(small):
        torch.set_num_threads(threads)
