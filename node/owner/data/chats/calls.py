"""Tools and calls of them, however a file spells them, in the form that templates expect.

That is OpenAI's, but with the arguments as an object: `{"type": "function", "function": {...}}`.
"""

import json
import re
from typing import Any

from node.owner.data.chats.records import BadRecordError, decoded, is_blank

GLAIVE_CALL = "<functioncall>"

Call = dict[str, Any]

_QUOTED_ARGUMENTS = re.compile(r"""("arguments":\s*)'(.*)'(\s*\})\s*$""", re.DOTALL)


def read_calls(given: object, owner: str) -> list[Call]:
    """One call, or a list of them."""
    name = f"a tool call of {owner}"
    found = decoded(given, name, list | dict)
    calls = []
    for each in found if isinstance(found, list) else [found]:
        outer, function = _unwrapped(each, name)
        spelled = [key for key in ("arguments", "parameters", "args", "input") if key in function]
        arguments = function.pop(spelled[0]) if spelled else None
        if not spelled and (others := function.keys() - {"name", "id"}):
            raise BadRecordError(f"{name} has {min(others)[:40]!r}, but no 'arguments'")
        if "id" in function:
            outer["id"] = function.pop("id")
        function["arguments"] = (
            {} if is_blank(arguments) else decoded(arguments, f"'arguments' in {name}", dict)
        )
        calls.append(outer | {"function": function})
    return calls


def read_glaive_call(text: str, owner: str) -> list[Call]:
    """What follows `<functioncall>`: JSON, but for the single quotes around its arguments."""
    if quoted := _QUOTED_ARGUMENTS.search(text):
        arguments = json.dumps(quoted[2].replace("\\'", "'"))
        text = text[: quoted.start()] + quoted[1] + arguments + quoted[3]
    return read_calls(text, owner)


def read_tools(given: object) -> list[dict[str, Any]]:
    found = decoded(given, "'tools'", list | dict)
    tools = []
    for each in found if isinstance(found, list) else [found]:
        outer, function = _unwrapped(each, "a tool")
        if isinstance(function.get("parameters"), str):
            function["parameters"] = decoded(function["parameters"] or {}, "'parameters'", dict)
        tools.append(outer | {"function": _without_padding(function)})
    return tools


def drop_padding(call: Call, tools: list[dict[str, Any]]) -> None:
    """JSON that was exported from a table has the arguments of all other calls, as nulls."""
    function = call["function"]
    for tool in (each["function"] for each in tools):
        if tool["name"] == function["name"] and isinstance(tool.get("parameters"), dict):
            declared = tool["parameters"].get("properties", tool["parameters"])
            if isinstance(declared, dict):
                pairs = function["arguments"].items()
                function["arguments"] = {k: v for k, v in pairs if v is not None or k in declared}


def _unwrapped(given: object, name: str) -> tuple[dict[str, Any], dict[str, Any]]:
    outer = {key: each for key, each in decoded(given, name, dict).items() if each is not None}
    if "function" in outer:
        inner = decoded(outer["function"], name, dict)
        function = {key: each for key, each in inner.items() if each is not None}
        outer.setdefault("type", "function")
    else:
        outer, function = {"type": "function"}, {k: v for k, v in outer.items() if k != "type"}
    if not isinstance(function.get("name"), str):
        raise BadRecordError(f"{name} has no 'name'")
    return outer, function


def _without_padding(schema: Any) -> Any:
    """In a JSON schema, a null means something only as a default or a constant."""
    if isinstance(schema, dict):
        kept = (k for k, each in schema.items() if each is not None or k in ("default", "const"))
        return {key: _without_padding(schema[key]) for key in kept}
    return [_without_padding(each) for each in schema] if isinstance(schema, list) else schema
