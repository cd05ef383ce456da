"""One training run of the quality benchmark: of fragments that sync in turn, or of whole rounds."""

import math
from dataclasses import dataclass

from benchmarks.lab import GlobalState, Lab, Member, Miner
from benchmarks.stacked import StackedMiners
from benchmarks.syncs import Plan, Swarm, deal
from protocol.training.devices import choose_device
from protocol.training.model.causal_lm import shapes, unflatten
from protocol.update.config import UpdateConfig

TOKENS = 3_072_000
OVERLAP = 0.1
"""The share of a round's steps that are taken before the last round's result is applied."""

Figures = dict[str, float]
"""The held-out `loss` at the end, and the `bytes` of one peer's contributions and the results."""


@dataclass(frozen=True)
class Trial:
    plan: Plan
    model: str = "146k"
    seed: int = 0
    update: UpdateConfig | None = None
    """For `in_rounds`."""
    outer_rate: float = 1.0
    """For torchft, which does not lengthen its mean."""


def in_fragments(trial: Trial, device: str = "cpu") -> Figures:
    """Also data-parallel training, where the plan has no syncs."""
    plan, chosen = trial.plan, choose_device(device)
    lab = Lab(plan.inner, trial.seed, trial.model)
    start = unflatten(lab.first_weights.to(chosen), shapes(lab.model))
    swarm = Swarm(plan, StackedMiners(lab.model, plan.inner, start, plan.peers))
    weights = swarm.train(*deal(lab, plan, chosen))
    loss = lab.held_out_loss(weights, device)
    return {"loss": loss, "bytes": swarm.bytes_moved() if plan.sync else 0}


def in_rounds(trial: Trial) -> Figures:
    """As a run's rounds go: the whole model at once, with error feedback, and one rate in each."""
    assert trial.update
    plan, moved = trial.plan, 0.0
    lab = Lab(plan.inner, trial.seed, trial.model)
    state = GlobalState(lab, trial.update)
    miners = [Miner(lab, state.rule, f"peer-{n}") for n in range(plan.peers)]
    for round, pages in enumerate(deal(lab, plan)[0].split(plan.period)):
        share, weights, roster = plan.rate_factor(round * plan.period), state.weights(), []
        steps = OVERLAP * plan.period  # A tenth of 15 steps is 1 and 2 by turns.
        early = math.floor((round + 1) * steps) - math.floor(round * steps)
        for miner, own in zip(miners, pages.unbind(1), strict=True):
            for step, page in enumerate(own):
                if step == early:
                    miner.apply(weights)
                miner.trainer.step(page, share)
            roster.append(Member(miner.contribute()))
        results = state.reduce(roster)
        state.step(results)
        sent = sum(len(payload) for member in roster for payload in member.payloads)
        moved += sent / plan.peers + sum(map(len, results))
    return {"loss": lab.held_out_loss(state.weights()), "bytes": moved}
