"""Converts a validator's history of version 1, a list of each miner's rounds, to today's accounts.

Old pay was a decaying sum of credited tokens, which is what a stake is now. Recomputing that credit
would need the old audits' statistics, so the stakes are split in the proportions of the validator's
last reported weights.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_json

from protocol.base.errors import InvalidError
from protocol.messages import Account, Report, open_signed
from protocol.spec import RunSpec
from protocol.upgrade.messages import OldReport

_BARRED_PERIODS = (4, 8, 16)


def upgrade_history(folder: Path, spec: RunSpec) -> bytes:
    """`folder` is the validator's for the run that `spec` goes on from."""
    old, last = _History.model_validate_json((folder / "history.json").read_bytes()), None
    with suppress(FileNotFoundError, InvalidError):
        blob = (folder / "reports" / f"{old.round}.json").read_bytes()
        last = open_signed(OldReport, blob, str(spec.upgraded_from)).message
    return to_json({"version": 2, "round": old.round, "miners": old.accounts(spec, last)})


class _Entry(BaseModel):
    turn: int
    tokens: int
    finding: dict[str, Any] | None = None
    proof: dict[str, Any] | None = None

    @property
    def was_caught(self) -> bool:
        has_false_receipts = self.proof is not None and self.proof["outcome"] == "false"
        return has_false_receipts or (self.finding is not None and not self.finding["passed"])


class _Record(BaseModel):
    registered_at: int
    entries: list[_Entry]


class _History(BaseModel):
    round: int
    turn: int
    miners: dict[str, _Record]

    def accounts(self, spec: RunSpec, last: Report | None) -> dict[str, Account]:
        decay = 1 - 1 / (spec.incentives.memory_rounds * spec.period)
        stakes = {
            hotkey: sum(each.tokens * decay ** (self.turn - each.turn) for each in record.entries)
            for hotkey, record in self.miners.items()
        }
        uids = {each.hotkey: each.uid for each in last.verdicts} if last else {}
        shares = (
            {key: last.shares.get(uids.get(key, -1), 0.0) for key in stakes} if last else stakes
        )
        scale = sum(stakes.values()) / (sum(shares.values()) or 1)
        return {
            hotkey: Account(
                uid=uids.get(hotkey),
                registered_at=record.registered_at,
                unvested=scale * shares[hotkey],
                pace=record.entries[-1].tokens if record.entries else 0,
                barred=self._barred_for(record, spec.period),
            )
            for hotkey, record in self.miners.items()
        }

    def _barred_for(self, record: _Record, period: int) -> int:
        caught = [each.turn for each in record.entries if each.was_caught]
        if not caught:
            return 0
        periods = _BARRED_PERIODS[min(len(caught), len(_BARRED_PERIODS)) - 1]
        return max(caught[-1] + period * periods - self.turn, 0)
