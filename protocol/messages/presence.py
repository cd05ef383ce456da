"""What a peer signs about itself: where it can be reached, and that it is alive."""

from typing import Annotated

from pydantic import Field, StringConstraints

from protocol.base.schema import Digest, Number, RepoId
from protocol.messages.envelope import Message
from protocol.messages.seal import Anchor

PeerId = Annotated[str, StringConstraints(pattern=r"^[1-9A-HJ-NP-Za-km-z]{1,64}$")]
Multiaddr = Annotated[
    str,
    StringConstraints(
        pattern=r"^/(ip4|ip6|dns|dns4|dns6)/[A-Za-z0-9.:-]+/tcp/[0-9]{1,5}$", max_length=128
    ),
]


class PeerRecord(Message):
    """Binds a libp2p peer to a hotkey. It is in the DHT, and opens every request."""

    KIND = "record"
    LIMIT = 1536

    block: Number
    peer_id: PeerId
    multiaddrs: tuple[Multiaddr, ...] = Field(max_length=4)
    repo: RepoId | None
    bandwidth: float = Field(ge=0, le=1e6)
    """Mbit/s offered for reducing; 0 asks for no part."""


class Pong(Message):
    KIND = "pong"
    LIMIT = 1024

    nonce: Digest
    head: Anchor | None
