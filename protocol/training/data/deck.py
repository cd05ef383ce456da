"""Rows dealt without replacement, in an order that anyone can rebuild.

The shards are cut into rows that do not overlap. Each epoch shuffles them all, in two stages: the
shards are shuffled and split into groups of at most eight, and the rows are shuffled within each
group. A small corpus is thus shuffled whole, while a stretch of a large one needs only eight
shards. A mixture stays mixed, since each of its shards has every source's share.

Hands are stretches of that order, and so share no row. No table of rows is kept, and the order
rests on SHAKE-256 alone, not on a library's generator.
"""

import hashlib
import json
import math
import struct
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise

from protocol.training.data.shards import Shard

GROUP_SHARDS = 8
_FEISTEL_ROUNDS = 6

Place = tuple[Shard, int]
"""A row's shard, and its first token there."""


@dataclass(frozen=True)
class _Group:
    """Shards whose rows are shuffled together."""

    shards: list[Shard]
    ends: list[int]
    key: bytes


class Deck:
    """Rows of `width` tokens, epoch after epoch: position `p` is in epoch `p // rows`."""

    def __init__(self, shards: Sequence[Shard], width: int, seed: int) -> None:
        self.rows = count_rows(shards, width)
        self._shards = shards
        self._width = width
        self._seed = seed
        self._epoch = lru_cache(maxsize=4)(self._shuffle)

    def position(self, hand: int, hands: int, index: int) -> int:
        """Where row `index` of that hand lies. Hands that keep pace end each epoch together."""
        if not 0 <= hand < hands or index < 0:
            raise ValueError(f"there is no row {index} of hand {hand} out of {hands}")
        epoch, turn = divmod(index * hands + hand, self.rows)
        depth, stretch = divmod(turn, hands)
        length, longer = divmod(self.rows, hands)
        return epoch * self.rows + stretch * length + min(stretch, longer) + depth

    def place(self, position: int) -> Place:
        group, index = self._group_at(position)
        shard, row = stretch_at(group.ends, _permute(index, group.ends[-1], group.key))
        return group.shards[shard], row * self._width

    def shards_between(self, start: int, end: int) -> Iterator[Shard]:
        """The shards that those positions are shuffled from, in the order of need."""
        while start < end:
            group, index = self._group_at(start)
            yield from group.shards
            start += group.ends[-1] - index

    def _group_at(self, position: int) -> tuple[_Group, int]:
        groups, ends = self._epoch(position // self.rows)
        number, index = stretch_at(ends, position % self.rows)
        return groups[number], index

    def _shuffle(self, epoch: int) -> tuple[list[_Group], list[int]]:
        total = len(self._shards)
        lots = draw(total, "order", self._seed, epoch)
        order = [self._shards[index] for index in sorted(range(total), key=lots.__getitem__)]
        count, groups = math.ceil(total / GROUP_SHARDS), list[_Group]()
        for start, end in pairwise(number * total // count for number in range(count + 1)):
            shards = order[start:end]
            ends = list(accumulate(shard.tokens // self._width for shard in shards))
            key = struct.pack("<2Q", *draw(2, "rows", self._seed, epoch, len(groups)))
            groups.append(_Group(shards, ends, key))
        return groups, list(accumulate(group.ends[-1] for group in groups))


def count_rows(shards: Sequence[Shard], width: int) -> int:
    return sum(shard.tokens // width for shard in shards)


def _permute(index: int, size: int, key: bytes) -> int:
    """A keyed permutation of `range(size)`: a Feistel network on the smallest square that holds
    them all, applied again until the result falls inside (cycle walking)."""
    side = math.isqrt(size - 1) + 1
    while True:
        left, right = divmod(index, side)
        for number in range(_FEISTEL_ROUNDS):
            noise = hashlib.shake_256(key + struct.pack("<BQ", number, right)).digest(8)
            left, right = right, (left + int.from_bytes(noise, "little")) % side
        index = left * side + right
        if index < size:
            return index


def draw(count: int, *key: str | int) -> tuple[int, ...]:
    """Random 64-bit numbers that depend on no library's generator."""
    text = json.dumps(["swarm-node/pages/1", *key], separators=(",", ":"))
    return struct.unpack(f"<{count}Q", hashlib.shake_256(text.encode()).digest(8 * count))


def stretch_at(ends: Sequence[int], position: int) -> tuple[int, int]:
    """Which of the stretches with these running ends holds the position, and where in it."""
    index = bisect_right(ends, position)
    return index, position - (ends[index - 1] if index else 0)
