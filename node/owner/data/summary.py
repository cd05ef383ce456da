"""What `data prepare` says of the folder that it made."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

from rich.filesize import decimal

from node.owner.data.chats.records import MAX_CHARACTERS
from node.owner.data.formats import ALSO_CHATS
from node.owner.data.resume import Counts
from protocol.training.data.shards import ShardIndex

FULL_OF_QUOTES = 0.1
"""The share of passages or examples from which quoted special tokens look like a mistake."""


class Prepared(NamedTuple):
    manifest: ShardIndex
    counts: Counts
    skipped: list[str]
    """Files that are not text."""
    kinds: list[str]
    """How each of the others was read."""


def describe(prepared: Prepared, tokenizer: str) -> dict[str, str]:
    index, counts, skipped, kinds = prepared
    rows = {"Tokenizer": f"{tokenizer}, a vocabulary of {index.vocab_size:,}"}
    if kinds:
        rows["Read"] = ", ".join(f"{n:,} file(s) as {kind}" for kind, n in Counter(kinds).items())
    if counts.examples:
        rows["Examples"] = (
            f"{counts.examples:,}, with a loss on {counts.trained_tokens:,} of their "
            f"{counts.example_tokens:,} tokens"
        )
    for label, shards in (("Train", index.train), ("Held out", index.held_out)):
        tokens, text = sum(s.tokens for s in shards), sum(s.text_bytes for s in shards)
        origin = "" if index.examples else f", from {decimal(text)} of text"
        rows[label] = f"{tokens:,} tokens in {len(shards)} shard(s){origin}"
    total = sum(source.tokens for source in index.sources)
    for source in index.sources:
        rows[f"  {source.name}"] = (
            f"{source.tokens:,} train tokens ({source.tokens / total:.1%}), "
            f"{source.epochs:.3g} epoch(s) of what was read"
        )
    if skipped:
        more = f" and {len(skipped) - 3:,} more" if len(skipped) > 3 else ""
        rows["Skipped"] = f"{', '.join(skipped[:3])}{more}: not text"
    return rows


def left_out(counts: Counts) -> list[str]:
    found = []
    if counts.too_long:
        found.append(
            f"{counts.too_long:,} example(s) are too long, and are left out: the first is "
            f"{counts.first_too_long}. Raise --max-length to keep them, up to "
            f"{MAX_CHARACTERS:,} characters each."
        )
    if counts.bad:
        found.append(f"{counts.bad:,} bad record(s) are left out: the first is {counts.first_bad}.")
    if counts.unwanted:
        found.append(
            f"{counts.unwanted:,} record(s) are marked as not to be trained on, as by a label of "
            f"false or a weight of 0, and are left out: the first is {counts.first_unwanted}. If "
            "that key means something else, name it with --ignore-keys."
        )
    return found


def warnings(counts: Counts, kinds: list[str]) -> list[str]:
    found = left_out(counts)
    if counts.unread:
        found.append(
            f"Not read, and so not trained: {', '.join(map(repr, dict.fromkeys(counts.unread)))}. "
            "If the model should see that, put it into the messages."
        )
    if counts.forgetting:
        found.append(
            f"In {counts.forgetting:,} example(s) the chat template leaves out the reasoning of "
            "earlier answers, as it does when the model is used. To train on that too, give each "
            "answer a record of its own."
        )
    read = counts.passages + counts.examples
    if counts.quoting and counts.quoting >= FULL_OF_QUOTES * read:
        found.append(
            f"{counts.quoting / read:.0%} of the text quotes the tokenizer's special tokens, which "
            "stay ordinary text. If you rendered a chat template yourself, give the chats' records "
            "instead, or pass --special-tokens."
        )
    if counts.endless:
        found.append(
            f"In {counts.endless:,} example(s) no special token ends the answer in this chat "
            "template, so the last one is followed by EOS. Better name a --chat-template whose "
            "tokens this tokenizer has, such as zephyr; `node data show` shows what is trained."
        )
    if any(kind.endswith(ALSO_CHATS) for kind in kinds):
        found.append(
            "The records have a text field, which was read, and also the keys of chats. Pass "
            "--chats to train on their answers alone."
        )
    return found


def next_step(index: ShardIndex, out: Path) -> str:
    look = f" Look at it with `node data show {out}`." if index.examples else ""
    return f"Prepared {out}.{look} Name it as the run's data.path, or with `node init --data`."
