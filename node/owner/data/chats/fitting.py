"""A conversation in the shape that its template reads, checked against what that writes.

Templates drop what they do not know without a word: tool calls, reasoning, a role. We keep no list
of them. Instead each part of the conversation gets a number of its own, and we look for the numbers
in what the template writes. Where templates differ in what they expect, as in whether a call's
arguments are an object or JSON, the first shape that passes is used.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, product

from node.owner.data.chats.calls import GLAIVE_CALL, read_glaive_call
from node.owner.data.chats.keys import ignoring
from node.owner.data.chats.messages import REASONING
from node.owner.data.chats.records import BadRecordError, Chat, Message
from node.owner.data.chats.template import Template

_FIRST_MARK = 730591826400000
"""Digits pass unchanged through JSON and a change of case."""
_MAX_OUTLINES = 1024
_THOUGHT = re.compile(r"(?<=\S)(?=\s*</think>)(?<!<think>)")
_THINK_TAG = re.compile("</?think>")
_INLINE_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
_SECOND_THOUGHT = re.compile(r"</?think>\s*<think>")
_WORD = re.compile(r"\w+")
_OTHER_TEMPLATE = "name a --chat-template that does"
_KEEPING = "name a --chat-template that keeps it"


@dataclass(frozen=True)
class Fitted:
    chat: Chat
    text: str
    forgets: bool
    """Whether the template, by design, leaves out the reasoning of an earlier answer."""


@dataclass(frozen=True)
class _Part:
    mark: str
    problem: str
    """To say if it is not written."""
    cure: str = _OTHER_TEMPLATE
    passing: int | None = None
    """Its message, if a template may leave it out once that turn has passed."""
    is_trained: bool = False


class Fitter:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._passed: set[object] = set()
        """The outlines of plain chats whose marks were all found. Most files have only a few."""

    def fit(self, chat: Chat) -> Fitted:
        template, errors = self._template, []
        for shape in _shapes(template, _translated(chat, template.source(chat))):
            try:
                text, outline = template.render(shape), _outline(shape)
                forgets = outline not in self._passed and _check_marks(template, shape)
                _check_text(shape, text, forgets)
            except BadRecordError as error:
                errors.append(error)
                continue
            if outline and len(self._passed) < _MAX_OUTLINES:
                self._passed.add(outline)
            return Fitted(shape, text, forgets)
        raise errors[0]


def _outline(chat: Chat) -> object:
    """Its roles and answers, if it has nothing but text."""
    if chat.variables or any(
        len(each) > 2 or not each["content"].strip() or "</think>" in each["content"]
        for each in chat.messages
    ):
        return None
    return *(each["role"] for each in chat.messages), *chat.answers


def _translated(chat: Chat, source: str) -> Chat:
    """Removes other templates' roles and wrappings, which this one would drop or repeat."""
    messages = []
    for number, message in enumerate(chat.messages, 1):
        role, content = message["role"], message["content"]
        if role in ("developer", "ipython") and role not in source:
            message = message | {"role": "system" if role == "developer" else "tool"}
        elif role == "tool" and "<tool_response>" in source and "<tool_response>" in content[:20]:
            inner = content.strip().removeprefix("<tool_response>").removesuffix("</tool_response>")
            message = message | {"content": inner.strip()}
        elif role == "assistant" and GLAIVE_CALL in content and "tool_calls" in source:
            said, _, call = content.partition(GLAIVE_CALL)
            if call.lstrip().startswith("{") and "tool_calls" not in message:
                call = call.strip().removesuffix("<|endoftext|>")
                calls = read_glaive_call(call, f"message {number}")
                message = message | {"content": said.strip(), "tool_calls": calls}
        messages.append(message)
    variables, first = dict(chat.variables), chat.messages[0]
    names = [re.escape(tool["function"]["name"]) for tool in variables.get("tools", ())]
    # Hermes's records have their tools both under a key and spelled out in the system message.
    if first["role"] == "system" and all(
        re.search(rf"""name["']:\s*["']{name}["']""", first["content"]) for name in names
    ):
        variables.pop("tools", None)
    return replace(chat, messages=messages, variables=variables)


def _shapes(template: Template, chat: Chat) -> Iterator[Chat]:
    """The forms in which a template may take this chat, starting with the usual one."""
    has_calls = any("tool_calls" in message for message in chat.messages)
    for as_json, as_none in product([False, True][: 1 + has_calls], repeat=2):
        messages = [_with_calls(message, as_json, as_none) for message in chat.messages]
        yield (shape := replace(chat, messages=messages))
        if folded := _system_folded(template, shape):
            yield folded
    if any(_INLINE_THOUGHT.match(message["content"]) for message in chat.messages):
        yield replace(chat, messages=list(map(_with_reasoning_apart, chat.messages)))


def _with_reasoning_apart(message: Message) -> Message:
    found = _INLINE_THOUGHT.match(message["content"])
    if not found or message["role"] != "assistant" or REASONING in message:
        return message
    return message | {REASONING: found[1].strip(), "content": message["content"][found.end() :]}


def _with_calls(message: Message, as_json: bool, as_none: bool) -> Message:
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = call["function"]["arguments"]
        arguments = json.dumps(arguments, ensure_ascii=False) if as_json else arguments
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    content = message["content"] or (None if as_none else "")
    return message | {"content": content, "tool_calls": calls}


def _system_folded(template: Template, chat: Chat) -> Chat | None:
    """Mistral's templates put the system message before the last question, but only while that is
    unanswered. We put it there ourselves, if that gives the very prompt that the model will see."""
    questions = [index for index, each in enumerate(chat.messages) if each["role"] == "user"]
    if chat.messages[0]["role"] != "system" or not questions:
        return None
    (system, *messages), last = chat.messages, questions[-1] - 1
    content = f"{system['content']}\n\n{messages[last]['content']}"
    messages[last] = messages[last] | {"content": content}
    try:
        prompts = {
            template.render(replace(chat, messages=asked), prompting=True)
            for asked in (chat.messages[: last + 2], messages[: last + 1])
        }
    except BadRecordError:
        return None
    answers = [index - 1 for index in chat.answers]
    return replace(chat, messages=messages, answers=answers) if len(prompts) == 1 else None


def _check_marks(template: Template, chat: Chat) -> bool:
    """Gives whether earlier reasoning is left out."""
    marked, parts = _marked(chat)
    text, forgets = template.render(marked), False
    for part in parts:
        if part.is_trained and text.count(part.mark) > 1:
            raise BadRecordError("the chat template writes an answer twice", "name another")
        if part.mark in text:
            continue
        # Reasoning models see only their latest thoughts, so their templates drop earlier ones.
        until = replace(marked, messages=marked.messages[: (part.passing or 0) + 1])
        if part.passing is None or part.mark not in template.render(until):
            raise BadRecordError(f"the chat template {part.problem}", part.cure)
        forgets = True
    # The mark among a call's arguments is a key, so a backslash or a single quote after it shows
    # that JSON was quoted a second time, or that Python printed the object.
    if re.search(rf"""{_FIRST_MARK // 10**5}\d{{5}}(\\+"|'): (\\+"|')argument""", text):
        raise BadRecordError("the chat template garbles the arguments of calls", "name another")
    return forgets


def _marked(chat: Chat) -> tuple[Chat, list[_Part]]:
    """With a mark at the end of each part. Those of calls come first, as the likeliest cause."""
    numbers, parts = count(_FIRST_MARK), list[_Part]()

    def mark(
        problem: str,
        cure: str = _OTHER_TEMPLATE,
        passing: int | None = None,
        is_trained: bool = False,
    ) -> str:
        parts.append(_Part(str(next(numbers)), problem, cure, passing, is_trained))
        return parts[-1].mark

    messages, variables = [dict(each) for each in chat.messages], dict(chat.variables)
    for number, message in enumerate(messages, 1):
        calls = []
        for call in message.get("tool_calls", ()):
            problem = f"writes no tool calls, or not all those of message {number}"
            function = call["function"] | {"name": call["function"]["name"] + mark(problem)}
            given = function["arguments"]
            added = {mark(f"drops the arguments of the call in message {number}"): "argument"}
            function["arguments"] = (
                json.dumps(json.loads(given) | added) if isinstance(given, str) else given | added
            )
            calls.append(call | {"function": function})
        message |= {"tool_calls": calls} if calls else {}
    for index, message in enumerate(messages):
        name, content = f"message {index + 1}", message["content"] or ""
        if index in chat.answers:
            problem = f"drops the reasoning of {name}"
            if REASONING in message:
                cure = f"{_KEEPING}, or move it into the content, between <think> and </think>"
                message[REASONING] += mark(problem, cure, index)
            if thought := "</think>" in content and _THOUGHT.search(content):
                added_mark = mark(problem, _KEEPING, index)
                content = content[: thought.end()] + added_mark + content[thought.end() :]
        if content.strip():
            # Beside a call, gpt-oss takes text for reasoning.
            passing = index if "tool_calls" in message else None
            problem = f"does not write the text of {name} ({message['role']})"
            message["content"] = content + mark(
                problem, _OTHER_TEMPLATE, passing, index in chat.answers
            )
    if "tools" in variables:
        cure = f"{_OTHER_TEMPLATE}, or {ignoring('tools')}"
        variables["tools"] = [
            tool | {"function": tool["function"] | {"name": name}}
            for tool in variables["tools"]
            for name in [tool["function"]["name"] + mark("does not write its 'tools'", cure)]
        ]
    if "documents" in variables:
        cure = f"{_OTHER_TEMPLATE}, or {ignoring('documents')}"
        document = {"title": "", "text": mark("does not write its 'documents'", cure)}
        variables["documents"] = [*variables["documents"], document]
    return replace(chat, messages=messages, variables=variables), parts


def _check_text(chat: Chat, text: str, forgets: bool) -> None:
    """A template may trim, escape or rearrange what is said, but not cut words out of it."""
    if _SECOND_THOUGHT.search(text) and not any(
        _SECOND_THOUGHT.search(message["content"] or "") for message in chat.messages
    ):
        raise BadRecordError("the chat template writes a second <think>", "name another")
    for index, message in enumerate(chat.messages):
        if message["role"] not in ("user", "assistant") or "tool_calls" in message:
            continue
        pieces = _THINK_TAG.split(message["content"])
        has_passed = index not in chat.answers or (forgets and index != len(chat.messages) - 1)
        for said in pieces[-1:] if message["role"] == "assistant" and has_passed else pieces:
            if said.strip() in text:
                continue
            spellings = (said, json.dumps(said, ensure_ascii=False), json.dumps(said))
            if not any(_has_words(text, each) for each in spellings):
                raise BadRecordError(
                    f"the chat template drops a part of message {index + 1}, such as its reasoning",
                    _KEEPING,
                )


def _has_words(text: str, said: str) -> bool:
    place = 0
    for word in _WORD.findall(said):
        if (place := text.find(word, place)) < 0:
            return False
        place += len(word)
    return True
