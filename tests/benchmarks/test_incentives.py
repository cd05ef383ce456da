"""The incentives benchmark in short: real training, one seed, the first rounds."""

import json
from dataclasses import replace
from statistics import fmean

import pytest

from benchmarks.incentives import CRUDE, RULES, SLY
from benchmarks.incentives_figures import Outcome, tables
from benchmarks.incentives_swarm import SIBLING, Setup, run

pytestmark = pytest.mark.soak

HONEST = ("honest", "honest", "honest", "honest", "slow", "fast")
IDLE = ("noise", "zero", "spike", "copy")


def outcome(setup):
    return Outcome(setup, **json.loads(json.dumps(run(setup))))


@pytest.fixture(scope="module")
def swarms():
    dense = RULES["version-1"][0]
    short = Setup(HONEST, *dense, seed=200, rounds=5, steps=8, incentives={"audits": 0})
    audited = replace(short, rounds=9, incentives={"audits": 4, "audit_rows": 24})
    return {
        "alone": outcome(short),
        "idle": outcome(replace(short, kinds=HONEST + IDLE)),
        "crude": outcome(replace(short, kinds=(*HONEST, "flip", "scale", "lazy", "echo"))),
        "sly": outcome(
            replace(audited, kinds=(*HONEST, "wrong-data", "on-off", SIBLING, "twin"), validators=2)
        ),
    }


def test_every_cheater_ends_with_less_for_each_token_than_an_honest_miner(swarms):
    """Nobody can be told apart in round 1, and in so short a run that round would rule a sum."""
    for swarm in (swarms["crude"], swarms["sly"]):
        for kind in swarm.cheats:
            assert swarm.earned(kind, slice(-1, None)) / swarm.effort(kind) < 0.95, kind


@pytest.mark.parametrize("kind", IDLE)
def test_no_training_earns_next_to_nothing_within_five_rounds(swarms, kind):
    assert swarms["idle"].effort(kind) == 0
    assert swarms["idle"].earned(kind, slice(4, 5)) < 0.05


def test_honest_miners_are_not_blamed_and_more_work_earns_more(swarms):
    for swarm in swarms.values():
        assert not any(swarm.rejections(*HONEST) + swarm.failed_audits(*HONEST))
        assert swarm.earned("fast") >= 1.5


@pytest.mark.parametrize("name", ["idle", "crude"])
def test_attackers_do_not_hurt_the_model(swarms, name):
    assert swarms[name].loss < 1.02 * swarms["alone"].loss


def test_validators_agree_though_one_is_short_of_time(swarms):
    sly = swarms["sly"]
    assert any(first != second for first, second in (each["audits"] for each in sly.rounds))
    assert fmean(sly.cosines()) >= 0.95


def test_the_tables_have_a_row_for_each_cheater(swarms):
    cheaters, (honest,), harm, _ = tables(list(swarms.values())).values()
    assert {row["kind"] for row in cheaters} == {*CRUDE, *SLY} - {SIBLING}
    assert len(harm) == 3
    assert honest["pay lost to receipts"] == "0.00%"
