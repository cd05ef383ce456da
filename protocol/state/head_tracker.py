"""Tracks the latest anchored seal across blocks, even after its anchor is overwritten or deleted.

The chain keeps only each hotkey's last commitment. So the tracker remembers the best head that it
has seen, and reads earlier blocks for writes that were replaced between two readings.
"""

from collections.abc import Callable, Mapping

from protocol.base.interfaces import CommitmentLog, Neuron, Written
from protocol.commitments.head import Head, coordinators_head, falsehood, witnessed_head
from protocol.messages import Anchor
from protocol.run import Run, Slot

LOOK_BACK_BLOCKS = 200
"""An endpoint keeps the state of 256 blocks."""
CONTEST_BLOCKS = 25
"""Time for peers to read a false claim and to deny it, before a newcomer believes it."""


class HeadTracker:
    """For a round whose every write we saw, only an anchor can move the head. For rounds that we
    missed, heads that other peers repeat count too."""

    def __init__(
        self, run: Run, commitments: CommitmentLog, applied: Callable[[], Anchor | None]
    ) -> None:
        self.head = Head(run.origin)
        self.in_doubt = False
        """True while witnesses name a later head, and other peers still have time to deny it."""
        self.testify_after: int | None = None
        """Set if the chain now shows newcomers another head than ours. We should then write ours in
        our commitment, after this block."""
        self.falsehoods: dict[str, str] = {}
        """By coordinator: a lie in its commitment. Whoever reports one removes it."""
        self._run = run
        self._log = commitments
        self._applied = applied
        self._known = self.head
        self._read_at = -1
        self._blind_before = 0

    async def advance(
        self, block: int, written: Mapping[str, Written], neurons: Mapping[str, Neuron]
    ) -> None:
        run = self._run
        if run.is_void(self._known.anchor.round) or self._known.anchor.round <= run.origin.round:
            self._known = Head(run.origin)
        self._learn(coordinators_head(run, written, repeats=False))
        if (applied := self._applied()) and not run.is_void(applied.round):
            self._learn(self.head if self.head.anchor == applied else Head(applied))
        await self._look_back(block, written)
        self._weigh_hearsay(block, written, neurons)
        self._note_falsehoods(written)
        self._read_at = block

    def _learn(self, head: Head) -> None:
        if head.anchor.round > self._known.anchor.round:
            self._known = head

    def _missed(self, number: int) -> bool:
        return self._run.round(number).start < self._blind_before

    def _weigh_hearsay(
        self, block: int, written: Mapping[str, Written], neurons: Mapping[str, Neuron]
    ) -> None:
        shown = coordinators_head(self._run, written, repeats=True)
        if self._missed(shown.anchor.round):
            self._learn(shown)
        self.head, self.in_doubt = self._known, False
        if witnessed := witnessed_head(self._run, written, neurons, shown.anchor.round):
            shown, since = witnessed
            if shown.anchor.round > self.head.anchor.round and self._missed(shown.anchor.round):
                self.in_doubt = block < since + CONTEST_BLOCKS
                self.head = self._known if self.in_doubt else shown
        self.testify_after = None
        if shown.anchor.round < self._known.anchor.round:
            self.testify_after = 0
        elif witnessed and shown.anchor != self._known.anchor:
            end = self._run.round(shown.anchor.round).end
            if end <= block and not self._missed(shown.anchor.round):
                self.testify_after = end

    async def _look_back(self, block: int, written: Mapping[str, Written]) -> None:
        """Read the writes that were replaced between two of our readings. A commitment names its
        block, so the one before it stands in the block before that."""
        since = max(self._read_at, block - LOOK_BACK_BLOCKS)
        if since > self._read_at:
            self._blind_before = since
        for hotkey in self._run.all_coordinators:
            at, entry = block, written.get(hotkey)
            while slot := self._open_slot(
                hotkey, since, last := (entry.block if entry else at) - 1
            ):
                was_deleted, at = entry is None, min(last, slot.end)
                earlier = await self._log.commitments(at, [hotkey])
                self._learn(coordinators_head(self._run, earlier, repeats=False))
                entry = earlier.get(hotkey)
                if was_deleted and entry is None:  # a deletion leaves no trace of its block
                    self._blind_before = max(self._blind_before, at)
                    break

    def _open_slot(self, hotkey: str, since: int, last: int) -> Slot | None:
        """The hotkey's latest slot that overlaps the blocks from `since` to `last`, in a round
        after our head."""
        run = self._run
        first = max(self._known.anchor.round + 1, run.round_at(since))
        for number in range(run.round_at(last), first - 1, -1):
            slot = run.round(number).slot_of(hotkey)
            if slot and max(slot.start, since) < min(slot.end, last):
                return slot
        return None

    def _note_falsehoods(self, written: Mapping[str, Written]) -> None:
        """Records coordinators' lies. It checks only new writes, and only if we saw the whole round
        after our head, since we could not tell otherwise."""
        run = self._run
        for hotkey in written.keys() & run.all_coordinators:
            entry = written[hotkey]
            is_news = entry.block > self._read_at >= 0 and not self._missed(
                self.head.anchor.round + 1
            )
            if is_news and (lie := falsehood(run, hotkey, entry, self.head.anchor)):
                self.falsehoods[hotkey] = lie
