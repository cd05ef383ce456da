"""From bytes as editors, shells and web pages leave them to the text that the writer meant."""

import codecs
import re

from protocol.base.errors import OperatorError

# UTF-32's little-endian mark begins with UTF-16's, so it must be tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_NUMBERED = re.compile(r"(?P<gutter> *(?P<number>\d{1,7})(?: *[:.)|│→])?)(?P<rest>\s.*|(?<!\d).*|)")
_FENCED = re.compile(r"\s*```\w*\n(.*\n)```\s*", re.DOTALL)
_LAYOUT_SPACES = re.compile(r"(?:^|(?<=[:,-]))[ \xa0]+|(?<![ \xa0])[ \xa0]++$", re.MULTILINE)


def detect_encoding(head: bytes) -> str:
    """The codec that a file's first bytes prove. Legacy code pages cannot be told, so never are."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    even, odd = head[0:256:2], head[1:256:2]
    if odd.count(0) * 2 > len(odd) and 0 not in even:
        return "utf-16-le"
    if even.count(0) * 2 > len(even) and 0 not in odd:
        return "utf-16-be"
    return "utf-8"


def decode(data: bytes, source: str) -> str:
    encoding = detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise OperatorError(
            f"{source}, line {line}: byte 0x{error.object[error.start]:02x} is not valid "
            f"{encoding.removesuffix('-sig').upper()}; save the file as UTF-8 text"
        ) from None
    if "\0" in text:
        raise OperatorError(f"{source} is binary; give a JSON or YAML file, saved as UTF-8 text")
    return text


def readings(text: str) -> list[str]:
    """The text without what pasting adds: one reading, or two if line numbers leave a doubt."""
    text = re.sub(r"\r+\n|\r", "\n", text).lstrip("\ufeff")
    if "\xa0" in text:
        text = _LAYOUT_SPACES.sub(lambda spaces: " " * len(spaces[0]), text)
    if fenced := _FENCED.fullmatch(text):
        text = "\n" + fenced[1]
    return _without_line_numbers(text) or [text]


def _without_line_numbers(text: str) -> list[str]:
    rows = []
    for line in filter(str.strip, text.split("\n")):
        if not (row := _NUMBERED.fullmatch(line)):
            return []
        rows.append(row)
    numbers = [int(row["number"]) for row in rows]
    if len(rows) < 2 or numbers != list(range(numbers[0], numbers[0] + len(rows))):
        return []
    # The text begins either a fixed gap after each number, or in a fixed column.
    first = next((row for row in rows if row["rest"].strip()), rows[0])
    gap = len(first["rest"]) - len(first["rest"].lstrip())
    column = first.end("gutter") + gap
    cuts = ([row.end("gutter") + gap for row in rows], [column] * len(rows))
    found = (_cut(rows, starts) for starts in cuts)
    return list(dict.fromkeys(reading for reading in found if reading is not None))


def _cut(rows: list[re.Match[str]], starts: list[int]) -> str | None:
    lines = []
    for row, start in zip(rows, starts, strict=True):
        if start < row.end("gutter") or row.string[row.end("gutter") : start].strip():
            return None
        lines.append(row.string[start:])
    return "\n".join(lines) + "\n"
