"""What a run puts on the Hub and how often, and the bytes that this takes. Needs no torch.

The Hub limits writes an hour and bytes stored, whatever the length of a round. So each kind of
file has a period, which is a whole number of rounds and follows from the spec alone. Coordinators
therefore keep to one shared pace without having to talk to each other.
"""

import math
from dataclasses import dataclass, replace

from protocol.spec.run_spec import RunSpec
from protocol.update import sizes

HOUR_BLOCKS = 300
DAY_BLOCKS = 24 * HOUR_BLOCKS
GB = 10**9

WRITES_AN_HOUR = 29
"""To one repo, counting commits, tags, deleted tags and squashes."""
QUOTA_LAG_DAYS = 1.5
"""The Hub goes on counting squashed files for up to 36 hours."""
QUICK_BYTES = 2**26
"""A round's files up to this size go into the commit of its verdicts, which they hardly delay."""
HOURLY_PRUNE_WRITES = 2
"""A squash, and one more deleted tag than were made, so that no backlog lasts."""
PENDING_BURST = 2
"""Results that may be left on the Hub in a row, after a quiet time."""

# The shortest periods, in blocks. Together they stay within WRITES_AN_HOUR.
_COMMIT_BLOCKS = 30
_TAG_BLOCKS = 45
_UPLOAD_BLOCKS = 60
_SAMPLE_BLOCKS = 100
_PENDING_BLOCKS = 100

# How a budget is shared. Samples get what is left.
_CHECKPOINT_SHARE = 0.6
_PENDING_SHARE = 0.1

_UIDS = 256
_LOG_BYTES = 3_500_000
_LONGEST_PERIOD_DAYS = 7


@dataclass(frozen=True)
class HubPlan:
    """Periods are in rounds. A period ends with each round whose number it divides."""

    commit_every: int
    """Seals and verdicts."""
    tag_every: int
    checkpoint_every: int
    pending_every: int
    """The least mean distance between results that are left on the Hub before their anchor."""
    sample_every: int = 0
    """If 0, every round is published whole. Otherwise one round of each period is sampled."""
    sample_parts: int = 0
    uploads_apart: bool = False
    """Large files have commits of their own, so that seals and verdicts do not wait for them."""
    prune_every: int = 1
    """A history over `max_commits` is squashed this often: about hourly."""
    squash_every: int | None = None
    """A shorter history is squashed too, this often."""
    prune_writes: int = 1
    """How many tags of squashed history may be deleted in each `tag_every`."""
    bytes_per_day: int = 0
    """The most that coordinators upload to the run's repo, on average over the run."""
    bytes_stored: int = 0
    """The most that the Hub counts for the run's repo, history included, beside the corpus."""
    records_per_day: int = 0
    records_stored: int = 0
    """The shares of those two that are seals, verdicts and the training log."""

    def fits(self, spec: RunSpec) -> bool:
        daily, stored = spec.publish.gb_per_day or math.inf, spec.publish.gb_stored or math.inf
        return self.bytes_per_day <= daily * GB and self.bytes_stored <= stored * GB


def hub_plan(spec: RunSpec, parameters: int) -> HubPlan:
    """Every round whole if the spec's budget allows that, and else checkpoints and samples.

    If even the least that a run can publish is over the budget, that is returned, and does not
    `fit`.
    """
    planner = _Planner(spec, parameters)
    plan = planner.whole()
    too_short = plan.uploads_apart and spec.blocks_per_round < _UPLOAD_BLOCKS
    if spec.version == 1 or (plan.fits(spec) and not too_short):
        return plan
    daily = min(plan.bytes_per_day, (spec.publish.gb_per_day or math.inf) * GB)
    while not (plan := planner.sampled(daily)).fits(spec) and daily >= 1:
        daily *= 0.97
    return plan


def with_seats(spec: RunSpec, parameters: int, seats: int) -> HubPlan:
    """The launched plan, whose periods peers keep, with the bytes of a roster of another size."""
    plan, roster = hub_plan(spec, parameters), spec.roster.model_copy(update={"seats": seats})
    planner = _Planner(spec.model_copy(update={"roster": roster}), parameters)
    return (
        planner.with_sampled_totals(plan) if plan.sample_every else planner.with_whole_totals(plan)
    )


def rounds_in(spec: RunSpec, blocks: float) -> int:
    """The fewest rounds that last so long."""
    return math.ceil(blocks / spec.blocks_per_round)


def commit_period(spec: RunSpec) -> int:
    return rounds_in(spec, _COMMIT_BLOCKS)


def hub_rounds(spec: RunSpec) -> int:
    """How many rounds' seals and verdicts stay on the Hub: two weeks', if that is more than 1,024.
    Each has a folder in `rounds/`, and the Hub allows a folder 10,000 entries."""
    return min(max(rounds_in(spec, 14 * DAY_BLOCKS), 1024), 8192)


def sample_rounds(spec: RunSpec, sample_every: int) -> int:
    """How many rounds a sample stays on the Hub: a day, or until the next has come."""
    return max(rounds_in(spec, DAY_BLOCKS), 3 * sample_every)


def crosses(old: int, new: int, period: int) -> bool:
    """Whether a period has ended after round `old`, with round `new` at the latest."""
    return new // period > old // period


class _Planner:
    def __init__(self, spec: RunSpec, parameters: int) -> None:
        update, seats = spec.update, spec.roster.seats
        self._spec, self._publish = spec, spec.publish
        self._day = DAY_BLOCKS / spec.blocks_per_round
        is_long = spec.blocks_per_round >= _PENDING_BLOCKS
        self._least_pending = 1 if is_long else self._rounds(HOUR_BLOCKS)
        bounds = sizes.part_bounds(parameters, update.parts)
        self._parts = len(bounds) - 1
        largest = sizes.ceil_div(sizes.ceil_div(parameters, sizes.WINDOW), self._parts)
        largest = min(largest * sizes.WINDOW, parameters)
        # The constants bound headers and JSON: 128 bytes for a part's header or a digest's entry.
        self._checkpoint = int(1.001 * update.state_bytes(parameters)) + 2**16
        self._reduced = update.result_bytes(parameters, seats)
        self._manifests = seats * (2048 + 128 * self._parts)
        self._contributions = self._manifests + seats * (
            update.contribution_bytes(parameters) + 128 * self._parts
        )
        self._sampled_part = update.piece_length(largest) + seats * (
            update.max_payload(largest) + 128
        )
        self._seal = 2**17 + 300 * seats + 200 * self._parts
        self._round_records = self._seal + 700 * _UIDS

    def whole(self) -> HubPlan:
        publish, every = self._publish, commit_period(self._spec)
        contributions = self._contributions if publish.keep_contributions else 0
        apart = self._checkpoint + self._reduced + contributions > QUICK_BYTES
        if apart:
            every = self._rounds(_UPLOAD_BLOCKS)
        plan = HubPlan(
            commit_every=every,
            tag_every=every * math.ceil(self._rounds(_TAG_BLOCKS) / every),
            checkpoint_every=max(publish.checkpoint_every, every),
            pending_every=self._least_pending,
            uploads_apart=apart,
        )
        return self.with_whole_totals(plan)

    def with_whole_totals(self, plan: HubPlan) -> HubPlan:
        publish, every = self._publish, plan.commit_every
        contributions = self._contributions if publish.keep_contributions else 0
        commits = self._an_hour(every) * (2 if plan.uploads_apart else 1)
        return self._with_totals(
            plan,
            writes=commits + self._an_hour(plan.tag_every),
            tag_every=plan.tag_every,
            daily=self._day * (self._reduced + contributions),
            kept=(publish.keep_rounds + every) * self._reduced
            + (publish.keep_contributions + every) * contributions,
        )

    def sampled(self, daily: float) -> HubPlan:
        every = self._rounds(_TAG_BLOCKS)
        daily -= self._records_a_day(every)
        least = max(self._publish.checkpoint_every, self._rounds(HOUR_BLOCKS))
        checkpoint_every = self._period(self._checkpoint, _CHECKPOINT_SHARE * daily, least)
        pending = self._reduced + self._seal
        pending_every = self._period(pending, _PENDING_SHARE * daily, self._least_pending)
        daily -= self._checkpoint * self._a_day(checkpoint_every)
        daily -= pending * self._a_day(pending_every)
        one_part = self._manifests + self._sampled_part
        sample_every = self._period(one_part, daily, self._rounds(_SAMPLE_BLOCKS))
        parts = (daily / self._a_day(sample_every) - self._manifests) // self._sampled_part
        parts = min(max(int(parts), 1), self._parts) if self._publish.keep_contributions else 0
        plan = HubPlan(every, every, checkpoint_every, pending_every, sample_every, parts, True)
        return self.with_sampled_totals(plan)

    def with_sampled_totals(self, plan: HubPlan) -> HubPlan:
        every, sample_every, parts = plan.commit_every, plan.sample_every, plan.sample_parts
        checkpoint_every = plan.checkpoint_every
        sample = self._manifests + parts * self._sampled_part if parts else 0
        return self._with_totals(
            plan,
            writes=sum(map(self._an_hour, (every, sample_every, *[checkpoint_every] * 2))),
            tag_every=checkpoint_every,
            daily=sample * self._a_day(sample_every),
            kept=sample * (sample_rounds(self._spec, sample_every) // sample_every + 2),
        )

    def _with_totals(
        self, plan: HubPlan, *, writes: int, tag_every: int, daily: float, kept: int
    ) -> HubPlan:
        """Adds what both kinds of plan have to the `daily` and `kept` bytes of their rounds."""
        spec, pending = self._spec, self._reduced + self._seal
        spare = WRITES_AN_HOUR - writes - self._an_hour(plan.pending_every) - (PENDING_BURST - 1)
        prune_every = plan.tag_every * math.ceil(self._rounds(HOUR_BLOCKS) / plan.tag_every)
        prune_writes = max((spare - HOURLY_PRUNE_WRITES) // self._an_hour(plan.tag_every), 1)
        daily += self._checkpoint * self._a_day(plan.checkpoint_every)
        daily += pending * self._a_day(plan.pending_every)
        kept += self._checkpoint + (len(spec.coordinators) + PENDING_BURST) * pending
        half_a_day = prune_every * math.ceil(self._rounds(DAY_BLOCKS / 2) / prune_every)
        has_budget = spec.publish.gb_stored is not None
        squash_every = half_a_day if plan.uploads_apart or has_budget else None
        history = squash_every or spec.publish.max_commits * plan.commit_every + prune_every
        # A tag keeps the history before it alive, and tags are deleted a few at a time.
        history += plan.tag_every * (1 + math.ceil((history // tag_every + 2) / prune_writes))
        days = history / self._day + QUOTA_LAG_DAYS
        records = self._records_a_day(plan.commit_every)
        records_stored = hub_rounds(spec) * self._round_records + _LOG_BYTES + records * days
        return replace(
            plan,
            prune_every=prune_every,
            squash_every=squash_every,
            prune_writes=prune_writes,
            bytes_per_day=math.ceil(daily + records),
            bytes_stored=math.ceil(kept + self._checkpoint + daily * days + records_stored),
            records_per_day=math.ceil(records),
            records_stored=math.ceil(records_stored),
        )

    def _records_a_day(self, every: int) -> float:
        return self._day * self._round_records + self._a_day(every) * _LOG_BYTES

    def _period(self, size: int, daily: float, least: int) -> int:
        """The shortest period at which files of that size stay within so many bytes a day."""
        count = daily // size or daily / size
        count = max(count, 1 / _LONGEST_PERIOD_DAYS)
        return max(math.ceil(self._day / count), least)

    def _a_day(self, period: int) -> float:
        count = self._day / period
        return math.ceil(count) if count >= 1 else count

    def _an_hour(self, period: int) -> int:
        """One more than is due, since the last of the hour before may have come late."""
        return math.ceil(HOUR_BLOCKS / (period * self._spec.blocks_per_round)) + 1

    def _rounds(self, blocks: float) -> int:
        return rounds_in(self._spec, blocks)
