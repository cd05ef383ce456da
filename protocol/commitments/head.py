"""Finds the latest valid seal, the head, from the chain's commitments at one block.

An anchor proves a seal if it was written in its signer's slot, with the votes that its round needs.
But a later write or an eviction can erase it, so peers also repeat the head that they know. If one
coordinator alone decides a round, its repetition is believed. Otherwise the peers that repeat it,
the witnesses, must outnumber those that deny it. All functions here are pure.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from protocol.base.interfaces import Neuron, Written
from protocol.commitments.peers import Commitment
from protocol.commitments.votes import NO_VOTES, elected
from protocol.messages import Anchor
from protocol.run import Run


@dataclass(frozen=True)
class Head:
    anchor: Anchor
    votes: bytes = NO_VOTES


def find_head(run: Run, written: Mapping[str, Written]) -> Anchor:
    """By the coordinators' commitments of one block: the valid anchor with the highest round, and
    within a round the one in the earliest slot. A node's `HeadTracker` knows more than this."""
    return coordinators_head(run, written, repeats=True).anchor


def coordinators_head(run: Run, written: Mapping[str, Written], *, repeats: bool) -> Head:
    """The best head that coordinators' commitments show. With `repeats`, a head that a coordinator
    only repeats counts too, though an anchor of the same round wins."""
    best: tuple[tuple[int, bool, int], Head] = (run.origin.round, True, 1), Head(run.origin)
    for hotkey in run.all_coordinators:
        for head, is_proof in _offered(run, hotkey, written.get(hotkey)):
            number = head.anchor.round
            order = [slot.hotkey for slot in run.round(number).slots] + [hotkey]
            rank = number, is_proof, -order.index(hotkey)
            if (is_proof or repeats) and rank > best[0]:
                best = rank, head
    return best[1]


def witnessed_head(
    run: Run, written: Mapping[str, Written], neurons: Mapping[str, Neuron], after: int
) -> tuple[Head, int] | None:
    """Returns the latest head after round `after` that has more witnesses for it than against, and
    the block since which it has had one.

    A witness is against a head if, after that round ended, it wrote an earlier or a different one.
    """
    naming: defaultdict[Anchor, list[tuple[int, bytes]]] = defaultdict(list)
    for hotkey in neurons.keys() & written.keys():
        commitment = Commitment.parse(written[hotkey].data, run)
        if commitment and commitment.head and not commitment.anchor:
            naming[commitment.head].append((written[hotkey].block, commitment.votes))
    for anchor in sorted(naming, key=lambda each: (each.round, each.digest), reverse=True):
        if anchor.round <= after or not _needs_witnesses(run, anchor.round, written, neurons):
            continue
        round = run.round(anchor.round)
        ayes = sorted(each for each in naming[anchor] if _is_credible(run, anchor, *each))
        others = (each for each in naming if each != anchor and each.round <= anchor.round)
        noes = sum(block > round.end for other in others for block, _ in naming[other])
        if len(ayes) > noes:
            return _head(run, anchor, ayes[0][1]), max(ayes[0][0], round.end)
    return None


def falsehood(run: Run, hotkey: str, written: Written, head: Anchor) -> str | None:
    """The lie in a coordinator's commitment, if there is one, given the true head."""
    commitment = Commitment.parse(written.data, run)
    if commitment is None:
        return None
    if (anchor := commitment.anchor) and not _has_votes(run, anchor, commitment.votes, hotkey):
        return f"in round {anchor.round} it anchored a seal that no majority had voted for"
    named = commitment.head
    if named and named != head and named.round >= head.round and not run.is_void(named.round):
        return f"it named a head for round {named.round} that was never anchored"
    return None


def _offered(run: Run, hotkey: str, written: Written | None) -> Iterator[tuple[Head, bool]]:
    commitment = written and Commitment.parse(written.data, run)
    if not (written and commitment):
        return
    head, anchor = commitment.head, commitment.anchor
    # A coordinator that the owner has dismissed can vouch for no later round.
    if (
        head
        and run.quorum(head.round) == 1
        and hotkey in run.coordinators_since(head.round)
        and _is_credible(run, head, written.block, NO_VOTES)
    ):
        yield Head(head), False
    if anchor and _can_count(run, anchor.round):
        slot = run.round(anchor.round).slot_of(hotkey)
        in_slot = slot and slot.start < written.block <= slot.end
        if in_slot and _has_votes(run, anchor, commitment.votes, hotkey):
            yield _head(run, anchor, commitment.votes), True


def _head(run: Run, anchor: Anchor, votes: bytes) -> Head:
    """Drops the votes of a round that needs none, because nobody has verified them."""
    return Head(anchor, votes if run.quorum(anchor.round) > 1 else NO_VOTES)


def _can_count(run: Run, number: int) -> bool:
    return number > run.genesis.message.round and not run.is_void(number)


def _has_votes(run: Run, anchor: Anchor, votes: bytes, sealer: str) -> bool:
    return run.quorum(anchor.round) == 1 or elected(run, anchor, votes) == sealer


def _is_credible(run: Run, anchor: Anchor, block: int, votes: bytes) -> bool:
    has_votes = run.quorum(anchor.round) == 1 or elected(run, anchor, votes) is not None
    return _can_count(run, anchor.round) and run.round(anchor.round).start < block and has_votes


def _needs_witnesses(
    run: Run, number: int, written: Mapping[str, Written], neurons: Mapping[str, Neuron]
) -> bool:
    """False if the round needs no votes and its coordinators' commitments are all still on the
    chain, since those then show the head."""
    return run.quorum(number) > 1 or any(
        slot.hotkey not in neurons.keys() & written.keys()
        or neurons[slot.hotkey].registered_at > slot.start
        for slot in run.round(number).slots
    )
