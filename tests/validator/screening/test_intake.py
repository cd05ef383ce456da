"""Reducing while parts arrive changes no decision, and reduces no part twice without cause."""

import math
import random

import pytest
import torch

from protocol.update.layout import Layout
from protocol.update.rule import UpdateRule, WeightedPayload
from tests.validator.miniature import TINY, Bench
from tests.validator.records import key
from validator.history import History
from validator.measuring.cores import Cores
from validator.screening.merging import TOLERANCE
from validator.screening.screener import Screener

MODEL = TINY | {"hidden_size": 64, "intermediate_size": 64}
PARTS, MINERS = 8, 5


class Round:
    def __init__(self, updates, version=2, codec="dense"):
        bench = Bench(MODEL, {"codec": codec}, check_rows=0)
        bench.rule = self.rule = UpdateRule(bench.spec.update, Layout(bench.shapes, PARTS))
        spec = bench.spec.model_copy(update={"version": version})
        self.screener = Screener(spec, bench.rule, *bench.parts[2:])
        self.entries = [bench.contribution(*each) for each in enumerate(updates(bench))]
        self.base, self.reductions = bench.base, []

    def play(self, arrivals, lost=()):
        """Returns the screening, and how many parts it still had to reduce."""
        intake = self.screener.begin(
            1, self.base, self.entries, History(), lambda index, _: self.reductions.append(index)
        )
        for arrival in arrivals:
            has_more = intake.advance([arrival], lost)
            while has_more:
                has_more = intake.advance([], lost)
        ahead = len(self.reductions)
        screening = self.screen([each for each in self.entries if each.hotkey not in lost], intake)
        return screening, len(self.reductions) - ahead

    def screen(self, entries, intake=None):
        return self.screener.screen(1, self.base, entries, "", History(), None, intake)

    def check_sums(self, screening):
        payloads = {each.hotkey: each.payload for each in self.entries}
        for index, part in enumerate(screening.reduced):
            shares = [WeightedPayload(payloads[k](index), w, c) for k, w, c in screening.accepted]
            assert part == self.rule.reduce(index, shares, screening.caps)


def honest(bench):
    return [bench.noise() for _ in range(MINERS)]


def in_order(but=None):
    return [(key(uid), index) for index in range(PARTS) for uid in range(MINERS) if uid != but]


def test_an_honest_round_reduces_each_part_once_and_before_the_screening():
    round = Round(honest)
    screening, left = round.play(in_order())
    assert (sorted(round.reductions), left) == (list(range(PARTS)), 0)
    assert screening == round.screen(round.entries)


def test_a_miner_that_is_lost_or_plainly_wrong_costs_no_second_reduction():
    def updates(bench):
        return [*honest(bench)[:3], bench.noise() * math.nan, bench.noise() * 100]

    round = Round(updates)
    screening, left = round.play(in_order(but=0), lost={key(0)})
    assert key(3) in screening.rejections
    assert left == 0
    round = Round(updates)
    screening, left = round.play(in_order())
    assert set(screening.rejections) == {key(3), key(4)}
    assert (len(round.reductions), left) == (PARTS, 0)


def test_a_late_rejection_has_every_part_reduced_again_without_it():
    def twins(bench):
        updates = honest(bench)
        return [*updates[:4], updates[3]]

    round = Round(twins)
    screening, left = round.play(in_order())
    assert (len(screening.accepted), left) == (3, PARTS)
    round.check_sums(screening)


@pytest.mark.parametrize("codec", ["dense", "sparse"])
@pytest.mark.parametrize(("version", "tolerance"), [(1, 0), (2, TOLERANCE)])
@pytest.mark.parametrize("seed", range(3))
def test_in_any_order_the_seal_states_what_was_merged(seed, version, tolerance, codec):
    def uneven(bench):
        updates = honest(bench)
        ramp = torch.linspace(1, 2 + seed, len(updates[0]))
        return [updates[0] * 3, updates[1] * ramp, *updates[2:]]

    round, arrivals, draw = Round(uneven, version, codec), in_order(), random.Random(seed)
    arrivals.sort(key=lambda arrival: arrival[1] + draw.uniform(0, 3 * seed))
    screening, _ = round.play(arrivals[: len(arrivals) - seed])
    exact = round.screen(round.entries)
    round.check_sums(screening)
    assert screening.accepted[0].clip < 1
    assert [each[:2] for each in screening.accepted] == [each[:2] for each in exact.accepted]
    stated, found = ([*(e.clip for e in each.accepted), *each.caps] for each in (screening, exact))
    assert all(math.isclose(*pair, rel_tol=tolerance) for pair in zip(stated, found, strict=True))


def test_each_core_keeps_torch_to_itself_and_the_process_keeps_its_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert Cores().map(lambda _: torch.get_num_threads(), range(9)) == [1] * 9
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)
