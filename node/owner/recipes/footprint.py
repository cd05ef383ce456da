"""The most host memory and disk that a node takes, by arithmetic. Token shards come on top.

Both grow with the pace of the syncs, which links and cards decide. Where only the spec is known,
the pace is taken from its deadlines.
"""

from node.system.settings import RoleName
from protocol.spec import RunSpec
from protocol.training.memory import RUNTIME_BYTES, ModelSize, cpu_bytes, offloaded_bytes
from protocol.update.sizes import BLOCK

_FLOAT = 4
_OPEN_SYNCS = 2
_KEPT_OUTER_STEPS = 2
"""Of ended syncs, and two syncs more. Beyond those a miner keeps only its inputs as a reducer."""
_OUTER_STEPS_IN_COLLECT = 6
"""A planned `deadlines.collect` holds at least three, and seldom more than this."""
_BUFFER_BYTES = {RoleName.MINER: 224 * 2**20, RoleName.VALIDATOR: 144 * 2**20}
"""Stretches and pieces on their way, whatever the model's size, as `benchmarks.memory` finds."""
_RECORDS_BYTES = 2**25
"""Seals, manifests, journal and reports."""


def usual_outer_steps(spec: RunSpec) -> float:
    """In a round."""
    return _OUTER_STEPS_IN_COLLECT * spec.blocks_per_round / spec.deadlines.collect


def scratch_bytes(spec: RunSpec, size: ModelSize) -> int:
    """The passing copies that always get memory: the open syncs' cuts. Others may go to disk."""
    # Fragments end between blocks, so the longest has a little more than its share.
    fragment = -(-size.parameters // spec.update.fragments) + 2 * BLOCK
    return _OPEN_SYNCS * _FLOAT * fragment


def host_bytes(
    spec: RunSpec,
    size: ModelSize,
    role: RoleName = RoleName.MINER,
    *,
    gpus: int = 1,
    outer_steps: float | None = None,
) -> int:
    """With no `gpus` it trains on the CPU. Several share one state, which rank 0 holds."""
    # CUDA's libraries take about as much of each rank's host memory as Python does.
    on_gpus = (2 * gpus - 1) * RUNTIME_BYTES + offloaded_bytes(size, spec.inner)
    training = on_gpus if gpus else cpu_bytes(size, spec.inner)
    return swarm_bytes(spec, size, role, outer_steps) + training + RUNTIME_BYTES


def swarm_bytes(spec: RunSpec, size: ModelSize, role: RoleName, outer_steps: float | None) -> int:
    """What a peer holds, whatever it trains on."""
    held = spec.update.state_bytes(size.parameters) + scratch_bytes(spec, size)
    return held + sync_bytes(spec, size, role, outer_steps) + _BUFFER_BYTES[role]


def sync_bytes(spec: RunSpec, size: ModelSize, role: RoleName, outer_steps: float | None) -> int:
    """Those of the open syncs, and of the ended ones that others may still ask for."""
    update, count = spec.update, size.parameters
    sent, result = update.contribution_bytes(count), update.result_bytes(count)
    whole = _KEPT_OUTER_STEPS + 2 * _OPEN_SYNCS / update.fragments
    pace = (outer_steps or usual_outer_steps(spec)) / spec.blocks_per_round
    kept = max(pace * spec.deadlines.collect + _OPEN_SYNCS / update.fragments, whole)
    part = _FLOAT * count / update.fragments / min(spec.roster.seats, 2)  # A reducer's sum.
    if role is RoleName.VALIDATOR:
        return int(kept * result + (whole * sent / 2 + part))  # It reduces when no member can.
    return int(whole * (sent + result) + kept * sent + part)


def disk_bytes(
    spec: RunSpec, size: ModelSize, role: RoleName, outer_steps: float | None = None
) -> int:
    """At its fullest, a miner that was away holds its old state, a checkpoint from the Hub and the
    new state. A validator holds a fourth for an upload, and two more to replay from. A host that is
    short of memory also takes the passing copies: the weights, and for a replay five times that.

    The results of two sealed rounds stay, or as many as a share of the state allows, beside those
    of the round that is being sealed and of the next.
    """
    count, is_miner = size.parameters, role is RoleName.MINER
    state = spec.update.state_bytes(count)
    a_round = int((outer_steps or usual_outer_steps(spec)) * spec.update.result_bytes(count))
    results = max(2 * a_round, state // 4 if is_miner else state) + 2 * a_round
    states, copies = (3, 1) if is_miner else (6, 5) if spec.is_replayed else (4, 2)
    return states * state + copies * _FLOAT * count + results + size.base_bytes + _RECORDS_BYTES


def miner_disk_bytes(spec: RunSpec, size: ModelSize, outer_steps: float | None = None) -> int:
    return disk_bytes(spec, size, RoleName.MINER, outer_steps)
