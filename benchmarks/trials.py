"""One training run of the quality benchmark."""

from dataclasses import dataclass

from benchmarks.lab import Lab
from benchmarks.stacked import StackedMiners
from benchmarks.syncs import Plan, Swarm, deal
from protocol.training.devices import choose_device
from protocol.training.model.causal_lm import shapes, unflatten

TOKENS = 3_072_000

Figures = dict[str, float]
"""The held-out `loss` at the end, and the `bytes` of one peer's contributions and the results."""


@dataclass(frozen=True)
class Trial:
    plan: Plan
    model: str = "146k"
    seed: int = 0


def in_fragments(trial: Trial, device: str = "cpu", *, lean: bool = False) -> Figures:
    """Also data-parallel training, where the plan has no syncs."""
    plan, chosen = trial.plan, choose_device(device)
    lab = Lab(plan.inner, trial.seed, trial.model)
    start = unflatten(lab.first_weights.to(chosen), shapes(lab.model))
    slow = StackedMiners(lab.model, plan.inner, start, plan.slow, lean) if plan.slow else None
    swarm = Swarm(plan, StackedMiners(lab.model, plan.inner, start, plan.peers, lean), slow)
    weights = swarm.train(*deal(lab, plan, chosen))
    return {"loss": lab.held_out_loss(weights, device), "bytes": swarm.exchange.bytes_moved}


def lean(trial: Trial) -> Figures:
    """With gradients and momentum stored in 16 bits, as on a GPU."""
    return in_fragments(trial, lean=True)
