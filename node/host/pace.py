"""Fitting a spec to a private run, whose host chooses how long a block is."""

import math

import torch

from node.host.chain import NETUID
from node.host.members import HOST_NAME
from node.owner.launching.launch import revise
from node.owner.planning.fleet import UTILISATION, cpu_flops
from node.owner.planning.hardware import CARDS
from node.owner.recipes.needs import BLOCK_SECONDS
from node.system.backend import PRIVATE_NETWORK
from protocol.spec import LATEST_VERSION, Deadlines, RunSpec
from protocol.spec.deadlines import fit_deadlines
from protocol.training.memory import ModelSize
from validator.loop import Validator

SHORTEST_ROUND = 10.0
SHORTEST_BLOCK = 0.25
BLOCKS = 40
DEADLINES = Deadlines(announce=8, collect=10, reduce=10, slot=30, anchor=3)
"""For a round of `BLOCKS`. A block is final at once, so the anchor needs little time."""
QUICK_PARAMETERS = 2_000_000
"""Up to this size, laptops keep up with the shortest round."""
PLANNED_PARAMETERS = 10_000_000
"""From this size on, a spec's own round is taken to be planned for its miners' links."""
SLOWEST_CARD = CARDS["rtx3090"]


def default_round_seconds(spec: RunSpec, parameters: int) -> float:
    if parameters >= PLANNED_PARAMETERS and "blocks_per_round" in spec.model_fields_set:
        return max(spec.blocks_per_round * BLOCK_SECONDS, SHORTEST_ROUND)
    return _by_size(parameters)


def tuning_round_seconds(spec: RunSpec, size: ModelSize, on_cpu: bool) -> float:
    """For a run of `epochs`, whose length does not depend on it. A round holds what the host
    measures and a step on a machine like the host's, so the run is no slower than its work."""
    inner, on_card = spec.inner, UTILISATION * 1e12 * SLOWEST_CARD.teraflops
    flops = cpu_flops(torch.get_num_threads()) if on_cpu else on_card
    measured = 2 * spec.incentives.check_rows + (spec.publish.eval_pages + 1) * inner.batch_size
    # Two operations for each weight in a forward pass, and six in a step.
    work = size.total * inner.sequence_length * (2 * measured + 6 * inner.batch_size)
    return max(_by_size(size.parameters), SHORTEST_ROUND * math.ceil(work / flops / SHORTEST_ROUND))


def _by_size(parameters: int) -> float:
    return SHORTEST_ROUND * math.ceil(math.pow(max(parameters / QUICK_PARAMETERS, 1), 0.6))


def is_late(validator: Validator, block: int) -> bool:
    """Whether the clock must stand still at `block` for the host's own model passes. A slow or busy
    host then drops no held-out loss and skips no round, and miners train on meanwhile. Neither kind
    of pass waits for a block, so the clock always goes on."""
    peer, run = validator.peer, validator.peer.run
    if validator.steps.builder.is_checking_harm:
        slot, deadlines = run.round(run.round_at(block)).slot_of(peer.me), run.spec.deadlines
        return slot is not None and block >= slot.end - deadlines.anchor - deadlines.reduce
    return validator.is_measuring and run.round_at(block + 1) > peer.view.head.round


def fit_to_host(spec: RunSpec, coordinator: str, round_seconds: float) -> RunSpec:
    """The spec's own blocks and deadlines stay, if that gives blocks of a workable length."""
    blocks, deadlines = spec.blocks_per_round, spec.deadlines
    publish = spec.publish.model_dump(exclude_unset=True)
    is_workable = SHORTEST_BLOCK <= round_seconds / blocks <= BLOCK_SECONDS
    if not (is_workable and "blocks_per_round" in spec.model_fields_set):
        blocks = max(math.ceil(round_seconds / BLOCK_SECONDS), BLOCKS)
        deadlines = DEADLINES if blocks == BLOCKS else fit_deadlines(blocks)
        publish |= {"gb_per_day": None, "gb_stored": None}  # they were budgets for another pace
    return revise(
        spec,
        version=LATEST_VERSION,
        network=PRIVATE_NETWORK,
        netuid=NETUID,
        repo=f"{HOST_NAME}/{spec.name.rstrip('-')}",
        coordinators=[coordinator],
        validator_stake=0.0,
        start_block=None,
        blocks_per_round=blocks,
        publish=publish,
        deadlines=deadlines.model_dump(),
        data=spec.data.model_dump() | {"repo": None},
    )
