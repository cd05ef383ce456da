"""Assigns the corpus's rows to miners, so that no row is read twice in an epoch.

The assignment is a pure function of the seals, so every peer can check it. Rows are positions in
the shuffled corpus (`protocol.training.data.deck`). Each seal has a table of the free rows, and of
each member's hand: the rows reserved for its next few rounds. The next seal removes the rows that
it merged, and refills each hand at that miner's pace. So a fast miner takes the rows that a slow
one leaves, and all finish an epoch together.

A new miner has no hand yet. So each UID also has a room, a fixed range of every epoch, whose free
rows it reads when it has no hand or has used it up. Miners start a round before the last one is
sealed, so a seal also repeats the previous table.
"""

from collections.abc import Iterator, Mapping, Sequence
from statistics import median_low
from typing import NamedTuple

from protocol.messages import MAX_FREE, MAX_STRETCHES, MAX_UIDS, Hand, Manifest, Member, Seal, Table
from protocol.run import Run
from protocol.training.data.stretches import Stretches, between, count, joined, taken, without

ROUNDS_IN_HAND = 4
"""The round under way, the next, and two more for a round that is skipped or a miner that speeds
up. It also gives a miner two rounds in which to fetch the shards."""
MAX_PACE = 8
"""A hand is sized for at most this many times the median claim. Claims are not audited yet, and a
false one must not reserve the whole corpus."""
ROOM_EPOCHS = 8
"""Epochs in which a UID has a room. Among four UIDs, that lets a miner with no hand read as many
rows as two epochs have."""
_DECK_SPAN = 2**48
"""Each corpus of a run gets its own range of positions, so that amended data cannot be confused
with the old."""


class _Deck(NamedTuple):
    origin: int
    rows: int
    """In one epoch."""


def hand_at(run: Run, table: Table | None, uid: int, block: int, uids: int) -> Stretches:
    """The rows that this UID reads, in order, if it begins at that block and knows that table.

    `uids` are registered, which sizes the rooms until a seal does.
    """
    deck = _deck_of(run, run.round_at(block) + 1)
    return _hand(deck, _current(deck, table, uids), uid) if deck else ()


def next_rows(hand: Stretches, spent: Stretches) -> Stretches:
    """The unread rows of a hand, as many ranges as one claim may name. Any further rows are drawn
    with replacement."""
    return without(hand, spent)[:MAX_STRETCHES]


def is_dealt(
    run: Run, base: Seal, round: int, uid: int, claims: Mapping[int, tuple[int, Stretches]]
) -> bool:
    """Whether these are the UID's next rows. `claims` has, by block, how many it read, and which.

    After work that was not merged, a miner may have passed over some rows of its hand.
    """
    member = next((each for each in base.roster if each.uid == uid), None)
    spent = member.rows or () if member else ()
    may_pass = member is None or round > base.round + 1
    for block, (read, rows) in sorted(claims.items()):
        hands = _possible_hands(run, base, uid, block)
        if may_pass:
            is_next = any(not without(rows, without(hand, spent)) for hand in hands)
        else:
            is_next = any(rows == taken(next_rows(hand, spent), read) for hand in hands)
        if not is_next or count(rows) > read or count(joined(sorted(rows))) < count(rows):
            return False
        spent += rows
    return True


def rows_read(manifest: Manifest) -> Stretches | None:
    """What a seal records of that manifest's rows."""
    if manifest.rows is None:
        return None
    return joined(stretch for claim in manifest.rows for stretch in claim)[:MAX_STRETCHES]


def next_table(run: Run, base: Seal, round: int, roster: Sequence[Member]) -> Table | None:
    deck = _deck_of(run, round)
    if deck is None:
        return None
    if not roster:
        return base.table
    uids = 1 + max(member.uid or 0 for member in roster)
    old, tokens = _current(deck, base.table, uids), run.spec.inner.sequence_length
    read = [stretch for member in roster for stretch in member.rows or ()]
    free = without(old.free, read)
    held = {hand.uid: without(hand.rows, read) for hand in old.hands}
    most = MAX_PACE * median_low(member.tokens for member in roster)
    paces = {member.uid or 0: min(member.tokens, most) // tokens for member in roster}
    hands = {uid: held.pop(uid, ()) for uid in sorted(paces)}
    # A round at a time, so that the last rows of an epoch are shared fairly.
    for rounds in range(1, ROUNDS_IN_HAND + 1):
        for uid, hand in hands.items():
            if (missing := rounds * paces[uid] - count(hand)) > 0:
                # Its miner has begun the first of these rounds already, by the old table.
                begun = _room(deck, old.uids, free, uid) if rounds == 1 else ()
                more = taken(begun, missing) or _fresh_rows(deck, free, hand, missing)
                hands[uid] = joined((*hand, *more))[:MAX_STRETCHES]
                free = without(free, hands[uid])
    # The hands of those who were not merged come free last, since they may still be reading them.
    free = joined(sorted([*free, *(stretch for hand in held.values() for stretch in hand)]))
    widest = sorted(free, key=lambda stretch: stretch[0] - stretch[1])[:MAX_FREE]
    return Table(
        origin=deck.origin,
        uids=max(old.uids, uids),
        free=tuple(sorted(widest)),
        hands=tuple(Hand(uid=uid, rows=rows) for uid, rows in hands.items()),
    )


def _deck_of(run: Run, round: int) -> _Deck | None:
    """The corpus of that round, or None if the run draws its rows with replacement."""
    amended = (each.data for each in run.amendments if each.data and each.from_round <= round)
    sizes = [run.spec.data.rows, *(data.rows for data in amended)]
    if not sizes[0] or not (rows := sizes[-1]):
        return None
    return _Deck(-(-(len(sizes) - 1) * _DECK_SPAN // rows) * rows, rows)


def _possible_hands(run: Run, base: Seal, uid: int, block: int) -> Iterator[Stretches]:
    """A miner may have begun before `base` or after it, and have seen any number of UIDs."""
    for bits in range(MAX_UIDS.bit_length()):
        for table in (base.last_table, base.table):
            yield hand_at(run, table, uid, block, 2**bits)


def _current(deck: _Deck, table: Table | None, uids: int) -> Table:
    """Before the first seal of a corpus, all of its rows are free."""
    if table and table.origin == deck.origin:
        return table
    everything = (deck.origin, deck.origin + _DECK_SPAN // 2)
    return Table(origin=deck.origin, uids=uids, free=(everything,), hands=())


def _hand(deck: _Deck, table: Table, uid: int) -> Stretches:
    held = next((hand.rows for hand in table.hands if hand.uid == uid), ())
    return joined((*held, *_room(deck, table.uids, table.free, uid)))


def _room(deck: _Deck, uids: int, free: Stretches, uid: int) -> Stretches:
    """The free rows in this UID's room.

    A room's start, as a fraction of the epoch, is the UID with its bits reversed: 1/2, 1/4, 3/4,
    1/8 and so on. Those starts are far apart however many UIDs register later.
    """
    bits, first = max(uid, uids - 1).bit_length(), free[0][0] // deck.rows if free else 0
    number = int(f"{uid:0{bits}b}"[::-1], 2)
    low, high = (each * deck.rows >> bits for each in (number, number + 1))
    epochs = (epoch * deck.rows for epoch in range(first, first + ROOM_EPOCHS))
    return joined(each for start in epochs for each in between(free, start + low, start + high))


def _fresh_rows(deck: _Deck, free: Stretches, hand: Stretches, missing: int) -> Stretches:
    """Picks `missing` free rows from the oldest unfinished epoch.

    It prefers the rows right after the hand, which need no new shards. Otherwise it starts in the
    middle of the widest free range, since another miner may be reading from that range's start.
    """
    gaps = between(free, 0, (free[0][0] // deck.rows + 1) * deck.rows) if free else ()
    ahead = taken((gap for gap in gaps if hand and gap[0] == hand[-1][1]), missing)
    if (missing := missing - count(ahead)) == 0:
        return ahead
    start, end = max(without(gaps, ahead), key=lambda gap: gap[1] - gap[0], default=(0, 0))
    is_wide = end - start >= 2 * ROUNDS_IN_HAND * missing
    elsewhere = (((start + end) // 2, end),) if is_wide else without(free, ahead)
    return (*ahead, *taken(elsewhere, missing))
