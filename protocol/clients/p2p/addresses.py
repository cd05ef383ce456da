"""TCP endpoints, written as multiaddrs: `/ip4/203.0.113.7/tcp/4001`."""

import errno
import re
import socket
from collections.abc import Iterable
from ipaddress import ip_address

from protocol.base.errors import OperatorError

MAX_MULTIADDRS = 4

_MULTIADDR = re.compile(r"/(?:ip4|ip6|dns[46]?)/([A-Za-z0-9.:-]{1,253})/tcp/([0-9]{1,5})")
_DNS_NAME = re.compile(r"(?=.{1,253}$)([A-Za-z0-9-]{1,63}\.)*[A-Za-z][A-Za-z0-9-]{0,62}")
_MAX_PORT = 65535


def multiaddr_of(host: str, port: int) -> str:
    try:
        address = ip_address(host)
    except ValueError:
        return f"/dns/{host}/tcp/{port}"
    return f"/ip{address.version}/{address}/tcp/{port}"


def endpoint_of(multiaddr: str) -> tuple[str, int] | None:
    """The host and port; None for anything but plain TCP, which is all that we dial."""
    match = _MULTIADDR.fullmatch(multiaddr)
    if match is None or not 0 < int(match[2]) <= _MAX_PORT:
        return None
    return match[1], int(match[2])


def best_first(endpoints: Iterable[tuple[str, int]]) -> tuple[str, ...]:
    """The few of this machine's endpoints that are worth telling: public, private, loopback."""

    def rank(endpoint: tuple[str, int]) -> tuple[bool, bool, tuple[str, int]]:
        address = ip_address(endpoint[0])
        return address.is_loopback, not address.is_global, endpoint

    ranked = sorted(set(endpoints), key=rank)
    return tuple(multiaddr_of(*endpoint) for endpoint in ranked[:MAX_MULTIADDRS])


def announced(host: str, port: int) -> str:
    """The multiaddr of the outside endpoint that the operator gave."""
    try:
        usable = not ip_address(host).is_unspecified and "%" not in host
    except ValueError:
        usable = _DNS_NAME.fullmatch(host) is not None
    if not usable or not 0 < port <= _MAX_PORT:
        raise OperatorError(
            f"Cannot announce host {host!r} and port {port}. Give the IP address or DNS name, "
            f"and the port from 1 to {_MAX_PORT}, at which other peers reach this machine."
        )
    return multiaddr_of(host, port)


def check_free(host: str, port: int) -> int:
    """The port, or a free one for 0, if we can listen on it.

    libp2p binds with SO_REUSEPORT, and would share a port with another node without a word.
    """
    try:
        family = socket.AF_INET if ip_address(host).version == 4 else socket.AF_INET6
    except ValueError:
        raise OperatorError(
            f"Cannot listen on {host!r}. Give an IP address of this machine, or 0.0.0.0 for all."
        ) from None
    if not 0 <= port <= _MAX_PORT:
        raise OperatorError(f"There is no port {port}. Choose one from 1 to {_MAX_PORT}.")
    try:
        with socket.create_server((host, port), family=family) as trial:
            return int(trial.getsockname()[1])
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise OperatorError(
                f"Port {port} on {host} is in use. Stop what listens there, or choose another port."
            ) from error
        raise OperatorError(
            f"Cannot listen on port {port} of {host}: {error.strerror}. "
            "Give an IP address of this machine, or 0.0.0.0, and a port from 1024 up."
        ) from error
