"""A node's commitment: its address and, if it coordinates, its anchors.

The chain gives a hotkey a quota of bytes for each tempo, and a coordinator writes once a round. So
the length of a commitment decides how short a round can be. The address is packed in binary,
and we leave out what the quota has no room for. The first address stays in every anchor, because a
new node has nothing else to dial.
"""

import ipaddress
import math
import struct
from functools import lru_cache
from typing import Self

from base58 import b58decode, b58encode

from protocol.base.interfaces import SubnetRules
from protocol.base.schema import RepoId, StrictModel
from protocol.commitments.prefix import PREFIX_LENGTH, prefix
from protocol.commitments.votes import NO_VOTES, VOTE_LENGTH, votes_length
from protocol.messages import Anchor, Multiaddr, PeerId
from protocol.run import Run
from protocol.spec import RunSpec

MAX_LENGTH = 384
SHORT_LENGTH = 180
"""Room for an Ed25519 peer id, an IPv6 address, and either both anchors or one
with a vote."""
SPARE_WRITES = 1
"""Writes in each tempo that the quota leaves free for a change of address."""

_VERSION = 2
_ANCHOR = struct.Struct("<I32s")
_PROTOCOLS = ("ip4", "ip6", "dns", "dns4", "dns6")


class Commitment(StrictModel):
    """A write replaces the last. So a coordinator's also repeats the head that it knew: an anchor
    that came too late, or a new address, then cannot erase the last anchor that counted."""

    peer_id: PeerId
    multiaddrs: tuple[Multiaddr, ...]
    repo: RepoId | None
    head: Anchor | None = None
    anchor: Anchor | None = None
    votes: bytes = NO_VOTES
    """The votes for `anchor`, or for `head` if there is no anchor."""

    def encode(self, run: Run, limit: int = MAX_LENGTH) -> bytes:
        """To fit `limit`, the second address goes first, then the repo, and the first address
        last. The peer's record in the DHT has them all."""
        start = prefix(b"p", _VERSION, run.id)
        for count, repo in ((2, self.repo), (1, self.repo), (1, None), (0, None)):
            data = start + self._as_fields(self.multiaddrs[:count], repo or "")
            if len(data) <= limit:
                break
        return data

    @classmethod
    def parse(cls, data: bytes, run: Run) -> Self | None:
        """None for anything but a commitment of this run."""
        if not data.startswith(prefix(b"p", _VERSION, run.id)):
            return None
        return cls._read(data[PREFIX_LENGTH:])

    @classmethod
    @lru_cache(2048)
    def _read(cls, data: bytes) -> Self | None:
        """Cached, because the same commitment is read at many blocks."""
        try:
            return cls._from_fields(data)
        except (struct.error, ValueError, IndexError):
            return None

    @classmethod
    def _from_fields(cls, data: bytes) -> Self:
        end = votes_length(data[0].bit_count())
        head, anchor, peer, repo, *addresses = _split_fields(data[end:])
        return cls(
            peer_id=b58encode(peer).decode(),
            multiaddrs=tuple(map(_unpack_multiaddr, addresses)),
            repo=repo.decode() or None,
            head=_from_field(head),
            anchor=_from_field(anchor),
            votes=data[:end],
        )

    def _as_fields(self, multiaddrs: tuple[str, ...], repo: str) -> bytes:
        fields = [*map(_as_field, (self.head, self.anchor)), b58decode(self.peer_id), repo.encode()]
        fields += map(_pack_multiaddr, multiaddrs)
        return self.votes + b"".join(bytes([len(field)]) + field for field in fields)


def allowance(spec: RunSpec, rules: SubnetRules) -> int:
    """How long a coordinator's commitments may be, so that it can anchor every round."""
    # Anchors come early or late in their rounds, so one more of them can fall into a tempo.
    writes = math.ceil(rules.tempo / spec.blocks_per_round) + 1 + SPARE_WRITES
    return max(_least_length(spec.votes_needed), min(rules.commitment_quota // writes, MAX_LENGTH))


def shortest_round(rules: SubnetRules, quorum: int = 1) -> int:
    """The fewest blocks to a round at which the quota lets one coordinator anchor every round."""
    rounds = rules.commitment_quota // _least_length(quorum) - 1 - SPARE_WRITES
    return math.ceil(rules.tempo / max(rounds, 1))


def _least_length(quorum: int) -> int:
    return SHORT_LENGTH + max(quorum - 2, 0) * VOTE_LENGTH


def _as_field(anchor: Anchor | None) -> bytes:
    return _ANCHOR.pack(anchor.round, bytes.fromhex(anchor.digest)) if anchor else b""


def _from_field(field: bytes) -> Anchor | None:
    if not field:
        return None
    round, digest = _ANCHOR.unpack(field)
    return Anchor(round=round, digest=digest.hex())


def _split_fields(data: bytes) -> list[bytes]:
    fields: list[bytes] = []
    while data:
        length = data[0]
        fields += struct.unpack_from(f"{length}s", data, 1)
        data = data[1 + length :]
    return fields


def _pack_multiaddr(multiaddr: str) -> bytes:
    _, protocol, host, _, port = multiaddr.split("/")
    packed = ipaddress.ip_address(host).packed if protocol.startswith("ip") else host.encode()
    return struct.pack("<BH", _PROTOCOLS.index(protocol), int(port)) + packed


def _unpack_multiaddr(data: bytes) -> str:
    index, port = struct.unpack_from("<BH", data)
    protocol, packed = _PROTOCOLS[index], data[3:]
    host = ipaddress.ip_address(packed) if protocol.startswith("ip") else packed.decode()
    return f"/{protocol}/{host}/tcp/{port}"
