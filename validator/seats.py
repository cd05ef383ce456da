"""Who is asked for a contribution when more miners join than the roster seats."""

from collections.abc import Sequence

from protocol.base.interfaces import Neuron
from protocol.spec import RunSpec
from validator.history import History
from validator.measuring.sampling import chance


def choose_seats(
    spec: RunSpec, candidates: Sequence[Neuron], history: History, entropy: str
) -> list[str]:
    """Audited miners by their work, but for some seats that go by lot. In the candidates' order.

    A miner is a newcomer until it has passed a replay, and newcomers come first in the lot. Rounds
    that it spends without a seat do not count against it.
    """
    seats = spec.roster.seats
    merits: dict[str, float] = {}
    newcomers, last = [], []
    for neuron in sorted(candidates, key=lambda neuron: chance("seat", entropy, neuron.hotkey)):
        account = history.account_of(neuron)
        if account and (account.barred or not account.pace):
            last.append(neuron.hotkey)
        elif account and account.unvested:
            merits[neuron.hotkey] = min(account.pace, account.unvested)
        else:
            newcomers.append(neuron.hotkey)
    by_merit = seats - min(spec.roster.newcomer_seats, seats // 2)
    best = sorted(merits, key=merits.__getitem__, reverse=True)[:by_merit]
    rest = [hotkey for hotkey in merits if hotkey not in best]
    seated = set([*best, *newcomers, *rest, *last][:seats])
    return [neuron.hotkey for neuron in candidates if neuron.hotkey in seated]
