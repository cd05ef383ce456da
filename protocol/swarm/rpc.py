"""Calls between hotkeys: we name ourselves on the way out, and check the caller on the way in."""

import asyncio
from collections.abc import Awaitable, Callable

from protocol.base.errors import (
    InvalidError,
    NoAddressError,
    NotFoundError,
    RefusedError,
    UnavailableError,
)
from protocol.base.interfaces import Transport
from protocol.state.chain_view import ChainView
from protocol.state.journal import Journal
from protocol.swarm import requests
from protocol.swarm.directory import Directory, open_record
from protocol.swarm.requests import LONG_POLL_SECONDS, Kind, Request

Answer = Callable[[str, Request], Awaitable[bytes]]
"""Answers (the caller's hotkey, its request). A dial-back's caller is known only by peer id."""

PEER_REQUESTS_A_SECOND = 1000
STRANGER_REQUESTS_A_SECOND = 10
"""For all unknown peer ids together, so that their flood cannot starve a known one. It is
low enough that they cannot fill the transport's streams by holding theirs open."""
BURST_SECONDS = 4


class Rpc:
    def __init__(
        self,
        run: str,
        me: str,
        transport: Transport,
        view: ChainView,
        directory: Directory,
        journal: Journal,
    ) -> None:
        self.record = b""
        """Our own signed record, which we show to each peer that does not know us."""
        self._transport = transport
        self._view = view
        self._directory = directory
        self._journal = journal
        self._answers: dict[Kind, Answer] = {Kind.HELLO: _hello}
        self._busy_until: dict[str | None, float] = {}
        self._callers: dict[str, str] = {}
        """By peer id, the hotkey whose record it has shown us."""
        self._introduced: set[str] = set()
        self._run = run
        self._me = me

    def introduce_as(self, record: bytes) -> None:
        self.record = record

    def on(self, kind: Kind, answer: Answer) -> None:
        self._answers[kind] = answer

    async def serve(self) -> None:
        await self._transport.serve(self._gate, self._handle)

    async def ask(self, hotkey: str, request: Request, limit: int) -> bytes:
        address = self._directory.address(hotkey)
        if address is None:
            raise NoAddressError("it has published no address")
        request, reply = request._replace(callee=hotkey), requests.WHO_ARE_YOU
        for record in (b"", self.record) if hotkey in self._introduced else (self.record,):
            if reply == requests.WHO_ARE_YOU:
                data = request.encode(record)
                reply = await self._transport.call(address, data, requests.reply_limit(limit))
                self._journal.count_bytes(sent=len(data), received=len(reply))
        self._introduced.add(hotkey)
        return requests.open_reply(reply)

    async def poll(self, hotkey: str, request: Request, limit: int) -> bytes:
        """Ask for as long as it says "not yet"."""
        now = asyncio.get_running_loop().time
        while True:
            asked_at = now()
            try:
                return await self.ask(hotkey, request, limit)
            except NotFoundError:  # An honest peer says so only after a while.
                await asyncio.sleep(max(asked_at + LONG_POLL_SECONDS / 20 - now(), 0))

    def _gate(self, peer_id: str) -> int:
        """A leaky bucket for each known peer."""
        known = self._directory.knows(peer_id)
        key = peer_id if known else None
        now = asyncio.get_running_loop().time()
        if len(self._busy_until) > 4096:
            self._busy_until = {k: busy for k, busy in self._busy_until.items() if busy > now}
        busy = max(self._busy_until.get(key, now), now)
        if busy > now + BURST_SECONDS:
            return 0
        rate = PEER_REQUESTS_A_SECOND if known else STRANGER_REQUESTS_A_SECOND
        self._busy_until[key] = busy + 1 / rate
        return requests.REQUEST_LIMIT

    async def _handle(self, peer_id: str, data: bytes) -> bytes:
        try:
            request, record = requests.parse_request(data)
            is_open = request.kind is Kind.DIAL_BACK
            if not (is_open or record or peer_id in self._callers):
                return requests.WHO_ARE_YOU
            caller = peer_id if is_open else self._identify(peer_id, record)
            if not is_open and request.callee != self._me:
                raise RefusedError("this address is another hotkey's")
            if request.kind not in self._answers:
                raise RefusedError(f"this peer takes no {request.kind.name.lower()} requests")
            reply = requests.accept(await self._answers[request.kind](caller, request))
        except (InvalidError, UnavailableError) as error:
            reply = requests.decline(error)
        except OSError as error:
            reply = requests.decline(RefusedError(f"this peer's disk failed ({error.strerror})"))
        self._journal.count_bytes(sent=len(reply), received=len(data))
        return reply

    def _identify(self, peer_id: str, blob: bytes) -> str:
        record = open_record(blob, self._run) if blob else None
        if record and record.peer_id != peer_id:
            raise InvalidError("the record names another peer than the caller")
        hotkey = record.hotkey if record else self._callers[peer_id]
        if hotkey not in self._view.neurons:
            raise RefusedError("the caller is not registered, or only just")
        if record:
            self._directory.note(record)
            if self._callers.get(peer_id) != hotkey:
                known = (each for each in self._callers.items() if each[1] in self._view.neurons)
                self._callers = {key: each for key, each in known if each != hotkey}
                self._callers[peer_id] = hotkey
        return hotkey


async def _hello(caller: str, request: Request) -> bytes:
    return b""
