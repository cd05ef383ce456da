"""The most host memory and disk that a node takes, by arithmetic. Token shards come on top."""

from protocol.spec import RunSpec
from protocol.training.memory import RUNTIME_BYTES, ModelSize, cpu_bytes

_FLOAT = 4
_REDUCER_SHARES = 8
"""A reducer fetches this many contributions' worth, if it has the largest share that bandwidth
can give it, and half of the roster has no inbound port."""
_RECORDS_BYTES = 2**25
"""Seals, manifests, journal and reports."""


def host_bytes(spec: RunSpec, size: ModelSize, *, gpus: int = 1) -> int:
    """A miner's memory. With no `gpus` it trains on the CPU."""
    update, count = spec.update, size.parameters
    model, moments = _FLOAT * count, _FLOAT * size.moments(spec.inner.optimizer)
    # `ref`, the buffer, a copy of the local weights, and one of the optimizer's state in bfloat16.
    always = 3 * model + moments // 2 + RUNTIME_BYTES
    # One at a time: the optimizer's state in float32, a checkpoint being read, or a contribution.
    passing = max(moments, model + update.state_bytes(count), 2 * update.contribution_bytes(count))
    # CUDA's libraries take about as much of each rank's host memory as Python does.
    training = (2 * gpus - 1) * RUNTIME_BYTES if gpus else cpu_bytes(size, spec.inner)
    return always + passing + training


def miner_disk_bytes(spec: RunSpec, size: ModelSize) -> int:
    """At its fullest, a miner that was away holds its old state, a checkpoint from the Hub, the
    new state, and the results since that checkpoint. While it keeps up it needs far less."""
    update, count, seats = spec.update, size.parameters, spec.roster.seats
    model, moments = _FLOAT * count, _FLOAT * size.moments(spec.inner.optimizer)
    state, result = update.state_bytes(count), update.result_bytes(count)
    own = 2 * model + moments // 2
    results = max(state // 4, result) + result
    contributions = (2 + min(seats, _REDUCER_SHARES)) * update.contribution_bytes(count)
    missed = min(spec.publish.keep_rounds * result, state)
    # Or it saves while a round is applied, and the file that it replaces lies there twice.
    passing = max(state, model) + missed
    return 2 * state + own + results + contributions + passing + size.base_bytes + _RECORDS_BYTES


def validator_disk_bytes(spec: RunSpec, size: ModelSize) -> int:
    """Three states, one of them held for an upload, and the checkpoint that is made of it. It
    holds the contributions of the round and of the last, and packs one round's for the Hub."""
    update, count, seats = spec.update, size.parameters, spec.roster.seats
    results = (spec.publish.keep_rounds + 3) * update.result_bytes(count)
    contributions = 3 * seats * update.contribution_bytes(count)
    return (
        4 * update.state_bytes(count) + results + contributions + size.base_bytes + _RECORDS_BYTES
    )
