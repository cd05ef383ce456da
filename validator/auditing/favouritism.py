"""Reducers that leave members out.

That costs those members nothing: their progress goes to the next reducer of those weights, and is
paid then. Nor can anybody prove that a member sent what a reducer says it never got. So a reducer
loses only its bonus, and only for leaving out most of the others, which no minority can feign.
"""

from collections import Counter
from collections.abc import Iterable

from protocol.sync.log import Entry


def shunning(entries: Iterable[Entry]) -> set[str]:
    """The reducers most of whose results lack most of the others who were merged in that sync."""
    balance = Counter[str]()
    for entry in entries:
        places = entry.roster.places if entry.roster else {}
        merged = {places[hotkey] for hotkey in entry.members()}
        for outcome in entry.outcomes:
            if len(others := merged - {places.get(outcome.reducer)}) > 1:
                lacks_most = 2 * len(others - outcome.members) > len(others)
                balance[outcome.reducer] += 1 if lacks_most else -1
    return {reducer for reducer, count in balance.items() if count > 0}
