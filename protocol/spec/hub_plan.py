"""What a run puts on the Hub and how often, and the bytes that this takes. Needs no torch.

The Hub limits writes an hour and bytes stored, whatever the length of a round. So each kind of
file has a period, which is a whole number of rounds and follows from the spec alone. Coordinators
therefore keep to one shared pace without having to talk to each other.
"""

import math
from dataclasses import dataclass, replace

from protocol.spec.run_spec import RunSpec

HOUR_BLOCKS = 300
DAY_BLOCKS = 24 * HOUR_BLOCKS
GB = 10**9

WRITES_AN_HOUR = 29
"""To one repo, counting commits, tags, deleted tags and squashes."""
QUOTA_LAG_DAYS = 1.5
"""The Hub goes on counting squashed files for up to 36 hours."""
QUICK_BYTES = 2**26
"""A checkpoint up to this size goes into the commit of its verdicts, which it hardly delays."""
HOURLY_PRUNE_WRITES = 2
"""Writes an hour that pruning needs: one squash, and one more tag deleted than is made, so that a
backlog of tags shrinks."""

# The shortest periods, in blocks. Together they stay within WRITES_AN_HOUR.
_COMMIT_BLOCKS = 30
_TAG_BLOCKS = 45
_UPLOAD_BLOCKS = 60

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
    uploads_apart: bool = False
    """Checkpoints have commits of their own, so that seals and verdicts do not wait for them."""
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
    """How much of the bytes a day, and of the bytes stored, is seals, verdicts and the training
    log."""

    def fits(self, spec: RunSpec) -> bool:
        daily, stored = spec.publish.gb_per_day or math.inf, spec.publish.gb_stored or math.inf
        return self.bytes_per_day <= daily * GB and self.bytes_stored <= stored * GB


def hub_plan(spec: RunSpec, parameters: int) -> HubPlan:
    """The plan with the most checkpoints that the spec's budget allows. If even one a week is over
    the budget, returns that plan, for which `fits` is false."""
    apart = _checkpoint_bytes(spec, parameters) > QUICK_BYTES
    every = rounds_in(spec, _UPLOAD_BLOCKS) if apart else commit_period(spec)
    tag_every = every * math.ceil(rounds_in(spec, _TAG_BLOCKS) / every)
    period = max(spec.publish.checkpoint_every, every)
    longest = rounds_in(spec, _LONGEST_PERIOD_DAYS * DAY_BLOCKS)
    while True:
        plan = _with_totals(HubPlan(every, tag_every, period, apart), spec, parameters)
        if plan.fits(spec) or period >= longest:
            return plan
        period = min(math.ceil(period * 1.03), longest)


def with_seats(spec: RunSpec, parameters: int, seats: int) -> HubPlan:
    """The launched plan, whose periods peers keep, with the bytes of a roster of another size."""
    plan, roster = hub_plan(spec, parameters), spec.roster.model_copy(update={"seats": seats})
    return _with_totals(plan, spec.model_copy(update={"roster": roster}), parameters)


def rounds_in(spec: RunSpec, blocks: float) -> int:
    """The fewest rounds that last so long."""
    return math.ceil(blocks / spec.blocks_per_round)


def commit_period(spec: RunSpec) -> int:
    return rounds_in(spec, _COMMIT_BLOCKS)


def hub_rounds(spec: RunSpec) -> int:
    """How many rounds' seals and verdicts stay on the Hub: two weeks', if that is more than 1,024.
    Each has a folder in `rounds/`, and the Hub allows a folder 10,000 entries."""
    return min(max(rounds_in(spec, 14 * DAY_BLOCKS), 1024), 8192)


def round_bytes(spec: RunSpec) -> int:
    """A round's seal and verdicts. The constants allow for the JSON of the pieces and the free
    rows, of each member with its hands, and of each UID's verdict."""
    return 2**17 + 500 * spec.roster.seats + 500 * max(_UIDS, spec.roster.seats)


def crosses(old: int, new: int, period: int) -> bool:
    """Whether a period has ended after round `old`, with round `new` at the latest."""
    return new // period > old // period


def _checkpoint_bytes(spec: RunSpec, parameters: int) -> int:
    return int(1.001 * spec.update.state_bytes(parameters)) + 2**16


def _with_totals(plan: HubPlan, spec: RunSpec, parameters: int) -> HubPlan:
    day, checkpoint = DAY_BLOCKS / spec.blocks_per_round, _checkpoint_bytes(spec, parameters)

    def a_day(period: int) -> float:
        return math.ceil(day / period) if day >= period else day / period

    def an_hour(period: int) -> int:
        """Counts one extra write, because the last one of the previous hour may be late."""
        return math.ceil(HOUR_BLOCKS / (period * spec.blocks_per_round)) + 1

    round_records = round_bytes(spec)
    tag_every = plan.checkpoint_every if plan.uploads_apart else plan.tag_every
    writes = an_hour(plan.commit_every) + an_hour(tag_every) * (2 if plan.uploads_apart else 1)
    spare = WRITES_AN_HOUR - writes - HOURLY_PRUNE_WRITES
    prune_every = plan.tag_every * math.ceil(rounds_in(spec, HOUR_BLOCKS) / plan.tag_every)
    prune_writes = max(spare // an_hour(plan.tag_every), 1)
    half_a_day = prune_every * math.ceil(rounds_in(spec, DAY_BLOCKS / 2) / prune_every)
    squash_every = half_a_day if plan.uploads_apart or spec.publish.gb_stored else None
    history = squash_every or spec.publish.max_commits * plan.commit_every + prune_every
    # A tag keeps the history before it alive, and tags are deleted a few at a time.
    history += plan.tag_every * (1 + math.ceil((history // tag_every + 2) / prune_writes))
    days, daily = history / day + QUOTA_LAG_DAYS, checkpoint * a_day(plan.checkpoint_every)
    records = day * round_records + a_day(plan.commit_every) * _LOG_BYTES
    records_stored = hub_rounds(spec) * round_records + _LOG_BYTES + records * days
    return replace(
        plan,
        prune_every=prune_every,
        squash_every=squash_every,
        prune_writes=prune_writes,
        bytes_per_day=math.ceil(daily + records),
        bytes_stored=math.ceil(2 * checkpoint + daily * days + records_stored),
        records_per_day=math.ceil(records),
        records_stored=math.ceil(records_stored),
    )
