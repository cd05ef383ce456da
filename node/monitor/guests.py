"""A private run's guests by name, with what each has contributed. `node members`, the dashboard and
a host's last lines all show these rows."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from protocol.base.errors import NotFoundError
from protocol.messages import Report
from protocol.state.archive import Archive
from validator.publishing.totals import Totals, read_totals

Listed = Sequence[Mapping[str, Any]]
"""A host's list: for each guest its `name`, `role`, `state` and `hotkey`."""
Guests = Callable[[], Listed]


@dataclass
class Guest:
    name: str
    role: str
    state: str
    """invited, expired, joined or revoked."""
    hotkey: str | None
    uid: int | None = None
    verdict: str | None = None
    """In the last judged round."""
    tokens: int = 0
    """Merged over the whole run. For a custom model, steps."""
    share: float | None = None
    """Of all that were merged. None until some were, and for a guest that has not joined."""


def guest_rows(listed: Listed, last: Report | None, totals: Totals) -> list[Guest]:
    verdicts = {each.hotkey: each for each in last.verdicts} if last else {}
    merged, rows = sum(totals.tokens.values()), [Guest(**each) for each in listed]
    for row in rows:
        if row.hotkey:
            row.tokens = totals.tokens.get(row.hotkey, 0)
            row.share = row.tokens / merged if merged else None
            if verdict := verdicts.get(row.hotkey):
                row.uid, row.verdict = verdict.uid, verdict.status
    return rows


async def read_guests(listed: Listed, archive: Archive) -> list[Guest]:
    """As of the last verdicts that are published."""
    commit, last = await archive.latest(), None
    with suppress(NotFoundError):  # no round is judged yet
        last = await archive.report(commit, (await archive.index(commit)).judged)
    return guest_rows(listed, last, await read_totals(archive, commit))
