"""The node's one port: where it listens, and what it announces."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from node.system.backend import Backend
from node.system.serving import bind, is_free
from node.system.settings import DEFAULT_PORT, Listening, NodeSettings, RoleName
from protocol.base.errors import OperatorError
from protocol.base.interfaces import Hotkey, Transport
from protocol.clients.p2p import open_transport


def check_listening(settings: NodeSettings) -> None:
    listening = settings.listening
    if listening.closed_because and settings.role is RoleName.VALIDATOR:
        raise OperatorError(f"a validator needs a port, and {listening.closed_because}")
    if listening.external_port and not listening.external_host:
        raise OperatorError("--external-port needs the address too; add --external-ip")


def check_port_is_free(listening: Listening) -> None:
    if listening.port and listening.inbound:
        bind(listening.host or "0.0.0.0", listening.port, "--port").close()


@asynccontextmanager
async def listen(
    hotkey: Hotkey, identity: Path, listening: Listening, backend: Backend, last_port: int = 0
) -> AsyncIterator[Transport]:
    """Peers that all live on loopback take any free port, and the last one if they can. So does a
    private run's guest if the usual one is taken, as by a guest for each GPU."""
    on_loopback, guard = backend.is_loopback, backend.guard
    host = listening.host or ("127.0.0.1" if on_loopback else "0.0.0.0")
    port = listening.port
    takes_any = on_loopback or (guard is not None and not is_free(host, DEFAULT_PORT))
    if port is None and takes_any and not listening.external_host:
        port = last_port if is_free(host, last_port) else 0
    elif port is None:
        port = DEFAULT_PORT
    announce = None
    if listening.external_host and listening.inbound:
        announce = listening.external_host, listening.external_port or port
    inbound = port if listening.inbound else None
    admits = guard.admits if guard else lambda peer_id: True
    async with open_transport(
        hotkey, identity, host=host, port=inbound, announce=announce, admits=admits
    ) as transport:
        if guard:
            await guard.vouch_for(transport.address.peer_id)
        yield transport


def inside_port(listening: Listening) -> int | None:
    """None where it is the port that the node announces."""
    return listening.port or (DEFAULT_PORT if listening.external_host else None)


def may_close_port(settings: NodeSettings) -> bool:
    """A private run's miner needs no flag behind NAT: if its port is shut, it does without one."""
    is_guest = settings.target.is_private and settings.role is RoleName.MINER
    return is_guest and not settings.listening.external_host
