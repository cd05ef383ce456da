"""Documents cut into passages of bounded length, and the choice of which are held out."""

import re
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass

from node.owner.data.chats.records import Record
from node.owner.data.formats import Reading, documents
from node.owner.data.sources import SourceFile
from node.owner.data.tokenizer import Passage
from protocol.base.errors import OperatorError

HELD_OUT_SHARE = 0.05
HELD_OUT_AIM = 4 * 2**20
"""Bytes of text. More would not sharpen a loss, and every validator downloads it."""
MAX_HELD_OUT = 4 * HELD_OUT_AIM

# Tokenizers begin a new token where white space follows a word, so a cut there changes least.
_LAST_WORD_END = re.compile(r".*\S(?=\s)", re.DOTALL)


@dataclass(frozen=True)
class Split:
    """Depends on the text alone, so that every tokenizer is judged on the same held-out text."""

    share: float
    piece_length: int

    @classmethod
    def of(cls, corpus_bytes: int, share: float | None) -> "Split":
        if share is None:
            share = min(HELD_OUT_SHARE, HELD_OUT_AIM / max(corpus_bytes, 1))
        if not 0 < share <= 0.5:
            raise OperatorError(f"--held-out is {share}; give a share above 0 and at most 0.5")
        # A small corpus is cut finely, so that even one file has some text to hold out.
        return cls(share, min(max(int(corpus_bytes * share / 4), 512), 2**16))

    def holds_out(self, seen_bytes: int, held_bytes: int) -> bool:
        """True while the held-out text is below its share, which spreads it over the corpus."""
        return held_bytes < min(self.share * seen_bytes, MAX_HELD_OUT)


def read_passages(
    file: SourceFile,
    reading: Reading,
    length: int,
    note: Callable[[str], object] = lambda kind: None,
) -> Generator[tuple[Passage | Record, int]]:
    """Each piece of text or record of a chat, and how many of the file's bytes have been read."""
    with file.local() as path:
        try:
            with path.open("rb") as stream:
                for document in documents(stream, file.name, reading, note):
                    for piece in (
                        [document]
                        if isinstance(document, Record)
                        else cut(
                            document.blocks, length, document.place or file.name, not document.place
                        )
                    ):
                        yield piece, file.size if stream.closed else stream.tell()
        except OSError as error:
            raise OperatorError(f"cannot read {file.name}: {error.strerror}; mend that") from None


def cut(
    blocks: Iterable[str], length: int, place: str = "", has_lines: bool = False
) -> Iterator[Passage]:
    """Pieces of up to `length` characters. A blank document has none."""
    rest, first, line = "", True, 1

    def here() -> str:
        return f"{place}, from line {line}" if has_lines else place

    for block in blocks:
        rest, start = rest + block, 0
        while len(rest) - start > length:
            word = _LAST_WORD_END.match(rest, start + length // 2, start + length)
            end = word.end() if word else start + length
            yield Passage(rest[start:end], first, False, here())
            line += rest.count("\n", start, end)
            start, first = end, False
        rest = rest[start:]
    if not first or rest.strip():
        yield Passage(rest, first, True, here())
