"""Several sources as one corpus, in which every shard has each source's share.

Each source is first prepared on its own, which is the slow part and can resume. Its tokens are then
dealt into the final shards in short blocks, in a shuffled order.
"""

import math
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import numpy as np

from node.owner.data.examples import Tokens, open_shard
from node.owner.data.folder import TOKENIZER_FOLDER, is_prepared, read_manifest
from node.owner.data.passages import Split
from node.owner.data.prepare import Settings, claimed, prepare_source
from node.owner.data.resume import Counts, Job, open_resume_point, read_counts
from node.owner.data.sources import list_files
from node.owner.data.summary import Prepared
from node.owner.data.tokenizer import load_encoder
from node.owner.generation import write_stop_tokens
from protocol.base.errors import OperatorError
from protocol.base.files import write_atomically
from protocol.base.progress import Progress
from protocol.training.data.shards import (
    FIRST,
    MANIFEST_FILE,
    MAX_SOURCES,
    Shard,
    ShardIndex,
    ShardWriter,
    Source,
)

MAX_EPOCHS = 1000
_SOURCES_FOLDER = ".sources"
_BLOCKS_A_SHARD = 256
_BLOCK_TOKENS = (64, 2**14)
_LEAST_SOURCE_BYTES = 2**16


def parse_weights(text: str, sources: int) -> list[float]:
    try:
        weights = [float(each) for each in text.split(",")]
    except ValueError:
        weights = []
    if len(weights) != sources or not all(0 < each < 1e18 for each in weights):
        raise OperatorError(
            f"--weights {text} should be a number above 0 for each of the {sources} source(s), "
            "with commas between them, as in 3,1"
        )
    if sources > MAX_SOURCES:
        raise OperatorError(f"a mixture has at most {MAX_SOURCES} sources; put some in one folder")
    return [each / sum(weights) for each in weights]


def prepare_corpus(
    sources: Sequence[str],
    weights: Sequence[float] | None,
    out: Path,
    settings: Settings,
    overwrite: bool,
) -> Prepared:
    """Mixed if the sources have weights or need it, and otherwise one after the other."""
    skipped, kinds = list[str](), list[str]()
    if weights or _needs_mixing(sources, out, settings):
        index = _prepare_mixture(sources, weights, out, settings, overwrite, skipped, kinds)
    else:
        index = prepare_source(sources, out, settings, overwrite, skipped, kinds)
    return Prepared(index, read_counts(out), skipped, kinds)


def _needs_mixing(sources: Sequence[str], out: Path, settings: Settings) -> bool:
    """Whether sources without weights, one after the other, would fill different shards."""
    if not 1 < len(sources) <= MAX_SOURCES:
        return False
    listed = [list_files([source], out) for source in sources]
    sizes = [sum(file.size for file in files) for files in listed]
    names = [file.name for files in listed for file in files]
    is_large = sum(sizes) > min(settings.shard_tokens, settings.max_tokens or math.inf)
    return is_large and min(sizes) >= _LEAST_SOURCE_BYTES and len(set(names)) == len(names)


def _prepare_mixture(
    sources: Sequence[str],
    weights: Sequence[float] | None,
    out: Path,
    settings: Settings,
    overwrite: bool,
    skipped: list[str],
    kinds: list[str],
) -> ShardIndex:
    """`weights` are shares of the tokens. With none, each source has its own size."""
    listed = [list_files([source], out) for source in sources]
    job = Job([file for files in listed for file in files], [*settings.key(), sources, weights])
    end = load_encoder(settings.tokenizer).end
    sizes = [sum(file.size for file in files) for files in listed]
    shares = weights or [size / sum(sizes) for size in sizes]
    with claimed(out):
        point = open_resume_point(out, job, Split.of(1, None), overwrite=overwrite)
        if is_prepared(out):
            return read_manifest(out)
        parts = []
        for index, name in enumerate(_names(sources)):
            folder = out / _SOURCES_FOLDER / str(index)
            budget = settings.max_tokens and math.ceil(settings.max_tokens * shares[index])
            own = replace(settings, max_tokens=budget)
            prepare_source([sources[index]], folder, own, overwrite, skipped, kinds)
            parts.append(_Part(name, folder, read_manifest(folder), end))
        manifest = _mix(parts, weights, settings, out)
        if not weights and not manifest.examples:  # a plain corpus needs no list of sources
            manifest = replace(manifest, sources=())
        for part in sorted(parts, key=lambda part: part.manifest.examples):
            shutil.copytree(
                part.folder / TOKENIZER_FOLDER, out / TOKENIZER_FOLDER, dirs_exist_ok=True
            )
        point.file, point.train = len(job.files), manifest.train
        point.counts = sum((read_counts(part.folder) for part in parts), Counts())
        write_stop_tokens(out / TOKENIZER_FOLDER, point.counts.stops)
        point.save(out, job)
        write_atomically(out / MANIFEST_FILE, manifest.encode())
        shutil.rmtree(out / _SOURCES_FOLDER)
    return manifest


@dataclass(frozen=True)
class _Part:
    """One source, prepared."""

    name: str
    folder: Path
    manifest: ShardIndex
    end: int
    """The token that ends a document."""

    @property
    def tokens(self) -> int:
        return sum(shard.tokens for shard in self.manifest.train)

    def blocks(self, size: int, seed: int, *, flags: bool) -> Iterator[tuple[Tokens, int]]:
        """Yields blocks for ever, reshuffled in each epoch, each with the size of its text in
        bytes."""
        shards = self.manifest.train
        starts = np.cumsum([0, *(math.ceil(shard.tokens / size) for shard in shards)])
        for epoch in count():
            # The legacy generator's numbers are the same in every release of numpy.
            for block in np.random.RandomState([seed, epoch]).permutation(starts[-1]):
                index = int(starts.searchsorted(block, "right")) - 1
                shard, place = shards[index], int(block - starts[index]) * size
                tokens = open_shard(self.folder, self.manifest, shard)
                start, stop = (self._cut(tokens, each, size) for each in (place, place + size))
                if start < stop:
                    text_bytes = round(shard.text_bytes * (stop - start) / shard.tokens)
                    yield self._flagged(tokens[start:stop], flags), text_bytes

    def whole(self, shard: Shard, *, flags: bool) -> Tokens:
        return self._flagged(open_shard(self.folder, self.manifest, shard), flags)

    def _cut(self, tokens: Tokens, place: int, size: int) -> int:
        """Where the next example starts; or the next document, if one starts within a block."""
        if not 0 < place < len(tokens):
            return min(place, len(tokens))
        if not self.manifest.examples:
            ends = np.flatnonzero(tokens[place - 1 : place - 1 + size] == self.end)
            return place + int(ends[0]) if len(ends) else place
        for start in range(place, len(tokens), size):
            if len(firsts := np.flatnonzero(tokens[start : start + size] & FIRST)):
                return start + int(firsts[0])
        return len(tokens)

    def _flagged(self, tokens: Tokens, flags: bool) -> Tokens:
        """Beside chats, each document is an example too."""
        if not flags or self.manifest.examples:
            return tokens
        flagged = tokens.astype(np.uint32)
        flagged[np.append(True, tokens[:-1] == self.end)] |= FIRST
        return flagged


def _mix(
    parts: Sequence[_Part], weights: Sequence[float] | None, settings: Settings, out: Path
) -> ShardIndex:
    total = sum(part.tokens for part in parts)
    if weights:
        total = settings.max_tokens or total
    quotas = [max(round(total * w), 1) for w in weights or ()] or [part.tokens for part in parts]
    for part, quota in zip(parts, quotas, strict=True):
        if quota > MAX_EPOCHS * part.tokens:
            raise OperatorError(
                f"{part.name} has {part.tokens:,} tokens, which would be repeated over "
                f"{MAX_EPOCHS:,} times; lower its weight, or --max-tokens"
            )
    flags, vocab_size = any(p.manifest.examples for p in parts), parts[0].manifest.vocab_size
    size = int(np.clip(min(settings.shard_tokens, total) // _BLOCKS_A_SHARD, *_BLOCK_TOKENS))
    streams = [part.blocks(size, seed, flags=flags) for seed, part in enumerate(parts)]
    taken, progress = [0] * len(parts), Progress("mixing", sum(quotas), "tokens")
    train = ShardWriter(out, "train", vocab_size, shard_tokens=settings.shard_tokens, flags=flags)
    with train:
        while (behind := min((taken[n] / quota, n) for n, quota in enumerate(quotas)))[0] < 1:
            tokens, text_bytes = next(streams[behind[1]])
            train.write(tokens, text_bytes)
            taken[behind[1]] += len(tokens)
            progress.reach(min(sum(taken), sum(quotas)))
    sources = []
    with ShardWriter(out, "held_out", vocab_size, flags=flags) as held_out:
        for part, share in zip(parts, taken, strict=True):
            before = len(held_out.shards)
            for shard in part.manifest.held_out:
                held_out.write(part.whole(shard, flags=flags), shard.text_bytes)
            held_out.finish()
            files = tuple(shard.file for shard in held_out.shards[before:])
            sources.append(Source(part.name, share, share / part.tokens, files))
    return ShardIndex(vocab_size, train.shards, held_out.shards, flags, None, tuple(sources))


def _names(sources: Sequence[str]) -> list[str]:
    """Short names for the sources, as keys of the training log. They reveal no path."""
    stems = []
    for source in sources:
        hub = re.match(r"hf://datasets/[^/]+/([^/]+)", source)
        stem = hub[1] if hub else Path(source).expanduser().absolute().name.partition(".")[0]
        stems.append(re.sub(r"[^A-Za-z0-9-]+", "-", stem).strip("-")[:40] or "source")
    return [f"{stem}_{n}" if stems.count(stem) > 1 else stem for n, stem in enumerate(stems, 1)]
