"""The host's guests by name, beside what the run's last verdicts say of their UIDs."""

from contextlib import suppress
from dataclasses import dataclass

from node.host.members import Members, find_host
from node.host.serving import open_own_run
from node.system.backend import find_run
from node.system.home import Home
from protocol.base.errors import NotFoundError
from protocol.messages import Report
from protocol.state.archive import Archive


@dataclass
class Row:
    name: str
    role: str
    state: str
    hotkey: str | None
    uid: int | None = None
    verdict: str | None = None
    share: float | None = None


async def read_roll(home: Home) -> list[Row]:
    """Of a name that was invited several times, the last."""
    is_launched, guests = find_host(home).repo, {each.name: each for each in Members(home).all()}
    rows = [Row(each.name, each.role, each.state, each.hotkey) for each in guests.values()]
    if is_launched and (report := await _last_report(home)):
        verdicts = {verdict.hotkey: verdict for verdict in report.verdicts}
        for row in rows:
            if row.hotkey and (verdict := verdicts.get(row.hotkey)):
                row.uid, row.verdict = verdict.uid, verdict.status
                row.share = report.shares.get(verdict.uid, 0.0)
    return rows


async def _last_report(home: Home) -> Report | None:
    async with open_own_run(home, "validator") as backend:
        hub = backend.hub(None)
        archive = Archive(await find_run(home, hub, await backend.repo()), hub)
        with suppress(NotFoundError):  # no round is judged yet
            commit = await archive.latest()
            return await archive.report(commit, (await archive.index(commit)).judged)
    return None
