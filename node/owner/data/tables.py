"""Some columns of a Parquet file, or of the Arrow files that `datasets` saves."""

import io
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from protocol.base.errors import OperatorError

PARQUET, ARROW_FILE, ARROW_STREAM = "Parquet", "an Arrow file", "Arrow"
_MAGIC = {b"PAR1\x15": PARQUET, b"ARROW1\0": ARROW_FILE, b"\xff\xff\xff\xff": ARROW_STREAM}
_PARQUET_ROWS = 256
_DICTIONARY_BYTES = 2**27
_OF_PAIRS = re.compile("rejected|(non_|dis)preferred|better_response|^response_k$", re.IGNORECASE)

Choose = Callable[[list[str]], list[str]]
"""From a table's columns, those to read."""


def kind_of(file: io.BufferedReader) -> str | None:
    return next((kind for magic, kind in _MAGIC.items() if file.peek(8).startswith(magic)), None)


def records(
    kind: str, file: io.BufferedReader, name: str, choose: Choose
) -> Iterator[tuple[str, object]]:
    """Each row and its place. The columns that were not chosen have the value `...`."""
    import pyarrow

    try:
        columns, fields, batches = _batches(kind, file, choose)
        # One at a time: many rows may share a long value.
        rows = (row for each in batches for row in zip(*map(each.column, fields), strict=True))
        for number, row in enumerate(rows, 1):
            values = zip(fields, (_without_nulls(each.as_py()) for each in row), strict=True)
            yield f"{name}, row {number}", dict.fromkeys(columns, ...) | dict(values)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise OperatorError(f"{name} is damaged or cut short ({error}); fetch it again") from None


def no_field(place: str, field: str, present: Collection[str]) -> OperatorError:
    if key := next(filter(_OF_PAIRS.search, present), None):
        return OperatorError(
            f"{place} has {key[:40]!r}: these are preference pairs, for DPO, which we do not do; "
            "to fine-tune on the better answers, write them as messages, as in docs/data.md"
        )
    return OperatorError(
        f"{place} has no field {field!r}; name one of {str(list(present))[:200]} with "
        "--text-field, or pass --as-text. Chats have messages, conversations, prompt and "
        "completion, or instruction and output"
    )


def _without_nulls(value: Any) -> Any:
    """Drops the nulls with which a table pads a nested field to the keys of all rows."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value


def _batches(
    kind: str, file: io.BufferedReader, choose: Choose
) -> tuple[list[str], list[str], Iterable[Any]]:
    from pyarrow import ipc, parquet

    table: Any
    if kind == PARQUET:
        columns = (table := parquet.ParquetFile(file)).schema_arrow.names
    else:
        table = (ipc.open_file if kind == ARROW_FILE else ipc.open_stream)(file)
        columns = table.schema.names
    fields = choose(columns)
    if kind == ARROW_FILE:
        return columns, fields, map(table.get_batch, range(table.num_record_batches))
    if kind == PARQUET:
        options: dict[str, Any] = {"buffer_size": 2**20, "pre_buffer": False}
        options["read_dictionary"] = [f for f in fields if _is_repetitive(table.metadata, f)]
        table = parquet.ParquetFile(file, **options).iter_batches(_PARQUET_ROWS, columns=fields)
    return columns, fields, table


def _is_repetitive(metadata: Any, field: str) -> bool:
    """Whether rows may share long values. Read as a dictionary, each is held once; but then a
    whole row group's are held, which only a small one allows."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = (group.column(n) for group in groups for n in range(group.num_columns))
    ours = [chunk for chunk in chunks if chunk.path_in_schema == field]
    return bool(ours) and all(chunk.total_uncompressed_size < _DICTIONARY_BYTES for chunk in ours)
