"""Telling a peer whether its port can be reached from outside.

An operator must learn that before paying to register, so this is the one request that a stranger
may make. It cannot be aimed at a third party: we dial only the address that the request came from.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Literal

from pydantic import IPvAnyAddress, ValidationError

from protocol.base.errors import InvalidError, RefusedError
from protocol.base.interfaces import Address, Reach, Transport
from protocol.base.schema import StrictModel
from protocol.swarm import requests
from protocol.swarm.requests import Kind, Request

WINDOW_SECONDS = 60.0
PER_ADDRESS = 6
PER_WINDOW = 30
AT_ONCE = 2
_REPLY_LIMIT = 256


class Sighting(StrictModel):
    version: Literal[1] = 1
    address: IPvAnyAddress
    """Where the request came from."""
    reach: Reach | None
    """None if it asked for no port."""
    time: float
    """The validator's wall clock."""


class DialBack:
    def __init__(self, transport: Transport, now: Callable[[], float] = time.monotonic) -> None:
        self._transport = transport
        self._now = now
        self._recent: deque[tuple[float, str]] = deque()
        self._dialling = asyncio.Semaphore(AT_ONCE)

    async def answer(self, peer_id: str, request: Request) -> bytes:
        port = request.round
        if port > 65535:
            raise InvalidError(f"there is no port {port}")
        self._check_room()
        address = ip_address(await self._transport.origin(peer_id))
        self._count(address)
        if _distance(address) < self._own_distance():
            # Behind a proxy every caller seems to be next door, and would probe our own network.
            raise RefusedError(f"this validator sees you as {address}, inside its own network")
        reach = None
        if port:
            async with self._dialling:
                reach = await self._transport.check_port(peer_id, str(address), port)
        return Sighting(address=address, reach=reach, time=time.time()).model_dump_json().encode()

    def _check_room(self) -> None:
        while self._recent and self._recent[0][0] <= self._now() - WINDOW_SECONDS:
            self._recent.popleft()
        if len(self._recent) >= PER_WINDOW or self._dialling.locked():
            raise RefusedError("too many ask this validator to dial back; ask again in a minute")

    def _count(self, address: IPv4Address | IPv6Address) -> None:
        self._check_room()
        # One IPv6 customer has a whole /64.
        source = str(ip_network((address, 32 if address.version == 4 else 64), strict=False))
        if sum(source == other for _, other in self._recent) >= PER_ADDRESS:
            raise RefusedError("your address has asked too often; ask again in a minute")
        self._recent.append((self._now(), source))

    def _own_distance(self) -> int:
        try:
            return _distance(ip_address(self._transport.address.multiaddrs[0].split("/")[2]))
        except (IndexError, ValueError):  # no port of our own, or a DNS name
            return 2


async def ask_to_dial_back(transport: Transport, validator: Address, port: int) -> Sighting:
    request = Request(Kind.DIAL_BACK, round=port).encode(b"")
    reply = await transport.call(validator, request, requests.reply_limit(_REPLY_LIMIT))
    try:
        return Sighting.model_validate_json(requests.open_reply(reply))
    except ValidationError:
        raise InvalidError("the reply is malformed") from None


def _distance(address: IPv4Address | IPv6Address) -> int:
    """0 on this machine, 1 on a private network, 2 on the internet."""
    return 0 if address.is_loopback else 2 if address.is_global else 1
