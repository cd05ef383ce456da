"""DHT entries: signed by a hotkey, stored under a key that only that hotkey can write."""

import struct
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

from hivemind.dht.protocol import DHTProtocol
from hivemind.dht.routing import DHTID
from hivemind.dht.validation import DHTRecord, RecordValidatorBase
from hivemind.utils.timed_storage import ValueWithExpiration

from protocol.base.errors import InvalidError
from protocol.base.interfaces import Hotkey
from protocol.base.signing import signature_is_valid

MAX_VALUE_BYTES = 128 << 10
MAX_TOPIC_BYTES = 255
MAX_ENTRY_BYTES = MAX_VALUE_BYTES + 1024
MAX_SECONDS = 24 * 3600

_VERSION = 1
_DOMAIN = b"swarm-node dht entry\0"
_HEADER = struct.Struct("!BddBB64s")
"""Version, issued, expires, hotkey length, topic length, signature. Then those and the value."""
_CLOCK_SLACK_SECONDS = 300
_MAX_HOTKEYS = 4096


@lru_cache(maxsize=4096)
def key_of(topic: str, hotkey: str) -> DHTID:
    return DHTID.generate(source=[topic, hotkey])


@dataclass(frozen=True)
class Entry:
    topic: str
    hotkey: str
    value: bytes
    issued: float
    """The later entry wins, even if it expires sooner."""
    expires: float
    signature: bytes = b""

    @property
    def key(self) -> DHTID:
        return key_of(self.topic, self.hotkey)

    def signed_by(self, hotkey: Hotkey) -> Self:
        return replace(self, signature=bytes(hotkey.sign(self._signed_bytes())))

    def is_signed(self) -> bool:
        return signature_is_valid(self.hotkey, self._signed_bytes(), self.signature)

    def encode(self) -> bytes:
        hotkey, topic = self.hotkey.encode(), self.topic.encode()
        header = _HEADER.pack(
            _VERSION, self.issued, self.expires, len(hotkey), len(topic), self.signature
        )
        return b"".join([header, hotkey, topic, self.value])

    @classmethod
    def decode(cls, data: bytes) -> Self:
        try:
            header = _HEADER.unpack_from(data)
            version, issued, expires, hotkey_bytes, topic_bytes, signature = header
            topic_at = _HEADER.size + hotkey_bytes
            value_at = topic_at + topic_bytes
            hotkey, topic = data[_HEADER.size : topic_at].decode(), data[topic_at:value_at].decode()
        except (struct.error, UnicodeDecodeError):
            raise InvalidError("the DHT entry is malformed") from None
        if version != _VERSION or not 0 <= len(data) - value_at <= MAX_VALUE_BYTES:
            raise InvalidError("the DHT entry has an unknown version or a wrong size")
        return cls(topic, hotkey, data[value_at:], issued, expires, signature)

    def _signed_bytes(self) -> bytes:
        return _DOMAIN + replace(self, signature=b"").encode()


class EntryStore:
    """The entries that this node holds, in the shape of hivemind's storage but bounded.

    Anyone can make a hotkey. So when it is full, hotkeys that this node never asked about go
    first, and then whichever hotkey takes the most room.
    """

    def __init__(self, max_bytes: int = 64 << 20, max_entries: int = 8192) -> None:
        self._max_bytes = max_bytes
        # A floor under the charge for an entry bounds their number too.
        self._least_charge = max_bytes // max_entries
        self._entries: dict[str, dict[DHTID, Entry]] = {}
        self._owners: dict[DHTID, str] = {}
        self._charges: Counter[str] = Counter()
        self._favoured: set[str] = set()

    def favour(self, hotkeys: Collection[str]) -> None:
        if len(self._favoured) > _MAX_HOTKEYS:
            self._favoured.clear()
        self._favoured.update(hotkeys)

    def entry(self, key: DHTID) -> Entry | None:
        entry = self._entries[self._owners[key]][key] if key in self._owners else None
        return entry if entry and entry.expires > time.time() else None

    def put(self, entry: Entry) -> bool:
        """Whether this entry is in the store afterwards."""
        key = entry.key
        if (held := self.entry(key)) and held.issued >= entry.issued:
            return held == entry
        self._remove(key)
        self._owners[key] = entry.hotkey
        self._entries.setdefault(entry.hotkey, {})[key] = entry
        self._charges[entry.hotkey] += self._charge(entry)
        while self._charges.total() > self._max_bytes:
            hotkey = max(self._charges, key=lambda h: (h not in self._favoured, self._charges[h]))
            self._remove(next(iter(self._entries[hotkey])))
        return key in self._owners

    def sweep(self) -> None:
        for key in [key for key in self._owners if self.entry(key) is None]:
            self._remove(key)

    def get(self, key: DHTID) -> ValueWithExpiration | None:
        entry = self.entry(key)
        return ValueWithExpiration(entry.encode(), entry.expires) if entry else None

    def store(self, key: DHTID, value: bytes, expiration_time: float) -> bool:
        return self.put(Entry.decode(value))

    def _charge(self, entry: Entry) -> int:
        return max(len(entry.value), self._least_charge)

    def _remove(self, key: DHTID) -> None:
        if (hotkey := self._owners.pop(key, None)) is None:
            return
        self._charges[hotkey] -= self._charge(self._entries[hotkey].pop(key))
        if not self._entries[hotkey]:
            del self._entries[hotkey], self._charges[hotkey]


class EntryValidator(RecordValidatorBase):  # type: ignore[misc]
    """hivemind asks this about every record that a peer stores with us or returns to us."""

    def __init__(self, entry_store: EntryStore) -> None:
        self._entry_store = entry_store

    def validate(self, record: DHTRecord) -> bool:
        try:
            entry = Entry.decode(record.value)
        except InvalidError:
            return False
        now = time.time()
        return bool(
            record.subkey == DHTProtocol.IS_REGULAR_VALUE
            and record.key == entry.key.to_bytes()
            and record.expiration_time == entry.expires
            and now < entry.expires <= now + MAX_SECONDS + _CLOCK_SLACK_SECONDS
            and entry.issued <= entry.expires
            and (entry == self._entry_store.entry(entry.key) or entry.is_signed())
        )
