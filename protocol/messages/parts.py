"""A contribution's part: a header that says whose it is, then the codec's payload.

The header is inside the hashed bytes, so a part cannot be passed off under another name, and
whoever holds one can tell who may fetch it.
"""

import struct

from protocol.base.errors import InvalidError

_MAGIC = b"SWMPART1"
_HEADER = struct.Struct("<8s32sIH48s")
HEADER_LENGTH = _HEADER.size


def wrap_part(run: str, round: int, hotkey: str, index: int, payload: bytes) -> bytes:
    return _HEADER.pack(_MAGIC, bytes.fromhex(run), round, index, hotkey.encode()) + payload


def open_part(blob: bytes, run: str, round: int, hotkey: str, index: int) -> memoryview:
    if blob[:HEADER_LENGTH] != wrap_part(run, round, hotkey, index, b""):
        raise InvalidError(f"part {index} names another run, round, hotkey or index")
    return memoryview(blob)[HEADER_LENGTH:]


def round_of_part(blob: bytes) -> int | None:
    """The round that this blob is a contribution to, or None for any other kind of blob."""
    if len(blob) < HEADER_LENGTH or not blob.startswith(_MAGIC):
        return None
    return int(_HEADER.unpack_from(blob)[2])
