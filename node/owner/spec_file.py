"""A run spec as its owner writes it, with each mistake explained."""

import dataclasses
import difflib
import json
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_args, get_type_hints

from pydantic import BaseModel, ValidationError

from node.owner.documents import read_document
from protocol.base.errors import OperatorError
from protocol.spec import LATEST_VERSION, RunSpec
from protocol.spec.signed import Document
from protocol.upgrade.spec import upgrade_spec

log = logging.getLogger(__name__)

_MAX_PROBLEMS = 5
_UNKNOWN_KEY = ("extra_forbidden", "unexpected_keyword_argument")
_PATTERNS = {
    "name": "1 to 40 letters, digits, _ or -",
    "repo": "a Hub repo, as in owner/name",
    "owner": "a hotkey's SS58 address",
    "coordinators": "a hotkey's SS58 address",
    "manifest": "a SHA-256 digest, 64 hex digits",
}


def load_spec(path: Path) -> RunSpec:
    """Read a spec. Its relative paths start from the file's folder."""
    spec = validate_spec(read_document(path), str(path))
    folder = path.absolute().parent
    path_of_data = spec.data.path and str(_locate(spec.data.path, folder))
    tokenizer, start_from = (_if_local(n, folder) for n in (spec.data.tokenizer, spec.start_from))
    data = spec.data.model_copy(update={"path": path_of_data, "tokenizer": tokenizer})
    return spec.model_copy(update={"data": data, "start_from": start_from})


def validate_spec(document: object, source: str) -> RunSpec:
    if not isinstance(document, dict) or not document.keys() & {"name", "model"}:
        raise OperatorError(
            f"{source} is not a run spec, which has a name and a model; "
            "`node init SOURCE --out run.yaml` writes one"
        )
    # A section whose every line is commented out reads as null.
    sections = {key for key, kind in _fields(RunSpec).items() if _fields(kind)}
    given = {k: v for k, v in document.items() if v is not None or k not in sections}
    given = in_todays_terms(given, source)
    if given.get("version") == str(LATEST_VERSION):  # like any other number in quotes
        given["version"] = LATEST_VERSION
    try:
        spec = RunSpec.model_validate(given)
    except ValidationError as error:
        problems = [_explain(problem) for problem in error.errors()]
    except OperatorError as error:
        problems = [str(error)]
    else:
        problems = [*_flags_taken_as_numbers(given, spec.model_dump(), ""), *_check_model(spec)]
        if not problems:
            return spec
    if len(problems) > _MAX_PROBLEMS:
        problems[_MAX_PROBLEMS:] = [f"and {len(problems) - _MAX_PROBLEMS} more"]
    separator = " " if len(problems) == 1 else "\n  "
    raise OperatorError(f"{source}:{separator}{separator.join(problems)}")


def in_todays_terms(document: Document, source: str) -> Document:
    """A spec, or some of one, that may have been written for an earlier release."""
    document, changes = upgrade_spec(document)
    if changes:
        log.warning("%s is for an earlier release, and is read like this: %s", source, changes)
    return document


def _if_local(name: str | None, folder: Path) -> str | None:
    """What is not there, and is not spelled as a path, is a Hub model's name."""
    if name and (name.startswith((".", "~")) or _locate(name, folder).is_dir()):
        return str(_locate(name, folder))
    return name


def _locate(name: str, folder: Path) -> Path:
    try:
        return (folder / Path(name).expanduser()).resolve()
    except (RuntimeError, ValueError, OSError) as error:
        raise OperatorError(f"{name!r} is not a usable path ({error}); correct it") from None


def _check_model(spec: RunSpec) -> Iterator[str]:
    if not isinstance(spec.model.get("model_type"), str):
        yield "model.model_type is missing; name a transformers family, such as llama"
    try:
        json.dumps(spec.model, allow_nan=False)
    except (TypeError, ValueError):
        yield "model holds NaN, infinity or something else that config.json cannot; remove it"


def _flags_taken_as_numbers(given: object, read: object, path: str) -> Iterator[str]:
    """pydantic reads `clip_norm: false` as 0.0, which is not what its writer meant."""
    if isinstance(given, bool) and not isinstance(read, bool):
        yield f"{path} is {str(given).lower()}, but should be a number"
    elif isinstance(given, dict) and isinstance(read, dict):
        for key in filter(read.__contains__, given):
            yield from _flags_taken_as_numbers(given[key], read[key], f"{path}.{key}".lstrip("."))


def _explain(problem: Mapping[str, Any]) -> str:
    keys = [str(key) for key in problem["loc"]]
    path, kind = ".".join(keys), problem["type"]
    if kind in _UNKNOWN_KEY:
        return f"unknown key {path}; {_suggest(keys)}"
    if kind == "missing":
        return f"{path} is missing; add it"
    if kind == "value_error":
        return f"{path}: {problem['ctx']['error']}".removeprefix(": ")
    wanted = problem["msg"].removeprefix("Input ").removeprefix("String ")
    if kind == "string_pattern_mismatch":
        wanted = next((f"should be {_PATTERNS[k]}" for k in keys if k in _PATTERNS), wanted)
    elif kind in ("model_type", "dataclass_type", "dict_type"):
        wanted = "should be a section of indented keys"
    elif kind == "tuple_type":
        wanted = "should be a list, as in [a, b]"
    value = json.dumps(problem["input"], default=str, ensure_ascii=False)[:60]
    return f"{path} is {value}, but {wanted}"


def _suggest(keys: list[str]) -> str:
    *section, key = keys
    if keys == ["lora", "modules_to_save"]:
        return (
            "remove it: the rows of special tokens that the base never trained are trained anyway, "
            "and lora.trainable_token_indices takes other tokens' ids"
        )
    known = list(_paths(RunSpec, ()))
    siblings = [path[-1] for path in known if list(path[:-1]) == section]
    elsewhere = [".".join(path) for path in known if path[-1] == key]
    close = difflib.get_close_matches(key.lower(), siblings, n=1)
    initials = [name for name in siblings if key == "".join(w[0] for w in name.split("_"))]
    if guesses := elsewhere or close or initials:
        return f"did you mean {' or '.join(guesses)}?"
    return f"remove it, or use one of {', '.join(siblings)}"


def _paths(kind: object, prefix: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    for name, inner in _fields(kind).items():
        yield (*prefix, name)
        yield from _paths(inner, (*prefix, name))


def _fields(kind: object) -> dict[str, object]:
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        return {name: field.annotation for name, field in kind.model_fields.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return get_type_hints(kind)
    return next(filter(None, map(_fields, get_args(kind))), {})
