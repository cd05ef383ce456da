"""Taking part in a private run from one's own training loop."""

import atexit
import logging
import math
import time
from collections.abc import Callable
from typing import Self

from torch import Tensor, nn

from node.api.background import Background, StrPath, locate
from node.app.runtime import run_node
from node.cli.backends import backend_for
from node.miner.loop import contributor_for
from node.miner.own_model import OwnLoop, OwnMiner, OwnThread, OwnTrainer, check_own_model
from node.system.settings import Listening, NodeSettings, RoleName, Target
from protocol.base.errors import OperatorError
from protocol.peer import Peer, Role
from protocol.state.shard_cache import ShardCache
from protocol.training.config import LocalConfig

log = logging.getLogger(__name__)

LEAVING_ROUNDS = 3
"""One to reach the boundary, one to merge in, and one in case that is skipped."""
_TURN_SECONDS = 0.02


def join(
    model: nn.Module,
    invitation: str | None = None,
    *,
    home: StrPath | None = None,
    port: int | None = None,
) -> "Member":
    """Join a private run, and return once `model` holds the run's weights.

    The invitation is by default `SWARM_JOIN`, or else the one that `home` last used.
    """
    folder, target = locate(home, Target(join=invitation))
    if not target.is_private:
        raise OperatorError(
            "only a private run takes your own model; pass an invitation, or set SWARM_JOIN"
        )
    listening, local = Listening(port=port), LocalConfig("cpu")
    return Member(
        model, NodeSettings(RoleName.MINER, folder, target, listening=listening, local=local)
    )


class Member:
    """Made by `join`. Use it from the thread that trains. A `with` block leaves at its end."""

    def __init__(self, model: nn.Module, settings: NodeSettings) -> None:
        self._trainer, self._thread = OwnTrainer(model), OwnThread()
        self._built: tuple[OwnMiner, OwnLoop] | None = None
        self._has_left = False
        self._node = Background(run_node(settings, backend_for(settings.role), self._build))
        atexit.register(self._stop)
        try:
            self._serve_until(lambda: self._built is not None and self._built[0].has_started)
        except BaseException:
            self._stop()
            raise

    def step(self, loss: Tensor | float | None = None) -> None:
        """Call it after each optimizer step. Twice a round it copies or shifts the weights, and it
        never waits for the network. The loss is only for `node status` and the log."""
        if self._has_left:
            raise OperatorError("this member has left the run; call `join` again")
        self._trainer.note_step(loss)
        self._parts[1].count_step()
        self._take_turn()

    @property
    def round(self) -> int:
        """The last round whose result this member holds."""
        return self._parts[0].peer.state.head.message.round

    @property
    def state_digest(self) -> str:
        """Of the run's weights and outer momentum after that round: the same for all members."""
        return self._parts[0].peer.state.head.message.state_digest

    @property
    def is_over(self) -> bool:
        """Whether the run has had its last round, whose weights the model then holds."""
        return self._parts[0].has_finished

    def leave(self, *, wait: bool = True) -> None:
        """Wait until the last steps are merged, and put the run's weights into the model.

        Without `wait`, or if no round takes them in time, the model keeps its own weights, and the
        steps are saved for the next `join`.
        """
        if self._has_left:
            return
        weights = None
        try:
            weights = self._hand_in() if wait else None
        finally:
            self._stop()
        self._node.outcome.result()  # it may have failed while it saved
        if weights is not None:
            self._trainer.write_weights(weights)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.leave(wait=error_type is None)

    @property
    def _parts(self) -> tuple[OwnMiner, OwnLoop]:
        assert self._built
        return self._built

    async def _build(self, peer: Peer, shards: ShardCache, settings: NodeSettings) -> Role:
        check_own_model(peer, self._trainer)
        inner_loop = OwnLoop(self._trainer)
        miner = OwnMiner(peer, contributor_for(peer, inner_loop, self._thread), shards)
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
        atexit.unregister(self._stop)
        self._node.stop()
        while not self._node.outcome.done():  # saving needs turns too
            self._thread.take_turn(_TURN_SECONDS)
