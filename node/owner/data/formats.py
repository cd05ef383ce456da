"""The documents or chats of one file: text, JSON or a table, read as a stream."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import IO, NamedTuple, cast

from node.owner.data import spreadsheets, tables
from node.owner.data.chats.keys import matters
from node.owner.data.chats.records import FORMS, Record, form_of, is_blank
from node.owner.documents import MAX_BYTES, parse_document
from protocol.base.errors import OperatorError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_RECORD_CHARACTERS = 2**26
ALSO_CHATS = " with the keys of chats too"

_BLOCK = 2**16
_JSON_LINES_NAME = re.compile(r"\.(jsonl|ndjson)(\.\w+)?$", re.IGNORECASE)
_JSON_NAME = re.compile(r"\.json(\.\w+)?$", re.IGNORECASE)
_TABLE_NAME = re.compile(r"\.(csv|tsv)(\.\w+)?$", re.IGNORECASE)
_BLANKS = re.compile(r"\s*")
_AFTER_RECORD = re.compile(r"\s*([,\]])")
_LFS_POINTER = "version https://git-lfs.github.com/spec/"
_ZSTD_WINDOW_LOG = 31
"""That of `zstd --long=31`, with which large corpora are packed."""
_UNDECODED = re.compile("[\ud800-\udfff]")


class Document(NamedTuple):
    blocks: Iterable[str]
    place: str | None = None
    """That of its record; none if it is the whole file."""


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
    chats: bool = False
    """A record with the keys of a chat is one, even if it has the text field too."""
    ignored: tuple[str, ...] = ()
    """Keys of chats and of their messages to pass over."""

    def __post_init__(self) -> None:
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise OperatorError(
                f"--encoding {self.encoding} is unknown; try cp1252, latin-1 or shift_jis"
            ) from None

    def form_of(self, keys: Collection[str]) -> str | None:
        """Which form of chat a record with these keys is read as; none for text."""
        keys = [key for key in keys if key not in self.ignored] if self.ignored else keys
        return form_of(keys) if self.chats or self.field not in keys else None


def documents(
    file: io.BufferedReader, name: str, reading: Reading, note: Callable[[str], object]
) -> Iterator[Document | Record]:
    """`note` is told how the file is read."""
    kind, records, text = _open(file, name, reading)
    first = list(islice(records, 1))
    keys = first[0][1] if first and isinstance(first[0][1], dict) else {}
    if form := reading.form_of(keys):
        note(f"{kind} ({form})")
    else:
        note(kind + ALSO_CHATS * bool(form_of(keys)))
    yield from map(Document, text)
    for place, record in chain(first, records):
        if isinstance(record, dict) and (own := reading.form_of(record) or form):
            # A spreadsheet has empty rows, and a table of several forms has the keys of them all.
            if filled := [k for k, each in record.items() if not (each is ... or is_blank(each))]:
                yield Record(place, reading.form_of(filled) or own, record, reading.ignored)
        else:
            yield Document([_text_of(record, reading.field, place)], place)


def _open(
    file: io.BufferedReader, name: str, reading: Reading
) -> tuple[str, Iterator[tuple[str, object]], list[Iterable[str]]]:
    """The file's kind, and either its records with their places, or its text."""
    if kind := tables.kind_of(file):
        return kind, tables.records(kind, file, name, partial(_columns, name, reading)), []
    blocks = _blocks(file, name, reading)
    head = next(blocks, "")
    whole = chain([head], blocks)
    if head.startswith(_LFS_POINTER):
        raise OperatorError(f"{name} is only a Git LFS pointer; run `git lfs pull` to get the data")
    if reading.as_text:
        return "text", iter(()), [whole]
    if _TABLE_NAME.search(name):
        lines = (line + "\n" for _, line in _all_lines(whole, name))
        return "a table", spreadsheets.rows(head, lines, name, reading.field), []
    if re.match(r'\s*\[\s*\{\s*"', head):
        records = enumerate(_json_array(whole, name), 1)
        return "JSON", ((f"{name}, record {n}", each) for n, each in records), []
    if _JSON_LINES_NAME.search(name) or _looks_like_json_lines(head, reading.field):
        placed = ((f"{name}, line {number}", line) for number, line in _lines(whole, name))
        return "JSON Lines", ((at, _record(line, at)) for at, line in placed), []
    if _JSON_NAME.search(name) and re.match(r"\s*([\[{]|```|//)", head):
        return "JSON", _json_document(whole, name), []
    return "text", iter(()), [whole]


def _columns(name: str, reading: Reading, present: list[str]) -> list[str]:
    if reading.form_of(present):
        return [key for key in present if matters(key) and key not in reading.ignored]
    if reading.field not in present:
        raise tables.no_field(name, reading.field, present)
    return [reading.field]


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


def _blocks(file: io.BufferedReader, name: str, reading: Reading) -> Iterator[str]:
    """Strictly decoded, with every kind of line end made a line feed."""
    raw = _raw_blocks(file, name)
    head = next(raw, b"")
    encoding = _proven_encoding(head) or reading.encoding or "utf-8"
    before, nul, _ = head.decode(encoding, "replace").partition("\0")
    has_records = not reading.as_text and _has_records(name, before)
    if (nul and not has_records) or head.startswith(b"%PDF-"):
        line = before.count("\n") + 1
        raise BinaryFileError(
            f"{name} is not text, JSON Lines, Parquet or Arrow"
            + f" (line {line} has a NUL byte)" * bool(nul)
            + "; unpack or convert it"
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
        if has_records and "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise OperatorError(
                f"{name}, line {line} has a NUL byte, as a crash or a bad copy leaves; remove it"
            )
        line += text.count("\n")
        yield text


def _has_records(name: str, start: str) -> bool:
    """Whether a file that starts so is JSON or a table, even if a NUL byte follows."""
    if _JSON_LINES_NAME.search(name) or _JSON_NAME.search(name):
        return name.lower().endswith(("json", "jsonl")) or start.lstrip()[:1] in ("[", "{")
    if _TABLE_NAME.search(name):
        return name.lower().endswith("sv") or ("\n" in start and "\ufffd" not in start[:256])
    return _looks_like_json_lines(start, "text") and "\n" in start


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
    keys = (field, *(needed[0] for needed in FORMS.values()))
    return rest.lstrip().startswith("{") or any(f'"{key}"' in first for key in keys)


def _record(line: str, place: str) -> object:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "too deep or too large")
        raise OperatorError(
            f"{place} is not valid JSON ({cause}); JSON Lines has one whole object on each line"
        ) from None


def _json_document(blocks: Iterator[str], name: str) -> Iterator[tuple[str, object]]:
    """One that is not plainly an array of records. Its syntax must not pass for text."""
    document = parse_document("".join(islice(blocks, MAX_BYTES // _BLOCK + 1)).encode(), name)
    for number, record in enumerate(document if isinstance(document, list) else [document], 1):
        yield f"{name}, record {number}", record


def _json_array(blocks: Iterator[str], name: str) -> Iterable[object]:
    data = bytearray()
    for block in blocks:
        data += block.encode()
        if len(data) > MAX_BYTES:
            return _long_array(data.decode(), blocks, name)
    return cast("list[object]", parse_document(bytes(data), name))


def _long_array(text: str, blocks: Iterator[str], name: str) -> Iterator[object]:
    """One record at a time. Unlike a short file, it must be strict JSON."""
    decoder, place, number = json.JSONDecoder(), text.index("[") + 1, 1
    while True:
        try:
            record, end = decoder.raw_decode(text, _BLANKS.match(text, place).end())  # type: ignore[union-attr]
            if not (following := _AFTER_RECORD.match(text, end)):
                raise ValueError
        except (ValueError, RecursionError):
            more = "".join(islice(blocks, (len(text) - place) // _BLOCK + 1))
            if not more or len(text) - place > MAX_RECORD_CHARACTERS:
                raise OperatorError(
                    f"{name}, record {number} is not valid JSON, or is cut short; mend it"
                ) from None
            text, place = text[place:] + more, 0
            continue
        yield record
        if following[1] == "]":
            return
        place, number = following.end(), number + 1


def _text_of(record: object, field: str, place: str) -> str:
    if not isinstance(record, dict):
        raise OperatorError(
            f'{place} is not an object, as in {{"{field}": "..."}}; make it one, or pass --as-text'
        )
    if field not in record:
        raise tables.no_field(place, field, record)
    text = record[field]
    if not isinstance(text, str | None):
        raise OperatorError(f"{place}: {field!r} is not text; name another with --text-field")
    if text and not text.isascii() and _UNDECODED.search(text):
        raise OperatorError(f"{place} has half of a surrogate pair, which is not text; remove it")
    return text or ""
