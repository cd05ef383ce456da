"""Where each registered hotkey can be reached."""

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache

from protocol.base.errors import InvalidError
from protocol.base.interfaces import Address
from protocol.messages import PeerRecord, open_signed
from protocol.state.chain_view import ChainView


@lru_cache(4096)
def open_record(blob: bytes, run: str) -> PeerRecord:
    """A peer shows the same record with every request; its signature is checked once."""
    return open_signed(PeerRecord, blob, run).message


class Directory:
    """A chain commitment gives a first address; a signed record that is no older overrides it."""

    def __init__(self, run: str, view: ChainView) -> None:
        self._run = run
        self._view = view
        self._records: dict[str, PeerRecord] = {}
        self._peer_ids: set[str] = set()
        self._indexed_at: int | None = None

    def note(self, record: PeerRecord) -> None:
        """A record that its own peer has just shown us."""
        old = self._records.get(record.hotkey)
        if old and old.peer_id != record.peer_id:
            self._indexed_at = None  # a hotkey does not get a share of our attention for each id
        self._records[record.hotkey] = record
        self._peer_ids.add(record.peer_id)

    def note_published(self, entries: Mapping[str, bytes]) -> None:
        for hotkey, blob in entries.items():
            if len(blob) > PeerRecord.LIMIT:
                continue
            with suppress(InvalidError):
                record = open_record(blob, self._run)
                known = self._records.get(hotkey)
                if record.hotkey == hotkey and (known is None or record.block > known.block):
                    self.note(record)

    def address(self, hotkey: str) -> Address | None:
        record, commitment = self._records.get(hotkey), self._view.commitments.get(hotkey)
        if commitment and (record is None or record.block < self._view.written[hotkey].block):
            # A short commitment may have had no room for any address.
            repeats = record and commitment.multiaddrs[:1] in (record.multiaddrs[:1], ())
            if not (record and repeats and record.peer_id == commitment.peer_id):
                return Address(commitment.peer_id, commitment.multiaddrs)
        return Address(record.peer_id, record.multiaddrs) if record else None

    def bandwidth(self, hotkey: str) -> float:
        record = self._records.get(hotkey)
        return record.bandwidth if record and record.multiaddrs else 0.0

    def knows(self, peer_id: str) -> bool:
        """Whether a registered hotkey has named this peer. Cheap enough to ask of every stream."""
        if self._indexed_at != self._view.block:
            self._indexed_at = self._view.block
            neurons = self._view.neurons
            self._records = {key: value for key, value in self._records.items() if key in neurons}
            self._peer_ids = {each.peer_id for each in self._records.values()}
            self._peer_ids |= {each.peer_id for each in self._view.commitments.values()}
        return peer_id in self._peer_ids
