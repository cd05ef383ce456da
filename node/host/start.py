"""The first moments of `node host`: its lock, its port and its identity. These need no torch, so
`node invite` works, and a mistake shows, at once."""

import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from ipaddress import ip_address

import psutil

from node.host.identity import Identity
from node.host.invitation import MAX_ADDRESSES, address_of, is_address
from node.system.home import Home, exclusive
from node.system.serving import bind, is_free
from protocol.base.errors import OperatorError

DEFAULT_PORT = 7000


@dataclass(frozen=True)
class Premises:
    home: Home
    identity: Identity
    listener: socket.socket
    has_moved: bool = False
    """Whether earlier invitations name other addresses."""

    @property
    def bound(self) -> tuple[str, int]:
        host, port = self.listener.getsockname()[:2]
        return host, port

    @property
    def is_loopback(self) -> bool:
        return ip_address(self.bound[0]).is_loopback and not self.identity.external_host


@contextmanager
def open_premises(
    home: Home, address: tuple[str, int] | None, external_host: str | None
) -> Iterator[Premises]:
    """Locks the home and opens the port. Addresses that are not given stay as they were, since
    members know no others."""
    if external_host and not is_address(address_of(external_host, 0)):
        raise OperatorError("--external-ip takes an IP address or a DNS name, without a port")
    with hold_home(home):
        identity = Identity.find(home) or Identity.create(home)
        last = identity.bound
        host, port = address or last or ("127.0.0.1", 0)
        if not port:
            port = last[1] if last else DEFAULT_PORT if _has_room(host, DEFAULT_PORT) else 0
        with bind(host, port, "--bind") as listener:
            identity.bound = host, port = listener.getsockname()[:2]
            before = identity.addresses
            identity.external_host = external_host or (None if address else identity.external_host)
            hosts = [identity.external_host] if identity.external_host else _own_addresses(host)
            identity.addresses = tuple(address_of(each, port) for each in hosts)
            identity.save(home)
            yield Premises(home, identity, listener, not set(before) & set(identity.addresses))


def hold_home(home: Home) -> AbstractContextManager[None]:
    taken = f"a host is already running in {home.root}; stop it, or choose another --home"
    return exclusive(home.root / "host.lock", taken)


def _has_room(host: str, port: int) -> bool:
    return is_free(host, port) and is_free(host, port + 1)


def _own_addresses(host: str) -> list[str]:
    """Public ones first."""
    if not (bound := ip_address(host)).is_unspecified:
        return [host]
    family = socket.AF_INET if bound.version == 4 else socket.AF_INET6
    cards = psutil.net_if_addrs().values()
    found = [ip_address(each.address) for card in cards for each in card if each.family == family]
    outward = [each for each in found if not (each.is_loopback or each.is_link_local)]
    best = sorted(outward, key=lambda each: not each.is_global) or found
    return [str(each) for each in best[:MAX_ADDRESSES]]
