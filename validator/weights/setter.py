"""Setting the chain's weights: as often as its rate limit allows, and before its cutoff."""

import logging
from collections.abc import Callable

from protocol.base.interfaces import Payments, SubnetRules
from protocol.base.retry import BackgroundJob
from protocol.base.tasks import both
from protocol.run import Run
from protocol.state.chain_view import REFRESH_BLOCKS, ChainView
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
        rules: SubnetRules,
        history: Callable[[], History],
    ) -> None:
        self.job = BackgroundJob("set weights", self._set_weights, clock.block_seconds)
        self._run = run
        self._me = me
        self._clock = clock
        self._view = view
        self._payments = payments
        self._rules = rules
        self._history = history
        self._included_by = 0

    def shares(self) -> dict[int, float]:
        """Worked out from today's registrations, so that a UID's new owner gets nothing."""
        neurons = list(self._view.neurons.values())
        return shares(self._run.spec, self._history(), neurons)

    async def run(self) -> None:
        await both(self.job.run(), self._stay_active())

    async def _stay_active(self) -> None:
        """Rounds ask for weights only when they are sealed. A validator that sets none until the
        cutoff drops out of the consensus, earns nothing, and is among the first to be evicted."""
        while True:
            await self._view.changed.wait_for(self._is_overdue)
            self.job.request()
            await self._clock.reach(
                self._clock.block + self._rules.weights_rate_limit + REFRESH_BLOCKS
            )

    def _is_overdue(self) -> bool:
        return self._clock.block >= self._last_update + self._rules.activity_cutoff // 2

    @property
    def _last_update(self) -> int:
        """The chain's own record outlives a restart, but our view of it lags."""
        neuron = self._view.neurons.get(self._me)
        return max(self._included_by, neuron.last_update if neuron else 0)

    async def _set_weights(self) -> None:
        if self._run.spec.is_private:
            return
        await self._clock.reach(self._last_update + self._rules.weights_rate_limit)
        weights, neuron = self.shares(), self._view.neurons.get(self._me)
        if not (neuron and neuron.permit):
            log.error("our hotkey has no validator permit and cannot set weights; add stake to it")
            return
        if len(weights) < (least := max(self._rules.min_allowed_weights, 1)):
            if weights:
                log.error(
                    "the subnet takes no weights for fewer than %d UIDs, and %d have earned; its "
                    "owner should set min_allowed_weights to 1",
                    least,
                    len(weights),
                )
            else:
                log.info("nobody has earned anything, so there are no weights to set")
            if not self._is_overdue():
                return
            # The chain always takes a validator's weight on itself, and pays nobody for it.
            weights = {neuron.uid: 1.0}
        await self._payments.set_weights(weights)
        # The chain counts from inclusion, which the finalized block has not reached yet.
        self._included_by = self._clock.block + self._run.spec.deadlines.anchor
