"""What a preset or another trainer's config says of a run, before it becomes a run spec."""

import math
import re
from dataclasses import dataclass, field
from typing import Any, Literal

_OF_AN_OPTIMIZER = ("optimizer", "learning_rate", "betas", "epsilon")
_THEIR_KEYS = re.compile(
    r"optimizer\.(method|optimizer_type|beta[12s]|eps|correct_bias)|.*[._]learning_rate"
)


@dataclass(frozen=True)
class StepSchedule:
    """A learning-rate schedule as trainers count it: in optimizer steps."""

    warmup: int = 0
    hold: int = 0
    decay: Literal["constant", "linear", "cosine"] = "constant"
    decay_steps: int = 0
    final_share: float = 1.0
    total: int | None = None

    def in_rounds(self, steps_per_round: int) -> dict[str, Any]:
        """The run spec's `rounds` and `schedule`. No phase is rounded away."""

        def rounds(steps: int) -> int:
            return max(round(steps / steps_per_round), 1) if steps else 0

        schedule: dict[str, Any] = {"warmup_rounds": rounds(self.warmup)}
        if self.hold:
            schedule["hold_rounds"] = rounds(self.hold)
        if self.decay != "constant":
            schedule["decay"] = self.decay
            schedule["decay_rounds"] = rounds(self.decay_steps)
            schedule["final_share"] = float(f"{self.final_share:.12g}")
        if self.total is None:
            return {"schedule": schedule}
        phases = (self.warmup, self.hold, self.decay_steps)
        if self.total < sum(phases):
            return {"rounds": math.ceil(self.total / steps_per_round), "schedule": schedule}
        last = sum(map(rounds, (*phases, self.total - sum(phases))))
        return {"rounds": last, "schedule": schedule}


@dataclass
class Recipe:
    kind: str
    """What the source is, as in "a transformers config"."""
    model: dict[str, Any]
    spec: dict[str, Any] = field(default_factory=dict)
    """The other keys of a run spec that the source decides."""
    schedule: StepSchedule | None = None
    carried: dict[str, Any] = field(default_factory=dict)
    """The source's own keys whose values are honoured."""
    ignored: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What had to be assumed, or works otherwise here."""
    stated_shapes: dict[str, tuple[int, ...]] | None = None
    """Parameter shapes that the model must turn out to have."""
    own_classes: list[str] | None = None
    """The classes that a repo brings its own code for."""
    quantisation: str | None = None
    """The format that its weights were published in, if they are not plain."""

    def choose_optimizer(self, optimizer: object) -> None:
        """Under another optimizer than the source's, its rate and betas mean nothing."""
        inner = self.spec.get("inner", {})
        if (theirs := inner.get("optimizer", optimizer)) == optimizer:
            return
        self.spec["inner"] = {
            key: value for key, value in inner.items() if key not in _OF_AN_OPTIMIZER
        }
        dropped = list(filter(_THEIR_KEYS.fullmatch, self.carried))
        self.carried = {key: value for key, value in self.carried.items() if key not in dropped}
        self.ignored += dropped
        if optimizer == "kron":
            self.notes.append(
                f"The source trains with {theirs}, which validators cannot replay, so the run has "
                "the linear rule (kron) at a rate of its own. For a private run, "
                f"--set inner.optimizer={theirs} keeps the source's optimizer and rate."
            )
