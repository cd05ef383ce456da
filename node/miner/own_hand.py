"""A miner's side of `protocol.dealing`: the rows that it reads next, by the head that it knows."""

from collections.abc import Mapping

from node.miner.inner_loop import Claims, LocalWork
from protocol.dealing import ROUNDS_IN_HAND, hand_at, is_dealt
from protocol.messages import Manifest
from protocol.run import Run
from protocol.state.chain_view import ChainView
from protocol.state.global_state import GlobalState
from protocol.training.data.stretches import Stretches, count, taken

_ALL_PAGES = 2**60


class OwnHand:
    """In a run that deals no rows, it has no UID and is always empty."""

    def __init__(
        self, run: Run, me: str, view: ChainView, state: GlobalState, work: LocalWork
    ) -> None:
        self._run = run
        self._me = me
        self._view = view
        self._state = state
        self._work = work
        self._batch_size = run.spec.inner.batch_size

    @property
    def uid(self) -> int | None:
        neuron = self._view.neurons.get(self._me)
        return neuron.uid if neuron and self._run.spec.data.rows else None

    def at(self, block: int) -> Stretches:
        uid, table, uids = self.uid, self._state.head.message.table, len(self._view.neurons)
        return () if uid is None else hand_at(self._run, table, uid, block, uids)

    def coming(self, block: int) -> Stretches:
        """As much of that as we expect to read in the next rounds."""
        ours = (each for each in self._state.head.message.roster if each.hotkey == self._me)
        pace = sum(count(member.rows or ()) for member in ours)
        return taken(self.at(block), ROUNDS_IN_HAND * pace + 1)

    def read(self, claims: Mapping[int, int]) -> dict[int, Stretches]:
        """By block, the dealt rows of those pages."""
        dealt = self._work.dealt
        return {
            block: taken(dealt.get(block, ()), pages * self._batch_size)
            for block, pages in claims.items()
        }

    def is_followed(self) -> bool:
        """Whether the pages that we have read, and those to come, can be claimed on the head."""
        uid, work, head = self.uid, self._work, self._state.head.message
        pages: Claims = work.claims | ({} if work.block is None else {work.block: _ALL_PAGES})
        claims = {
            block: (pages[block] * self._batch_size, rows)
            for block, rows in self.read(pages).items()
        }
        return uid is None or is_dealt(self._run, head, head.round + 1, uid, claims)


def rows_by_block(manifest: Manifest) -> dict[int, Stretches]:
    return dict(zip(manifest.block_list, manifest.rows or (), strict=False))
