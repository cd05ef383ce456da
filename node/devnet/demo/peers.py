"""Who takes part in a demo."""

from collections import Counter
from dataclasses import dataclass

from protocol.base.errors import OperatorError

VALIDATOR, HONEST, ABSENT, CRASH = "validator", "honest", "absent", "crash"
FAULTS = (CRASH, "stall", "idle", ABSENT, "nan")
TWIN, SIBLING_SUFFIX = "twin", "-sibling"
CHEATERS = (
    *("noise", "zero", "flip", "scale", "spike", "copy", "echo", "lazy", "wrong-data", TWIN),
    *("on-off", "padded", "flicker", "boast", "braggart", "poison", "skimmer", "shallow"),
    *("prefix", "one-matrix", "thinned", "narrow", "sliver", "ungated"),
    *("coarse", "hoarder", "unsent", "inflated", "deserter", "favouring"),
    *("coasting", "guessing", "drifter", "amnesiac", "eight-bit"),
)
"""The names in `misbehaving.cheats.CHEATS`, repeated because that module imports torch."""
LIARS = (
    *("false-pay", "false-piece", "false-block", "ghost-anchor", "false-head", "erased-anchor"),
    *("false-state", "censor", "omit", "fork", "stall-syncs", "no-results", "drop-results"),
    *("unseat", "rewind", "false-term", "false-steps", "standby-sum"),
)
"""Likewise those in `misbehaving.liars.LIARS`. Each is one of the demo's validators."""
REDUCERS = (
    *("false-sum", "long-sum", "two-sums", "own-sum"),
    *("withhold", "serve-validators", "hide-inputs"),
)
"""And those in `misbehaving.reducers.REDUCERS`, which are miners."""
KINDS = (*FAULTS, *CHEATERS, *REDUCERS, *LIARS)
MAX_PEERS = 32


@dataclass(frozen=True)
class Player:
    name: str
    kind: str

    @property
    def is_sound(self) -> bool:
        return self.kind in (VALIDATOR, HONEST)

    @property
    def validates(self) -> bool:
        return self.kind == VALIDATOR or self.kind in LIARS


def choose_peers(miners: int, added: str, validators: int = 1) -> list[Player]:
    kinds = [kind.strip().lower() for kind in added.split(",") if kind.strip()]
    for kind in kinds:
        if kind not in KINDS:
            raise OperatorError(f"--add knows no {kind!r}; choose from {', '.join(KINDS)}")
    liars = sum(kind in LIARS for kind in kinds)
    if 2 * liars >= validators:
        raise OperatorError(
            f"only a majority can outvote {liars} lying coordinator(s); add --validators "
            f"{2 * liars + 1}"
        )
    if validators - liars + miners + len(kinds) + kinds.count(TWIN) > MAX_PEERS:
        raise OperatorError(
            f"a demo runs at most {MAX_PEERS} peers; lower --miners, or --add fewer"
        )
    players = [Player(VALIDATOR, VALIDATOR)]
    players += [Player(f"miner-{number}", HONEST) for number in range(1, miners + 1)]
    players += [Player(f"{VALIDATOR}-{n}", VALIDATOR) for n in range(2, validators - liars + 1)]
    seen: Counter[str] = Counter()
    for kind in kinds:
        seen[kind] += 1
        players.append(Player(kind if seen[kind] == 1 else f"{kind}-{seen[kind]}", kind))
        if kind == TWIN:
            players.append(Player(players[-1].name + SIBLING_SUFFIX, kind))
    return players
