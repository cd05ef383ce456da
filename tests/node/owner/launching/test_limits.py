from dataclasses import replace

import pytest

from node.owner.launching.limits import chain_warnings, check_limits, check_seats
from node.stores.ledger import Ledger
from protocol.base.errors import OperatorError
from protocol.base.interfaces import Neuron, SubnetRules
from protocol.commitments import allowance
from protocol.spec import RunSpec, fit_deadlines
from protocol.spec.hub_plan import hub_plan, with_seats
from tests.protocol.runs import address, spec_of

FINNEY = SubnetRules(address("owner"), 12.0, 360, 3100, 100, 5000, commit_reveal=True)


def short_rounds(blocks):
    return {"deadlines": fit_deadlines(blocks, 2).model_dump()}


def test_rounds_of_five_minutes_fit_the_chains_default_rules():
    check_limits(spec_of(blocks_per_round=25, **short_rounds(25)), FINNEY)


@pytest.mark.parametrize("blocks", [24, 25, 31, 50])
def test_the_longest_anchors_never_use_up_the_quota_early_or_late_in_their_slots(blocks):
    length = allowance(spec_of(blocks_per_round=blocks, **short_rounds(blocks)), FINNEY)
    ledger = Ledger(FINNEY, netuid=1, finality_lag=2, seed=b"")
    ledger.register("coordinator")
    new_address, late_anchor = 1, blocks - 5
    due = {new_address, late_anchor, *range(blocks - 3, FINNEY.tempo, blocks)}
    receipts = []
    while ledger.head < FINNEY.tempo:
        if ledger.head + 1 in due:
            receipts.append(ledger.submit_commitment("coordinator", bytes(length)))
        ledger.advance()
    assert [receipt.error for receipt in receipts] == [None] * len(due)


@pytest.mark.parametrize(
    ("blocks", "rules", "changes", "complaint"),
    [
        (23, FINNEY, short_rounds(23), "commitment quota .* raise blocks_per_round to 24$"),
        (1394, FINNEY, {}, "may need 5002 blocks to earn"),
        (1034, replace(FINNEY, reveal_period=4), {}, "may need 5002 blocks .* reveal period"),
        (500, replace(FINNEY, activity_cutoff=100), {}, "raise the activity cutoff"),
        (500, replace(FINNEY, min_allowed_weights=65), {}, "min_allowed_weights to 1"),
        (500, FINNEY, {"coordinators": [address("owner")]}, "coordinate with another hotkey"),
    ],
)
def test_a_spec_that_the_subnet_cannot_carry_is_refused(blocks, rules, changes, complaint):
    check_limits(spec_of(blocks_per_round=1393), FINNEY)
    with pytest.raises(OperatorError, match=complaint):
        check_limits(spec_of(blocks_per_round=blocks, **changes), rules)


@pytest.mark.parametrize(
    ("rules", "changes", "warning"),
    [
        ({}, {"coordinators": [address("first"), address("poor")]}, address("poor")),
        ({}, {"coordinators": [address("stranger")]}, "not registered with stake"),
        ({"min_allowed_weights": 8}, {}, "fewer than 8 have earned"),
        ({"null_consensus": True}, {}, "only the UID with the most stake"),
        ({}, {"incentives": {"burn": 0.25}}, "25% of the miners' pay, and the chain then cuts"),
        ({}, {"incentives": {"audits": 0}}, "every claim is paid in full"),
    ],
)
def test_what_would_cost_the_owner_or_the_miners_is_said_at_the_launch(rules, changes, warning):
    stakes = {"first": 1e4, "second": 1e4, "poor": 0}
    neurons = [Neuron(0, address(name), 0, stake, True) for name, stake in stakes.items()]
    assert chain_warnings(spec_of(), FINNEY, neurons) == []
    [found] = chain_warnings(spec_of(**changes), replace(FINNEY, **rules), neurons)
    assert warning in found


def llama_1b(**fields):
    return RunSpec(name="run", model={}, **fields), 1_100_000_000


def test_with_no_budget_a_run_may_grow_to_the_most_seats():
    check_seats(*llama_1b(roster={"seats": 8}), seats=1024)


def test_more_seats_are_refused_beyond_the_hubs_budget():
    a_day = hub_plan(*llama_1b()).bytes_per_day + 10**6
    run = llama_1b(publish={"gb_per_day": a_day / 1e9})
    assert with_seats(*run, seats=64) == hub_plan(*run)
    check_seats(*run, seats=128)
    with pytest.raises(OperatorError, match=r"over the run's budget.* choose \d{2,3} or fewer"):
        check_seats(*run, seats=1024)
