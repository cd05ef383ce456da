"""A preparation's progress: a bar in a terminal, and a line every few per cent in a log."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console

from node.owner.data.prepare import Progress

_LOG_STEP = 5


class ProgressDisplay:
    def __init__(self, bar: bars.Progress) -> None:
        self.skipped: tuple[str, ...] = ()
        self._bar = bar
        self._task = bar.add_task("", total=None)
        self._logged = 0

    def update(self, progress: Progress) -> None:
        self.skipped = progress.skipped
        read, total, tokens = progress.read_bytes, progress.total_bytes, progress.tokens
        self._bar.update(self._task, completed=read, total=total, description=f"{tokens:,} tokens")
        percent = 100 * read // max(total, 1)
        if self._bar.disable and percent // _LOG_STEP > self._logged // _LOG_STEP:
            self._logged = percent
            self._bar.console.print(f"{percent}% read, {tokens:,} tokens")


@contextmanager
def progress_display() -> Iterator[ProgressDisplay]:
    console = Console(stderr=True, highlight=False)
    columns = (*bars.Progress.get_default_columns(), bars.TransferSpeedColumn())
    bar = bars.Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    with bar:
        yield ProgressDisplay(bar)
