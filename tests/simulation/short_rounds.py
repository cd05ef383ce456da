"""Rounds of five minutes, and a budget on the Hub that even a toy model exceeds."""

from protocol.spec.hub_plan import GB, hub_plan
from tests.protocol.runs import spec_of
from tests.simulation.world import SPEC, simulate

LENIENT_CHAIN = {"commitment_quota": 10_000, "weights_rate_limit": 20}
"""Only the Hub is under test."""
PARAMETERS = 10_800
SHORT = {
    "blocks_per_round": 25,
    "deadlines": {"announce": 2, "collect": 2, "reduce": 4, "anchor": 4, "slot": 11},
    "roster": {"seats": 2},
}


def simulate_short(story, **options):
    return simulate(story, rules=LENIENT_CHAIN, **options)


def on_a_budget(large_bytes_a_day, **publish):
    """The spec's changes, for so many bytes beside the seals and verdicts."""
    publish = SPEC["publish"] | publish
    least = spec_of(**SPEC | SHORT | {"publish": publish | {"gb_per_day": 1e-9}})
    records = hub_plan(least, PARAMETERS).records_per_day
    return SHORT | {"publish": publish | {"gb_per_day": (records + large_bytes_a_day) / GB}}
