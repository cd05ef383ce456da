"""Who is asked for a contribution when more miners join than the roster seats."""

from collections.abc import Sequence
from statistics import fmean

from protocol.base.interfaces import Neuron
from protocol.spec import RunSpec
from validator.history import History, Record
from validator.history.credit import believed_tokens
from validator.history.standing import barred_for
from validator.measuring.sampling import chance

RECENT_ENTRIES = 8


def choose_seats(
    spec: RunSpec, candidates: Sequence[Neuron], history: History, entropy: str
) -> list[str]:
    """Audited miners by their work, but for some seats that go by lot. In the candidates' order.

    A miner is a newcomer until its first audit, and newcomers come first in the lot.
    """
    seats = spec.roster.seats
    merits: dict[str, float] = {}
    newcomers, last = [], []
    for neuron in sorted(candidates, key=lambda neuron: chance("seat", entropy, neuron.hotkey)):
        record = history.record_of(neuron)
        if barred_for(history, record) or (record and not _merit(record)):
            last.append(neuron.hotkey)
        elif record and record.findings:
            merits[neuron.hotkey] = _merit(record)
        else:
            newcomers.append(neuron.hotkey)
    by_merit = seats - min(spec.roster.newcomer_seats, seats // 2)
    best = sorted(merits, key=merits.__getitem__, reverse=True)[:by_merit]
    rest = [hotkey for hotkey in merits if hotkey not in best]
    seated = set([*best, *newcomers, *rest, *last][:seats])
    return [neuron.hotkey for neuron in candidates if neuron.hotkey in seated]


def _merit(record: Record) -> float:
    """Work for each contribution delivered, so that rounds spent without a seat cost nothing."""
    return fmean(believed_tokens(record)[-RECENT_ENTRIES:])
