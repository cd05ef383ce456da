"""Plain output for commands that report. Text from files and models is never taken as markup."""

import shutil
import textwrap
from collections.abc import Mapping

import typer


def printable(text: str) -> str:
    """Without the control characters with which a file could drive the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else "\ufffd" for c in text)


def show_rows(rows: Mapping[str, str]) -> None:
    margin = min(max(map(len, rows), default=0), 30) + 2
    for label, text in rows.items():
        show_wrapped(text, f"{label}  ".ljust(margin))


def show_wrapped(text: str, lead: str = "") -> None:
    lines = textwrap.wrap(
        text,
        max(shutil.get_terminal_size((100, 24)).columns, 60),
        initial_indent=lead,
        subsequent_indent=" " * min(len(lead), 32),
        break_long_words=False,
        break_on_hyphens=False,
    )
    typer.echo(printable("\n".join(lines)))
