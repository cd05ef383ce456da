"""What peers sign. docs/formats.md gives the bytes."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, ClassVar, Generic, Literal, Self, TypeVar

from pydantic import Field, StringConstraints, ValidationError, model_validator

from protocol.errors import InvalidError
from protocol.ports import Hotkey
from protocol.signing import digest_of, signature_is_valid
from protocol.spec import MAX_SEATS, Digest, RepoId, Section, Ss58

MAX_PARTS = 1024
MAX_BLOCK_LIST = 64
MAX_REASON = 300
MAX_UIDS = 4096

Number = Annotated[int, Field(ge=0, lt=2**32)]
Amount = Annotated[float, Field(ge=0)]
Reason = Annotated[str, StringConstraints(pattern=r"^[ -~]*$", max_length=MAX_REASON)]
PeerId = Annotated[str, StringConstraints(pattern=r"^[1-9A-HJ-NP-Za-km-z]{1,64}$")]
Multiaddr = Annotated[
    str,
    StringConstraints(
        pattern=r"^/(ip4|ip6|dns|dns4|dns6)/[A-Za-z0-9.:-]+/tcp/[0-9]{1,5}$", max_length=128
    ),
]


def as_reason(text: object) -> str:
    """Any text as one short line of printable ASCII, safe in a log, a table or a seal."""
    return "".join(char if " " <= char <= "~" else "?" for char in str(text)[:MAX_REASON])


def first_problem(error: ValidationError) -> str:
    problem = error.errors(include_url=False, include_input=False)[0]
    place = ".".join(str(key) for key in problem["loc"])
    return as_reason(f"{place}: {problem['msg']}" if place else problem["msg"])


class BlobRef(Section):
    digest: Digest
    length: int = Field(ge=0, le=2**31)

    @classmethod
    def of(cls, blob: bytes) -> Self:
        return cls(digest=digest_of(blob), length=len(blob))


class Anchor(Section):
    """Names one round's seal."""

    round: Number
    digest: Digest


class Message(Section):
    KIND: ClassVar[str]
    LIMIT: ClassVar[int]

    version: Literal[1] = 1
    run: Digest
    hotkey: Ss58


class PeerRecord(Message):
    """Binds a libp2p peer to a hotkey. It is in the DHT, and opens every request."""

    KIND = "record"
    LIMIT = 1536

    block: Number
    peer_id: PeerId
    multiaddrs: tuple[Multiaddr, ...] = Field(max_length=4)
    repo: RepoId | None
    bandwidth: float = Field(ge=0, le=1e6)
    """Mbit/s offered for reducing; 0 asks for no part."""


class Pong(Message):
    KIND = "pong"
    LIMIT = 1024

    nonce: Digest
    head: Anchor | None


class Manifest(Message):
    KIND = "manifest"
    LIMIT = 120_000

    round: Number
    base: Digest
    """The state digest that the training started from."""
    tokens: int = Field(ge=1, lt=2**53)
    inner_step: Number
    block_list: tuple[Number, ...] = Field(min_length=1, max_length=MAX_BLOCK_LIST)
    page_counts: tuple[Number, ...] = Field(min_length=1, max_length=MAX_BLOCK_LIST)
    parts: tuple[BlobRef, ...] = Field(max_length=MAX_PARTS)
    grad_norm: Amount | None = None
    """For the training log only; nothing is decided by it."""


class Member(Section):
    hotkey: Ss58
    manifest: BlobRef
    tokens: int = Field(ge=1, lt=2**53)
    weight: float = Field(gt=0)
    clip: float = Field(ge=0, le=1)


class Rejection(Section):
    hotkey: Ss58
    reason: Reason
    screened_out: bool = False
    """The contribution arrived and was refused, rather than late, missing or misdescribed."""


class Seal(Message):
    """One round's result. Round 0's is signed by the owner, and so signs the run spec too."""

    KIND = "seal"
    LIMIT = 2_000_000

    round: Number
    block: Number
    """The finalized block at signing."""
    previous: Anchor | None
    roster: tuple[Member, ...] = Field((), max_length=MAX_SEATS)
    rejections: tuple[Rejection, ...] = Field((), max_length=MAX_UIDS)
    unseated: tuple[Ss58, ...] = Field((), max_length=MAX_UIDS)
    caps: tuple[Amount, ...] = Field((), max_length=50_000)
    """For each tensor, the largest size that one contribution's value may have."""
    reducers: tuple[Number | None, ...] = Field((), max_length=MAX_PARTS)
    """For each part, its reducer's place on the roster; None leaves it to the coordinator."""
    reduced: tuple[BlobRef, ...] = Field((), max_length=MAX_PARTS)
    pieces: tuple[Digest, ...] = Field(min_length=1, max_length=MAX_PARTS)
    """For each part, the digest of its weights and outer momentum after this round."""

    @model_validator(mode="after")
    def _hangs_together(self) -> Self:
        if self.round == 0:
            return self
        if self.previous is None or self.previous.round >= self.round:
            raise ValueError("it does not follow an earlier round")
        if not self.roster or len(self.members) != len(self.roster):
            raise ValueError("its roster is empty or names a hotkey twice")
        if not len(self.reducers) == len(self.reduced) == len(self.pieces):
            raise ValueError("its lists of parts differ in length")
        if any(place is not None and place >= len(self.roster) for place in self.reducers):
            raise ValueError("it names a reducer that is not on the roster")
        return self

    @cached_property
    def members(self) -> frozenset[str]:
        return frozenset(member.hotkey for member in self.roster)

    @cached_property
    def state_digest(self) -> str:
        return digest_of(bytes.fromhex("".join(self.pieces)))

    def reducer_of(self, index: int) -> str:
        place = self.reducers[index]
        return self.hotkey if place is None else self.roster[place].hotkey

    def rejection_of(self, hotkey: str) -> Rejection | None:
        return next((each for each in self.rejections if each.hotkey == hotkey), None)


M = TypeVar("M", bound=Message)

# The envelope is JSON with a fixed layout, so the signed bytes are a slice of it: no reader ever
# has to serialise a message again, and a later release can check an earlier one's signature.
_ENVELOPE = re.compile(rb'\{"signature":"([0-9a-f]{128})","message":(.*)\}', re.DOTALL)


@dataclass(frozen=True)
class Signed(Generic[M]):
    message: M
    blob: bytes

    @cached_property
    def ref(self) -> BlobRef:
        return BlobRef.of(self.blob)


def anchor_of(seal: Signed[Seal]) -> Anchor:
    return Anchor(round=seal.message.round, digest=seal.ref.digest)


def sign(message: M, hotkey: Hotkey) -> Signed[M]:
    body = message.model_dump_json().encode()
    signature = hotkey.sign(_domain(type(message)) + body).hex().encode()
    return Signed(message, b'{"signature":"%s","message":%s}' % (signature, body))


def open_signed(kind: type[M], blob: bytes, run: str) -> Signed[M]:
    """The message in `blob`, if it is well formed, of this run, and signed by its own hotkey."""
    if len(blob) > kind.LIMIT:
        raise InvalidError(f"the {kind.KIND} has {len(blob)} bytes; the limit is {kind.LIMIT}")
    envelope = _ENVELOPE.fullmatch(blob)
    if envelope is None:
        raise InvalidError(f"the {kind.KIND} is not a signed message")
    signature, body = bytes.fromhex(envelope[1].decode()), envelope[2]
    try:
        message = kind.model_validate_json(body, strict=True)
    except ValidationError as error:
        raise InvalidError(f"the {kind.KIND} is malformed ({first_problem(error)})") from None
    if message.run != run:
        raise InvalidError(f"the {kind.KIND} belongs to another run")
    if not signature_is_valid(message.hotkey, _domain(kind) + body, signature):
        raise InvalidError(f"the {kind.KIND}'s signature is not its hotkey's")
    return Signed(message, blob)


def _domain(kind: type[Message]) -> bytes:
    return f"swarm-node/{kind.KIND}\n".encode()
