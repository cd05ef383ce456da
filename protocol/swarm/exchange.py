"""How a seal's result reaches its members, so that none moves more bytes than in an all-gather.

A sparse result holds every coordinate that anybody sent, so with a small roster it is about as
large as all contributions together, and a butterfly all-reduce moves it twice. Under version 2 the
coordinator, which holds everything, therefore serves as many parts itself as it must.
"""

from collections.abc import Sequence
from statistics import fmean

from protocol.messages import BlobRef, Manifest, Seal, Signed
from protocol.messages.parts import HEADER_LENGTH
from protocol.update.rule import UpdateRule

REQUEST_BYTES = 640
"""A request with the caller's record, and the reply's status."""
SMALL_PART_BYTES = 2**14
_OTHER_REQUESTS = 32
"""Greetings, probes, announcements and offers."""
_SEAL_BYTES_AN_ENTRY = 256
_MARGIN = 0.9
"""A sparse contribution is a little shorter than the longest that its codec allows."""


def is_frugal(version: int, rule: UpdateRule) -> bool:
    """Whether a run follows the rules of this module."""
    return version >= 2 and not rule.codec.sends_every_value


def is_bundle(refs: Sequence[BlobRef]) -> bool:
    """Whether these parts are so small that one request should ask for them all."""
    return sum(ref.length for ref in refs) < len(refs) * SMALL_PART_BYTES


def within_all_gather(
    reducers: Sequence[int | None],
    manifests: Sequence[Signed[Manifest]],
    reduced: Sequence[BlobRef],
    validators: int,
) -> tuple[int | None, ...]:
    """The reducers, with None for each part that would take its reducer over an all-gather's bytes.

    `manifests` are in roster order. Validators fetch each part from its reducer too.
    """
    others = len(manifests) - 1
    contributions = [_moved(each.message.parts) for each in manifests]
    budget = 2 * others * fmean(sum(ref.length for ref in e.message.parts) for e in manifests)
    lists = [each.ref for each in manifests]
    overhead = _OTHER_REQUESTS * REQUEST_BYTES + _SEAL_BYTES_AN_ENTRY * (len(reduced) + len(lists))
    # At most: a contribution goes to the coordinator and to the reducers, and the result comes.
    loads = [2 * each + _moved([*reduced, *lists]) + overhead for each in contributions]
    kept: list[int | None] = []
    for index, place in enumerate(reducers):
        if place is not None:
            loads[place] += _moved([each.message.parts[index] for each in manifests])
            loads[place] += (others + validators) * _moved([reduced[index]])
        kept.append(place if place is not None and loads[place] <= budget else None)
    return tuple(kept)


def members_reduce_all(rule: UpdateRule, seal: Seal) -> bool:
    """Whether even the coordinator's copy of the result is too long, and the others' contributions
    are shorter. Each member then fetches those from the coordinator, and reduces every part."""
    if not is_frugal(seal.version, rule) or any(place is not None for place in seal.reducers):
        return False
    others, result = len(seal.roster) - 1, sum(ref.length for ref in seal.reduced)
    contribution = sum(HEADER_LENGTH + rule.max_payload(i) for i in range(rule.layout.parts))
    inputs = others * (_MARGIN * contribution + seal.roster[0].manifest.length)
    return inputs < result and contribution + result > _MARGIN * 2 * others * contribution


def _moved(refs: Sequence[BlobRef]) -> int:
    return sum(ref.length + REQUEST_BYTES for ref in refs)
