"""A launched run, and its schedule in blocks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from protocol.base.errors import InvalidError
from protocol.base.interfaces import Neuron
from protocol.base.signing import digest_of
from protocol.messages import (
    Amendment,
    Anchor,
    Member,
    Seal,
    Signed,
    anchor_of,
    open_signed,
    version_key,
)
from protocol.spec import RunSpec
from protocol.spec.signed import parse_signed_spec

LONGEST_STEP = 0.8
"""The RMS of a part's result for each step and unit of the learning rate. The linear step has 0.2
over a whole tensor. The rest is room for a part that holds a tensor's busiest rows."""


@dataclass(frozen=True)
class Slot:
    """A coordinator acts once `start` is finalized. Its anchor counts in blocks after `start`, up
    to and including `end`."""

    hotkey: str
    start: int
    end: int


@dataclass(frozen=True)
class Round:
    number: int
    boundary: int
    close: int
    """Manifests count if they arrive before this block is finalized."""
    slots: tuple[Slot, ...]

    @property
    def start(self) -> int:
        """No seal is signed before this block, which is the boundary."""
        return self.slots[0].start

    @property
    def end(self) -> int:
        """By this block the round is either sealed or skipped."""
        return self.slots[-1].end

    def slot_of(self, hotkey: str) -> Slot | None:
        return next((slot for slot in self.slots if slot.hotkey == hotkey), None)


class Run:
    """A run spec, checked against its first seal. A run's id is the digest of its spec's bytes."""

    def __init__(self, text: bytes, first_seal: bytes) -> None:
        self.text = text
        self.id = digest_of(text)
        self.genesis, self.spec = self._open(first_seal)
        self.amendments: Sequence[Amendment] = ()
        self._head = self.genesis.message
        self._settled = self.genesis.message.round
        spec, seal = self.spec, self.genesis.message
        if seal.previous is not None or seal.hotkey != spec.owner:
            raise InvalidError("run.yaml is not signed by the owner that it names")
        if (
            spec.network is None
            or spec.netuid is None
            or spec.repo is None
            or spec.start_block is None
            or spec.data.manifest is None
            or not spec.coordinators
        ):
            raise InvalidError("run.yaml lacks what a launch fills in")
        self.owner: str = seal.hotkey
        """Who launched it. The subnet may have changed hands since: see `ChainView.owner`."""
        self.network: str = spec.network
        self.netuid: int = spec.netuid
        self.repo: str = spec.repo
        self.start_block: int = spec.start_block

    def _open(self, first_seal: bytes) -> tuple[Signed[Seal], RunSpec]:
        return open_signed(Seal, first_seal, self.id), parse_signed_spec(self.text)

    def boundary(self, number: int) -> int:
        return self.start_block + number * self.spec.blocks_per_round

    def round_at(self, block: int) -> int:
        """The last round whose boundary has passed; 0 until the first has."""
        return max((block - self.start_block) // self.spec.blocks_per_round, 0)

    def passed_at(self, block: int) -> int:
        """The last round whose slots are all over."""
        number = self.round_at(block)
        return number - 1 if number and block < self.round(number).end else number

    def round(self, number: int) -> Round:
        deadlines, boundary = self.spec.deadlines, self.boundary(number)
        close = boundary + deadlines.announce
        slots = tuple(
            Slot(hotkey, close + rank * deadlines.slot, close + (rank + 1) * deadlines.slot)
            for rank, hotkey in enumerate(self._turn(number))
        )
        # The first coordinator may seal as soon as everybody has announced.
        return Round(number, boundary, close, (replace(slots[0], start=boundary), *slots[1:]))

    def _turn(self, number: int) -> tuple[str, ...]:
        """Who has a slot, in order. If the round has no room for all, the first moves on by one
        each round, so that a coordinator that is down cannot stop the run.

        It does so too where coordinators vote. A round's records are then written by two of them,
        the last round's sealer and its own, and one liar cannot keep a miner out of both."""
        coordinators = self.spec_for(number).coordinators
        room = self.spec.deadlines.slots_in(self.spec.blocks_per_round)
        if room >= len(coordinators) and self.quorum(number) == 1:
            return coordinators
        first = (number - 1) % len(coordinators)
        return (coordinators * 2)[first : first + min(room, len(coordinators))]

    def spec_for(self, number: int) -> RunSpec:
        """The spec with the amendments that hold in that round."""
        spec = self.spec
        for entry in self.amendments:
            if entry.from_round <= number:
                changes = {
                    name: value
                    for name in ("coordinators", "schedule", "rounds")
                    if (value := getattr(entry, name)) is not None
                }
                if entry.seats:
                    changes["roster"] = spec.roster.model_copy(update={"seats": entry.seats})
                spec = spec.model_copy(update=changes)
        return spec

    def rate_factor(self, number: int, turn: int | None = None) -> float:
        """That round's learning rate, as a share of the one that the run was launched with.

        `turn` is its seal's, if it has one.
        """
        peak, launched = self.peak_rate(number), self.spec.inner.learning_rate
        place: float = turn or self.turn_of(number)
        is_amended = any(each.schedule and each.from_round <= number for each in self.amendments)
        if self.spec.epochs and not is_amended:
            place = self._planned_place(place)
        return self.spec_for(number).schedule.share(place) * (peak / launched)

    def peak_rate(self, number: int) -> float:
        rates = (e.learning_rate for e in self.amendments[::-1] if e.from_round <= number)
        return next(filter(None, rates), self.spec.inner.learning_rate)

    def max_rms(self, steps: int) -> float:
        """The public bound on a result. A run that trusts its members has none."""
        rates = (self.spec.inner.learning_rate, *(e.learning_rate or 0 for e in self.amendments))
        return LONGEST_STEP * max(rates) * steps if self.spec.is_replayed else math.inf

    def note_head(self, head: Seal, settled: int | None = None) -> None:
        """The head, and the last round that is known to have passed with no later seal."""
        self._head, self._settled = head, max(head.round, settled or 0)

    @property
    def _sealed(self) -> tuple[int, int]:
        return self._head.round, self._head.turn

    @property
    def budget(self) -> int | None:
        """How many rounds are to be sealed, by the owner's latest word."""
        return self.budget_at(self._head)

    def budget_at(self, head: Seal, number: float = math.inf) -> int | None:
        """The same with that head, and the amendments up to that round.

        A run of `epochs` has as many more rounds as it needs at the pace of the head's. So it ends
        with the seal that comes nearest to them, and every peer knows that from the seal alone.
        """
        amended = (entry.rounds for entry in self.amendments[::-1] if entry.from_round <= number)
        if (rounds := next((each for each in amended if each is not None), None)) is not None:
            return rounds
        if not self.spec.epochs:
            return self.spec.rounds
        done, pace = self._progress(head)
        return head.turn + max(math.floor((1 - done) / pace + 0.5), 0)

    def tokens_after(self, base: Seal, roster: Sequence[Member]) -> int | None:
        """What a seal with that roster counts."""
        tokens = (base.tokens or 0) + sum(member.tokens for member in roster)
        return tokens if self.spec.epochs else None

    def step_limit(self, miners: int) -> int | None:
        """Where so many share a run of `epochs`, each rests once it has done its part of a planned
        round. Otherwise a crowd would be through before the rate had fallen."""
        spec = self.spec
        if not (spec.epochs and spec.rounds):
            return spec.max_steps_per_round
        part = math.ceil(self._all_tokens / (spec.rounds * miners * spec.inner.page_tokens))
        return min(part, spec.max_steps_per_round or part)

    @property
    def _all_tokens(self) -> float:
        spec = self.spec
        return (spec.epochs or 1) * (spec.data.rows or 1) * spec.inner.sequence_length

    def _progress(self, head: Seal) -> tuple[float, float]:
        """The share of the epochs that is sealed, and that which a round adds."""
        last = sum(member.tokens for member in head.roster) / self._all_tokens
        return (head.tokens or 0) / self._all_tokens, last or 1 / (self.spec.rounds or 1)

    def _planned_place(self, turn: float) -> float:
        """The planned round that would begin with as much read as this one does."""
        done, pace = self._progress(self._head)
        return 1 + (self.spec.rounds or 1) * (done + pace * (turn - 1 - self._head.turn))

    @property
    def has_ended(self) -> bool:
        """As of `note_head`, like all that follows."""
        return self.budget is not None and self._sealed[1] >= self.budget

    @property
    def is_stalled(self) -> bool:
        """Whether the last round that has passed was skipped."""
        return self._settled > self._sealed[0]

    @property
    def skipped(self) -> int:
        """The rounds that had no seal, or are void. They spend no budget or schedule."""
        round, turn = self._sealed
        void = (entry.from_round - 1 for entry in self.amendments if entry.rollback)
        return (round if self.has_ended else max([self._settled, *void])) - turn

    def turn_of(self, number: int) -> int:
        """The round's place in the budget and the schedule, if no further round is skipped."""
        round, turn = self._sealed
        return max(number - self.skipped, turn + 1) if number > round else turn - (round - number)

    @property
    def last_round(self) -> int | None:
        """If no further round is skipped."""
        return None if self.budget is None else max(self.budget, self._sealed[1]) + self.skipped

    def is_over(self, number: int) -> bool:
        """Whether that round lies beyond the last."""
        last = self.last_round
        return last is not None and number > last

    def is_idle(self, number: int) -> bool:
        """Whether nobody trains for that round: it lies beyond the last, or before an extension."""
        turn = self.turn_of(number)
        return self.is_over(number) or turn > (self.budget_at(self._head, number) or turn)

    def quorum(self, number: int) -> int:
        return self.spec_for(number).votes_needed

    @property
    def origin(self) -> Anchor:
        """The seal that all later ones descend from: the first, or the one rolled back to."""
        rollbacks = (entry.rollback for entry in self.amendments[::-1] if entry.rollback)
        first = anchor_of(self.genesis)
        # An upgraded run keeps the rollbacks from before its first seal.
        return max(first, next(rollbacks, first), key=lambda anchor: anchor.round)

    @property
    def era(self) -> int:
        """How often the owner has rolled the run back."""
        return sum(entry.rollback is not None for entry in self.amendments)

    def is_void(self, number: int) -> bool:
        """Whether the owner has rolled that round back."""
        return any(e.rollback and e.rollback.round < number < e.from_round for e in self.amendments)

    def is_void_or_target(self, number: int) -> bool:
        """Whether the owner has rolled back that round, or to it."""
        return self.is_void(number) or self.is_void(number + 1)

    def min_version(self, number: int) -> str:
        versions = [entry.min_version for entry in self.amendments if entry.from_round <= number]
        return max(filter(None, versions), key=version_key, default="0.0.0")

    @property
    def successor(self) -> str | None:
        return next((entry.successor for entry in self.amendments[::-1] if entry.successor), None)

    @property
    def all_coordinators(self) -> tuple[str, ...]:
        """Every hotkey that the spec or an amendment names, for any round."""
        return self.coordinators_since(0)

    def coordinators_since(self, number: int) -> tuple[str, ...]:
        """Those of that round and of all later ones, whether or not they have a slot in it."""
        later = (entry.coordinators for entry in self.amendments if entry.from_round > number)
        amended = (hotkey for coordinators in later for hotkey in coordinators or ())
        return tuple(dict.fromkeys([*self.spec_for(number).coordinators, *amended]))

    def is_validator(self, neuron: Neuron, number: int) -> bool:
        staked = neuron.permit and neuron.stake > self.spec.validator_stake
        return staked or neuron.hotkey in self.spec_for(number).coordinators
