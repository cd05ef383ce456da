"""What hotkeys write on the chain, and which seal that makes the head."""

import struct
from collections.abc import Iterator, Mapping
from typing import Self

from protocol.base.interfaces import Written
from protocol.base.schema import Digest, Number, RepoId, StrictModel
from protocol.messages import Anchor, Multiaddr, PeerId, anchor_of
from protocol.run import Run

MAX_LENGTH = 384
_PEER, _OWNER = b"SNp\x01", b"SNo\x01"
_RUN_PREFIX = 8
_ANCHORS = struct.Struct("<I32sI32s")
_PIN = struct.Struct("<II32s")
_NO_ANCHOR = (0, bytes(32))


class Commitment(StrictModel):
    """A write replaces the last. So a coordinator's also repeats the head that it knew: an anchor
    that came too late, or a new address, then cannot erase the last anchor that counted."""

    peer_id: PeerId
    multiaddrs: tuple[Multiaddr, ...]
    repo: RepoId | None
    head: Anchor | None = None
    anchor: Anchor | None = None

    def encode(self, run: str) -> bytes:
        """Multiaddrs that do not fit are left to the DHT."""
        start = _prefix(_PEER, run) + _ANCHORS.pack(*_pack(self.head), *_pack(self.anchor))
        data = start + f"{self.peer_id} {self.repo or ''}".encode()
        for multiaddr in self.multiaddrs[:2]:
            if len(data) + 1 + len(multiaddr) <= MAX_LENGTH:
                data += f" {multiaddr}".encode()
        return data

    @classmethod
    def parse(cls, data: bytes, run: str) -> Self | None:
        """None for anything else: other runs and other programs write commitments too."""
        prefix = _prefix(_PEER, run)
        if not data.startswith(prefix):
            return None
        try:
            fields = _ANCHORS.unpack_from(data, len(prefix))
            peer_id, repo, *multiaddrs = data[len(prefix) + _ANCHORS.size :].decode().split(" ")
            return cls(
                peer_id=peer_id,
                multiaddrs=tuple(multiaddrs),
                repo=repo or None,
                head=_unpack(*fields[:2]),
                anchor=_unpack(*fields[2:]),
            )
        except (struct.error, ValueError):
            return None


class Pin(StrictModel):
    """The owner's commitment. It names the subnet's run, and the run's current amendments, so that
    no Hub can hold one back."""

    repo: RepoId
    count: Number = 0
    from_round: Number = 0
    """When the last of the amendments takes effect."""
    digest: Digest = "0" * 64

    def encode(self, run: str) -> bytes:
        packed = _PIN.pack(self.count, self.from_round, bytes.fromhex(self.digest))
        return _prefix(_OWNER, run) + packed + self.repo.encode()

    @classmethod
    def parse(cls, data: bytes, run: str = "") -> Self | None:
        """With no `run`, any run's."""
        start = len(_OWNER) + _RUN_PREFIX
        if not data.startswith(_prefix(_OWNER, run)):
            return None
        try:
            count, from_round, digest = _PIN.unpack_from(data, start)
            repo = data[start + _PIN.size :].decode()
            return cls(repo=repo, count=count, from_round=from_round, digest=digest.hex())
        except (struct.error, ValueError):
            return None


def find_head(run: Run, written: Mapping[str, Written]) -> Anchor:
    """The valid anchor with the highest round; within a round, the one in the earliest slot."""
    best = (0, 0, anchor_of(run.genesis))
    for hotkey in run.all_coordinators:
        if hotkey in written:
            for rank, anchor in _valid_anchors(run, hotkey, written[hotkey]):
                best = max(best, (anchor.round, -rank, anchor), key=lambda entry: entry[:2])
    return best[2]


def _valid_anchors(run: Run, hotkey: str, written: Written) -> Iterator[tuple[int, Anchor]]:
    commitment = Commitment.parse(written.data, run.id)
    if commitment is None:
        return
    for anchor, is_repeated in ((commitment.head, True), (commitment.anchor, False)):
        if anchor is None or run.is_over(anchor.round):
            continue
        round = run.round(anchor.round)
        slot = round.slot_of(hotkey)
        if slot is None:
            continue
        if round.start < written.block if is_repeated else slot.start < written.block <= slot.end:
            yield round.slots.index(slot), anchor


def _prefix(magic: bytes, run: str) -> bytes:
    return magic + bytes.fromhex(run)[:_RUN_PREFIX]


def _pack(anchor: Anchor | None) -> tuple[int, bytes]:
    return (anchor.round, bytes.fromhex(anchor.digest)) if anchor and anchor.round else _NO_ANCHOR


def _unpack(round: int, digest: bytes) -> Anchor | None:
    return Anchor(round=round, digest=digest.hex()) if round else None
