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
    is_spaced = _is_spaced(head.lstrip("\n"), delimiter)
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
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
            f"{name}, line {reader.line_num} is no row of a table ({error}); quote its cells, "
            "or pass --as-text"
        ) from None


def _delimiter(header: str, name: str) -> str:
    """Spreadsheets separate by commas, or by semicolons where the comma is the decimal mark."""
    found = max(",;\t|", key=header.count)
    return found if found in header else "\t" if ".tsv" in name.lower() else ","


def _is_spaced(head: str, delimiter: str) -> bool:
    """Whether a space follows each delimiter. Otherwise a cell's first space is its text, as in a
    completion. The header shows it, or a quote after a space, which no program writes."""
    if f"{delimiter} " in head.partition("\n")[0]:
        return True
    edge = re.escape(delimiter)
    cells = re.finditer(rf'(?:^|{edge})"(?:[^"]|"")*+(?:"|\Z)|({edge} +")', head, re.MULTILINE)
    return any(cell[1] for cell in cells)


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
