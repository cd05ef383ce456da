"""A record of any form as one conversation, or as a plain completion."""

import re
from dataclasses import dataclass
from typing import Any

from node.owner.data.chats import keys
from node.owner.data.chats.calls import drop_padding, read_tools
from node.owner.data.chats.messages import REASONING, read_message
from node.owner.data.chats.records import (
    FORMS,
    BadRecordError,
    Chat,
    Completion,
    Message,
    Record,
    decoded,
)

MAX_MESSAGES = 1024

_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_GLAIVE_TURN = re.compile(
    r"(?:^|(?<=\n)|(?<=<\|endoftext\|>) ?)(USER|ASSISTANT|FUNCTION RESPONSE):"
)
_QUESTION_KEYS = {
    "Alpaca": ("instruction", "input"),
    "instruction and response": ("instruction", "input", "context"),
    "preference pairs": ("instruction", "question", "input"),
}
_OWN_KEYS = ("role", "content", "tool_calls", "tool_call_id", REASONING)


@dataclass(frozen=True)
class Parsed:
    content: Chat | Completion
    unread: set[str]
    """Keys that nothing reads, and that are not plainly metadata."""


def parse(record: Record, template: str) -> Parsed | None:
    """None if the record says that it is not to be trained on. A message's other keys go to the
    `template`, and count as read if it names them."""
    if missing := [key for key in FORMS[record.form] if key not in record.values]:
        raise BadRecordError(f"it has no {missing[0]!r}, as the file's first record has")
    rest = keys.present(record.values, record.ignored)
    if keys.is_unwanted(rest):
        return None
    keys.refuse_media((key for key, value in rest.items() if value != "[]"), "it")
    turns = _turns(record.form, rest)
    if isinstance(turns, Completion):
        texts = [turns.prompt, turns.completion]
        if other := next((key for key in keys.SYSTEM_KEYS if key in rest), None):
            raise BadRecordError(
                f"it has {other!r}, but a prompt and completion as text go through no template",
                f"give them as messages, or {keys.ignoring(other)}",
            )
        return Parsed(turns, keys.unread(rest, "it", texts, is_answer=False))
    chat, unread = _chat(*turns, rest, record.ignored)
    texts = [each[key] for each in chat.messages for key in ("content", REASONING) if key in each]
    for number, message in enumerate(chat.messages, 1):
        others = {
            key: value
            for key, value in message.items()
            if key not in _OWN_KEYS
            and (key, message["role"]) != ("name", "tool")
            and not re.search(rf"""[.'"]{re.escape(key)}\b""", template)
        }
        is_answer = message["role"] == "assistant"
        unread |= keys.unread(others, f"message {number}", texts, is_answer=is_answer)
    return Parsed(chat, unread | keys.unread(rest, "it", texts, is_answer=False))


def _turns(form: str, rest: dict[str, Any]) -> tuple[list[Any], list[Any]] | Completion:
    """The messages of the prompt, and then those that may be trained. Takes the keys it reads."""
    if form in ("messages", "ShareGPT", "conversation"):
        name = FORMS[form][0]
        given = decoded(rest.pop(name, []), repr(name), list)
        if rest.get("chosen") == given:  # A set of pairs that also serves for fine-tuning.
            rest |= {key: ... for key in rest if key == "chosen" or keys.REJECTED.fullmatch(key)}
            return [], given
        _refuse_pairs(rest)
        return (given, _as_answer(rest.pop("chosen"))) if "chosen" in rest else ([], given)
    _refuse_pairs(rest)
    if form == "glaive":
        return [], _glaive(rest)
    name = FORMS[form][-1]
    answer = _text(rest, name) if "instruction" in FORMS[form] else _text_or_messages(rest, name)
    if not answer:
        raise BadRecordError(f"{name!r} is empty")
    if name == "chosen" and isinstance(answer, list) and len(answer) > 1:
        return answer[:-1], answer[-1:]  # It has its prompt in it.
    if name == "completion" or (name == "chosen" and "prompt" in rest):
        prompt = _text_or_messages(rest, "prompt")
        if isinstance(prompt, str) and isinstance(answer, str):
            return Completion(prompt, answer)
        if isinstance(prompt, list) and isinstance(answer, list):
            return prompt, answer
        raise BadRecordError(f"'prompt' and {name!r} must both be text, or both be messages")
    asked = "\n\n".join(filter(None, (_text(rest, key) for key in _QUESTION_KEYS[form])))
    if name == "chosen" and not asked:
        raise BadRecordError("it has no 'prompt' or 'instruction' that 'chosen' answers")
    return [], [{"role": "user", "content": asked}, *_as_answer(answer)]


def _refuse_pairs(rest: dict[str, Any]) -> None:
    if rejected := next(filter(keys.REJECTED.fullmatch, rest), None):
        raise BadRecordError(
            f"it has {rejected!r}: these are preference pairs, for DPO, which we do not do",
            f"to fine-tune on the 'chosen' answers alone, {keys.ignoring(rejected)}",
        )


def _as_answer(given: object) -> list[Any]:
    if isinstance(given, str):
        return [{"role": "assistant", "content": given}]
    return given if isinstance(given, list) else [given]


def _glaive(rest: dict[str, Any]) -> list[Any]:
    """A transcript, in which each turn starts with its role."""
    if not isinstance(transcript := _text_or_messages(rest, "chat"), str):
        return transcript
    rest["system"] = _text(rest, "system").removeprefix("SYSTEM:").strip()
    before, *turns = _GLAIVE_TURN.split(transcript)
    if before.strip():
        raise BadRecordError("'chat' does not start with USER: or ASSISTANT:")
    return [
        {"role": role.split()[0], "content": text.strip().removesuffix("<|endoftext|>").strip()}
        for role, text in zip(turns[::2], turns[1::2], strict=True)
    ]


def _history(given: object) -> list[Any]:
    """LLaMA-Factory's pairs of a question and its answer, which it trains too; or messages."""
    found = []
    for each in decoded(given, "'history'", list):
        if isinstance(each, list) and len(each) == 2:
            found += [{"role": "user", "content": each[0]}, *_as_answer(each[1])]
        elif isinstance(each, dict):
            found.append(each)
        else:
            raise BadRecordError("'history' must hold pairs of a question and its answer")
    return found


def _chat(
    prompt: list[Any], given: list[Any], rest: dict[str, Any], ignored: tuple[str, ...]
) -> tuple[Chat, set[str]]:
    history = _history(rest.pop("history", []))
    if len(history) + len(prompt) + len(given) > MAX_MESSAGES:
        raise BadRecordError(f"it has over {MAX_MESSAGES:,} messages", "split it")
    context = len(history) + len(prompt) if prompt else 0
    turns, unread, was_call = list[tuple[Message, bool]](), set[str](), False
    for index, each in enumerate([*history, *prompt, *given]):
        message, says, is_call = read_message(each, f"message {index + 1}", ignored)
        is_trained = message["role"] == "assistant" and index >= context and says is not False
        if says and message["role"] != "assistant":
            unread.add(f"a loss on the {message['role']}'s turns")
        if is_call and was_call and is_trained == turns[-1][1] and not message["content"]:
            turns[-1][0]["tool_calls"] += message["tool_calls"]  # They were made at once.
        elif history and index == len(history) and message["role"] == "system":
            turns.insert(0, (message, False))
        else:
            turns.append((message, is_trained))
        was_call = is_call
    if not any(is_trained for _, is_trained in turns):
        raise BadRecordError("it has no message of the assistant to train on")
    for key in keys.SYSTEM_KEYS:
        if (system := _text(rest, key)) and turns[0][0]["role"] not in ("system", "developer"):
            turns.insert(0, ({"role": "system", "content": system}, False))
        elif system.strip() not in turns[0][0]["content"]:
            raise BadRecordError(
                f"its {key!r} differs from its system message", f"mend it, or {keys.ignoring(key)}"
            )
    messages, variables = [message for message, _ in turns], _variables(rest)
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        drop_padding(call, variables.get("tools", []))
    answers = [index for index, (_, is_trained) in enumerate(turns) if is_trained]
    return Chat(messages, answers, variables, bool(prompt) and len(given) == 1), unread


def _variables(rest: dict[str, Any]) -> dict[str, Any]:
    found = {key: rest.pop(key) for key in keys.VARIABLE_KEYS if key in rest}
    found |= decoded(rest.pop("chat_template_kwargs", {}), "'chat_template_kwargs'", dict)
    found = keys.present(found, ())
    if "enable_thinking" in found:
        found["enable_thinking"] = keys.flag(found["enable_thinking"])
    if "documents" in found:
        found["documents"] = decoded(found["documents"], "'documents'", list)
    if tools := rest.pop("tools", None) or rest.pop("functions", None) or found.get("tools"):
        found["tools"] = read_tools(tools)
    return {key: value for key, value in found.items() if value not in (None, [])}


def _text(rest: dict[str, Any], key: str) -> str:
    """A table's writer makes a number of an answer such as 4."""
    if type(text := rest.pop(key, "")) not in (str, int):
        raise BadRecordError(f"{key!r} is not text")
    return str(text)


def _text_or_messages(rest: dict[str, Any], key: str) -> str | list[Any]:
    value = rest.pop(key, "")
    if isinstance(value, str) and not _MESSAGES_AS_TEXT.match(value):
        return value
    if not isinstance(value, str | list):
        raise BadRecordError(f"{key!r} is neither text nor a list of messages")
    return list(decoded(value, repr(key), list))
