"""Serving a stopped host's run to its owner alone, for `node upgrade`."""

from collections.abc import Awaitable, Callable

from node.host.backend import connect
from node.host.serving import answering, find_launched, open_server, own_membership
from node.host.start import hold_home
from node.system.backend import Backend
from node.system.home import Home
from node.system.serving import bind
from protocol.base.tasks import first_of


async def as_stopped_host(home: Home, work: Callable[[Backend], Awaitable[str]]) -> str:
    """Its chain runs, to take the owner's commitment, and no guest can reach it."""
    identity, said = find_launched(home), []
    with hold_home(home), bind("127.0.0.1", 0, "--home") as listener:
        server = open_server(home, identity, str(identity.repo), identity.history_bytes)
        await server.chain.resume()

        async def as_owner() -> None:
            async with connect(
                own_membership(identity, "owner", listener.getsockname())
            ) as backend:
                said.append(await work(backend))

        async with answering(home, server, listener):
            await first_of(server.chain.run(), as_owner())
    return said[0]
