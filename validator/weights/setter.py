"""Setting the chain's weights, as often as its rate limit allows."""

import logging
from collections.abc import Callable

from protocol.base.interfaces import (
    Payments,
)
from protocol.base.retry import BackgroundJob
from protocol.run import Run
from protocol.state.chain_view import ChainView
from protocol.state.clock import Clock
from validator.history import History
from validator.weights.pay import shares

log = logging.getLogger(__name__)


class WeightSetter:
    def __init__(
        self,
        run: Run,
        me: str,
        clock: Clock,
        view: ChainView,
        payments: Payments,
        rate_limit: int,
        history: Callable[[], History],
    ) -> None:
        self.job = BackgroundJob("set weights", self._set_weights, clock.block_seconds)
        self._run = run
        self._me = me
        self._clock = clock
        self._view = view
        self._payments = payments
        self._rate_limit = rate_limit
        self._history = history
        self._allowed_from = 0

    def shares(self) -> dict[int, float]:
        """Worked out from today's registrations, so that a UID's new owner gets nothing."""
        neurons = list(self._view.neurons.values())
        return shares(self._run.spec, self._history(), neurons)

    async def _set_weights(self) -> None:
        await self._clock.reach(self._allowed_from)
        weights, neuron = self.shares(), self._view.neurons.get(self._me)
        if not weights:
            log.info("nobody has earned anything, so the chain's weights stay as they are")
        elif not (neuron and neuron.permit):
            log.error("our hotkey has no validator permit and cannot set weights; add stake to it")
        else:
            await self._payments.set_weights(weights)
            # The chain counts from inclusion, which the finalized block has not reached yet.
            margin = self._run.spec.deadlines.anchor
            self._allowed_from = self._clock.block + self._rate_limit + margin
