"""Where a plan would waste GPUs or not work, each with its cure. Cures are found by replanning."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from node.owner.launching.limits import DEFAULT_RULES, check_limits
from node.owner.planning import pace, training, wording
from node.owner.planning.fleet import MAX_LINK
from node.owner.planning.forecast import Corpus
from node.owner.planning.hardware import CPU
from node.owner.planning.plan import Plan
from node.owner.planning.planner import HUB_BUDGET, plan_for_all
from node.owner.recipes.needs import BLOCK_SECONDS, CPU_PARAMETERS
from protocol.base.errors import OperatorError
from protocol.spec.hub_plan import hub_plan
from protocol.training.data.pages import WINDOW_BLOCKS, WINDOW_SHARDS

ENOUGH_EFFICIENCY = 0.5
MOST_EPOCHS = 4
"""Up to here, repeated text is about as good as new (Muennighoff et al., arXiv 2305.16264)."""
_WORTH_SAYING = 1.2
"""How many times as efficient another plan must be."""


def cautions(plan: Plan, corpus: Corpus | None = None) -> list[str]:
    checks = (_card, _deadlines, _newcomers, _limits, _miners, _link, _budget)
    return [*(text for check in checks for text in check(plan)), *_data(plan, corpus)]


def _card(plan: Plan) -> Iterator[str]:
    size = plan.request.size
    if plan.request.fleet.card_for(size) == CPU and size.total >= CPU_PARAMETERS:
        yield "A CPU is too slow for a model of this size; name a card with --gpu."


def _deadlines(plan: Plan) -> Iterator[str]:
    spec, stated = plan.spec, plan.request.stated
    if pace.holds(spec.blocks_per_round, spec.deadlines.model_dump(), plan.phase_blocks):
        return
    cure = _faster(plan)
    if stated.keys() & {"blocks_per_round", "deadlines"}:
        cure = f"leave the round's length and deadlines to the plan, or {cure}"
    yield (
        f"The deadlines will not do: an outer step takes {wording.duration(plan.outer_seconds)}, "
        f"and closing a round does not fit twice into a slot of {spec.deadlines.slot} blocks, so "
        f"work may be left out or rounds skipped. To mend it, {cure}."
    )


def _faster(plan: Plan) -> str:
    """How to shorten what takes longest in an outer step."""
    update, fleet, traffic = plan.spec.update, plan.request.fleet, plan.traffic
    fewer = "raise --traffic" if fleet.traffic else "lower update.steps_per_sync"
    working = update.fragments * update.steps_per_sync * plan.step_seconds
    seconds = {
        "raise --link": pace.transfer_seconds(traffic.busiest_up, fleet.link),
        "raise --validator-link": pace.transfer_seconds(
            traffic.validator_down, fleet.validator_link
        ),
        fewer if update.steps_per_sync > 1 else "lower inner.batch_size": working,
    }
    return max(seconds, key=seconds.__getitem__)


def _newcomers(plan: Plan) -> Iterator[str]:
    if (rounds := plan.catch_up_seconds / plan.round_seconds) > pace.CATCH_UP_ROUNDS:
        cause = "raise blocks_per_round or --link"
        if plan.spec.blocks_per_round >= pace.LONGEST_ROUND:
            cause = "a subnet's default immunity allows no longer round, so raise --link"
        yield (
            f"A newcomer needs {rounds:,.1f} rounds ({wording.duration(plan.catch_up_seconds)}) to "
            f"catch up, not {pace.CATCH_UP_ROUNDS}; {cause}."
        )


def _limits(plan: Plan) -> Iterator[str]:
    spec = plan.spec
    try:
        check_limits(spec, DEFAULT_RULES)
    except OperatorError as error:
        yield f"`node launch` will refuse this under a subnet's default rules: {error}."
    if spec.inner.optimizer != "kron":
        yield (
            f"{spec.inner.optimizer} cannot be replayed, so this run must trust its members, and "
            "`node launch` refuses it on a public subnet; `node host` takes it."
        )
    hub = hub_plan(spec, plan.request.size.parameters)
    if not hub.fits(spec):
        yield "The least that this run publishes is over its budget; raise the `publish.gb_` keys."
    elif (spec.publish.gb_stored or 0) > HUB_BUDGET["gb_stored"]:
        yield (
            f"The run's repo holds up to {wording.size(hub.bytes_stored)}; see that its Hub "
            "account may store that much."
        )


def _miners(plan: Plan) -> Iterator[str]:
    request, miners = plan.request, plan.miners
    best, tokens = plan, _wanted_tokens(plan)
    too_large = f"the fleet is too large for a budget of {wording.count(tokens)} tokens"
    if request.fleet.miners > miners:
        cause = f": {too_large}. Raise that with --tokens"
        cause = "; raise roster.seats" if "seats" in request.section("roster") else cause
        yield f"Only {miners} of {request.fleet.miners} miners get a seat{cause}."
    while best.efficiency < ENOUGH_EFFICIENCY and best.miners > 3 and tokens:
        fleet = replace(request.fleet, miners=best.miners // 2)
        best = _replan(plan, "roster", "rounds", fleet=fleet, tokens=tokens)
    if best.efficiency >= _WORTH_SAYING * plan.efficiency:
        yield (
            f"Miners are wasted: {too_large}. {miners} spend it in {_outer_steps(plan):,} outer "
            f"steps, and do the work of about {max(miners * plan.efficiency, 1):.0f}. With "
            f"--miners {best.miners}: {_outcome(best)}."
        )


def _link(plan: Plan) -> Iterator[str]:
    fleet = replace(plan.request.fleet, miners=plan.miners)
    faster = replace(fleet, link=min(5 * fleet.link, MAX_LINK))
    other = _replan(plan, fleet=faster)
    if other.efficiency >= _WORTH_SAYING * plan.efficiency:
        yield f"The link wastes GPUs. With --link {faster.link:g}: {_outcome(other)}."


def _budget(plan: Plan) -> Iterator[str]:
    budget, spec = plan.request.budget, plan.spec
    if budget and plan.tokens and (plan.overruns or plan.tokens < 0.9 * budget):
        source = "--tokens says" if plan.request.tokens else "the budget is"
        yield (
            f"These {spec.rounds:,} rounds take {wording.count(plan.tokens)} tokens, where "
            f"{source} {wording.count(budget)}."
        )
    batch, suited = plan.miners * spec.inner.page_tokens, training.global_batch(plan.tokens)
    if not plan.tokens or batch <= 4 * suited:
        return
    size, length = plan.request.size, spec.inner.sequence_length
    fitting = training.batch_size(size, length, suited / plan.miners, most=batch)
    if spec.inner.batch_size > 2 * fitting:
        yield (
            f"The batch is each miner's, so one step of all takes {wording.count(batch)} tokens, "
            f"where {wording.count(suited)} suit this run; try --set inner.batch_size={fitting}."
        )


def _data(plan: Plan, corpus: Corpus | None) -> Iterator[str]:
    if corpus is None:
        return
    if plan.tokens > MOST_EPOCHS * corpus.tokens:
        cure = "lower rounds" if plan.request.budget is None else "lower --tokens"
        yield (
            f"The run reads its data {plan.tokens / corpus.tokens:,.0f} times, and beyond about "
            f"{MOST_EPOCHS} little is gained; add data, or {cure}."
        )
    read = min(plan.tokens_per_second * WINDOW_BLOCKS * BLOCK_SECONDS, plan.tokens / plan.miners)
    held = WINDOW_SHARDS * corpus.shard_tokens
    if held < min(read, corpus.tokens):
        better = min(2 ** math.ceil(math.log2(2 * read / WINDOW_SHARDS)), 2**29)
        yield (
            f"A miner draws from {WINDOW_SHARDS} shards at a time, and would read them "
            f"{read / held:.1f} times before it moves on; prepare the data with "
            f"--shard-tokens {better}."
        )


def _wanted_tokens(plan: Plan) -> float:
    return plan.request.budget or plan.tokens


def _replan(plan: Plan, *without: str, **changes: Any) -> Plan:
    stated = {key: value for key, value in plan.request.stated.items() if key not in without}
    return plan_for_all(replace(plan.request, stated=stated, **changes))


def _outer_steps(plan: Plan) -> int:
    return math.ceil((plan.spec.rounds or 0) * plan.outer_steps_per_round)


def _outcome(plan: Plan) -> str:
    time = wording.duration((plan.spec.rounds or 0) * plan.round_seconds)
    run = f"{_outer_steps(plan):,} outer steps in {time}, at " if plan.spec.rounds else ""
    return f"{run}an efficiency of about {plan.efficiency:.0%}"
