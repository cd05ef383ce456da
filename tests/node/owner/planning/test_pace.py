"""The models of time and of efficiency."""

import pytest

from node.owner.planning.efficiency import efficiency
from node.owner.planning.pace import outer_step_seconds
from node.owner.recipes.traffic import Traffic
from protocol.update.config import UpdateConfig

TWO_BITS, ONE_BIT = UpdateConfig(), UpdateConfig(bits=1, result_bits=1)


def test_a_reducer_serves_the_other_members_and_each_validator():
    count = 10**9
    whole, traffic = TWO_BITS.contribution_bytes(count), Traffic.of(TWO_BITS, count, 4, 2)
    assert traffic.down / whole == pytest.approx(3 / 4 + 3 / 4, rel=1e-3)
    assert traffic.up / whole == pytest.approx(3 / 4 + 5 / 4 + 2 / 16, rel=1e-3)
    assert traffic.busiest_up / whole == pytest.approx(3 / 4 + 5 / 4 + 2 / 4, rel=1e-3)
    assert traffic.validator_down / whole == pytest.approx(1 + 1 / 4, rel=1e-3)


def test_nobodys_traffic_grows_with_the_roster():
    few, many = (Traffic.of(ONE_BIT, 10**9, miners) for miners in (16, 1024))
    assert many.up < 1.1 * few.up and many.validator_down < 1.1 * few.validator_down


def test_whatever_is_slowest_sets_the_pace():
    def seconds(update=TWO_BITS, parameters=10**9, link=1e6, step=0.0, **more):
        return outer_step_seconds(update, parameters, 64, link, step, **more)

    assert seconds(link=10) == pytest.approx(2 * seconds(link=20))
    assert seconds(ONE_BIT, link=10) == pytest.approx(seconds(link=10) / 2, rel=0.05)
    assert seconds(validator_link=10) > 200
    assert seconds(UpdateConfig(steps_per_sync=5), step=10) == 200
    assert seconds() == pytest.approx(2 * seconds(parameters=10**9 // 2), rel=0.1)
    assert seconds(parameters=1000, round_trip=1) == pytest.approx(6, rel=0.05)
    assert seconds(round_seconds=300) > seconds(round_seconds=3000) > seconds()
    assert seconds(UpdateConfig(fragments=1), link=200) > 1.5 * seconds(link=200)


@pytest.mark.parametrize(
    ("update", "peers", "outer_steps", "delay", "measured"),
    [
        (TWO_BITS, 8, 750, 0.25, 0.90),
        (TWO_BITS, 8, 188, 0.25, 0.55),
        (TWO_BITS, 32, 188, 0.25, 0.61),
        (TWO_BITS, 64, 375, 0.5, 0.67),
        (ONE_BIT, 8, 188, 0.25, 0.46),
        (ONE_BIT, 32, 188, 0.25, 0.50),
    ],
)
def test_the_curve_passes_by_every_measured_case(update, peers, outer_steps, delay, measured):
    assert efficiency(update, peers, outer_steps, 1500, delay) == pytest.approx(measured, abs=0.04)
