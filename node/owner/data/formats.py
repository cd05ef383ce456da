"""The documents of one file: text, JSON Lines or Parquet, told by content and read as a stream."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import IO, Any, cast

from node.owner.documents import MAX_BYTES, parse_document
from protocol.base.errors import OperatorError

MAX_RECORD_CHARACTERS = 2**26

_BLOCK = 2**16
_PARQUET_ROWS = 256
_JSON_LINES_NAME = re.compile(r"\.(jsonl|ndjson)(\.\w+)?$", re.IGNORECASE)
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

    def __post_init__(self) -> None:
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise OperatorError(
                f"--encoding {self.encoding} is unknown; try cp1252, latin-1 or shift_jis"
            ) from None


def documents(file: io.BufferedReader, name: str, reading: Reading) -> Iterator[Document]:
    if file.peek(5).startswith(b"PAR1\x15"):
        for text in _parquet_texts(file, name, reading.field):
            yield [text]
        return
    blocks = _blocks(file, name, reading.encoding)
    head = next(blocks, "")
    whole = chain([head], blocks)
    if re.match(r"\s*\[\s*\{", head) and re.search(rf'"{re.escape(reading.field)}"\s*:', head):
        for number, record in enumerate(_json_array(whole, name), 1):
            yield [_text_of(record, reading.field, f"{name}, record {number}")]
    elif _JSON_LINES_NAME.search(name) or _looks_like_json_lines(head, reading.field):
        for number, line in _lines(whole, name):
            place = f"{name}, line {number}"
            yield [_text_of(_record(line, place), reading.field, place)]
    else:
        yield whole


def _decompressed(file: io.BufferedReader) -> IO[bytes]:
    magic = file.peek(10)
    if magic.startswith(b"\x1f\x8b"):
        return cast("IO[bytes]", gzip.GzipFile(fileobj=file))
    if re.match(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", magic):
        return bz2.BZ2File(file)
    if magic.startswith(b"\xfd7zXZ\0"):
        return lzma.LZMAFile(file)
    if magic.startswith(b"\x28\xb5\x2f\xfd"):
        import pyarrow

        return cast("IO[bytes]", pyarrow.CompressedInputStream(file, "zstd"))
    return file


def _raw_blocks(file: io.BufferedReader, name: str) -> Iterator[bytes]:
    try:
        stream = _decompressed(file)
        while block := stream.read(_BLOCK):
            yield block
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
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
        raise BinaryFileError(f"{name} is not text, JSON Lines or Parquet; unpack or convert it")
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
    number, start = 1, list[str]()
    for block in chain(blocks, ["\n"]):
        *ends, rest = block.split("\n")
        for end in ends:
            # Files joined with cat keep each one's byte-order mark.
            if line := "".join([*start, end]).lstrip("\ufeff").strip():
                yield number, line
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
        raise _no_field(place, field, record)
    text = record[field]
    if not isinstance(text, str | None):
        raise OperatorError(f"{place}: {field!r} is not text; name another with --text-field")
    if text and not text.isascii() and _UNDECODED.search(text):
        raise OperatorError(f"{place} has half of a surrogate pair, which is not text; remove it")
    return text or ""


def _parquet_texts(file: IO[bytes], name: str, field: str) -> Iterator[str]:
    import pyarrow
    from pyarrow import parquet

    try:
        table: Any = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        if field not in table.schema_arrow.names:
            raise _no_field(name, field, table.schema_arrow.names)
        for batch in table.iter_batches(_PARQUET_ROWS, columns=[field]):
            for record in batch.to_pylist():
                yield _text_of(record, field, name)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise OperatorError(f"{name} is damaged or cut short ({error}); fetch it again") from None


def _no_field(place: str, field: str, present: Iterable[str]) -> OperatorError:
    return OperatorError(
        f"{place} has no field {field!r}; name one of {str(list(present))[:200]} with --text-field"
    )
