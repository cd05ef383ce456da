"""What hotkeys write on the chain, and which seal that makes the head.

A hotkey has one commitment, and a write replaces it. `peers` holds a node's, `owner` the subnet
owner's, `votes` those that an anchor carries, and `head` reads them all together.
"""

from protocol.commitments.head import find_head
from protocol.commitments.owner import Pin
from protocol.commitments.peers import MAX_LENGTH, Commitment, allowance, shortest_round

__all__ = ["MAX_LENGTH", "Commitment", "Pin", "allowance", "find_head", "shortest_round"]
