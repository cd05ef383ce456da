"""Random choices that follow from a block's hash, so that they repeat but cannot be foreseen."""

import hashlib
import itertools
import json


def draw(*key: str | int) -> int:
    """A 64-bit number that depends on the whole key and on no library's generator."""
    text = json.dumps(["swarm-node/draws/1", *key], separators=(",", ":"))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")


def chance(*key: str | int) -> float:
    """Like `draw`, evenly spread between 0 and 1, and never either."""
    return ((draw(*key) >> 12) + 0.5) / 2**52


def distinct_draws(count: int, among: int, *key: str | int) -> list[int]:
    """So many different numbers below `among`, or all of them."""
    found, attempts = dict[int, None](), itertools.count()
    while len(found) < min(count, among):
        found[draw(*key, next(attempts)) % among] = None
    return list(found)
