"""One training run of the quality benchmark: a swarm, or data-parallel training."""

import math
from dataclasses import dataclass

from benchmarks.lab import GlobalState, Lab, Member, Miner
from protocol.training.config import InnerConfig, RateSchedule
from protocol.update.config import UpdateConfig

TOKENS = 3_072_000


@dataclass(frozen=True)
class Trial:
    """With no `update` it is data-parallel training: one model, and a page is its whole batch."""

    inner: InnerConfig
    update: UpdateConfig | None = None
    peers: int = 1
    steps: int = 1
    """Inner steps in a round."""
    overlap: float = 0.1
    """The share of a round's steps taken before the last round's result is applied."""
    decay: float = 1.0
    """The rate falls in a line to zero over this last share of the run."""
    model: str = "146k"
    budget: int = TOKENS
    seed: int = 0

    @property
    def rounds(self) -> int:
        return max(round(self.budget / (self.peers * self.steps * self.inner.page_tokens)), 1)

    @property
    def tokens(self) -> int:
        return self.rounds * self.peers * self.steps * self.inner.page_tokens

    @property
    def schedule(self) -> RateSchedule:
        """Zero is reached a round after the last, so that no round's tokens are wasted."""
        falling = round(self.rounds * self.decay)
        return RateSchedule(0, "linear", falling, 0.0, self.rounds + 1 - falling)


def run(trial: Trial) -> dict[str, float]:
    """The held-out loss at the end; and the bytes of one peer's contributions, and of results."""
    lab = Lab(trial.inner, trial.seed, trial.model)
    return _swarm(lab, trial, trial.update) if trial.update else _data_parallel(lab, trial)


def _swarm(lab: Lab, trial: Trial, update: UpdateConfig) -> dict[str, float]:
    state = GlobalState(lab, update)
    miners = [Miner(lab, state.rule, f"peer-{n}") for n in range(trial.peers)]
    sent = reduced = 0
    for round in range(1, trial.rounds + 1):
        share, early, weights = trial.schedule.share(round), _early(trial, round), state.weights()
        roster = []
        for miner in miners:
            miner.train(early, share)
            miner.apply(weights)
            miner.train(trial.steps - early, share)
            roster.append(Member(miner.contribute()))
        results = state.reduce(roster)
        state.step(results)
        sent += sum(len(payload) for member in roster for payload in member.payloads)
        reduced += sum(map(len, results))
    return {"loss": lab.held_out_loss(state.weights()), "up": sent / trial.peers, "down": reduced}


def _early(trial: Trial, round: int) -> int:
    """A tenth of 15 steps is 1 and 2 by turns."""
    steps = trial.overlap * trial.steps
    return math.floor(round * steps) - math.floor((round - 1) * steps)


def _data_parallel(lab: Lab, trial: Trial) -> dict[str, float]:
    trainer, schedule = lab.kernel(), trial.schedule
    for step in range(trial.rounds):
        trainer.step(lab.page("peer-0", step), schedule.share(step + 1))
    return {"loss": lab.held_out_loss(trainer.weights)}
