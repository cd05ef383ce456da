"""How every message is signed and opened. docs/formats.md gives the bytes."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Generic, Self, TypeVar

from pydantic import Field, ValidationError

from protocol.base.errors import InvalidError
from protocol.base.interfaces import Hotkey
from protocol.base.schema import Digest, Ss58, StrictModel, first_problem
from protocol.base.signing import digest_of, signature_is_valid


class BlobRef(StrictModel):
    digest: Digest
    length: int = Field(ge=0, le=2**31)

    @classmethod
    def of(cls, blob: bytes) -> Self:
        return cls(digest=digest_of(blob), length=len(blob))


class Message(StrictModel):
    KIND: ClassVar[str]
    LIMIT: ClassVar[int]

    version: int = Field(1, ge=1, le=1)
    run: Digest
    hotkey: Ss58

    def body(self) -> bytes:
        """The bytes that are signed."""
        return self.model_dump_json().encode()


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


def sign(message: M, hotkey: Hotkey) -> Signed[M]:
    body = message.body()
    signature = hotkey.sign(_domain(type(message)) + body).hex().encode()
    return Signed(message, b'{"signature":"%s","message":%s}' % (signature, body))


class Signer:
    """Our hotkey, as it acts in one run."""

    def __init__(self, hotkey: Hotkey, run: str) -> None:
        self.address = hotkey.ss58_address
        self._hotkey = hotkey
        self._run = run

    def sign(self, message: M) -> Signed[M]:
        return sign(message, self._hotkey)

    def endorse(self, statement: bytes) -> bytes:
        """A bare signature, for where a message would be too long."""
        return self._hotkey.sign(statement)

    def secret(self, label: str) -> str:
        """A digest that nobody without our hotkey can foresee."""
        return digest_of(self._hotkey.sign(f"swarm-node/secret\n{self._run}{label}".encode()))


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
