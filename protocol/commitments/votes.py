"""Coordinators' votes for a seal. They stand in its anchor, so nobody can hold them back.

A vote says "this seal is valid, its slot has come, and I hold its result". The seal's own
signature is its coordinator's vote.
"""

import struct
from collections.abc import Mapping
from functools import lru_cache

from protocol.base.signing import signature_is_valid
from protocol.messages import Anchor
from protocol.run import Run

VOTE_LENGTH = 64
NO_VOTES = b"\0"

_is_signed = lru_cache(1024)(signature_is_valid)


def statement(run: str, anchor: Anchor, sealer: str) -> bytes:
    """What a voter signs."""
    return f"swarm-node/vote\n{run} {anchor.round} {anchor.digest} {sealer}".encode()


def pack_votes(run: Run, round: int, sealer: str, votes: Mapping[str, bytes]) -> bytes:
    """A bit for each coordinator that voted, the sealer's place, and the votes in order."""
    if not votes:
        return NO_VOTES
    coordinators = run.spec_for(round).coordinators
    places = sorted(map(coordinators.index, votes))
    head = struct.pack("<BB", sum(1 << place for place in places), coordinators.index(sealer))
    return head + b"".join(votes[coordinators[place]] for place in places)


def votes_length(voters: int) -> int:
    return 2 + voters * VOTE_LENGTH if voters else len(NO_VOTES)


def elected(run: Run, anchor: Anchor, packed: bytes) -> str | None:
    """The coordinator whose seal these votes elect; None unless they are true, and enough."""
    coordinators = run.spec_for(anchor.round).coordinators
    if len(packed) < 2 or packed[1] >= len(coordinators) or packed[0] >> len(coordinators):
        return None
    sealer = coordinators[packed[1]]
    voters = [hotkey for place, hotkey in enumerate(coordinators) if packed[0] >> place & 1]
    if sealer in voters or 1 + len(voters) < run.quorum(anchor.round):
        return None
    signed = statement(run.id, anchor, sealer)
    votes = (packed[at : at + VOTE_LENGTH] for at in range(2, len(packed), VOTE_LENGTH))
    are_true = len(packed) == votes_length(len(voters)) and all(
        _is_signed(voter, signed, vote) for voter, vote in zip(voters, votes, strict=True)
    )
    return sealer if are_true else None
