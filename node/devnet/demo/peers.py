"""Who takes part in a demo."""

from collections import Counter
from dataclasses import dataclass

from protocol.base.errors import OperatorError

VALIDATOR, HONEST, ABSENT, CRASH = "validator", "honest", "absent", "crash"
FAULTS = (CRASH, "stall", "idle", ABSENT, "nan")
TWIN, SIBLING_SUFFIX = "twin", "-sibling"
CHEATERS = (
    *("noise", "zero", "flip", "scale", "spike", "copy", "echo", "lazy", "wrong-data", TWIN),
    *("on-off", "padded", "flicker", "boast", "braggart", "poison"),
)
"""The names in `misbehaving.cheats.CHEATS`, repeated because that module imports torch."""
KINDS = (*FAULTS, *CHEATERS)
MAX_PEERS = 32


@dataclass(frozen=True)
class Player:
    name: str
    kind: str

    @property
    def is_sound(self) -> bool:
        return self.kind in (VALIDATOR, HONEST)


def choose_peers(miners: int, added: str) -> list[Player]:
    kinds = [kind.strip().lower() for kind in added.split(",") if kind.strip()]
    for kind in kinds:
        if kind not in KINDS:
            raise OperatorError(f"--add knows no {kind!r}; choose from {', '.join(KINDS)}")
    if 1 + miners + len(kinds) + kinds.count(TWIN) > MAX_PEERS:
        raise OperatorError(
            f"a demo runs at most {MAX_PEERS} peers; lower --miners, or --add fewer"
        )
    players = [Player(VALIDATOR, VALIDATOR)]
    players += [Player(f"miner-{number}", HONEST) for number in range(1, miners + 1)]
    seen: Counter[str] = Counter()
    for kind in kinds:
        seen[kind] += 1
        players.append(Player(kind if seen[kind] == 1 else f"{kind}-{seen[kind]}", kind))
        if kind == TWIN:
            players.append(Player(players[-1].name + SIBLING_SUFFIX, kind))
    return players
