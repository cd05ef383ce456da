"""Which of the anchors on the chain names the head."""

from collections.abc import Iterator, Mapping

from protocol.base.interfaces import Written
from protocol.commitments.peers import Commitment
from protocol.messages import Anchor, anchor_of
from protocol.run import Run


def find_head(run: Run, written: Mapping[str, Written]) -> Anchor:
    """The valid anchor with the highest round; within a round, the one in the earliest slot."""
    best = (0, 0, anchor_of(run.genesis))
    for hotkey in run.all_coordinators:
        if hotkey in written:
            for anchor in _valid_anchors(run, hotkey, written[hotkey]):
                order = [slot.hotkey for slot in run.round(anchor.round).slots] + [hotkey]
                best = max(best, (anchor.round, -order.index(hotkey), anchor), key=lambda e: e[:2])
    return best[2]


def _valid_anchors(run: Run, hotkey: str, written: Written) -> Iterator[Anchor]:
    commitment = Commitment.parse(written.data, run)
    if commitment is None:
        return
    head, anchor = commitment.head, commitment.anchor
    # A coordinator that the owner has dismissed can vouch for no later round.
    if (
        head
        and not run.is_over(head.round)
        and hotkey in run.coordinators_since(head.round)
        and run.round(head.round).start < written.block
    ):
        yield head
    if anchor and not run.is_over(anchor.round):
        slot = run.round(anchor.round).slot_of(hotkey)
        if slot and slot.start < written.block <= slot.end:
            yield anchor
