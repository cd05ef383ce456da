"""What a validator remembers of each miner: its last rounds, as verdicts and audits found them."""

from collections.abc import Iterable, Sequence
from statistics import median_low
from typing import Literal

from pydantic import Field

from protocol.base.interfaces import Neuron
from protocol.base.reasons import Code
from protocol.base.schema import Ss58, StrictModel, later_key
from protocol.messages import Audit, ReceiptCheck, Status, Verdict
from protocol.spec import RunSpec

HISTORY_PERIODS = 32


class Finding(StrictModel):
    """The figures of an `Audit` that later decisions need."""

    passed: bool
    fit: float
    error: float
    expected: float


class Proof(StrictModel):
    """What a `ReceiptCheck` means for pay."""

    outcome: Literal["proven", "unproven", "false"]
    paid: float


class Entry(StrictModel):
    """A round in which the miner delivered a contribution."""

    turn: int
    """The round's place among the sealed rounds. Time stands still in a round with no seal."""
    round: int
    tokens: int = 0
    """What it claimed, if that is to be paid."""
    usual_tokens: int = 0
    """The median claim on that round's roster."""
    reduced: bool = False
    failed: bool = False
    rejected: bool = False
    finding: Finding | None = None
    proof: Proof | None = later_key()

    @property
    def held(self) -> float:
        """The share of its claim that its false receipts leave."""
        return self.proof.paid if self.proof else 1.0

    @property
    def outcome(self) -> str | None:
        """That of its receipts."""
        return self.proof.outcome if self.proof else None

    @property
    def was_caught(self) -> bool:
        """Its receipts were false, or it failed the mark test."""
        return self.outcome == "false" or (self.finding is not None and not self.finding.passed)


class Record(StrictModel):
    registered_at: int
    uid: int | None = None
    """With `registered_at`, what a hotkey swap leaves as it was."""
    waiting_since: int
    """The turn of its last audit or, with none, of its first entry."""
    entries: tuple[Entry, ...]
    """Oldest first."""

    @property
    def findings(self) -> list[tuple[Entry, Finding]]:
        return [(entry, entry.finding) for entry in self.entries if entry.finding]


class History(StrictModel):
    version: Literal[1] = 1
    round: int = 0
    turn: int = 0
    """How many sealed rounds it has seen."""
    miners: dict[Ss58, Record] = Field(default_factory=dict)
    period: int = Field(1, exclude=True)
    """`RunSpec.period`, which the spec gives and so is not stored."""

    def for_run(self, spec: RunSpec) -> "History":
        return self.model_copy(update={"period": spec.period})

    @property
    def span(self) -> int:
        """How many sealed rounds are remembered."""
        return HISTORY_PERIODS * self.period

    def record_of(self, neuron: Neuron | Verdict) -> Record | None:
        """A hotkey that registers anew starts with nothing. One that was swapped in inherits."""
        same_uid = (record for record in self.miners.values() if record.uid == neuron.uid)
        record = self.miners.get(neuron.hotkey) or next(same_uid, None)
        return record if record and record.registered_at == neuron.registered_at else None

    def after_swaps(self, neurons: Iterable[Neuron]) -> "History":
        """With each record under the hotkey that holds it now."""
        moved = {each.hotkey: record for each in neurons if (record := self.record_of(each))}
        found = set(map(id, moved.values()))
        kept = {key: record for key, record in self.miners.items() if id(record) not in found}
        return self.model_copy(update={"miners": kept | moved})

    def after(
        self,
        round: int,
        verdicts: Sequence[Verdict],
        audits: Sequence[Audit],
        receipts: Sequence[ReceiptCheck] = (),
    ) -> "History":
        """With one more sealed round. A hotkey with no verdict has lost its UID: it is dropped."""
        if round <= self.round:
            return self
        turn = self.turn + 1
        findings = {audit.hotkey: _finding(audit) for audit in audits}
        proofs = {each.hotkey: Proof(outcome=each.outcome, paid=each.paid) for each in receipts}
        usual = median_low([verdict.tokens for verdict in verdicts if verdict.merged] or [0])
        miners = {}
        for verdict in verdicts:
            old, finding = self.record_of(verdict), findings.get(verdict.hotkey)
            entries = [e for e in old.entries if turn - e.turn < self.span] if old else []
            if verdict.merged or verdict.rejected or verdict.code == Code.LEFT_OUT:
                entries.append(
                    _entry(turn, round, verdict, usual, finding, proofs.get(verdict.hotkey))
                )
            if entries:
                miners[verdict.hotkey] = Record(
                    registered_at=verdict.registered_at,
                    uid=verdict.uid,
                    waiting_since=old.waiting_since if old and not finding else turn,
                    entries=tuple(entries),
                )
        return History(round=round, turn=turn, miners=miners, period=self.period)


def _finding(audit: Audit) -> Finding:
    return Finding(passed=audit.passed, fit=audit.fit, error=audit.error, expected=audit.expected)


def _entry(
    turn: int,
    round: int,
    verdict: Verdict,
    usual: int,
    finding: Finding | None,
    proof: Proof | None,
) -> Entry:
    return Entry(
        turn=turn,
        round=round,
        tokens=verdict.tokens if verdict.merged or verdict.code == Code.LEFT_OUT else 0,
        usual_tokens=usual,
        reduced=verdict.reduced,
        failed=verdict.status is not Status.SUCCESS,
        rejected=verdict.rejected,
        finding=finding,
        proof=proof,
    )
