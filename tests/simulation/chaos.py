"""From a seed to a script of faults, and from the script to what happens in the world."""

import asyncio
import random
from dataclasses import dataclass, field

from tests.simulation.services import CONGESTION_BLOCKS
from tests.simulation.world import BLOCK_SECONDS

STORMY_ROUNDS = 3
CALM_ROUNDS = 2

MINER_STEPS = ("contribute", "seal", "sending", "reducing", "apply")
VALIDATOR_STEPS = (
    *("manifests", "merge", "close", "offering", "anchoring", "judge", "publishing"),
    *("record 1", "record 2", "record 4", "record 6"),
)
CHAIN_FAULTS = (
    "chain down",
    "chain hangs",
    "chain stale",
    "chain congested",
    "chain loses replies",
)
HUB_FAULTS = ("hub down", "hub hangs", "hub throttles", "hub refuses", "hub stale", "hub lies")
PEER_FAULTS = ("kill", "kill", "freeze", "slow", "serves wrong bytes", "truncates", "rot")
HARMLESS = ("cut", "withholds", *HUB_FAULTS)
"""These must not cost even their victim a round."""


@dataclass(frozen=True)
class Fault:
    kind: str
    node: str
    round: int
    step: str
    blocks: int
    """How long it lasts."""
    delay: float = 0.0
    """Seconds from the step."""
    others: tuple[str, ...] = ()


@dataclass
class Storm:
    """Plays faults, and notes who was disturbed during which blocks."""

    world: object
    spells: list = field(default_factory=list)
    tasks: list = field(default_factory=list)

    def schedule(self, fault):
        def begin():
            self.tasks.append(asyncio.create_task(self._play(fault)))

        self.world.when(self.world.nodes[fault.node], fault.round, fault.step, begin)

    def disturbed(self, node, first, last, kinds=None):
        return any(
            name == node.name and start <= last and first <= end
            for name, kind, start, end in self.spells
            if (kind in kinds if kinds else kind not in HARMLESS)
        )

    async def passed(self):
        self.world.triggers.clear()
        await asyncio.gather(*self.tasks)

    async def _play(self, fault):
        world, node = self.world, self.world.nodes[fault.node]
        if fault.delay:
            await asyncio.sleep(fault.delay)
        hit = (fault.node, *fault.others) if fault.kind == "partition" else (fault.node,)
        # Congestion outlasts its spell: what was sent during it is still on its way.
        end = (
            world.block
            + fault.blocks
            + 1
            + (CONGESTION_BLOCKS if fault.kind == "chain congested" else 0)
        )
        self.spells += [(name, fault.kind, world.block, end) for name in hit]
        undo = self._strike(fault, node, hit)
        await asyncio.sleep(fault.blocks * BLOCK_SECONDS)
        undo()

    def _strike(self, fault, node, hit):
        world = self.world
        match fault.kind:
            case "kill" | "move" | "wipe" | "rot":
                node.kill()
                self._damage(fault, node)
                return node.start
            case "freeze":
                node.freeze()
                return node.thaw
            case "partition":
                counter, keys = world.apart, hit
            case "cut":
                counter, keys = world.cut, [frozenset((node.name, *fault.others))]
            case "withholds":
                counter, keys = node.faults, [f"withholds from {fault.others[0]}"]
            case _:
                counter, keys = node.faults, [fault.kind]
        counter.update(keys)
        return lambda: counter.subtract(keys)

    def _damage(self, fault, node):
        if fault.kind == "move":
            node.port += 1000
        elif fault.kind == "wipe":
            node.wipe()
        elif fault.kind == "rot":
            files = sorted(path for path in node.folder.rglob("*") if path.is_file())
            files = [path for path in files if path.stat().st_size and path.name != "journal.json"]
            for path in self.world.random.sample(files, len(files) // 4):
                data = bytearray(path.read_bytes())
                data[len(data) // 2] ^= 0xFF
                path.write_bytes(data)


def script(seed, validators, miners):
    """Validators are struck as often as all the miners together."""
    draw, faults = random.Random(f"faults {seed}"), []
    for _ in range(draw.randint(2, 7)):
        is_validator = draw.random() < 0.5
        node = draw.choice([validators[0], *validators] if is_validator else miners)
        groups = [PEER_FAULTS, PEER_FAULTS, CHAIN_FAULTS, HUB_FAULTS, ("partition", "move")]
        if not is_validator:
            groups.append(("cut", "withholds", "wipe"))
        kind = draw.choice(draw.choice(groups))
        rest = [name for name in (*validators, *miners) if name != node]
        others = {
            "partition": draw.sample(rest, draw.randint(0, len(rest) // 2)),
            "cut": [draw.choice([name for name in rest if name in miners])],
            "withholds": [draw.choice([name for name in rest if name in miners])],
        }.get(kind, [])
        faults.append(
            Fault(
                kind,
                node,
                round=draw.randint(1, STORMY_ROUNDS),
                step=draw.choice(VALIDATOR_STEPS if is_validator else MINER_STEPS),
                blocks=draw.choice((0, 1, 3, 10, 25, 60)),
                delay=draw.choice((0, 0, 0.2, 1, 15)),
                others=tuple(others),
            )
        )
    return faults
