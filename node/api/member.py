"""Taking part in a private run from one's own training loop."""

import importlib
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from node.api.background import Background, StrPath, locate
from node.app.runtime import run_node
from node.backends import backend_for
from node.miner.contributor import Contributor
from node.miner.own_model import OwnLoop, OwnMiner, OwnThread, OwnTrainer, check_unaudited
from node.miner.own_ranks import Ranks, has_ranks
from node.miner.own_tensors import unwrapped
from node.system.settings import Listening, NodeSettings, RoleName, Target
from protocol.base.errors import InvalidError, OperatorError, UnavailableError
from protocol.peer import Peer, Role
from protocol.state.frozen_base import BASE_FILE
from protocol.state.shard_cache import ShardCache
from protocol.training.config import LocalConfig

log = logging.getLogger(__name__)

LEAVING_ROUNDS = 3
"""One to reach the boundary, one to merge in, and one in case that is skipped."""
_TURN_SECONDS = 0.02
_HAS_LEFT = "this member has left the run; call `join` again"
_ERRORS: dict[str | None, type[Exception]] = {
    each.__name__: each for each in (OperatorError, UnavailableError, InvalidError)
}

_joined: set["Member"] = set()


def join(
    model: nn.Module,
    invitation: str | None = None,
    *,
    home: StrPath | None = None,
    port: int | None = None,
) -> "Member":
    """Join a private run, and return once `model` holds the run's weights and buffers.

    The invitation is by default `SWARM_JOIN`, or else the one that `home` last used. Under
    DDP or FSDP2 every rank calls it, and they are one member, with rank 0's arguments.
    """
    settings = partial(_settings, invitation, home, port)
    if has_ranks():
        return RankedMember(Ranks(model), settings)
    return Member(OwnTrainer(unwrapped(model)), settings())


def _settings(invitation: str | None, home: StrPath | None, port: int | None) -> NodeSettings:
    folder, target = locate(home, Target(join=invitation))
    if not target.is_private:
        raise OperatorError(
            "only a private run takes your own model; pass an invitation, or set SWARM_JOIN"
        )
    listening, local = Listening(port=port), LocalConfig("cpu")
    return NodeSettings(RoleName.MINER, folder, target, listening=listening, local=local)


class Member:
    """Made by `join`. Use it from the thread that trains. A `with` block leaves at its end."""

    def __init__(self, trainer: OwnTrainer, settings: NodeSettings) -> None:
        self._trainer, self._thread = trainer, OwnThread()
        self._built: tuple[OwnMiner, OwnLoop] | None = None
        self._has_left = False
        self._in_call = threading.RLock()
        """For the exit of a program that trains in another thread than its main one."""
        self._node = Background(run_node(settings, backend_for(settings.role), self._build))
        _joined.add(self)
        try:
            self._serve_until(lambda: self._built is not None and self._built[0].has_started)
        except BaseException:
            self._stop()
            raise

    def step(self, loss: Tensor | float | None = None) -> None:
        """Call it after each optimizer step. It copies or shifts a fragment of the weights when a
        sync is due, and never waits for the network. The loss is only shown.

        If the model is no longer the run's, or has diverged, it leaves the run and raises.
        """
        _check_process(self._node.is_inherited)
        with self._in_call:
            if self._has_left:
                raise OperatorError(_HAS_LEFT)
            with self._leaving_on_error():
                self._trainer.note_step(loss)
                self._parts[1].count_step()
                self._take_turn()

    def report(self, held_out_loss: Tensor | float) -> None:
        """Give the model's loss on data that you hold out, best once a round or more often.

        The run shows the median of its members' last figures for each round. Their first ones
        stand for round 0, so report once before the first step.
        """
        if not math.isfinite(
            loss := float(torch.as_tensor(held_out_loss).detach().double().mean())
        ):
            log.warning("a held-out loss of %s is not reported", loss)
        else:
            self._parts[1].note_held_out(loss)

    @property
    def round(self) -> int:
        """The last round whose result this member holds."""
        return self._parts[0].peer.state.head.message.round

    @property
    def state_digest(self) -> str:
        """Hashes the run's weights and outer momentum after that round. All members get the
        same."""
        return self._parts[0].peer.state.head.message.state_digest

    @property
    def is_over(self) -> bool:
        """Whether the run has had its last round, whose weights the model then holds."""
        return self._parts[0].has_finished

    def leave(self, *, wait: bool = True) -> None:
        """Wait until the last steps are merged, and put the run's weights into the model.

        Without `wait`, or if no round takes them in time, the model keeps its own weights. Steps
        that are not merged within seconds are then saved for the next `join`.
        """
        if self._node.is_inherited:
            return
        with self._in_call:
            if self._has_left:
                return
            try:
                with self._leaving_on_error():
                    self._trainer.check()
                    weights = self._hand_in() if wait else None
            finally:
                self._stop()
        self._node.outcome.result()  # it may have failed while it saved
        if weights is not None:
            self._trainer.write_weights(weights)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.leave()
        else:
            self._save_and_leave()

    def _save_and_leave(self) -> None:
        """On the way out, where an error of ours would hide the program's own."""
        try:
            self.leave(wait=False)
        except OperatorError as error:
            log.error("our last steps are not saved: %s", error)

    @property
    def _parts(self) -> tuple[OwnMiner, OwnLoop]:
        assert self._built
        return self._built

    @contextmanager
    def _leaving_on_error(self) -> Iterator[None]:
        """A model that is no longer the run's is neither sent nor saved."""
        try:
            yield
        except OperatorError:
            self._parts[0].contributor.weights.is_detached = True
            self._stop()
            raise

    async def _build(self, peer: Peer, shards: ShardCache, settings: NodeSettings) -> Role:
        check_unaudited(peer)
        base = peer.settings.folder / BASE_FILE
        await self._thread.between_steps(lambda: self._trainer.adopt(peer.config, base))
        inner_loop = OwnLoop(self._trainer)
        contributor = Contributor(peer, inner_loop, self._thread)
        self._trainer.public = peer.log.weights.public
        miner = OwnMiner(peer, contributor, shards)
        self._built = miner, inner_loop
        return miner

    def _hand_in(self) -> Tensor | None:
        miner = self._parts[0]

        async def hand_in() -> Tensor:
            await miner.hand_in()
            return await miner.global_weights()

        self._take_turn()
        merged, peer = self._node.submit(hand_in()), miner.peer
        patience = LEAVING_ROUNDS * peer.run.spec.blocks_per_round * peer.rules.block_seconds
        self._serve_until(merged.done, patience)
        if merged.cancel():
            log.warning("no round took our last steps, so the model keeps its own weights")
            return None
        return merged.result()

    def _serve_until(self, condition: Callable[[], bool], seconds: float = math.inf) -> None:
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline:
            self._take_turn(_TURN_SECONDS)

    def _take_turn(self, wait_seconds: float = 0.0) -> None:
        self._thread.take_turn(wait_seconds)
        if self._node.outcome.done():
            self._stop()
            self._node.outcome.result()

    def _stop(self) -> None:
        self._has_left = True
        _joined.discard(self)
        self._node.stop()
        while not self._node.outcome.done():  # saving needs turns too
            self._thread.take_turn(_TURN_SECONDS)


class RankedMember(Member):
    """Rank 0 is the member, and the others serve it for as long as each of its calls lasts. All
    show the state at the end of the last call, so that loops which look at it end together."""

    def __init__(self, ranks: Ranks, settings: Callable[[], NodeSettings]) -> None:
        self._ranks, self._process, self._in_step = ranks, os.getpid(), threading.RLock()
        self._state: dict[str, Any] = {"has_left": False}
        self._built, start = None, super().__init__
        self._together(lambda: start(OwnTrainer(ranks.model, ranks), settings()))
        _joined.add(self)

    def step(self, loss: Tensor | float | None = None) -> None:
        _check_process(os.getpid() != self._process)
        if self._state["has_left"]:
            raise OperatorError(_HAS_LEFT)
        with self._in_step:
            self._together(partial(super().step, loss))

    def report(self, held_out_loss: Tensor | float) -> None:
        if self._ranks.is_first:
            super().report(held_out_loss)

    @property
    def round(self) -> int:
        return int(self._state["round"])

    @property
    def state_digest(self) -> str:
        return str(self._state["state_digest"])

    @property
    def is_over(self) -> bool:
        return bool(self._state["is_over"])

    def leave(self, *, wait: bool = True) -> None:
        if self._is_in:
            with self._in_step:
                self._together(partial(super().leave, wait=wait))

    @property
    def _is_in(self) -> bool:
        return os.getpid() == self._process and not self._state["has_left"]

    def _save_and_leave(self) -> None:
        """The other ranks may be waiting for us in the program's own collectives."""
        if self._is_in:
            with self._in_step:
                super()._save_and_leave() if self._ranks.are_all_leaving() else self._leave_alone()

    def _leave_alone(self) -> None:
        self._note({"has_left": True})
        if self._ranks.is_first and not self._has_left:
            if self._ranks.is_sharded:
                log.error("our last steps are not saved, since another rank holds some of them")
                self._parts[0].contributor.weights.is_detached = True
            self._stop()

    def _together(self, call: Callable[[], None]) -> None:
        self._ranks.reshard()
        if not self._ranks.is_first:
            self._note(self._ranks.obey())
            if error := self._state["error"]:
                raise _ERRORS.get(error[0], OperatorError)(error[1])
            return
        try:
            call()
        except BaseException as error:
            kind = next((k for k, v in _ERRORS.items() if isinstance(error, v)), None)
            with suppress(OperatorError):
                self._end((kind, str(error) if kind else f"rank 0 has raised {error!r}"))
            raise
        self._end(None)

    def _end(self, error: tuple[str | None, str] | None) -> None:
        state: dict[str, Any] = {"error": error, "has_left": not self._built or self._has_left}
        if self._built and self._built[0].peer.state.recent:
            state |= {"round": super().round, "state_digest": super().state_digest}
            state["is_over"] = super().is_over
        try:
            self._ranks.end(state)
        finally:
            self._note(state)

    def _note(self, state: Mapping[str, Any]) -> None:
        self._state |= state
        if self._state["has_left"]:
            _joined.discard(self)
            self._ranks.close()


def _check_process(is_inherited: bool) -> None:
    if is_inherited:
        raise OperatorError(
            "this member is the parent process's; train there, or `join` in this process with an "
            "invitation and a home of its own"
        )


def _save_all() -> None:
    for member in list(_joined):
        member._save_and_leave()


# Saving needs worker threads, and `concurrent.futures` ends those in a hook of this kind, before
# any of `atexit`. Hooks run newest first, so its own must be there already.
importlib.import_module("concurrent.futures.thread")
threading._register_atexit(_save_all)  # type: ignore[attr-defined]
