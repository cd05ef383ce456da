"""Where a plan would waste GPUs or not work, each with its cure. Cures are found by replanning."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from node.owner.launching.limits import DEFAULT_RULES, check_limits
from node.owner.planning import training, wording
from node.owner.planning.fleet import MAX_LINK, transfer_seconds
from node.owner.planning.forecast import Corpus
from node.owner.planning.hardware import CPU
from node.owner.planning.planner import HUB_BUDGET, Plan, plan_for_all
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
    checks = (_card, _links, _limits, _miners, _round, _budget)
    return [*(text for check in checks for text in check(plan)), *_data(plan, corpus)]


def _card(plan: Plan) -> Iterator[str]:
    size = plan.request.size
    if plan.request.fleet.card_for(size) == CPU and size.total >= CPU_PARAMETERS:
        yield "A CPU is too slow for a model of this size; name a card with --gpu."


def _links(plan: Plan) -> Iterator[str]:
    spec, fleet, phases = plan.spec, plan.request.fleet, plan.phases
    if plan.has_headroom:
        return
    wanted, needs = phases.with_headroom(), plan.needs
    sending = transfer_seconds(needs.contribution_bytes, fleet.link)
    slow = []
    if wanted["collect"] > spec.deadlines.collect and phases.collect > sending:
        slow.append("--validator-link")
    if wanted["reduce"] > spec.deadlines.reduce or not slow:
        slow.append("--link")
    cure = "leave the round's length and deadlines to the plan, or " if _has_own_pace(plan) else ""
    yield (
        f"The link will not do: a round's work takes {wording.duration(phases.until_applied)}, "
        f"which does not fit twice into the deadlines of {spec.blocks_per_round} blocks, so rounds "
        f"may be skipped. To mend it, {cure}raise {' and '.join(slow)}."
    )


def _limits(plan: Plan) -> Iterator[str]:
    spec = plan.spec
    try:
        check_limits(spec, DEFAULT_RULES)
    except OperatorError as error:
        yield f"`node launch` will refuse this under a subnet's default rules: {error}."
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
        cause = "; raise roster.seats" if request.has_own_seats else cause
        yield f"Only {miners} of {request.fleet.miners} miners get a seat{cause}."
    while best.efficiency < ENOUGH_EFFICIENCY and best.miners > 1 and tokens:
        fleet = replace(request.fleet, miners=best.miners // 2)
        best = _replan(plan, "roster", "rounds", fleet=fleet, tokens=tokens)
    if best.efficiency >= _WORTH_SAYING * plan.efficiency:
        yield (
            f"Miners are wasted: {too_large}. {miners} spend it in {plan.spec.rounds:,} outer "
            f"steps, and do the work of about {max(miners * plan.efficiency, 1):.0f}. With "
            f"--miners {best.miners}: {_outcome(best)}."
        )


def _round(plan: Plan) -> Iterator[str]:
    fleet, blocks = replace(plan.request.fleet, miners=plan.miners), plan.spec.blocks_per_round
    if not (tokens := _wanted_tokens(plan)):
        return
    dropped = ("blocks_per_round", "deadlines", "rounds")
    if _has_own_pace(plan):
        other, cure = _replan(plan, *dropped, fleet=fleet, tokens=tokens), "Left to the plan"
    else:
        link, theirs = (min(5 * each, MAX_LINK) for each in (fleet.link, fleet.validator_link))
        faster = replace(fleet, link=link, validator_link=theirs)
        other = _replan(plan, *dropped, fleet=faster, tokens=tokens)
        cure = f"With --link {faster.link:g} --validator-link {faster.validator_link:g}"
    shorter = other.spec.blocks_per_round
    if shorter < blocks and other.efficiency >= _WORTH_SAYING * plan.efficiency:
        yield (
            f"Rounds of {blocks} blocks waste GPUs. {cure}: {shorter} blocks, {_outcome(other)}."
        )


def _budget(plan: Plan) -> Iterator[str]:
    budget, spec = plan.budget, plan.spec
    if budget and plan.tokens and (plan.overruns or plan.tokens < 0.9 * budget):
        source = "--tokens says" if plan.request.tokens else "the budget is"
        yield (
            f"These {spec.rounds:,} rounds take {wording.count(plan.tokens)} tokens, where "
            f"{source} {wording.count(budget)}."
        )
    batch, suited = plan.miners * spec.inner.page_tokens, training.global_batch(plan.tokens)
    fitting = training.batch_size(
        plan.request.size, spec.inner.sequence_length, suited / plan.miners, most=batch
    )
    if plan.tokens and batch > 4 * suited and spec.inner.batch_size > 2 * fitting:
        yield (
            f"The batch is each miner's, so one step of all takes {wording.count(batch)} tokens, "
            f"where {wording.count(suited)} suit this run; try --set inner.batch_size={fitting}."
        )


def _data(plan: Plan, corpus: Corpus | None) -> Iterator[str]:
    if corpus is None:
        return
    if plan.tokens > MOST_EPOCHS * corpus.tokens:
        cure = "lower rounds" if plan.budget is None else "lower --tokens"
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
    return plan.budget or plan.tokens


def _has_own_pace(plan: Plan) -> bool:
    return bool(plan.request.stated.keys() & {"blocks_per_round", "deadlines"})


def _replan(plan: Plan, *without: str, **changes: Any) -> Plan:
    stated = {key: value for key, value in plan.request.stated.items() if key not in without}
    return plan_for_all(replace(plan.request, stated=stated, **changes))


def _outcome(plan: Plan) -> str:
    rounds = plan.spec.rounds or 0
    time = wording.duration(rounds * plan.spec.blocks_per_round * BLOCK_SECONDS)
    return f"{rounds:,} rounds in {time}, at an efficiency of about {plan.efficiency:.0%}"
