"""What an owner asks for, and a plan: a spec, with what follows from it on that owner's fleet."""

import math
from dataclasses import dataclass
from typing import Any

from node.owner.planning import pace, training
from node.owner.planning.efficiency import efficiency
from node.owner.planning.fleet import Fleet
from node.owner.recipes.needs import BLOCK_SECONDS, Needs
from node.owner.recipes.recipe import StepSchedule
from node.owner.recipes.traffic import Traffic
from protocol.spec import RunSpec
from protocol.training.factors import sample_rows
from protocol.training.linear_step import BURN_IN
from protocol.training.memory import ModelSize

Document = dict[str, Any]

MOST_OVERRUN = 1.25
"""Rounds are whole, so a run may take this many times its budget."""
TOKENS_A_PARAMETER = 20
"""Chinchilla's compute-optimal ratio. Continued training gets one."""


@dataclass(frozen=True)
class Request:
    size: ModelSize
    context: int | None
    """The most positions that the model takes."""
    fleet: Fleet
    stated: Document
    """Keys of the spec that the source or the owner decided; at least `name` and `model`."""
    tokens: float | None = None
    schedule: StepSchedule | None = None
    """The source's own."""
    steps_per_round: int | None = None
    """Turns that schedule into rounds, in place of the fleet's own steps."""
    source: str = "the model"
    """Named in errors."""
    corpus_tokens: float | None = None
    chat_length: int | None = None
    """If the corpus has chats, a sequence length that suits them."""

    def section(self, key: str) -> Document:
        return section if isinstance(section := self.stated.get(key), dict) else {}

    @property
    def is_pretrained(self) -> bool:
        return bool(self.stated.get("start_from"))

    @property
    def is_fine_tuning(self) -> bool:
        return self.is_pretrained and bool(self.chat_length or self.stated.get("lora"))

    @property
    def counts_epochs(self) -> bool:
        """Whether the data decides the usual budget, and not the model's size."""
        read = training.EPOCHS * (self.corpus_tokens or math.inf)
        return bool(self.chat_length) or (self.is_pretrained and read < self.size.total)

    @property
    def wanted_tokens(self) -> float:
        if self.tokens:
            return self.tokens
        if self.corpus_tokens and self.counts_epochs:
            return training.EPOCHS * self.corpus_tokens
        return self.size.total * (1 if self.is_pretrained else TOKENS_A_PARAMETER)

    @property
    def budget(self) -> float | None:
        """In tokens. None, if the run's length was stated in another way; but however many rounds
        fine-tuning is given, it does not read its chats more often."""
        has_own_rounds = "rounds" in self.stated and not (self.chat_length and self.is_pretrained)
        has_own_end = has_own_rounds or (self.schedule and self.schedule.total)
        return None if has_own_end and not self.tokens else self.wanted_tokens


@dataclass(frozen=True)
class Plan:
    request: Request
    document: Document
    """Only the keys that were chosen or stated."""
    spec: RunSpec

    @property
    def miners(self) -> int:
        return min(self.request.fleet.miners, self.spec.roster.seats)

    @property
    def tokens_per_second(self) -> float:
        """One miner's."""
        return self.request.fleet.speed(self.spec, self.request.size)

    @property
    def step_seconds(self) -> float:
        return self.spec.inner.page_tokens / self.tokens_per_second

    @property
    def round_seconds(self) -> int:
        return self.spec.blocks_per_round * BLOCK_SECONDS

    @property
    def training_seconds(self) -> float:
        """Of a round. A miner rests for the others."""
        limit = self.spec.max_steps_per_round or math.inf
        return min(self.round_seconds, limit * self.step_seconds)

    @property
    def steps_per_round(self) -> int:
        return max(round(self.training_seconds / self.step_seconds), 1)

    @property
    def tokens_per_round(self) -> float:
        return self.miners * self.training_seconds * self.tokens_per_second

    @property
    def tokens(self) -> int:
        return round((self.spec.rounds or 0) * self.tokens_per_round)

    @property
    def overruns(self) -> bool:
        return self.tokens > MOST_OVERRUN * (self.request.budget or math.inf)

    @property
    def is_crowded(self) -> bool:
        """Whether the miners would overrun the budget if they never rested."""
        tokens = self.tokens * self.round_seconds / self.training_seconds
        return tokens > MOST_OVERRUN * (self.request.budget or math.inf)

    @property
    def traffic(self) -> Traffic:
        validators = len(self.spec.coordinators) or 1
        return Traffic.of(self.spec.update, self.request.size.parameters, self.miners, validators)

    @property
    def outer_seconds(self) -> float:
        return self._outer_seconds(self.step_seconds)

    @property
    def delay(self) -> float:
        """How late a result comes, as a share of an outer step: by one sync where the work sets the
        pace, and by both open ones where they queue for the link."""
        syncs = max(2 * self._outer_seconds(0) / self.outer_seconds, 1)
        return min(syncs / self.spec.update.fragments, 1)

    def _outer_seconds(self, step_seconds: float) -> float:
        fleet, spec = self.request.fleet, self.spec
        return pace.outer_step_seconds(
            *(spec.update, self.request.size.parameters, self.miners),
            *(fleet.link, step_seconds),
            validators=len(spec.coordinators) or 1,
            validator_link=fleet.validator_link,
            round_seconds=self.round_seconds,
        )

    @property
    def outer_steps_per_round(self) -> float:
        """However soon miners rest, one outer step carries what they did."""
        outer = self.outer_seconds
        return max(self.training_seconds, min(outer, self.round_seconds)) / outer

    @property
    def replay_steps(self) -> float:
        """What one replay costs a validator: a burn-in or a shorter one and some more parts, the
        outer step before that and the one that was drawn, and a few measurements of the factors.
        Its card also waits while the weights are rebuilt, from half a round before on average."""
        inner, outer = self.spec.inner, self.steps_per_round / self.outer_steps_per_round
        measuring = sample_rows(inner.batch_size, inner.sequence_length) / inner.batch_size
        steps = BURN_IN + 2 * outer
        followed = (steps + self.steps_per_round / 2) / outer
        rebuilding = pace.rebuilding_seconds(self.request.size.parameters, followed)
        return steps + 12 * measuring + rebuilding / self.step_seconds

    @property
    def catch_up_seconds(self) -> float:
        parameters, link = self.request.size.parameters, self.request.fleet.link
        return pace.catch_up_seconds(self.spec.update, parameters, link, self.outer_seconds)

    @property
    def phase_blocks(self) -> dict[str, int]:
        parameters = self.request.size.parameters
        return pace.phase_blocks(self.spec, parameters, self.outer_seconds, self.tokens_per_second)

    @property
    def needs(self) -> Needs:
        return Needs.of(self.spec, self.request.size, self.outer_steps_per_round)

    @property
    def efficiency(self) -> float:
        """As in its benchmark, fine-tuning is judged against a trainer with the joint batch.
        A run with no end is judged by its usual budget."""
        tokens = self.tokens or self.request.wanted_tokens
        batch, joint = training.global_batch(tokens), self.miners * self.spec.inner.page_tokens
        steps = tokens / (max(batch, joint) if self.request.is_fine_tuning else batch)
        outer_steps = self.outer_steps_per_round * tokens / self.tokens_per_round
        return efficiency(self.spec.update, self.miners, outer_steps, steps, self.delay)
