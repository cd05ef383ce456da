"""What a host and its members say to each other: JSON over HTTPS, and files as they are.

Every request but `JOIN` carries its member's token. docs/private-runs.md lists the limits.
"""

from dataclasses import dataclass
from typing import Annotated, Generic, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, TypeAdapter

from node.system.settings import RoleName
from protocol.base.interfaces import Neuron, SubnetRules, Written
from protocol.base.schema import Amount, Digest, Number, Reason, RepoId, Ss58

PREFIX = "/v1/"
FILE = f"{PREFIX}file"
"""GET reads a `FileAt`, with ranges. PUT sends the content of an `Upload`, ahead of its commit."""
MARK = "Swarm-Mark"
"""The header in which answers carry the host's mark, and requests the last that was received."""
MAX_JOIN_BYTES = 1024
MAX_MESSAGE_BYTES = 8 << 20
PEER_IDS_A_MEMBER = 4

NO_MEMBER, REFUSED, NOT_FOUND, CONFLICT, OVER_QUOTA, UNAVAILABLE = 401, 403, 404, 409, 507, 503

_CONFIG = ConfigDict(ser_json_bytes="hex", val_json_bytes="hex", allow_inf_nan=False)
_Name = Annotated[str, StringConstraints(max_length=512)]
_PeerId = Annotated[str, StringConstraints(pattern=r"^[0-9A-Za-z]{1,64}$")]


class Message(BaseModel):
    """Unknown keys are ignored, so that a later release can add some."""

    model_config = _CONFIG


class Join(Message):
    secret: _Name
    hotkey: Ss58
    token: Digest
    """Chosen by the guest, which can so repeat a request whose answer was lost."""
    signature: bytes


def join_statement(fingerprint: str, token: str) -> bytes:
    return f"swarm-node joins {fingerprint} with {token}".encode()


class Welcome(Message):
    name: Reason
    role: RoleName
    repo: RepoId


class Poll(Message):
    after: int
    """The answer waits a moment for a later block than this."""
    peer_ids: list[_PeerId] = Field(max_length=PEER_IDS_A_MEMBER)
    """Ours. Other members talk only to those that a member has named."""


class Head(Message):
    block: Number
    peer_ids: frozenset[_PeerId]


class AtBlock(Message):
    block: Number
    hotkeys: list[Ss58] = Field([], max_length=1024)


class Commitment(Message):
    data: bytes = Field(max_length=384)


class Weights(Message):
    weights: dict[Number, Amount] = Field(max_length=256)


class InRepo(Message):
    repo: str
    revision: str = "main"


class FileAt(InRepo):
    path: str


class Offer(InRepo):
    digests: list[Digest]


class Upload(InRepo):
    sha256: Digest
    size: int = Field(ge=0)


class Change(InRepo):
    files: dict[_Name, Digest]
    delete: list[_Name]
    message: _Name
    parent: _Name | None


class Tag(InRepo):
    name: _Name


class Prune(InRepo):
    max_commits: Number


Q = TypeVar("Q", bound=Message)
A = TypeVar("A")


@dataclass(frozen=True)
class Call(Generic[Q, A]):
    name: str
    question: type[Q]
    answer: TypeAdapter[A]

    @property
    def path(self) -> str:
        return PREFIX + self.name


_NOTHING: TypeAdapter[None] = TypeAdapter(None)

JOIN = Call("join", Join, _NOTHING)
WELCOME = Call("welcome", Message, TypeAdapter(Welcome))

RULES = Call("rules", Message, TypeAdapter(SubnetRules))
HEAD = Call("head", Poll, TypeAdapter(Head))
BLOCK_HASH = Call("block-hash", AtBlock, TypeAdapter(str))
NEURONS = Call("neurons", AtBlock, TypeAdapter(list[Neuron]))
COMMITMENTS = Call("commitments", AtBlock, TypeAdapter(dict[str, Written], config=_CONFIG))
COMMIT = Call("commit", Commitment, _NOTHING)
SET_WEIGHTS = Call("set-weights", Weights, _NOTHING)

CREATE = Call("create", InRepo, _NOTHING)
RESOLVE = Call("resolve", InRepo, TypeAdapter(str))
FILES = Call("files", InRepo, TypeAdapter(dict[str, int]))
LACKING = Call("lacking", Offer, TypeAdapter(list[str]))
CHANGE = Call("change", Change, TypeAdapter(str))
TAG = Call("tag", Tag, _NOTHING)
PRUNE = Call("prune", Prune, _NOTHING)
