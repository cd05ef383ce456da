"""The outer step of a round that is not yet decided."""

from protocol.base.signing import digest_of
from protocol.messages import BlobRef, Seal
from protocol.state.global_state import GlobalState


class NextState:
    """Steps each part once for each result that it is given, and keeps only the latest on
    disk. Threads may share it, as long as they work on different parts."""

    def __init__(self, state: GlobalState, base: Seal) -> None:
        self._state = state
        self._store = state.store
        self._base = base
        self._in_use = {*base.pieces, *(ref.digest for ref in base.reduced)}
        self._latest: dict[int, tuple[str, str]] = {}
        """By part: the digests of its reduced part and of the piece that this gave."""

    def step(self, index: int, reduced: bytes) -> tuple[BlobRef, str]:
        """Stores the reduced part and the new piece, and returns their names."""
        digest = self._store.put(reduced, digest_of(reduced))
        source, piece = self._latest.get(index, ("", ""))
        if source != digest or not self._store.has(piece):
            for stale in {source, piece} - {"", digest} - self._in_use:
                self._store.remove(stale)
            piece = self._state.step(index, self._base, digest)
            self._latest[index] = digest, piece
        return BlobRef(digest=digest, length=len(reduced)), piece

    def piece(self, index: int, reduced: bytes) -> bytes:
        return self._store.get(self.step(index, reduced)[1])
