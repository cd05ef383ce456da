"""The subnet owner's commitment."""

import struct
from collections.abc import Mapping
from typing import Self

from protocol.base.interfaces import Written
from protocol.base.schema import Digest, Number, RepoId, StrictModel
from protocol.commitments.prefix import PREFIX_LENGTH, prefix
from protocol.run import Run

_PIN = struct.Struct("<II32s")


class Pin(StrictModel):
    """The owner's commitment: the run, and the digest of its amendments. With that digest on the
    chain, a Hub cannot hide an amendment."""

    repo: RepoId
    count: Number = 0
    from_round: Number = 0
    """The first round that the owner's latest change touches."""
    digest: Digest = "0" * 64

    def encode(self, run: str) -> bytes:
        packed = _PIN.pack(self.count, self.from_round, bytes.fromhex(self.digest))
        return prefix(b"o", 1, run) + packed + self.repo.encode()

    @classmethod
    def parse(cls, data: bytes, run: str = "") -> Self | None:
        """Accepts a pin for any run unless `run` is given."""
        if not data.startswith(prefix(b"o", 1, run)):
            return None
        try:
            count, from_round, digest = _PIN.unpack_from(data, PREFIX_LENGTH)
            repo = data[PREFIX_LENGTH + _PIN.size :].decode()
            return cls(repo=repo, count=count, from_round=from_round, digest=digest.hex())
        except (struct.error, ValueError):
            return None


def ownership_problem(run: Run, owner: str, written: Mapping[str, Written]) -> str | None:
    """Why the subnet's `owner` does not stand behind this run, if it does not."""
    if owner == run.owner or (owner in written and Pin.parse(written[owner].data, run.id)):
        return None
    return (
        f"{run.repo} is signed by {run.owner}, but subnet {run.netuid} belongs to {owner}; check "
        "--repo and --network. If the subnet has changed hands, its owner must run "
        "`node amend --take-over-from` with the last owner's hotkey"
    )
