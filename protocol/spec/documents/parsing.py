"""JSON or YAML, told by content, into plain data of bounded size."""

import json
import re
from pathlib import Path

import yaml

from protocol.base.errors import OperatorError
from protocol.spec.documents.dialect import load_yaml
from protocol.spec.documents.text import decode, readings

MAX_BYTES = 32 * 2**20
"""Room for the training log of a long run."""
MAX_YAML_CHARACTERS = 2**20
MAX_DEPTH = 32
MAX_YAML_VALUES = 200_000
"""Counted with every alias written out."""

# A brace before a bare word opens YAML's flow style. Broken JSON must not be retried as YAML,
# which would take a // comment for part of a key.
_JSON = re.compile(r"\s*(?:\[|/[/*]|\{(?!\s*[A-Za-z_#']))")


def read_document(path: Path) -> object:
    return parse_document(read_bytes(path), str(path))


def read_bytes(path: Path) -> bytes:
    """Enough of a file to parse it, or to see that it is too large."""
    try:
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise OperatorError(f"cannot read {path}: {error.strerror}; check the path") from None


def parse_document(data: bytes, source: str) -> object:
    """Dicts with text keys, lists and scalars. `source` names the data in messages."""
    if len(data) > MAX_BYTES:
        raise OperatorError(f"{source} is over {MAX_BYTES >> 20} MiB; give a config file instead")
    documents, errors = [], []
    for text in readings(decode(data, source)):
        try:
            documents.append(_parse(text, source))
        except OperatorError as error:
            errors.append(error)
    if not documents:
        raise errors[0]
    if documents[0] != documents[-1]:
        raise OperatorError(f"{source}: its line numbers hide the indentation; remove them")
    if documents[0] is None:
        raise OperatorError(f"{source} is empty; give a JSON or YAML file with settings in it")
    return documents[0]


def _parse(text: str, source: str) -> object:
    try:
        if _JSON.match(text):
            document, max_values = _parse_json(text, source), len(text)
        else:
            document, max_values = _parse_yaml(text, source), MAX_YAML_VALUES
    except RecursionError:
        raise _too_deep(source) from None
    except (ValueError, KeyError) as error:
        raise OperatorError(f"{source} has a value that cannot be read: {error}") from None
    _check_size(document, source, max_values)
    return document


def _parse_json(text: str, source: str) -> object:
    def without_duplicates(pairs: list[tuple[str, object]]) -> dict[str, object]:
        mapping: dict[str, object] = {}
        for key, value in pairs:
            if key in mapping:
                raise OperatorError(f"{source}: the key {key!r} stands twice; keep one")
            mapping[key] = value
        return mapping

    try:
        return json.loads(text, object_pairs_hook=without_duplicates)
    except json.JSONDecodeError as error:
        raise OperatorError(
            f"{source}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}); "
            + _json_cure(text[: error.pos].rstrip(), text[error.pos :].strip(), error.msg)
        ) from None


def _json_cure(before: str, after: str, problem: str) -> str:
    if not after or problem.startswith("Unterminated"):
        return "the file is cut short, so copy it again"
    if after.startswith(("//", "/*", "#")):
        return "remove the comment"
    if after.startswith((",", "}", "]")) and (before.endswith(",") or after[0] == ","):
        return "remove the spare comma"
    if after.startswith(("'", "\u201c", "\u201d", "\u2018")):
        return "use straight double quotes"
    return f"mend it at {after[:20]!r}"


def _parse_yaml(text: str, source: str) -> object:
    if len(text) > MAX_YAML_CHARACTERS:
        raise OperatorError(f"{source} is not JSON, and too long for a YAML config (over 1 MiB)")
    try:
        return load_yaml(text)
    except yaml.MarkedYAMLError as error:
        place = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, (error.context, error.problem)))
        if "'\\t'" in problem:
            problem = "YAML allows no tab here; use spaces"
        raise OperatorError(f"{source}{place}: not valid YAML: {problem}") from None
    except yaml.YAMLError as error:
        raise OperatorError(f"{source}: not valid YAML: {str(error).splitlines()[0]}") from None


def _check_size(document: object, source: str, max_values: int) -> None:
    pending = [(document, 0)]
    while pending:
        value, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise _too_deep(source)
        if isinstance(value, dict | list):
            max_values -= len(value)
            if max_values < 0:
                raise OperatorError(
                    f"{source} holds over {MAX_YAML_VALUES:,} values once its aliases are "
                    "written out; shorten it"
                )
            children = value.values() if isinstance(value, dict) else value
            pending.extend((child, depth + 1) for child in children)


def _too_deep(source: str) -> OperatorError:
    return OperatorError(f"{source} is nested over {MAX_DEPTH} deep; flatten it")
