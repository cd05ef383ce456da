"""Ways to be paid without doing the work, for the demo's peers and the incentives benchmark."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from node.devnet.misbehaving import shortcuts
from protocol.training import receipts
from protocol.training.config import STEP_RECEIPT_BITS
from protocol.training.data.shards import UNTRAINED
from protocol.training.model.network import Network
from protocol.training.trainer import Trainer
from protocol.update.rule import UpdateRule

DISGUISE = 0.5
"""The norm of the noise that hides a copy, as a share of the copy's."""
SPIKES = 16


@dataclass(frozen=True)
class Seen:
    """What a cheater has to work with at a boundary. Updates are flat, like the weights."""

    own: Tensor
    """What an honest miner would send after the training that it really did."""
    usual_norm: float
    """Its guess at the norm of an honest contribution with its claim."""
    generator: torch.Generator
    result: Tensor | None = None
    """The last global update."""
    stolen: Tensor | None = None
    """Another miner's contribution to the last round or, for a twin, its sibling's to this one."""


@dataclass(frozen=True)
class Cheat:
    """With the defaults, an honest miner."""

    effort: float = 1.0
    """The share of its claimed pages that it trains on."""
    boast: float = 1.0
    """Its claim, in what its GPU could train on in a round."""
    wrong_pages: bool = False
    forge: Callable[[Seen], Tensor] | None = None
    resize: bool = False
    """It brings what it forged to the usual norm, to look like the others."""
    period: int = 1
    """It cheats in one round of this many."""
    updates: float = 1.0
    """The share of the pages that it reads which it learns from. The rest only give receipts."""
    shortcut: Callable[[Network], AbstractContextManager[object]] = nullcontext
    """What it leaves out of each pass."""
    step_cost: float = 1.0
    """What its step would cost, where an honest one is 1. The weights' gradients are a third."""
    rate: float = 1.0
    """Its learning rate, as a share of the run's."""
    prefix: float = 1.0
    """The share of each row that it reads."""
    blur: float = 0.0
    """The share of its row receipts' bits that it flips, so that false ones stand out less."""

    def in_round(self, round: int) -> "Cheat":
        return self if round % self.period == 0 else Cheat()

    def trains_on(self, page: int) -> bool:
        """Whether it really trains on this claimed page. Those pages are evenly spread."""
        return math.ceil((page + 1) * self.effort) > math.ceil(page * self.effort)

    def step(
        self, trainer: Trainer, count: int, page: Tensor, rate_factor: float, salt: str | None
    ) -> Tensor | None:
        """Its step number `count`, in place of `trainer.step`."""
        page = page.clone()
        page[:, math.ceil(self.prefix * page.shape[1]) :] |= UNTRAINED
        learns = math.ceil((count + 1) * self.updates) > math.ceil(count * self.updates)
        with self.shortcut(trainer.network):
            if learns:
                made = trainer.step(page, rate_factor * self.rate, salt)
            else:
                made = shortcuts.row_receipts_alone(trainer, page, salt)
        if made is None or not self.blur:
            return made
        dice = torch.rand(8 * len(made), generator=torch.Generator().manual_seed(count))
        rows, step = (self.blur - dice).tensor_split([-STEP_RECEIPT_BITS])
        return made ^ receipts.pack(rows, 0 * step).to(made.device)

    def pages_of(self, hotkey: str) -> str:
        """Whose pages it trains on."""
        return hotkey[::-1] + "?" if self.wrong_pages else hotkey

    def payloads(self, rule: UpdateRule, honest: Sequence[bytes], seen: Seen) -> list[bytes]:
        if self.forge is None:
            return list(honest)
        update = self.forge(seen)
        if self.resize:
            # A codec may drop most of a norm, and it is the rest that a validator sees.
            left = float(decode(rule, encode(rule, update)).norm())
            update = update * (seen.usual_norm / (left or 1))
        return encode(rule, update)


def encode(rule: UpdateRule, update: Tensor) -> list[bytes]:
    return [rule.encode(n, update[rule.layout.span(n)]) for n in range(rule.layout.parts)]


def decode(rule: UpdateRule, payloads: Sequence[bytes]) -> Tensor:
    return torch.cat([rule.decode(index, payload) for index, payload in enumerate(payloads)])


def _sized(update: Tensor, norm: float) -> Tensor:
    return update * (norm / (float(update.norm()) or 1))


def _noise(seen: Seen) -> Tensor:
    return torch.randn(len(seen.own), generator=seen.generator)


def _spike(seen: Seen) -> Tensor:
    update = torch.zeros_like(seen.own)
    update[torch.randint(len(update), (SPIKES,), generator=seen.generator)] = 1
    return update


def _copy(seen: Seen) -> Tensor:
    if seen.stolen is None:
        return _noise(seen)
    return _sized(seen.stolen, 1) + _sized(_noise(seen), DISGUISE)


def _echo(seen: Seen) -> Tensor:
    return seen.own if seen.result is None else seen.own + _sized(seen.result, seen.usual_norm)


def _poison(seen: Seen) -> Tensor:
    """All poisoners push one way, round after round, under as much real work."""
    push = torch.randn(len(seen.own), generator=torch.Generator().manual_seed(0))
    sent = max(int(seen.own.count_nonzero()), 1)
    push[push.abs() < push.abs().topk(sent).values[-1]] = 0
    return seen.own + _sized(push, DISGUISE * float(seen.own.norm()))


_LAZY = Cheat(effort=0.1)
_RESIZED = Cheat(forge=lambda seen: seen.own, resize=True)
_PADDED = replace(_RESIZED, effort=0.1)
_COPY = Cheat(effort=0, forge=_copy, resize=True)

CHEATS = {
    "noise": Cheat(effort=0, forge=_noise, resize=True),
    "zero": Cheat(effort=0, forge=lambda seen: torch.zeros_like(seen.own)),
    "flip": Cheat(forge=lambda seen: -seen.own),
    "scale": Cheat(forge=lambda seen: 100 * seen.own),
    "spike": Cheat(effort=0, forge=_spike, resize=True),
    "copy": _COPY,
    "echo": replace(_LAZY, forge=_echo, resize=True),
    "lazy": _LAZY,
    "wrong-data": Cheat(wrong_pages=True),
    "twin": _COPY,
    "on-off": replace(_LAZY, period=2),
    "padded": _PADDED,
    "flicker": replace(_PADDED, period=2),
    "boast": Cheat(effort=0.5, boast=2),
    "braggart": Cheat(effort=0.0005, boast=1000),
    "poison": Cheat(forge=_poison),
    "skimmer": Cheat(effort=0.8, boast=1.25),
    "shallow": Cheat(shortcut=shortcuts.half_depth, step_cost=0.5),
    "receipts-only": replace(_RESIZED, updates=0.1, step_cost=2.1 / 3),
    # Gradients that are all taken at the base are those that the mark test looks for.
    "audit-trained": replace(_RESIZED, updates=0.5, rate=0.01, step_cost=2.5 / 3),
    "prefix": Cheat(prefix=0.5, blur=0.15, step_cost=0.5),
    "blurred": replace(_RESIZED, effort=0.6, blur=0.33),
    "one-matrix": replace(
        _RESIZED, effort=0.96, rate=0.01, shortcut=shortcuts.one_matrix, step_cost=2.2 / 3
    ),
    "thinned": Cheat(shortcut=shortcuts.half_of_tokens, step_cost=2.5 / 3),
    "narrow": Cheat(shortcut=shortcuts.half_width, step_cost=0.65),
    "sliver": Cheat(shortcut=shortcuts.third_of_channels, step_cost=7 / 9),
    "ungated": Cheat(shortcut=shortcuts.ungated, step_cost=0.84),
}
"""A `twin` is the second UID of a miner that trains once, honestly, for both."""
