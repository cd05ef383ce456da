"""The bytes that cross the links in a sync: a member's part for its reducer, and the result.

Each is signed for one plan and one part, so it is evidence by itself, and counts nowhere else.
"""

import struct
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from protocol.base.errors import InvalidError
from protocol.base.signing import digest_of, signature_is_valid
from protocol.messages.envelope import Signer
from protocol.spec import MAX_SEATS

_VERSION = 1
_SIGNATURE = 64
_CONTRIBUTION = struct.Struct("<BIQ")
_RESULT = struct.Struct("<BI32sHIB")

CONTRIBUTION_HEADER = _SIGNATURE + _CONTRIBUTION.size
MAX_RESULT_HEADER = _SIGNATURE + _RESULT.size + MAX_SEATS // 8


class PartId(NamedTuple):
    run: str
    plan: str
    part: int


class Wait(NamedTuple):
    """Whom a reducer waited for last, and for how long after half of the members had come. It is
    shown to people, and nothing is decided by it."""

    place: int = 0
    milliseconds: int = 0


NO_WAIT = Wait()


@dataclass(frozen=True)
class Contribution:
    """With no steps it has no payload, and only says that the member need not be waited for."""

    blob: bytes
    steps: int
    """Since the member was last merged in this fragment."""
    at: int
    """The member's count of its steps when it was cut, by which its trace names it."""

    @property
    def payload(self) -> memoryview:
        return memoryview(self.blob)[CONTRIBUTION_HEADER:]


@dataclass(frozen=True)
class Result:
    """With no members it has no payload, and moves nothing."""

    blob: bytes
    steps: int
    """Those of a usual member."""
    inputs: str
    """The `inputs_digest` of what was merged."""
    members: frozenset[int]
    """Their places on the roster."""
    payload: memoryview
    wait: Wait

    @cached_property
    def digest(self) -> str:
        return digest_of(self.blob)


def inputs_digest(contributions: Iterable[Contribution]) -> str:
    """In roster order."""
    return digest_of("".join(digest_of(each.blob) for each in contributions).encode())


def sign_contribution(
    signer: Signer, where: PartId, steps: int, at: int, payload: bytes
) -> Contribution:
    body = _CONTRIBUTION.pack(_VERSION, steps, at) + payload
    return Contribution(signer.endorse(_statement("part", where, body)) + body, steps, at)


def open_contribution(blob: bytes, where: PartId, member: str) -> Contribution:
    _check_signature(blob, "part", where, member, _CONTRIBUTION)
    return read_contribution(blob)


def read_contribution(blob: bytes) -> Contribution:
    """One that has been opened before."""
    _, steps, at = _CONTRIBUTION.unpack_from(blob, _SIGNATURE)
    return Contribution(blob, steps, at)


def sign_result(
    signer: Signer,
    where: PartId,
    steps: int,
    inputs: str,
    members: Collection[int],
    payload: bytes,
    wait: Wait = NO_WAIT,
) -> Result:
    bits = sum(1 << place for place in members)
    places = bits.to_bytes((bits.bit_length() + 7) // 8, "little")
    header = _RESULT.pack(_VERSION, steps, bytes.fromhex(inputs), *wait, len(places))
    body = header + places + payload
    return read_result(signer.endorse(_statement("result", where, body)) + body)


def open_result(blob: bytes, where: PartId, reducer: str) -> Result:
    _check_signature(blob, "result", where, reducer, _RESULT)
    return read_result(blob)


def read_result(blob: bytes) -> Result:
    """Without its signature, for a result that a seal vouches for."""
    try:
        _, steps, inputs, *wait, length = _RESULT.unpack_from(blob, _SIGNATURE)
    except struct.error:
        raise InvalidError("wrong length: the result has no header") from None
    rest = memoryview(blob)[_SIGNATURE + _RESULT.size :]
    members = _places(int.from_bytes(rest[:length], "little"))
    if not bool(members) == bool(steps) == bool(rest[length:]):
        raise InvalidError("the result has members, steps or values without the others")
    return Result(blob, steps, inputs.hex(), members, rest[length:], Wait(*wait))


@lru_cache(64)
def _places(bits: int) -> frozenset[int]:
    """Most results name the same members. With a set for each, a peer's memory would grow with the
    square of the roster."""
    return frozenset(place for place in range(bits.bit_length()) if bits >> place & 1)


def _check_signature(
    blob: bytes, kind: str, where: PartId, hotkey: str, header: struct.Struct
) -> None:
    if len(blob) < _SIGNATURE + header.size or blob[_SIGNATURE] != _VERSION:
        raise InvalidError(f"the {kind} has no header of version {_VERSION}")
    statement = _statement(kind, where, memoryview(blob)[_SIGNATURE:])
    if not signature_is_valid(hotkey, statement, blob[:_SIGNATURE]):
        raise InvalidError(f"the {kind} is not signed for this sync")


def _statement(kind: str, where: PartId, body: bytes | memoryview) -> bytes:
    return f"swarm-node/{kind}\n{where.run} {where.plan} {where.part} {digest_of(body)}".encode()
