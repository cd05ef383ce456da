"""One training run of the quality benchmark: a swarm, or one of its baselines."""

import math
from dataclasses import dataclass, replace

import torch

from benchmarks.lab import GlobalState, Lab, Member, Miner
from protocol.training.config import InnerConfig, RateSchedule
from protocol.update.config import UpdateConfig


@dataclass(frozen=True)
class Trial:
    """With no `update`, the peers are synchronous data-parallel: one step on all their pages."""

    inner: InnerConfig
    schedule: RateSchedule
    update: UpdateConfig | None = None
    peers: int = 8
    rounds: int = 40
    steps: int = 15
    """Inner steps in a round."""
    overlap: float = 0.1
    """The share of a round's steps taken before the last round's result is applied."""
    seed: int = 0


def run(trial: Trial) -> dict[str, float]:
    """The held-out loss at the end, and the mean bytes of a contribution and of a result."""
    lab = Lab(trial.inner, trial.seed)
    return _swarm(lab, trial, trial.update) if trial.update else _data_parallel(lab, trial)


def _swarm(lab: Lab, trial: Trial, update: UpdateConfig) -> dict[str, float]:
    state = GlobalState(lab, update)
    miners = [Miner(lab, state.rule, f"peer-{number}") for number in range(trial.peers)]
    sent = reduced = 0
    for round in range(1, trial.rounds + 1):
        share, early, weights = trial.schedule.share(round), _early(trial, round), state.weights()
        for miner in miners:
            miner.train(early, share)
            miner.apply(weights)
            miner.train(trial.steps - early, share)
        roster = [Member(miner.contribute()) for miner in miners]
        results = state.reduce(roster)
        state.step(results)
        sent += sum(len(payload) for member in roster for payload in member.payloads)
        reduced += sum(map(len, results))
    return {
        "loss": lab.held_out_loss(state.weights()),
        "contribution": sent / trial.rounds / trial.peers,
        "result": reduced / trial.rounds,
    }


def _early(trial: Trial, round: int) -> int:
    """A tenth of 15 steps is 1 and 2 by turns."""
    steps = trial.overlap * trial.steps
    return math.floor(round * steps) - math.floor((round - 1) * steps)


def _data_parallel(lab: Lab, trial: Trial) -> dict[str, float]:
    trainer = lab.trainer(replace(trial.inner, batch_size=trial.inner.batch_size * trial.peers))
    for step in range(trial.rounds * trial.steps):
        pages = [lab.page(f"peer-{number}", step) for number in range(trial.peers)]
        trainer.step(torch.cat(pages), trial.schedule.share(step // trial.steps + 1))
    weights = torch.empty_like(lab.first_weights)
    trainer.read_weights(weights)
    return {"loss": lab.held_out_loss(weights)}
