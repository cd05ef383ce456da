"""A miner's bytes in a round, against an all-gather of the same contributions.

The real miner and validator loops play in one process, over the simulation's transport. Bytes are
the journal's: every request and reply, sent or received, but not the DHT or libp2p's framing.
"""

from dataclasses import asdict, dataclass
from functools import partial
from statistics import mean
from typing import Any

from benchmarks import report
from benchmarks.report import Spread
from protocol.messages import Manifest, open_signed
from protocol.update.config import TUNED
from tests.simulation.world import SPEC, World, simulate

MODELS = {
    "150k": {"hidden_size": 64, "intermediate_size": 208, "num_hidden_layers": 2},
    "2M": {"hidden_size": 256, "intermediate_size": 896, "num_hidden_layers": 2},
}
CODECS = ("dense", "sparse")
PEERS = (2, 3, 4, 8, 16, 32)
PARTS = 32
"""So that every miner reduces. The 1.1B model has 263."""


@dataclass(frozen=True)
class Case:
    model: str
    codec: str
    miners: int
    rounds: int


def measure(case: Case) -> list[dict[str, float]]:
    """The first round is left out: its bytes include joining."""

    async def story(world: World) -> list[dict[str, float]]:
        world.start_all()
        await world.finish_round(case.rounds + 1)
        return [_count(world, number) for number in range(2, case.rounds + 2)]

    usual: dict[str, Any] = SPEC
    spec = {
        "model": usual["model"] | MODELS[case.model],
        "inner": usual["inner"] | {"optimizer": "adamw"},
        "update": asdict(TUNED[case.codec]) | {"parts": PARTS},
        "incentives": usual["incentives"] | {"audits": 0},
        "publish": usual["publish"] | {"checkpoint_every": 4},
    }
    return simulate(story, validators=1, miners=case.miners, spec=spec)


def _count(world: World, number: int) -> dict[str, float]:
    seal = world.seal(number)
    if seal is None or len(seal.roster) != len(world.miners):
        raise RuntimeError(f"round {number} did not merge every miner")
    blobs = (world.blobs[member.manifest.digest] for member in seal.roster)
    manifests = [open_signed(Manifest, blob, world.run.id).message for blob in blobs]
    contribution = mean(sum(ref.length for ref in each.parts) for each in manifests)
    entries = (entry for miner in world.miners for entry in miner.peer.journal.entries)
    moved = [entry.bytes_sent + entry.bytes_received for entry in entries if entry.round == number]
    return {
        "mean": mean(moved),
        "most": max(moved),
        # At its best: each part goes to each other miner once, with no request and no manifest.
        "all-gather": 2 * (len(manifests) - 1) * contribution,
        "coordinator's parts": seal.reducers.count(None),
        "fp32": 4 * world.miners[0].peer.rule.layout.size,
    }


def _row(case: Case, rounds: list[dict[str, float]]) -> dict[str, Any]:
    def column(name: str) -> list[float]:
        return [each[name] for each in rounds]

    return {
        "parameters": case.model,
        "codec": case.codec,
        "miners": case.miners,
        "ours, kB": Spread.of(column("mean")).median / 1e3,
        "busiest miner, kB": Spread.of(column("most")).median / 1e3,
        "all-gather, kB": Spread.of(column("all-gather")).median / 1e3,
        "ours / all-gather": report.ratio(column("mean"), column("all-gather")),
        "busiest / all-gather": report.ratio(column("most"), column("all-gather")).median,
        "parts left to the coordinator": Spread.of(column("coordinator's parts")).median,
        "ours / fp32 model": report.ratio(column("mean"), column("fp32")).median,
    }


def main() -> None:
    flags = report.parser(__doc__)
    flags.add_argument("--codecs", nargs="+", choices=CODECS, default=CODECS)
    args = flags.parse_args()
    cache = report.Cache("traffic", args.fresh)
    # The larger model shows what is left once requests and manifests stop mattering.
    sizes = [*(("150k", miners) for miners in PEERS[2:]), *(("2M", miners) for miners in PEERS)]
    cases = [
        Case(model, codec, miners, rounds=1 if args.quick else 3)
        for codec in args.codecs
        for model, miners in (sizes[:2] if args.quick else sizes)
    ]
    rows = [_row(case, cache.get(case, partial(measure, case))) for case in cases]
    report.publish("traffic", {"A miner's bytes in a round, sent and received": rows}, args)


if __name__ == "__main__":
    main()
