"""What a validator keeps across restarts: its history, and its reports until they are published."""

import logging
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from protocol.base import stored
from protocol.base.errors import InvalidError, disk_trouble
from protocol.base.files import write_atomically
from protocol.base.interfaces import Neuron
from protocol.base.schema import Amount, Digest, Number, StrictModel
from protocol.messages import MAX_UIDS, Audit, Quality, Report, Seal, Signed, Verdict, open_signed
from protocol.run import Run
from protocol.spec.hub_plan import HOUR_BLOCKS, rounds_in
from validator.history import History

log = logging.getLogger(__name__)

LEAST_KEPT = 32
KEPT_BLOCKS = 12 * HOUR_BLOCKS
"""The longest outage of the Hub after which it still gets every seal and verdict."""


class Judged(StrictModel):
    """A round's verdicts, saved before the audits and measurements that complete its report."""

    version: Literal[1] = 1
    round: Number
    seal: Digest
    verdicts: tuple[Verdict, ...]
    grad_norm: Amount | None


class _FirstQuality(StrictModel):
    version: Literal[1] = 1
    held_out: Quality


class Records:
    def __init__(self, folder: Path, run: Run) -> None:
        self._kept = max(rounds_in(run.spec, KEPT_BLOCKS), LEAST_KEPT)
        self.seals: dict[int, bytes] = {}
        """By round. Peers keep theirs for `keep_rounds`, which may be an hour."""
        self.turns: dict[int, int] = {}
        """Those seals' turns."""
        self._history_path = folder / "history.json"
        self._judged_path = folder / "judged.json"
        self._first_path = folder / "round-0.json"
        first = stored.load(_FirstQuality, self._first_path)
        self.first_quality = first.held_out if first else None
        """Of the model that the run began with, if we were there to measure it."""
        self._folder = folder / "reports"
        self.history = stored.load(History, self._history_path) or History()
        self._spec = run.spec
        self._audits: list[Audit] = []
        self.reports: list[Signed[Report]] = []
        """Oldest first."""
        for path in self._folder.glob("*.json"):
            try:
                self.reports.append(open_signed(Report, path.read_bytes(), run.id))
            except InvalidError as error:
                stored.set_aside(path, error)
        self.reports.sort(key=lambda report: report.message.round)

    def note_first_quality(self, held_out: Quality) -> None:
        self.first_quality = held_out
        with suppress(OSError):  # a full disk is reported by `add`
            stored.save(_FirstQuality(held_out=held_out), self._first_path, durable=False)

    def save_verdicts(self, judged: Judged) -> None:
        with suppress(OSError):  # a full disk is reported by `add`
            stored.save(judged, self._judged_path, durable=False)

    def unreported(self) -> Judged | None:
        judged = stored.load(Judged, self._judged_path)
        reported = self.reports[-1].message.round if self.reports else 0
        return judged if judged and judged.round > reported else None

    def note_swaps(self, neurons: Iterable[Neuron]) -> None:
        self.history = self.history.after_swaps(neurons)

    def note_round(
        self,
        round: int,
        verdicts: Sequence[Verdict],
        due: Container[str] = (),
        lumps: Mapping[str, float] | None = None,
    ) -> None:
        self.history = self.history.after(self._spec, round, verdicts, due, lumps)

    def note_audit(self, neuron: Neuron, audit: Audit) -> None:
        """It counts at once, and goes into the next report."""
        self.history = self.history.audited(self._spec, neuron, audit)
        self._audits.append(audit)
        with suppress(OSError):  # a full disk is reported by `add`
            stored.save(self.history, self._history_path, durable=False)

    def take_audits(self) -> tuple[Audit, ...]:
        """Failures first."""
        audits, self._audits = sorted(self._audits, key=lambda audit: audit.passed), []
        return tuple(audits[:MAX_UIDS])

    def add(self, report: Signed[Report]) -> None:
        """Also saves `history`. With a full disk both stay in memory, for the next time."""
        self.reports.append(report)
        while len(self.reports) > self._kept:
            with suppress(OSError):
                self._path(self.reports.pop(0)).unlink()
        try:
            stored.save(self.history, self._history_path)
            write_atomically(self._path(report), report.blob)
        except OSError as error:
            log.error("could not save our scores: %s", disk_trouble(error))

    def keep_seals(self, recent: Sequence[Signed[Seal]]) -> None:
        self.seals |= {seal.message.round: seal.blob for seal in recent}
        self.seals = dict(sorted(self.seals.items())[-self._kept :])
        turns = self.turns | {seal.message.round: seal.message.turn for seal in recent}
        self.turns = {number: turns[number] for number in self.seals}

    def since(self, round: int) -> list[Signed[Report]]:
        return [report for report in self.reports if report.message.round > round]

    def _path(self, report: Signed[Report]) -> Path:
        return self._folder / f"{report.message.round}.json"
