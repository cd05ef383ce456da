"""What peers sign, and what makes it valid.

`envelope` signs and opens any message. A sync's are its `parts` and the coordinator's `records`. A
round's are a miner's manifest with its `trace`, the coordinator's `seal`, and each validator's
`report`. `presence` and `amendments` are signed outside of rounds.
"""

from protocol.messages.amendments import Amendment, Amendments, version_key
from protocol.messages.envelope import BlobRef, Signed, Signer, open_signed, sign
from protocol.messages.presence import Multiaddr, PeerId, PeerRecord, Pong
from protocol.messages.report import Account, Audit, Quality, Report, Status, Verdict
from protocol.messages.seal import (
    MAX_BLOCK_LIST,
    MAX_FREE,
    MAX_STRETCHES,
    MAX_UIDS,
    Anchor,
    Hand,
    Manifest,
    Member,
    Rejection,
    Rows,
    Seal,
    Table,
    anchor_of,
    mark_of,
)

__all__ = [
    "MAX_BLOCK_LIST",
    "MAX_FREE",
    "MAX_STRETCHES",
    "MAX_UIDS",
    "Account",
    "Amendment",
    "Amendments",
    "Anchor",
    "Audit",
    "BlobRef",
    "Hand",
    "Manifest",
    "Member",
    "Multiaddr",
    "PeerId",
    "PeerRecord",
    "Pong",
    "Quality",
    "Rejection",
    "Report",
    "Rows",
    "Seal",
    "Signed",
    "Signer",
    "Status",
    "Table",
    "Verdict",
    "anchor_of",
    "mark_of",
    "open_signed",
    "sign",
    "version_key",
]
