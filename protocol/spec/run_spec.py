"""The run spec: everything about a run that its owner decides and every peer must agree on."""

import math
from typing import Annotated, Any, Final, Literal, Self

from pydantic import Field, model_validator

from protocol.base.schema import DeckRows, Digest, RepoId, Ss58, StrictModel, later_key
from protocol.spec.deadlines import Deadlines
from protocol.training.config import InnerConfig, RateSchedule
from protocol.training.trainable import MAX_PATTERNS, BaseDtype, LoraConfig, Trainable
from protocol.update.config import UpdateConfig


class IncentiveSpec(StrictModel):
    """A row is one sequence of a page. docs/incentives.md gives the formulas."""

    burn: float = Field(0.0, ge=0, le=1)
    """The share of the weights that goes to the owner's UID, which the chain burns."""
    reducer_bonus: float = Field(0.05, ge=0, le=0.25)
    """How much more a round's work earns when the miner also served as a reducer."""
    memory_rounds: int = Field(8, ge=2, le=16)
    """Pay vests over this many periods at least: see `RunSpec.period`."""
    audits: int = Field(8, ge=0, le=256)
    """How many replays a validator can make in a period. With `roster.seats` it gives the time of
    vesting: see `validator.history.vesting`."""
    replay_share: Annotated[float, Field(ge=0, le=1)] | None = later_key()
    """For a validator that shares the miners' machine: it draws no more replays, but those that pay
    waits for, once they have taken this share of the swarm's steps. Cheating may then pay."""
    check_rows: int = Field(16, ge=0, le=1024)
    """Fresh rows on which a round's model is tried before its seal; under 8, it tries nothing."""


MAX_COORDINATORS = 8
MAX_QUORUM = 5
"""A majority of the most coordinators, and as many votes as a commitment has room for."""
MAX_SEATS = 1024
PERIOD_BLOCKS = 100
LATEST_VERSION: Final = 3
PRIVATE_NETWORK = "private"


class DataSpec(StrictModel):
    path: str | None = None
    """Before the launch: text, or prepared shards. With none, Python's standard library."""
    tokenizer: str | None = None
    """For text in `path`: a Hub model, a folder or `bytes`. By default start_from's, else bytes."""
    repo: RepoId | None = None
    """The repo whose `data/` holds the shards; by default the run's own."""
    manifest: Digest | None = None
    """SHA-256 of `data/manifest.json`, which the launch fills in."""
    chunks: Digest | None = None
    """Names `data/chunks.bin`, against which single rows are checked. The launch fills it in."""
    rows: DeckRows | None = later_key()
    """The train rows of one epoch, which the launch fills in. With none, pages are drawn with
    replacement and not dealt."""


class BaseSpec(StrictModel):
    """The parameters that `lora` or `freeze` leave frozen."""

    dtype: BaseDtype = "float32"
    digest: Digest | None = None
    """SHA-256 of their file in the run's repo, which the launch fills in."""


class RosterSpec(StrictModel):
    seats: int = Field(64, ge=1, le=MAX_SEATS)
    newcomer_seats: int = Field(8, ge=0, le=MAX_SEATS)
    """Seats kept for miners with no history, when more join than fit."""


class PublishSpec(StrictModel):
    checkpoint_every: int = Field(1, ge=1, le=64)
    """The fewest rounds between two uploads of the weights."""
    keep_rounds: int = Field(16, ge=1, le=256)
    """Rounds whose seals and results peers keep, for those who catch up."""
    eval_pages: int = Field(16, ge=0, le=4096)
    """Held-out pages on which validators measure each round's model."""
    max_commits: int = Field(100, ge=2, le=2000)
    """A repo's history is squashed when it grows longer."""
    gb_per_day: float | None = Field(None, gt=0)
    """The most that coordinators upload. `hub_plan` works out what the Hub gets for that."""
    gb_stored: float | None = Field(None, gt=0)
    """The most that the run's repo holds, with its history and without the corpus."""

    @model_validator(mode="after")
    def _replay_reaches_checkpoint(self) -> Self:
        if self.keep_rounds < self.checkpoint_every:
            raise ValueError("keep_rounds must be at least checkpoint_every; raise it")
        return self


class RunSpec(StrictModel):
    """The fields that default to nothing are filled in when the run is launched."""

    version: Literal[3] = LATEST_VERSION
    name: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,39}$")
    network: str | None = None
    netuid: int | None = Field(None, ge=0, le=65535)
    repo: RepoId | None = None
    owner: Ss58 | None = None
    upgraded_from: Digest | None = later_key()
    """The id of the run of an earlier release that this one goes on from."""
    coordinators: tuple[Ss58, ...] = Field((), max_length=MAX_COORDINATORS)
    quorum: int | None = Field(None, ge=1, le=MAX_QUORUM)
    """Raises `votes_needed` to this, as far as there are coordinators."""
    validator_stake: float = Field(1000.0, ge=0)
    """A permit holder with more stake than this is a validator too."""
    seed: int = Field(0, ge=0, lt=2**63)
    start_block: int | None = Field(None, ge=0)
    blocks_per_round: int = Field(500, ge=4)
    rounds: int | None = Field(None, ge=1)
    """How many rounds are sealed before the run ends; with none, it does not."""
    epochs: Annotated[float, Field(gt=0, le=1000)] | None = later_key()
    """The run ends when its data has been read this often, however many miners come and however
    fast they are. `rounds` are then only planned, and the schedule stretches to the real ones."""
    max_steps_per_round: Annotated[int, Field(ge=1)] | None = later_key()
    """A miner rests once it has taken this many inner steps. With none, it trains by the clock."""

    model: dict[str, Any]
    """A transformers config."""
    start_from: str | None = None
    """A Hub model or a local checkpoint whose weights are round 0; by default, fresh ones."""
    lora: LoraConfig | None = None
    freeze: tuple[str, ...] = Field((), max_length=MAX_PATTERNS)
    """Patterns of the names of parameters that do not train."""
    base: BaseSpec = BaseSpec()
    sharding: bool = False
    """The model is meant for several GPUs, so a miner that leaves some idle is warned."""
    data: DataSpec = DataSpec()
    inner: InnerConfig = InnerConfig()
    schedule: RateSchedule = RateSchedule()
    update: UpdateConfig = UpdateConfig()
    deadlines: Deadlines = Deadlines()
    roster: RosterSpec = RosterSpec()
    publish: PublishSpec = PublishSpec()
    incentives: IncentiveSpec = IncentiveSpec()

    @property
    def trainable(self) -> Trainable:
        return Trainable(self.lora, self.freeze, self.base.dtype)

    @property
    def period(self) -> int:
        """How many rounds count as one wherever pay is remembered and miners are barred.

        The chain pays by the weights that stand at the end of a tempo, so a memory or a bar that
        was shorter than one could pass unseen.
        """
        return math.ceil(PERIOD_BLOCKS / self.blocks_per_round)

    @property
    def is_replayed(self) -> bool:
        """Only the linear step can be repeated. Under any other, members are trusted."""
        return self.incentives.audits > 0 and self.inner.optimizer == "kron"

    @property
    def trusts_claims(self) -> bool:
        return not self.is_replayed

    @property
    def is_private(self) -> bool:
        """Whether a host stands in for the chain and the Hub, so that nobody is paid."""
        return self.network == PRIVATE_NETWORK

    @property
    def has_custom_model(self) -> bool:
        """One that its miners bring, and that validators cannot run."""
        return self.model.get("model_type") == "custom"

    @property
    def votes_needed(self) -> int:
        """How many coordinators must stand behind a seal, with the one that signed it."""
        count = len(self.coordinators)
        majority = count // 2 + 1 if count >= 3 else 1
        return max(majority, min(self.quorum or 1, count))

    @model_validator(mode="after")
    def _adapters_have_a_model(self) -> Self:
        if self.lora and not self.start_from:
            raise ValueError("lora adapts a trained model; set start_from, or add --pretrained")
        return self

    @model_validator(mode="after")
    def _epochs_can_be_counted(self) -> Self:
        if self.epochs and (self.is_replayed or self.has_custom_model or not self.rounds):
            raise ValueError(
                "epochs counts the rows that trusted miners claim; set incentives.audits to 0, "
                "name the rounds that the schedule is written for, and use no custom model"
            )
        return self

    @model_validator(mode="after")
    def _custom_model_is_never_run(self) -> Self:
        passes = self.incentives.audits + self.incentives.check_rows + self.publish.eval_pages
        if self.has_custom_model and (passes or not self.start_from):
            raise ValueError(
                "validators cannot run or build a custom model; set start_from, "
                "and set incentives.audits, incentives.check_rows and publish.eval_pages to 0"
            )
        if self.has_custom_model and self.trainable.has_base:
            raise ValueError(
                "a custom model's own code freezes its parameters; drop lora and freeze"
            )
        if self.has_custom_model and self.max_steps_per_round:
            raise ValueError("a custom model's own loop takes its steps; drop max_steps_per_round")
        return self

    @model_validator(mode="after")
    def _slots_fit(self) -> Self:
        if len(set(self.coordinators)) != len(self.coordinators):
            raise ValueError("a hotkey stands twice in coordinators; name each once")
        if self.blocks_per_round <= (needed := self.deadlines.announce + self.deadlines.slot):
            raise ValueError(
                f"blocks_per_round is {self.blocks_per_round}, but announcing and a coordinator's "
                f"slot take {needed}; lengthen the round or shorten the deadlines"
            )
        return self
