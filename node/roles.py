"""Building a miner or a validator on top of a peer."""

import asyncio
from collections.abc import Awaitable, Callable

import torch

from node.miner.contributor import Contributor
from node.miner.learner import Learner
from node.miner.loop import Miner
from node.miner.stepping import ThreadStepper
from node.settings import NodeSettings, RoleName
from protocol.corpus import ShardCache
from protocol.peer import Peer, Role
from protocol.training.devices import choose_device
from protocol.training.evaluator import Evaluator
from protocol.training.pages import PageStream
from protocol.training.parallel import open_trainer
from validator.bench import Bench
from validator.loop import Validator

BuildRole = Callable[[Peer, ShardCache, NodeSettings], Awaitable[Role]]

ONE_THREAD_PARAMETERS = 10_000_000
"""Below this a second thread gains little, and loses much when nodes share a machine."""


async def build_role(peer: Peer, shards: ShardCache, settings: NodeSettings) -> Role:
    if settings.role is RoleName.VALIDATOR:
        set_threads(peer.rule.layout.size, settings)
        evaluator = await asyncio.to_thread(Evaluator, peer.config, settings.local)
        return Validator(peer, Bench(peer, evaluator, shards.corpus))
    learner, stepper = await build_learner(peer, shards, settings)
    contributor = Contributor(peer, learner, stepper)
    return Miner(contributor, shards, publish_weights=settings.publish_weights)


async def build_learner(
    peer: Peer, shards: ShardCache, settings: NodeSettings
) -> tuple[Learner, ThreadStepper]:
    set_threads(peer.rule.layout.size, settings)
    on_gpu = choose_device(settings.local.device).type == "cuda"
    trainer = await asyncio.to_thread(
        open_trainer, peer.config, peer.run.spec.inner, settings.local
    )
    pages = PageStream(shards.corpus, peer.me, pin=on_gpu)
    return Learner(trainer, pages), ThreadStepper()


def set_threads(parameters: int, settings: NodeSettings) -> None:
    small = parameters < ONE_THREAD_PARAMETERS
    if threads := settings.threads or int(small):
        torch.set_num_threads(threads)
