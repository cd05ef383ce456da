"""The syncs for which we have signed a result. A second one, after a restart, would be evidence
against us, so they are noted on disk first."""

from contextlib import suppress
from pathlib import Path
from typing import Literal

from protocol.base import stored
from protocol.base.schema import Digest, StrictModel
from protocol.messages.records import OPEN_SYNCS

_KEPT = 4 * OPEN_SYNCS
"""Only open syncs are reduced, but several branches of records may each have their own."""


class _Plans(StrictModel):
    version: Literal[1] = 1
    plans: tuple[Digest, ...] = ()


class ReducedPlans:
    def __init__(self, path: Path) -> None:
        found = stored.load(_Plans, path)
        self._path, self._has_notes = path, found is not None
        self._plans = (found or _Plans()).plans
        self.has_run_before = False
        """Then notes that are missing may have been lost, with a disk or to its faults."""

    def note(self, plan: str, *, is_inherited: bool) -> bool:
        """False if it was noted before, or may have been: an inherited one is older than we are."""
        if plan in self._plans or (is_inherited and self.has_run_before and not self._has_notes):
            return False
        self._plans = (*self._plans, plan)[-_KEPT:]
        with suppress(OSError):  # a full disk is reported where it matters
            stored.save(_Plans(plans=self._plans), self._path, durable=False)
        return True
