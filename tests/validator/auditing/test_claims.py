"""What a real miner's trace earns, once it is changed as a cheater might change it."""

import random
from contextlib import suppress
from dataclasses import replace
from functools import cache
from unittest import mock

import pytest

from protocol.base.errors import InvalidError
from protocol.messages.trace import Cut, Refresh, Shift, Steps
from protocol.training.factors import REFRESH_SHARE
from protocol.update.layout import Span
from tests.simulation.world import simulate
from validator.auditing.auditor import Auditor
from validator.auditing.claims import Claim, Settled
from validator.auditing.past import Chain
from validator.auditing.path import Path


@cache
def honest():
    """Its claims of rounds 1 and 2."""
    claims, draw = [], Auditor.draw

    def drawing(auditor, *rest):
        claims.extend(claim for _, claim in auditor._claims.values())
        draw(auditor, *rest)

    async def story(world):
        world.start_all()
        await world.finish_round(2)

    with mock.patch.object(Auditor, "draw", drawing):
        simulate(story, validators=1, miners=1, step_blocks=4)
    return claims


def told(claim, events=None, **changes):
    path = Path(
        claim.path.hotkey, events or claim.path.events, claim.path.chain, claim.terms.layout
    )
    fields = {"terms": claim.terms, "manifest": claim.manifest, "before": claim.before} | changes
    return Claim(path=path, **fields)


def changed(claim, kind, **changes):
    return [e.model_copy(update=changes) if isinstance(e, kind) else e for e in claim.path.events]


def test_all_but_the_last_steps_are_paid_in_their_round_and_those_in_the_next():
    first, second = honest()
    page = first.terms.run.spec.inner.page_tokens
    claimed = first.manifest.tokens + second.manifest.tokens
    assert first.manifest.tokens - 2 * page <= first.tokens <= first.manifest.tokens
    assert claimed - 2 * page <= first.tokens + second.tokens <= claimed


def test_weights_that_nobody_moves_do_not_hold_a_replay_back():
    def with_a_still_part(entry):
        if not entry.outcomes:
            return entry
        (start, stop), (first, *rest) = entry.outcomes[0].span, entry.outcomes
        still = first._replace(span=Span(start, start + 16), members=frozenset(), steps=0)
        return replace(entry, outcomes=[still, first._replace(span=Span(start + 16, stop)), *rest])

    claim = honest()[1]
    path, chain = claim.path, claim.path.chain
    chain = Chain([*map(with_a_still_part, chain.entries)], chain.states)
    moments = Path(path.hotkey, path.events, chain, claim.terms.layout).moments
    assert moments == path.moments and moments[-1].oldest > 16


def test_a_claim_knows_how_much_of_it_lies_in_one_send():
    claim = honest()[1]
    steps = claim.tokens / claim.terms.run.spec.inner.page_tokens
    assert claim.lump == pytest.approx(max(each.steps for each in claim.sends) / steps, rel=0.5)


@pytest.mark.parametrize(
    "lie", [{"rate_factor": 0.01}, {"rows": ((5, 7),)}, {"first": 1000}], ids=str
)
def test_steps_that_are_not_those_of_the_manifest_and_the_schedule_earn_nothing(lie):
    assert told(honest()[0], changed(honest()[0], Steps, **lie)).tokens == 0


def test_a_page_is_paid_once():
    claim = honest()[0]
    first = next(each for each in claim.path.events if isinstance(each, Steps))
    last = max(n for n, each in enumerate(claim.path.events) if isinstance(each, Steps))
    events = [*changed(claim, Steps, first=0, rows=first.rows)[:last], *claim.path.events[last:]]
    again = told(claim, events)
    assert again.tokens <= 2 * claim.terms.run.spec.inner.page_tokens


def test_a_send_is_paid_once_even_under_another_story():
    first, second = honest()
    assert told(first, before=first.settled).tokens == 0
    forgotten = told(second, before=replace(first.settled, events=[1]))
    assert 0 < forgotten.tokens <= min(second.tokens, second.manifest.tokens)


@pytest.mark.parametrize(
    ("kind", "lie"),
    [
        (Steps, {"rate_factor": 50.0}),
        (Steps, {"block": 10**9}),
        (Steps, {"count": 1000}),
        (Steps, {"first": 0}),
        (Cut, {"fragment": 7}),
        (Shift, {"merged": 3}),
        (Shift, {"fragment": 0}),
    ],
    ids=str,
)
def test_a_trace_that_cannot_be_followed_is_refused(kind, lie):
    with pytest.raises(InvalidError, match="its trace"):
        told(honest()[0], changed(honest()[0], kind, **lie))


def test_work_under_factors_that_nobody_can_rebuild_earns_nothing():
    claim = honest()[0]
    assert told(claim, changed(claim, Refresh, record="0" * 64)).tokens == 0


def test_a_trace_that_is_cut_short_for_a_lower_bar_earns_nothing():
    claim = honest()[1]
    events = claim.path.events
    middle = next(n for n in range(len(events) // 2, len(events)) if isinstance(events[n], Steps))
    record = next(each.record for each in events[middle::-1] if isinstance(each, Shift))
    fresh = Refresh(at=events[middle].at, record=record, block=0, fresh=True)
    short = [fresh, *events[middle:]]
    assert told(claim, short, before=Settled()).tokens == 0
    newly_started = replace(claim.terms, is_complete=False)
    assert told(claim, short, before=Settled(), terms=newly_started).tokens > 0


def test_never_measuring_the_factors_costs_what_it_saves():
    claim = honest()[0]
    lazy = told(claim, [each for each in claim.path.events if not isinstance(each, Refresh)])
    assert lazy.tokens == pytest.approx(claim.tokens * (1 - REFRESH_SHARE), abs=1)


def test_a_send_of_far_more_steps_than_usual_is_not_paid():
    claim = honest()[0]
    assert told(claim, terms=replace(claim.terms, longest=0)).tokens == 0


def test_no_garbling_of_a_trace_earns_more_than_its_claim_or_breaks_the_reader():
    claim, dice = honest()[0], random.Random(0)
    for _ in range(500):
        events = list(claim.path.events)
        for _ in range(dice.randint(1, 3)):
            at, other = dice.randrange(len(events)), dice.choice(events)
            moved = other.model_copy(update={"at": events[at].at})
            events[at : at + dice.randint(0, 1)] = [moved] * dice.randint(0, 2)
        with suppress(InvalidError):
            assert told(claim, events).tokens <= claim.manifest.tokens
