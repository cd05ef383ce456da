"""The documents of one file: text, JSON or a table, read as a stream."""

import bz2
import codecs
import csv
import gzip
import io
import json
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import IO, cast

from node.owner.data import tables
from node.owner.documents import MAX_BYTES, parse_document
from protocol.base.errors import OperatorError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_RECORD_CHARACTERS = 2**26

_BLOCK = 2**16
_JSON_LINES_NAME = re.compile(r"\.(jsonl|ndjson)(\.\w+)?$", re.IGNORECASE)
_TABLE_NAME = re.compile(r"\.(csv|tsv)(\.\w+)?$", re.IGNORECASE)
_LFS_POINTER = "version https://git-lfs.github.com/spec/"
_ZSTD_WINDOW_LOG = 31
"""That of `zstd --long=31`, with which large corpora are packed."""
_UNDECODED = re.compile("[\ud800-\udfff]")

Document = Iterable[str]
"""A document's text, in blocks."""


class BinaryFileError(OperatorError):
    """Raised before any document, so that a folder's reader can pass over the file."""


@dataclass(frozen=True)
class Reading:
    field: str = "text"
    """The key or column that holds a record's text."""
    encoding: str | None = None
    """The encoding of files with no byte-order mark; by default UTF-8."""
    as_text: bool = False
    """Every file is plain text, whatever it looks like."""

    def __post_init__(self) -> None:
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise OperatorError(
                f"--encoding {self.encoding} is unknown; try cp1252, latin-1 or shift_jis"
            ) from None


def documents(
    file: io.BufferedReader, name: str, reading: Reading, note: Callable[[str], object]
) -> Iterator[Document]:
    """`note` is told how the file is read."""
    kind, found = _open(file, name, reading)
    note(kind)
    yield from found


def _open(file: io.BufferedReader, name: str, reading: Reading) -> tuple[str, Iterable[Document]]:
    field = reading.field
    if kind := tables.kind_of(file):
        return kind, _texts(tables.records(kind, file, name, field), field)
    blocks = _blocks(file, name, reading.encoding)
    head = next(blocks, "")
    whole = chain([head], blocks)
    if head.startswith(_LFS_POINTER):
        raise OperatorError(f"{name} is only a Git LFS pointer; run `git lfs pull` to get the data")
    if reading.as_text:
        return "text", [whole]
    if _TABLE_NAME.search(name):
        return "a table", _texts(_rows(head, whole, name), field)
    if re.match(r'\s*\[\s*\{\s*"', head):
        records = enumerate(_json_array(whole, name), 1)
        return "JSON", _texts(((f"{name}, record {n}", each) for n, each in records), field)
    if _JSON_LINES_NAME.search(name) or _looks_like_json_lines(head, field):
        lines = ((f"{name}, line {number}", line) for number, line in _lines(whole, name))
        return "JSON Lines", _texts(((at, _record(line, at)) for at, line in lines), field)
    return "text", [whole]


def _texts(records: Iterable[tuple[str, object]], field: str) -> Iterator[Document]:
    return ([_text_of(record, field, place)] for place, record in records)


def _rows(head: str, blocks: Iterable[str], name: str) -> Iterator[tuple[str, object]]:
    """Spreadsheets separate by commas, or by semicolons where the comma is the decimal mark."""
    delimiter = max(",;\t", key=head.partition("\n")[0].count)
    if not head.partition("\n")[0].count(delimiter):  # one column
        delimiter = "\t" if ".tsv" in name.lower() else ","
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    lines = (line + "\n" for _, line in _all_lines(blocks, name))
    rows = csv.DictReader(lines, delimiter=delimiter, strict=True)
    try:
        for row in rows:
            if None in row:
                raise csv.Error("it has more cells than the header")
            yield f"{name}, line {rows.line_num}", row
    except csv.Error as error:
        raise OperatorError(
            f"{name}, line {rows.reader.line_num} is no row of a table ({error}); quote its cells, "
            "or pass --as-text"
        ) from None


def _decompressed(file: io.BufferedReader) -> IO[bytes]:
    magic = file.peek(10)
    if magic.startswith(b"\x1f\x8b"):
        return cast("IO[bytes]", gzip.GzipFile(fileobj=file))
    if re.match(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", magic):
        return bz2.BZ2File(file)
    if magic.startswith(b"\xfd7zXZ\0"):
        return lzma.LZMAFile(file)
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", magic):  # or a skippable frame
        options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: _ZSTD_WINDOW_LOG}
        return cast("IO[bytes]", zstd.ZstdFile(file, options=options))
    return file


def _raw_blocks(file: io.BufferedReader, name: str) -> Iterator[bytes]:
    try:
        stream = _decompressed(file)
        while block := stream.read(_BLOCK):
            yield block
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise OperatorError(f"{name} is damaged or cut short ({error}); fetch it again") from None


def _proven_encoding(head: bytes) -> str | None:
    """The encoding that a byte-order mark or UTF-16's zero bytes show, if any."""
    if head.startswith((codecs.BOM_UTF8, codecs.BOM_LE, codecs.BOM_BE, codecs.BOM_UTF32_BE)):
        return json.detect_encoding(head)
    even, odd = head[0:256:2], head[1:256:2]
    for encoding, low, high in (("utf-16-le", even, odd), ("utf-16-be", odd, even)):
        if high.count(0) * 2 > len(high) and 0 not in low:
            return encoding
    return None


def _blocks(file: io.BufferedReader, name: str, fallback: str | None) -> Iterator[str]:
    """Strictly decoded, with every kind of line end made a line feed."""
    raw = _raw_blocks(file, name)
    head = next(raw, b"")
    encoding = _proven_encoding(head) or fallback or "utf-8"
    if "\0" in head.decode(encoding, "replace") or head.startswith(b"%PDF-"):
        raise BinaryFileError(
            f"{name} is not text, JSON Lines, Parquet or Arrow; unpack or convert it"
        )
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    line = 1
    for block in chain([head], raw, [b""]):
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].count(b"\n")
            raise OperatorError(
                f"{name}, line {line}: byte 0x{error.object[error.start]:02x} is not valid "
                f"{error.encoding.upper()}; save the file as UTF-8, or name its encoding, as in "
                "`node data prepare --encoding cp1252`"
            ) from None
        line += text.count("\n")
        yield text


def _lines(blocks: Iterable[str], name: str) -> Iterator[tuple[int, str]]:
    # Files joined with cat keep each one's byte-order mark.
    lines = ((number, line.lstrip("\ufeff").strip()) for number, line in _all_lines(blocks, name))
    return ((number, line) for number, line in lines if line)


def _all_lines(blocks: Iterable[str], name: str) -> Iterator[tuple[int, str]]:
    number, start = 1, list[str]()
    for block in chain(blocks, ["\n"]):
        *ends, rest = block.split("\n")
        for end in ends:
            yield number, "".join([*start, end])
            number, start = number + 1, []
        start.append(rest)
        if sum(map(len, start)) > MAX_RECORD_CHARACTERS:
            raise OperatorError(
                f"{name}, line {number} is over {MAX_RECORD_CHARACTERS:,} characters; split it"
            )


def _looks_like_json_lines(head: str, field: str) -> bool:
    first, line_end, rest = head.lstrip().partition("\n")
    if not re.match(r'\{\s*"', first) or (line_end and not first.rstrip().endswith("}")):
        return False
    return rest.lstrip().startswith("{") or f'"{field}"' in first


def _record(line: str, place: str) -> object:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "too deep or too large")
        raise OperatorError(
            f"{place} is not valid JSON ({cause}); JSON Lines has one whole object on each line"
        ) from None


def _json_array(blocks: Iterable[str], name: str) -> list[object]:
    data = bytearray()
    for block in blocks:
        data += block.encode()
        if len(data) > MAX_BYTES:
            raise OperatorError(
                f"{name} is one JSON array, too large to read whole; convert it to JSON Lines"
            )
    return cast("list[object]", parse_document(bytes(data), name))


def _text_of(record: object, field: str, place: str) -> str:
    if not isinstance(record, dict):
        raise OperatorError(f'{place} is not an object, as in {{"{field}": "..."}}; make it one')
    if field not in record:
        raise tables.no_field(place, field, record)
    text = record[field]
    if not isinstance(text, str | None):
        raise OperatorError(f"{place}: {field!r} is not text; name another with --text-field")
    if text and not text.isascii() and _UNDECODED.search(text):
        raise OperatorError(f"{place} has half of a surrogate pair, which is not text; remove it")
    return text or ""
