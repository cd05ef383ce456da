"""The bytes of `run.yaml` as its owner signs it. Their digest is the run's id.

Every peer must find the same meaning in them, so the reader takes only what the writer could
have written. Files that people write by hand are read by `node.owner.spec_file`.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import yaml
from pydantic import ValidationError

from protocol.base.errors import InvalidError
from protocol.base.schema import as_reason, first_problem
from protocol.spec.run_spec import RunSpec

Document = dict[str, Any]

NUMBER = re.compile(
    r"(?:[-+]?(?:[0-9][0-9_]*(?:\.[0-9_]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
    r"|[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN))$"
)
"""What people take for a number, as in 1e-08, which PyYAML takes for text."""


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        """Escaped, so that a value is one line; and quoted if it looks like a number."""
        style = '"' if not data.isprintable() else "'" if NUMBER.match(data) else None
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)


def dump_yaml(document: object, *, inline: bool = False) -> str:
    return yaml.dump(
        document, Dumper=_Dumper, sort_keys=False, default_flow_style=inline, width=2**20
    )


def dump_spec(spec: RunSpec) -> bytes:
    """Every default is written out, so that a later release's defaults cannot change the run."""
    return dump_yaml(spec.model_dump(mode="json")).encode()


def parse_signed_spec(data: bytes, adapt: Callable[[Document], Document] = dict) -> RunSpec:
    """`adapt` is given the document before it is checked."""
    document = adapt(read_signed(data))
    with _explained():
        plain = json.dumps(document, allow_nan=False, ensure_ascii=False)
        # Only in JSON does pydantic check types strictly, but there it refuses a lone surrogate.
        RunSpec.model_validate_json(plain.encode(errors="replace"), strict=True)
        return RunSpec.model_validate(json.loads(plain))


def read_signed(data: bytes) -> Document:
    with _explained():
        text = data.decode("ascii")
        tokens = _tokens(text)
        document = yaml.safe_load(text)
        # This refuses a key that stands twice, and each spelling on which YAML's versions differ.
        if tokens != _tokens(dump_yaml(document)):
            raise ValueError("a key stands twice, or a value is spelled in another way")
        if not isinstance(document, dict):
            raise TypeError("it has no keys")
        return document


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        problem = f"{first_problem(error)}; if a newer swarm-node launched it, upgrade"
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        problem = as_reason(" ".join(str(error).split()))
    else:
        return
    raise InvalidError(f"run.yaml is not as `node launch` writes it: {problem}")


def _tokens(text: str) -> list[tuple[str, bool]]:
    """Each key and value, and whether it is unquoted."""
    tokens = list(yaml.scan(text))
    if any(isinstance(each, yaml.AnchorToken | yaml.TagToken) for each in tokens):
        raise ValueError("it has an anchor or a tag")
    return [(each.value, each.plain) for each in tokens if isinstance(each, yaml.ScalarToken)]
