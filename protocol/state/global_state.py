"""The sealed state: its pieces in the blob store, as the head seal names them."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from torch import Tensor

from protocol.base import stored
from protocol.base.errors import NotFoundError
from protocol.base.schema import StrictModel
from protocol.messages import Anchor, Seal, Signed, anchor_of
from protocol.state.blobs import BlobStore
from protocol.state.scratch import Scratch
from protocol.update.rule import UpdateRule

log = logging.getLogger(__name__)


class _Applied(StrictModel):
    version: Literal[1] = 1
    head: Anchor


class GlobalState:
    """Pieces are only ever added, so a round is applied by one assignment: whole or not at all."""

    def __init__(self, rule: UpdateRule, store: BlobStore, path: Path) -> None:
        self.rule = rule
        self.store = store
        self.scratch = Scratch(path.parent)
        self.recent: Sequence[Signed[Seal]] = ()
        """The head and its ancestors, newest first. Empty until the first catch-up."""
        self._path = path
        self.result_bytes = rule.config.state_bytes(rule.layout.size)
        """How much of past rounds' results we keep. Beyond that, the state is the smaller."""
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
        self.result_bytes //= 4

    def move_to(self, recent: Sequence[Signed[Seal]]) -> None:
        self.recent, self.applied = recent, anchor_of(recent[0])
        self.store.hold(
            "state",
            [
                *self.head.message.pieces,
                *(seal.ref.digest for seal in recent),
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

    def weights(self, seal: Seal) -> Tensor:
        flat = self.scratch.empty(self.rule.layout.size)
        self.give_weights(seal, lambda values, start: flat[start:][: len(values)].copy_(values))
        return flat

    def give_weights(self, seal: Seal, write: Callable[[Tensor, int], object]) -> None:
        """A piece at a time, each with its start."""
        for index, span in enumerate(self.rule.layout.pieces):
            write(self.rule.open_piece(index, self.store.get(seal.pieces[index]))[0], span.start)
