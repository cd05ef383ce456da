import random
import time
from dataclasses import replace
from itertools import pairwise

import pytest
from hivemind.dht.protocol import DHTProtocol
from hivemind.dht.validation import DHTRecord
from hivemind.p2p import PeerID

from protocol.base.interfaces import Address
from protocol.clients.p2p.entries import (
    MAX_SECONDS,
    MAX_VALUE_BYTES,
    Entry,
    EntryStore,
    EntryValidator,
    key_of,
)
from tests.protocol.clients.p2p.peers import free_port, hotkey, peers_in, port_of, ss58, until

EVERYONE = [ss58(number) for number in range(256)]


def entry(number=1, topic="t", value=b"value", seconds=600.0):
    now = time.time()
    return Entry(topic, ss58(number), value, now, now + seconds).signed_by(hotkey(number))


def record(entry, **changes):
    honest = DHTRecord(
        entry.key.to_bytes(), DHTProtocol.IS_REGULAR_VALUE, entry.encode(), entry.expires
    )
    return replace(honest, **changes)


async def finds(transport, topic, expected):
    return await transport.lookup(topic, EVERYONE) == expected


@pytest.mark.parametrize(
    "spoil",
    [
        lambda e: record(replace(e, value=b"other")),
        lambda e: record(replace(e, topic="other")),
        lambda e: record(replace(e, hotkey=ss58(2))),
        lambda e: record(replace(e, hotkey="no address")),
        lambda e: record(replace(e, hotkey="")),
        lambda e: record(replace(e, hotkey="é" * 24)),
        lambda e: record(replace(e, expires=e.expires + 1)),
        lambda e: record(replace(e, issued=e.issued + 1)),
        lambda e: record(e.signed_by(hotkey(2))),
        lambda e: record(e, key=key_of("t", ss58(2)).to_bytes()),
        lambda e: record(e, subkey=b"\x01"),
        lambda e: record(e, expiration_time=e.expires + 1),
        lambda e: record(e, value=b"\x02" + e.encode()[1:]),
        lambda e: record(e, value=e.encode()[:20]),
        lambda e: record(entry(value=bytes(MAX_VALUE_BYTES + 1))),
        lambda e: record(entry(seconds=MAX_SECONDS + 3600)),
        lambda e: record(entry(seconds=-1)),
        lambda e: record(entry(seconds=float("nan"))),
    ],
)
def test_only_an_entry_exactly_as_its_hotkey_signed_it_is_valid(spoil):
    honest, entry_store = entry(), EntryStore()
    assert EntryValidator(entry_store).validate(record(honest))
    entry_store.put(honest)
    assert not EntryValidator(entry_store).validate(spoil(honest))


def test_a_replayed_entry_does_not_replace_a_later_one():
    entry_store, old = EntryStore(), entry(value=b"old")
    new = replace(old, value=b"new", issued=old.issued + 1, expires=old.expires - 100)
    assert [entry_store.put(each) for each in (old, new, old, new)] == [True, True, False, True]
    assert entry_store.entry(old.key) == new


def test_a_full_shelf_drops_strangers_first_and_then_the_greediest():
    entry_store = EntryStore(max_bytes=1000, max_entries=10)
    entry_store.favour([ss58(1), ss58(2)])
    modest = entry(1)
    strangers = [entry(number) for number in range(3, 30)]
    greedy = [entry(2, topic=str(number)) for number in range(30)]
    for each in (modest, *strangers, *greedy, entry(99)):
        entry_store.put(each)
    held = [each for each in (modest, *strangers, *greedy) if entry_store.entry(each.key)]
    assert held == [modest, *greedy[-9:]]


async def test_entries_reach_everyone_in_any_order_of_arrival_and_past_frozen_holders(tmp_path):
    async with peers_in(tmp_path) as peers:
        swarm = [await peers.start(n, port=0 if n else None) for n in range(7)]
        expected = {ss58(n): random.Random(n).randbytes(MAX_VALUE_BYTES >> n) for n in range(7)}
        for number, peer in enumerate(swarm):
            await peer.publish("t", expected[ss58(number)], 600)
        dead = Address(swarm[0].address.peer_id, (f"/ip4/127.0.0.1/tcp/{free_port()}",))
        for peer, successor in pairwise(swarm):
            await peer.meet([dead, Address("?", ("?",)), successor.address])
        for peer in swarm:
            await until(lambda peer=peer: finds(peer, "t", expected))

        peers.freeze(5)
        peers.freeze(6)
        await swarm[0].publish("other", b"value", 600)
        assert await swarm[1].lookup("other", EVERYONE) == {ss58(0): b"value"}


async def test_a_lookup_sees_the_latest_publish_at_once_until_it_expires(tmp_path):
    async with peers_in(tmp_path) as peers:
        a, b, c = await peers.start(1), await peers.start(2), await peers.start(3, port=None)
        await a.meet([b.address])
        await c.meet([a.address, b.address])
        assert await c.lookup("t", EVERYONE) == {}
        for value, seconds in ((b"first", 600), (b"second", 60)):
            await a.publish("t", value, seconds)
            assert await c.lookup("t", EVERYONE) == {ss58(1): value}
        await a.publish("t", b"brief", 1)
        await until(lambda: finds(c, "t", {}))


async def test_a_forged_entry_is_refused_when_stored_and_ignored_when_served(tmp_path):
    async with peers_in(tmp_path) as peers:
        honest, liar = await peers.start(1), await peers.start(2)
        await liar.meet([honest.address])
        target = PeerID.from_base58(honest.address.peer_id)
        for offered, taken in ((entry(3).signed_by(hotkey(2)), False), (entry(4), True)):
            liar._dht._entry_store.put(offered)
            answer = await liar._dht._protocol.call_store(
                target, [offered.key], [offered.encode()], offered.expires
            )
            assert list(answer) == [taken]
        assert await honest.lookup("t", EVERYONE) == {ss58(4): b"value"}


@pytest.mark.soak
async def test_a_restarted_holder_is_given_the_entry_again(tmp_path):
    async with peers_in(tmp_path) as peers:
        publisher = await peers.start(1, port=None)
        async with peers.running(2) as holder:
            await publisher.meet([holder.address])
            await publisher.publish("t", b"value", 600)
            port = port_of(holder)
        holder = await peers.start(2, port=port)
        await until(lambda: finds(holder, "t", {ss58(1): b"value"}))
