"""An invitation is one word with the host's addresses, its certificate's fingerprint and a
secret."""

import hashlib
import re
from dataclasses import dataclass, field
from typing import Self

from base58 import b58decode_check, b58encode_check

from protocol.base.errors import OperatorError

SECRET_BYTES = 16
MAX_ADDRESSES = 4

_PREFIX = "swarm1_"
_FINGERPRINT_BYTES = 32
_MAX_CHARS = 2000
_ADDRESS = re.compile(r"([A-Za-z0-9._-]{1,253}|\[[0-9A-Fa-f:.]{2,45}\]):[0-9]{1,5}")
_WRAPPING = re.compile(r"[\s\u200b\ufeff\"'`<>\u2018\u2019\u201c\u201d]+")
"""What mail, chat programs and Docker's --env-file leave in and around a pasted word."""


@dataclass(frozen=True)
class Invitation:
    addresses: tuple[str, ...]
    """As HOST:PORT, in the order in which to try them."""
    fingerprint: str
    """The SHA-256 of the host's TLS certificate."""
    secret: str = field(repr=False)

    @property
    def id(self) -> str:
        return hash_secret(self.secret)[:16]

    def encode(self) -> str:
        data = bytes.fromhex(self.fingerprint + self.secret) + ",".join(self.addresses).encode()
        return _PREFIX + b58encode_check(data).decode()

    @classmethod
    def parse(cls, text: str) -> Self:
        """No error quotes the text, most of which may be a good secret."""
        word = _WRAPPING.sub("", text[:_MAX_CHARS]).removesuffix(".")
        if not re.match(r"swarm[0-9]+_", word):
            raise OperatorError(
                f"that is no invitation; give the line that `node invite` printed on the host, "
                f"which starts with {_PREFIX}"
            )
        if not word.startswith(_PREFIX):
            raise OperatorError("that invitation is from a newer swarm-node; upgrade")
        try:
            data = b58decode_check(word.removeprefix(_PREFIX))
            end = _FINGERPRINT_BYTES + SECRET_BYTES
            addresses = tuple(data[end:].decode().split(","))
            if len(addresses) > MAX_ADDRESSES or not all(map(is_address, addresses)):
                raise ValueError
        except ValueError:
            raise OperatorError(
                "the invitation is cut short or mistyped; copy the whole line again"
            ) from None
        return cls(addresses, data[:_FINGERPRINT_BYTES].hex(), data[_FINGERPRINT_BYTES:end].hex())


def address_of(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_address(text: str) -> bool:
    return _ADDRESS.fullmatch(text) is not None


def hash_secret(secret: str) -> str:
    """The host stores only hashes of invitations and tokens, so a stolen list admits nobody."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
