"""A miner's claims and trace on disk, so that a restart does not cost what was already merged.

Work is paid by the next manifest, which may be a round away. The file is written when a send was
merged, before a manifest goes out, and at a stop. A kill thus costs only the last sends.
"""

import asyncio
import logging
import math
from pathlib import Path
from typing import Literal

from node.miner.inner_loop import InnerLoop
from protocol.base import stored
from protocol.base.errors import disk_trouble
from protocol.base.schema import Digest, Number, Ss58, StrictModel
from protocol.messages import trace
from protocol.run import Run

log = logging.getLogger(__name__)

FILE = "diary.json"
_SECONDS_APART = 2.0
"""A long trace takes some milliseconds to write."""


class _Saved(StrictModel):
    version: Literal[1] = 1
    whose: tuple[Digest, Number, Ss58]
    """The run, how often it was rolled back, and the hotkey."""
    claims: dict[int, int]
    digests: dict[int, str]
    dealt: dict[int, tuple[tuple[int, int], ...]]
    events: tuple[trace.Event, ...]


class Diary:
    """It gives `work` what the last process left, so make it before the first step."""

    def __init__(self, folder: Path, run: Run, me: str, work: InnerLoop) -> None:
        self._path, self._run, self._me, self._work = folder / FILE, run, me, work
        self._now, self._saved_at = asyncio.get_running_loop().time, -math.inf
        saved = stored.load(_Saved, self._path)
        if saved and saved.whose == (run.id, run.era, me) and saved.events:
            last = saved.events[-1]
            work.steps = last.at + (last.count if isinstance(last, trace.Steps) else 0)
            work.claims, work.digests = dict(saved.claims), dict(saved.digests)
            work.dealt = dict(saved.dealt)
            work.events.extend([*saved.events, trace.Restart(at=work.steps)])

    def save(self, is_urgent: bool) -> None:
        work = self._work
        with work.lock:
            if not is_urgent and self._now() < self._saved_at + _SECONDS_APART:
                return
            self._saved_at = self._now()
            saved = _Saved.model_construct(
                whose=(self._run.id, self._run.era, self._me),
                claims=work.claims,
                digests=work.digests,
                dealt=work.dealt,
                events=tuple(work.events),
            )
            try:
                stored.save(saved, self._path, durable=False)
            except OSError as error:  # a full disk is reported where it matters
                log.debug("a restart would lose our claims: %s", disk_trouble(error))
