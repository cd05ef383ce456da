"""Leaving a result on the Hub before it is anchored, when too few peers have fetched it."""

import asyncio
import logging
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from protocol.base.errors import InvalidError, NotFoundError
from protocol.base.retry import retry
from protocol.base.schema import Number, StrictModel
from protocol.messages import Seal, Signed
from protocol.spec.hub_plan import PENDING_BURST, HubPlan
from protocol.state.archive import REDUCED, SEAL, Archive, pending_path
from validator.publishing.packing import Packer

log = logging.getLogger(__name__)

PACE = "pending/pace.json"


class _Pace(StrictModel):
    """Kept on the Hub, since all coordinators draw on the same allowance."""

    version: Literal[1] = 1
    paid_until: Number = 0
    """Each result moves this round on by `pending_every`."""


class PendingResults:
    def __init__(
        self, plan: HubPlan, archive: Archive, packer: Packer, folder: Path, block_seconds: float
    ) -> None:
        self._every = plan.pending_every
        self._archive = archive
        self._packer = packer
        self._file = folder / "pending" / REDUCED
        self._block_seconds = block_seconds

    async def leave(self, seal: Signed[Seal]) -> None:
        """Returns once the Hub holds it, and so never if the run has used up its allowance."""
        digests = (ref.digest for ref in seal.message.reduced)
        try:
            await asyncio.to_thread(self._packer.join, digests, self._file)
            await retry(
                "leave our result on the Hub", lambda: self._commit(seal), self._block_seconds, None
            )
        finally:
            self._file.unlink(missing_ok=True)

    async def _commit(self, seal: Signed[Seal]) -> None:
        number, me, archive = seal.message.round, seal.message.hotkey, self._archive
        paid_until = number
        with suppress(NotFoundError, InvalidError, ValidationError):
            pace = _Pace.model_validate_json(await archive.read(await archive.latest(), PACE, 4096))
            if number < pace.paid_until <= number + PENDING_BURST * self._every:  # it is unsigned
                paid_until = pace.paid_until
        if paid_until > number + (PENDING_BURST - 1) * self._every:
            log.warning(
                "round %d: the Hub has had its share of results; peers must hold it", number
            )
            await asyncio.Event().wait()
        files: dict[str, bytes | Path] = {
            pending_path(me, SEAL): seal.blob,
            pending_path(me, REDUCED): self._file,
            PACE: _Pace(paid_until=paid_until + self._every).model_dump_json().encode(),
        }
        await archive.hub.commit(
            archive.run.repo, files, f"Hold round {number} until it is anchored"
        )
