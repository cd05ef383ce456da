"""Pure decisions before the seal: which manifests are in order, and who reduces which part."""

import heapq
import statistics
from collections.abc import Sequence

from protocol.base.errors import InvalidError
from protocol.base.reasons import Code
from protocol.messages import Manifest, Seal, Signed
from protocol.messages.reduction import check_parts
from protocol.run import Round, Run
from protocol.update.rule import UpdateRule

Announcement = Signed[Manifest] | str
"""A manifest, or what was wrong with what a miner announced."""

BANDWIDTH_CAP = 4
"""Times the median: a boast must not draw the whole all-reduce to one peer."""


def check_manifest(
    run: Run, rule: UpdateRule, round: Round, base: Seal, hotkey: str, manifest: Manifest
) -> None:
    if (manifest.hotkey, manifest.round) != (hotkey, round.number):
        raise InvalidError("the manifest is another hotkey's, or another round's")
    if manifest.base != base.state_digest:
        raise InvalidError(
            f"it trained from state {manifest.base[:12]}, but the head is round {base.round}'s "
            f"{base.state_digest[:12]}",
            Code.STALE_BASE,
        )
    check_parts(rule, manifest)
    blocks, counts = manifest.block_list, manifest.page_counts
    if len(blocks) != len(counts) or len(set(blocks)) != len(blocks) or 0 in counts:
        raise InvalidError("block_list and page_counts must pair distinct blocks with their pages")
    first = run.boundary(base.round)
    if not all(first <= block <= round.close for block in blocks):
        raise InvalidError(f"block_list may name only blocks from {first} to {round.close}")
    if (manifest.inner_step, manifest.tokens) != (
        sum(counts),
        sum(counts) * run.spec.inner.page_tokens,
    ):
        raise InvalidError("inner_step and tokens do not add up to its page_counts")


def assign_reducers(bandwidths: Sequence[float], parts: int, round: int) -> tuple[int | None, ...]:
    """For each part, a place on the roster, in proportion to bandwidth; None if nobody can.

    Ties rotate with the round, so that all get their turn when there are fewer parts than members.
    """
    able = [place for place, bandwidth in enumerate(bandwidths) if bandwidth > 0]
    if not able:
        return (None,) * parts
    cap = BANDWIDTH_CAP * statistics.median_low(bandwidths[place] for place in able)
    cost = {place: 1 / min(bandwidths[place], cap) for place in able}
    queue = [
        (cost[place], (order - round * parts) % len(able), place)
        for order, place in enumerate(able)
    ]
    heapq.heapify(queue)
    assigned = []
    for _ in range(parts):
        finish, turn, place = queue[0]
        assigned.append(place)
        heapq.heapreplace(queue, (finish + cost[place], turn, place))
    return tuple(assigned)
