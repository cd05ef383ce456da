"""Records as examples: token ids, with flags that keep all but the answers out of the loss."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpy.typing as npt
from transformers import PreTrainedTokenizerBase

from node.owner.data.chats.named import CHOICES
from node.owner.data.chats.records import BadRecordError, Chat, Completion, Record, parse
from node.owner.data.chats.template import Span, Template, shared_start
from node.owner.data.tokenizer import special_pattern, special_tokens
from protocol.base.errors import OperatorError
from protocol.training.data.shards import FIRST, UNTRAINED

USUAL_MAX_LENGTH = 4096

_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Example:
    tokens: npt.NDArray[np.uint32]
    """With their flags."""
    text_bytes: int
    """Of the trained text."""
    quotes: bool
    """Whether a special token in its messages was kept as text."""
    end_of_turn: int | None
    """The special token with which its first answer ends."""


@dataclass(frozen=True)
class _Tokens:
    ids: list[int]
    spans: list[Span]
    quotes: bool


class ChatEncoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, *, as_tokens: bool = False) -> None:
        """With `as_tokens`, a special token that a message quotes is taken as that token."""
        if not tokenizer.is_fast:
            raise OperatorError("chats need a tokenizer with a tokenizer.json; name one that has")
        self._tokenizer = tokenizer
        self._template = Template(tokenizer)
        self._special = special_tokens(tokenizer)
        self._quotable = None if as_tokens else special_pattern(tokenizer)

    def encode(self, record: Record, max_length: int | None = None) -> Example | None:
        """None if it has more tokens than that: by default the tokenizer's limit, or the usual."""
        max_length = max_length or min(int(self._tokenizer.model_max_length), USUAL_MAX_LENGTH)
        parsed = parse(record)
        if isinstance(parsed, Completion):
            return self._completion(parsed, max_length)
        text, tokens = self._rendered(parsed, prompting=False)
        if len(tokens.ids) > max_length:
            return None
        if parsed.is_completion:
            asking = replace(parsed, messages=parsed.messages[:-1])
            prompt_text, prompt = self._rendered(asking, prompting=True)
            if text.startswith(prompt_text):
                return self._example(text, tokens, _after(prompt, tokens))
        elif marks := self._template.marks(parsed):
            return self._example(text, tokens, _overlapping(tokens, marks))
        return self._example(text, tokens, self._answers(parsed, text, tokens))

    def prompt(self, chat: Chat) -> list[int]:
        """The tokens after which the assistant speaks."""
        return self._rendered(chat, prompting=True)[1].ids

    def _rendered(self, chat: Chat, *, prompting: bool) -> tuple[str, _Tokens]:
        if not self._tokenizer.chat_template:
            raise OperatorError(
                f"the tokenizer has no chat template; name one with --chat-template: {CHOICES}"
            )
        text = blunt = self._template.render(chat, prompting=prompting)
        messages, variables = self._blunted([chat.messages, chat.variables])
        if (other := replace(chat, messages=messages, variables=variables)) != chat:
            blunt = self._template.render(other, prompting=prompting)
        if len(blunt) != len(text):
            raise BadRecordError(
                "the chat template acts on a special token that it quotes, which only "
                "--special-tokens allows"
            )
        return text, self._tokenize(text, blunt, framed=False)

    def _completion(self, given: Completion, max_length: int) -> Example | None:
        end = self._tokenizer.eos_token or ""
        text = given.prompt + given.completion.removesuffix(end)
        tokens = self._tokenize(text + end, self._blunted(text) + end, framed=True)
        if len(tokens.ids) > max_length:
            return None
        prompt = self._tokenize(given.prompt, self._blunted(given.prompt), framed=True)
        return self._example(text + end, tokens, _after(prompt, tokens))

    def _answers(self, chat: Chat, text: str, tokens: _Tokens) -> npt.NDArray[np.bool_]:
        trained = np.zeros(len(tokens.ids), np.bool_)
        for span in self._template.answers(chat, text):
            inside = np.flatnonzero(_overlapping(tokens, [span])).tolist()
            trained[inside] = True
            # In some families an answer ends only with the token that opens the next turn.
            if inside and not any(tokens.ids[index] in self._special for index in inside):
                following = inside[-1] + 1
                if following < len(trained) and tokens.ids[following] in self._special:
                    trained[following] = True
        return trained

    def _example(self, text: str, tokens: _Tokens, trained: npt.NDArray[np.bool_]) -> Example:
        trained[:1] = False
        if not trained.any():
            raise BadRecordError("none of its tokens is the assistant's")
        flagged = np.array(tokens.ids, np.uint32) | np.where(trained, 0, UNTRAINED).astype("u4")
        flagged[0] |= FIRST
        starts, stops = np.flatnonzero(np.diff(trained, prepend=0, append=0)).reshape(-1, 2).T
        answers = (
            text[tokens.spans[start][0] : tokens.spans[stop - 1][1]]
            for start, stop in zip(starts, stops, strict=True)
        )
        ends = [token for token in tokens.ids[starts[0] : stops[0]] if token in self._special]
        size = len("".join(answers).encode())
        return Example(flagged, size, tokens.quotes, ends[-1] if ends else None)

    def _blunted(self, value: Any) -> Any:
        """With the first letter of each quoted special token changed. The two renderings then
        differ just where a message quotes one."""
        if isinstance(value, str) and self._quotable:
            return self._quotable.sub(lambda m: "_-"[m[0][0] == "_"] + m[0][1:], value)
        if isinstance(value, dict):
            return {self._blunted(key): self._blunted(each) for key, each in value.items()}
        return [self._blunted(each) for each in value] if isinstance(value, list) else value

    def _tokenize(self, text: str, blunt: str, *, framed: bool) -> _Tokens:
        """As the tokenizer would, but between two of the template's special tokens, a stretch
        that quotes one is read as plain text."""
        if not text.isascii() and _SURROGATE.search(text):
            raise BadRecordError("it has half of a surrogate pair, which is not text")
        whole = self._pieces(text, 0, add_special_tokens=framed)
        pieces, stretch = list[tuple[int, Span]](), list[tuple[int, Span]]()
        for token, (start, end) in [*whole, (-1, (0, 0))] if text != blunt else []:
            if token >= 0 and (token not in self._special or text[start:end] != blunt[start:end]):
                stretch.append((token, (start, end)))
                continue
            if any(each in self._special for each, _ in stretch):
                first = max((span[1] for _, span in pieces[-1:]), default=0)
                last = start if start >= stretch[-1][1][1] else len(text)
                stretch = self._pieces(text[first:last], first, split_special_tokens=True)
            pieces += [*stretch, (token, (start, end))]
            stretch = []
        pieces = pieces[:-1] or whole
        return _Tokens([token for token, _ in pieces], [span for _, span in pieces], text != blunt)

    def _pieces(self, text: str, offset: int, **options: Any) -> list[tuple[int, Span]]:
        options = {"add_special_tokens": False, "split_special_tokens": False} | options
        found = self._tokenizer(text, return_offsets_mapping=True, verbose=False, **options)
        spans = ((start + offset, end + offset) for start, end in found["offset_mapping"])
        return list(zip(found["input_ids"], spans, strict=True))


def _after(prompt: _Tokens, tokens: _Tokens) -> npt.NDArray[np.bool_]:
    """As in TRL, a completion starts at the first token that the prompt alone lacks."""
    return np.arange(len(tokens.ids)) >= shared_start(prompt.ids, tokens.ids)


def _overlapping(tokens: _Tokens, spans: list[Span]) -> npt.NDArray[np.bool_]:
    starts, ends = np.array(tokens.spans, np.int64).reshape(-1, 2).T
    found: npt.NDArray[np.bool_] = np.logical_or.reduce(
        [(ends > start) & (starts < end) for start, end in spans]
    )
    return found
