"""One message, however a file spells it, as a role, its text, its reasoning and its tool calls."""

import json
from typing import Any

from node.owner.data.chats.calls import read_calls
from node.owner.data.chats.keys import ignoring, present, refuse_media, take_switches
from node.owner.data.chats.records import BadRecordError, Message, decoded

REASONING = "reasoning_content"
"""transformers also hands it to templates as `thinking`."""
CALL = "function_call"

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
_ROLES |= {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai"), "assistant")
_ROLES |= dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool")
_ROLES |= dict.fromkeys((CALL, "tool_call", "tool_calls"), CALL)
_REASONING_KEYS = (REASONING, "thinking", "reasoning", "reasoning_text", "thought", "thoughts")
_CALL_KEYS = ("tool_calls", "function_call", "function_calls", "tool_call")
_PARTS = dict.fromkeys(("text", "input_text", "output_text"), "content")
_PARTS |= dict.fromkeys(("thinking", "reasoning"), REASONING)


def read_message(
    given: object, owner: str, ignored: tuple[str, ...]
) -> tuple[Message, bool | None, bool]:
    """The message, what it says of its loss, and whether its role was that of a call. It keeps the
    keys that were not read, and those of its parts."""
    if isinstance(given, str) and given.lstrip().startswith("{"):
        given = decoded(given, owner, dict)
    if not isinstance(given, dict):
        raise BadRecordError(f"{owner} is not an object with a role and a content")
    rest = present(given, ignored)
    role = _role(_take(rest, ("role", "from"), owner), owner)
    refuse_media(rest, owner)
    is_trained = take_switches(rest, owner)
    content = _take(rest, ("content", "value"), owner)
    if content is None:  # It may be there, but blank.
        content = next(
            (v for k in ("content", "value") if isinstance(v := given.get(k), str)), None
        )
    if role == "tool" and not (isinstance(content, str | None) or _has_parts(content)):
        content = json.dumps(content, ensure_ascii=False, default=str)
    message = {"role": "assistant" if role == CALL else role, "content": content}
    message[REASONING] = _take(rest, _REASONING_KEYS, owner)
    if (calls := _take(rest, _CALL_KEYS, owner)) and (calls := read_calls(calls, owner)):
        message["tool_calls"] = calls
    if isinstance(content, list) and (role != CALL or _has_parts(content)):
        rest = _join_parts(message, owner, ignored, is_trained is not False) | rest
    if role == CALL and "tool_calls" not in message:
        _read_call_turn(message, owner)
    return _checked(message, owner) | rest, is_trained, role == CALL


def _role(spelled: object, owner: str) -> str:
    if spelled is None:
        raise BadRecordError(f"{owner} has no 'role' or 'from'")
    if not (role := _ROLES.get(str(spelled).strip().lower().replace("-", "_"))):
        raise BadRecordError(
            f"{owner} has the role {str(spelled)[:40]!r}, which is none of system, user, "
            "assistant and tool"
        )
    return role


def _has_parts(content: object) -> bool:
    """A tool's result, and a turn of calls, may be a list of something else."""
    kinds = (*_PARTS, "image", "image_url", "audio", "video")
    return isinstance(content, list) and any(
        isinstance(each, dict) and (each.get("type") in kinds or each.keys() == {"text"})
        for each in content
    )


def _checked(message: Message, owner: str) -> Message:
    if message["content"] is None and "tool_calls" in message:
        message["content"] = ""
    if not isinstance(message["content"], str):
        raise BadRecordError(f"the content of {owner} is missing, or is not text")
    if not isinstance(message[REASONING], str | None):
        raise BadRecordError(f"the reasoning of {owner} is not text")
    thought = (message[REASONING] or "").strip()
    if thought in message["content"].rpartition("</think>")[0]:  # It has none, or has it twice.
        del message[REASONING]
    if message["role"] != "assistant" and len(message) > 2:
        raise BadRecordError(
            f"{owner} has tool calls or reasoning, but is the {message['role']}'s",
            "move them to the assistant's message",
        )
    return message


def _take(values: dict[str, Any], spellings: tuple[str, ...], owner: str) -> Any:
    keys = [key for key in spellings if key in values]
    found = [values.pop(key) for key in keys]
    if any(each != found[0] for each in found[1:]):
        raise BadRecordError(
            f"{owner} has both {keys[0]!r} and {keys[-1]!r}, which differ",
            f"remove one, or {ignoring(keys[-1])}",
        )
    return found[0] if found else None


def _read_call_turn(message: Message, owner: str) -> None:
    """ShareGPT's: the content is the call, perhaps after some reasoning."""
    call, message["content"] = message["content"], ""
    if isinstance(call, str) and call.lstrip().startswith("<think>"):
        thought, end, call = call.partition("</think>")
        message["content"] = thought + end
    message["tool_calls"] = read_calls(call, owner)


def _join_parts(
    message: Message, owner: str, ignored: tuple[str, ...], is_trained: bool
) -> dict[str, Any]:
    """Gives the keys of the parts that were not read."""
    parts, message["content"], rest = message["content"], "", dict[str, Any]()
    for given in parts:
        if isinstance(given, str):
            given = {"text": given}
        part = present(decoded(given, f"a part of {owner}", dict), ignored)
        kind = str(part.pop("type", "text"))
        refuse_media([kind, *part], owner)
        says = take_switches(part, f"a part of {owner}")
        if message["role"] == "assistant" and says not in (None, is_trained):
            raise BadRecordError(
                f"{owner} trains only some of its parts, but an answer is trained whole",
                "make them messages of their own",
            )
        if kind in ("tool_call", "tool_use") and message["role"] == "assistant":
            message.setdefault("tool_calls", []).extend(read_calls(part.get("value", part), owner))
            continue
        keys = ("text", "value", "content", kind)
        text = next((given[key] for key in keys if given.get(key) is not None), None)
        if kind not in _PARTS or not isinstance(text, str):
            raise BadRecordError(f"{owner} has a part of the type {kind[:40]!r} with no text")
        message[_PARTS[kind]] = str(message.get(_PARTS[kind]) or "") + text
        rest |= {k: v for k, v in part.items() if k not in (*keys, *message, "tool_calls")}
    return rest
