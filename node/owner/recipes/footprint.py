"""The most host memory and disk that a node takes, by arithmetic. Token shards come on top.

Both grow with the pace of the syncs, which links and cards decide. Where only the spec is known,
the pace is taken from its deadlines.
"""

from node.system.settings import RoleName
from protocol.spec import RunSpec
from protocol.training.memory import RUNTIME_BYTES, ModelSize, cpu_bytes

_FLOAT = 4
_OUTER_STEPS_IN_COLLECT = 6
"""A planned `deadlines.collect` holds at least three, and seldom more than this."""
_RECORDS_BYTES = 2**25
"""Seals, manifests, journal and reports."""


def usual_outer_steps(spec: RunSpec) -> float:
    """In a round."""
    return _OUTER_STEPS_IN_COLLECT * spec.blocks_per_round / spec.deadlines.collect


def host_bytes(
    spec: RunSpec,
    size: ModelSize,
    role: RoleName = RoleName.MINER,
    *,
    gpus: int = 1,
    outer_steps: float | None = None,
) -> int:
    """With no `gpus` it trains on the CPU. A validator replays as a miner with a second state."""
    update, count = spec.update, size.parameters
    model, state = _FLOAT * count, update.state_bytes(count)
    # The two open syncs' decoded results. Ended ones keep their bytes for `collect`.
    kept = (outer_steps or usual_outer_steps(spec)) * spec.deadlines.collect / spec.blocks_per_round
    syncs = min(2 / update.fragments, 1) * model
    syncs += max(kept, 3) * (2 * update.contribution_bytes(count) + update.result_bytes(count))
    # The reference, the cuts and shifts, and two copies while the factors are measured.
    own = 4 * model + (state if role is RoleName.VALIDATOR and spec.is_replayed else 0)
    # CUDA's libraries take about as much of each rank's host memory as Python does.
    training = (2 * gpus - 1) * RUNTIME_BYTES if gpus else cpu_bytes(size, spec.inner)
    return state + int(syncs) + own + training + RUNTIME_BYTES


def disk_bytes(
    spec: RunSpec, size: ModelSize, role: RoleName, outer_steps: float | None = None
) -> int:
    """At its fullest, a miner that was away holds its old state, a checkpoint from the Hub and the
    new state. A validator holds a fourth for an upload, and two more to replay from.

    The results of two sealed rounds stay, or as many as a share of the state allows, beside those
    of the round that is being sealed and of the next.
    """
    count, is_miner = size.parameters, role is RoleName.MINER
    state = spec.update.state_bytes(count)
    a_round = int((outer_steps or usual_outer_steps(spec)) * spec.update.result_bytes(count))
    results = max(2 * a_round, state // 4 if is_miner else state) + 2 * a_round
    states = 3 if is_miner else 6 if spec.is_replayed else 4
    return states * state + results + size.base_bytes + _RECORDS_BYTES


def miner_disk_bytes(spec: RunSpec, size: ModelSize, outer_steps: float | None = None) -> int:
    return disk_bytes(spec, size, RoleName.MINER, outer_steps)
