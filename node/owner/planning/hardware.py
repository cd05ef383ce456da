"""The cards that we know, and the miners that are assumed where the owner names none."""

import difflib
import re
from dataclasses import dataclass

from protocol.base.errors import OperatorError

MINERS = 8
LINK = 100.0
VALIDATOR_LINK = 1000.0
HOST_GIB_A_GPU = 256
MOST_HOST_GIB = 2048
"""A machine with eight H100s usually has this, and one with fewer its share at most."""
_SMALLEST_FOR_A_GPU = 10_000_000


@dataclass(frozen=True)
class Card:
    name: str
    gib: int | None
    """What a program can use. A CPU has the host's memory."""
    teraflops: float
    """The maker's dense bfloat16 rate, with float32 sums."""


CPU = Card("cpu", None, 0.083)
"""One core's fastest float32 matmul, as `benchmarks.inner_loop` rates it."""
CARDS = {
    card.name: card
    for card in (
        Card("b200", 178, 2250),
        Card("h200", 140, 989),
        Card("h100", 79, 989),
        Card("h100-pcie", 79, 756),
        Card("a100", 79, 312),
        Card("a100-40gb", 39, 312),
        Card("l40s", 44, 362),
        Card("a6000", 47, 155),
        Card("a10", 22, 125),
        Card("l4", 22, 121),
        Card("rtx5090", 31, 210),
        Card("rtx4090", 23, 165),
        Card("rtx3090", 23, 71),
        CPU,
    )
}
LARGEST_CARD = max(CARDS.values(), key=lambda card: card.gib or 0)


def find_card(name: str) -> Card:
    """Also as a provider lists it: "NVIDIA GeForce RTX 4090", "H100 SXM", "A100-80GB"."""

    def bare(text: str) -> str:
        return re.sub(r"nvidia|geforce|rtx|sxm\d?|80 ?gb|[^a-z0-9]", "", text.lower())

    cards = {bare(known): card for known, card in CARDS.items()}
    if card := cards.get(bare(name)):
        return card
    close = difflib.get_close_matches(bare(name), cards, n=1)
    guess = f"did you mean {cards[close[0]].name}? " if close else ""
    raise OperatorError(
        f"--gpu {name[:40]!r} is no card that we know; {guess}We know {', '.join(CARDS)}. For "
        "another, give --tokens-per-second as `node bench` measures it"
    )


def usual_card(parameters: int) -> Card:
    return CPU if parameters < _SMALLEST_FOR_A_GPU else CARDS["h100"]
