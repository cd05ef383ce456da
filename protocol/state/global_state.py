"""The global state: one piece for each part, in the blob store, as the head seal names them."""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from protocol.base import stored
from protocol.base.errors import InvalidError, NotFoundError
from protocol.base.schema import StrictModel
from protocol.base.signing import digest_of
from protocol.messages import Anchor, Seal, Signed, anchor_of
from protocol.state.blobs import BlobStore
from protocol.update.rule import UpdateRule
from protocol.update.sizes import MINER_RESULT_BYTES

log = logging.getLogger(__name__)


class _Applied(StrictModel):
    version: Literal[1] = 1
    head: Anchor


class GlobalState:
    """Pieces are only ever added, so a round is applied by one assignment: whole or not at all."""

    def __init__(self, rule: UpdateRule, store: BlobStore, path: Path) -> None:
        self.rule = rule
        self.store = store
        self.recent: Sequence[Signed[Seal]] = ()
        """The head and its ancestors, newest first. Empty until the first catch-up."""
        self._path = path
        self._result_bytes = math.inf
        self._stepped: dict[tuple[str, str], str] = {}
        """The pieces that we have computed since the last move, by old piece and reduced part."""
        saved = stored.load(_Applied, path)
        self.applied: Anchor | None = saved.head if saved else None
        """The last seal applied, in this process or an earlier one."""

    @property
    def head(self) -> Signed[Seal]:
        return self.recent[0]

    def is_at(self, anchor: Anchor | None) -> bool:
        return (
            bool(self.recent)
            and self.applied == anchor
            and all(map(self.store.has, self.head.message.pieces))
        )

    def save_disk(self) -> None:
        """Keep no spare files, and only the newest results. For miners, whose disks are rented by
        the gigabyte; validators serve the older results."""
        self.store.keeps_spares = False
        self._result_bytes = MINER_RESULT_BYTES * self.rule.layout.size

    def move_to(self, recent: Sequence[Signed[Seal]]) -> None:
        self.recent, self.applied = recent, anchor_of(recent[0])
        self._stepped = {}
        totals = accumulate(sum(ref.length for ref in seal.message.reduced) for seal in recent)
        kept = max(sum(total <= self._result_bytes for total in totals), 1)
        self.store.hold(
            "state",
            [
                *self.head.message.pieces,
                *(seal.ref.digest for seal in recent),
                *(ref.digest for seal in recent[:kept] for ref in seal.message.reduced),
            ],
        )
        try:
            stored.save(_Applied(head=self.applied), self._path)
        except OSError as error:
            log.error("could not write %s: %s", self._path, error)

    def seal_of(self, number: int) -> Signed[Seal] | None:
        return next((seal for seal in self.recent if seal.message.round == number), None)

    def manifests(self, seal: Seal) -> dict[str, bytes]:
        """By hotkey: those of its members' manifests that we hold."""
        found = {}
        for member in seal.roster:
            with suppress(NotFoundError):
                found[member.hotkey] = self.store.get(member.manifest.digest)
        return found

    def was_skipped(self, number: int) -> bool:
        """For a round that has settled. False if it lies too far back to tell."""
        oldest = self.recent[-1].message.previous
        return self.seal_of(number) is None and (oldest is None or oldest.round < number)

    def step(self, index: int, base: Seal, reduced: str) -> str:
        """Take one part's outer step from `base`. Returns the new piece's digest."""
        piece = self.rule.step(index, self.store.get(base.pieces[index]), self.store.get(reduced))
        digest = self._stepped[base.pieces[index], reduced] = self.store.put(
            piece, digest_of(piece)
        )
        return digest

    def has_replayed(self, index: int, base: Seal, seal: Seal) -> bool:
        """To hold a blob of the sealed name is not enough: a seal could name any that we hold."""
        piece = self._stepped.get((base.pieces[index], seal.reduced[index].digest))
        return piece == seal.pieces[index] and self.store.has(piece)

    def replay(self, index: int, base: Seal, seal: Seal) -> None:
        if self.has_replayed(index, base, seal):
            return
        if self.step(index, base, seal.reduced[index].digest) != seal.pieces[index]:
            raise InvalidError(f"the outer step of part {index} gives another state than sealed")

    def part_weights(self, index: int, seal: Seal) -> Tensor:
        return self.rule.open_piece(index, self.store.get(seal.pieces[index]))[0]

    def weights(self, seal: Seal, out: Tensor | None = None) -> Tensor:
        layout = self.rule.layout
        flat = torch.empty(layout.size) if out is None else out
        for index in range(layout.parts):
            flat[layout.span(index)] = self.part_weights(index, seal)
        return flat
