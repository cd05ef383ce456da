"""Setting the chain's weights, as often as its rate limit allows."""

import logging
from collections.abc import Callable

from protocol.base.retry import BackgroundJob
from protocol.peer import Peer
from validator.history import History
from validator.weights.pay import shares

log = logging.getLogger(__name__)


class WeightSetter:
    def __init__(self, peer: Peer, history: Callable[[], History]) -> None:
        self.job = BackgroundJob("set weights", self._set_weights, peer.rules.block_seconds)
        self._peer = peer
        self._history = history
        self._allowed_from = 0

    def shares(self) -> dict[int, float]:
        """Worked out from today's registrations, so that a UID's new owner gets nothing."""
        neurons = list(self._peer.view.neurons.values())
        return shares(self._peer.run.spec, self._history(), neurons)

    async def _set_weights(self) -> None:
        peer = self._peer
        await peer.clock.reach(self._allowed_from)
        weights = self.shares()
        if not weights:
            log.info("nobody has earned anything, so the chain's weights stay as they are")
        elif not (peer.neuron and peer.neuron.permit):
            log.error("our hotkey has no validator permit and cannot set weights; add stake to it")
        else:
            await peer.clients.chain.set_weights(weights)
            # The chain counts from inclusion, which the finalized block has not reached yet.
            margin = peer.run.spec.deadlines.anchor
            self._allowed_from = peer.clock.block + peer.rules.weights_rate_limit + margin
