"""A miner whose model, optimizer and data are somebody else's training loop.

That loop is the training thread. It calls in after each step, and only then do we touch its
weights. The round is the same as any miner's.
"""

import asyncio
import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from node.miner.contributor import Contributor
from node.miner.inner_loop import LocalWork
from node.miner.loop import Miner
from node.miner.training_thread import BackgroundTrainingThread
from protocol.base.errors import OperatorError
from protocol.base.tasks import Signal
from protocol.messages import Manifest, Signed
from protocol.peer import Peer
from protocol.run import Round
from protocol.state.shard_cache import ShardCache
from protocol.training.model.causal_lm import shapes, unflatten
from protocol.training.model.custom import first_difference
from protocol.training.steps import NO_STEPS, LocalModel, StepStats


def trained_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """In flat order, and named as if the model were not compiled."""
    named = {name.replace("_orig_mod.", ""): value for name, value in model.named_parameters()}
    trained = {name: named[name] for name in sorted(named) if named[name].requires_grad}
    for name, value in trained.items():
        if nn.parameter.is_lazy(value) or value.is_meta or not value.is_floating_point():
            raise OperatorError(
                f"the model's {name!r} holds no real numbers yet, or complex ones; give it its "
                "first weights, or freeze it"
            )
    if not (trained := {name: value for name, value in trained.items() if value.numel()}):
        raise OperatorError("the model has no parameter that requires a gradient; unfreeze some")
    return trained


class OwnTrainer(LocalModel):
    """The optimizer stays its owner's, to save and to restore."""

    def __init__(self, model: nn.Module) -> None:
        self._parameters = trained_parameters(model)
        self.shapes = {name: tuple(value.shape) for name, value in self._parameters.items()}
        self._steps = self._losses = 0
        self._loss: Tensor | float = 0.0

    def note_step(self, loss: Tensor | float | None) -> None:
        """The sum stays on the device, so that no step waits for its own loss."""
        self._steps += 1
        if loss is not None:
            self._losses += 1
            self._loss += loss.detach().float().mean() if isinstance(loss, Tensor) else loss

    def take_stats(self) -> StepStats:
        if not self._steps:
            return NO_STEPS
        loss = float(self._loss) / self._losses if self._losses else math.nan
        stats = StepStats(self._steps, self._steps, loss, math.nan)
        self._steps = self._losses = 0
        self._loss = 0.0
        return stats

    def read_weights(self, out: Tensor) -> None:
        for name, view in unflatten(out, self.shapes).items():
            view.copy_(self._parameters[name].detach())

    def snapshot_weights(self, out: Tensor) -> Callable[[], None]:
        self.read_weights(out)
        return lambda: None

    @torch.no_grad()
    def write_weights(self, flat: Tensor) -> None:
        for name, view in unflatten(flat, self.shapes).items():
            self._parameters[name].copy_(view)

    @torch.no_grad()
    def add_to_weights(self, flat_delta: Tensor) -> None:
        for name, view in unflatten(flat_delta, self.shapes).items():
            self._parameters[name].add_(view.to(self._parameters[name].device))

    def optimizer_state(self, spare: dict[str, Tensor] | None = None) -> dict[str, Tensor]:
        return {}

    def load_optimizer_state(self, state: Mapping[str, Tensor]) -> None:
        pass

    def reset_optimizer(self) -> None:
        pass

    def close(self) -> None:
        pass


class OwnLoop(LocalWork):
    """It claims steps as any miner claims pages, though nobody can rebuild them."""

    def count_step(self) -> None:
        if self._block is not None:
            self.claims[self._block] = self.claims.get(self._block, 0) + 1
            self.steps += 1


class OwnThread(BackgroundTrainingThread):
    """Work waits until the training loop calls `take_turn`."""

    def start(self, step: Callable[[], bool]) -> None:
        pass

    def take_turn(self, wait_seconds: float = 0.0) -> None:
        while self._do_work(wait_seconds):
            wait_seconds = 0.0


class OwnMiner(Miner):
    def __init__(self, peer: Peer, contributor: Contributor, shards: ShardCache) -> None:
        super().__init__(peer, contributor, shards)
        self.has_started = self.has_finished = False
        self._is_merging = False
        self._changed = Signal()

    async def start(self) -> None:
        await super().start()
        self.has_started = True

    async def contribute(self, round: Round) -> Signed[Manifest] | None:
        self._is_merging = True
        return await super().contribute(round)

    async def play_round(self, round: Round) -> None:
        try:
            await super().play_round(round)
        finally:
            self._is_merging = False
            self._changed.notify()

    async def finish(self) -> None:
        await super().finish()
        weights, trainer = await self.global_weights(), self.contributor.inner_loop.trainer
        await self.contributor.thread.between_steps(lambda: trainer.write_weights(weights))
        self.has_finished = True
        self._changed.notify()

    async def hand_in(self) -> None:
        """With no more steps coming, wait until those that were taken have had their round."""
        inner_loop = self.contributor.inner_loop
        await self._changed.wait_for(
            lambda: self.has_finished or not (self._is_merging or inner_loop.claims)
        )

    async def global_weights(self) -> Tensor:
        state = self.peer.state
        with state.store.holding((head := state.head.message).pieces):
            return await asyncio.to_thread(state.weights, head)


def check_own_model(peer: Peer, trainer: OwnTrainer) -> None:
    if difference := first_difference(trainer.shapes, shapes(peer.config)):
        raise OperatorError(
            f"this model is not the run's: {difference}; build it as the host did, with the same "
            "parameters frozen"
        )
    if peer.run.spec.incentives.audits:
        raise OperatorError(
            "this run audits its miners' pages, which a loop with its own data would fail; mine "
            "with `node run`, or host a run with `incentives.audits: 0`"
        )
