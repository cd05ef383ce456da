"""Who may fetch which blob from us, and how much."""

from collections import Counter
from collections.abc import Callable

from protocol.base.errors import NotFoundError, RefusedError
from protocol.run import Run
from protocol.state.blobs import BlobStore
from protocol.state.chain_view import ChainView
from protocol.state.clock import Clock
from protocol.swarm.requests import Request, long_poll

SLACK_BYTES = 2**25
"""For seals, records, manifests and traces."""


class BlobServer:
    """Members and validators each have an allowance a round, which is enough to catch up on. All
    other registered peers share one pool."""

    def __init__(
        self,
        me: str,
        run: Run,
        state_bytes: int,
        store: BlobStore,
        clock: Clock,
        view: ChainView,
        is_seated: Callable[[str], bool],
    ) -> None:
        self._me = me
        self._run = run
        self._allowance = 2 * state_bytes + SLACK_BYTES
        self._store = store
        self._clock = clock
        self._view = view
        self._is_seated = is_seated
        self._round = 0
        self._spent: Counter[str | None] = Counter()

    async def answer(self, caller: str, request: Request) -> bytes:
        store, digest = self._store, request.digest
        if request.wait:  # A coordinator sends its record before it has stored what that names.
            await long_poll(store.changed, lambda: store.has(digest))
        if not store.has(digest):
            raise NotFoundError("that blob is not here")
        account = self._account(caller)
        blob = await store.read(digest)
        self._spent[account] += len(blob)
        return blob

    def _account(self, caller: str) -> str | None:
        if (round := self._run.round_at(self._clock.block)) != self._round:
            self._round, self._spent = round, Counter()
        is_party = self._is_seated(caller) or self._view.is_validator(caller)
        if is_party and self._spent[caller] < self._allowance:
            return caller
        # A validator is the last stop for every newcomer.
        if self._spent[None] < (8 if self._view.is_validator(self._me) else 1) * self._allowance:
            return None
        raise RefusedError(
            "this peer has served its bytes for the round; ask another, or the run's repo"
        )
