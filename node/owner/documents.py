"""JSON or YAML that a person wrote or pasted, told by content, as plain data of bounded size."""

import json
import re
from collections import Counter
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml
from yaml.constructor import ConstructorError

from node.owner.pasting import readings
from protocol.base.errors import OperatorError
from protocol.spec.signed import NUMBER

MAX_BYTES = 32 * 2**20
"""Room for the training log of a long run."""
MAX_YAML_CHARACTERS = 2**20
MAX_DEPTH = 32
MAX_ALIASES = 200
MAX_ALIASED_VALUES = 200_000

# A brace before a bare word opens YAML's flow style. Broken JSON must not be retried as YAML,
# which would take a // comment for part of a key.
_JSON = re.compile(r"\s*(?:\[|/[/*]|\{(?!\s*[A-Za-z_#']))")
_TAG = "tag:yaml.org,2002:"


def read_document(path: Path) -> object:
    try:
        with path.open("rb") as file:
            return parse_document(file.read(MAX_BYTES + 1), str(path))
    except OSError as error:
        raise OperatorError(f"cannot read {path}: {error.strerror}; check the path") from None


def parse_document(data: bytes, source: str) -> object:
    """Dicts with text keys, lists and scalars. `source` names the data in messages."""
    if len(data) > MAX_BYTES:
        raise OperatorError(f"{source} is over {MAX_BYTES >> 20} MiB; give a config file instead")
    documents, errors = [], []
    try:
        texts = readings(data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise OperatorError(f"{source}, line {line} is not UTF-8 text; save it as UTF-8") from None
    for text in texts:
        try:
            documents.append(_parse(text))
        except (yaml.YAMLError, ValueError, KeyError, RecursionError) as error:
            errors.append(error)
    if not documents:
        raise OperatorError(source + _describe(errors[0]))
    if documents[0] != documents[-1]:
        raise OperatorError(f"{source}: its line numbers hide the indentation; remove them")
    if documents[0] is None:
        raise OperatorError(f"{source} is empty; give a JSON or YAML file with settings in it")
    return documents[0]


def _parse(text: str) -> object:
    if _JSON.match(text):
        document = json.loads(text, object_pairs_hook=_each_key_once)
    elif len(text) > MAX_YAML_CHARACTERS:
        raise ValueError("it is not JSON, and too long for a YAML config (over 1 MiB)")
    else:
        document = yaml.load(text, _Loader)
    pending, room = [(document, 0)], max(len(text), MAX_ALIASED_VALUES)
    while pending:
        value, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise RecursionError
        if (room := room - 1) < -1:
            raise ValueError(f"its aliases make over {MAX_ALIASED_VALUES:,} values; shorten it")
        if isinstance(value, dict | list):
            children = value.values() if isinstance(value, dict) else value
            pending.extend((child, depth + 1) for child in children)
    return document


def _describe(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return (
            f", line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}); look for "
            "a comment, a spare comma, curly quotes or a missing end"
        )
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        problem = ", ".join(filter(None, (error.context, error.problem)))
        problem = "YAML allows no tab here; use spaces" if "'\\t'" in problem else problem
        return f", line {error.problem_mark.line + 1}: not valid YAML: {problem}"
    if isinstance(error, yaml.reader.ReaderError):
        return " is binary, or has a control character; give a JSON or YAML text"
    if isinstance(error, RecursionError):
        return f" is nested over {MAX_DEPTH} deep; flatten it"
    return f" cannot be read: {error}"


def _each_key_once(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(mapping := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} stands twice; keep one")
    return mapping


class _Loader(yaml.SafeLoader):
    """JSON's values only. Unlike in YAML 1.1, 1e-08 is a number, 010 is ten, and 1:30 and dates
    are text. Unlike in YAML 1.2, `yes` and `no` are flags, as trainers' configs expect."""

    aliases = 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        self.aliases += self.check_event(yaml.AliasEvent)
        if self.aliases > MAX_ALIASES:
            raise ValueError(f"it has over {MAX_ALIASES} aliases; write the values out")
        return super().compose_node(parent, index)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        """Keys are text, as in JSON. A key may override a merged one, but not stand twice."""
        if not isinstance(node, yaml.MappingNode):
            raise _refusal(node, "expected keys and values")
        merged: dict[Hashable, Any] = {}
        own: dict[Hashable, Any] = {}
        for key, value in node.value:
            name, built = self.construct_scalar(key), self.construct_object(value, deep=True)
            if key.tag == _TAG + "merge":
                for base in built if isinstance(built, list) else [built]:
                    if not isinstance(base, dict):
                        raise _refusal(value, "only keys and values can be merged")
                    merged = base | merged
            elif name in own:
                raise _refusal(key, f"the key {name!r} stands twice; keep one")
            else:
                own[name] = built
        return merged | own

    def construct_scalar(self, node: yaml.ScalarNode | yaml.MappingNode) -> str:
        text = str(super().construct_scalar(node))
        if not getattr(node, "style", None) and re.match("[\u2018\u2019\u201c-\u201e]", text):
            raise _refusal(node, f"{text} has curly quotes; type straight ones")
        return text

    def construct_decimal(self, node: yaml.ScalarNode) -> int:
        return int(self.construct_scalar(node).replace("_", ""))


def _refusal(node: yaml.Node, problem: str) -> ConstructorError:
    return ConstructorError(problem=problem, problem_mark=node.start_mark)


_Loader.yaml_implicit_resolvers = {
    first: [each for each in resolvers if each[0].endswith(("bool", "null", "merge"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(_TAG + "int", re.compile(r"[-+]?[0-9][0-9_]{0,99}$"), None)
_Loader.add_implicit_resolver(_TAG + "float", NUMBER, None)
_Loader.add_constructor(_TAG + "int", _Loader.construct_decimal)
# Trainers that save their settings with yaml.dump leave this tag on betas.
_Loader.yaml_constructors[_TAG + "python/tuple"] = _Loader.construct_yaml_seq
for _kind in ("binary", "timestamp", "set", "omap", "pairs"):
    del _Loader.yaml_constructors[_TAG + _kind]
