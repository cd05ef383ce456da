"""Serving a home's private run, and reaching it from that same home."""

import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing
from pathlib import Path

from node.host.backend import PrivateBackend, connect
from node.host.chain import HostChain
from node.host.doorway import Doorway
from node.host.files import HostFiles
from node.host.identity import Identity, server_context
from node.host.invitation import address_of
from node.host.members import Members
from node.host.membership import Membership, OwnKey, own_member
from node.host.server import HostServer
from node.host.start import hold_home
from node.host.timeline import Position, Timeline
from node.monitor.running import ask_status, listings
from node.system.home import Home, TakenError
from node.system.serving import bind, serving
from protocol.base.errors import OperatorError


def ledger_path(home: Home) -> Path:
    return home.host / "ledger.json"


def open_server(home: Home, identity: Identity, repo: str, history_bytes: int) -> HostServer:
    members = Members(home, (own_member(identity, "owner"), own_member(identity, "validator")))
    files = HostFiles(home.host / "repos", members, repo, history_bytes)
    chain = HostChain(ledger_path(home), members)
    timeline = Timeline(
        home, identity, lambda: Position(block=chain.block, changes=members.changes())
    )
    return HostServer(identity, members, chain, files, timeline)


@asynccontextmanager
async def listening(home: Home, server: HostServer, listener: socket.socket) -> AsyncIterator[None]:
    """To guests, which a home that is not current refuses."""
    with server.timeline.serving():
        async with answering(home, server, listener):
            yield


@asynccontextmanager
async def answering(home: Home, server: HostServer, listener: socket.socket) -> AsyncIterator[None]:
    with closing(server.files), Doorway(listener.dup()) as doorway:
        server.on_member = doorway.let_in
        async with serving(server.app, doorway, server_context(home)):
            yield


def own_membership(identity: Identity, key: OwnKey, bound: tuple[str, int]) -> Membership:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(bound[0], bound[0])
    return Membership.of_host(identity, key, address_of(host, bound[1]))


def find_launched(home: Home) -> Identity:
    identity = Identity.find(home)
    if identity is None or identity.repo is None:
        raise OperatorError(f"{home.root} has launched no private run yet; see `node host`'s log")
    return identity


def is_hosting(home: Home) -> bool:
    """By asking its validator, since a try for the lock could turn a starting host away."""
    hotkey = own_member(find_launched(home), "validator").hotkey
    return any(ask_status(each) for each in listings(home.running) if each.hotkey == hotkey)


@asynccontextmanager
async def open_own_run(
    home: Home, key: OwnKey, *, only_reads: bool = False
) -> AsyncIterator[PrivateBackend]:
    """If the host has stopped, its run can still be read: we serve it to ourselves meanwhile. One
    who `only_reads`, as a dashboard may for days, does not keep the host from starting."""
    identity = find_launched(home)
    async with AsyncExitStack() as stack:
        lock = stack.enter_context(ExitStack())
        try:
            lock.enter_context(hold_home(home))
        except TakenError:
            bound = identity.bound or ("127.0.0.1", 0)
        else:
            if key == "owner":
                raise OperatorError("the host is not running; start it with `node host`")
            listener = stack.enter_context(bind("127.0.0.1", 0, "--home"))
            server = open_server(home, identity, str(identity.repo), identity.history_bytes)
            bound = listener.getsockname()
            if only_reads:
                lock.close()
            await stack.enter_async_context(answering(home, server, listener))
        yield await stack.enter_async_context(connect(own_membership(identity, key, bound)))
