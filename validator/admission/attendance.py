"""Whose manifests are worth waiting for.

A coordinator seals as soon as all of these have announced. Waiting for too many only costs time,
up to the close. Waiting for too few costs a miner one round's pay; in the next it is expected.
"""

from collections.abc import Container

from protocol.messages import Seal

PATIENCE_ROUNDS = 2
"""A peer that greets us but announces nothing holds up this many rounds, and then no more. Those
in which it is still catching up do not count."""


class Attendance:
    def __init__(self) -> None:
        self._heard_at: dict[str, int] = {}
        self._silent_rounds: dict[str, int] = {}
        self._is_behind: dict[str, bool] = {}

    def hear(self, hotkey: str, block: int, *, is_behind: bool = False) -> None:
        """A registered peer has greeted us, or announced a manifest."""
        self._heard_at[hotkey], self._is_behind[hotkey] = block, is_behind

    def expected(self, head: Seal, since: int) -> set[str]:
        """Those who joined the last sealed round, and those heard from since that block."""
        heard = {
            hotkey
            for hotkey, block in self._heard_at.items()
            if block >= since and self._silent_rounds.get(hotkey, 0) < PATIENCE_ROUNDS
        }
        return heard.union(head.members, head.unseated)

    def close(self, announced: Container[str], since: int) -> None:
        """At a round's close. A peer not heard from since that block is forgotten, and will be
        waited for again when it comes back."""
        self._heard_at = {key: block for key, block in self._heard_at.items() if block >= since}
        self._is_behind = {key: self._is_behind[key] for key in self._heard_at}
        self._silent_rounds = {
            hotkey: self._silent_rounds.get(hotkey, 0) + (not self._is_behind[hotkey])
            for hotkey in self._heard_at
            if hotkey not in announced
        }
