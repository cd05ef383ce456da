"""What peers sign, and what makes it valid.

`envelope` signs and opens any message. A round's messages are a miner's manifest and the
coordinator's seal (`seal`), and each validator's `report`. `parts` frames the bytes that a manifest
names, and `reduction` recomputes a seal's sums from them. `presence` and `amendments` are signed
outside of rounds.
"""

from protocol.messages.amendments import Amendment, Amendments, version_key
from protocol.messages.envelope import BlobRef, Signed, Signer, open_signed, sign
from protocol.messages.presence import Multiaddr, PeerId, PeerRecord, Pong
from protocol.messages.report import (
    Audit,
    Checks,
    ClaimedRow,
    Quality,
    ReceiptCheck,
    Report,
    Status,
    Verdict,
)
from protocol.messages.seal import (
    MAX_BLOCK_LIST,
    MAX_UIDS,
    Anchor,
    Manifest,
    Member,
    Rejection,
    Seal,
    anchor_of,
)

__all__ = [
    "MAX_BLOCK_LIST",
    "MAX_UIDS",
    "Amendment",
    "Amendments",
    "Anchor",
    "Audit",
    "BlobRef",
    "Checks",
    "ClaimedRow",
    "Manifest",
    "Member",
    "Multiaddr",
    "PeerId",
    "PeerRecord",
    "Pong",
    "Quality",
    "ReceiptCheck",
    "Rejection",
    "Report",
    "Seal",
    "Signed",
    "Signer",
    "Status",
    "Verdict",
    "anchor_of",
    "open_signed",
    "sign",
    "version_key",
]
