"""Publishes and looks up entries with hivemind's DHT protocol, in one hop.

`DHTNode`'s own search is left out. It returns nothing for a key until the slowest peer on the way
has answered, asks twenty peers about every absent key, and shuns a peer for twice as long after
each failure. Knowing every peer, we ask each key's holders directly, and stop at a majority.
"""

import asyncio
import heapq
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from hivemind.dht.protocol import DHTProtocol
from hivemind.dht.routing import DHTID
from hivemind.p2p import PeerID

from protocol.base.errors import UnavailableError
from protocol.base.interfaces import Address, Hotkey
from protocol.clients.p2p import contacts, entries
from protocol.clients.p2p.caller import Caller
from protocol.clients.p2p.channel import MAX_KEYS, Channel, Listen
from protocol.clients.p2p.contacts import Contact, Contacts
from protocol.clients.p2p.dialer import Dialer
from protocol.clients.p2p.entries import Entry, EntryStore, EntryValidator, key_of
from protocol.clients.p2p.tasks import Tasks

REPLICAS = 5

_GRACE_SECONDS = 0.3
"""How long a majority waits for the other holders."""
_WAIT_SECONDS = 4.0
_REQUEST_SECONDS = 12.0
_TEND_SECONDS = 1.0
_REFRESH_SECONDS = 600.0


@dataclass
class _Published:
    entry: Entry
    stores: dict[str, asyncio.Task[bool]] = field(default_factory=dict)
    """By the peer id of each holder that has been sent the entry."""


class Dht:
    _protocol: DHTProtocol

    def __init__(
        self, hotkey: Hotkey, own: Address, caller: Caller, dialer: Dialer, tasks: Tasks
    ) -> None:
        self._hotkey = hotkey
        self._own = own
        self._caller = caller
        self._tasks = tasks
        self._contacts = Contacts(own, caller, dialer, tasks, self._on_arrival)
        self._entry_store = EntryStore()
        self._published: dict[str, _Published] = {}
        self._last_issued = 0.0

    async def start(self, listen: Listen) -> None:
        self._protocol = await DHTProtocol.create(
            Channel(self._own, self._caller, listen, self._contacts.locate),
            DHTID.generate(source=self._own.peer_id),
            bucket_size=REPLICAS,
            depth_modulo=5,
            num_replicas=REPLICAS,
            wait_timeout=_REQUEST_SECONDS,
            client_mode=not self._own.multiaddrs,
            record_validator=EntryValidator(self._entry_store),
        )
        self._protocol.storage = self._entry_store
        allowance = contacts.MAX_INTRODUCTION_BYTES
        await listen(contacts.PROTOCOL, lambda _: allowance, self._contacts.answer)
        self._tasks.start(self._tend())

    async def meet(self, peers: Sequence[Address]) -> None:
        await self._contacts.meet(peers)
        self._place_all()
        if stores := [store for each in self._published.values() for store in each.stores.values()]:
            await asyncio.wait(stores, timeout=_GRACE_SECONDS)

    async def publish(self, topic: str, value: bytes, seconds: float) -> None:
        if len(value) > entries.MAX_VALUE_BYTES or len(topic.encode()) > entries.MAX_TOPIC_BYTES:
            raise ValueError(f"too large for the DHT: {len(value):,} bytes under {topic!r}")
        self._last_issued = issued = max(time.time(), self._last_issued + 1e-6)
        expires = issued + min(seconds, entries.MAX_SECONDS)
        entry = Entry(topic, self._hotkey.ss58_address, value, issued, expires)
        self._published[topic] = published = _Published(entry.signed_by(self._hotkey))
        self._entry_store.favour([entry.hotkey])
        self._entry_store.put(published.entry)
        stores = self._place(published, self._contacts.alive())
        await _majorities({store: [entry.key] for store in stores})
        if stores and not any(map(_succeeded, stores)):
            raise UnavailableError("no peer took our DHT entry; if that lasts, check the clock")

    async def lookup(self, topic: str, hotkeys: Collection[str]) -> Mapping[str, bytes]:
        self._entry_store.favour(hotkeys)
        keys = {hotkey: key_of(topic, hotkey) for hotkey in hotkeys}
        alive = {contact.address.peer_id: contact for contact in self._contacts.alive()}
        asked: dict[str, list[DHTID]] = defaultdict(list)
        for key in keys.values():
            for peer_id in _holders(key, alive.values()):
                asked[peer_id].append(key)
        finds: dict[asyncio.Task[bool], Sequence[DHTID]] = {}
        for peer_id, held in asked.items():
            for start in range(0, len(held), MAX_KEYS):
                batch = held[start : start + MAX_KEYS]
                finds[self._tasks.start(self._find(alive[peer_id], batch))] = batch
        await _majorities(finds)
        found = {hotkey: self._entry_store.entry(key) for hotkey, key in keys.items()}
        return {hotkey: entry.value for hotkey, entry in found.items() if entry}

    async def _find(self, holder: Contact, keys: Sequence[DHTID]) -> bool:
        """Asks one holder, and caches its entries. An answer that comes late still serves the next
        lookup."""
        answers = await self._protocol.call_find(PeerID(holder.raw_id), keys)
        if answers is None:
            holder.alive = False
            return False
        for found, _ in answers.values():
            # An empty dictionary passes hivemind's validation, having nothing to validate.
            if found is not None and isinstance(found.value, bytes):
                self._entry_store.put(Entry.decode(found.value))
        return True

    async def _store(self, holder: Contact, entry: Entry) -> bool:
        peer = PeerID(holder.raw_id)
        taken = await self._protocol.call_store(peer, [entry.key], [entry.encode()], entry.expires)
        if taken is None:
            holder.alive = False
        return bool(taken and taken[0])

    def _place(self, published: _Published, alive: list[Contact]) -> list[asyncio.Task[bool]]:
        """Send the entry to those of its holders that have not had it."""
        started = []
        for peer_id, holder in _holders(published.entry.key, alive).items():
            if peer_id not in published.stores:
                published.stores[peer_id] = self._tasks.start(self._store(holder, published.entry))
                started.append(published.stores[peer_id])
        return started

    def _place_all(self) -> None:
        now, alive = time.time(), self._contacts.alive()
        self._published = {t: p for t, p in self._published.items() if p.entry.expires > now}
        for published in self._published.values():
            self._place(published, alive)

    def _on_arrival(self, peer_id: str) -> None:
        """A peer that is new, or back, may hold no entries."""
        alive = self._contacts.alive()
        for published in self._published.values():
            published.stores.pop(peer_id, None)
            self._place(published, alive)

    async def _tend(self) -> NoReturn:
        while True:
            for _ in range(round(_REFRESH_SECONDS / _TEND_SECONDS)):
                await asyncio.sleep(_TEND_SECONDS)
                await self._contacts.tend()
                self._place_all()
                self._entry_store.sweep()
            for published in self._published.values():
                published.stores.clear()


def _holders(key: DHTID, alive: Collection[Contact]) -> dict[str, Contact]:
    """The peers that store a key: the nearest ones, plus the nearest vouched ones, so that
    strangers cannot take all of its places."""
    target = int(key)
    return {
        contact.address.peer_id: contact
        for group in (alive, [contact for contact in alive if contact.vouched])
        for contact in heapq.nsmallest(REPLICAS, group, key=lambda each: each.place ^ target)
    }


def _succeeded(request: asyncio.Task[bool]) -> bool:
    return request.done() and not request.cancelled() and request.result()


async def _majorities(requests: Mapping[asyncio.Task[bool], Sequence[DHTID]]) -> None:
    """Wait for all the requests; or, after a grace, for half of each key's; or give up."""
    asked = Counter(key for keys in requests.values() for key in keys)
    pending, deadline = set(requests), time.monotonic() + _WAIT_SECONDS
    while pending and (left := deadline - time.monotonic()) > 0:
        _, pending = await asyncio.wait(pending, timeout=min(left, _GRACE_SECONDS))
        answered = Counter(key for r, keys in requests.items() if _succeeded(r) for key in keys)
        if all(2 * answered[key] >= count for key, count in asked.items()):
            return
