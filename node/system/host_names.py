"""Which `Host` headers a server without a login answers.

A web page can point its own domain at 127.0.0.1, and then read whatever listens there (DNS
rebinding). The browser still sends that domain as the `Host`. So a server answers only to what no
web site can own. The port is ignored, since tunnels and containers change it.
"""

import socket
from ipaddress import ip_address

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from node.system.settings import is_loopback

_PRIVATE_DOMAINS = (".internal", ".local", ".home.arpa", ".lan", ".svc")
"""Not in the public DNS. Docker, Kubernetes, clouds and home routers name machines in them."""


def own_names_only(bound: str, flag: str) -> Middleware:
    """For a server that listens on `bound`, which that flag sets."""
    given = {bound.lower(), socket.gethostname().lower(), "localhost"}

    def is_ours(name: str) -> bool:
        is_private = "." not in name or name.endswith(_PRIVATE_DOMAINS)
        is_local = name in given or name.endswith(".localhost") or _is_address(name)
        return is_local or (is_private and not is_loopback(bound))

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not is_ours(_name_in(request.headers.get("Host", "localhost"))):
            raise web.HTTPMisdirectedRequest(
                text="this server does not answer to that name, which a web site could own; use "
                f"its IP address, or give the name to {flag}\n"
            )
        return await handler(request)

    return guard


def _name_in(header: str) -> str:
    name = header[1:].partition("]")[0] if header.startswith("[") else header.partition(":")[0]
    return name.lower().removesuffix(".")


def _is_address(name: str) -> bool:
    try:
        ip_address(name)
    except ValueError:
        return False
    return True
