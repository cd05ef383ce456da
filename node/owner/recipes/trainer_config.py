"""Another trainer's config, read so that each key ends up carried over, ignored or refused."""

import copy
import difflib
import json
from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from protocol.base.errors import OperatorError

Size = Annotated[int, Field(ge=1, le=2**40)]
Count = Annotated[int, Field(ge=0, le=2**40)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(ge=0, lt=1)]

_REQUIRED: Any = object()


class TrainerConfig:
    """A view of one section. Keys are dotted paths, and null is the same as absent."""

    def __init__(self, document: Mapping[str, Any], source: str) -> None:
        self.carried: dict[str, Any] = {}
        self._source = source
        self._values = dict(_leaves(document, ""))
        self._asked: set[str] = set()
        self._harmless: set[str] = set()
        self._prefix = ""

    def section(self, key: str) -> "TrainerConfig":
        view = copy.copy(self)
        view._prefix = f"{self._prefix}{key}."
        return view

    def sections(self, key: str) -> list["TrainerConfig"]:
        """The entries of a list of sections; one section counts as a list of one."""
        views: list[TrainerConfig] = []
        while self.has(f"{key}.{len(views)}"):
            views.append(self.section(f"{key}.{len(views)}"))
        return views or ([self.section(key)] if self.section(key)._paths() else [])

    def has(self, key: str) -> bool:
        return self._prefix + key in self._values or bool(self.section(key)._paths())

    def take(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        path = self._prefix + key
        self._asked.add(path)
        if path not in self._values:
            if self.has(key):
                raise OperatorError(f"{self._source}: {path} is a section; give it one value")
            if default is _REQUIRED:
                raise OperatorError(f"{self._source}: {path} is missing; add it")
            return default
        if isinstance(self._values[path], bool) and kind is not bool:
            raise self.refusal(key, "but it is no switch; give it a value")
        try:
            self.carried[path] = TypeAdapter(kind).validate_python(self._values[path])
        except ValidationError as error:
            wanted = error.errors()[0]["msg"].removeprefix("Input ")
            raise self.refusal(key, f"but {wanted}") from None
        return self.carried[path]

    def choose(self, key: str, choices: Collection[str], default: str = _REQUIRED) -> Any:
        """One of `choices`, which the config may write in any case."""
        name = self.take(key, str, default).lower()
        if name not in choices:
            raise self.refusal(key, f"which we cannot honour; we have {', '.join(choices)}")
        return name

    def require(self, key: str, only: object, *, default: object = _REQUIRED) -> None:
        """For a setting of which we have one value. `default` is the other trainer's."""
        path = self._prefix + key
        self._asked.add(path)
        absent = only if default is _REQUIRED else default
        if only is None:
            differs = self.has(key)
        else:
            kind = float if type(only) is int else type(only)
            differs = _folded(self.take(key, kind, absent)) != _folded(only)
        if differs:
            cure = "remove it" if only is None else f"only {json.dumps(only)} is possible"
            raise self.refusal(key, f"which we cannot honour; {cure}")
        if path in self.carried:
            self.carried[path] = only

    def ignore(self, *keys: str) -> None:
        """Vouch that these do not change the model."""
        for key in keys:
            self._harmless |= {self._prefix + key, *self.section(key)._paths()}

    def refuse_the_rest(self) -> None:
        """In a section that defines the model, a key that we do not know may change it."""
        known = self._asked | self._harmless
        for path in self._paths():
            if path not in known:
                absent = [name.removeprefix(self._prefix) for name in known - self._values.keys()]
                key = path.removeprefix(self._prefix)
                close = difflib.get_close_matches(key, absent, n=1, cutoff=0.8)
                cure = f"did you mean {close[0]}?" if close else "remove it if it does not"
                raise self.refusal(key, f"an unknown setting that may change the model; {cure}")

    def ignored(self) -> list[str]:
        return [path for path in self._paths() if path not in self.carried]

    def refusal(self, key: str, why: str) -> OperatorError:
        path = self._prefix + key
        value = json.dumps(self._values.get(path), ensure_ascii=False)[:60]
        if path not in self._values:
            value = "set" if self.has(key) else "left at its trainer's default"
        return OperatorError(f"{self._source}: {path} is {value}, {why}")

    def _paths(self) -> list[str]:
        return [path for path in self._values if path.startswith(self._prefix)]


def _leaves(value: object, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for key, child in value.items():
            yield from _leaves(child, f"{path}.{key}" if path else str(key))
    elif value is not None:
        yield path, value


def _folded(value: object) -> object:
    return value.lower() if isinstance(value, str) else value
