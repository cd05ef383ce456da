"""What a running node is doing, in a few words, for the moments in which its log is silent."""

from node.miner.loop import Miner
from protocol.base.progress import duration
from protocol.peer import Peer, Role
from validator.loop import Validator

_PHASES = {
    "starting": "meeting the other nodes",
    "catching up": "fetching the run's weights",
    "waiting for the chain": "waiting for the run's clock to reach our round",
    "manifests": "collecting the members' work",
    "close": "sealing the round",
    "judge": "judging the round",
}


def describe(peer: Peer, role: Role) -> str | None:
    """Called from another thread, so it only reads."""
    phase, view = peer.journal.phase, peer.view
    if phase == "finished":
        return None
    if isinstance(role, Validator) and role.is_measuring:
        return "measuring the held-out loss"
    if isinstance(role, Miner) and role.contributor.weights.measurement:
        return "measuring the optimizer's factors"
    if phase in _PHASES:
        return _PHASES[phase]
    coming = peer.run.round_at(peer.clock.block) + 1
    left = (peer.run.boundary(coming) - peer.clock.block) * peer.rules.block_seconds
    ends = f"round {coming} ends in {duration(left)}"
    if not isinstance(role, Miner):
        is_alone = all(map(view.is_validator, view.commitments))
        return "waiting for a miner to be ready" if is_alone else f"miners are training; {ends}"
    work = role.contributor.inner_loop
    if work.is_stepping:
        return f"training: step {work.steps + 1:,}; {ends}"
    return f"resting; {ends}" if work.is_resting else "waiting for the next round"
