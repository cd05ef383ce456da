"""Packing a corpus's examples, each one whole, into the rows of one run."""

import shutil
from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from node.owner.data.examples import Tokens, fitting, open_shard
from node.owner.data.folder import TOKENIZER_FOLDER, read_manifest
from protocol.base.errors import OperatorError
from protocol.base.files import write_atomically
from protocol.training.data.shards import (
    FIRST,
    MANIFEST_FILE,
    UNTRAINED,
    Shard,
    ShardIndex,
    ShardWriter,
)


@dataclass
class Packed:
    examples: int = 0
    too_long: int = 0
    tokens: int = 0
    padding: int = 0


def pack(folder: Path, out: Path, row_tokens: int, *, one_a_row: bool = False) -> Packed:
    """Examples that are longer than a row are left out. The counts are of the train split."""
    manifest, counts = read_manifest(folder), Packed()
    packer = _Packer(folder, manifest, row_tokens, one_a_row)
    shutil.rmtree(out, ignore_errors=True)
    with ShardWriter(out, "train", manifest.vocab_size, flags=True) as train:
        for shard in manifest.train:
            packer.write(shard, train, counts)
    if not train.shards:
        raise OperatorError(
            f"all {counts.too_long:,} examples are longer than a row of {row_tokens} tokens; "
            "raise inner.sequence_length"
        )
    files: dict[str, list[str]] = {}
    with ShardWriter(out, "held_out", manifest.vocab_size, flags=True) as held_out:
        for shard in manifest.held_out:
            before = len(held_out.shards)
            packer.write(shard, held_out, Packed())
            held_out.finish()
            files[shard.file] = [each.file for each in held_out.shards[before:]]
    sources = tuple(
        replace(source, held_out=tuple(new for old in source.held_out for new in files[old]))
        for source in manifest.sources
    )
    packed = ShardIndex(
        manifest.vocab_size, train.shards, held_out.shards, True, row_tokens, sources
    )
    shutil.copytree(folder / TOKENIZER_FOLDER, out / TOKENIZER_FOLDER)
    write_atomically(out / MANIFEST_FILE, packed.encode())
    return counts


def best_fit(lengths: Sequence[int], room: int) -> list[list[int]]:
    """Each row's examples: the longest first, each into the fullest row that still holds it."""
    rows: list[list[int]] = []
    by_gap: dict[int, list[list[int]]] = {}
    gaps: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if (place := bisect_left(gaps, lengths[index])) == len(gaps):
            rows.append(row := [])
            gap = room
        else:
            row = by_gap[gap := gaps[place]].pop()
            if not by_gap[gap]:
                del by_gap[gaps.pop(place)]
        row.append(index)
        if (gap := gap - lengths[index]) not in by_gap:
            insort(gaps, gap)
        by_gap.setdefault(gap, []).append(row)
    return rows


@dataclass(frozen=True)
class _Packer:
    folder: Path
    manifest: ShardIndex
    row_tokens: int
    one_a_row: bool

    def write(self, shard: Shard, writer: ShardWriter, counts: Packed) -> None:
        tokens = open_shard(self.folder, self.manifest, shard)
        bytes_a_token = shard.text_bytes / max(_trained(tokens), 1)
        examples, too_long = fitting(tokens, self.row_tokens)
        counts.examples += len(examples) + too_long
        counts.too_long += too_long
        lengths = [self.row_tokens if self.one_a_row else len(each) for each in examples]
        for members in best_fit(lengths, self.row_tokens):
            row, filled = np.full(self.row_tokens, UNTRAINED, np.uint32), 0
            for example in (examples[index] for index in members):
                row[filled : filled + len(example)] = example
                row[filled] |= FIRST
                filled += len(example)
            writer.write(row, round(_trained(row) * bytes_a_token))
            counts.tokens += filled
            counts.padding += self.row_tokens - filled


def _trained(tokens: Tokens) -> int:
    return int(np.count_nonzero(tokens & (UNTRAINED | FIRST) == 0))
