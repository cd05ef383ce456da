"""What miners announce, and who reduces which part."""

import heapq
import statistics
from collections.abc import Sequence

from protocol.messages import Manifest, Signed

Announcement = Signed[Manifest] | str
"""A manifest, or what was wrong with what a miner announced."""

BANDWIDTH_CAP = 4
"""Times the median: a boast must not draw the whole all-reduce to one peer."""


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
