"""Chat and instruction records, told by their keys, and the conversations that they stand for."""

import enum
import json
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

MAX_CHARACTERS = 2**22
"""Of a record: a million tokens of English. A longer one is too long without being tokenized."""

FORMS = {
    "messages": ("messages",),
    "ShareGPT": ("conversations",),
    "prompt and completion": ("prompt", "completion"),
    "Alpaca": ("instruction", "output"),
    "conversation": ("conversation",),
    "instruction and response": ("instruction", "response"),
    "glaive": ("chat", "system"),
    "preference pairs": ("chosen",),
}
"""The keys that each must have, in the order in which they are tried."""

Message = dict[str, Any]


class BadRecordError(Exception):
    """Says what is wrong with the record. Whoever catches it knows the place."""

    def __init__(self, cause: str, cure: str = "mend it") -> None:
        super().__init__(cause)
        self.cure = cure


@dataclass(frozen=True)
class Record:
    """As it stands in its file. A table's column that was not read has the value `...`."""

    place: str
    form: str
    values: dict[str, Any]
    ignored: tuple[str, ...] = ()
    """Keys that the user has told us to pass over, in the record and in its messages."""

    @cached_property
    def size(self) -> int:
        """About how many characters it has."""
        size, pending = 0, list(self.values.values())
        for value in pending:
            size += len(value) if isinstance(value, str) else 1
            if isinstance(value, dict | list):
                pending += value.values() if isinstance(value, dict) else value
        return size


@dataclass(frozen=True)
class Completion:
    """Text that goes through no template."""

    prompt: str
    completion: str


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    answers: list[int]
    """Which of the messages are trained."""
    variables: dict[str, Any] = field(default_factory=dict)
    """What else the template is given, such as `tools`."""
    is_completion: bool = False
    """All that follows the prompt for its last message is trained, whatever the template marks."""


class LeftOut(enum.Enum):
    TOO_LONG = enum.auto()
    UNWANTED = enum.auto()
    """The record itself says so, as with KTO's `label: false`."""


def form_of(keys: Collection[str]) -> str | None:
    return next((form for form, needed in FORMS.items() if all(k in keys for k in needed)), None)


def is_blank(value: object) -> bool:
    """What a table holds where a record has nothing. pandas writes NaN."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value != value or value == [] or value == {}


def decoded(value: object, name: str, kind: Any) -> Any:
    """A list or an object, which a table's cell, and many a file, holds as JSON, even twice."""
    while isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise BadRecordError(f"{name} is text that is not JSON") from None
    if value is None and isinstance([], kind):
        return []
    if not isinstance(value, kind):
        raise BadRecordError(f"{name} is not {'a list' if kind is list else 'an object'}")
    return value
