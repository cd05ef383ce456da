"""How a peer's bytes and memory grow with the roster.

A real validator and light members play in one process, over the simulation's transport. A light
member is a real peer that sends noise, and has no trainer. Bytes are the journal's: every request
and reply, sent or received, but not the DHT or libp2p's framing.

Hundreds of copies of a large model do not fit on one machine. So a small one is measured, and for
the large ones its payloads are replaced by theirs, which follow from the codec.
"""

import asyncio
from collections.abc import Coroutine
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

import psutil
import torch

from benchmarks import report
from benchmarks.round_hosts import Place, run_together
from protocol.base.tasks import Signal
from protocol.peer import Peer
from protocol.run import Round
from protocol.sync.sync import Progress
from protocol.update.config import UpdateConfig
from tests.simulation.world import SPEC, World, simulate

WIDE = {"hidden_size": 64, "intermediate_size": 208, "num_hidden_layers": 2}
"""146k parameters: enough for each of 256 members to reduce a part."""
LARGE = {"25M": 25_000_000, "1.1B": 1_100_000_000}
SEATS = 1024
WARM_UP_SYNCS = 2
"""The first is planned for whoever asked first. In the second, members introduce themselves."""
_PATIENCE_SECONDS = 7200


@dataclass(frozen=True)
class Case:
    members: int
    is_wide: bool = True


class _Turns:
    """Members send only when told, so that a sync's bytes can be counted apart from the next's."""

    def __init__(self) -> None:
        self.allowed = -1
        self.changed = Signal()

    def allow(self, sync: int) -> None:
        self.allowed = sync
        self.changed.notify()


class _LightMember:
    """A `Role` and a `Source`."""

    def __init__(self, turns: _Turns, process: Any, shards: object) -> None:
        self._peer: Peer = process.peer
        self._peer.follower.source = self
        self._turns = turns

    @property
    def has_work(self) -> bool:
        return self._turns.allowed >= 0

    async def progress(self, fragment: int) -> Progress:
        await self._turns.changed.wait_for(lambda: self._turns.allowed > self._peer.log.tip.syncs)
        return Progress(1e-4 * torch.randn(self._peer.rule.layout.size), 1, self._turns.allowed)

    def background_tasks(self) -> list[Coroutine[Any, Any, None]]:
        return []

    async def start(self) -> None:
        pass

    async def play_round(self, round: Round) -> None:
        await asyncio.Event().wait()


def measure(case: Case) -> dict[str, float]:
    """One sync of the whole model, in which every member is merged."""
    usual: dict[str, Any] = SPEC
    spec = {
        "model": usual["model"] | (WIDE if case.is_wide else {}),
        "update": {"fragments": 1},
        "roster": {"seats": SEATS},
        "incentives": usual["incentives"] | {"audits": 0},
    }
    return simulate(partial(_story, case), validators=1, miners=0, uids=SEATS + 1, spec=spec)


async def _story(case: Case, world: World) -> dict[str, float]:
    turns, empty = _Turns(), psutil.Process().memory_info().rss
    members = [world.add(f"m{n}", partial(_LightMember, turns)) for n in range(case.members)]
    nodes = [*world.validators, *members]
    world.ledger.advance(3)
    world.start_all()
    await world.reach(world.run.start_block)
    turns.allow(0)
    await world.reach(world.block + 2)

    async def play(syncs: int) -> list[int]:
        turns.allow(syncs)
        while not all(_has_applied(node, syncs) for node in nodes):
            await asyncio.sleep(1)
        await asyncio.sleep(2)  # for the validator's sample of a sum
        return [
            (journal := node.peer.journal.current).bytes_sent + journal.bytes_received
            for node in nodes
        ]

    before, after = await play(WARM_UP_SYNCS), await play(WARM_UP_SYNCS + 1)
    coordinator, *others = (late - early for early, late in zip(before, after, strict=True))
    rule, entry = nodes[0].peer.rule, nodes[0].peer.log.entries[-1]
    weights = nodes[0].peer.log.weights.public(rule.layout.whole)
    if len(entry.members()) != case.members:
        raise RuntimeError(f"the sync merged {len(entry.members())} of {case.members} members")
    if not all(torch.equal(e.peer.log.weights.public(rule.layout.whole), weights) for e in members):
        raise RuntimeError("the members hold different weights")
    return {
        "parameters": rule.layout.size,
        "payload": rule.payload_length(rule.layout.whole),
        "reducers": len(entry.outcomes),
        "coordinator": coordinator,
        "mean": fmean(others),
        "most": max(others),
        "memory": (psutil.Process().memory_info().rss - empty) / len(nodes),
    }


def _has_applied(node: Any, syncs: int) -> bool:
    for error in filter(None, [node.error, *node.world.crashes]):
        raise error
    return bool(node.peer.log.tip.syncs >= syncs)


def payloads(members: int, payload: float) -> dict[str, float]:
    """What of a sync's bytes are values, if everybody reduces, and both ways have one width."""
    return {
        "member": payload * (4 * (members - 1) + 1) / members,  # the one is for the coordinator
        "coordinator": payload,
    }


def for_model(members: int, found: dict[str, float], parameters: int) -> dict[str, float]:
    """The bytes of an outer step, and of memory, under the default settings of a sync."""
    update = UpdateConfig()
    payload = update.contribution_bytes(parameters)
    small, large = payloads(members, found["payload"]), payloads(members, payload)
    # The validator samples a part's inputs in every sync here, and else in one of each outer step.
    others = {
        "member": found["mean"] - small["member"] - found["payload"] / members,
        "coordinator": found["coordinator"] - small["coordinator"] - found["payload"],
    }
    sampled = {"member": 1 / members, "coordinator": 1}
    return {
        role: large[role] + update.fragments * rest + sampled[role] * payload / update.fragments
        for role, rest in others.items()
    } | {"memory": found["memory"] + update.state_bytes(parameters)}


def _apart(case: Case) -> dict[str, float]:
    """In a process of its own, whose memory no earlier case has grown."""
    jobs = [(Place(), lambda tell: tell(measure(case)))]
    found: dict[str, float] = run_together(jobs, _PATIENCE_SECONDS)[0]
    return found


def main() -> None:
    args = report.parser(__doc__).parse_args()
    cache = report.Cache("traffic", args.fresh)
    cases = [Case(4), Case(16)] if args.quick else [*map(Case, (16, 64, 256)), Case(SEATS, False)]
    found = {case: cache.get(case, partial(_apart, case)) for case in cases}
    measured = [
        {
            "members": case.members,
            "parameters": each["parameters"],
            "reducers": each["reducers"],
            "mean member, kB": each["mean"] / 1e3,
            "busiest, kB": each["most"] / 1e3,
            "coordinator, kB": each["coordinator"] / 1e3,
            "memory a peer, MB": each["memory"] / 1e6,
        }
        for case, each in found.items()
    ]
    scaled = []
    for name, parameters in LARGE.items():
        sizes = {e.members: for_model(e.members, found[e], parameters) for e in cases if e.is_wide}
        for members, each in sizes.items():
            row = {f"{role}, MB": size / 1e6 for role, size in each.items()}
            growth = max(size / sizes[cases[0].members][role] - 1 for role, size in each.items())
            scaled.append({"model": name, "members": members, **row, "most growth": growth})
    tables = {"One sync, sent and received": measured, "An outer step of larger models": scaled}
    report.publish("traffic", tables, args)


if __name__ == "__main__":
    main()
