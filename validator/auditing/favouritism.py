"""Reducers that leave members out.

That costs those members nothing: their progress goes to the next reducer of those weights, and is
paid then. A result is signed with who is in it, so the records show whom a reducer keeps leaving
out, and its verdict names them. But nobody can prove that a member sent what a reducer says it
never got. So it loses its bonus only for leaving out most of the others, which no minority can
feign.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable

from protocol.sync.log import Entry


def shunning(entries: Iterable[Entry]) -> dict[str, tuple[list[str], bool]]:
    """By reducer: the members that were merged in its syncs, and yet are missing from more of its
    results than they are in; and whether those are most. Anybody may be late once."""
    balances = defaultdict[str, Counter[str]](Counter)
    for entry in entries:
        places, merged = entry.roster.places if entry.roster else {}, set(entry.members())
        for outcome in entry.outcomes:
            for member in merged - {outcome.reducer}:
                is_in = places[member] in outcome.members
                balances[outcome.reducer][member] += -1 if is_in else 1
    found = {}
    for reducer, balance in balances.items():
        members = sorted(member for member, count in balance.items() if count > 0)
        are_most = len(members) > max(len(balance) / 2, 1)
        if are_most or (members := [member for member in members if balance[member] > 1]):
            found[reducer] = members, are_most
    return found
