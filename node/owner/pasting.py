"""Undoing what a paste from a web page or a terminal adds to a config: a Markdown fence, line
numbers, and no-break spaces in its layout."""

import re

_NUMBERED = re.compile(r"( *(\d{1,7})(?: *[:.)|│→])?)(\s.*|(?<!\d).*|)")
_FENCED = re.compile(r"\s*```\w*(\n.*\n)```\s*", re.DOTALL)
_LAYOUT_SPACES = re.compile(r"(?:^|(?<=[:,-]))[ \xa0]+|(?<![ \xa0])[ \xa0]++$", re.MULTILINE)


def readings(text: str) -> list[str]:
    """One text, or two if line numbers leave the indentation in doubt."""
    text = re.sub(r"\r+\n|\r", "\n", text).lstrip("\ufeff")
    if "\xa0" in text:
        text = _LAYOUT_SPACES.sub(lambda spaces: " " * len(spaces[0]), text)
    if fenced := _FENCED.fullmatch(text):
        text = fenced[1]
    return _without_line_numbers(text) or [text]


def _without_line_numbers(text: str) -> list[str]:
    rows: list[re.Match[str]] = []
    for line in filter(str.strip, text.split("\n")):
        row = _NUMBERED.fullmatch(line)
        if not row or (rows and int(row[2]) != int(rows[-1][2]) + 1):
            return []
        rows.append(row)
    if len(rows) < 2:
        return []
    # The text begins either a fixed gap after each number, or in a fixed column.
    first = next((row for row in rows if row[3].strip()), rows[0])
    gap = len(first[3]) - len(first[3].lstrip())
    found = (
        "".join(f"{row[3][skip:]}\n" for row, skip in cuts)
        for cuts in (
            [(row, gap) for row in rows],
            [(row, len(first[1]) + gap - len(row[1])) for row in rows],
        )
        if all(skip >= 0 and not row[3][:skip].strip() for row, skip in cuts)
    )
    return list(dict.fromkeys(found))
