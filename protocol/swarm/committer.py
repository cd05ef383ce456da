"""Writing our chain commitment: our address and, if we coordinate, our anchors."""

import asyncio
import logging

from protocol.base.errors import NotSentError, UnavailableError
from protocol.base.interfaces import CommitmentLog, SubnetRules, Transport
from protocol.commitments import MAX_LENGTH, Commitment, allowance
from protocol.commitments.head import Head
from protocol.commitments.votes import NO_VOTES
from protocol.messages import Anchor
from protocol.run import Run
from protocol.state.chain_view import REFRESH_BLOCKS, ChainView
from protocol.state.clock import Clock

log = logging.getLogger(__name__)

TWIN_ROUNDS = 4
SETTLING_BLOCKS = 5


class Committer:
    """A hotkey has one commitment, and a write replaces it, so all our writes go through here."""

    def __init__(
        self,
        run: Run,
        me: str,
        repo: str | None,
        chain: CommitmentLog,
        transport: Transport,
        clock: Clock,
        view: ChainView,
        rules: SubnetRules,
    ) -> None:
        self._run = run
        self._me = me
        self._repo = repo
        self._chain = chain
        self._transport = transport
        self._clock = clock
        self._view = view
        self._rules = rules
        self._reserved_for = 0
        self._displaced_at: int | None = None
        self._began = 0
        self._writing = asyncio.Lock()

    def reserve_for(self, round: int) -> None:
        """We may send an anchor for this round, or may have sent one before a restart. Until the
        round has settled we write nothing else, which could erase it after others applied it."""
        self._reserved_for = round

    async def anchor(self, anchor: Anchor, votes: bytes, last_chance: int) -> None:
        """Sent again, until that block, only if it certainly did not go out: a repeat that came
        late would replace one that counted."""
        while True:
            try:
                return await self._commit(Head(anchor, votes))
            except NotSentError as error:
                log.warning("round %d: our anchor did not go out: %s", anchor.round, error)
                await self._clock.pause()
                if self._clock.block > last_chance:
                    raise

    async def run(self) -> None:
        """Keep our address on the chain, and the head too if nothing else there shows it."""
        # A node that we replace may have sent a write that is not finalized yet.
        self._began = self._clock.block + SETTLING_BLOCKS

        def may_write() -> bool:
            self._look_for_twin()
            last = self._reserved_for
            decided = not last or self._view.has_settled(self._run.round(last))
            return decided and (not self.is_committed or self._owes_testimony())

        while True:
            await self._view.changed.wait_for(may_write)
            try:
                await self._commit(None)
            except UnavailableError as error:
                log.warning("could not publish our address: %s; will try again", error)
                await asyncio.sleep(REFRESH_BLOCKS * self._clock.block_seconds)
            else:
                await self._view.head_at(self._clock.block + REFRESH_BLOCKS)

    @property
    def twin(self) -> str | None:
        """Says so if another node has lately written its address under our hotkey."""
        memory = TWIN_ROUNDS * self._run.spec.blocks_per_round
        if self._displaced_at is None or self._clock.block > self._displaced_at + memory:
            return None
        return (
            f"another node runs with hotkey {self._me}, and each makes the other miss rounds; "
            "stop one of them, or give it a hotkey of its own"
        )

    def _look_for_twin(self) -> None:
        """Only we can sign our commitment, so whoever else is in it since we began has our key."""
        current = self._view.commitments.get(self._me)
        if current is None:
            return
        block, ours = self._view.written[self._me].block, self._transport.address
        # A copy of our home has our peer id too.
        is_ours = current.peer_id == ours.peer_id and {*current.multiaddrs} <= {*ours.multiaddrs}
        if not is_ours and block > (self._displaced_at or self._began):
            was_known, self._displaced_at = self.twin, block
            if not was_known:
                where = current.multiaddrs[0] if current.multiaddrs else "no inbound port"
                log.error("%s. It announces %s", self.twin, where)

    @property
    def is_committed(self) -> bool:
        """Whether the chain shows where we are now."""
        current = self._view.commitments.get(self._me)
        if current is None:
            return False
        # With the same anchors, since their length decides what else has room.
        kept = {"head": current.head, "anchor": current.anchor, "votes": current.votes}
        ours = self._commitment(None).model_copy(update=kept)
        return self._encode(ours) == self._view.written[self._me].data

    def _owes_testimony(self) -> bool:
        view, after = self._view, self._view.tracker.testify_after
        if after is None or self._named_head() is None:
            return False
        current = view.commitments.get(self._me)
        stands = current is not None and (current.head, current.anchor) == (view.head, None)
        return not (stands and view.written[self._me].block > after)

    def _named_head(self) -> Head | None:
        """The head, if we should name it, and can: a restart loses its votes."""
        run, tracker = self._run, self._view.tracker
        head, is_disputed = tracker.head, tracker.testify_after is not None
        if head.anchor == run.origin:
            return head if is_disputed else None
        if run.quorum(head.anchor.round) > 1 and head.votes == NO_VOTES:
            return None
        return head if is_disputed or self._me in run.all_coordinators else None

    async def _commit(self, new: Head | None) -> None:
        async with self._writing:
            await self._chain.commit(self._encode(self._commitment(new)))

    def _encode(self, commitment: Commitment) -> bytes:
        run, limit = self._run, MAX_LENGTH
        if self._me in run.all_coordinators:
            limit = allowance(run.spec_for(run.round_at(self._clock.block)), self._rules)
        return commitment.encode(run, limit)

    def _commitment(self, new: Head | None) -> Commitment:
        address, old = self._transport.address, self._named_head()
        if new and old and (old.votes, new.votes) != (NO_VOTES, NO_VOTES):
            old = None  # there is room for one seal's votes, and witnesses can repeat the old one
        voted = new or old
        return Commitment(
            peer_id=address.peer_id,
            multiaddrs=address.multiaddrs,
            repo=self._repo,
            head=old.anchor if old else None,
            anchor=new.anchor if new else None,
            votes=voted.votes if voted else NO_VOTES,
        )
