"""Who answers at an endpoint, on a connection made for the purpose.

Our own p2pd would reuse the connection that the peer has opened to us, and a failed dial would
start its back-off. So the handshake is left to a second daemon, which lives for that one dial.
"""

import asyncio
import tempfile
from pathlib import Path

from hivemind.utils.multiaddr import Multiaddr

from protocol.base.errors import OperatorError, UnavailableError
from protocol.base.interfaces import Address, Reach
from protocol.clients.p2p import addresses
from protocol.clients.p2p.daemon import DAEMON_ERRORS, Daemon
from protocol.clients.p2p.dialer import Dialer, probe, raw_id
from protocol.clients.p2p.tasks import Tasks


async def origin(dialer: Dialer, peer_id: str) -> str:
    try:
        async with dialer.socket() as socket:
            ends = (await socket.connections()).get(raw_id(Address(peer_id)), ())
    except DAEMON_ERRORS as error:
        raise UnavailableError("our p2pd does not answer") from error
    endpoints = (addresses.endpoint_of(str(Multiaddr(end))) for end in ends)
    hosts = {endpoint[0] for endpoint in endpoints if endpoint}
    if len(hosts) != 1:
        raise UnavailableError(f"the peer is connected from {len(hosts)} addresses")
    return hosts.pop()


async def check_port(tasks: Tasks, peer_id: str, ip: str, port: int) -> Reach:
    if await probe(ip, port) is None:
        return Reach.NOTHING
    with tempfile.TemporaryDirectory() as folder:
        scout = Daemon(Path(folder, "identity"), "127.0.0.1", None, None)
        try:
            await scout.start()
        except OperatorError as error:
            raise UnavailableError("we cannot start a second p2pd") from error
        try:
            shook_hands = await Dialer(scout, tasks).dial_at(Address(peer_id), ip, port)
        finally:
            await asyncio.shield(scout.stop())
    return Reach.SAME_PEER if shook_hands else Reach.OTHER
