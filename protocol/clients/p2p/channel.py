"""Carries hivemind's DHT protocol over our streams, in place of p2pd's unary calls.

Unary calls buffer 4 MiB from anyone before a handler can refuse, and dial without our care. They
also share one reader, which dies for good if a reply arrives just as its call times out.
"""

from collections.abc import Awaitable, Callable

from google.protobuf.message import DecodeError, Message
from hivemind.dht.protocol import DHTProtocol
from hivemind.dht.routing import DHTID
from hivemind.p2p import P2PContext, PeerID
from hivemind.proto.dht_pb2 import FindRequest, FindResponse, StoreRequest

from protocol.base.errors import InvalidError
from protocol.base.interfaces import Address, Gate, Handler
from protocol.clients.p2p.caller import Caller
from protocol.clients.p2p.entries import MAX_ENTRY_BYTES

MAX_KEYS = 64
"""The most keys in one find request."""

Listen = Callable[[str, Gate, Handler], Awaitable[None]]

_SMALL_BYTES = 4096


class Channel:
    """The part of `P2P` that `DHTProtocol` uses.

    It drops the node id that a peer claims, so hivemind's routing table stays empty: `Contacts`
    does that job, and the table would be searched once for every key of every request.
    """

    def __init__(
        self, own: Address, caller: Caller, listen: Listen, locate: Callable[[str], Address]
    ) -> None:
        self.peer_id = PeerID.from_base58(own.peer_id)
        self._caller = caller
        self._listen = listen
        self._locate = locate

    async def add_protobuf_handler(
        self,
        name: str,
        handler: Callable[[Message, P2PContext], Awaitable[Message]],
        request_type: type[Message],
        **_options: bool,
    ) -> None:
        async def answer(peer_id: str, data: bytes) -> bytes:
            try:
                request = request_type.FromString(data)
            except DecodeError:
                return b""
            if not _is_well_formed(request):
                return b""
            request.ClearField("peer")
            context = P2PContext(name, self.peer_id, PeerID.from_base58(peer_id))
            return bytes((await handler(request, context)).SerializeToString())

        allowance = _SMALL_BYTES + (MAX_ENTRY_BYTES if request_type is StoreRequest else 0)
        await self._listen(_protocol(name), lambda _: allowance, answer)

    async def call_protobuf_handler(
        self, peer_id: PeerID, name: str, request: Message, response_type: type[Message]
    ) -> Message:
        limit = _SMALL_BYTES
        if isinstance(request, FindRequest):
            limit += len(request.keys) * MAX_ENTRY_BYTES
        peer = self._locate(str(peer_id))
        reply = await self._caller.call(peer, _protocol(name), request.SerializeToString(), limit)
        response = response_type.FromString(reply)
        response.ClearField("peer")
        # We know every peer already, and hivemind would spend seconds decoding a long list.
        if isinstance(response, FindResponse) and any(r.nearest_peer_ids for r in response.results):
            raise InvalidError("the peer lists neighbours that we did not ask for")
        return response


def _protocol(name: str) -> str:
    return f"/swarm-node/{name}/1"


def _is_well_formed(request: Message) -> bool:
    if not isinstance(request, FindRequest | StoreRequest):
        return True
    if len(request.keys) > MAX_KEYS or any(len(key) != DHTID.HASH_NBYTES for key in request.keys):
        return False
    return isinstance(request, FindRequest) or (
        list(request.subkeys) == [DHTProtocol.IS_REGULAR_VALUE]
        and len(request.keys) == len(request.values) == 1
        and len(request.expiration_time) == len(request.in_cache) == 1
        and not request.in_cache[0]
    )
