"""A model that a private run's members bring themselves. The run knows only its tensors' names,
shapes and kinds, which is enough to merge, store and replay it, but not to run it.

| Kind | What it is | Where the run keeps it |
|---|---|---|
| trained | a parameter that requires a gradient | the flat weights |
| averaged | a running statistic, such as BatchNorm's | their last tensor, `STATISTICS` |
| counted | a whole number that steps raise | the same |
| frozen | what never changes, and each member is given | the base file |
| checked | what each member's code must compute alike | the base file |

Version 1 lists the trained tensors alone, and leaves the others to each member.
"""

import math
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Final, Literal, get_args

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from protocol.base.errors import InvalidError, OperatorError

MODEL_TYPE = "custom"
VERSION: Final = 2
MAX_TENSORS = 8192
MAX_NAME = 256
MAX_VALUES = 2**40
MAX_STATISTICS = 2**25
"""They travel as one part, which is then 128 MiB."""
STATISTICS = f"{chr(sys.maxunicode)}statistics"
"""It sorts after every printable name."""

Shapes = Mapping[str, tuple[int, ...]]
Kind = Literal["trained", "averaged", "counted", "frozen", "checked"]


@dataclass(frozen=True)
class Entry:
    """One tensor of a spec. A bare shape stands for a trained one."""

    shape: tuple[int, ...]
    kind: Kind = "trained"
    saved_as: tuple[str, ...] | None = None
    """Its keys in a `state_dict`, if not just its name: several if tied, none if not persistent."""

    @classmethod
    def of(cls, written: Any) -> "Entry":
        given = written if isinstance(written, dict) else {"shape": written}
        fields: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in given.items()}
        return cls(**fields)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def in_spec(self) -> Any:
        if self == Entry(self.shape):
            return list(self.shape)
        keys = {} if self.saved_as is None else {"saved_as": list(self.saved_as)}
        return {"shape": list(self.shape), "kind": self.kind, **keys}


class CustomConfig(PretrainedConfig):
    model_type = MODEL_TYPE
    version: int = 1
    tensors: dict[str, Any] | None = None

    def entries(self, *kinds: Kind) -> dict[str, Entry]:
        """Those of these kinds, or all, sorted by name."""
        found = {name: Entry.of(each) for name, each in sorted((self.tensors or {}).items())}
        return {name: each for name, each in found.items() if each.kind in kinds or not kinds}

    @property
    def statistics(self) -> dict[str, Entry]:
        return self.entries("averaged", "counted")

    @property
    def base(self) -> dict[str, Entry]:
        return self.entries("frozen", "checked")

    @property
    def shapes(self) -> Shapes:
        """Of the flat weights."""
        shapes = shapes_of(self.entries("trained"))
        size = size_of(self.statistics)
        return shapes | {STATISTICS: (size,)} if size else shapes

    def by_name(self, flat: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The flat weights' tensors, with each statistic under its own name."""
        named, entries = dict(flat), self.statistics
        if entries:
            pieces = named.pop(STATISTICS).split([each.size for each in entries.values()])
            for (name, entry), piece in zip(entries.items(), pieces, strict=True):
                named[name] = piece.view(entry.shape)
        return named

    def flat_tensors(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The other way, from a checkpoint, which may hold the rest of the model too."""
        entries, statistics = self.entries(), shapes_of(self.statistics)
        wanted = shapes_of(self.entries("trained")) | statistics
        known = {*entries, *(name for each in entries.values() for name in each.saved_as or ())}
        found = {k: tuple(v.shape) for k, v in stored.items() if k in wanted or k not in known}
        if found.keys() != wanted.keys() or any(found[k] != v for k, v in statistics.items()):
            raise InvalidError(str(first_difference(found, wanted)))
        flat = {name: stored[name] for name in wanted if name not in statistics}
        if statistics:
            flat[STATISTICS] = torch.cat([stored[name].float().flatten() for name in statistics])
        return flat


class CustomTensors(PreTrainedModel):
    """Parameters under any names, and no forward pass."""

    config: CustomConfig

    def __init__(self, config: CustomConfig) -> None:
        super().__init__(config)
        self._shapes = config.shapes
        self.values = nn.ParameterList(map(torch.empty, self._shapes.values()))
        self.post_init()  # type: ignore[no-untyped-call]

    def named_parameters(self, *_: Any, **__: Any) -> Iterator[tuple[str, nn.Parameter]]:
        return zip(self._shapes, self.values, strict=True)

    def init_weights(self) -> None:
        """Only its members' code knows how."""


def parse_custom(config: Mapping[str, Any]) -> CustomConfig:
    tensors, version = config.get("tensors"), config.get("version", 1)
    if type(version) is not int or not 1 <= version <= VERSION:
        raise OperatorError(
            f"this node reads versions 1 to {VERSION} of a custom model, and the spec's "
            "model.version is another; upgrade swarm-node"
        )
    if not (
        isinstance(tensors, dict)
        and len(tensors) <= MAX_TENSORS
        and all(isinstance(name, str) for name in tensors)
        and _is_sound(parsed := CustomConfig(version=version, tensors=dict(tensors)))
    ):
        raise OperatorError(
            f"a custom model's `tensors` map 1 to {MAX_TENSORS:,} names to their shapes, as in "
            "`fc.weight: [10, 64]`; write the spec again with `node.api.write_spec`"
        )
    if (size := size_of(parsed.statistics)) > MAX_STATISTICS:
        raise OperatorError(
            f"the model's averaged tensors have {size:,} values, and a run can average "
            f"{MAX_STATISTICS:,}; keep the largest outside the model that joins"
        )
    return parsed


def shapes_of(entries: Mapping[str, Entry]) -> dict[str, tuple[int, ...]]:
    return {name: each.shape for name, each in entries.items()}


def size_of(entries: Mapping[str, Entry]) -> int:
    return sum(each.size for each in entries.values())


def first_difference(found: Shapes, wanted: Shapes) -> str | None:
    """In flat order, and worded for whoever holds `found`."""
    for name in sorted({*found, *wanted}):
        if name not in found:
            return f"it lacks {name!r}, which has shape {list(wanted[name])} in the run"
        if name not in wanted:
            return f"it has {name!r}, and the run has no such tensor"
        if found[name] != wanted[name]:
            return f"its {name!r} has shape {list(found[name])}, and the run's {list(wanted[name])}"
    return None


def _is_sound(config: CustomConfig) -> bool:
    try:
        entries = config.entries()
    except TypeError:
        return False
    return (
        all(map(_is_tensor, entries, entries.values()))
        and any(each.kind == "trained" for each in entries.values())
        and size_of(entries) <= MAX_VALUES
    )


def _is_tensor(name: str, entry: Entry) -> bool:
    least = 0 if entry.kind in ("frozen", "checked") else 1
    return (
        entry.kind in get_args(Kind)
        and isinstance(entry.shape, tuple)
        and all(type(n) is int and n >= least for n in entry.shape)
        and isinstance(entry.saved_as, tuple | None)
        and all(map(_is_name, (name, *(entry.saved_as or ()))))
    )


def _is_name(name: object) -> bool:
    return isinstance(name, str) and 0 < len(name) <= MAX_NAME and name.isprintable()
