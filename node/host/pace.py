"""Fitting a spec to a private run, whose host chooses how long a block is."""

import math

from node.host.chain import NETUID
from node.host.members import HOST_NAME
from node.owner.launching.launch import revise
from node.owner.recipes.needs import BLOCK_SECONDS
from node.system.backend import PRIVATE_NETWORK
from protocol.spec import LATEST_VERSION, Deadlines, RunSpec
from protocol.spec.deadlines import fit_deadlines

SHORTEST_ROUND = 10.0
SHORTEST_BLOCK = 0.25
BLOCKS = 40
DEADLINES = Deadlines(announce=8, collect=10, reduce=10, slot=30, anchor=3)
"""For a round of `BLOCKS`. A block is final at once, so the anchor needs little time."""
QUICK_PARAMETERS = 2_000_000
"""Up to this size, laptops keep up with the shortest round."""
PLANNED_PARAMETERS = 10_000_000
"""From this size on, a spec's own round is taken to be planned for its miners' links."""


def default_round_seconds(spec: RunSpec, parameters: int) -> float:
    if parameters >= PLANNED_PARAMETERS and "blocks_per_round" in spec.model_fields_set:
        return max(spec.blocks_per_round * BLOCK_SECONDS, SHORTEST_ROUND)
    return SHORTEST_ROUND * math.ceil(math.pow(max(parameters / QUICK_PARAMETERS, 1), 0.6))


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
