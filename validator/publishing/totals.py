"""`members/totals.json`: the tokens that each hotkey has had merged, over the whole run.

A report tells of one round, and old ones leave the repo. Accounts will not do either: they hold
pay, which has bonuses and forfeits, and end with a registration. Like the training log, this file
is unsigned, and nothing is decided by it.
"""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal

from pydantic import Field, NonNegativeInt, ValidationError

from protocol.base.errors import InvalidError, NotFoundError
from protocol.base.schema import Ss58, StrictModel
from protocol.messages import MAX_UIDS, Report
from protocol.state.archive import Archive

TOTALS = "members/totals.json"
LIMIT = 100 * MAX_UIDS


class Totals(StrictModel):
    version: Literal[1] = 1
    tokens: dict[Ss58, NonNegativeInt] = Field(default_factory=dict, max_length=MAX_UIDS)
    """For a custom model, steps. If more hotkeys have come and gone than fit, the largest."""

    def after(self, reports: Iterable[Report]) -> "Totals":
        tokens = Counter(self.tokens)
        for report in reports:
            tokens.update({each.hotkey: each.tokens for each in report.verdicts if each.tokens > 0})
        return Totals(tokens=dict(tokens.most_common(MAX_UIDS)))


async def read_totals(archive: Archive, commit: str) -> Totals:
    """Empty before the first verdicts, and if the file cannot be understood."""
    with suppress(NotFoundError, InvalidError, ValidationError):
        return Totals.model_validate_json(await archive.read(commit, TOTALS, LIMIT))
    return Totals()
