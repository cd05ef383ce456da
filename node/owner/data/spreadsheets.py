"""The rows of a CSV or TSV file, as spreadsheets save it and as people type it."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice

from node.owner.data.chats.keys import matters
from node.owner.data.chats.records import form_of
from node.owner.data.tables import no_field
from protocol.base.errors import OperatorError

MAX_CELL_CHARACTERS = 2**26


def rows(head: str, lines: Iterator[str], name: str, field: str) -> Iterator[tuple[str, object]]:
    """Each with its place. `head` is the file's start."""
    if stated := re.match(r"sep=(.)\n", head):  # a line that only Excel reads
        delimiter, head = stated[1], head[stated.end() :]
        lines = chain(["\n"], islice(lines, 1, None))
    else:
        delimiter = _delimiter(head.lstrip("\n").partition("\n")[0], name)
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    lines = _unpadded(lines, delimiter, trims=_is_padded(head.lstrip("\n"), delimiter, field))
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    start = 1
    try:
        header = _header(next(filter(any, reader), []), name, field)
        start = reader.line_num + 1
        for row in reader:
            if any(map(str.strip, row[len(header) :])):
                raise csv.Error("it has more cells than the header")
            if row:
                yield (
                    f"{name}, line {start}",
                    dict.fromkeys(header) | dict(zip(header, row, strict=False)),
                )
            start = reader.line_num + 1
    except csv.Error as error:
        raise OperatorError(
            f"{name}, line {start} is no row of a table ({error}); quote its cells, "
            "or pass --as-text"
        ) from None


def _delimiter(header: str, name: str) -> str:
    """Spreadsheets separate by commas, or by semicolons where the comma is the decimal mark."""
    found = max(",;\t|", key=header.count)
    return found if found in header else "\t" if ".tsv" in name.lower() else ","


def _cell_pattern(delimiter: str) -> re.Pattern[str]:
    """One cell with the spaces around it. A quoted one may go on in the next line."""
    edge, quoted = re.escape(delimiter), r'"(?:[^"]++|"")*+(?:"|(?P<open>\Z))'
    return re.compile(rf"(?<![^{edge}\n]) *+(?:(?P<quoted>{quoted}) *|(?P<bare>[^{edge}\n]*))")


def _is_padded(head: str, delimiter: str, field: str) -> bool:
    """Whether the spaces around a cell without quotes are only for the eye. In a text or a
    completion they count, unless the header or a quoted cell has some too."""
    header = head.partition("\n")[0]
    names = {each.strip(' "').lower() for each in header.split(delimiter)}
    if f"{delimiter} " in header or not names & {field.lower(), "completion"}:
        return True
    cells = _cell_pattern(delimiter).finditer(head)
    return any(cell["quoted"] not in (None, cell[0]) for cell in cells)


def _unpadded(lines: Iterator[str], delimiter: str, *, trims: bool) -> Iterator[str]:
    """`csv` reads no space after a quote, and does not tell which cells had quotes."""
    pattern, opening = _cell_pattern(delimiter), ""

    def unpad(cell: re.Match[str]) -> str:
        nonlocal opening
        opening = '"' if cell["open"] is not None else ""
        return cell["quoted"] or (cell["bare"].rstrip(" ") if trims else cell[0])

    for line in lines:
        if opening and '"' not in line:
            yield line
        else:
            added = len(opening)
            yield pattern.sub(unpad, opening + line[:-1])[added:] + "\n"


def _header(cells: list[str], name: str, field: str) -> list[str]:
    """With the columns that we read in our own spelling."""
    header = [each.strip() for each in cells]
    for index, given in enumerate(header):
        ours = field if given.lower() == field.lower() else given.lower()
        if (ours == field or matters(ours)) and ours not in header:
            header[index] = ours
    if header and field not in header and not form_of(header):
        raise no_field(f"{name}'s first row, which must be its header,", field, cells)
    for key in header:
        if (key == field or matters(key)) and header.count(key) > 1:
            raise OperatorError(f"{name} has two columns named {key!r}; rename or remove one")
    return header
