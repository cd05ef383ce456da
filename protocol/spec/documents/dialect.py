"""The YAML that we read and write: JSON's values only, with numbers as people mean them."""

import re
from collections.abc import Hashable
from typing import Any

import yaml
from yaml.constructor import ConstructorError

MAX_ALIASES = 200

_TAG = "tag:yaml.org,2002:"
# YAML 1.1 takes 1e-08 for text, 010 for eight and 1:30 for ninety.
_INTEGER = re.compile(r"[-+]?[0-9][0-9_]{0,99}$")
_FLOAT = re.compile(
    r"(?:[-+]?(?:[0-9][0-9_]*(?:\.[0-9_]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
    r"|[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN))$"
)
_CURLY_QUOTES = ("\u201c", "\u201d", "\u2018", "\u2019", "\u201e")


class _Loader(yaml.SafeLoader):
    aliases = 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        if self.check_event(yaml.AliasEvent):
            self.aliases += 1
            if self.aliases > MAX_ALIASES:
                raise yaml.YAMLError(f"it has over {MAX_ALIASES} aliases; write the values out")
        return super().compose_node(parent, index)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        """Keys are text, as in JSON. A key may override a merged one, but not stand twice."""
        if not isinstance(node, yaml.MappingNode):
            raise _refusal(node, "expected keys and values")
        merged: dict[Hashable, Any] = {}
        own: dict[Hashable, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _refusal(key, "a key must be plain text")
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
        if isinstance(node, yaml.ScalarNode) and not node.style and text.startswith(_CURLY_QUOTES):
            raise _refusal(node, f"{text} has curly quotes; type straight ones")
        return text

    def construct_decimal(self, node: yaml.ScalarNode) -> int:
        return int(self.construct_scalar(node).replace("_", ""))

    def construct_tuple(self, node: yaml.SequenceNode) -> list[Any]:
        return self.construct_sequence(node, deep=True)

    def refuse_tag(self, node: yaml.Node) -> None:
        raise _refusal(node, f"the tag {node.tag} is not plain data; write the value without it")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        """Escaped rather than folded, so that a value is always one line."""
        return self.represent_scalar(_TAG + "str", data, None if data.isprintable() else '"')


def _refusal(node: yaml.Node, problem: str) -> ConstructorError:
    return ConstructorError(problem=problem, problem_mark=node.start_mark)


def _set_up() -> None:
    kept = {_TAG + kind for kind in ("bool", "null", "merge")}
    _Loader.yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag in kept]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    # The dumper quotes whatever either dialect would take for a number.
    for side in (_Loader, _Dumper):
        side.add_implicit_resolver(_TAG + "int", _INTEGER, list("-+0123456789"))
        side.add_implicit_resolver(_TAG + "float", _FLOAT, list("-+0123456789."))
    _Dumper.add_representer(str, _Dumper.represent_str)
    _Loader.add_constructor(_TAG + "int", _Loader.construct_decimal)
    # Trainers that save their settings with yaml.dump leave this tag on betas.
    _Loader.add_constructor(_TAG + "python/tuple", _Loader.construct_tuple)
    for kind in ("binary", "timestamp", "set", "omap", "pairs"):
        _Loader.add_constructor(_TAG + kind, _Loader.refuse_tag)


_set_up()


def load_yaml(text: str) -> object:
    return yaml.load(text, Loader=_Loader)


def dump_yaml(document: object, *, inline: bool = False) -> str:
    text: str = yaml.dump(
        document, Dumper=_Dumper, sort_keys=False, default_flow_style=inline, width=2**20
    )
    return text.removesuffix("...\n")
