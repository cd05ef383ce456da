"""What a validator remembers of each miner."""

from collections.abc import Sequence
from typing import Literal

from protocol.incentives import Audit
from protocol.section import Section, Ss58
from protocol.verdicts import Verdict

KEPT_ROUNDS = 64


class Entry(Section):
    round: int
    tokens: int
    reduced: bool
    passed: bool | None


class Record(Section):
    registered_at: int
    entries: tuple[Entry, ...] = ()


class History(Section):
    version: Literal[1] = 1
    round: int = 0
    miners: dict[Ss58, Record] = {}  # noqa: RUF012

    def after(self, round: int, verdicts: Sequence[Verdict], audits: Sequence[Audit]) -> "History":
        if round <= self.round:
            return self
        passed = {audit.hotkey: audit.passed for audit in audits}
        miners = {}
        for verdict in verdicts:
            old = self.miners.get(verdict.hotkey)
            entries = old.entries if old and old.registered_at == verdict.registered_at else ()
            if verdict.merged:
                entry = Entry(
                    round=round,
                    tokens=verdict.tokens,
                    reduced=verdict.reduced,
                    passed=passed.get(verdict.hotkey),
                )
                entries = (*entries, entry)[-KEPT_ROUNDS:]
            if entries:
                miners[verdict.hotkey] = Record(
                    registered_at=verdict.registered_at, entries=entries
                )
        return History(round=round, miners=miners)
