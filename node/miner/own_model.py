"""A miner whose model, optimizer and data are somebody else's training loop.

That loop is the training thread. It calls in after each step, and only then do we touch its
weights. The round is the same as any miner's.
"""

import asyncio
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig

from node.miner.contributor import Contributor
from node.miner.inner_loop import LocalWork
from node.miner.loop import Miner
from node.miner.own_access import Access
from node.miner.own_tensors import (
    Inventory,
    check_computed_alike,
    check_same_model,
    run_tensors,
    trained_parameters,
)
from node.miner.own_watch import Watch, check_finite
from node.miner.training_thread import BackgroundTrainingThread
from protocol.base.errors import InvalidError, OperatorError, UnavailableError
from protocol.base.tasks import first_of
from protocol.messages import open_signed
from protocol.messages.records import Record
from protocol.peer import Peer
from protocol.state.shard_cache import ShardCache
from protocol.swarm.requests import Kind, Request
from protocol.training.model.buffers import persistent
from protocol.training.model.causal_lm import shapes
from protocol.training.model.custom import STATISTICS, CustomConfig, Shapes
from protocol.training.steps import NO_STEPS, LocalModel, StepStats, overlaps
from protocol.update.layout import Span

log = logging.getLogger(__name__)


class _Overlap(NamedTuple):
    name: str
    own: Tensor
    part: slice
    """Of that tensor, flattened."""
    inside: slice
    """Of the stretch."""
    sent: Tensor | None
    """Only for a statistic."""


class OwnTrainer(LocalModel):
    """The optimizer stays its owner's, to save and to restore."""

    def __init__(self, model: nn.Module, access: Access | None = None) -> None:
        self._model, self._access = model, access or Access()
        self._parameters = trained_parameters(model)
        self._watch = Watch(model, self._parameters)
        self._shapes: Shapes = {k: tuple(v.shape) for k, v in self._parameters.items()}
        self._config = CustomConfig()
        self._steps = self._losses = 0
        self._loss: Tensor | float = 0.0
        self._sent = torch.empty(0)
        """The statistics as they were last read, or NaN where they have been moved since."""
        self.public: Callable[[Span], Tensor] = lambda span: torch.zeros(span.size)
        """The run's public weights, as of the last delta."""

    def adopt(self, config: PretrainedConfig, base: Path) -> None:
        """Check that the model is the run's, and give it the run's frozen tensors."""
        entries, values = run_tensors(config, base)
        trained = {name: tuple(value.shape) for name, value in self._parameters.items()}
        check_same_model(trained, {k: v for k, v in entries.items() if v.kind == "trained"})
        self._shapes = shapes(config)
        self._config = config if isinstance(config, CustomConfig) else CustomConfig()
        self._sent = torch.full(self._shapes.get(STATISTICS, (0,)), math.nan)
        if isinstance(config, CustomConfig) and config.version == 1:
            self._warn_of_unshared()
            return
        check_same_model((own := Inventory(self._model)).shapes, entries)
        values = {name: value for name, value in values.items() if name in own.tensors}
        for name, value in values.items():
            if entries[name].kind == "checked":
                check_computed_alike(name, own.tensors[name], value)
        for name, value in values.items():
            if entries[name].kind == "frozen":
                whole = slice(0, value.numel())
                self._access.write(name, own.tensors[name], whole, value.flatten())
        self._watch.follow(self._config.statistics, filter(own.saved_as.get, values))

    def note_step(self, loss: Tensor | float | None) -> None:
        """The sum stays on the device, so that no step waits for its own loss."""
        self._watch.check_step()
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

    def check(self) -> None:
        """Raises unless the model is still the run's."""
        self._watch.check_all()

    def read_weights(self, out: Tensor, start: int = 0) -> None:
        self._watch.check_when_due()
        for name, own, part, inside, sent in self._within(start, len(out)):
            out[inside] = self._access.read(name, own, part)
            if sent is not None:
                sent.copy_(out[inside])
        if not math.isfinite(out.sum()):
            for each in self._within(start, len(out)):
                check_finite(each.name, out[each.inside])

    def write_weights(self, flat: Tensor, start: int = 0) -> None:
        for name, own, part, inside, sent in self._within(start, len(flat)):
            self._access.write(name, own, part, flat[inside])
            if sent is not None:
                sent.fill_(math.nan)

    def add_to_weights(self, flat_delta: Tensor, start: int = 0) -> None:
        """Statistics are measurements, and another member's are no progress to add to ours. So
        they move only after they were sent, and go by the run's values, not by the delta."""
        for name, own, part, inside, sent in self._within(start, len(flat_delta)):
            if sent is None:
                self._access.add(name, own, part, flat_delta[inside])
            else:
                now = self._access.read(name, own, part).cpu().double()
                mean = self.public(Span(start + inside.start, start + inside.stop))
                self._access.write(name, own, part, _carried(now, sent, mean))
                sent.fill_(math.nan)

    def reset_optimizer(self) -> None:
        pass

    def close(self) -> None:
        pass

    def _within(self, start: int, length: int) -> Iterator[_Overlap]:
        """The model's tensors in that stretch of the flat weights."""
        sizes = {key: (entry.size,) for key, entry in self._config.statistics.items()}
        for name, inside, part in overlaps(self._shapes, start, length):
            if name != STATISTICS:
                yield _Overlap(name, self._parameters[name], part, inside, None)
                continue
            for key, at, its in overlaps(sizes, part.start, part.stop - part.start):
                place = slice(inside.start + at.start, inside.start + at.stop)
                yield _Overlap(key, self._watch.statistic(key), its, place, self._sent[part][at])

    def _warn_of_unshared(self) -> None:
        held = (*self._model.named_parameters(), *persistent(self._model).items())
        if own := [name for name, value in held if not value.requires_grad]:
            log.warning(
                "this run's spec is from a release that shared no frozen parameters or buffers, so "
                "%r stays each member's own, and the checkpoint lacks it; write the spec again, "
                "and host a new run",
                own[0],
            )


def _carried(now: Tensor, sent: Tensor, mean: Tensor) -> Tensor:
    """The members' mean, with what the loop has measured since it sent its own. A value that has
    fallen towards zero is scaled and not shifted, since a variance must stay positive."""
    has_fallen = (now >= 0) & (now < sent) & (mean >= 0) & (mean < sent)
    moved = torch.where(has_fallen, now / sent * mean, now - sent + mean)
    return torch.where(sent.isnan(), now, moved)


class OwnLoop(LocalWork):
    """It claims steps as any miner claims pages, though nobody can rebuild them. We cannot make it
    rest, so steps beyond the run's limit are only left unclaimed."""

    def count_step(self) -> None:
        with self.lock:
            if self._block is not None and not self.is_at_limit():
                self.claims[self._block] = self.claims.get(self._block, 0) + 1
            self.steps += 1


class OwnThread(BackgroundTrainingThread):
    """Work waits until the training loop calls `take_turn`."""

    _tend: Callable[[], None] | None = None

    def start(self, tend: Callable[[], None], step: Callable[[], bool]) -> None:
        self._tend = tend

    def take_turn(self, wait_seconds: float = 0.0) -> None:
        while self._do_work(wait_seconds):
            wait_seconds = 0.0
        if self._tend:
            self._tend()


class OwnMiner(Miner):
    def __init__(self, peer: Peer, contributor: Contributor, shards: ShardCache) -> None:
        super().__init__(peer, contributor, shards)
        self.has_started = self.has_finished = False

    async def start(self) -> None:
        peer = self.peer
        coordinators = peer.run.spec_for(peer.run.round_at(peer.clock.block)).coordinators
        async with peer.clock.until(peer.clock.block + peer.run.spec.blocks_per_round):
            await first_of(*map(self._reach_tip_of, coordinators))
        await super().start()
        self.has_started, self.has_finished = True, False

    async def finish(self) -> None:
        await super().finish()
        weights, trainer = await self.global_weights(), self.contributor.inner_loop.trainer

        def end() -> None:
            """In one turn, so that the loop takes no step between the two."""
            trainer.write_weights(weights)
            self.has_finished = True

        await self.contributor.thread.between_steps(end)

    async def hand_in(self) -> None:
        """With no more steps coming, wait until those that were taken are in a seal."""
        self.contributor.inner_loop.is_leaving = True
        while not self.has_finished and self.contributor.has_unsealed:
            await self.peer.clock.pause()

    async def global_weights(self) -> Tensor:
        state = self.peer.state
        with state.store.holding((head := state.head.message).pieces):
            return await asyncio.to_thread(state.weights, head)

    async def _reach_tip_of(self, coordinator: str) -> None:
        """So that the loop begins with what was merged since the seal, which may be its own."""
        peer = self.peer
        while True:
            with suppress(UnavailableError, InvalidError):
                blob = await peer.rpc.poll(coordinator, Request(Kind.RECORD), Record.LIMIT)
                number = open_signed(Record, blob, peer.run.id).message.number
                break
            await peer.clock.pause()
        await peer.log.changed.wait_for(lambda: peer.log.base and peer.log.tip.number >= number)


def check_unaudited(peer: Peer) -> None:
    if peer.run.spec.is_replayed:
        raise OperatorError(
            "this run audits its miners' pages, which a loop with its own data would fail; mine "
            "with `node run`, or host a run with `incentives.audits: 0`"
        )
