"""Who holds the DHT. A subnet has a few hundred peers, so each one knows all the others.

Peers introduce themselves and pass on whom they know. That gives a lookup one hop, and gives a peer
without an inbound port a connection to everyone who may want to call it.
"""

import asyncio
import random
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated

from hivemind.dht.routing import DHTID
from pydantic import Field, TypeAdapter, ValidationError

from protocol.base.errors import InvalidError, OwnFaultError, UnavailableError
from protocol.base.interfaces import Address
from protocol.clients.p2p.addresses import MAX_MULTIADDRS
from protocol.clients.p2p.caller import Caller
from protocol.clients.p2p.daemon import DAEMON_ERRORS
from protocol.clients.p2p.dialer import Dialer, raw_id
from protocol.clients.p2p.tasks import Tasks

PROTOCOL = "/swarm-node/introduce/1"
MAX_INTRODUCTION_BYTES = 2048

_MAX_CONTACTS = 512
"""This limit applies once to the peers passed to `meet`, and once to those that others told us
of."""
_MAX_REPLY_BYTES = 256 << 10
_MAX_INTRODUCTIONS = 128
_MEET_SECONDS = 3.0
_INTRODUCTION_SECONDS = 20.0
_MAX_PAUSE_SECONDS = 30.0
_MAX_GOSSIP_PAUSE_SECONDS = 60.0
_MAX_HEARSAY_FAILURES = 4

_ADDRESSES: TypeAdapter[list[Address]] = TypeAdapter(
    Annotated[list[Address], Field(max_length=2 * _MAX_CONTACTS)]
)


@dataclass
class Contact:
    address: Address
    raw_id: bytes
    place: int
    """Its position among the keys. It follows from the peer id, so a restart keeps it."""
    vouched: bool = False
    """True if it was passed to `meet`. Any other peer may be a stranger with a new key."""
    alive: bool = False
    failures: int = 0
    retry_at: float = 0.0
    introduction: asyncio.Task[None] | None = None


@dataclass
class Contacts:
    own: Address
    caller: Caller
    dialer: Dialer
    tasks: Tasks
    on_arrival: Callable[[str], None]

    def __post_init__(self) -> None:
        self._contacts: dict[str, Contact] = {}
        self._turns = asyncio.Semaphore(_MAX_INTRODUCTIONS)
        self._changed_at = self._gossiped_at = time.monotonic()

    def alive(self) -> list[Contact]:
        return [contact for contact in self._contacts.values() if contact.alive]

    def locate(self, peer_id: str) -> Address:
        contact = self._contacts.get(peer_id)
        return contact.address if contact else Address(peer_id)

    async def meet(self, peers: Sequence[Address]) -> None:
        waiting = []
        for peer in peers:
            if (contact := self._note(peer, vouched=True)) and not contact.alive:
                if contact.address != peer and contact.introduction:
                    contact.introduction.cancel()
                    contact.introduction = None
                contact.address = peer
                waiting.append(self._introduce(contact))
        deadline = time.monotonic() + _MEET_SECONDS
        while waiting and (left := deadline - time.monotonic()) > 0:
            await asyncio.wait(waiting, timeout=left)
            # And then for the peers that these have told us of.
            first_tries = (c.introduction for c in self._contacts.values() if not c.failures)
            waiting = [task for task in first_tries if task and not task.done()]

    async def answer(self, peer_id: str, request: bytes) -> bytes:
        for address in _parse(request)[:1]:
            if address.peer_id == peer_id and (contact := self._note(address)):
                contact.address = address
                if not contact.alive:
                    self._introduce(contact)
                self._arrived(contact)
        known = [contact.address for contact in self.alive()]
        return _ADDRESSES.dump_json([self.own, *known][:_MAX_CONTACTS])

    async def tend(self) -> None:
        """Notice lost connections, try the absent again, and now and then ask who is new."""
        with suppress(OwnFaultError, *DAEMON_ERRORS):
            were_alive = self.alive()
            async with self.dialer.socket() as socket:
                connected = await socket.connections()
            for contact in were_alive:
                contact.alive &= contact.raw_id in connected
        now = time.monotonic()
        for contact in self._contacts.values():
            if not contact.alive and contact.retry_at <= now:
                self._introduce(contact)
        # Often while peers are arriving, and ever more rarely once they are not.
        pause = min((now - self._changed_at) / 2, _MAX_GOSSIP_PAUSE_SECONDS)
        if self._gossiped_at + pause <= now and (alive := self.alive()):
            self._gossiped_at = now
            self._introduce(random.choice(alive))

    def _note(self, peer: Address, *, vouched: bool = False) -> Contact | None:
        """The contact for a peer, made if there is room. None for one that holds no entries."""
        if not peer.multiaddrs or peer.peer_id == self.own.peer_id:
            return None
        contact = self._contacts.get(peer.peer_id)
        if contact is None:
            if not self._make_room(vouched):
                return None
            try:
                contact = Contact(peer, raw_id(peer), int(DHTID.generate(source=peer.peer_id)))
            except UnavailableError:
                return None
            self._contacts[peer.peer_id] = contact
        contact.vouched |= vouched
        return contact

    def _make_room(self, vouched: bool) -> bool:
        alike = [contact for contact in self._contacts.values() if contact.vouched == vouched]
        if len(alike) < _MAX_CONTACTS:
            return True
        if vouched:
            del self._contacts[max(alike, key=lambda contact: contact.failures).address.peer_id]
        return vouched

    def _introduce(self, contact: Contact) -> asyncio.Task[None]:
        if contact.introduction is None or contact.introduction.done():
            contact.introduction = self.tasks.start(self._exchange(contact))
        return contact.introduction

    async def _exchange(self, contact: Contact) -> None:
        request = _ADDRESSES.dump_json([self.own])
        try:
            async with self._turns, asyncio.timeout(_INTRODUCTION_SECONDS):
                reply = await self.caller.call(contact.address, PROTOCOL, request, _MAX_REPLY_BYTES)
        except (UnavailableError, InvalidError, TimeoutError):
            self._missed(contact)
            return
        if not contact.alive:
            self._arrived(contact)
        self._hear_of(_parse(reply))

    def _hear_of(self, peers: Iterable[Address]) -> None:
        for peer in peers:
            if peer.peer_id not in self._contacts and (contact := self._note(peer)):
                self._introduce(contact)

    def _arrived(self, contact: Contact) -> None:
        if not contact.alive:
            self._changed_at = time.monotonic()
        contact.alive, contact.failures, contact.retry_at = True, 0, 0.0
        self.on_arrival(contact.address.peer_id)

    def _missed(self, contact: Contact) -> None:
        contact.failures += 1
        contact.retry_at = time.monotonic() + min(contact.failures / 4, _MAX_PAUSE_SECONDS)
        if not contact.alive and not contact.vouched and contact.failures >= _MAX_HEARSAY_FAILURES:
            self._contacts.pop(contact.address.peer_id, None)


def _parse(data: bytes) -> list[Address]:
    try:
        peers = _ADDRESSES.validate_json(data)
    except ValidationError:
        return []
    # Bounded so that the longest list that we pass on still fits in a reply.
    return [
        peer
        for peer in peers
        if len(peer.multiaddrs) <= MAX_MULTIADDRS
        and len(_ADDRESSES.dump_json([peer])) < _MAX_REPLY_BYTES // _MAX_CONTACTS
    ]
