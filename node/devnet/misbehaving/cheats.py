"""Ways to be paid without doing the work, for the demo's peers and the incentives benchmark."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from node.devnet.misbehaving import shortcuts
from protocol.training.data.shards import UNTRAINED
from protocol.training.factors import REFRESH_SHARE
from protocol.training.model.network import Network
from protocol.training.trainer import Trainer

DISGUISE = 0.5
"""The norm of the noise that hides a copy, as a share of the copy's."""
SPIKES = 16


@dataclass(frozen=True)
class Seen:
    """What a cheater has to work with when it sends a fragment."""

    own: Tensor
    """What an honest miner would send after the training that it really did."""
    usual_norm: float
    """Its guess at the norm of an honest contribution of so many steps."""
    generator: torch.Generator
    result: Tensor | None = None
    """How the fragment last moved, with a gradient's sign."""
    stolen: Tensor | None = None
    """For a twin, what its sibling last sent of the fragment."""


@dataclass(frozen=True)
class Cheat:
    """With the defaults, an honest miner."""

    effort: float = 1.0
    """The share of its claimed steps that it takes."""
    boast: int = 1
    """How many steps it claims in the time of one."""
    wrong_pages: bool = False
    forge: Callable[[Seen], Tensor] | None = None
    resize: bool = False
    """It brings what it forged to the usual norm, to look like the others."""
    period: int = 1
    """It cheats in one round of this many."""
    shortcut: Callable[[Network], AbstractContextManager[object]] = nullcontext
    """What it leaves out of each pass."""
    step_cost: float = 1.0
    """What its step would cost, where an honest one is 1. The weights' gradients are a third."""
    prefix: float = 1.0
    """The share of each row that it reads."""
    rows: int | None = None
    """How many of a page's rows it cuts short so, if not all."""
    coasts_every: int | None = None
    """One in so many steps has no gradient, and goes where the momentum takes it."""
    measures: float = 1.0
    """The share of the factors' rows that it reads."""
    cuts_trace: bool = False
    """It shows as few of its earlier steps as it can, so that replays start late."""
    sends_every: int = 1
    """It sits out all but one in so many syncs of a fragment."""
    unsent: int = 0
    """It ends each claim with so many times as many steps, which it neither takes nor sends."""
    header_steps: int = 1
    """Its headers name so many times its steps."""
    hides_trace: bool = False
    shuns: bool = False
    """As a reducer, it leaves everybody else out."""

    def in_round(self, round: int) -> "Cheat":
        return self if round % self.period == 0 else Cheat()

    def takes(self, step: int) -> bool:
        """Whether it really takes this step. Those that it skips are evenly spread."""
        return math.ceil((step + 1) * self.effort) > math.ceil(step * self.effort)

    def step(self, trainer: Trainer, page: Tensor, rate_factor: float, number: int = 1) -> None:
        page = page.flip(1) if self.wrong_pages else page.clone()
        coasts = self.coasts_every and number % self.coasts_every == 0
        page[: self.rows, 0 if coasts else math.ceil(self.prefix * page.shape[1]) :] |= UNTRAINED
        with self.shortcut(trainer.network):
            trainer.step(page, rate_factor)

    def sent(self, seen: Seen) -> Tensor:
        update = self.forge(seen) if self.forge else seen.own
        return sized(update, seen.usual_norm) if self.resize else update


def sized(update: Tensor, norm: float) -> Tensor:
    return update * (norm / (float(update.norm()) or 1))


def _noise(seen: Seen) -> Tensor:
    return torch.randn(len(seen.own), generator=seen.generator)


def _spike(seen: Seen) -> Tensor:
    update = torch.zeros_like(seen.own)
    update[torch.randint(len(update), (SPIKES,), generator=seen.generator)] = 1
    return update


def _copy(seen: Seen) -> Tensor:
    loot = seen.result if seen.stolen is None else seen.stolen
    return _noise(seen) if loot is None else sized(loot, 1) + sized(_noise(seen), DISGUISE)


def _echo(seen: Seen) -> Tensor:
    return seen.own if seen.result is None else seen.own + sized(seen.result, seen.usual_norm)


def poison(share: float) -> Callable[[Seen], Tensor]:
    """All poisoners push one way, sync after sync, by that share of their real work's length."""

    def forge(seen: Seen) -> Tensor:
        push = torch.randn(len(seen.own), generator=torch.Generator().manual_seed(0))
        return seen.own + sized(push, share * float(seen.own.norm()))

    return forge


_LAZY = Cheat(effort=0.1)
_PADDED = replace(_LAZY, resize=True)
_NOISE = Cheat(effort=0, forge=_noise, resize=True)
_COPY = replace(_NOISE, forge=_copy)

CHEATS = {
    "noise": _NOISE,
    "zero": Cheat(effort=0),
    "flip": Cheat(forge=lambda seen: -seen.own),
    "scale": Cheat(forge=lambda seen: 100 * seen.own),
    "spike": replace(_NOISE, forge=_spike),
    "copy": _COPY,
    "echo": replace(_PADDED, forge=_echo),
    "lazy": _LAZY,
    "wrong-data": Cheat(wrong_pages=True),
    "twin": _COPY,
    "on-off": replace(_LAZY, period=2),
    "padded": _PADDED,
    "flicker": replace(_PADDED, period=2),
    "boast": Cheat(effort=0.5, boast=2),
    "braggart": replace(_NOISE, boast=50),
    "poison": Cheat(forge=poison(DISGUISE)),
    "skimmer": Cheat(effort=0.8),
    "shallow": Cheat(shortcut=shortcuts.half_depth, step_cost=0.5),
    "prefix": Cheat(prefix=0.5, step_cost=0.5),
    "one-matrix": Cheat(shortcut=shortcuts.one_matrix, step_cost=2.2 / 3),
    "thinned": Cheat(shortcut=shortcuts.half_of_tokens, step_cost=2.5 / 3),
    "narrow": Cheat(shortcut=shortcuts.half_width, step_cost=0.65),
    "sliver": Cheat(shortcut=shortcuts.third_of_channels, step_cost=7 / 9),
    "ungated": Cheat(shortcut=shortcuts.ungated, step_cost=0.84),
    "coarse": Cheat(shortcut=shortcuts.four_bits, step_cost=0.5),
    "hoarder": replace(_NOISE, sends_every=8),
    "unsent": Cheat(unsent=1),
    "inflated": Cheat(header_steps=4),
    "deserter": replace(_NOISE, hides_trace=True, period=2),
    "favouring": Cheat(shuns=True),
    "coasting": Cheat(coasts_every=20, step_cost=0.95),
    "guessing": Cheat(measures=0.5, step_cost=1 - REFRESH_SHARE / 2),
    "drifter": Cheat(prefix=0.8, step_cost=0.8, sends_every=8),
    "amnesiac": Cheat(prefix=0.8, step_cost=0.8, cuts_trace=True),
    "eight-bit": Cheat(shortcut=shortcuts.eight_bits, step_cost=0.75),
}
"""A `twin` is the second UID of a miner that trains once, honestly, for both."""
