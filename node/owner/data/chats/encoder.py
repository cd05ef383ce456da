"""Records as examples: token ids, with flags that keep all but the answers out of the loss."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, compress
from typing import Any

import numpy as np
import numpy.typing as npt
from transformers import PreTrainedTokenizerBase

from node.owner.data.chats.fitting import Fitter
from node.owner.data.chats.named import CHOICES
from node.owner.data.chats.parsing import parse
from node.owner.data.chats.records import (
    MAX_CHARACTERS,
    BadRecordError,
    Chat,
    Completion,
    LeftOut,
    Record,
)
from node.owner.data.chats.template import Span, Template, shared_start
from node.owner.data.tokenizer import bare_backend, special_pattern, special_tokens
from node.owner.data.worker import LimitError, Worker, allow
from node.system.quotas import cpu_quota
from protocol.base.errors import OperatorError
from protocol.base.platform.linux import usable_cores
from protocol.training.data.shards import FIRST, TOKEN_ID, UNTRAINED

USUAL_MAX_LENGTH = 4096
MAX_WORKERS = 4
"""Each may take its own limit of memory."""

_BATCH_CHARACTERS = 2**18
_CHARACTERS_A_TOKEN = 128
"""More than any text averages. So a huge chat is known to be too long before it is tokenized."""
_SECONDS_A_PAIR = 1e-4
"""Finding each answer takes three renderings, of some 20 µs a message."""
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Example:
    tokens: npt.NDArray[np.uint32]
    """With their flags."""
    text_bytes: int
    """Of the trained text."""
    quotes: bool
    """Whether a special token in its messages was kept as text."""
    stops: tuple[int, ...] = ()
    """The tokens at which a model that learned from it should stop."""
    endless: bool = False
    """Whether no special token ends one of its answers, but for an EOS that we added."""
    forgets: bool = False
    """Whether the template left out the reasoning of an earlier answer."""
    unread: frozenset[str] = frozenset()


Outcome = Example | LeftOut | BadRecordError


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
        self._new_worker: Callable[[], Worker[_Encoder]] = partial(
            Worker,
            _Encoder(tokenizer, as_tokens),
            "the chat template or the tokenizer",
            "look for a loop in the template or a pattern that backtracks, or name another",
        )
        self._worker = self._new_worker()

    def encode(self, record: Record, max_length: int | None = None) -> Example | LeftOut:
        """`max_length` is by default the tokenizer's limit, or the usual one."""
        try:
            return self._worker.call(_Encoder.encode, record, max_length)
        except RecursionError:
            raise BadRecordError("it is nested too deep") from None
        except LimitError as error:
            raise (error.at(record.place) if record.place else error) from None

    def encode_each(
        self, records: Iterable[Record], max_length: int | None = None
    ) -> Iterator[Outcome]:
        """In order. Each core has a worker, which takes many records at a time, since a trip to
        it takes as long as a short chat."""
        cores = max(int(min(usable_cores(), cpu_quota(), MAX_WORKERS)), 1)
        workers = [self._new_worker() for _ in range(cores)]
        for batch in _batches(records):
            size = len(batch) // cores + 1
            shares = [batch[start : start + size] for start in range(0, len(batch), size)]
            begun = [self._begin(*each, max_length) for each in zip(workers, shares, strict=False)]
            yield from chain.from_iterable(begun)

    def _begin(
        self, worker: "Worker[_Encoder]", records: list[Record], max_length: int | None
    ) -> Iterator[Outcome]:
        answer = None
        if len(records) > 1:
            with suppress(RecursionError):
                answer = worker.begin(_Encoder.encode_all, records, max_length)

        def outcomes() -> Iterator[Outcome]:
            if answer:
                with suppress(LimitError, RecursionError):  # One by one, we learn which it is.
                    yield from answer()
                    return
            yield from (_outcome(self.encode, record, max_length) for record in records)

        return outcomes()

    def prompt(self, chat: Chat) -> list[int]:
        """The tokens after which the assistant speaks."""
        return self._worker.call(_Encoder.prompt, chat)


class _Encoder:
    """Runs in the worker."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, as_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._template = Template(tokenizer)
        self._fitter = Fitter(self._template)
        self._special = special_tokens(tokenizer)
        self._quotable = None if as_tokens else special_pattern(tokenizer)
        self._bos, self._eos = tokenizer.bos_token_id, tokenizer.eos_token_id
        self._source = str(tokenizer.chat_template)
        self._usual_length = min(int(tokenizer.model_max_length), USUAL_MAX_LENGTH)

    def encode_all(self, records: list[Record], max_length: int | None) -> list[Outcome]:
        return [_outcome(self.encode, record, max_length) for record in records]

    def encode(self, record: Record, max_length: int | None) -> Example | LeftOut:
        max_length = max_length or self._usual_length
        if (size := record.size) > MAX_CHARACTERS:
            return LeftOut.TOO_LONG
        allow(size)
        if not (parsed := parse(record, self._source)):
            return LeftOut.UNWANTED
        if isinstance(parsed.content, Completion):
            example = self._completion(parsed.content, max_length)
        else:
            example = self._chat(parsed.content, max_length)
        if not example:
            return LeftOut.TOO_LONG
        stops = self._stops(parsed.content, example)
        return replace(example, stops=stops, unread=frozenset(parsed.unread))

    def prompt(self, chat: Chat) -> list[int]:
        allow(sum(len(message["content"]) for message in chat.messages))
        return self._tokens(chat, self._template.render(chat, prompting=True), prompting=True).ids

    def _chat(self, chat: Chat, max_length: int) -> Example | None:
        if not self._tokenizer.chat_template:
            raise OperatorError(
                f"the tokenizer has no chat template; name one with --chat-template: {CHOICES}"
            )
        fitted = self._fitter.fit(chat)
        chat, text = fitted.chat, fitted.text
        if _is_far_too_long(text, max_length):
            return None
        tokens = self._tokens(chat, text, prompting=False)
        if len(tokens.ids) > max_length:
            return None
        allow(len(text), _SECONDS_A_PAIR * len(chat.messages) ** 2)
        trained = self._trained(chat, text, tokens)
        unended = self._train_endings(text, tokens, trained)
        endless, last = bool(unended), len(trained) - int(trained[::-1].argmax())
        if unended and chat.answers[-1] == len(chat.messages) - 1 and unended[-1] == last:
            opening = self._template.opening(chat)
            text, tokens, trained = self._closed(text, tokens, trained, opening)
            endless = len(unended) > 1 or not opening
        if len(tokens.ids) > max_length:
            return None
        example = self._example(text, tokens, trained)
        return replace(example, endless=endless, forgets=fitted.forgets)

    def _stops(self, content: Chat | Completion, example: Example) -> tuple[int, ...]:
        """The tokens that end a turn, the text or a tool call. Some families have one for each."""
        found = [self._eos]
        if isinstance(content, Chat):
            found.insert(0, self._end_of_turn)
            are_calls = ["tool_calls" in content.messages[index] for index in content.answers]
            if any(are_calls) and len(answers := _answers(example)) == len(are_calls):
                found += [answer[-1] for answer in compress(answers, are_calls)]
        return tuple(token for token in dict.fromkeys(found) if token in self._special)

    @cached_property
    def _end_of_turn(self) -> int | None:
        """An earlier answer's last special token, since Phi-3 adds EOS only to the last. But in
        gpt-oss the last answer lacks that token, which also ends the reasoning."""
        said = [{"role": role, "content": "Hello"} for role in ("user", "assistant") * 2]
        try:
            example = self._chat(Chat(said, [1, 3]), MAX_CHARACTERS)
        except BadRecordError:
            example = None
        if not example:
            return None
        ends = [[each for each in ids if each in self._special] for ids in _answers(example)]
        shared = [token for token in ends[0][-1:] if token in ends[-1]]
        return next(iter(shared + ends[-1][-1:]), None)

    def _trained(self, chat: Chat, text: str, tokens: _Tokens) -> npt.NDArray[np.bool_]:
        if chat.is_completion:
            asking = replace(chat, messages=chat.messages[:-1])
            prompt = self._template.render(asking, prompting=True)
            if text.startswith(prompt):
                return _after(self._tokens(asking, prompt, prompting=True), tokens)
        elif marks := self._template.marks(chat):
            return _overlapping(tokens, marks)
        return _overlapping(tokens, self._template.answers(chat, text))

    def _train_endings(
        self, text: str, tokens: _Tokens, trained: npt.NDArray[np.bool_]
    ) -> list[int]:
        """Trains the special token after each answer that does not end in one: in some families
        only the next turn's header ends it. Gives where the answers that have neither stop."""

        def solid(indices: range) -> int | None:
            for index in indices:
                start, end = tokens.spans[index]
                if tokens.ids[index] in self._special or text[start:end].strip():
                    return index if tokens.ids[index] in self._special else None
            return None

        unended = []
        for start, stop in _runs(trained):
            if solid(range(stop - 1, start - 1, -1)) is None:
                if (following := solid(range(stop, len(trained)))) is None:
                    unended.append(stop)
                else:
                    trained[stop : following + 1] = True
        return unended

    def _closed(
        self, text: str, tokens: _Tokens, trained: npt.NDArray[np.bool_], opening: str | None
    ) -> tuple[str, _Tokens, npt.NDArray[np.bool_]]:
        """Adds a trained stop token after the last answer, if the template wrote none."""
        if not (ending := opening or self._tokenizer.eos_token):
            raise BadRecordError(
                "the chat template ends no answer with a special token, and the tokenizer has no "
                "EOS token, so the model could not learn to stop",
                "name another tokenizer or --chat-template",
            )
        added = self._pieces(ending, len(text))
        ids, spans = [token for token, _ in added], [span for _, span in added]
        longer = _Tokens(tokens.ids + ids, tokens.spans + spans, tokens.quotes)
        trained = np.append(trained, [True] * len(added))
        trained[_runs(trained[: len(tokens.ids)])[-1][1] :] = True
        return text + ending, longer, trained

    def _tokens(self, chat: Chat, text: str, *, prompting: bool) -> _Tokens:
        """`text` is the chat's."""
        blunt = text
        messages, variables = self._blunted([chat.messages, chat.variables])
        if (other := replace(chat, messages=messages, variables=variables)) != chat:
            blunt = self._template.render(other, prompting=prompting)
        if len(blunt) != len(text):
            raise BadRecordError(
                "the chat template acts on a special token that it quotes, which only "
                "--special-tokens allows"
            )
        return self._tokenize(text, blunt, framed=False)

    def _completion(self, given: Completion, max_length: int) -> Example | None:
        if not (end := self._tokenizer.eos_token):
            raise OperatorError(
                "the tokenizer has no EOS token to end a completion with, so the model could not "
                "learn to stop; name one that has"
            )
        text = given.prompt + given.completion.removesuffix(end)
        if _is_far_too_long(text, max_length):
            return None
        tokens = self._tokenize(text + end, self._blunted(text) + end, framed=True)
        if tokens.ids[-2:] == [self._eos, self._eos]:  # The tokenizer adds its own.
            tokens = _Tokens(tokens.ids[:-1], tokens.spans[:-1], tokens.quotes)
        if len(tokens.ids) > max_length:
            return None
        prompt = self._tokenize(given.prompt, self._blunted(given.prompt), framed=True)
        return self._example(text + end, tokens, _after(prompt, tokens))

    def _example(self, text: str, tokens: _Tokens, trained: npt.NDArray[np.bool_]) -> Example:
        trained[:1] = False
        if not trained.any():
            raise BadRecordError("none of its tokens is the assistant's")
        flagged = np.array(tokens.ids, np.uint32) | np.where(trained, 0, UNTRAINED).astype("u4")
        flagged[0] |= FIRST
        runs = _runs(trained)
        answers = (text[tokens.spans[start][0] : tokens.spans[stop - 1][1]] for start, stop in runs)
        return Example(flagged, len("".join(answers).encode()), tokens.quotes)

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
        if "\0" in text:
            raise BadRecordError("it has a NUL character, which is not text")
        whole = self._pieces(text, 0, framed=framed)
        pieces, stretch = list[tuple[int, Span]](), list[tuple[int, Span]]()
        for token, (start, end) in [*whole, (-1, (0, 0))] if text != blunt else []:
            if token >= 0 and (token not in self._special or text[start:end] != blunt[start:end]):
                stretch.append((token, (start, end)))
                continue
            if any(each in self._special for each, _ in stretch):
                first = max((span[1] for _, span in pieces[-1:]), default=0)
                last = start if start >= stretch[-1][1][1] else len(text)
                stretch = self._pieces(text[first:last], first, as_text=True)
            pieces += [*stretch, (token, (start, end))]
            stretch = []
        pieces = pieces[:-1] or whole
        if [token for token, _ in pieces[:2]] == [self._bos, self._bos]:  # The text has its own.
            del pieces[0]
        return _Tokens([token for token, _ in pieces], [span for _, span in pieces], text != blunt)

    def _pieces(
        self, text: str, offset: int, *, framed: bool = False, as_text: bool = False
    ) -> list[tuple[int, Span]]:
        backend = bare_backend(self._tokenizer, split_special=as_text)
        found = backend.encode(text, add_special_tokens=framed)
        spans = [(a + offset, b + offset) for a, b in found.offsets] if offset else found.offsets
        return list(zip(found.ids, spans, strict=True))


def _outcome(
    encode: Callable[[Record, int | None], Outcome], record: Record, max_length: int | None
) -> Outcome:
    try:
        return encode(record, max_length)
    except BadRecordError as error:
        return error


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    """The first batch has one record, so that a template that always hangs is tried only once."""
    batch, room = [], 0
    try:
        for record in records:
            batch.append(record)
            if (room := room - max(record.size, 256)) <= 0:
                yield batch
                batch, room = [], _BATCH_CHARACTERS
    except OperatorError:  # What stands before a broken line is dealt with first.
        yield batch
        raise
    yield batch


def _is_far_too_long(text: str, max_length: int) -> bool:
    return len(text) > min(_CHARACTERS_A_TOKEN * max_length, MAX_CHARACTERS)


def _runs(trained: npt.NDArray[np.bool_]) -> list[Span]:
    """Where each run of trained tokens starts and stops."""
    edges = np.zeros(len(trained) + 2, np.bool_)
    edges[1:-1] = trained
    found = np.flatnonzero(edges[1:] != edges[:-1]).tolist()
    return list(zip(found[::2], found[1::2], strict=True))


def _answers(example: Example) -> list[list[int]]:
    ids = example.tokens & TOKEN_ID
    return [ids[start:stop].tolist() for start, stop in _runs(example.tokens & UNTRAINED == 0)]


def _after(prompt: _Tokens, tokens: _Tokens) -> npt.NDArray[np.bool_]:
    """As in TRL, a completion starts at the first token that the prompt alone lacks."""
    return np.arange(len(tokens.ids)) >= shared_start(prompt.ids, tokens.ids)


def _overlapping(tokens: _Tokens, spans: list[Span]) -> npt.NDArray[np.bool_]:
    starts, ends = np.fromiter(chain.from_iterable(tokens.spans), np.int64).reshape(-1, 2).T
    found: npt.NDArray[np.bool_] = np.logical_or.reduce(
        [(ends > start) & (starts < end) for start, end in spans]
    )
    return found
