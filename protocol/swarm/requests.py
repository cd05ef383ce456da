"""The requests between peers. Each is small; whoever needs something large pulls it.

A peer's first request shows its signed record, which names its libp2p peer id. libp2p proves who is
calling, so later ones need none, and a request that anyone else replays is worthless.
"""

import asyncio
import struct
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

from protocol.base.errors import InvalidError, NotFoundError, RefusedError
from protocol.base.schema import MAX_REASON, as_reason
from protocol.base.tasks import Signal
from protocol.messages import PeerRecord

_VERSION = 2
_HEADER = struct.Struct("<BB?I32s48s")
REQUEST_LIMIT = _HEADER.size + PeerRecord.LIMIT
LONG_POLL_SECONDS = 20.0
"""Within the transport's patience with a silent stream."""
MAX_RECORDS = 64
"""In one reply."""


class Kind(IntEnum):
    HELLO = 0
    """Opens a connection, so that a peer with no inbound port can be called back. `round` is the
    caller's head."""
    PROBE = 1
    """The digest is a nonce; the reply is a signed pong."""
    ANNOUNCE = 2
    """To a validator: the digest names our manifest."""
    OFFER = 3
    """From a coordinator: the digest names a seal; the reply is 1 once we hold its result."""
    BLOB = 4
    DIAL_BACK = 5
    """To a validator, from anyone, and so with no record: `round` holds a port to try, or 0."""
    CONTRIBUTION = 6
    """To a member. Here and in the next two, the digest names a plan, and `round` is a part."""
    RESULT = 7
    """To that part's reducer."""
    INPUTS = 8
    """From a validator to the reducer; the reply is the contributions that it merged, joined."""
    RECORD = 9
    """To a coordinator: the digest and `round` name our tip, and `wait` says that we have work. The
    reply is its last record, once that is another and if it is sequencing."""
    TIP = 10
    """The reply is the callee's last record. With `wait`, a coordinator is asked to hand over."""
    VOTE = 11
    """Between coordinators: the digest names an offered seal; the reply is a vote."""
    COMPLAINT = 12
    """To a validator, of a plan's part: its reducer kept the result from us or, with `wait`, gave
    us another than the record names. We show that one to whoever asks us for the `RESULT`."""
    RECORDS = 13
    """The reply is the last `round` records up to the digest's, with a zero byte between two."""
    ACCUSE = 14
    """Between validators: the digest names an accusation, which the caller serves as a blob."""


class Request(NamedTuple):
    kind: Kind
    digest: str = "0" * 64
    round: int = 0
    wait: bool = False
    """The blob may not be there yet; wait a little for it."""
    callee: str = ""
    """The hotkey meant, so that nobody can send us to another peer by claiming its address."""

    def encode(self, record: bytes) -> bytes:
        digest = bytes.fromhex(self.digest)
        return (
            _HEADER.pack(_VERSION, self.kind, self.wait, self.round, digest, self.callee.encode())
            + record
        )


async def long_poll(changed: Signal, condition: Callable[[], object]) -> None:
    """Hold an answer until it is ready. If that takes long, the caller is told to ask again."""
    try:
        async with asyncio.timeout(LONG_POLL_SECONDS):
            await changed.wait_for(condition)
    except TimeoutError:
        raise NotFoundError("not yet") from None


def parse_request(data: bytes) -> tuple[Request, bytes]:
    """The request, and the caller's record."""
    try:
        version, kind, wait, round, digest, callee = _HEADER.unpack_from(data)
        request = Request(Kind(kind), digest.hex(), round, wait, callee.rstrip(b"\0").decode())
    except (struct.error, ValueError):
        raise InvalidError("the request is malformed") from None
    if version != _VERSION:
        raise InvalidError(f"the request has version {version}, and we speak {_VERSION}")
    return request, data[_HEADER.size :]


_OK, _NOT_FOUND, _REFUSED = b"\0", b"\1", b"\2"
WHO_ARE_YOU = b"\3"
"""The whole reply to a request that needs the caller's record."""


def accept(payload: bytes) -> bytes:
    return _OK + payload


def decline(error: Exception) -> bytes:
    return (_NOT_FOUND if isinstance(error, NotFoundError) else _REFUSED) + as_reason(
        error
    ).encode()


def reply_limit(payload_limit: int) -> int:
    return 1 + max(payload_limit, MAX_REASON)


def open_reply(reply: bytes) -> bytes:
    status, payload = reply[:1], reply[1:]
    if status == _OK:
        return payload
    text = as_reason(payload[:MAX_REASON].decode("latin-1"))
    if status == _NOT_FOUND:
        raise NotFoundError(text)
    if status == WHO_ARE_YOU:
        raise RefusedError("refused: the caller has shown no record")
    if status == _REFUSED:
        raise RefusedError(f"refused: {text}")
    raise InvalidError("the reply is malformed")
