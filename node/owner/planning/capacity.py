"""Whether a plan fits its machines' memory and its budget, and what would if it does not."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace

from node.owner.planning.fleet import Fleet
from node.owner.planning.hardware import CARDS, CPU, LARGEST_CARD, usual_card
from node.owner.planning.plan import Plan, Request
from node.owner.planning.planner import plan_run
from node.owner.planning.wording import count, memory
from protocol.base.errors import OperatorError
from protocol.spec import RunSpec
from protocol.training.memory import ModelSize

_GPUS_IN_A_MACHINE = (1, 2, 4, 8)
_SCALES = 1000


def plan_that_fits(request: Request) -> Plan:
    """A stated budget is refused if no limit on the steps keeps it: it is smaller than a step of
    each miner in each round, or the spec cannot have a limit."""
    plan = _plan_in_memory(request)
    if plan.overruns and request.tokens and "rounds" not in request.stated:
        enough = plan
        while enough.overruns:  # A larger budget has a larger batch, which is faster.
            enough = plan_run(replace(enough.request, tokens=enough.tokens))
        raise OperatorError(
            f"the fleet is too large for a budget of {count(request.tokens)} tokens: in the "
            f"shortest run, of {plan.spec.rounds} rounds, {plan.miners} miner(s) take "
            f"{count(plan.tokens)}; give --tokens {count(enough.tokens)} or more, or seat fewer"
        )
    return plan


def _plan_in_memory(request: Request) -> Plan:
    plan, fleet, size = plan_run(request), request.fleet, request.size
    if enough := _assumed(plan.spec, size, fleet):
        return plan if enough == fleet else plan_run(replace(request, fleet=enough))
    lacking = _shortages(plan.spec, size, fleet)
    raise OperatorError(
        f"{request.source} cannot be trained on these machines: {'; '.join(lacking)}. What would "
        f"fit: {'; or '.join(_cures(plan.spec, size, fleet))}"
    )


def _assumed(spec: RunSpec, size: ModelSize, fleet: Fleet) -> Fleet | None:
    """The fleet, if it fits. Where the owner has named no cards, it has what the model needs."""
    if _fits(spec, size, fleet):
        return fleet
    if fleet.has_known_speed or fleet.gpus_per_miner > 1:
        return None
    cards = (usual_card(size.total), LARGEST_CARD)
    return next(
        filter(None, (_with_enough_gpus(spec, size, replace(fleet, card=e)) for e in cards)), None
    )


def _shortages(spec: RunSpec, size: ModelSize, fleet: Fleet) -> Iterator[str]:
    if (card := fleet.card_for(size)) and not fleet.holds(spec, size, checkpointing=True):
        least = memory(fleet.gpu_bytes(spec, size, checkpointing=True))
        yield (
            f"a miner needs {least} on each GPU even with activation checkpointing, and the "
            f"{card.name} has {card.gib} GiB"
        )
    if (needed := fleet.host_bytes(spec, size)) > (gib := fleet.host_gib_for(size)) * 2**30:
        has = "has" if fleet.host_gib else "is assumed to have"
        yield f"a miner's host needs {memory(needed)} of memory, and {has} {gib:,g} GiB"


def _fits(spec: RunSpec, size: ModelSize, fleet: Fleet) -> bool:
    return not any(_shortages(spec, size, fleet))


def _with_enough_gpus(spec: RunSpec, size: ModelSize, fleet: Fleet) -> Fleet | None:
    fleets = (replace(fleet, gpus_per_miner=gpus) for gpus in _GPUS_IN_A_MACHINE)
    return next((each for each in fleets if _fits(spec, size, each)), None)


def _cures(spec: RunSpec, size: ModelSize, fleet: Fleet) -> Iterator[str]:
    needed = fleet.host_bytes(spec, size) // 2**30 + 1
    if _fits(spec, size, replace(fleet, host_gib=needed)):
        yield f"hosts with --host-memory {needed}"
    if fleet.card != CPU and (more := _with_enough_gpus(spec, size, fleet)):
        yield f"--gpus-per-miner {more.gpus_per_miner}"
    cards = sorted((card for card in CARDS.values() if card.gib), key=lambda card: card.gib or 0)
    others = (_with_enough_gpus(spec, size, replace(fleet, card=card)) for card in cards)
    best = min(filter(None, others), key=lambda each: each.gpus_per_miner, default=None)
    if best and best.card and best.card != fleet.card_for(size):
        gpus, same = best.gpus_per_miner, best.gpus_per_miner == fleet.gpus_per_miner
        yield f"--gpu {best.card.name}" + ("" if same else f" --gpus-per-miner {gpus}")
    fixed = replace(fleet, card=fleet.card_for(size))
    too_large = bisect_left(
        range(1, _SCALES), True, key=lambda n: not _fits(spec, _scaled(size, n / _SCALES), fixed)
    )
    if too_large:
        total = _scaled(size, too_large / _SCALES).total
        yield f"a model of about {count(float(f'{total:.2g}'))} parameters"
    yield "perhaps shorter sequences" if spec.lora else "perhaps adapters, with --pretrained --lora"


def _scaled(size: ModelSize, scale: float) -> ModelSize:
    """A model of the same proportions, whose width and depth are this share of the given one's."""
    return replace(
        size,
        parameters=max(int(size.parameters * scale**3), 1),
        matrices=size.matrices and int(size.matrices * scale**3),
        frozen=int(size.frozen * scale**3),
        layers=max(round(size.layers * scale), 1),
        width=max(int(size.width * scale), 1),
        feed_forward=int(size.feed_forward * scale),
        largest=int(size.largest * scale),
        factors=int(size.factors * scale**2),
    )
