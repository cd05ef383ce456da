"""Where a round's time went, from its nodes' journals. All times are of one monotonic clock."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass

from protocol.peer import Peer
from protocol.run import Round

TRANSFER = ("announce", "collect", "all-reduce")
COMPUTING = ("contribute", "screen and seal", "outer step", "apply")
CHAIN_WAITS = ("see the boundary", "anchor")
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Timeline:
    """One node's round."""

    at: dict[str, float]
    """When each of the journal's phases began, the last reduced part `arrived`, and the node saw
    the round `settled` on the chain."""
    members: int
    state_digest: str | None
    bytes_moved: int


async def observe(peer: Peer, round: Round) -> Timeline:
    """Only listens. Returns once the node has closed the round in its journal."""
    at: dict[str, float] = {}

    async def note_arrival() -> None:
        await peer.follower.joined.wait_for(lambda: peer.follower.all_reduces_of(round))
        reduced = peer.follower.all_reduces_of(round)[0].seal.message.reduced
        await peer.store.changed.wait_for(lambda: all(peer.store.has(r.digest) for r in reduced))
        at["arrived"] = time.monotonic()

    await peer.clock.reach(round.boundary)
    began, entry = time.monotonic(), peer.journal.current
    arrival = asyncio.create_task(note_arrival())
    await peer.view.settle(round)
    at["settled"] = time.monotonic()
    while peer.journal.current is entry:
        await asyncio.sleep(_POLL_SECONDS)
    arrival.cancel()
    seal = peer.state.seal_of(round.number)
    return Timeline(
        at | {phase.name: began + phase.seconds for phase in entry.phases},
        len(seal.message.roster) if seal else 0,
        entry.state_digest,
        entry.bytes_sent + entry.bytes_received,
    )


def stages(boundary: float, coordinator: Timeline, miners: Sequence[Timeline]) -> dict[str, float]:
    """Seconds that add up to the time from the chain's finalizing the boundary to the last miner's
    apply. A stage ends when its last miner is through."""
    nodes = [coordinator, *miners]
    digests = {node.state_digest for node in nodes}
    if len(digests) != 1 or any(node.members != len(miners) for node in nodes):
        raise RuntimeError("a round did not merge every miner; run it on a less busy machine")

    def times(name: str) -> list[float]:
        return [miner.at[name] for miner in miners]

    ends = {
        "see the boundary": max(times("contribute")),
        "contribute": max(times("seal")),
        "announce": coordinator.at["collect"],
        "collect": coordinator.at["screen"],
        "screen and seal": coordinator.at["all-reduce"],
        "all-reduce": max(times("arrived")),
        "outer step": max(times("anchor")),
        "anchor": min(times("settled")),
        "apply": max(times("train")),
    }
    seconds, now = {}, boundary
    for name, end in ends.items():
        seconds[name], now = max(end - now, 0.0), max(end, now)
    return seconds
