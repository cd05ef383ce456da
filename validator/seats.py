"""Who is asked for a contribution when more miners join than the roster seats."""

from collections.abc import Sequence

from protocol.ports import Neuron
from protocol.spec import RunSpec
from validator.draws import chance
from validator.history import History


def choose_seats(
    spec: RunSpec, candidates: Sequence[Neuron], history: History, entropy: str
) -> list[str]:
    hotkeys = sorted((each.hotkey for each in candidates), key=lambda key: chance(entropy, key))
    newcomers = [key for key in hotkeys if key not in history.miners]
    kept = newcomers[: spec.roster.newcomer_seats]
    known = [key for key in hotkeys if key in history.miners]
    seated = set([*kept, *known, *newcomers[len(kept) :]][: spec.roster.seats])
    return [each.hotkey for each in candidates if each.hotkey in seated]
