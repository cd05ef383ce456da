import random
from types import SimpleNamespace

import pytest

from protocol.dealing import hand_at, is_dealt, next_rows, next_table
from protocol.messages import MAX_FREE, MAX_STRETCHES, Amendment, Member, Seal
from protocol.messages.amendments import NewData
from protocol.training.data.stretches import between, count, joined, taken, without


def positions(stretches):
    return [position for stretch in stretches for position in range(*stretch)]


class Game:
    """Miners that begin each round before the last is sealed. A round is a block long."""

    def __init__(self, rows, uids=4):
        self.uids = uids
        spec = SimpleNamespace(
            data=SimpleNamespace(rows=rows), inner=SimpleNamespace(sequence_length=1)
        )
        self.run = SimpleNamespace(spec=spec, amendments=[], round_at=lambda block: block)
        self.head = self.before = Seal.model_construct(round=0)
        self.round, self.announced, self.merged, self.drawn = 0, {}, [], 0

    def play(self, paces, seated=None):
        """`paces` has the rows that each UID reads."""
        claims, block = {}, self.round
        for uid, pace in paces.items():
            hand = hand_at(self.run, self.before.table, uid, block, self.uids)
            claims[uid] = taken(next_rows(hand, self.announced.get(uid, ())), pace)
            assert self.allows(uid, pace, claims[uid])
        self.round += 1
        roster = [
            Member.model_construct(uid=uid, tokens=paces[uid], rows=claims[uid])
            for uid in seated or paces
        ]
        self.merged.append([row for member in roster for row in positions(member.rows)])
        self.drawn += sum(member.tokens - count(member.rows) for member in roster)
        table = next_table(self.run, self.head, self.round, roster)
        seal = Seal.model_construct(
            round=self.round, roster=roster, table=table, last_table=self.head.table
        )
        self.before, self.head, self.announced = self.head, seal, claims

    def allows(self, uid, read, rows):
        return is_dealt(self.run, self.head, self.round + 1, uid, {self.round: (read, rows)})

    @property
    def repeats(self):
        rows = [row for round in self.merged for row in round]
        return len(rows) - len(set(rows))

    def read_of_epoch(self, epoch):
        size = self.run.spec.data.rows
        return len({row for round in self.merged for row in round if row // size == epoch})


def test_stretches_behave_as_lists_of_rows():
    dice = random.Random(0)

    def some():
        cuts = sorted(dice.sample(range(40), 8))
        return dice.sample(list(zip(cuts[::2], cuts[1::2], strict=True)), 4)

    for _ in range(300):
        ours, holes, skip, size = some(), some() + some(), dice.randrange(20), dice.randrange(20)
        rows = positions(ours)
        assert positions(taken(ours, size, after=skip)) == rows[skip : skip + size]
        assert positions(without(ours, holes)) == [r for r in rows if r not in positions(holes)]
        assert positions(joined(sorted(holes))) == sorted(set(positions(holes)))
        inside = [row for row in sorted(rows) if skip <= row < skip + size]
        assert positions(between(tuple(sorted(ours)), skip, skip + size)) == inside


@pytest.mark.parametrize("uids", [(1, 2), (2, 3), (1, 3)])
@pytest.mark.parametrize("epochs", [1, 3])
def test_two_friends_read_each_of_800_rows_equally_often_in_four_rounds(uids, epochs):
    game = Game(800)
    for _ in range(4):
        game.play(dict.fromkeys(uids, 100 * epochs))
    assert (game.repeats, game.drawn) == (0, 0)
    assert [game.read_of_epoch(epoch) for epoch in range(epochs)] == [800] * epochs


def test_a_fast_miner_takes_the_rows_that_a_slow_one_leaves():
    game = Game(4000)
    for _ in range(20):
        game.play({2: 170, 3: 30})
    assert (game.repeats, game.drawn, game.read_of_epoch(0)) == (0, 0, 4000)


def test_64_seats_among_256_uids_read_a_corpus_of_the_budgets_size_once():
    dice, rounds = random.Random(1), 30
    speeds = {uid: dice.randint(10, 40) for uid in range(2, 256)}
    by_merit = dice.sample(sorted(speeds), 56)
    others = sorted(speeds.keys() - by_merit)
    rows = rounds * (sum(map(speeds.get, by_merit)) + 8 * 25)
    game = Game(rows, uids=256)
    for _ in range(rounds):
        seated = by_merit + dice.sample(others, 8)
        paces = {uid: round(speeds[uid] * dice.uniform(0.8, 1.2)) for uid in seated}
        game.play(paces, seated)
        assert len(game.head.table.free) < MAX_FREE / 2
    assert game.drawn == 0
    assert game.repeats == 0
    assert game.read_of_epoch(0) > 0.97 * rows


def test_miners_come_and_go_and_no_row_is_read_twice():
    game = Game(20_000, uids=8)
    for present in ("23", "23", "234", "24", "2456", "3456", "23456", "7", "23457"):
        game.play({int(uid): 50 * int(uid) for uid in present})
    assert (game.repeats, game.drawn) == (0, 0)


def test_a_miner_that_is_turned_away_reads_on_and_is_merged_later():
    game = Game(20_000)
    for seated in ([2, 3], [2, 3], [2], [2], [2, 3], [2, 3], [2, 3]):
        game.play({2: 100, 3: 100}, seated)
    assert (game.repeats, game.drawn) == (0, 0)


def test_a_member_can_claim_only_its_next_rows():
    game = Game(20_000)
    for _ in range(4):
        game.play({2: 100, 3: 100})
    ours, theirs = (hand_at(game.run, game.head.table, uid, 4, 4) for uid in (2, 3))
    assert game.allows(2, 100, taken(ours, 100))
    assert not game.allows(2, 100, game.announced[2])
    assert not game.allows(2, 100, taken(theirs, 100))
    assert not game.allows(2, 100, taken(ours, 100, after=1))
    assert not game.allows(2, 100, taken(ours, 50) * 2)
    assert not game.allows(2, 100, ())


def test_one_that_was_not_merged_may_pass_over_rows_but_neither_repeat_nor_take_others():
    game = Game(20_000)
    for _ in range(4):
        game.play({2: 100, 3: 100})
    ours, theirs = (hand_at(game.run, game.head.table, uid, 4, 4) for uid in (1, 3))
    assert game.allows(1, 100, taken(ours, 100, after=70))
    assert not game.allows(1, 100, taken(ours, 50) * 2)
    assert not game.allows(1, 100, taken(ours, 101))
    assert not game.allows(1, 100, taken(theirs, 100))


def test_a_false_claim_cannot_empty_the_deck():
    game = Game(10**6)
    game.play({1: 100, 2: 100, 3: 100})
    roster = [
        Member.model_construct(uid=uid, tokens=tokens, rows=())
        for uid, tokens in ((1, 100), (2, 100), (3, 2**52))
    ]
    hands = next_table(game.run, game.head, 2, roster).hands
    assert [count(hand.rows) for hand in hands] == [400, 400, 3200]


@pytest.mark.parametrize("rows", [1, 3, 50])
def test_a_tiny_corpus_is_dealt_over_and_over_once_there_are_hands(rows):
    game = Game(rows)
    for _ in range(3):
        game.play({2: 400, 3: 300})
    drawn_at_first = game.drawn
    for _ in range(5):
        game.play({2: 400, 3: 300})
    assert (game.repeats, game.drawn) == (0, drawn_at_first)
    assert all(len(hand.rows) <= MAX_STRETCHES for hand in game.head.table.hands)


def test_new_data_is_dealt_from_its_start():
    game = Game(4000)
    data = NewData(repo="owner/new", manifest="0" * 64, chunks="0" * 64, rows=800)
    game.run.amendments = [Amendment(from_round=4, data=data)]
    for _ in range(7):
        game.play({2: 100, 3: 100})
    later = [row for round in game.merged[3:] for row in round]
    assert len({row // 800 for row in later}) == 1
    assert sorted(row % 800 for row in later) == list(range(800))


def test_a_run_whose_spec_counts_no_rows_deals_none():
    game = Game(None)
    game.play({2: 100})
    assert (game.head.table, game.drawn) == (None, 100)
