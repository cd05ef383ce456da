"""What the loops need from the outside world: a hotkey, a chain, a Hub and a transport.

Every call is one bounded attempt. It returns, or raises `UnavailableError` or a subclass; it never
hangs and never retries. Retrying is the caller's decision, because only the caller knows the
deadline.
"""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Protocol


class Hotkey(Protocol):
    @property
    def ss58_address(self) -> str: ...

    def sign(self, message: bytes) -> bytes: ...


@dataclass(frozen=True)
class Neuron:
    uid: int
    hotkey: str
    registered_at: int
    stake: float
    permit: bool
    last_update: int = 0
    """The block of its last weights or, with none, of its registration."""
    owns_subnet: bool = False


@dataclass(frozen=True)
class Written:
    """A hotkey's chain commitment, and the block that included it."""

    block: int
    data: bytes


@dataclass(frozen=True)
class SubnetRules:
    owner: str
    """The subnet owner's hotkey."""
    block_seconds: float
    tempo: int
    commitment_quota: int
    """Bytes that one hotkey may commit in one tempo; a write counts as at least 100."""
    weights_rate_limit: int
    immunity_period: int
    commit_reveal: bool
    reveal_period: int = 1
    """The tempos for which weights stay hidden under commit-reveal."""
    activity_cutoff: int = 5000
    """A validator that sets no weights for this many blocks is left out of the consensus."""
    min_allowed_weights: int = 1
    null_consensus: bool = False
    """Only the UID with the most stake has a permit, and its weights alone count."""


class BlockSource(Protocol):
    """The clock that all peers share, and randomness that none of them controls."""

    async def finalized_block(self) -> int: ...

    async def next_block(self) -> int:
        """Waits for the finalized block to move, and returns it. If it does not move for a few
        blocks' time, returns the same one again. It serves one caller, the clock."""

    async def block_hash(self, block: int) -> str: ...


class Membership(Protocol):
    """Who takes part, and under which rules."""

    async def rules(self) -> SubnetRules: ...

    async def neurons(self, block: int) -> Sequence[Neuron]: ...


class CommitmentLog(Protocol):
    """One short value for each hotkey, written in an order on which all peers agree."""

    async def commitments(self, block: int, hotkeys: Collection[str]) -> Mapping[str, Written]:
        """The readable commitments of these hotkeys, exactly as they stood at `block`."""

    async def commit(self, data: bytes) -> None:
        """Replace our commitment with at most 384 bytes. Returns once a block includes it.

        After any error but `NotSentError`, a block may include it all the same.
        """


class Payments(Protocol):
    async def set_weights(self, weights: Mapping[int, float]) -> None: ...


class Chain(BlockSource, Membership, CommitmentLog, Payments, Protocol):
    """All four interfaces in one, as a Bittensor subnet provides them. Only code that builds a node
    should ask for this."""


class Hub(Protocol):
    """Model repos. Reads name a commit, so that files of different commits never mix."""

    async def whoami(self) -> str: ...

    async def create(self, repo: str) -> None:
        """Create the repo, unless it exists."""

    async def resolve(self, repo: str, revision: str = "main") -> str:
        """The commit that a branch or tag names."""

    async def files(self, repo: str, commit: str) -> Mapping[str, int]:
        """The size of each file at the repo's top, by name."""

    async def read(self, repo: str, commit: str, path: str, limit: int) -> bytes:
        """A small file. One over `limit` bytes raises `InvalidError` before it is read."""

    async def read_range(self, repo: str, commit: str, path: str, span: range) -> bytes:
        """Just these bytes of a file."""

    async def download(self, repo: str, commit: str, path: str, to: Path, limit: int) -> None:
        """Like `read`, to a file that appears whole or not at all. A second try resumes."""

    async def upload(self, repo: str, files: Mapping[str, Path]) -> None:
        """Send large files ahead, so that the commit that names them is quick."""

    async def commit(
        self,
        repo: str,
        files: Mapping[str, bytes | Path],
        message: str,
        *,
        delete: Collection[str] = (),
        parent: str | None = None,
    ) -> str: ...

    async def tag(self, repo: str, commit: str, name: str) -> None:
        """Point the tag at the commit, moving it if it exists."""

    async def prune(self, repo: str, max_commits: int | None, writes: int) -> int:
        """Squash a longer history into its last commit, and delete tags that keep squashed history
        alive, oldest first. Makes at most so many `writes`, and returns how many."""


@dataclass(frozen=True)
class Address:
    """A libp2p peer. With no multiaddrs it is reachable only over connections that it opened."""

    peer_id: str
    multiaddrs: tuple[str, ...] = ()


class Reach(StrEnum):
    """What answers at an endpoint where a certain peer is expected."""

    SAME_PEER = "same peer"
    OTHER = "other"
    NOTHING = "nothing"


Handler = Callable[[str, bytes], Awaitable[bytes]]
"""Answers (the caller's peer id, its request)."""

Gate = Callable[[str], int]
"""How many bytes of request this peer id may send now; 0 refuses it before anything is read."""


class Transport(Protocol):
    """Requests between peers, and a DHT in which a hotkey alone can write its own entries."""

    @property
    def address(self) -> Address: ...

    async def serve(self, gate: Gate, handler: Handler) -> None: ...

    async def meet(self, peers: Sequence[Address]) -> None:
        """Join the DHT through whichever of these peers answer. May be called at any time."""

    async def call(self, peer: Address, request: bytes, limit: int) -> bytes:
        """The peer's reply. One over `limit` bytes raises `InvalidError` before it is read.

        A reply that is cut short, or that stops making progress, raises `UnavailableError`.
        """

    async def publish(self, topic: str, value: bytes, seconds: float) -> None:
        """Store our hotkey's entry under a topic, for about that long."""

    async def lookup(self, topic: str, hotkeys: Collection[str]) -> Mapping[str, bytes]:
        """The entries that these hotkeys have published under a topic."""

    async def origin(self, peer_id: str) -> str:
        """The IP address from which that peer is connected to us."""

    async def check_port(self, peer_id: str, ip: str, port: int) -> Reach:
        """Try that endpoint on a new connection, whatever other connections we have."""
