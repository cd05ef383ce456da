"""The subnet owner's commitment."""

import struct
from typing import Self

from protocol.base.schema import Digest, Number, RepoId, StrictModel
from protocol.commitments.prefix import PREFIX_LENGTH, prefix

_PIN = struct.Struct("<II32s")


class Pin(StrictModel):
    """Names the subnet's run, and the run's current amendments, so that no Hub can hold one
    back."""

    repo: RepoId
    count: Number = 0
    from_round: Number = 0
    """When the last of the amendments takes effect."""
    digest: Digest = "0" * 64

    def encode(self, run: str) -> bytes:
        packed = _PIN.pack(self.count, self.from_round, bytes.fromhex(self.digest))
        return prefix(b"o", 1, run) + packed + self.repo.encode()

    @classmethod
    def parse(cls, data: bytes, run: str = "") -> Self | None:
        """With no `run`, any run's."""
        if not data.startswith(prefix(b"o", 1, run)):
            return None
        try:
            count, from_round, digest = _PIN.unpack_from(data, PREFIX_LENGTH)
            repo = data[PREFIX_LENGTH + _PIN.size :].decode()
            return cls(repo=repo, count=count, from_round=from_round, digest=digest.hex())
        except (struct.error, ValueError):
            return None
