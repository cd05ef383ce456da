"""Chat and instruction records, told by their keys, as conversations or plain completions."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

MAX_MESSAGES = 1024

FORMS = {
    "messages": ("messages",),
    "ShareGPT": ("conversations",),
    "prompt and completion": ("prompt", "completion"),
    "Alpaca": ("instruction", "output"),
}
"""The keys that each must have, in the order in which they are tried."""
OPTIONAL_KEYS = ("input", "system", "tools", "chat_template_kwargs")

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
_ROLES |= {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant"}
_ROLES |= {"observation": "tool", "function": "tool"}
_SWITCHES = ("weight", "train", "training")
"""How OpenAI's and axolotl's files keep one answer out of the loss."""

Message = dict[str, Any]


class BadRecordError(Exception):
    """Says what is wrong with the record. Whoever catches it knows the place."""


@dataclass(frozen=True)
class Record:
    """As it stands in its file."""

    place: str
    form: str
    values: dict[str, Any]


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


def form_of(keys: Collection[str]) -> str | None:
    return next((form for form, needed in FORMS.items() if all(k in keys for k in needed)), None)


def parse(record: Record) -> Chat | Completion:
    values, prompt = record.values, list[Any]()
    if missing := [key for key in FORMS[record.form] if key not in values]:
        raise BadRecordError(f"it has no {missing[0]!r}, as the file's first record has")
    if record.form == "prompt and completion":
        if isinstance(values["prompt"], str) and isinstance(values["completion"], str):
            return Completion(values["prompt"], _answer(values, "completion"))
        if not isinstance(values["prompt"], list) or not isinstance(values["completion"], list):
            raise BadRecordError("'prompt' and 'completion' must both be text, or both be messages")
        prompt, given = values["prompt"], values["prompt"] + values["completion"]
    elif record.form == "Alpaca":
        asked = "\n\n".join(filter(str.strip, (_text(values, k) for k in ("instruction", "input"))))
        given = [{"role": "user", "content": asked}]
        given.append({"role": "assistant", "content": _answer(values, "output")})
    else:
        given = _decoded(values, FORMS[record.form][0], list)
    if len(given) > MAX_MESSAGES:
        raise BadRecordError(f"it has over {MAX_MESSAGES:,} messages")
    messages = [_message(each, number) for number, each in enumerate(given, 1)]
    answers = [
        index
        for index, message in enumerate(messages)
        if index >= len(prompt) and message["role"] == "assistant" and _is_trained(given[index])
    ]
    if not answers:
        raise BadRecordError("it has no message of the assistant to train on")
    is_completion = bool(prompt) and len(given) == len(prompt) + 1
    system = _text(values, "system") if record.form in ("Alpaca", "ShareGPT") else ""
    if system and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
        answers = [index + 1 for index in answers]
    variables = _decoded(values, "chat_template_kwargs", dict)
    variables = {key: value for key, value in variables.items() if value is not None}
    if tools := _decoded(values, "tools", list):
        variables["tools"] = tools
    return Chat(messages, answers, variables, is_completion)


def _message(given: object, number: int) -> Message:
    if not isinstance(given, dict):
        raise BadRecordError(f"message {number} is not an object with a role and a content")
    # In a table, each message has the keys of all the others, as nulls.
    message = {k: v for k, v in given.items() if v is not None and k not in _SWITCHES}
    role = message.pop("role", message.pop("from", None))
    content = message.pop("content", message.pop("value", None))
    if not isinstance(role, str) or role.lower() not in _ROLES:
        raise BadRecordError(
            f"message {number} has the role {str(role)[:40]!r}, which is none of system, user, "
            "assistant and tool"
        )
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise BadRecordError(f"the content of message {number} is missing, or is not text")
    return {"role": _ROLES[role.lower()], "content": content, **message}


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _is_trained(message: Message) -> bool:
    return all(message.get(key) != 0 for key in _SWITCHES)


def _text(values: dict[str, Any], key: str) -> str:
    if not isinstance(text := values.get(key), str | None):
        raise BadRecordError(f"{key!r} is not text")
    return text or ""


def _answer(values: dict[str, Any], key: str) -> str:
    if not (text := _text(values, key)).strip():
        raise BadRecordError(f"{key!r} is empty")
    return text


def _decoded(values: dict[str, Any], key: str, kind: type) -> Any:
    """A table's cell holds a list or an object as JSON."""
    value = values.get(key) or kind()
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise BadRecordError(f"{key!r} is text that is not JSON") from None
    if not isinstance(value, kind):
        raise BadRecordError(f"{key!r} is not {'a list' if kind is list else 'an object'}")
    return value
