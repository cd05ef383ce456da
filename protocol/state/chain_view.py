"""A peer's view of its subnet: who is registered, where they are, and which seal is the head."""

import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence

from protocol.base.errors import InvalidError, UnavailableError
from protocol.base.interfaces import CommitmentLog, Membership, Neuron, Written
from protocol.base.retry import retry
from protocol.base.tasks import Signal
from protocol.commitments import Commitment, Pin
from protocol.messages import Amendment, Anchor
from protocol.run import Round, Run, Slot
from protocol.state.archive import Archive
from protocol.state.clock import Clock
from protocol.state.head_tracker import HeadTracker

log = logging.getLogger(__name__)

REFRESH_BLOCKS = 10


class ChainView:
    """Reads the chain rarely, because public endpoints allow an address about one request a
    second."""

    def __init__(
        self,
        run: Run,
        members: Membership,
        commitments: CommitmentLog,
        clock: Clock,
        archive: Archive,
        applied: Callable[[], Anchor | None] = lambda: None,
    ) -> None:
        """`applied` gives the last seal that this peer applied, which the chain may have lost."""
        self.block = -1
        """The finalized block at which `head` was read. Registrations and the commitments of
        those who do not coordinate may be `REFRESH_BLOCKS` older."""
        self.tracker = HeadTracker(run, commitments, applied)
        self.owner: str | None = run.owner
        """The subnet owner's hotkey, whose commitment names the amendments."""
        self.neurons: Mapping[str, Neuron] = {}
        self.written: Mapping[str, Written] = {}
        self.commitments: Mapping[str, Commitment] = {}
        self.next_run: str | None = None
        """The repo of another run, if the owner's commitment names one."""
        self.changed = Signal()
        self.follow_amendments: Callable[[], Awaitable[None]] | None = None
        """Fetches the data that amendments name. The view does not advance until it returns."""
        self._pinned = ""
        self._run = run
        self._members = members
        self._log = commitments
        self._clock = clock
        self._archive = archive
        self._neurons_block = -REFRESH_BLOCKS

    @property
    def head(self) -> Anchor:
        return self.tracker.head.anchor

    async def read(self) -> None:
        await retry("read the run's members", self._read, self._clock.block_seconds, None)

    async def run(self) -> None:
        while True:
            await self._clock.reach(self._next_reading())
            await self.read()

    async def head_at(self, block: int) -> Anchor:
        """The head, as read at this block or a later one."""
        await self.changed.wait_for(lambda: self.block >= block)
        return self.head

    async def settle(self, round: Round) -> Anchor:
        """Wait until the round is sealed or skipped. Returns the head, which may be any round's."""
        await self.changed.wait_for(lambda: self.has_settled(round))
        return self.head

    def has_settled(self, round: Round) -> bool:
        is_over = self.head.round >= round.number or self.block >= round.end
        return is_over or self._run.is_void(round.number)

    def is_open_to(self, slot: Slot, round: Round) -> bool:
        """Whether we know that the slots before this one hold no anchor, and what the head is."""
        return self.block >= slot.start and not (self.has_settled(round) or self.tracker.in_doubt)

    def is_validator(self, hotkey: str) -> bool:
        neuron = self.neurons.get(hotkey)
        return neuron is not None and self._run.is_validator(neuron, self._run.round_at(self.block))

    @property
    def validators(self) -> list[str]:
        return [hotkey for hotkey in self.neurons if self.is_validator(hotkey)]

    def _next_reading(self) -> int:
        """Every block while an anchor may come, and otherwise now and then."""
        round = self._run.round(max(self._run.round_at(self.block), 1))
        if self.has_settled(round):
            round = self._run.round(round.number + 1)
        return max(self.block + 1, min(self._neurons_block + REFRESH_BLOCKS, round.start))

    async def _read(self) -> None:
        block = self._clock.block
        run, neurons = self._run, self.neurons
        wanted = {self.owner or run.owner, *run.all_coordinators}
        if block >= self._neurons_block + REFRESH_BLOCKS:
            neurons = {neuron.hotkey: neuron for neuron in await self._members.neurons(block)}
            wanted |= neurons.keys()
            self.owner = _owner_among(neurons, self.owner)
        unread = neurons.keys() - wanted
        written = {hotkey: each for hotkey, each in self.written.items() if hotkey in unread}
        written |= await self._log.commitments(block, wanted)
        await self._read_amendments(written, block)
        if self.follow_amendments:
            await self.follow_amendments()
        if newly_named := set(run.all_coordinators) - wanted:
            written |= await self._log.commitments(block, newly_named)
        await self.tracker.advance(block, written, neurons)
        if neurons is not self.neurons:
            self.neurons, self._neurons_block = neurons, block
        self.commitments = {
            hotkey: commitment
            for hotkey in neurons
            if hotkey in written and (commitment := Commitment.parse(written[hotkey].data, run))
        }
        self.block, self.written = block, written
        self.changed.notify()

    async def _read_amendments(self, written: Mapping[str, Written], block: int) -> None:
        run = self._run
        owners = written[self.owner].data if self.owner and self.owner in written else b""
        pin = Pin.parse(owners, run.id)
        if pin is None or not pin.count:
            # The owner has one commitment, so it may have moved on to the next run.
            other = Pin.parse(owners)
            self.next_run = other.repo if other and other.repo != run.repo else None
            run.amendments = run.amendments or self._archive.remembered_amendments()
            return
        if pin.digest == self._pinned:
            return
        known = run.amendments
        try:
            run.amendments = await self._archive.amendments(pin)
        except (UnavailableError, InvalidError) as error:
            # Without an amendment that is in force we could take the wrong anchor for valid.
            if pin.count != len(run.amendments) + 1 or pin.from_round <= run.round_at(block) + 1:
                raise UnavailableError(f"the run's amendments cannot be read ({error})") from None
        else:
            self._pinned = pin.digest
            _log_changes(known, run.amendments)


def _log_changes(old: Sequence[Amendment], new: Sequence[Amendment]) -> None:
    for entry in old:
        if entry.changes and entry not in new:
            text = "the owner has withdrawn its amendment from round %d: %s"
            log.info(text, entry.from_round, entry.describe())
    for entry in new:
        if entry.changes and entry not in old:
            text = "the owner has amended the run from round %d: %s"
            log.info(text, entry.from_round, entry.describe())
            if entry.rollback:
                text = "the owner has rolled the run back to round %d; it goes on with round %d"
                log.warning(text, entry.rollback.round, entry.from_round)


def _owner_among(neurons: Mapping[str, Neuron], last: str | None) -> str | None:
    """The subnet owner's hotkey. The metagraph shows it only while it is registered, and an
    unregistered owner cannot write, so we keep the last one that we saw."""
    owners = (hotkey for hotkey, neuron in neurons.items() if neuron.owns_subnet)
    return next(owners, None if last in neurons else last)
