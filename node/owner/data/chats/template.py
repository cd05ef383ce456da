"""A conversation as its chat template writes it, and where in that text the answers lie.

A template is data from a stranger, so only transformers' sandbox ever runs it, in a worker.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import render_jinja_template

from node.owner.data.chats.records import BadRecordError, Chat, Message
from node.owner.data.tokenizer import special_pattern
from node.owner.data.worker import LimitError

MAX_RENDERED_CHARACTERS = 2**24

Span = tuple[int, int]
"""Where a stretch of the text starts and ends."""

_GENERATION_MARK = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_STAND_IN = "\ufdd0"
"""A noncharacter, which no template writes."""


@dataclass(frozen=True)
class Template:
    tokenizer: PreTrainedTokenizerBase

    def render(self, chat: Chat, *, prompting: bool = False) -> str:
        return self._render(chat, chat.messages, add_generation_prompt=prompting)[0]

    def source(self, chat: Chat) -> str:
        return self.tokenizer.get_chat_template(tools=chat.variables.get("tools"))

    def opening(self, chat: Chat) -> str | None:
        """The special token that would open the next turn, right after the last message."""
        answer = {"role": "assistant", "content": _STAND_IN}
        role = "tool" if "tool_calls" in chat.messages[-1] else "user"
        messages = [*chat.messages[:-1], answer, {"role": role, "content": "?"}]
        try:
            after = self._render(chat, messages)[0].rpartition(_STAND_IN)[2]
        except BadRecordError:
            return None
        found = self._ending and self._ending.match(after)
        return after[: found.end(1)] if found else None

    def marks(self, chat: Chat) -> list[Span]:
        """What the template itself marks as generated, if it does, and all of that is trained."""
        assistant = [n for n, each in enumerate(chat.messages) if each["role"] == "assistant"]
        if assistant != chat.answers:
            return []
        if not _GENERATION_MARK.search(self.source(chat)):
            return []
        return self._render(chat, chat.messages, return_assistant_tokens_mask=True)[1][0]

    def answers(self, chat: Chat, text: str) -> list[Span]:
        """Each answer with its end of turn, found without marks. `text` is the chat's."""
        return [
            self._after_prompt(chat, index, text) or self._by_difference(chat, index, text)
            for index in chat.answers
        ]

    def _after_prompt(self, chat: Chat, index: int, text: str) -> Span | None:
        """What the answer adds to the prompt that asks for it, if later turns leave both alone."""
        if not index:
            return None
        before = chat.messages[:index]
        prompt = self._render(chat, before, add_generation_prompt=True)[0]
        is_last = index == len(chat.messages) - 1
        so_far = text if is_last else self._render(chat, chat.messages[: index + 1])[0]
        if not text.startswith(so_far) or not so_far.startswith(prompt):
            return None
        # A template that has no generation prompt would leave the assistant's header in the loss.
        if prompt == self._render(chat, before)[0]:
            return None
        return len(prompt), len(so_far)

    def _by_difference(self, chat: Chat, index: int, text: str) -> Span:
        """For templates that rewrite earlier turns: what changes if the answer is another, and
        then what closes a turn."""
        messages = list(chat.messages)
        messages[index] = {"role": "assistant", "content": _STAND_IN}
        before, found, after = self._render(chat, messages)[0].partition(_STAND_IN)
        if not found:
            raise BadRecordError(f"the chat template does not write message {index + 1}")
        start = shared_start(before, text)
        end = len(text) - shared_start(after[::-1], text[start:][::-1])
        if self._ending and (ending := self._ending.match(text, end)):
            return start, ending.end()
        closing = self._render(chat, messages[: index + 1])[0].partition(_STAND_IN)[2]
        return start, end + shared_start(closing, text[end:])

    @cached_property
    def _ending(self) -> re.Pattern[str] | None:
        special = special_pattern(self.tokenizer)
        return special and re.compile(rf"\s*({special.pattern})\s*")

    @cached_property
    def _tokens(self) -> dict[str, Any]:
        return dict(self.tokenizer.special_tokens_map)

    def _render(
        self, chat: Chat, messages: list[Message], **options: bool
    ) -> tuple[str, list[list[Span]]]:
        render: Any = render_jinja_template
        variables = self._tokens | chat.variables | options
        try:
            texts, marks = render([messages], chat_template=self.source(chat), **variables)
        except MemoryError:
            raise
        except Exception as error:  # A template fails in any way it likes.
            cause = " ".join(str(error).split())[:200] or type(error).__name__
            raise BadRecordError(f"the chat template fails on it ({cause})") from error
        if len(texts[0]) > MAX_RENDERED_CHARACTERS:
            raise LimitError(f"wrote over {MAX_RENDERED_CHARACTERS:,} characters for it")
        return texts[0], marks


def shared_start(one: Sequence[object], other: Sequence[object]) -> int:
    """The length of their common prefix."""
    if other[: len(one)] == one:
        return len(one)
    differences = (n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))
